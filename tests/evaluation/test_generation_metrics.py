import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data.dataset import Corpus
from evaluation.generation_metrics import (
    Sample,
    compute_memorization_rates,
    compute_repetition_rate,
    get_reference_chunks,
    get_reference_documents,
    get_reference_replies,
)
from tests.support import EOS_TOKEN_ID, write_tokens

TOKEN_IDS = [0, 1, 40_000]


def list_ngrams(tokens):
    return [tuple(tokens[start : start + 12]) for start in range(len(tokens) - 11)]


@pytest.fixture(scope="module")
def training_data(tmp_path_factory):
    tokens = np.random.default_rng(0).choice(TOKEN_IDS, size=70_000).tolist()
    corpus = Corpus.open(write_tokens(tmp_path_factory.mktemp("tokens"), tokens))
    return tokens, set(list_ngrams(tokens)), corpus


@given(st.lists(st.lists(st.sampled_from(TOKEN_IDS), max_size=40), max_size=4), st.booleans())
def test_memorization_rate_matches_set_lookup(training_data, documents, crosses_chunk_boundary):
    tokens, training_ngrams, corpus = training_data
    if crosses_chunk_boundary:
        documents = [*documents, tokens[65_520:65_560]]
    ngrams = [ngram for document in documents for ngram in list_ngrams(document)]
    expected = sum(ngram in training_ngrams for ngram in ngrams) / max(1, len(ngrams))
    samples = [Sample(document, True) for document in documents]
    assert compute_memorization_rates([samples, []], corpus.train) == pytest.approx([expected, 0])


def test_repetition_rate_counts_within_each_sample():
    repetitive, varied = Sample([1, 2] * 4, True), Sample([1, 2, 1, 2, 3, 4, 5, 6], True)
    assert compute_repetition_rate([repetitive, varied]) == 3 / 10


def test_reference_documents_are_truncated_to_max_tokens(tmp_path):
    tokens = [1, 2, EOS_TOKEN_ID, 3, 4, 5, 6, EOS_TOKEN_ID, 7]
    token_file = Corpus.open(write_tokens(tmp_path, tokens)).train
    expected = [Sample([1, 2], True), Sample([3, 4, 5], False), Sample([7], False)]
    assert get_reference_documents(token_file, 9, 3, EOS_TOKEN_ID) == expected


def test_reference_samples_are_chunks_for_single_document(tmp_path):
    token_file = Corpus.open(write_tokens(tmp_path, [1, 2, 3, 4, 5, EOS_TOKEN_ID])).train
    expected = [Sample([1, 2, 3], False), Sample([4, 5], False)]
    assert get_reference_chunks(token_file, 9, 3, EOS_TOKEN_ID) == expected
    tokens = np.array([1, EOS_TOKEN_ID, 2, 3, 4, 5, 6, EOS_TOKEN_ID])
    expected = [Sample([1, 2], False), Sample([3, 4, 5], False)]
    assert get_reference_chunks(tokens, 2, 3, EOS_TOKEN_ID) == expected


def test_reference_replies_are_first_reply_of_each_chat():
    inputs = torch.tensor([[1, 2, 3, EOS_TOKEN_ID, 4, 5], [6, 7, 8, 9, 10, 11]])
    targets = torch.tensor(
        [[-100, 3, EOS_TOKEN_ID, -100, 5, EOS_TOKEN_ID], [7, 8, 9, 10, 11, EOS_TOKEN_ID]]
    )
    expected = [[1, 2], [6]], [Sample([3], True), Sample([7, 8, 9], False)]
    assert get_reference_replies([(inputs, targets)], 9, 3, [EOS_TOKEN_ID]) == expected
