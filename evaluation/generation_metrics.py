"""Metrics of generated text: the EOS rate, the repetition rate and the memorization rate."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain, islice, takewhile

import numpy as np

from data.dataset import IGNORE_INDEX, Batch, TokenFile

TokenArray = TokenFile | np.ndarray
REPETITION_NGRAM_SIZE = 4
# Shorter n-grams, such as "Once upon a time, there was a", occur in most stories.
MEMORIZATION_NGRAM_SIZE = 12
TOKENS_PER_WORD = 4  # 16-bit token IDs in a 64-bit word
# An odd multiplier for each of an n-gram's three words.
HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)
PREFILTER_BITS = 22  # a table of 4 MB, indexed by a hash's high bits
CHUNK_TOKENS = 1 << 16  # training tokens hashed at a time
# Reference documents are read from the start of the split, assuming that their mean length is at
# most this multiple of `max_tokens`.
MAX_LENGTH_RATIO = 8


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    ended: bool  # whether it reached EOS within the token limit


def get_reference_documents(
    tokens: TokenArray, count: int, max_tokens: int, eos_token_id: int
) -> list[Sample]:
    """Return the first `count` documents, truncated to `max_tokens` as generated ones are."""
    prefix = tokens[: count * max_tokens * MAX_LENGTH_RATIO]
    documents = np.split(prefix, np.flatnonzero(prefix == eos_token_id) + 1)[:count]
    samples = []
    for document in filter(len, documents):
        content = document[document != eos_token_id].tolist()
        samples.append(Sample(content[:max_tokens], ended=eos_token_id in document[:max_tokens]))
    return samples


def get_reference_chunks(
    tokens: TokenArray, count: int, max_tokens: int, eos_token_id: int
) -> list[Sample]:
    """Return the first `count` chunks of a single document, where EOS only marks split points."""
    starts = range(0, len(tokens), max_tokens)[:count]
    chunks = (tokens[start : start + max_tokens] for start in starts)
    return [Sample(chunk[chunk != eos_token_id].tolist(), ended=False) for chunk in chunks]


def get_reference_replies(
    batches: list[Batch], count: int, max_tokens: int, eos_token_ids: Collection[int]
) -> tuple[list[list[int]], list[Sample]]:
    """Return the prompt of the first reply of each of `count` chats, and those replies."""
    chats = chain.from_iterable(zip(*batch, strict=True) for batch in batches)
    terminators = {IGNORE_INDEX, *eos_token_ids}
    prompts, replies = [], []
    for inputs, targets in islice(chats, count):
        start = int((targets != IGNORE_INDEX).nonzero()[0])
        prompts.append(inputs[: start + 1].tolist())
        reply = targets[start : start + max_tokens].tolist()
        content = list(takewhile(lambda token: token not in terminators, reply))
        replies.append(Sample(content, ended=any(token in eos_token_ids for token in reply)))
    return prompts, replies


def compute_repetition_rate(samples: list[Sample]) -> float:
    """Return the fraction of 4-grams that occur earlier in the same sample."""
    ngram_count = repeated_count = 0
    for sample in samples:
        starts = range(len(sample.tokens) - REPETITION_NGRAM_SIZE + 1)
        ngrams = [tuple(sample.tokens[start : start + REPETITION_NGRAM_SIZE]) for start in starts]
        ngram_count += len(ngrams)
        repeated_count += len(ngrams) - len(set(ngrams))
    return repeated_count / max(1, ngram_count)


def hash_ngrams(tokens: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each 12-gram."""
    ngram_count = len(tokens) - MEMORIZATION_NGRAM_SIZE + 1
    if ngram_count <= 0:
        return np.empty(0, dtype=np.uint64)
    # Overlapping 64-bit words, one starting at each token.
    word_count = len(tokens) - TOKENS_PER_WORD + 1
    words = np.ndarray(word_count, "<u8", tokens.astype("<u2"), strides=(2,)).copy()
    words ^= words >> np.uint64(29)  # multiplication only carries upward, so mix the high bits down
    hashes = np.zeros(ngram_count, dtype=np.uint64)
    for index, multiplier in enumerate(HASH_MULTIPLIERS):
        start = index * TOKENS_PER_WORD
        hashes += words[start : start + ngram_count] * multiplier
    return hashes


def find_ngrams(sorted_hashes: np.ndarray, tokens: TokenArray) -> np.ndarray:
    """Return a mask of the `sorted_hashes` that occur in `tokens`, which are read in chunks."""
    is_found = np.zeros(len(sorted_hashes), dtype=bool)
    if not len(sorted_hashes):
        return is_found
    shift = np.uint64(64 - PREFILTER_BITS)
    prefilter = np.zeros(1 << PREFILTER_BITS, dtype=bool)  # rejects most hashes before the search
    prefilter[sorted_hashes >> shift] = True
    for start in range(0, len(tokens), CHUNK_TOKENS):
        hashes = hash_ngrams(tokens[start : start + CHUNK_TOKENS + MEMORIZATION_NGRAM_SIZE - 1])
        candidates = hashes[prefilter[(hashes >> shift).view(np.int64)]]
        indices = np.searchsorted(sorted_hashes, candidates).clip(max=len(sorted_hashes) - 1)
        is_found[indices[sorted_hashes[indices] == candidates]] = True
    return is_found


def compute_memorization_rates(groups: list[list[Sample]], train_tokens: TokenArray) -> list[float]:
    """Return, for each group of samples, the fraction of its 12-grams that are in `train_tokens`.

    One pass over the training tokens serves all the groups.
    """
    group_hashes = []
    for samples in groups:
        hashes = chain.from_iterable(hash_ngrams(np.array(sample.tokens)) for sample in samples)
        group_hashes.append(np.fromiter(hashes, dtype=np.uint64))
    unique_hashes = np.unique(np.concatenate(group_hashes))
    is_found = find_ngrams(unique_hashes, train_tokens)
    return [
        float(is_found[np.searchsorted(unique_hashes, hashes)].sum() / max(1, len(hashes)))
        for hashes in group_hashes
    ]


def compute_generation_metrics(
    groups: list[list[Sample]], train_tokens: TokenArray
) -> list[dict[str, float]]:
    """Return the three rates of each group of samples, under their keys in evaluate.py's JSON."""
    memorization_rates = compute_memorization_rates(groups, train_tokens)
    return [
        {
            "ended": sum(sample.ended for sample in samples) / max(1, len(samples)),
            "repeated": compute_repetition_rate(samples),
            "copied": memorization_rate,
        }
        for samples, memorization_rate in zip(groups, memorization_rates, strict=True)
    ]
