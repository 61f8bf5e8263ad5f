"""Check and measure the 190M model on this machine's GPU, and append the results to a file.

The default parts give every speed ratio. Each line is saved as soon as it is measured. The tokens
should not repeat within 100M, as in all of TinyStories.
"""

__lazy_modules__ = ["data.dataset", "evaluation.loss", "model.checkpoint", "torch"]

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import (
    ROOT,
    TrainingResult,
    describe_hardware,
    format_row,
    format_table,
    stream_command,
    time_command,
    time_script,
    train_and_evaluate,
)
from cli import ArgumentParser, run_script
from data.dataset import Corpus, iter_windows
from data.token_format import DEFAULT_DIRECTORY
from evaluation.loss import compute_mean_loss
from evaluation.metrics_file import METRICS_FILE, read_metrics
from model import UserError
from model.checkpoint import load

MEMORY_BUDGET_GIB = 6.5  # what train.py allows itself on an 8 GB GPU
GPU_TEST_FILES = ("test_gpu.py", "test_fake_cuda.py", "model/generation/test_cuda_graphs.py")
SPIKE_WINDOW_STEPS = 20

# Runs train.py and raises SIGINT after its first step. The signal comes from within the process,
# because on Windows one process cannot send it to another.
INTERRUPTING_LAUNCHER = """
import pathlib, runpy, signal, sys, threading, time
def interrupt_after_first_step(log):
    while not (log.exists() and log.read_bytes().count(b"\\n") > 1):
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
log = pathlib.Path(sys.argv[1])
threading.Thread(target=interrupt_after_first_step, args=[log], daemon=True).start()
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclass(frozen=True)
class Workload:
    """The size of every run."""

    preset: str = "microlm"
    throughput_batch_tokens: int = 65_536
    throughput_steps: int = 20
    short_run_tokens: float = 20e6
    long_run_tokens: float = 100e6
    baseline_batch_tokens: int = 16_384
    baseline_fractions: tuple[float, ...] = (0.35, 0.5)  # of its tokens, which MicroLM trains on
    generated_tokens: int = 256
    generation_rounds: int = 3
    compile_option: str = "--compile"
    train_options: str = ""  # for the runs that have no baseline


SMALL_WORKLOAD = Workload(
    preset="tiny",
    throughput_batch_tokens=256,
    throughput_steps=2,
    short_run_tokens=500,
    long_run_tokens=1000,
    baseline_batch_tokens=256,
    baseline_fractions=(1,),
    generated_tokens=4,
    generation_rounds=1,
    compile_option="--no-compile",
    train_options="--layers 1 --width 64 --heads 2 --ffn-width 64 --tokens-per-step 256 "
    "--validation-tokens 1",
)


@dataclass(frozen=True)
class Benchmark:
    data_directory: Path
    work_directory: Path
    workload: Workload

    def convert_to_epochs(self, tokens: float) -> float:
        return tokens / len(Corpus.open(self.data_directory).train)

    def train_model(self, tokens: float, *extra_options: object) -> TrainingResult:
        """The run's files are left in `work_directory`."""
        options = ["--preset", self.workload.preset, "--epochs", self.convert_to_epochs(tokens)]
        options += [self.workload.compile_option, *self.workload.train_options.split()]
        return train_and_evaluate(
            self.data_directory, self.work_directory, *options, *extra_options
        )

    def run_module(self, name: str, *options: object) -> Iterator[str]:
        command = [sys.executable, "-m", f"benchmarks.{name}", "--preset", self.workload.preset]
        yield from stream_command([*command, *options], PYTHONPATH=str(ROOT))
        yield ""


def measure_throughput(benchmark: Benchmark) -> Iterator[str]:
    workload = benchmark.workload
    options = ["--data", benchmark.data_directory, workload.compile_option]
    options += ["--tokens-per-step", workload.throughput_batch_tokens]
    options += ["--steps", workload.throughput_steps]
    # The baseline's activations do not fit in the budget at a micro-batch size of 16.
    limits = ["--max-memory", MEMORY_BUDGET_GIB, "--peer-sequences", 8]
    yield from benchmark.run_module("throughput", *options, *limits)
    yield from benchmark.run_module("throughput", *options)


