"""Training throughput in tokens/s, against a `transformers` Llama of the same shape."""

__lazy_modules__ = ["benchmarks.baseline", "data.dataset"]

import argparse
import re
import statistics
import tempfile
from pathlib import Path

from benchmarks.baseline import BaselineConfig, BaselineTrainer
from benchmarks.harness import (
    describe_hardware,
    format_table,
    print_row,
    read_step_seconds,
    time_script,
)
from cli import ArgumentParser, run_script
from data.dataset import Corpus
from data.token_format import DEFAULT_DIRECTORY
from model.config import PRESETS


def parse_args() -> argparse.Namespace:
    example = "python -m benchmarks.throughput --max-memory 6.5 --peer-sequences 8"
    parser = ArgumentParser(__doc__, example)
    add = parser.add_argument
    add("--data", type=Path, default=DEFAULT_DIRECTORY, help="token directory")
    add("--preset", choices=list(PRESETS), default="microlm", help="shape of both models")
    add("--tokens-per-step", type=int, default=65_536, help="batch size in tokens, for both")
    add("--steps", type=int, default=20, help="optimizer steps to time")
    add("--max-memory", type=float, help="memory budget in GiB, for both")
    add(
        "--peer-sequences",
        type=int,
        default=128,
        help="baseline micro-batch size, halved until it fits; 0 skips the baseline",
    )
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="compile both")
    return parser.parse_args()


def measure_microlm(args: argparse.Namespace) -> float:
    options = ["--data", args.data, "--preset", args.preset, "--steps", args.steps]
    options += ["--tokens-per-step", args.tokens_per_step, "--validation-tokens", 1]
    options.append("--compile" if args.compile else "--no-compile")
    if args.max_memory:
        options += ["--max-memory", args.max_memory]
    with tempfile.TemporaryDirectory() as run_directory:
        log = time_script("train.py", *options, "--out", run_directory).stderr
        step_seconds = read_step_seconds(Path(run_directory))
    tokens_per_second = args.tokens_per_step / statistics.median(step_seconds)
    settings = re.findall(r"^(?:device|memory) +(.*)", log, re.MULTILINE)
    print_row(f"MicroLM: {'; '.join(settings)}", f"{tokens_per_second:,.0f}", "")
    return tokens_per_second


def measure_baseline(args: argparse.Namespace, corpus: Corpus, microlm_speed: float) -> None:
    trainer = BaselineTrainer(PRESETS[args.preset], args.compile, args.max_memory)
    config = BaselineConfig(1e-3, args.tokens_per_step, args.peer_sequences)
    speed = args.tokens_per_step * args.steps / trainer.train(corpus, config, args.steps)
    settings = [str(trainer.dtype).removeprefix("torch.")]
    if trainer.compiled:
        settings.append("compiled")
    settings.append(f"micro-batch size {trainer.micro_batch_size}")
    print_row(f"Baseline: {', '.join(settings)}", f"{speed:,.0f}", f"{microlm_speed / speed:.2f}")


def main() -> None:
    args = parse_args()
    corpus = Corpus.open(args.data)
    token_counts, _ = corpus.compute_statistics()
    conditions = f"{(token_counts > 0).sum():,} token IDs in use"
    if args.max_memory:
        conditions += f"; --max-memory {args.max_memory}"
    print(f"{describe_hardware()}; {conditions}\n")
    print(format_table(["Trainer", "Tokens/s", "MicroLM's ratio"]))
    microlm_speed = measure_microlm(args)
    if args.peer_sequences:
        measure_baseline(args, corpus, microlm_speed)


if __name__ == "__main__":
    run_script(main)
