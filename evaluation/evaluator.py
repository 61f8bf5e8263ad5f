"""A checkpoint on a device. This is where an evaluation takes a fast path or the plain one."""

from collections.abc import Iterable, Iterator

import torch

from data.dataset import Batch
from evaluation.fused_loss import compute_fused_loss
from evaluation.log_likelihood import (
    Window,
    WindowScore,
    score_windows,
    score_windows_with_prefix_sharing,
)
from evaluation.loss import compute_mean_loss
from model.checkpoint import Checkpoint
from model.fast.optimize import build_optimized_copy, select_linear
from model.fast.source_hash import is_unmodified
from model.runtime.device import select_device
from model.storyteller import Storyteller

DEFAULT_BATCH_TOKENS = 1024  # enough for efficient matmuls on a CPU


class Evaluator:
    """A modified model runs as written: its own `forward`, on whole sequences."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "auto",
        dtype: str = "float32",
        quantize: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.checkpoint, self.device = checkpoint, select_device(device)
        self.dtype, self.quantize, self.batch_size = dtype, quantize, batch_size
        self.is_unmodified = is_unmodified(checkpoint.model)
        self.model, self.notes = build_optimized_copy(
            checkpoint.model, self.device, dtype, int8=bool(quantize)
        )

    def select_batch_size(self, sequence_length: int) -> int:
        """The default is 1 for a modified model, in which a batch's rows might interact."""
        if self.batch_size:
            return self.batch_size
        if self.is_unmodified:
            return max(1, DEFAULT_BATCH_TOKENS // sequence_length)
        return 1

    def compute_loss(self, batches: Iterable[Batch]) -> float:
        """Return the cross-entropy over the full vocabulary, in nats per target token."""
        is_float32 = self.dtype == "float32" and not self.quantize
        if self.is_unmodified and is_float32 and self.device.type == "cpu":
            build_linear, _ = select_linear(self.device, torch.float32, int8=False)
            return compute_fused_loss(self.model, batches, build_linear)
        return compute_mean_loss(self.model, batches, self.device)

    def score_windows(self, windows: list[Window]) -> Iterator[WindowScore]:
        if self.is_unmodified:
            return score_windows_with_prefix_sharing(self.model, windows, self.device)
        return score_windows(self.model, windows, self.device, self.batch_size or 1)

    def load_generator(self) -> Storyteller:
        return Storyteller.load(self.checkpoint, self.device.type, self.dtype, self.quantize)
