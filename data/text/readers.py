"""Readers that turn a file of any supported format into documents and chats."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from .. import UserError, summarize_error
from . import json_files, records, tables
from .chat_records import Turn
from .json_files import reject_binary
from .records import RECORD_LIMIT
from .tables import HEADER_SEARCH_LINES

# (text or chat, whether the document ends here). Nearly every document is one chunk. A book is
# many, so that it never has to fit in memory.
TextChunk = tuple[str | list[Turn], bool]

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jl", ".jsonlines")
RECORD_SUFFIXES = (".csv", ".tsv", ".parquet", ".json", *JSON_LINES_SUFFIXES)
SUFFIXES = (".txt", ".text", ".md", *RECORD_SUFFIXES)
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
UNSUPPORTED_FORMATS = {
    ".zip .tar .tgz .7z .rar .xz": "an archive. Unpack it, and name the file or directory inside",
    ".xlsx .xlsm .xls .ods .numbers": "a spreadsheet. Save it as CSV",
    ".docx .doc .odt .rtf .pages .pdf .epub": "a formatted document. Save it as plain text",
}
BLOCK_CHARACTERS = 1_000_000  # how much of a text file is read at once
END_OF_TEXT = "<|endoftext|>"
SEPARATORS = {None: "", "blank-line": r"|\n[^\S\n]*\n", "line": r"|\n"}  # besides END_OF_TEXT
UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


def detect_format(path: Path) -> str:
    """Return the suffix, or for a compressed file the one before it."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@dataclass
class Reader:
    """Reads files, and collects `notes` for the user on how it interpreted them."""

    encoding: str = "utf-8"
    column: str | None = None
    separator: str | None = None
    notes: list[str] = field(default_factory=list)

    def read_file(self, path: str | Path) -> Iterator[TextChunk]:
        path = Path(path)
        for suffixes, advice in UNSUPPORTED_FORMATS.items():
            if detect_format(path) in suffixes.split():
                raise UserError(f"{path} is {advice}.")
        try:
            yield from self.read_chunks(path, detect_format(path))
        except UnicodeError:
            raise UserError(
                f"{path} is not {self.encoding} text. If it is text, name its encoding, as in "
                "--encoding cp1252 or --encoding utf-16. If it is an archive, unpack it."
            ) from None
        except ValueError as error:
            raise UserError(f"{path}: {error}") from None
        except OSError as error:
            if error.errno:  # from the operating system, not from the decompressor
                raise
            if "too much memory" in str(error):
                raise UserError(
                    f"{path} was compressed with zstd --long. Decompress it with zstd -d --long=31."
                ) from None
            raise UserError(
                f"{path} is truncated or damaged ({summarize_error(error)}). Copy it again."
            ) from None

    def read_chunks(self, path: Path, suffix: str) -> Iterator[TextChunk]:
        reopen = partial(self.open_text, path)
        if suffix not in RECORD_SUFFIXES and (self.column or not self.separator):
            suffix = self.sniff_format(reopen) or suffix
        if suffix not in RECORD_SUFFIXES:
            with reopen() as file:
                yield from self.read_text(file)
            return
        if self.separator:
            self.notes.append(f"--separator is for text files. A {suffix} record stays whole.")
        if suffix == ".parquet":
            rows = tables.read_parquet(path, self.column, self.notes)
        elif suffix in (".csv", ".tsv"):
            rows = tables.read_csv(reopen, self.column, self.notes)
        elif suffix == ".json":
            rows = json_files.read_json(reopen, self.column, self.notes)
        else:
            values = json_files.read_json_lines(reopen)
            rows = records.select_fields(values, self.column, self.notes)
        for document in records.extract_documents(rows, self.notes):
            yield document, True

    def sniff_format(self, reopen: json_files.Opener) -> str | None:
        """Return the suffix for a text file that starts with a JSON record or a table's header."""
        with reopen() as file:
            lines = [reject_binary(file.readline(RECORD_LIMIT)) for _ in range(HEADER_SEARCH_LINES)]
        if json_files.is_record(lines[0]):
            suffix = ".jsonl"
        elif END_OF_TEXT not in "".join(lines) and tables.has_header(lines, self.column):
            suffix = ".csv"
        elif self.column:
            raise UserError(
                f"it is plain text, or has no column {self.column!r}. Leave out --column."
            )
        else:
            return None
        if not self.column:
            self.notes.append(f"Read as a {suffix} file, judging by the first lines.")
        return suffix

    def open_text(self, path: Path) -> TextIO:
        """Open the file decompressed and decoded, with CRLF as "\\n" and no byte-order mark."""
        compression = COMPRESSIONS.get(path.suffix.lower())

        def open_decoded() -> TextIO:
            stream = pa.input_stream(path.open("rb"), compression)
            return io.TextIOWrapper(io.BufferedReader(stream), self.encoding)

        file = open_decoded()
        if file.read(1) == "\ufeff":
            return file
        file.close()
        return open_decoded()  # a compressed file cannot seek

    def read_text(self, file: TextIO) -> Iterator[TextChunk]:
        """Yield the documents between separators, or one document of any length."""
        separator = re.compile(re.escape(END_OF_TEXT) + SEPARATORS[self.separator])
        remainder, in_document, is_single_document = "", False, True
        while block := reject_binary(file.read(BLOCK_CHARACTERS)):
            *documents, remainder = separator.split(remainder + block)
            for document in documents:
                if in_document or not self.separator or document.strip():  # skip extra blank lines
                    yield document, True
                in_document = is_single_document = False
            if len(remainder) > BLOCK_CHARACTERS and (head := UP_TO_LAST_WORD_END.match(remainder)):
                yield head.group(), False  # a cut at a word's end splits no separator
                remainder, in_document = remainder[head.end() :], True
            if len(remainder) > RECORD_LIMIT:
                raise UserError(
                    f"no word ends within {RECORD_LIMIT:,} characters. Break the text into lines."
                )
        if (
            in_document or remainder.strip()
        ):  # the newline after the last separator is not a document
            yield remainder, True
            if is_single_document and not self.separator:
                self.notes.append(
                    f"A text file with no {END_OF_TEXT} was read as one document, like a book. "
                    "If it holds many documents, pass --separator blank-line or --separator line."
                )
