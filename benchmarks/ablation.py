"""Start from the AdamW baseline at its best learning rate, and add one technique at a time.

Every run has the same model, batch size and number of tokens.
"""

import argparse
from pathlib import Path

from benchmarks.harness import (
    ROOT,
    describe_hardware,
    format_table,
    print_row,
    time_script,
    train_and_evaluate,
)
from cli import ArgumentParser, run_script
from data.token_format import DEFAULT_DIRECTORY

BASELINE_CONFIG = ROOT / "configs/adamw_baseline.toml"
# The model that --preset auto selects for a few minutes on a laptop.
MODEL_OPTIONS = (
    "--preset tiny --layers 3 --width 96 --heads 3 --ffn-width 160 --tokens-per-step 2048"
)
# Each run has its own options and those of all the runs above it.
TECHNIQUES = {
    "linear-schedule": "--schedule linear",
    "unigram-init": "--init unigram",
    "group-rates": "--embedding-lr 0.06 --head-lr 0.01 --gain-lr 0.01",
    "betas": "--betas 0.5 0.99 --adam-eps 1e-10",
    "muon": "--optimizer muon --weight-decay 0.08",
    "multi-token-prediction": "--lookahead 0.5",
    "length-warmup": "--length-warmup 0.8",
    "default": "--no-all-rows",  # the sampled softmax, which completes the default recipe
    "soft-tying": "--soft-tying 0.5",  # a default only with a large vocabulary
    "seed-1": "--seed 1",  # shows the noise
}


def parse_args() -> argparse.Namespace:
    parser = ArgumentParser(__doc__, "python -m benchmarks.ablation --only default adamw")
    add = parser.add_argument
    add("--data", type=Path, default=DEFAULT_DIRECTORY, help="token directory")
    add("--epochs", type=float, default=0.3, help="length of each run")
    add(
        "--lrs",
        type=float,
        nargs="+",
        default=[2e-3, 3e-3, 6e-3],
        help="learning rates to try for the baseline",
    )
    names = ["adamw", *TECHNIQUES]
    add("--only", nargs="+", choices=names, default=names, help="runs to train")
    add("--out", type=Path, default=Path("checkpoints/ablation"), help="output directory")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    run_directories = []

    def train_run(name: str, *options: object) -> float:
        run_directories.append(args.out / name)
        common_options = ["--config", BASELINE_CONFIG, *MODEL_OPTIONS.split()]
        common_options += ["--epochs", args.epochs]
        result = train_and_evaluate(args.data, args.out / name, *common_options, *options)
        print_row(name, f"{result.loss:.3f}", f"{result.step_seconds:.0f}")
        return result.loss

    print(f"{describe_hardware()}\n")
    print(format_table(["Run", "Loss", "Seconds in steps"]))
    best_lr = args.lrs[len(args.lrs) // 2]  # unless the baseline is among the runs
    if "adamw" in args.only:
        losses = {lr: train_run(f"adamw-{lr:g}", "--lr", lr) for lr in args.lrs}
        best_lr = min(losses, key=losses.__getitem__)
    options: list[str] = []
    for name, technique_options in TECHNIQUES.items():
        options += technique_options.split()
        if name not in args.only:
            continue
        if "muon" in options:  # Muon has a learning rate of its own
            train_run(name, *options)
        else:
            train_run(name, "--lr", best_lr, *options)
    time_script("plot.py", *run_directories, "--out", args.out / "loss.png")


if __name__ == "__main__":
    run_script(main)
