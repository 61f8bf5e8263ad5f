"""Resolving --input and --validation to the files that are read."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from .. import UserError
from ..token_format import META_FILE, TRAIN_FILE, VOCABULARY_FILE
from .readers import RECORD_SUFFIXES, SUFFIXES, detect_format
from .records import format_names

MANIFEST_FILE = "microlm-corpus.json"
# The words that name a split, as on the Hugging Face hub.
SPLIT_KEYWORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}


@dataclass(frozen=True)
class CorpusManifest:
    """What data_download.py and data_sample.py write beside their splits. It is stored as is."""

    description: str  # exact enough that two different corpora never share one
    synthetic: bool
    train: str  # a file name
    validation: str | None  # a file name, or None if the data set has no held-out split
    dataset: str | None = None  # the name of a data set from the hub
    subset: str | None = None

    @property
    def file_names(self) -> list[str]:
        return [name for name in (self.train, self.validation) if name]

    def write_manifest(self, directory: Path) -> None:
        fields = asdict(self)
        for key in ("dataset", "subset"):
            if fields[key] is None:
                del fields[key]
        (directory / MANIFEST_FILE).write_text(json.dumps(fields, indent=2), encoding="utf-8")


def read_manifest(directory: Path) -> CorpusManifest | None:
    path = directory / MANIFEST_FILE
    if not path.is_file():
        return None
    try:
        return CorpusManifest(**json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Delete {directory}, and make it again.") from None


def check_output_directory(directory: Path, file_names: Iterable[str], synthetic: bool) -> None:
    """A corpus may replace a previous one of its kind, but no other file."""
    previous = read_manifest(directory)
    if previous and previous.synthetic != synthetic:
        raise UserError(f"{directory} holds {previous.description}. Choose another --out.")
    for name in file_names:
        if (directory / name).exists() and not (previous and name in previous.file_names):
            raise UserError(
                f"{directory / name} would be overwritten. Move it, or choose another --out."
            )


@dataclass(frozen=True)
class Sources:
    description: str
    synthetic: bool
    train: list[Path]
    validation: list[Path]  # if empty, part of the training text is held out
    notes: list[str]  # for the user, on the files that were left out
    manifest: CorpusManifest | None


def find_sources(input_path: str | Path, validation_path: str | Path | None = None) -> Sources:
    notes: list[str] = []
    validation = []
    if validation_path:
        splits = find_splits(Path(validation_path), [], notes)
        validation = splits[select_validation_split(splits) or "train"]

    manifest = read_manifest(Path(input_path))
    splits = find_splits(Path(input_path), validation, notes)
    train = splits.pop("train")
    if not validation and (name := select_validation_split(splits)):
        validation = splits.pop(name)
        if manifest is None:
            notes.append(f"Validation uses the {name} split: {format_paths(validation)}.")
    for name, files in splits.items():
        notes.append(f"The {name} split was left out: {format_paths(files)}.")

    description = manifest.description if manifest else str(input_path)
    synthetic = any(map(is_synthetic, train + validation))
    return Sources(description, synthetic, train, validation, notes, manifest)


def detect_splits(name: str) -> list[str]:
    """Return the splits that a name such as "train_sft" or "test-00000.parquet" has a word of."""
    words = set(re.split(r"[-._ 0-9]", name.lower()))
    return [split for split, keywords in SPLIT_KEYWORDS.items() if words & keywords]


def select_validation_split(names: Iterable[str]) -> str | None:
    """Return the first name of a validation split, or else of a test split."""
    for split in ("validation", "test"):
        for name in names:
            if split in detect_splits(name):
                return name
    return None


def find_splits(path: Path, excluded: list[Path], notes: list[str]) -> dict[str, list[Path]]:
    """Return the files of each split under `path`. Unless splits are named, all are "train"."""
    if manifest := read_manifest(path):
        splits = {"train": find_files(path / manifest.train, [], notes)}
        if manifest.validation and path / manifest.validation not in excluded:
            splits["validation"] = find_files(path / manifest.validation, [], notes)
        return splits
    files = find_files(path, excluded, notes)
    if not path.is_dir():
        return {"train": files}
    return group_by_split(files, path, notes)


def group_by_split(files: list[Path], directory: Path, notes: list[str]) -> dict[str, list[Path]]:
    """Group a directory's files by the split that their paths name, if they are a data set."""
    texts = [file for file in files if not is_dataset_card(file)]
    splits: dict[str, list[Path]] = {}
    for file in texts:
        # The outermost name decides, so that train/eval-notes.txt is in the training split.
        names = next(filter(None, map(detect_splits, file.relative_to(directory).parts)), None)
        if names:
            splits.setdefault(names[-1], []).append(file)

    # Among other texts, night_train.txt and the_test.txt are only titles.
    named_count = sum(map(len, splits.values()))
    first_words = {re.split(r"[-._]", path.name.lower())[0] for path in directory.iterdir()}
    has_train_entry = not first_words.isdisjoint(SPLIT_KEYWORDS["train"])
    is_split = len(splits) > 1 and (has_train_entry or named_count >= len(texts) / 2)
    if "train" not in splits or not (is_split or named_count == len(texts)):
        has_only_records = texts and all(detect_format(file) in RECORD_SUFFIXES for file in texts)
        splits = {"train": texts if has_only_records else files}

    used = {file for split_files in splits.values() for file in split_files}
    if unused := [file for file in files if file not in used]:
        notes.append(f"Files that are in no split were left out: {format_paths(unused)}.")
    return splits


def is_dataset_card(file: Path) -> bool:
    """Return whether this file's name is that of a description or a license."""
    return file.stem.lower() in ("readme", "license", "licence", "dataset_info", "dataset_infos")


def format_paths(files: list[Path]) -> str:
    names = format_names([file.name for file in files[:3]])
    return names if len(files) <= 3 else f"{names} and {len(files) - 3:,} more"


def find_files(path: Path, excluded: list[Path], notes: list[str]) -> list[Path]:
    """Return the file itself, or the readable files under a directory."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"{path} is not a file or a directory. Check the path.")
    files, skipped = [], []
    for file in walk_files(path, {*path.resolve().parents, *map(Path.resolve, excluded)}):
        if is_generated_file(file):
            continue
        if file.is_file() and detect_format(file) in SUFFIXES:
            files.append(file)
        else:
            skipped.append(file)
    names = format_names([file.name for file in skipped[:3]])
    if not files:
        others = f", only such as {names}" if skipped else ""
        raise UserError(f"{path} has no {', '.join(SUFFIXES)} file{others}. Name a file instead.")
    if skipped:
        notes.append(
            f"Files skipped for their suffix or a broken link: {len(skipped):,}, such as {names}."
        )
    return files


def walk_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the files under `path` in name order, following symbolic links.

    Anything in `visited` is skipped, so each file comes once and a cycle of links ends.
    """
    if (target := Path(os.path.realpath(path))) in visited:
        return
    visited.add(target)
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if not child.name.startswith("."):
            yield from walk_files(child, visited)


def is_generated_file(file: Path) -> bool:
    """Return whether this is a manifest, or part of a token directory."""
    if file.name in (META_FILE, VOCABULARY_FILE) or file.suffix in (".bin", ".mask"):
        return (file.parent / TRAIN_FILE).exists()
    return file.name == MANIFEST_FILE


def is_synthetic(file: Path) -> bool:
    manifest = read_manifest(file.parent)
    return manifest is not None and manifest.synthetic and file.name in manifest.file_names
