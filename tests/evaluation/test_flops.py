from dataclasses import asdict

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from evaluation.flops import estimate_flops_per_token
from tests.support import build_random_model


@pytest.mark.parametrize(
    "changes",
    [{"positions": "rope"}, {"positions": "learned"}, {"tied_head": True}, {"kind": "bigram"}],
)
def test_flops_estimate_matches_torch_flop_counter(changes):
    model = build_random_model(**changes)
    tokens = torch.zeros(1, model.config.context_length, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens).sum().backward()
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    estimate = estimate_flops_per_token(asdict(model.config), parameter_count)
    # The estimate also counts the norm weights.
    assert estimate == pytest.approx(counter.get_total_flops() / tokens.numel(), rel=0.01)
