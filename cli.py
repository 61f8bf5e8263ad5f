"""Terminal behavior shared by the scripts: argument parsing, messages, signals and exit codes."""

__lazy_modules__ = ["tqdm"]

import argparse
import atexit
import ctypes
import gc
import io
import math
import os
import re
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from tqdm import tqdm

import data
import model
from model.config import DEVICES, DTYPES

ROOT = Path(__file__).resolve().parent
USER_ERRORS = data.UserError, model.UserError  # each library defines its own
RUN_DIRECTORY = Path("checkpoints")
BEST_CHECKPOINT = RUN_DIRECTORY / "best.pt"
# Ctrl-C, `kill`, and a closed terminal. Windows has no SIGHUP.
STOP_SIGNALS = [
    member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
SIGNAL_EXIT_BASE = 128  # by shell convention, signal N gives exit status 128 + N
SIGPIPE_EXIT_STATUS = 141
SIGNAL_RETRY_SECONDS = 0.05
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
OUT_OF_MEMORY_PATTERN = re.compile("MemoryError|out of memory|allocate memory|bad_alloc")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt parameters, from malloc.h
# Like MicroLM's progress bars, the hub libraries' bars and retry warnings show only in a terminal.
QUIET_HUB_ENVIRONMENT = {
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "critical",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Appends an option's default to its help, unless it is a flag or its default is empty."""

    def _get_help_string(self, action: argparse.Action) -> str:
        help_text = action.help or ""
        if action.nargs == 0 or action.default in (None, "", argparse.SUPPRESS):
            return help_text
        return f"{help_text} (default: %(default)s)"


class ArgumentParser(argparse.ArgumentParser):
    """Ends `--help` with an example, and reports an invalid argument in one line."""

    def __init__(self, description: str | None, example: str) -> None:
        super().__init__(
            description=description,
            epilog=rewrite_commands(f"example:\n  {example}"),
            formatter_class=HelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, escape_control_codes(f"error: {message}. See --help.\n"))


def build_range_parser(
    number_type: type, minimum: float, maximum: float, *, exclude_minimum: bool = False
) -> Callable[[str], Any]:
    """Return an argparse `type` for a number in [minimum, maximum], or in (minimum, maximum]
    if `exclude_minimum` is set. NaN is rejected."""
    type_name = "a whole number" if number_type is int else "a number"
    if exclude_minimum:
        range_text = f"above {minimum:,} and at most {maximum:,}"
    else:
        range_text = f"from {minimum:,} to {maximum:,}"

    def parse_number(text: str) -> Any:
        try:
            value = number_type(text)
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum or (exclude_minimum and value == minimum):
            raise argparse.ArgumentTypeError(f"needs {type_name} {range_text}, not {text!r}")
        return value

    return parse_number


def add_device_options(add_argument: Callable[..., Any], dtype: str | None = None) -> None:
    """Add --device and --dtype. With `dtype=None`, the default depends on the device."""
    add_argument("--device", choices=DEVICES, default="auto", help="compute device")
    dtype_help = "floating-point precision"
    if dtype is None:
        dtype_help += " (default: the fastest on the device)"
    add_argument("--dtype", choices=DTYPES, default=dtype, help=dtype_help)


def add_ignore_code_changes_option(add_argument: Callable[..., Any]) -> None:
    """Add --ignore-code-changes, which every script that loads a checkpoint accepts."""
    add_argument(
        "--ignore-code-changes",
        action="store_true",
        help="skip the fingerprint check: load a checkpoint even if the code in model/ now "
        "computes different logits from its weights",
    )


def get_overrides(args: argparse.Namespace, config_class: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `config_class` that `args` sets, matched by name."""
    values = {field.name: getattr(args, field.name, None) for field in fields(config_class)}
    return {name: value for name, value in values.items() if value is not None}


def rewrite_commands(text: str) -> str:
    """Replace `python train.py` with `microlm train`, and so on, when run through `microlm`."""
    for pair in filter(None, os.environ.get("MICROLM_COMMANDS", "").split(",")):
        script, command = pair.split("=")
        text = text.replace(f"python {script}", f"microlm {command}")
    return text


def quote_path(path: Path | str) -> str:
    """Quote `path` for a shell."""
    return shlex.quote(Path(path).as_posix())


def escape_control_codes(text: str) -> str:
    """Escape terminal control codes, which user data and generated text can contain."""
    return CONTROL_CODES.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def log_message(message: str, *, fallback_to_tty: bool = False) -> None:
    """Write a status message to stderr, above any progress bar. Results go to stdout.

    Write errors are ignored. With `fallback_to_tty`, the message then goes to the terminal.
    """
    message = escape_control_codes(rewrite_commands(message))
    try:
        tqdm.write(message, file=sys.stderr)
    except OSError:
        if fallback_to_tty and os.name == "posix":
            with suppress(OSError):
                Path(os.ctermid()).write_text(message + "\n", encoding="utf-8")


def create_progress_bar(**tqdm_options: Any) -> Any:
    """Return a tqdm bar that is disabled unless stderr is a terminal."""
    return tqdm(**{"disable": None, "dynamic_ncols": True, "leave": False, **tqdm_options})


def configure_malloc() -> None:
    """Make glibc's malloc keep freed memory. By default it unmaps each large tensor, and the page
    faults of the next allocation take a quarter of a small model's training step on a CPU."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_THRESHOLD, 2**26)


def install_signal_handler(handler: Any) -> dict[int, Any]:
    """Install `handler` for STOP_SIGNALS, and return the previous handlers by signal number.

    A signal that is already ignored, as SIGHUP is under nohup, stays ignored.
    """
    previous_handlers: dict[int, Any] = {}
    for signal_number in STOP_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            previous_handlers[signal_number] = signal.signal(signal_number, handler)
    return previous_handlers


def exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
    """Signal handler that exits by raising, so that `finally` blocks remove temporary files.

    A module that is being imported may swallow any exception, so during an import the signal is
    raised again after SIGNAL_RETRY_SECONDS.
    """
    filenames = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    if any("importlib._bootstrap" in filename for filename in filenames):
        threading.Timer(SIGNAL_RETRY_SECONDS, signal.raise_signal, [signal_number]).start()
    elif signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    else:
        sys.exit(SIGNAL_EXIT_BASE + signal_number)


def exit_immediately(signal_number: int, _frame: FrameType | None) -> None:
    """Signal handler that exits without cleanup, for use before any file is written."""
    os._exit(SIGNAL_EXIT_BASE + signal_number)


def skip_final_collection() -> None:
    """Skip the garbage collection at interpreter exit, which takes 0.4 s with torch imported."""
    if "triton" not in sys.modules:  # Triton would report the frozen objects as leaks
        gc.freeze()


def run_script(main: Callable[[], None]) -> None:
    """Call `main`. A user error exits with a one-line message; a bug keeps its traceback."""
    streams = [
        stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)
    ]
    for stream in streams:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # in any locale
    os.environ["MPLBACKEND"] = "agg"  # a backend inherited from a notebook may not be importable
    atexit.register(skip_final_collection)
    if not sys.stderr.isatty():
        for name, value in QUIET_HUB_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
    try:
        install_signal_handler(exit_on_signal)
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        sys.exit(SIGPIPE_EXIT_STATUS)
    except KeyboardInterrupt:
        sys.exit(SIGNAL_EXIT_BASE + signal.SIGINT)
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        message = f"{location}{error.strerror or error}. Check the path and the free disk space."
        sys.exit(escape_control_codes(f"error: {message}"))
    except USER_ERRORS as error:
        sys.exit(escape_control_codes(rewrite_commands(f"error: {error}")))
    except (MemoryError, RuntimeError) as error:  # torch.OutOfMemoryError is a RuntimeError
        if not OUT_OF_MEMORY_PATTERN.search(repr(error)):
            raise
        sys.exit(
            "error: out of memory. Close other programs, or use a smaller model; "
            "train.py also takes a lower --max-memory."
        )
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:  # the pipe is closed: keep the interpreter's final flush from failing
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
