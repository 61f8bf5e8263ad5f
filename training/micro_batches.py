"""Splitting a step's batch among the ranks, and into micro-batches for gradient accumulation."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from data.dataset import IGNORE_INDEX, Batch
from training.distributed import DistributedContext
from training.transfer import copy_to_device_async


class MicroBatch(NamedTuple):
    inputs: Tensor  # (B, T), on the device
    targets: Tensor
    loss_weight: float  # its fraction of the targets in the whole batch


def split_micro_batches(
    batch: Batch,
    micro_batch_size: int,
    distributed: DistributedContext,
    sequence_length: int | None = None,
) -> Iterator[MicroBatch]:
    """Yield this rank's sequences of `batch`, `micro_batch_size` at a time, without the columns
    that are all padding. Each sequence is split into chunks of `sequence_length`, if that divides
    its length."""
    batch_inputs, batch_targets = batch
    batch_target_count = int((batch_targets != IGNORE_INDEX).sum())
    local_rows = slice(distributed.rank, None, distributed.world_size)
    input_parts = batch_inputs[local_rows].split(micro_batch_size)
    target_parts = batch_targets[local_rows].split(micro_batch_size)
    for inputs, targets in zip(input_parts, target_parts, strict=True):
        is_target = targets != IGNORE_INDEX
        unpadded_length = int(is_target.nonzero()[:, 1].max()) + 1
        row_length = unpadded_length
        if sequence_length and unpadded_length % sequence_length == 0:
            row_length = sequence_length
        inputs = inputs[:, :unpadded_length].reshape(-1, row_length)
        targets = targets[:, :unpadded_length].reshape(-1, row_length)
        yield MicroBatch(
            copy_to_device_async(inputs, distributed.device),
            copy_to_device_async(targets, distributed.device),
            loss_weight=int(is_target.sum()) / batch_target_count,
        )
