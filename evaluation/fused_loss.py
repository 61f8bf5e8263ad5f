"""The validation loss of an unmodified model on a CPU, with the head fused into the cross-entropy.

In a small model, the head and the softmax over the vocabulary take nearly all the time. The loss
needs only the target's logit and the softmax denominator, so the (N, V) logits are never stored:
each chunk of the vocabulary is multiplied, exponentiated and summed while it is in the CPU's cache.
The result equals that of evaluation/loss.py, up to rounding.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.dataset import IGNORE_INDEX, Batch
from model.factory import Model
from model.fast import copy_with_shared_weights
from model.fast.linear import LinearFactory

VOCABULARY_CHUNK_SIZE = 1024
MAX_LOG_DENOMINATOR = 70  # float32 overflows at e^88, and loses precision below e^-87


def remove_head(model: Model) -> Model:
    """Return a copy whose `forward` returns the head's input (B, T, C) in place of the logits."""
    backbone = copy_with_shared_weights(model)
    backbone.add_module("lm_head", nn.Identity())
    return backbone


def count_distinct_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """As `matrix.unique(dim=0, return_counts=True)`, but faster: each row is one byte string."""
    array = matrix.detach().contiguous().numpy()
    byte_strings = array.view(np.dtype((np.void, array[0].nbytes)))[:, 0]
    _, indices, counts = np.unique(byte_strings, return_index=True, return_counts=True)
    return torch.from_numpy(array[indices]), torch.from_numpy(counts)


class FusedCrossEntropy:
    """Computes `F.cross_entropy(hidden_states @ weight.T, targets, reduction="sum")`."""

    def __init__(self, weight: Tensor, build_linear: LinearFactory) -> None:
        self.weight = weight
        # Tokens that training has not told apart, such as those that never occur, have identical
        # rows. Each distinct row enters the denominator once, with the log of its count as a bias.
        rows, counts = count_distinct_rows(weight)
        # The bias is a last column, and all is scaled to base 2, as exp2 is faster than exp.
        scaled_rows = torch.cat([rows, counts.log()[:, None]], dim=1) * math.log2(math.e)
        self.chunk_linears = list(map(build_linear, scaled_rows.split(VOCABULARY_CHUNK_SIZE)))

    def __call__(self, hidden_states: Tensor, targets: Tensor) -> Tensor:
        states_with_bias = F.pad(hidden_states, (0, 1), value=1.0)
        denominators = torch.zeros(len(targets))
        for linear in self.chunk_linears:
            denominators += linear(states_with_bias).exp2_().sum(dim=-1)
        log_denominators = denominators.log()
        # Not subtracting the maximum logit saves two passes, but can exceed float32's range.
        if not (log_denominators.abs() < MAX_LOG_DENOMINATOR).all():
            return F.cross_entropy(hidden_states @ self.weight.T, targets, reduction="sum")
        target_logits = (hidden_states * self.weight[targets]).sum(dim=-1)
        return (log_denominators - target_logits).sum()


@torch.no_grad()
def compute_fused_loss(
    model: Model, batches: Iterable[Batch], build_linear: LinearFactory
) -> float:
    """Return the loss in nats per target token. `model` is unmodified, float32 and on the CPU."""
    backbone = remove_head(model)
    cross_entropy = FusedCrossEntropy(model.lm_head.weight, build_linear)
    loss_sum, target_count = 0.0, 0
    for inputs, targets in batches:
        is_target = targets != IGNORE_INDEX
        loss_sum += cross_entropy(backbone(inputs)[is_target], targets[is_target]).item()
        target_count += int(is_target.sum())
    return loss_sum / max(1, target_count)
