"""The time that train.py takes to reach the validation loss of the best baseline run."""

__lazy_modules__ = ["benchmarks.baseline", "data.dataset", "torch"]

import argparse
import math
import tempfile
from itertools import product
from pathlib import Path

import torch

from benchmarks.baseline import BaselineConfig, BaselineTrainer
from benchmarks.harness import (
    TrainingResult,
    describe_hardware,
    format_table,
    print_row,
    train_and_evaluate,
)
from cli import ArgumentParser, run_script
from data.dataset import Corpus
from data.token_format import DEFAULT_DIRECTORY
from model.config import PRESETS


def parse_args() -> argparse.Namespace:
    parser = ArgumentParser(__doc__, "python -m benchmarks.time_to_loss --peer-minutes 10")
    add = parser.add_argument
    add("--data", type=Path, default=DEFAULT_DIRECTORY, help="token directory")
    add("--preset", choices=list(PRESETS), default="tiny", help="shape of both models")
    add_length = parser.add_mutually_exclusive_group(required=True).add_argument
    add_length("--peer-minutes", type=float, default=0, help="baseline length, without compiling")
    add_length("--peer-epochs", type=float, default=0, help="baseline length in epochs")
    add(
        "--peer-lrs",
        type=float,
        nargs="+",
        default=[1e-3, 2e-3, 4e-3],
        help="baseline learning rates",
    )
    add(
        "--peer-batches",
        type=int,
        nargs="+",
        default=[2048, 4096],
        help="baseline batch sizes in tokens",
    )
    add("--positions", nargs="+", default=["rope"], help="MicroLM's position embedding types")
    add(
        "--epochs",
        type=float,
        nargs="*",
        default=[0.3, 0.33, 0.36, 0.4, 0.5],
        help="MicroLM's lengths, tried in order until one reaches the loss",
    )
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="compile the baseline, and on CUDA also MicroLM",
    )
    return parser.parse_args()


def print_result(name: str, result: TrainingResult, speedup: str = "") -> None:
    step_seconds = f"{result.step_seconds:.1f}"
    print_row(name, f"{result.loss:.4f}", step_seconds, f"{result.seconds:.1f}", speedup)


def find_best_baseline(args: argparse.Namespace) -> TrainingResult:
    """Train one complete run for each setting, and select by validation loss."""
    corpus = Corpus.open(args.data)
    trainer = BaselineTrainer(PRESETS[args.preset], args.compile)
    results = []
    for tokens_per_step, lr in product(args.peer_batches, args.peer_lrs):
        steps = math.ceil(args.peer_epochs * len(corpus.train) / tokens_per_step)
        config = BaselineConfig(lr, tokens_per_step)
        step_seconds = trainer.train(corpus, config, steps, args.peer_minutes * 60)
        results.append(trainer.evaluate_run(corpus, step_seconds))
        length = f"{trainer.step_count:,} steps of {tokens_per_step:,} tokens"
        print_result(f"Baseline, learning rate {lr:g}, {length}", results[-1])
    return min(results, key=lambda result: result.loss)


def train_microlm(args: argparse.Namespace, positions: str, epochs: float) -> TrainingResult:
    options = ["--preset", args.preset, "--positions", positions, "--epochs", epochs]
    if args.compile and torch.cuda.is_available():  # as by default in a run of over five minutes
        options.append("--compile")
    with tempfile.TemporaryDirectory() as directory:  # also an empty compile cache
        run_directory = Path(directory, "run")
        return train_and_evaluate(
            args.data, run_directory, *options, TORCHINDUCTOR_CACHE_DIR=directory
        )


def main() -> None:
    args = parse_args()
    print(f"{describe_hardware()}\n")
    print(format_table(["Run", "Loss", "Seconds in steps", "With start-up", "Speedup, by each"]))
    baseline = find_best_baseline(args)
    for positions in args.positions:
        for epochs in args.epochs:
            result = train_microlm(args, positions, epochs)
            name = f"MicroLM, {positions}, {epochs:.3g} epochs"
            if result.loss <= baseline.loss:
                step_speedup = baseline.step_seconds / result.step_seconds
                total_speedup = baseline.seconds / result.seconds
                print_result(name, result, f"{step_speedup:.2f} and {total_speedup:.2f}")
                break
            print_result(name, result)


if __name__ == "__main__":
    run_script(main)
