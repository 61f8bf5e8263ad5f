"""The preprocessing pipeline, one function for each stage.

data_preprocessing.py calls them in this order: `read_corpus`, `split_corpus`, `tokenize_corpus`
and `write_metadata`. All of them write into one temporary directory, which then replaces --out.
"""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import UserError, token_format
from .chats import ChatEncoder, encode_chats, explain_missing_targets
from .cleaning import clean_text
from .encoder import can_encode_by_word, encode_text_file
from .readers import Reader
from .segments import TextSpans
from .sources import Sources
from .split_statistics import SplitStatistics
from .splitting import Split, SplitCorpus, select_given_split, split_train_validation

ProgressBarFactory = Callable[..., Any]  # takes tqdm's keyword arguments
WRITE_BUFFER_BYTES = 2**20
TRAIN_TEXT_FILE, VALIDATION_TEXT_FILE = "input.txt", "validation.txt"  # temporary


def read_corpus(
    sources: Sources,
    reader: Reader,
    directory: Path,
    verbatim: bool,
    create_progress_bar: ProgressBarFactory,
) -> tuple[Split, Split | None]:
    """Read and clean the training files and any validation files, into one file for each."""

    def read_split(files: list[Path], path: Path) -> Split:
        statistics = SplitStatistics()
        chunks = (chunk for file in files for chunk in reader.read_file(file))
        cleaned = clean_text(chunks, statistics, repair=not verbatim)
        with path.open("wb", buffering=WRITE_BUFFER_BYTES) as file:
            file.writelines(create_progress_bar(iterable=cleaned, desc="Reading", unit=" records"))
        source = files[0] if len(files) == 1 else files[0].parent
        if statistics.chats_read and not statistics.stories:
            raise UserError(explain_missing_targets(statistics, source))
        if not statistics.stories:
            raise UserError(f"{source} holds no text. Give a file with at least one document.")
        return Split(TextSpans(path), statistics)

    validation = None
    if sources.validation:  # first, because it is small: an error in it is reported at once
        validation = read_split(sources.validation, directory / VALIDATION_TEXT_FILE)
    return read_split(sources.train, directory / TRAIN_TEXT_FILE), validation


def split_corpus(
    train: Split, validation: Split | None, verbatim: bool, synthetic: bool
) -> SplitCorpus:
    """Hold out a validation split, or deduplicate the given one against the training split."""
    if validation is None:
        return split_train_validation(train, deduplicate=not verbatim)
    if verbatim:
        return SplitCorpus(train, validation, "given")
    # All synthetic stories are made of the same few sentences, by design.
    return select_given_split(train, validation, exact_only=synthetic)


def tokenize_corpus(
    corpus: SplitCorpus,
    tokenizer: Any,
    encode_chat: ChatEncoder,
    directory: Path,
    create_progress_bar: ProgressBarFactory,
) -> None:
    """Write each split's token file and mask file, and delete the cleaned text."""

    def tokenize_split(split: Split, token_path: Path, mask_path: Path) -> None:
        if corpus.has_chats or not can_encode_by_word(tokenizer):
            batches = encode_chats(split.text, tokenizer, split.statistics, encode_chat)
        else:
            batches = encode_text_file(split.text, tokenizer)
        with (
            token_path.open("wb") as token_file,
            mask_path.open("wb") as mask_file,
            create_progress_bar(
                total=split.statistics.bytes, desc="Tokenizing", unit="B", unit_scale=True
            ) as progress_bar,
        ):
            for batch in batches:
                token_file.write(batch.tokens.data)
                mask_file.write(batch.mask)
                split.statistics.tokens += len(batch.tokens)
                progress_bar.update(batch.text_bytes)

    tokenize_split(
        corpus.train,
        directory / token_format.TRAIN_FILE,
        directory / token_format.TRAIN_MASK_FILE,
    )
    tokenize_split(
        corpus.validation,
        directory / token_format.VALIDATION_FILE,
        directory / token_format.VALIDATION_MASK_FILE,
    )
    for name in (TRAIN_TEXT_FILE, VALIDATION_TEXT_FILE):
        (directory / name).unlink(missing_ok=True)


def write_metadata(
    corpus: SplitCorpus,
    sources: Sources,
    tokenizer: Any,
    directory: Path,
    command: str,
    verbatim: bool,
) -> dict[str, Any]:
    """Write vocabulary.json and meta.json, and return the content of meta.json."""
    metadata = {
        "format": token_format.select_format(corpus.has_chats, tokenizer.vocabulary),
        "chats": corpus.has_chats,
        "source": sources.description,
        "command": command,
        "synthetic": sources.synthetic,
        "verbatim": verbatim,
        "vocab_size": len(tokenizer.pieces),
        "split": corpus.method,
        "validation_overlap": corpus.overlap,
        "train": asdict(corpus.train.statistics),
        "validation": asdict(corpus.validation.statistics),
    }
    if sources.manifest and sources.manifest.dataset:
        metadata["dataset"] = sources.manifest.dataset
        if sources.manifest.subset:
            metadata["subset"] = sources.manifest.subset
    (directory / token_format.VOCABULARY_FILE).write_bytes(tokenizer.vocabulary.encode("utf-8"))
    (directory / token_format.META_FILE).write_text(json.dumps(metadata, indent=2) + "\n", "utf-8")
    return metadata
