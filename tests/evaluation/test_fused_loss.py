import pytest
import torch
import torch.nn.functional as F

from evaluation.fused_loss import FusedCrossEntropy, compute_fused_loss
from model.fast.linear import build_plain_linear
from tests.support import build_random_model


@pytest.mark.parametrize("duplicate_count", [0, 1000, 2500])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (100, 0), (1, 120), (1, -120)])
def test_fused_cross_entropy_matches_torch_at_any_logit_range(duplicate_count, scale, offset):
    weight, hidden_states = torch.randn(2500, 16), torch.randn(50, 16) * scale
    duplicate_ids = torch.randperm(2500)[:duplicate_count]
    weight[duplicate_ids] = torch.randn(5, 16).repeat(duplicate_count // 5, 1)
    weight[:, -1], hidden_states[:, -1] = 1, offset  # adds `offset` to every logit
    targets = torch.randint(2500, (50,))
    logits = hidden_states.double() @ weight.double().T
    expected = F.cross_entropy(logits, targets, reduction="sum").item()
    loss_sum = FusedCrossEntropy(weight, build_plain_linear)(hidden_states, targets)
    assert loss_sum.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("changes", [{}, {"tied_head": True}, {"kind": "bigram"}])
def test_fused_loss_matches_forward_and_skips_ignored_targets(changes):
    model = build_random_model(**changes)
    inputs, targets = torch.randint(200, (2, 3, 20))
    targets[:, :7] = -100
    batches = [(inputs[:2], targets[:2]), (inputs[2:], targets[2:])]
    loss = compute_fused_loss(model, batches, build_plain_linear)
    expected = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).item()
    assert loss == pytest.approx(expected, rel=1e-6)
