"""The content of vocabulary.json: GPT-2's, or that of a byte-level BPE trained on a text."""

__lazy_modules__ = ["huggingface_hub", "tiktoken.load"]  # only GPT-2's vocabulary needs them

import base64
import heapq
import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise
from pathlib import Path

import regex
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks

from .. import UserError, summarize_error

# tiktoken's own download host is blocked on many networks. The hub has the same two files,
# as these hashes, the ones that tiktoken pins, prove.
REPOSITORY = "openai-community/gpt2"
REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
VOCABULARY_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"

# A pre-tokenization pattern splits text into words, and no token spans two. GPT-2's splits at every
# vowel sign of Hindi, Tamil or Thai. Qwen 3.5's keeps such combining marks (\p{M}) in the word, and
# llama.cpp knows it by name.
GPT2_PATTERN = (
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
)
LEARNED_PATTERN = (
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

SAMPLE_BYTES = 32_000_000
SAMPLE_DISTINCT_BYTES = 2_000_000  # training takes time and memory for each distinct word
SAMPLE_CHUNK_BYTES = 50_000
MAX_TOKEN_BYTES = 128


def serialize_vocabulary(pattern: str, tokens: Iterable[bytes]) -> str:
    """Return all that rebuilds the tokenizer offline. End-of-text has the next token ID."""
    encoded = [base64.b64encode(token).decode("ascii") for token in tokens]
    return json.dumps({"pattern": pattern, "tokens": encoded})


def load_gpt2_vocabulary() -> str:
    merges, tokens = download_tokenizer_file("merges.txt"), download_tokenizer_file("vocab.json")
    try:
        ranks = data_gym_to_mergeable_bpe_ranks(merges, tokens, MERGES_SHA256, VOCABULARY_SHA256)
    except ValueError:
        cache = Path(merges).parents[2]
        raise UserError(f"GPT-2's tokenizer is damaged. Delete {cache} and run again.") from None
    return serialize_vocabulary(GPT2_PATTERN, sorted(ranks, key=ranks.__getitem__))


def download_tokenizer_file(name: str) -> str:
    """Return the path of one of GPT-2's files. Once it is cached, this needs no network."""
    try:
        return hf_hub_download(REPOSITORY, name, revision=REVISION)
    except Exception as error:  # the classes vary with the hub's HTTP library
        raise UserError(
            f"cannot fetch GPT-2's tokenizer from the Hugging Face hub ({summarize_error(error)}). "
            "Connect once for 1.5 MB, or train a vocabulary on your text with --vocab-size."
        ) from None


def train_bpe(blocks: Iterable[bytes], total_bytes: int, vocab_size: int) -> str:
    """Byte-pair encoding: start from the 256 bytes, and keep merging the most frequent pair."""
    tokens = [bytes([byte]) for byte in range(256)]
    counts = count_words(blocks, total_bytes) if vocab_size > len(tokens) + 1 else {}
    # A word is a string with a character for each token, chr(id), so a pair is a substring.
    words, frequencies = [word.decode("latin-1") for word in counts], list(counts.values())
    pair_counts: dict[str, int] = defaultdict(int)
    word_indices: dict[str, list[int]] = defaultdict(list)  # an inverted index, by pair
    for index, word in enumerate(words):
        for left, right in pairwise(word):
            pair_counts[left + right] += frequencies[index]
            word_indices[left + right].append(index)
    heap = sorted((-count, pair) for pair, count in pair_counts.items())

    while heap and len(tokens) + 1 < vocab_size:
        priority, pair = heapq.heappop(heap)
        if pair_counts[pair] != -priority:  # it has become rarer since it was queued
            if pair_counts[pair] > 0:
                heapq.heappush(heap, (-pair_counts[pair], pair))
            continue
        merged, new_pairs = chr(len(tokens)), set()
        tokens.append(tokens[ord(pair[0])] + tokens[ord(pair[1])])
        for index in word_indices.pop(pair):
            while (offset := words[index].find(pair)) >= 0:
                before, after = words[index][:offset], words[index][offset + 2 :]
                words[index] = before + merged + after
                # Only the pairs with the two neighbors change.
                left, right = before[-1:], after[:1]
                for old, new in (left + pair[0], left + merged), (pair[1] + right, merged + right):
                    if len(new) == 2:
                        pair_counts[old] -= frequencies[index]
                        pair_counts[new] += frequencies[index]
                        word_indices[new].append(index)
                        new_pairs.add(new)
        for new in new_pairs:
            if pair_counts[new] > 0:
                heapq.heappush(heap, (-pair_counts[new], new))

    if len(tokens) + 1 < vocab_size:
        raise UserError(
            f"the training text has too few distinct words for {vocab_size:,} tokens. "
            f"Pass --vocab-size {len(tokens) + 1} or less, or add text."
        )
    return serialize_vocabulary(LEARNED_PATTERN, tokens)


def count_words(blocks: Iterable[bytes], total_bytes: int) -> dict[bytes, int]:
    """Count the words of a small text, or of a deterministic sample of chunks of a large one."""
    rng = random.Random(0)
    sample = []
    for block in blocks:
        for offset in range(0, len(block), SAMPLE_CHUNK_BYTES):
            if rng.random() < SAMPLE_BYTES / total_bytes:
                sample.append(block[offset : offset + SAMPLE_CHUNK_BYTES])
    rng.shuffle(sample)

    pattern = regex.compile(LEARNED_PATTERN)
    word_counts: Counter[str] = Counter()
    distinct_bytes = 0
    for chunk in sample:
        # Invalid UTF-8 is a separator, or a character that the chunk's edge has cut.
        documents = chunk.decode("utf-8", "replace").split("\ufffd")
        chunk_counts = Counter(chain.from_iterable(map(pattern.findall, documents)))
        new_words = chunk_counts.keys() - word_counts.keys()
        distinct_bytes += sum(len(word.encode()) for word in new_words)
        word_counts.update(chunk_counts)
        if distinct_bytes > SAMPLE_DISTINCT_BYTES:
            break
    return {word.encode()[:MAX_TOKEN_BYTES]: count for word, count in word_counts.items()}
