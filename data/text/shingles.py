"""Shingles: hashes of short windows of text, by which deduplication compares segments.

Only loss targets are hashed, after case folding and with all whitespace removed.
"""

import math
import re
import string
from collections.abc import Iterator

import numpy as np
import xxhash

from . import DOCUMENT_SEPARATOR, TARGET_MARKER, TURN_SEPARATOR, map_threaded
from .segments import Segments, remove_system_prompt

MIN_SHINGLE_BYTES = 16
MIN_REPLY_BYTES = 24  # a shorter reply is a number or a class label, which any prompt may share
# Windows are sampled, for speed, down to whichever of these counts needs the higher rate.
MIN_CORPUS_SHINGLES = 2_000_000
MIN_QUERY_SHINGLES = 32

WORD_BYTES = 8  # a window is hashed one uint64 at a time
HASH_MULTIPLIERS = np.random.RandomState(0).randint(0, 2**64, 16, np.uint64) | np.uint64(1)
LOSS_TARGET = re.compile(TARGET_MARKER + b"([^" + TURN_SEPARATOR + b"]*)")
NON_ASCII_SPACE = re.compile(r"[^\S\x00-\x20]")
ASCII_LOWERCASE = bytes(range(256)).lower()


def normalize_text(text: bytes) -> bytes:
    if not text.isascii():
        text = NON_ASCII_SPACE.sub("", text.decode(errors="ignore").casefold()).encode()
    return text.translate(ASCII_LOWERCASE, delete=string.whitespace.encode())


def extract_targets(document: bytes) -> bytes:
    """Return the normalized text that the model is trained to predict: for a chat, its replies."""
    if not document.startswith(TURN_SEPARATOR):
        return normalize_text(document)
    replies = normalize_text(b"".join(LOSS_TARGET.findall(document)))
    if len(replies) >= MIN_REPLY_BYTES:
        return replies
    # Substitute a hash of the exchange. It is too short for a window, so only an equal one matches.
    return xxhash.xxh3_64_digest(normalize_text(remove_system_prompt(document)))


def select_shingle_bytes(corpus_bytes: int) -> int:
    """Return a width at which unrelated text seldom matches: 32 bytes, about eight English words,
    up to 1 MB of text, and 8 more for each factor of 10."""
    return WORD_BYTES * max(math.ceil(math.log10(corpus_bytes)) - 2, 4)