def measure_time_to_loss(benchmark: Benchmark) -> Iterator[str]:
    """The time to the loss of a `transformers` Llama at the best of three learning rates."""
    workload = benchmark.workload
    epochs = benchmark.convert_to_epochs(workload.short_run_tokens)
    options = ["--data", benchmark.data_directory, workload.compile_option]
    options += ["--peer-epochs", epochs, "--peer-batches", workload.baseline_batch_tokens]
    options += ["--peer-lrs", 4e-4, 8e-4, 1.6e-3]
    options += ["--epochs", *(fraction * epochs for fraction in workload.baseline_fractions)]
    yield from benchmark.run_module("time_to_loss", *options)


def measure_generation(benchmark: Benchmark) -> Iterator[str]:
    dtypes = ["bfloat16"]
    if torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):
        dtypes = ["float16", "float32"]
    options = ["--stories", 1, 64, "--tokens", benchmark.workload.generated_tokens]
    options += ["--rounds", benchmark.workload.generation_rounds]
    options += ["--peer-dtypes", *dtypes, "--llama-bench", ""]
    yield from benchmark.run_module("sampling", *options)


def run_gpu_tests(_benchmark: Benchmark) -> Iterator[str]:
    command = [sys.executable, "-m", "pytest", "-q", "-rsP", "--tb=short"]
    paths = [ROOT / "tests" / name for name in GPU_TEST_FILES]
    yield format_code_block(time_command([*command, *paths]).stdout)


def run_end_to_end(benchmark: Benchmark) -> Iterator[str]:
    """Each script in turn, within an 8 GB GPU's memory budget."""
    workload = benchmark.workload
    text_directory = benchmark.work_directory / "text"
    tokens_directory = benchmark.work_directory / "tokens"
    run_directory = benchmark.work_directory / "run"
    yield format_table([f"In {MEMORY_BUDGET_GIB} GiB", "Passed in, s"])

    def run_stage(name: str, script: str, *arguments: object) -> str:
        return format_row(name, f"{time_script(script, *arguments).seconds:.0f}")

    story_count = workload.throughput_batch_tokens // 8
    time_script("data/data_sample.py", "--stories", story_count, "--out", text_directory)
    options: list[object] = ["--input", text_directory, "--out", tokens_directory]
    options += ["--tokenizer-from", benchmark.data_directory]
    yield run_stage("prepare", "data/data_preprocessing.py", *options)

    options = ["--preset", workload.preset, "--positions", "rope", workload.compile_option]
    options += ["--tokens-per-step", workload.throughput_batch_tokens]
    options += ["--steps", 3 * workload.throughput_steps, "--max-memory", MEMORY_BUDGET_GIB]
    options += ["--data", tokens_directory, "--out", run_directory, *workload.train_options.split()]
    launcher = [sys.executable, "-c", INTERRUPTING_LAUNCHER, run_directory / METRICS_FILE]
    interrupted = time_command([*launcher, ROOT / "train.py", *options], 130, PYTHONPATH=str(ROOT))
    yield format_row("train, until Ctrl-C", f"{interrupted.seconds:.0f}")

    yield run_stage("resume", "train.py", "--resume", "--out", run_directory)
    options = ["--checkpoint", run_directory]
    yield run_stage("generate", "generate.py", *options, "--max-tokens", workload.generated_tokens)
    yield run_stage("export", "export.py", *options, "--out", benchmark.work_directory / "export")


def compare_learning_rates(benchmark: Benchmark) -> Iterator[str]:
    """The defaults against half and double the learning rates, float16, and the full softmax."""
    tokens = benchmark.workload.short_run_tokens
    yield format_table([f"{tokens:,.0f} tokens", "Validation loss", "Seconds in steps"])
    for options in ("", "--lr-scale 0.5", "--lr-scale 2", "--dtype float16", "--all-rows"):
        result = benchmark.train_model(tokens, *options.split())
        name = f"`{options}`" if options else "The defaults"
        yield format_row(name, f"{result.loss:.4f}", f"{result.step_seconds:.1f}")


