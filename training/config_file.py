"""Reading and writing TOML config files. A key is an option's name, as in `batch_size = 8`.

The table [set] holds the fields for --set. Each [[extension]] table holds the options of a
--resume that extends the finished run.
"""

import argparse
import json
import tomllib
from pathlib import Path
from typing import Any

from cli import ROOT
from training.option_names import (
    ALTERNATIVES,
    DEVICE_OPTIONS,
    LEARNING_RATE_OPTIONS,
    LENGTH_OPTIONS,
    SIZE_OPTIONS,
    describe_unknown_option,
    is_set_field,
)

CONFIG_FILE = "config.toml"
GENERATED_HEADER = "# Written by train.py. To repeat the run, pass this file as --config.\n"


def list_options(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Return the parser's options by their keys in a config file."""
    actions = (action for action in parser._actions if action.dest != "help")
    return {action.option_strings[0][2:].replace("-", "_"): action for action in actions}


def apply_config_file(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Fill in the options that the command line leaves unset from the file `args.config`."""
    path = args.config
    if not path.exists() and (ROOT / path).exists():  # configs/ of an installed package
        path = ROOT / path
    options = list_options(parser)
    del options["config"]
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        extensions = table.pop("extension", [])
        if not isinstance(extensions, list):
            raise ValueError("extension needs [[extension]] tables")
        values = parse_table(table, options)
        values["extensions"] = [parse_table(extension, options) for extension in extensions]
    except OSError as error:
        parser.error(f"--config {path} cannot be read ({error.strerror})")
    except ValueError as error:
        parser.error(f"--config {path}: {error}")

    command_line = {name: value for name, value in vars(args).items() if value not in (None, [])}
    superseded_names = find_superseded_options(command_line, values)
    file_fields = [field for field in values.pop("set", []) if field[0] not in superseded_names]
    args.set = file_fields + (args.set or [])
    for name, value in values.items():
        if name not in superseded_names:
            setattr(args, name, value)
    for extension in args.extensions:
        for name in superseded_names & extension.keys():
            del extension[name]


def find_superseded_options(command_line: dict[str, Any], file_values: dict[str, Any]) -> set[str]:
    """Return the names whose values in a file would override or contradict `command_line`."""
    names = set(command_line)
    for group in ALTERNATIVES:
        if command_line.keys() & group:
            names.update(group)
    if command_line.keys() & {*LENGTH_OPTIONS, "resume"}:
        names.add("extensions")
    if "resume" in command_line:
        names.add("overwrite")
    if "overwrite" in command_line:
        names.add("resume")
    if "preset" in command_line:
        names.update(SIZE_OPTIONS)
    if "lr" in command_line:
        names.update([*LEARNING_RATE_OPTIONS, "lr_scale"])
    if command_line.get("optimizer") == "muon":
        names.add("lr")
    if "softmax_rows" in command_line:
        names.add("all_rows")
    if command_line.get("overfit"):
        names.add("ema")
    if command_line.get("plain"):
        names.add("compile")
    if len({command_line.get("device"), file_values.get("device")} - {None, "auto"}) > 1:
        names.update(DEVICE_OPTIONS)
    return names


def parse_table(table: Any, options: dict[str, argparse.Action]) -> dict[str, Any]:
    """Return a TOML table's values by argparse destination. Raises ValueError naming the key."""
    if not isinstance(table, dict):
        raise ValueError(f"expected a table of options, not {table!r}")
    values = {}
    for key, value in table.items():
        action = options.get(key.replace("-", "_"))
        if action is None:
            raise ValueError(describe_unknown_option(key, options, format_key))
        if action.dest in values:
            raise ValueError(f"{key} is given twice")
        try:
            values[action.dest] = parse_value(action, value)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{key} {error}") from None
    return values


def format_key(name: str) -> str:
    return f"set.{name}" if is_set_field(name) else name


def parse_value(action: argparse.Action, value: Any) -> Any:
    """Check the TOML type of `value`, and convert it as the command line would."""
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"needs true or false, not {value!r}")
        return value
    if action.dest == "set":
        return parse_model_fields(action, value)
    if isinstance(action.nargs, int):
        if not isinstance(value, list) or len(value) != action.nargs:
            raise argparse.ArgumentTypeError(f"needs a list of {action.nargs}, not {value!r}")
        return [parse_scalar(action, item) for item in value]
    return parse_scalar(action, value)


def parse_scalar(action: argparse.Action, value: Any) -> Any:
    convert: Any = action.type or str
    if convert in (str, Path):
        if not isinstance(value, str):
            raise argparse.ArgumentTypeError(f"needs a string, not {value!r}")
        if action.choices and value not in action.choices:
            choices = " or ".join(action.choices)
            raise argparse.ArgumentTypeError(f"needs {choices}, not {value!r}")
        return convert(value)
    if type(value) not in (int, float):
        raise argparse.ArgumentTypeError(f"needs a number, not {value!r}")
    return convert(str(value))


def parse_model_fields(action: argparse.Action, value: Any) -> list[tuple[str, Any]]:
    """Parse a [set] table, or a list of "NAME=VALUE" strings as on the command line."""
    parse_field: Any = action.type
    if isinstance(value, list):
        return [parse_field(str(item)) for item in value]
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"needs a table of ModelConfig fields, not {value!r}")
    fields = []
    for name, item in value.items():
        field = parse_field(f"{name}={item}")
        if isinstance(item, str) != isinstance(field[1], str):
            raise argparse.ArgumentTypeError(f"{name} has the wrong type: {item!r}")
        fields.append(field)
    return fields


def format_config_file(
    options: dict[str, Any], model_fields: dict[str, Any], extensions: list[dict[str, Any]]
) -> str:
    """Return the text of a config file. Values that are None are left out."""
    sections = [GENERATED_HEADER + format_table(options), "[set]\n" + format_table(model_fields)]
    sections += ["[[extension]]\n" + format_table(extension) for extension in extensions]
    return "\n".join(sections)


def format_table(table: dict[str, Any]) -> str:
    lines = []
    for key, value in table.items():
        if value is not None:
            # JSON's strings, numbers, booleans and lists are TOML, except for an unescaped DEL.
            literal = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
            lines.append(f"{key} = {literal}\n")
    return "".join(lines)


def list_invocations(args: argparse.Namespace) -> list[argparse.Namespace]:
    """Return `args`, followed by the arguments of a --resume for each [[extension]] table."""
    invocations = [args]
    if not args.dry_run:
        kept_names = ("out", "data", "device", "ignore_code_changes")
        resume_values = dict.fromkeys(vars(args)) | {name: vars(args)[name] for name in kept_names}
        for extension in args.extensions:
            invocations.append(argparse.Namespace(**resume_values | extension | {"resume": True}))
    return invocations
