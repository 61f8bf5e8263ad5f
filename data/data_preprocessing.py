"""Tokenize documents or chats for training: a downloaded data set, or your own files."""

__lazy_modules__ = [  # so that --help imports none of numpy, pyarrow and torch
    "data.text.bpe",
    "data.text.pipeline",
    "data.text.readers",
    "data.text.sources",
    "data.text.summary",
    "model.checkpoint",
    "model.convert.hf_tokenizer",
    "model.convert.hub",
    "model.loss_mask",
    "model.runtime.atomic_write",
    "model.tokenizer",
]

import argparse
import io
import json
import re
import shlex
import sys
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cli import (
    ArgumentParser,
    build_range_parser,
    configure_malloc,
    create_progress_bar,
    escape_control_codes,
    rewrite_commands,
    run_script,
)
from data import UserError, token_format
from data.text import DOWNLOAD_DIRECTORY, SAMPLE_DIRECTORY
from data.text.bpe import load_gpt2_vocabulary, train_bpe
from data.text.pipeline import read_corpus, split_corpus, tokenize_corpus, write_metadata
from data.text.readers import Reader
from data.text.sources import find_sources, read_manifest
from data.text.summary import format_summary
from data.token_format import DEFAULT_DIRECTORY, META_FILE, VOCABULARY_FILE
from model.checkpoint import read_checkpoint_file, resolve_checkpoint_path
from model.convert.hf_tokenizer import read_vocabulary
from model.convert.hub import is_hf_model
from model.loss_mask import encode_chat
from model.runtime.atomic_write import atomic_write
from model.tokenizer import Tokenizer

TOKEN_FILES = token_format.TRAIN_FILE, token_format.VALIDATION_FILE
MASK_FILES = token_format.TRAIN_MASK_FILE, token_format.VALIDATION_MASK_FILE
DEFAULT_ENCODING = "utf-8"
MIN_BYTES_PER_TOKEN = 3  # a GPT-2 token holds about 4 bytes of English, and under 2 of Russian
MIN_BPE_TRAINING_BYTES = 200_000  # a smaller text may have too few distinct words for 4,096 tokens


def parse_args() -> argparse.Namespace:
    parser = ArgumentParser(
        __doc__, "python data/data_preprocessing.py --input book.txt --vocab-size 4096"
    )
    parser.add_argument(
        "--input",
        type=Path,
        metavar="PATH",
        help="input text: a text, JSON Lines, JSON, CSV, TSV or parquet file, or a directory of "
        f"them (default: the download in {DOWNLOAD_DIRECTORY})",
    )
    parser.add_argument(
        "--validation",
        type=Path,
        metavar="PATH",
        help="validation text: a file or a directory (default: the input's own validation or test "
        "split, or else 5%% to 10%% of the input)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=DEFAULT_DIRECTORY,
        metavar="DIR",
        help="output directory for the token files",
    )
    parser.add_argument(
        "--column",
        metavar="NAME",
        help="text column or JSON key, which may be nested, as in post.body "
        "(default: text, story, the keys of a chat, or the only column)",
    )
    parser.add_argument(
        "--separator",
        choices=("blank-line", "line"),
        help="document separator in a text file, besides <|endoftext|>",
    )
    parser.add_argument(
        "--encoding",
        type=parse_encoding,
        default=DEFAULT_ENCODING,
        metavar="NAME",
        help="character encoding of the input files",
    )
    parser.add_argument(
        "--verbatim",
        action="store_true",
        help="no cleaning: skip mojibake repair, and deduplication between training and validation",
    )
    tokenizer_group = parser.add_mutually_exclusive_group()
    tokenizer_group.add_argument(
        "--vocab-size",
        type=build_range_parser(int, 257, 2**16),
        metavar="N",
        help="vocabulary size of a byte-level BPE trained on the text: from 257 (one token for "
        "each byte) to 65,536 (the range of uint16) (default: GPT-2's tokenizer)",
    )
    tokenizer_group.add_argument(
        "--tokenizer-from",
        type=lambda name: name if name.startswith("hf:") else Path(name),
        metavar="PATH",
        help="source of the tokenizer and chat template, as for fine-tuning: a checkpoint, a run, "
        "a token directory or hf:OWNER/NAME",
    )
    return parser.parse_args()


def parse_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"needs a name such as cp1252, not {name!r}") from None
    return name


def format_command(args: argparse.Namespace) -> str:
    """Return the command, less its --out, that reproduces these tokens from any directory."""
    values = vars(args) | {"input": args.input or DOWNLOAD_DIRECTORY}
    del values["out"]
    if values["encoding"] == DEFAULT_ENCODING:
        del values["encoding"]
    arguments = ["python", "data/data_preprocessing.py"]
    for name, value in values.items():
        option = "--" + name.replace("_", "-")
        if value is True:
            arguments.append(option)
        elif value:
            text = str(value.absolute() if isinstance(value, Path) else value)
            arguments += [f"{option}={text}"] if text.startswith("-") else [option, text]
    return shlex.join(arguments)


