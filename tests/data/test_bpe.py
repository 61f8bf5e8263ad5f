import json
import random
import re
from collections import Counter
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from data.text import bpe
from model.convert.hf_tokenizer import build_tokenizer_json
from model.tokenizer import Tokenizer

FRAGMENTS = [*"aaab  \n\t'sдом日本🙂1.\xad", "   ", "the", "ing", "कि"]
TEXT = "".join(random.Random(0).choices(FRAGMENTS, k=20_000))


def train_vocabulary(text, size):
    return bpe.train_bpe([text.encode()], len(text.encode()), size)


@pytest.fixture(scope="module")
def bpe_tokenizer():
    return Tokenizer(train_vocabulary(TEXT, 700))


@pytest.fixture(scope="module")
def reference_tokenizer(bpe_tokenizer):
    """The same vocabulary as transformers and llama.cpp apply it."""
    return tokenizers.Tokenizer.from_str(
        json.dumps(build_tokenizer_json(bpe_tokenizer, add_start=False))
    )


def test_bpe_has_exact_size_and_is_deterministic(bpe_tokenizer):
    assert (len(set(bpe_tokenizer.pieces)), bpe_tokenizer.end_of_text) == (700, 699)
    assert len(bpe_tokenizer.encode(TEXT)) < len(TEXT.encode()) / 2
    assert train_vocabulary(TEXT, 700) == bpe_tokenizer.vocabulary


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=200).map("".join) | st.text())
def test_bpe_round_trips_and_matches_tokenizers_library(
    bpe_tokenizer, reference_tokenizer, document
):
    tokens = bpe_tokenizer.encoding.encode_ordinary(document)
    assert bpe_tokenizer.encoding.decode(tokens) == document
    assert tokens == reference_tokenizer.encode(document).ids


def test_bpe_of_size_257_has_one_token_per_byte():
    assert Tokenizer(train_vocabulary(TEXT, 257)).encode("aя") == list("aя".encode())


def test_bpe_size_error_names_largest_possible_size():
    with pytest.raises(ValueError, match="too few") as error:
        train_vocabulary(TEXT, 65_536)
    max_size = int(re.search(r"--vocab-size (\d+)", str(error.value))[1])
    assert len(json.loads(train_vocabulary(TEXT, max_size))["tokens"]) == max_size - 1


def test_count_words_samples_all_of_a_large_text(monkeypatch):
    monkeypatch.setattr(bpe, "SAMPLE_CHUNK_BYTES", 300)
    monkeypatch.setattr(bpe, "SAMPLE_BYTES", 6000)
    words = bpe.count_words([b"first " * 5000 + b"last " * 6000], 60_000)
    assert sum(len(word) * count for word, count in words.items()) == pytest.approx(6000, rel=0.4)
    assert min(words[b" first"], words[b" last"]) > 100


def test_bpe_merges_most_frequent_pair(bpe_tokenizer):
    """The textbook algorithm, which counts every pair anew for each token."""
    counts = bpe.count_words([TEXT.encode()], len(TEXT))
    words = {word.decode("latin-1"): count for word, count in counts.items()}
    for token in range(256, 320):
        pairs = Counter()
        for word, count in words.items():
            for left, right in pairwise(word):
                pairs[left + right] += count
        best = min(pairs, key=lambda pair: (-pairs[pair], pair))
        assert bpe_tokenizer.pieces[token] == b"".join(
            bpe_tokenizer.pieces[ord(part)] for part in best
        )
        words = {word.replace(best, chr(token)): count for word, count in words.items()}


@pytest.mark.parametrize("word", ["किताब", "புத்தகம்", "หนังสือ", "كِتَاب", "cafe\u0301"])
def test_bpe_keeps_combining_marks_in_a_word(word):
    vocabulary = train_vocabulary(
        f" {word}" * 50 + " some more words to fill the ids", 257 + len(word.encode())
    )
    assert len(Tokenizer(vocabulary).encode(f" {word}")) == 1


def test_bpe_ignores_validation_text_and_split_ignores_vocabulary(
    preprocess, tmp_path, decode_splits
):
    # The documents share no text, so that deduplication does not group them.
    documents = [f"{letter * 400} {TEXT[n * 200 :][:200]}" for n, letter in enumerate("BCDEFGHIJK")]
    (tmp_path / "book.txt").write_bytes("<|endoftext|>".join(documents).encode())
    preprocess("--input=book.txt", "--vocab-size=400")
    preprocess("--input=book.txt", "--vocab-size=257", "--out=bytes")
    assert decode_splits()[:2] == decode_splits("bytes")[:2]
    tokenizer = Tokenizer((tmp_path / "data/tokens/vocabulary.json").read_text())
    is_merged = [(document[:2].encode() in tokenizer.pieces) for document in documents]
    assert is_merged == [document[:400] not in decode_splits()[1] for document in documents]
    assert sum(is_merged) == 9
