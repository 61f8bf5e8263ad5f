"""Time the whole preprocessing command beside a plain tiktoken loop, and compare their token IDs.

The input is the documents of --text, repeated to each size.
"""

__lazy_modules__ = ["numpy", "pyarrow", "pyarrow.parquet", "tiktoken"]

import argparse
import base64
import csv
import hashlib
import json
import tempfile
import time
from collections.abc import Iterator
from itertools import batched, cycle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tiktoken

from benchmarks.harness import time_script
from cli import ArgumentParser, build_range_parser, run_script
from data.token_format import META_FILE, TOKEN_DTYPE, TRAIN_FILE, VOCABULARY_FILE
from model import UserError

SEPARATOR = "<|endoftext|>"
FORMATS = ("txt", "book", "jsonl", "json", "csv", "tsv", "parquet")


def parse_args() -> argparse.Namespace:
    parser = ArgumentParser(__doc__, "python -m benchmarks.preprocessing --text stories.txt")
    parser.add_argument(
        "--text", type=Path, required=True, help=f"UTF-8 documents with {SEPARATOR} between them"
    )
    parser.add_argument(
        "--megabytes",
        type=build_range_parser(int, 1, 100_000),
        nargs="+",
        default=[400],
        help="input sizes in MB",
    )
    parser.add_argument(
        "--readers",
        choices=FORMATS,
        nargs="+",
        help="time these formats with default options instead; a book is text with no separator",
    )
    return parser.parse_args()


def repeat_documents(documents: list[str], megabytes: int) -> Iterator[str]:
    size = 0
    for document in cycle(documents):
        if size >= megabytes * 10**6:
            return
        size += len(document.encode("utf-8"))
        yield document


def write_input(documents: Iterator[str], file_format: str, directory: Path) -> Path:
    path = directory / ("input.txt" if file_format == "book" else f"input.{file_format}")
    if file_format == "parquet":
        write_parquet(documents, path)
        return path
    with path.open("w", encoding="utf-8", newline="") as file:
        if file_format in ("csv", "tsv"):
            writer = csv.writer(file, delimiter="," if file_format == "csv" else "\t")
            writer.writerow(["id", "text"])
            writer.writerows(enumerate(documents))
        elif file_format == "jsonl":
            file.writelines(json.dumps({"text": document}) + "\n" for document in documents)
        elif file_format == "json":
            file.write("[" + json.dumps({"text": next(documents)}))
            file.writelines("," + json.dumps({"text": document}) for document in documents)
            file.write("]")
        else:
            separator = "\n\n" if file_format == "book" else f"\n{SEPARATOR}\n"
            file.writelines(document + separator for document in documents)
    return path


def write_parquet(documents: Iterator[str], path: Path) -> None:
    with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
        for rows in batched(documents, 500_000):
            writer.write_table(pa.table({"text": rows}))


def time_preprocessing(output_directory: Path, *options: str | Path) -> float:
    """Run the script, print its figures, and return its seconds."""
    result = time_script("data/data_preprocessing.py", "--out", output_directory, *options)
    seconds = result.seconds
    meta = json.loads((output_directory / META_FILE).read_text(encoding="utf-8"))
    tokens = meta["train"]["tokens"] + meta["validation"]["tokens"]
    print(
        f"{seconds:.1f} s, {tokens / seconds / 1e6:.1f}M tokens/s, peak {result.peak_mib:.0f} MiB"
    )
    return seconds


def time_tiktoken_loop(documents: Iterator[str], output_directory: Path) -> tuple[float, bytes]:
    """The baseline's seconds, without start-up or file access, and its token IDs' hash."""
    vocabulary = json.loads((output_directory / VOCABULARY_FILE).read_text(encoding="utf-8"))
    ranks = {base64.b64decode(token): rank for rank, token in enumerate(vocabulary["tokens"])}
    tokenizer = tiktoken.Encoding(
        "gpt2", pat_str=vocabulary["pattern"], mergeable_ranks=ranks, special_tokens={}
    )
    digest, seconds = hashlib.sha256(), 0.0
    for document in documents:
        start = time.perf_counter()
        tokens = np.array([*tokenizer.encode_ordinary(document), len(ranks)], TOKEN_DTYPE)
        seconds += time.perf_counter() - start
        digest.update(tokens.data)
    return seconds, digest.digest()


def hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def compare_with_tiktoken(documents: list[str], megabytes: int, directory: Path) -> None:
    path, output_directory = (
        write_input(repeat_documents(documents, megabytes), "txt", directory),
        directory / "tokens",
    )
    print(f"{megabytes:,} MB, default options: ", end="", flush=True)
    default = time_preprocessing(output_directory, "--input", path)

    print(f"{megabytes:,} MB, --vocab-size 4096: ", end="", flush=True)
    time_preprocessing(output_directory, "--input", path, "--vocab-size", "4096")

    # Only with nothing repaired or held out can train.bin equal the loop's output.
    validation = directory / "validation.txt"
    validation.write_text("The end.", encoding="utf-8")
    print(f"{megabytes:,} MB, --verbatim --validation: ", end="", flush=True)
    verbatim = time_preprocessing(
        output_directory, "--input", path, "--validation", validation, "--verbatim"
    )

    baseline_seconds, expected = time_tiktoken_loop(
        repeat_documents(documents, megabytes), output_directory
    )
    if hash_file(output_directory / TRAIN_FILE) != expected:
        raise AssertionError("preprocessing and tiktoken gave different token IDs")
    print(
        f"{megabytes:,} MB, tiktoken loop: {baseline_seconds:.1f} s, the same token IDs. "
        f"MicroLM is {baseline_seconds / default:.2f} times as fast by default, "
        f"and {baseline_seconds / verbatim:.2f} times verbatim."
    )


def main() -> None:
    args = parse_args()
    parts = args.text.read_text(encoding="utf-8-sig", errors="replace").split(SEPARATOR)
    documents = [part.strip() for part in parts if part.strip()]
    if len(documents) < 2:
        raise UserError(f"{args.text} needs several documents, with {SEPARATOR} between them.")
    for megabytes in args.megabytes:
        for file_format in args.readers or [None]:
            with tempfile.TemporaryDirectory() as name:
                directory = Path(name)
                if file_format is None:
                    compare_with_tiktoken(documents, megabytes, directory)
                    continue
                path = write_input(repeat_documents(documents, megabytes), file_format, directory)
                print(f"{megabytes:,} MB, {file_format}: ", end="", flush=True)
                time_preprocessing(directory / "tokens", "--input", path)


if __name__ == "__main__":
    run_script(main)
