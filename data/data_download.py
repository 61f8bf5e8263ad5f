"""Download a data set from the Hugging Face hub. A second run fetches nothing.

The default is TinyStories: 2.1 million short stories, about 1 GB.
"""

__lazy_modules__ = ["data.text.sources", "model.runtime.atomic_write"]  # for an instant --help

import argparse
import os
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
from data import UserError, summarize_error
from data.text import DOWNLOAD_DIRECTORY
from data.text.sources import MANIFEST_FILE, CorpusManifest, check_output_directory, read_manifest
from model.runtime.atomic_write import atomic_write

TINYSTORIES = "roneneldan/TinyStories"
TINYSTORIES_REVISION = "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64"
TRAIN_ROWS_PER_VALIDATION_ROW = 20
MIN_VALIDATION_ROWS = 100


def parse_args() -> argparse.Namespace:
    parser = ArgumentParser(__doc__, "python data/data_download.py --limit 20000")
    parser.add_argument(
        "--dataset",
        default=TINYSTORIES,
        metavar="NAME_OR_DIRECTORY",
        help="data set on the hub, as OWNER/NAME, or a local directory in the hub's layout",
    )
    parser.add_argument(
        "--subset", metavar="NAME", help="subset (configuration) of a data set that has several"
    )
    parser.add_argument(
        "--split", metavar="NAME", help="split to train on (default: train, or one like train_sft)"
    )
    parser.add_argument(
        "--limit",
        type=build_range_parser(int, 1, 10**9),
        metavar="N",
        help="row limit: stream only the first N training rows, and N/20 validation rows "
        "(default: download all)",
    )
    parser.add_argument(
        "--out", type=Path, default=DOWNLOAD_DIRECTORY, metavar="DIR", help="output directory"
    )
    return parser.parse_args()


def resolve_local_directory(dataset: str) -> Path | None:
    """Return the directory that --dataset names, or None if it names a data set on the hub."""
    path = Path(dataset).expanduser().resolve()
    if not dataset.strip():
        raise UserError("--dataset is empty. Give OWNER/NAME or a directory.")
    if path.is_file():
        raise UserError(
            f"--dataset {dataset} is a file. Pass it to python data/data_preprocessing.py --input."
        )
    if not path.is_dir():
        return None
    if set("*?[") & set(str(path)):
        raise UserError(
            f"the datasets library would read --dataset {path} as a glob pattern. Rename it "
            "without * ? [, or pass it to python data/data_preprocessing.py --input."
        )
    return path


def describe_download(args: argparse.Namespace, source: str) -> str:
    """Return the manifest's description, by which a second run recognizes its download."""
    rows = "all" if args.limit is None else f"the first {args.limit:,}"
    if source == TINYSTORIES:
        description = f"{rows} of the stories in {source} at revision {TINYSTORIES_REVISION[:8]}"
    else:
        description = f"{rows} of the rows in {source}"
    if args.subset:
        description += f", subset {args.subset}"
    if args.split:
        description += f", split {args.split}"
    return description


def download_splits(
    args: argparse.Namespace, source: str, is_local: bool, directory: Path
) -> tuple[str, str | None]:
    """Save the training split and any validation split in `directory`. Return their file names."""
    os.environ.setdefault("USE_TORCH", "0")  # or datasets spends seconds on importing torch
    # Not at the top: before Python 3.15 that would make even --help need the datasets library.
    from data.text.hub_datasets import load_splits, save_split, select_splits

    revision = TINYSTORIES_REVISION if source == TINYSTORIES else None
    splits = load_splits(source, args.subset, revision, is_local, is_partial=args.limit is not None)
    train_name, validation_name = select_splits(list(map(str, splits)), args.split)

    def save_named_split(name: str, limit: int | None, file_stem: str) -> str:
        with create_progress_bar(total=limit, desc=name, unit=" rows") as progress_bar:
            return save_split(splits[name], limit, directory / file_stem, progress_bar).name

    train_file = save_named_split(train_name, args.limit, "train")
    if validation_name is None:
        print_line(f"Split {train_name!r} is for training. Preprocessing will hold out part of it.")
        return train_file, None
    limit = args.limit
    if limit is not None:
        limit = min(limit, max(MIN_VALIDATION_ROWS, limit // TRAIN_ROWS_PER_VALIDATION_ROW))
    validation_file = save_named_split(validation_name, limit, "validation")
    print_line(f"Split {train_name!r} is for training, and {validation_name!r} for validation.")
    return train_file, validation_file


def print_line(text: str) -> None:
    print(escape_control_codes(text))


def main() -> None:
    args = parse_args()
    local_directory = resolve_local_directory(args.dataset)
    is_local = local_directory is not None
    source = str(local_directory or args.dataset)
    description = describe_download(args, source)

    previous = read_manifest(args.out)
    previous_files = previous.file_names if previous else []
    is_complete = all((args.out / name).is_file() for name in previous_files)
    if previous and previous.description == description and is_complete and not is_local:
        print_line(f"{args.out} already holds {description}")
        return
    possible_files = [
        stem + suffix for stem in ("train", "validation") for suffix in (".parquet", ".jsonl")
    ]
    check_output_directory(args.out, possible_files, synthetic=False)

    with atomic_write(args.out, index=MANIFEST_FILE) as directory:
        try:
            train_file, validation_file = download_splits(args, source, is_local, directory)
        except UserError:
            raise
        except Exception as error:  # datasets passes on the errors of every library beneath it
            if isinstance(error, OSError) and error.filename:  # a local file's error
                raise
            raise build_download_error(source, is_local, error) from None
        manifest = CorpusManifest(
            description,
            synthetic=False,
            train=train_file,
            validation=validation_file,
            dataset=None if is_local else source,
            subset=args.subset,
        )
        manifest.write_manifest(directory)
    for name in set(previous_files) & set(possible_files) - set(manifest.file_names):
        (args.out / name).unlink(missing_ok=True)
    if previous:
        print_line(f"Replaced {previous.description}")
    print_line(f"Wrote {description} to {args.out}")


def build_download_error(source: str, is_local: bool, error: Exception) -> UserError:
    cause = summarize_error(error)
    if isinstance(error, ModuleNotFoundError):
        return UserError(f"cannot download {source} ({cause}). Run pip install {error.name}.")
    if is_local:
        return UserError(
            f"cannot load {source} as a data set ({cause}). Check its files and --subset, or pass "
            "it to python data/data_preprocessing.py --input."
        )
    return UserError(
        f"cannot download {source} ({cause}). Check --dataset, --subset and the connection, and "
        "run again. Or pass a local file to data/data_preprocessing.py with --input, or generate "
        "synthetic stories with data/data_sample.py."
    )


if __name__ == "__main__":
    run_script(main)
