"""Validation loss: exact cross-entropy over the full vocabulary, and its confidence interval."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data.dataset import IGNORE_INDEX, Batch

ForwardFn = Callable[[Tensor], Tensor]  # token IDs (B, T) -> logits (B, T, V)
CONFIDENCE_LEVEL = 0.95


@torch.no_grad()
def compute_batch_losses(
    model: ForwardFn, batches: Iterable[Batch], device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """Return each batch's cross-entropy, summed over its targets, and each one's target count."""
    loss_sums, target_counts = [], []
    for inputs, targets in batches:
        logits = model(inputs.to(device)).flatten(0, 1).float()
        loss_sum = F.cross_entropy(logits, targets.flatten().to(device), reduction="sum")
        loss_sums.append(loss_sum.item())
        target_counts.append(int((targets != IGNORE_INDEX).sum()))
    return np.array(loss_sums), np.array(target_counts)


def compute_mean_loss(model: ForwardFn, batches: Iterable[Batch], device: torch.device) -> float:
    """Return the loss in nats per target token, which is independent of the batch size."""
    loss_sums, target_counts = compute_batch_losses(model, batches, device)
    return float(loss_sums.sum() / max(1, target_counts.sum()))


def compute_confidence_interval(
    loss_sums: np.ndarray, target_counts: np.ndarray, sampled_fraction: float
) -> float:
    """Return the half-width of the 95% confidence interval for the loss of the whole split.

    The batches are a sample of `sampled_fraction` of the split. Tokens within a batch are
    correlated, so the batch is the sampling unit. One batch has no variance, and gives infinity.
    """
    if sampled_fraction >= 1:
        return 0.0
    batch_count = len(loss_sums)
    if batch_count < 2:
        return math.inf
    mean_loss = loss_sums.sum() / target_counts.sum()
    residuals = (loss_sums - mean_loss * target_counts) / target_counts.mean()
    finite_population_correction = 1 - sampled_fraction
    variance = residuals.var(ddof=1) / batch_count * finite_population_correction
    return compute_t_critical_value(batch_count - 1) * math.sqrt(variance)


def compute_t_critical_value(degrees_of_freedom: int) -> float:
    """Return the bound that Student's |t| stays below with probability `CONFIDENCE_LEVEL`.

    It is 3.18 for 3 degrees of freedom, and tends to 1.96. With t = sqrt(df) tan(angle), the
    density of the angle is proportional to cos(angle)^(df - 1), which is integrated numerically.
    """
    edges = np.linspace(0, math.pi / 2, 10_001)
    midpoints = (edges[:-1] + edges[1:]) / 2
    cumulative = np.cumsum(np.cos(midpoints) ** (degrees_of_freedom - 1))
    angle = np.interp(CONFIDENCE_LEVEL, cumulative / cumulative[-1], edges[1:])
    return math.sqrt(degrees_of_freedom) * math.tan(angle)
