"""Fine-tune a pretrained model: a `transformers` loop at several learning rates, and train.py in
half its time."""

__lazy_modules__ = ["benchmarks.baseline", "data.dataset"]

import argparse
import tempfile
from pathlib import Path

from benchmarks.baseline import BaselineConfig, BaselineTrainer
from benchmarks.harness import describe_hardware, format_table, print_row, train_and_evaluate
from cli import ArgumentParser, run_script
from data.dataset import Corpus
from model.config import ModelConfig

# Of the baseline's time. Under half, because the final validation and save follow --minutes.
TIME_FRACTION = 0.475


def parse_args() -> argparse.Namespace:
    parser = ArgumentParser(__doc__, "python -m benchmarks.fine_tuning --data data/chats")
    add = parser.add_argument
    add("--data", type=Path, required=True, help="token directory, in the model's vocabulary")
    add("--model", default="hf:HuggingFaceTB/SmolLM2-135M", help="hub model or export directory")
    add("--peer-minutes", type=float, default=10, help="training time of each baseline run")
    add(
        "--peer-lrs",
        type=float,
        nargs="+",
        default=[5e-5, 1e-4, 2e-4],
        help="baseline learning rates, one run each",
    )
    add("--peer-batch", type=int, default=768, help="baseline batch size, in tokens at most")
    return parser.parse_args()


def run_baselines(args: argparse.Namespace) -> None:
    corpus = Corpus.open(args.data)
    model_config = ModelConfig(context_length=1024 if corpus.has_chats else 512)
    pretrained = args.model.removeprefix("hf:")
    trainer = BaselineTrainer(model_config, compiled=False, pretrained=pretrained)
    for lr in args.peer_lrs:
        config = BaselineConfig(lr, args.peer_batch, max_micro_batch_size=1)  # avoids padding
        step_seconds = trainer.train(corpus, config, seconds=args.peer_minutes * 60)
        loss = trainer.evaluate_run(corpus, step_seconds).loss
        name = f"Baseline, learning rate {lr:g}, {trainer.step_count} steps"
        print_row(name, f"{loss:.3f}", f"{step_seconds:.0f}")


def main() -> None:
    args = parse_args()
    print(f"{describe_hardware()}\n")
    print(format_table(["Run", "Loss", "Seconds"]))
    run_baselines(args)
    with tempfile.TemporaryDirectory() as run_directory:
        options = ["--init-from", args.model, "--minutes", TIME_FRACTION * args.peer_minutes]
        result = train_and_evaluate(args.data, Path(run_directory), *options)
    print_row("MicroLM, the whole command", f"{result.loss:.3f}", f"{result.seconds:.0f}")


if __name__ == "__main__":
    run_script(main)
