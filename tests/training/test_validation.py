import numpy as np
import pytest
import torch

from data.dataset import iter_validation_batches
from evaluation.loss import compute_mean_loss
from tests.support import EOS_TOKEN_ID, SMALL_RUN_ARGUMENTS, build_random_model, write_tokens
from training.validation import estimate_validation_loss


def test_confidence_interval_covers_loss_of_whole_split(resolve_context, tmp_path):
    model, covered_count = build_random_model(), 0
    for seed in range(20):
        tokens = np.random.default_rng(seed).integers(EOS_TOKEN_ID, size=400).repeat(8)
        data = write_tokens(tmp_path / str(seed), tokens, tokens)
        arguments = ["--data", data, *SMALL_RUN_ARGUMENTS, "--dtype", "float32"]
        loss, interval = estimate_validation_loss(model, resolve_context(*arguments))
        batches = iter_validation_batches(tokens, None, 32, 100)
        expected_loss = compute_mean_loss(model, batches, torch.device("cpu"))
        covered_count += abs(loss - expected_loss) < interval < 0.6
    assert covered_count >= 17
    context = resolve_context(*arguments, "--validation-tokens", 3200)
    assert estimate_validation_loss(model, context) == (pytest.approx(expected_loss), 0)