def sort_unique(values: np.ndarray) -> np.ndarray:
    """`np.unique` for non-negative integers. Its hash table is several times slower than a sort."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) > 0]


class Windows:
    """A sample of the windows of some normalized texts. It is drawn by a hash of each
    window's first three bytes, so equal text gives equal samples."""

    def __init__(self, targets: list[bytes], sampling_rate: float) -> None:
        self.text_hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, targets), np.uint64)
        self.text_stops = np.cumsum([len(text) + 1 for text in targets])
        size = self.text_stops[-1]
        text = DOCUMENT_SEPARATOR.join([*targets, bytes(HASH_MULTIPLIERS.nbytes)])
        first, second, third = (np.frombuffer(text, np.uint8, size, shift) for shift in range(3))
        prefix_hashes = first * 37 + second * 101 + third * 211  # uint8 wraps around
        self.offsets = np.flatnonzero(prefix_hashes <= int(sampling_rate * 255))
        self.counts = np.diff(self.offsets.searchsorted(self.text_stops), prepend=0)
        self.text_indices = np.repeat(np.arange(len(targets)), self.counts)
        self.text = text

    def compute_hashes(self, width: int) -> np.ndarray:
        windows = np.ndarray(self.text_stops[-1], f"V{width}", self.text, strides=1)
        words = windows[self.offsets].view("<u8").reshape(-1, width // WORD_BYTES)
        return words @ HASH_MULTIPLIERS[: width // WORD_BYTES]


class ShingleIndex:
    """The shingles of the queries, which are the segments that may be validated on.

    Only these are held in memory. The corpus is streamed past them. A shingle's ID is its index in
    `hashes`, and the hash of a query's whole text is one of its shingles.
    """

    def __init__(self, segments: Segments, indices: np.ndarray, corpus_bytes: int) -> None:
        batches = [list(map(extract_targets, batch)) for batch in segments.iter_batches(indices)]
        self.sizes = np.array([len(text) for targets in batches for text in targets])
        # A short query has narrower windows, so that it has several.
        widths = self.sizes * 3 // 4 // WORD_BYTES * WORD_BYTES
        widths = widths.clip(MIN_SHINGLE_BYTES, select_shingle_bytes(corpus_bytes))
        self.widths = np.unique(widths[self.sizes >= widths]).tolist()
        rate_for_corpus = MIN_CORPUS_SHINGLES / (corpus_bytes + self.sizes.sum())
        rate_for_queries = MIN_QUERY_SHINGLES / max(self.sizes.mean(), 1)
        self.sampling_rate = min(max(rate_for_corpus, rate_for_queries), 1.0)

        text_hashes, window_hashes, window_queries = [], [], []
        start = 0
        for targets in batches:
            windows = Windows(targets, self.sampling_rate)
            queries = start + windows.text_indices
            remaining_bytes = windows.text_stops[windows.text_indices] - 1 - windows.offsets
            for width in self.widths:
                is_shingle = (widths[queries] == width) & (remaining_bytes >= width)
                window_hashes.append(windows.compute_hashes(width)[is_shingle])
                window_queries.append(queries[is_shingle])
            text_hashes.append(windows.text_hashes)
            start += len(targets)

        # `ids` and `queries` have an entry for each shingle of each query.
        all_hashes = np.concat(text_hashes + window_hashes)
        self.hashes, self.ids = np.unique(all_hashes, return_inverse=True)
        self.queries = np.concat([np.arange(len(indices)), *window_queries])
        self.text_ids = self.ids[: len(indices)]

        # A Bloom filter on the leading bits of a hash rejects most windows without a search.
        filter_bits = len(self.hashes).bit_length() + 4
        self.filter_shift = np.uint64(64 - filter_bits)
        self.filter = np.zeros(2**filter_bits, bool)
        self.filter[self.hashes >> self.filter_shift] = True

    def find_matches(self, hashes: np.ndarray, text_indices: np.ndarray) -> np.ndarray:
        """Return `text index * len(self.hashes) + shingle ID` for each hash that a query has."""
        candidates = np.flatnonzero(self.filter[(hashes >> self.filter_shift).view(np.int64)])
        # A search in sorted order stays in the cache.
        candidates = candidates[hashes[candidates].argsort()]
        ids = self.hashes.searchsorted(hashes[candidates]).clip(max=len(self.hashes) - 1)
        is_match = self.hashes[ids] == hashes[candidates]
        return (text_indices[candidates] * len(self.hashes) + ids)[is_match]

    def search_corpus(
        self, corpus: Segments, indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield, for each batch, its distinct (segment index, shingle ID) pairs as two arrays, and
        for each pair the number of windows in its segment."""

        def search_batch(documents: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
            windows = Windows(list(map(extract_targets, documents)), self.sampling_rate)
            matches = [self.find_matches(windows.text_hashes, np.arange(len(documents)))]
            for width in self.widths:
                hashes = windows.compute_hashes(width)
                matches.append(self.find_matches(hashes, windows.text_indices))
            return sort_unique(np.concat(matches)), windows.counts

        start = 0
        for matches, window_counts in map_threaded(search_batch, corpus.iter_batches(indices)):
            text_indices, ids = np.divmod(matches, len(self.hashes))
            yield indices[start + text_indices], ids, window_counts[text_indices]
            start += len(window_counts)

    def count_segments(self, corpus: Segments, indices: np.ndarray) -> np.ndarray:
        """Return each shingle's document frequency among the segments at `indices`."""
        frequencies = np.zeros(len(self.hashes), np.int64)
        for _, ids, _ in self.search_corpus(corpus, indices):
            np.add.at(frequencies, ids, 1)
        return frequencies

    def compute_overlaps(self, is_seen: np.ndarray) -> np.ndarray:
        """Return the fraction of each query's shingles that are seen: 1 if its whole text is."""
        overlaps = np.bincount(self.queries, is_seen[self.ids]) / np.bincount(self.queries)
        return np.where(is_seen[self.text_ids], 1.0, overlaps)
