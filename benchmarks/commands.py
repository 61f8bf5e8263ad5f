"""The time and peak memory of every command, on a small input and a large one.

Each is run as a script, through the `microlm` command's entry point, and within a Python that has
its libraries loaded already. A second table times the calls of docs/python.md.
"""

__lazy_modules__ = ["numpy"]

import json
import shutil
import sys
import tempfile
from pathlib import Path
from subprocess import CalledProcessError

import numpy as np

from benchmarks.harness import (
    ROOT,
    USED_TOKEN_ID_COUNT,
    describe_hardware,
    format_table,
    print_row,
    time_command,
    time_script,
)
from cli import ArgumentParser, run_script
from data import token_format

CORPUS_TOKENS = 474_000_000  # as in TinyStories
SCRIPTS = {
    "download": "data/data_download.py",
    "sample-data": "data/data_sample.py",
    "prepare": "data/data_preprocessing.py",
}
# Prints the seconds that a statement takes, once the imports are done.
TIMING_TEMPLATE = """
import runpy, sys, time, torch, torch._dynamo
from contextlib import suppress
from data.dataset import TokenDataset
from model import load
from model.checkpoint import save
from model.storyteller import Storyteller
{setup}
started = time.perf_counter()
{statement}
print(time.perf_counter() - started)
"""
SCRIPT = "with suppress(SystemExit): runpy.run_path(sys.argv[0], run_name='__main__')"
CALLS = {  # each statement, and its setup code
    "load(path)": "",
    "save(path + '.copy', model, tokenizer)": "model, tokenizer = load(path)",
    "Storyteller.load(path)": "",
    "generator.tell(max_tokens=100, stop_at_end=False)": "generator = Storyteller.load(path)",
    "TokenDataset(tokens, 512)[7]": "",
}


def write_random_tokens(source_directory: Path, directory: Path, file: str, count: int) -> None:
    """Copy a token directory, with `count` random tokens in `file`."""
    shutil.copytree(source_directory, directory, ignore=shutil.ignore_patterns(file))
    tokens = np.random.default_rng(0).integers(USED_TOKEN_ID_COUNT, size=count, dtype=np.uint16)
    tokens.astype(token_format.TOKEN_DTYPE).tofile(directory / file)
    meta = json.loads((directory / token_format.META_FILE).read_bytes())
    split = "train" if file == token_format.TRAIN_FILE else "validation"
    meta[split]["tokens"], meta["synthetic"] = count, True
    (directory / token_format.META_FILE).write_text(json.dumps(meta), encoding="utf-8")


def list_commands(data: Path, directory: Path) -> dict[str, str]:
    """Later cases use what earlier ones wrote."""
    small, large = (
        f"--checkpoint {directory}/small/last.pt",
        f"--checkpoint {directory}/large/last.pt",
    )
    train = f"train --overwrite --positions rope --data {data}"
    export = f"export --overwrite --out {directory}/out"
    return {
        "`train --help`": "train --help",
        "download, 1,000 stories": f"download --limit 1000 --out {directory}/few{{steps}}",
        "download, 100,000 stories": f"download --limit 100000 --out {directory}/many{{steps}}",
        "sample-data, 10,000 stories": f"sample-data --out {directory}/text",
        "prepare, those": f"prepare --input {directory}/text --out {directory}/made",
        "sample-data, 100,000 stories": f"sample-data --stories 100000 --out {directory}/more",
        "prepare, these": f"prepare --input {directory}/more --out {directory}/made",
        "train `tiny`, 1 step": f"{train} --preset tiny --steps 1 --out {directory}/small",
        "the same on 474M tokens": f"{train} --preset tiny --steps 1 --out {directory}/other "
        f"--data {directory}/corpus",
        "train 190M, 1 step": f"{train} --steps 1 --tokens-per-step 512 --out {directory}/large",
        "resume 190M, 1 step": f"train --resume --out {directory}/large --steps {{steps}}",
        "generate `tiny`, 100 tokens": f"generate {small} --max-tokens 100",
        "the same, 2,000 stories": f"generate {small} --max-tokens 100 --num-samples 2000",
        "generate 190M from `last.pt`, 100 tokens": f"generate {large} --max-tokens 100",
        "evaluate `tiny`": f"evaluate {small} --data {data}",
        "the same against 474M tokens": f"evaluate {small} --data {directory}/corpus",
        "evaluate 190M": f"evaluate {large} --data {directory}/short --samples 1",
        "export `tiny`, hf": f"{export}-small {small}",
        "export 190M, hf": f"{export}-large {large}",
        "export 190M, gguf q8_0": f"{export}.gguf {large} --format gguf --gguf-type q8_0",
        "generate from that export": f"generate --checkpoint {directory}/out-large "
        "--max-tokens 100",
        "plot, 1 run": f"plot {directory}/small --out {directory}/loss.png",
        "plot, 3 runs": f"plot {directory}/small {directory}/other {directory}/large "
        f"--out {directory}/loss.png",
    }


