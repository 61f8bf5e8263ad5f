"""Fast tokenization: the tokenizer's own token IDs, with each distinct word encoded only once.

Every pre-tokenization pattern starts a new token at the space after a word, so text can be split
there and the words encoded separately. A million words of stories have about 30,000 distinct ones.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..token_format import TOKEN_DTYPE
from . import DOCUMENT_SEPARATOR, map_threaded

BATCH_BYTES = 8_000_000
TAIL_BYTES = 50_000  # the end of a batch that is searched for a word boundary
WORD_CACHE_SIZE = 1_000_000
MAX_CACHED_WORD_BYTES = 64


class EncodedBatch(NamedTuple):
    text_bytes: int  # how much of the input it covers
    tokens: np.ndarray
    mask: bytes = b""  # for chats only


def can_encode_by_word(tokenizer: Any) -> bool:
    """Return False if an added token contains whitespace, and so may span two words."""
    return not any(character.isspace() for text in tokenizer.added_tokens for character in text)


def encode_text_file(blocks: Iterable[bytes], tokenizer: Any) -> Iterator[EncodedBatch]:
    """Yield the tokens in batches, with the end-of-text token for each DOCUMENT_SEPARATOR."""

    def encode_word(word: bytes) -> bytes:
        if word == DOCUMENT_SEPARATOR:
            token_ids = [tokenizer.end_of_text]
        else:
            token_ids = tokenizer.encode_ordinary(word.decode())
        return np.array(token_ids, TOKEN_DTYPE).tobytes()

    encode_cached_word = lru_cache(WORD_CACHE_SIZE)(encode_word)

    def encode_batch(text: bytes) -> EncodedBatch:
        words = split_words(text).dictionary_encode()  # the distinct words, and an index for each
        encoded_words = [
            encode_cached_word(word) if len(word) < MAX_CACHED_WORD_BYTES else encode_word(word)
            for word in words.dictionary.to_pylist()
        ]
        word_offsets = np.cumsum([0, *map(len, encoded_words)])
        lookup_table = build_binary_array(b"".join(encoded_words), word_offsets)
        # Arrow stores an array's values contiguously, so the result's buffer is the token stream.
        _, offsets, token_buffer = lookup_table.take(words.indices).buffers()
        buffer_bytes = np.frombuffer(offsets, np.int32)[len(words)]
        return EncodedBatch(len(text), np.frombuffer(token_buffer[:buffer_bytes], TOKEN_DTYPE))

    return map_threaded(encode_batch, filter(None, iter_batches(blocks)))


def iter_batches(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup the bytes into batches that end after a document or a word, or else after a line."""
    batch = bytearray()
    for block in blocks:
        batch += block
        if len(batch) < BATCH_BYTES:
            continue
        tail = bytes(batch[-TAIL_BYTES:])
        boundary = len(tail) - len(split_words(tail)[-1].as_py())
        if boundary == 0:
            whole_lines = tail.decode(errors="surrogateescape").rpartition("\n")[0].rstrip()
            boundary = len(whole_lines.encode(errors="surrogateescape"))
        # The tail may begin inside a character, so a boundary in its first bytes is unreliable.
        if boundary > 2:
            yield bytes(batch[: boundary - len(tail)])
            del batch[: boundary - len(tail)]
    yield bytes(batch)


def split_words(text: bytes) -> pa.Array:
    """Split at the space after each word and around each DOCUMENT_SEPARATOR, without copying."""
    codes = np.frombuffer(text, np.uint8)
    # Unicode's other spaces are two bytes from C2, or three from E1, E2 or E3.
    can_end_word = codes > 0x20
    can_end_word[1:] &= codes[:-1] != 0xC2
    can_end_word[2:] &= codes[:-2] - 0xE1 > 2  # uint8 wraps around
    is_separator = codes == ord(DOCUMENT_SEPARATOR)
    is_boundary = np.zeros(len(codes) + 1, bool)
    is_boundary[1:-1] = can_end_word[:-1] & (codes[1:] == ord(" "))
    is_boundary[:-1] |= is_separator
    is_boundary[1:] |= is_separator
    is_boundary[0] = is_boundary[-1] = True
    return build_binary_array(text, np.flatnonzero(is_boundary))


def build_binary_array(values: bytes, offsets: np.ndarray) -> pa.Array:
    """Return an Arrow array whose item i is `values[offsets[i] : offsets[i + 1]]`."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