def read_previous_metadata(output_directory: Path) -> dict[str, Any] | None:
    """Return the meta.json that will be replaced. Raise if any other file would be overwritten."""
    try:
        metadata = json.loads((output_directory / META_FILE).read_bytes())
        numbers = metadata["format"], metadata["train"]["tokens"], metadata["validation"]["tokens"]
        if all(isinstance(number, int) for number in numbers):
            return metadata
    except (OSError, ValueError, KeyError, TypeError):
        pass
    for name in (META_FILE, VOCABULARY_FILE, *TOKEN_FILES, *MASK_FILES):
        if (output_directory / name).exists():
            raise UserError(
                f"{output_directory / name} would be overwritten, and {output_directory} is not a "
                "complete token directory. Move the file, or choose another --out."
            )
    return None


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Load the tokenizer that --tokenizer-from names."""
    if is_hf_model(source):
        return Tokenizer(read_vocabulary(source))
    path = Path(source)
    if not path.exists():
        raise UserError(
            f"--tokenizer-from {path} does not exist. Name a checkpoint, a token directory or "
            "hf:OWNER/NAME."
        )
    vocabulary_path = path if path.name == VOCABULARY_FILE else path / VOCABULARY_FILE
    if not vocabulary_path.is_file():
        _, _, tokenizer = read_checkpoint_file(resolve_checkpoint_path(path))
        return tokenizer
    try:
        return Tokenizer(vocabulary_path.read_bytes().decode("utf-8"))
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{vocabulary_path} is damaged. Copy it again, or name a checkpoint."
        ) from None


def preprocess(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """Write the token directory. Return the content of its meta.json, and notes for the user."""
    if args.input is None and read_manifest(DOWNLOAD_DIRECTORY) is None:
        raise UserError(
            f"there is no download in {DOWNLOAD_DIRECTORY}. Run python data/data_download.py, pass "
            "your own text with --input, or for synthetic stories run python data/data_sample.py "
            f"and pass --input {SAMPLE_DIRECTORY}."
        )
    sources = find_sources(args.input or DOWNLOAD_DIRECTORY, args.validation)
    reader = Reader(args.encoding, args.column, args.separator)
    if args.tokenizer_from:
        tokenizer = load_tokenizer(args.tokenizer_from)
    elif not args.vocab_size:
        tokenizer = Tokenizer(load_gpt2_vocabulary())

    with atomic_write(args.out, index=META_FILE) as directory:
        train, validation = read_corpus(
            sources, reader, directory, args.verbatim, create_progress_bar
        )
        corpus = split_corpus(train, validation, args.verbatim, sources.synthetic)
        if args.vocab_size:  # after the split, so that the BPE never sees validation text
            train_bytes = corpus.train.statistics.bytes
            tokenizer = Tokenizer(train_bpe(corpus.train.text, train_bytes, args.vocab_size))
        chat_encoder = partial(encode_chat, tokenizer, source=str(args.tokenizer_from))
        tokenize_corpus(corpus, tokenizer, chat_encoder, directory, create_progress_bar)
        metadata = write_metadata(
            corpus, sources, tokenizer, directory, format_command(args), args.verbatim
        )
    if not corpus.has_chats:
        for name in MASK_FILES:  # unused, and written only to replace any previous ones
            (args.out / name).unlink()
    return metadata, list(dict.fromkeys(sources.notes + reader.notes + corpus.notes))


def print_line(text: str) -> None:
    print(escape_control_codes(rewrite_commands(text)))


def print_paragraph(text: str) -> None:
    """Print wrapped text. An option and its value stay on one line, so that they can be copied."""
    text = re.sub(r"(--[a-z-]+) ", "\\1\xa0", text)
    print_line(textwrap.fill(text, 80, break_on_hyphens=False).replace("\xa0", " "))


def print_vocabulary_summary(metadata: dict[str, Any], is_gpt2: bool) -> None:
    train_bytes = metadata["train"]["bytes"]
    bytes_per_token = train_bytes / metadata["train"]["tokens"]
    name = "GPT-2's " if is_gpt2 else ""
    print_line(
        f"Vocabulary: {name}{metadata['vocab_size']:,} tokens, "
        f"{bytes_per_token:.1f} bytes of text per token"
    )
    if is_gpt2 and bytes_per_token < MIN_BYTES_PER_TOKEN:
        vocab_size = 4096 if train_bytes > MIN_BPE_TRAINING_BYTES else 257
        print_paragraph(
            "GPT-2's tokenizer compresses this text poorly. For a vocabulary of its own and a "
            f"smaller model, pass --vocab-size {vocab_size}."
        )


def main() -> None:
    args = parse_args()
    previous = read_previous_metadata(args.out)
    configure_malloc()
    metadata, notes = preprocess(args)

    for line in format_summary(metadata):
        print_line(line)
    print_vocabulary_summary(metadata, is_gpt2=not (args.vocab_size or args.tokenizer_from))
    for note in notes:
        print_paragraph(note)
    if previous:
        source = previous.get("source", "an earlier run")
        print_paragraph(f"Replaced {previous['train']['tokens']:,} training tokens from {source}.")
        if previous.get("command", metadata["command"]) != metadata["command"]:
            print_line(f"To make those again, add an --out to:\n  {previous['command']}")
    print_line(f"Wrote {'synthetic ' if metadata['synthetic'] else ''}tokens to {args.out}")


if __name__ == "__main__":
    run_script(main)
