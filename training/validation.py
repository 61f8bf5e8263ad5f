"""The validation loss during training, on a fixed sample of the validation split."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from data.dataset import IGNORE_INDEX, Batch, iter_validation_batches
from evaluation.fused_loss import FusedCrossEntropy, remove_head
from evaluation.loss import compute_batch_losses, compute_confidence_interval
from model.factory import Model
from model.fast.attention import fuse_attention
from model.fast.linear import build_plain_linear
from model.fast.source_hash import is_unmodified
from training.context import TrainingContext
from training.distributed import DistributedContext


class ValidationResult(NamedTuple):
    loss: float
    confidence_interval: float  # half-width, at 95%, for the loss of the whole split


def can_fuse_loss(model: Model, context: TrainingContext) -> bool:
    """Return whether validation can take evaluate.py's fast path, which gives the same loss."""
    hardware = context.hardware
    is_float32_cpu = hardware.device.type == "cpu" and hardware.dtype == torch.float32
    return is_float32_cpu and not context.training_config.plain and is_unmodified(model)


@torch.no_grad()
def compute_fused_batch_losses(
    model: Model, batches: Iterable[Batch]
) -> tuple[np.ndarray, np.ndarray]:
    """Like `compute_batch_losses`, without storing the logits or repeating equal head rows."""
    backbone = remove_head(model)
    fuse_attention(backbone)
    cross_entropy = FusedCrossEntropy(model.lm_head.weight.detach(), build_plain_linear)
    loss_sums, target_counts = [], []
    for inputs, targets in batches:
        is_target = targets != IGNORE_INDEX
        loss_sums.append(cross_entropy(backbone(inputs)[is_target], targets[is_target]).item())
        target_counts.append(int(is_target.sum()))
    return np.array(loss_sums), np.array(target_counts)


def estimate_validation_loss(model: Model, context: TrainingContext) -> ValidationResult:
    """Return the cross-entropy over the full vocabulary, on `validation_tokens` tokens."""
    corpus, max_tokens = context.data.corpus, context.training_config.validation_tokens
    context_length = context.model_config.context_length
    batches = iter_validation_batches(
        corpus.validation, corpus.validation_mask, context_length, 1, max_tokens
    )
    model.eval()
    if can_fuse_loss(model, context):
        loss_sums, target_counts = compute_fused_batch_losses(model, batches)
    else:
        with context.hardware.autocast():
            loss_sums, target_counts = compute_batch_losses(model, batches, context.hardware.device)
    model.train()
    sampled_fraction = max_tokens / (len(corpus.validation) - 1)
    interval = compute_confidence_interval(loss_sums, target_counts, sampled_fraction)
    return ValidationResult(float(loss_sums.sum() / target_counts.sum()), float(interval))


def validate_on_rank_zero(
    model: Model, context: TrainingContext, distributed: DistributedContext
) -> ValidationResult:
    """Return rank 0's result on every rank, so that all of them make the same decisions."""
    values = {}
    if distributed.is_main_process:
        values = estimate_validation_loss(model, context)._asdict()
    return ValidationResult(**distributed.all_gather_scalars(values)[0])
