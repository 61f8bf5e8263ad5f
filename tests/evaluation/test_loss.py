import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from data.dataset import Corpus, iter_validation_batches
from evaluation.loss import compute_confidence_interval, compute_mean_loss, compute_t_critical_value
from tests.support import EOS_TOKEN_ID, build_random_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_mean_loss_covers_every_token_at_any_batch_size(tokens_directory, batch_size):
    model, token_file = build_random_model(), Corpus.open(tokens_directory).validation
    tokens = torch.tensor(token_file[:].tolist())
    logits = torch.cat([model(window[None])[0] for window in tokens[:-1].split(32)])
    expected = F.cross_entropy(logits, tokens[1:]).item()
    batches = iter_validation_batches(token_file, None, 32, batch_size)
    assert compute_mean_loss(model, batches, CPU) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_mean_loss_covers_only_replies_of_each_chat(batch_size):
    model = build_random_model()
    chats = [torch.randint(EOS_TOKEN_ID, (length,)) for length in (9, 30, 5, 17, 12)]
    mask = np.concatenate([[2, 0, 0] + [1] * (len(chat) - 3) for chat in chats])
    logits = torch.cat([model(chat[None])[0, 2:-1] for chat in chats])
    expected = F.cross_entropy(logits, torch.cat([chat[3:] for chat in chats])).item()
    batches = iter_validation_batches(torch.cat(chats).numpy(), mask, 32, batch_size)
    assert compute_mean_loss(model, batches, CPU) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"), [(1, 12.706), (3, 3.182), (30, 2.042), (10_000, 1.960)]
)
def test_t_critical_value_matches_published_table(degrees_of_freedom, expected):
    assert compute_t_critical_value(degrees_of_freedom) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("sample_size", [2, 4, 32])
def test_confidence_interval_has_95_percent_coverage(sample_size):
    rng, population_size, trial_count = np.random.default_rng(0), 100, 1500
    covered_count = 0
    for _ in range(trial_count):
        target_counts = rng.integers(200, 257, size=population_size)
        loss_sums = target_counts * rng.normal(3, 0.4, size=population_size)
        sampled_sums, sampled_counts = loss_sums[:sample_size], target_counts[:sample_size]
        error = sampled_sums.sum() / sampled_counts.sum() - loss_sums.sum() / target_counts.sum()
        fraction = sample_size / population_size
        if abs(error) <= compute_confidence_interval(sampled_sums, sampled_counts, fraction):
            covered_count += 1
    assert covered_count / trial_count == pytest.approx(0.95, abs=0.015)


def test_confidence_interval_of_one_batch_is_infinite_unless_it_is_the_whole_split():
    loss_sums, target_counts = np.array([90.0]), np.array([30])
    assert compute_confidence_interval(loss_sums, target_counts, 0.1) == math.inf
    assert compute_confidence_interval(loss_sums, target_counts, 1) == 0
