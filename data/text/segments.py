"""Segments, the unit of splitting and deduplication: a document, or a chunk of a long document."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from . import BLOCK_BYTES, DOCUMENT_SEPARATOR, TARGET_MARKER, TURN_SEPARATOR

CHUNK_BYTES = 1_000
# Where a chunk may end, best first: a pattern, and the search range in units of `chunk_bytes`.
CHUNK_BOUNDARIES = (
    (rb"\n\n(?!\n)", 2),  # after a paragraph
    (rb"\n\n(?!\n)", 4),
    (rb"\n(?=\S)", 2),  # before a line that is not indented
    (rb"\n", 2),  # after any line
    (rb"\n", 4),
    (rb"\n", 16),
    (rb"\S(?= )", 2),  # after a word
    (rb"(?=[^\x80-\xbf])", 2),  # between UTF-8 characters
)
MAX_LAST_CHUNK_RATIO = 2.5  # a remainder of up to this many times `chunk_bytes` is not cut again
BOUNDARY_HASH_BYTES = 16
SEGMENT_DTYPE = np.dtype(
    [
        ("start", "i8"),
        ("size", "i8"),
        ("hash", "u8"),
        ("starts_document", "?"),
        ("is_document", "?"),
    ]
)


@dataclass(frozen=True)
class TextSpans:
    """Some (start, stop) byte ranges of a file, or all of it. Iterating reads them in blocks."""

    path: Path
    spans: Sequence[Sequence[int]] = ()

    def __iter__(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for start, stop in self.spans or [(0, self.path.stat().st_size)]:
                for offset in range(start, stop, BLOCK_BYTES):
                    block = read_bytes(file, offset, min(BLOCK_BYTES, stop - offset))
                    yield block
                if not block.endswith(DOCUMENT_SEPARATOR):
                    yield DOCUMENT_SEPARATOR  # so that text from two spans is never joined


def read_bytes(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def remove_system_prompt(chat: bytes) -> bytes:
    return chat[max(chat.find(TURN_SEPARATOR + b"user\n"), 0) :]


def iter_document_spans(path: Path) -> Iterator[tuple[int, int, int, int]]:
    """Yield each document's start and stop offsets, and its size and hash without any markers."""
    start, stop, size, digest = 0, 0, 0, xxhash.xxh3_64()
    for block in TextSpans(path):
        *document_ends, remainder = block.split(DOCUMENT_SEPARATOR)
        for document_end in document_ends:
            text = document_end.replace(TARGET_MARKER, b"")
            digest.update(text)
            stop += len(document_end) + 1
            yield start, stop, size + len(text) + 1, digest.intdigest()
            digest.reset()
            start, size = stop, 0
        text = remainder.replace(TARGET_MARKER, b"")
        digest.update(text)
        stop += len(remainder)
        size += len(text)


def read_chunk(file: BinaryIO, offset: int, remaining_bytes: int, chunk_bytes: int) -> bytes:
    """Content-defined chunking: of the possible boundaries, take the one whose preceding bytes
    have the lowest hash, so that two copies of a text are cut at the same words."""
    if remaining_bytes <= MAX_LAST_CHUNK_RATIO * chunk_bytes:
        return read_bytes(file, offset, remaining_bytes)

    def hash_boundary(end: int) -> int:
        return zlib.crc32(text[max(end - BOUNDARY_HASH_BYTES, 0) : end])

    for pattern, search_ratio in CHUNK_BOUNDARIES:
        # The last character and its DOCUMENT_SEPARATOR stay together.
        text = read_bytes(file, offset, min(search_ratio * chunk_bytes, remaining_bytes - 2))
        if ends := [match.end() for match in re.compile(pattern).finditer(text, chunk_bytes // 2)]:
            return text[: min(ends, key=hash_boundary)]
    return read_bytes(file, offset, remaining_bytes)


def iter_segments(
    path: Path, max_document_bytes: float, chunk_bytes: int
) -> Iterator[tuple[int, int, int, bool, bool]]:
    """Yield a row of SEGMENT_DTYPE for each segment. A chat is never cut."""
    with path.open("rb") as file:
        for start, stop, size, document_hash in iter_document_spans(path):
            if size <= max_document_bytes or read_bytes(file, start, 1) == TURN_SEPARATOR:
                yield start, size, document_hash, True, True
                continue
            offset = start
            while offset < stop:
                chunk = read_chunk(file, offset, stop - offset, chunk_bytes)
                yield offset, len(chunk), xxhash.xxh3_64_intdigest(chunk), offset == start, False
                offset += len(chunk)


class Segments:
    """An index of the segments of a split's file. Each array has one entry for each segment."""

    def __init__(
        self, path: Path, max_document_bytes: float, chunk_bytes: int = CHUNK_BYTES
    ) -> None:
        rows = np.fromiter(iter_segments(path, max_document_bytes, chunk_bytes), SEGMENT_DTYPE)
        self.path = path
        self.hashes = rows["hash"]
        self.starts_document = rows["starts_document"]
        self.is_document = rows["is_document"]
        self.offsets = np.append(rows["start"], path.stat().st_size)  # and the end of the last
        self.sizes = rows["size"]
        _, first_indices, inverse = np.unique(self.hashes, return_index=True, return_inverse=True)
        self.first_occurrence = first_indices[inverse]  # the first segment with the same bytes
        self.unique_indices = np.sort(first_indices)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def content_hashes(self) -> np.ndarray:
        """The hash of each segment's longest turn, or of all of a plain text. Chats that give one
        long answer to short questions are one text. Those that label long prompts are distinct."""
        texts = (text for batch in self.iter_batches(range(len(self))) for text in batch)
        turns = (max(remove_system_prompt(text).split(TURN_SEPARATOR), key=len) for text in texts)
        return np.fromiter(map(xxhash.xxh3_64_intdigest, turns), np.uint64)

    def iter_batches(self, indices: Iterable[int]) -> Iterator[list[bytes]]:
        """Yield the text of the segments at `indices`, in lists of about BLOCK_BYTES."""
        batch, batch_bytes = [], 0
        with self.path.open("rb") as file:
            for index in indices:
                start = self.offsets.item(index)
                text = read_bytes(file, start, self.offsets.item(index + 1) - start)
                batch.append(text.removesuffix(DOCUMENT_SEPARATOR))
                batch_bytes += len(text)
                if batch_bytes >= BLOCK_BYTES:
                    yield batch
                    batch, batch_bytes = [], 0
        if batch:
            yield batch

    def select_text(self, is_selected: np.ndarray) -> TextSpans:
        run_edges = np.flatnonzero(np.diff(is_selected, prepend=False, append=False))
        return TextSpans(self.path, self.offsets[run_edges].reshape(-1, 2).tolist())
