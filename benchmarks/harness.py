"""Shared by the benchmarks: timing a script as a subprocess, and formatting the results."""

__lazy_modules__ = ["torch"]  # so that --help does not wait for it

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import Any

import psutil
import torch

from evaluation.metrics_file import METRICS_FILE, read_metrics

ROOT = Path(__file__).parent.parent
MEMORY_POLL_SECONDS = 0.02
USED_TOKEN_ID_COUNT = 29_000  # of GPT-2's, as in all of TinyStories


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    peak_mib: float  # resident memory
    stdout: str
    stderr: str


def time_command(
    command: list[object], expected_exit_code: int = 0, /, **environment: str
) -> CommandResult:
    """Any other exit code raises a CalledProcessError that holds stdout and stderr."""
    arguments = [str(argument) for argument in command]
    peak_bytes = 0
    with tempfile.TemporaryFile() as stdout_file, tempfile.TemporaryFile() as stderr_file:
        start_time = time.perf_counter()
        process = Popen(
            arguments, stdout=stdout_file, stderr=stderr_file, env=os.environ | environment
        )
        while process.poll() is None:
            with suppress(psutil.Error):  # the process may exit at any moment
                peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
            time.sleep(MEMORY_POLL_SECONDS)
        seconds = time.perf_counter() - start_time
        stdout_file.seek(0)
        stderr_file.seek(0)
        stdout = stdout_file.read().decode(errors="replace")
        stderr = stderr_file.read().decode(errors="replace")
    if process.returncode != expected_exit_code:
        print(stderr, file=sys.stderr)
        raise subprocess.CalledProcessError(process.returncode, arguments, stdout, stderr)
    return CommandResult(seconds, peak_bytes / 2**20, stdout, stderr)


def time_script(script: str, *arguments: object, **environment: str) -> CommandResult:
    return time_command([sys.executable, ROOT / script, *arguments], **environment)


@dataclass(frozen=True)
class TrainingResult:
    loss: float  # over all the validation tokens
    seconds: float  # wall time of the whole command
    step_seconds: float  # in training steps only: no start-up, compilation, validation or saving


def read_step_seconds(run_directory: Path) -> list[float]:
    records = read_metrics(run_directory / METRICS_FILE)
    return [record["step_seconds"] for record in records if record["step"] > 0]


def train_and_evaluate(
    data_directory: Path, run_directory: Path, *options: object, **environment: str
) -> TrainingResult:
    arguments = ["--data", data_directory, "--out", run_directory, "--overwrite", *options]
    training = time_script("train.py", *arguments, **environment)
    arguments = ["--checkpoint", run_directory / "last.pt", "--data", data_directory]
    evaluation = time_script("evaluate.py", *arguments, "--samples", 0, "--json")
    loss = json.loads(evaluation.stdout)["loss"]
    return TrainingResult(loss, training.seconds, sum(read_step_seconds(run_directory)))


def format_row(*cells: object) -> str:
    return "| " + " | ".join(str(cell) for cell in cells) + " |"


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table at once, so that an interrupted benchmark keeps it."""
    print(format_row(*cells), flush=True)


def format_table(column_names: list[str], rows: Iterable[Iterable[object]] = ()) -> str:
    """A Markdown table. Without `rows`, the header that `print_row` continues."""
    separator = ["---"] * len(column_names)
    return "\n".join(format_row(*row) for row in (column_names, separator, *rows))


def describe_hardware() -> str:
    device_name = platform.machine()
    if torch.cuda.is_available():
        device_name = torch.cuda.get_device_name()
    cpu = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    return f"{device_name}, {cpu}, torch {torch.__version__}"


def stream_command(command: list[object], **environment: str) -> Iterator[str]:
    """Yield each line of stdout and stderr as it is printed. Raises CalledProcessError last."""
    arguments = [str(argument) for argument in command]
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with Popen(arguments, env=os.environ | environment, **pipes) as process:
        assert process.stdout is not None
        for line in process.stdout:
            yield line.rstrip("\n")
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
