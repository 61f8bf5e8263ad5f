import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from data.dataset import Batches, Corpus, TokenDataset
from tests.support import write_tokens


@given(st.integers(1, 9), st.integers(1, 90), st.integers(1, 13), st.integers(0, 2**32 - 1))
def test_batches_visit_each_window_once_per_epoch(
    tmp_path_factory, context_length, extra_length, sequences_per_step, seed
):
    directory = write_tokens(tmp_path_factory.mktemp("t"), range(context_length + extra_length))
    dataset = TokenDataset(Corpus.open(directory).train, context_length)
    window_count = (context_length + extra_length - 1) // context_length
    batches = Batches(dataset, sequences_per_step, seed)
    steps = [batches.for_step(step) for step in range(2 * window_count // sequences_per_step + 1)]
    inputs, targets = (torch.cat(part) for part in zip(*steps, strict=True))
    assert torch.equal(targets, inputs + 1)
    for epoch in (inputs[:window_count], inputs[window_count : 2 * window_count]):
        assert sorted(epoch.flatten().tolist()) == list(range(window_count * context_length))
    resumed_batches, last_step = Batches(dataset, sequences_per_step, seed), len(steps) - 1
    assert torch.equal(resumed_batches.for_step(last_step)[0], steps[last_step][0])


def test_batches_order_depends_on_seed_and_epoch(tokens_directory):
    dataset = TokenDataset(Corpus.open(tokens_directory).train, 8)
    cases = (0, 0), (0, 1), (1, 0)
    orders = [Batches(dataset, len(dataset), seed).for_step(step)[0] for seed, step in cases]
    assert len({order.numpy().tobytes() for order in orders}) == 3


def test_batches_shift_windows_in_later_epochs(tmp_path):
    dataset = TokenDataset(Corpus.open(write_tokens(tmp_path, range(257))).train, 64)
    starts = {Batches(dataset, 4, 0).for_step(epoch)[0][0, 0].item() % 64 for epoch in range(5)}
    assert len(starts) > 2


def test_token_dataset_reads_high_ids_from_single_window(tmp_path):
    tokens = Corpus.open(write_tokens(tmp_path, [50_256, 40_000, 7])).train
    ((inputs, targets),) = list(TokenDataset(tokens, 2))
    assert inputs.dtype == torch.int64
    assert (inputs.tolist(), targets.tolist()) == ([50_256, 40_000], [40_000, 7])
    with pytest.raises(ValueError, match="holds 3 tokens; one window needs 4"):
        TokenDataset(tokens, 3)
    with pytest.raises(ValueError, match="not in the vocabulary"):
        tokens.compute_statistics(300)


def test_token_dataset_pickles_its_path_for_spawned_workers(tokens_directory):
    dataset = TokenDataset(Corpus.open(tokens_directory).train, 8)
    assert len(pickle.dumps(dataset)) < 1000
    loader = DataLoader(dataset, batch_size=4, num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(next(iter(loader))[0], dataset.get_batch(np.arange(4))[0])


def test_token_file_keeps_tokens_when_file_is_replaced(tmp_path):
    tokens = Corpus.open(write_tokens(tmp_path, [1, 2, 3])).train
    write_tokens(tmp_path, [9])
    assert tokens[:].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("train.bin", b"ab", "meta.json says"),
        ("meta.json", b"{", "damaged"),
        ("meta.json", b'{"format": 4}', "Update MicroLM"),
    ],
)
def test_corpus_rejects_damaged_directory(tmp_path, name, contents, message):
    (write_tokens(tmp_path) / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        Corpus.open(tmp_path)


def test_corpus_accepts_string_paths(tmp_path):
    directory = write_tokens(tmp_path, [1, 2, 3, 2])
    assert Corpus.open(str(directory)).compute_statistics()[0][:4].tolist() == [0, 1, 2, 1]
    assert TokenDataset(str(directory / "train.bin"), 3)[0][1].tolist() == [2, 3, 2]