def check_stability(benchmark: Benchmark) -> Iterator[str]:
    """A loss spike is a step's loss minus the median of the SPIKE_WINDOW_STEPS before it."""
    result = benchmark.train_model(benchmark.workload.long_run_tokens)
    records = list(read_metrics(benchmark.work_directory / METRICS_FILE))[1:]
    losses = [record["loss"] or math.inf for record in records]
    spikes = []
    for step in range(1, len(losses)):
        window = losses[max(0, step - SPIKE_WINDOW_STEPS) : step]
        spikes.append(losses[step] - statistics.median(window))
    norms = [record["gradient_norm"] or math.inf for record in records[len(records) // 10 :]]
    figures = {
        "Tokens": f"{records[-1]['tokens']:,}",
        "Validation loss": f"{result.loss:.4f}",
        "Largest spike": f"{max(spikes):.2f}",
        "Largest gradient norm": f"{max(norms):.2f}",
        "Steps skipped": records[-1]["skipped"],
        "Largest attention logit": f"{find_max_attention_logit(benchmark):.0f}",
    }
    yield format_table(list(figures), [figures.values()])


def find_max_attention_logit(benchmark: Benchmark) -> float:
    model: Any = load(benchmark.work_directory / "last.pt")[0]
    attend = model.blocks[0].attention.attend
    maxima: list[float] = []

    def record_and_attend(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        maxima.append((query @ key.mT).tril().abs().max().item() / query.shape[-1] ** 0.5)
        return attend(query, key, value)

    for block in model.blocks:
        block.attention.attend = record_and_attend
    tokens = Corpus.open(benchmark.data_directory).validation
    batches = islice(iter_windows(tokens, model.config.context_length), 4)
    compute_mean_loss(model, batches, torch.device("cpu"))
    return max(maxima)


PARTS: dict[str, Callable[[Benchmark], Iterator[str]]] = {
    "throughput": measure_throughput,
    "peer": measure_time_to_loss,
    "sampling": measure_generation,
    "tests": run_gpu_tests,
    "walk": run_end_to_end,
    "rates": compare_learning_rates,
    "long": check_stability,
}


def format_code_block(text: str) -> str:
    return f"```text\n{text.strip()}\n```"


def append_to_report(path: Path, text: str) -> None:
    print(text, flush=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(text + "\n")


def run_part(name: str, benchmark: Benchmark, report_path: Path) -> bool:
    """Returns whether the part succeeded. A failure goes into the report."""
    append_to_report(report_path, f"## {name}: {describe_hardware()}\n")
    start_time = time.perf_counter()
    try:
        for line in PARTS[name](benchmark):
            append_to_report(report_path, line)
    except Exception as error:  # the other parts may still succeed
        details = traceback.format_exc()
        if isinstance(error, subprocess.CalledProcessError):
            details = f"{error}\n{error.stdout or ''}\n{error.stderr or ''}"
        append_to_report(report_path, f"\n**Failed.**\n\n{format_code_block(details)}\n")
        return False
    append_to_report(report_path, f"\nTook {(time.perf_counter() - start_time) / 60:.1f} min.\n")
    return True


def parse_args() -> argparse.Namespace:
    parser = ArgumentParser(__doc__, "python -m benchmarks.gpu --parts throughput sampling")
    add = parser.add_argument
    add("--data", type=Path, default=DEFAULT_DIRECTORY, help="token directory")
    add(
        "--parts",
        nargs="+",
        choices=list(PARTS),
        default=["throughput", "peer", "sampling"],
        help="parts to run, in order",
    )
    add("--out", type=Path, default=Path("checkpoints/gpu.md"), help="report file to append to")
    add("--small", action="store_true", help="run a few steps of `tiny`, as a test on a CPU")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    Corpus.open(args.data)  # raises at once if there are no tokens
    args.out.parent.mkdir(parents=True, exist_ok=True)
    workload = SMALL_WORKLOAD if args.small else Workload()
    failed_parts = []
    for name in args.parts:
        with tempfile.TemporaryDirectory() as work_directory:
            if not run_part(name, Benchmark(args.data, Path(work_directory), workload), args.out):
                failed_parts.append(name)
    if failed_parts:
        raise UserError(f"These parts failed: {', '.join(failed_parts)}. See {args.out}.")


if __name__ == "__main__":
    run_script(main)