def time_statement(statement: str, setup: str) -> str:
    code = TIMING_TEMPLATE.format(statement=statement, setup=setup)
    stdout = time_command([sys.executable, "-c", code], PYTHONPATH=str(ROOT)).stdout
    return f"{float(stdout.splitlines()[-1]):.2f}"


def measure_command(line: str) -> tuple[str, ...]:
    """`{steps}` in the line increases with each of the three interfaces."""
    command_name, *arguments = line.format(steps=2).split()
    path = SCRIPTS.get(command_name, f"{command_name}.py")
    script = time_script(path, *arguments)
    command = time_command([sys.executable, ROOT, *line.format(steps=3).split()])
    in_process_seconds = time_statement(
        SCRIPT, f"sys.argv = {[str(ROOT / path), *line.format(steps=4).split()[1:]]}"
    )
    peak = max(script.peak_mib, command.peak_mib)
    return f"{script.seconds:.2f}", f"{command.seconds:.2f}", in_process_seconds, f"{peak:,.0f}"


def main() -> None:
    parser = ArgumentParser(__doc__, "python -m benchmarks.commands")
    add = parser.add_argument
    add("--data", type=Path, default=token_format.DEFAULT_DIRECTORY, help="token directory")
    add("--small", action="store_true", help="only a few small inputs, to try the command")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="commands-", dir=".") as temporary_directory:
        directory = Path(Path(temporary_directory).name)  # relative, so that it has no spaces
        lines, sizes = list_commands(args.data, directory), {"small": args.data}
        if args.small:
            lines = {name: lines[name] for name in ("train `tiny`, 1 step", "plot, 1 run")}
        else:
            write_random_tokens(
                args.data, directory / "corpus", token_format.TRAIN_FILE, CORPUS_TOKENS
            )
            write_random_tokens(
                args.data, directory / "short", token_format.VALIDATION_FILE, 10_000
            )
            sizes["large"] = directory / "corpus"

        print(f"{describe_hardware()}\n")
        print(format_table(["Command", "Script, s", "`microlm`, s", "In Python, s", "Peak MiB"]))
        for name, line in lines.items():
            try:
                print_row(name, *measure_command(line))
            except CalledProcessError:  # its stderr is printed; a download may have no network
                print_row(name, "failed", "", "", "")

        print()
        print(format_table(["Call", "`tiny`, s", "190M or 474M tokens, s"]))
        names = [
            f"path, tokens = {str(directory / size / 'last.pt')!r}, {str(data / 'train.bin')!r}\n"
            for size, data in sizes.items()
        ]
        for statement, setup in CALLS.items():
            print_row(
                f"`{statement}`",
                *(time_statement(statement, assignment + setup) for assignment in names),
            )


if __name__ == "__main__":
    run_script(main)
