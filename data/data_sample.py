"""Generate synthetic stories from templates, to try MicroLM with no download.

They are not TinyStories, and a loss measured on them says nothing about real text.
"""

__lazy_modules__ = ["data.text.sources", "model.runtime.atomic_write"]  # for an instant --help

import argparse
import math
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cli import (
    ArgumentParser,
    build_range_parser,
    create_progress_bar,
    escape_control_codes,
    run_script,
)
from data.text import SAMPLE_DIRECTORY
from data.text.sources import MANIFEST_FILE, CorpusManifest, check_output_directory
from data.text.synthetic import generate_story
from model.runtime.atomic_write import atomic_write

TRAIN_FILE = "train.txt"
VALIDATION_FILE = "validation.txt"


def parse_args() -> argparse.Namespace:
    parser = ArgumentParser(__doc__, "python data/data_sample.py --stories 5000 --seed 1")
    parser.add_argument(
        "--stories",
        type=build_range_parser(int, 1, 10_000_000),
        default=10_000,
        metavar="N",
        help="number of training documents; 5%% more are generated for validation",
    )
    parser.add_argument(
        "--seed", type=build_range_parser(int, 0, 2**63 - 1), default=0, help="random seed"
    )
    parser.add_argument(
        "--out", type=Path, default=SAMPLE_DIRECTORY, metavar="DIR", help="output directory"
    )
    return parser.parse_args()


def write_stories(path: Path, count: int, rng: random.Random) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for _ in create_progress_bar(iterable=range(count), desc=path.stem, unit=" stories"):
            file.write(f"{generate_story(rng)}\n<|endoftext|>\n")


def main() -> None:
    args = parse_args()
    description = f"{args.stories:,} synthetic stories (seed {args.seed})"
    manifest = CorpusManifest(description, True, TRAIN_FILE, VALIDATION_FILE)
    check_output_directory(args.out, manifest.file_names, synthetic=True)
    rng = random.Random(args.seed)
    with atomic_write(args.out, index=MANIFEST_FILE) as directory:
        write_stories(directory / TRAIN_FILE, args.stories, rng)
        write_stories(directory / VALIDATION_FILE, math.ceil(args.stories / 20), rng)
        manifest.write_manifest(directory)
    print(escape_control_codes(f"Wrote {description} to {args.out}"))


if __name__ == "__main__":
    run_script(main)
