"""Selects a run's fast paths from training/fast/. With --plain there are none."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.optim import Optimizer

from data.dataset import Batch
from model.factory import Model
from training.context import TrainingContext
from training.fast.compile import OptimizedLayers
from training.fast.sampled_softmax import LossFn, SampledSoftmax

# Up to this length, the eager attention is faster than the fused kernel in bfloat16 on a CPU.
MAX_EAGER_BFLOAT16_CONTEXT_LENGTH = 512


class FastPaths:
    def __init__(
        self,
        model: Model,
        optimizers: list[Optimizer],
        context: TrainingContext,
        use_compile: bool,
        log: Callable[[str], None],
    ) -> None:
        config, hardware = context.training_config, context.hardware
        self.vocab_size = context.model_config.vocab_size
        self.layers: OptimizedLayers | None = None
        self.softmax: SampledSoftmax | None = None
        if not config.plain:
            is_eager_faster = (
                hardware.device.type == "cpu"
                and hardware.dtype == torch.bfloat16
                and context.model_config.context_length <= MAX_EAGER_BFLOAT16_CONTEXT_LENGTH
            )
            self.layers = OptimizedLayers(
                model,
                fuse_attention=not is_eager_faster,
                use_compile=use_compile,
                dynamic_shapes=context.data.corpus.has_chats,
                log=log,
            )
        if config.softmax_rows:
            self.softmax = SampledSoftmax(
                model,
                optimizers,
                sample_size=config.softmax_rows,
                token_counts=context.data.token_counts,
                base_model_token_counts=context.base_model_token_counts,
                seed=config.seed,
                use_compile=use_compile,
                log=log,
            )

    def patch_layers(self) -> AbstractContextManager[None]:
        """Within the context, the model runs with fused attention and compiled blocks."""
        return self.layers.patch_model() if self.layers else nullcontext()

    def wrap_loss(self, loss_fn: LossFn, batch: Batch, step: int) -> LossFn:
        return self.softmax.wrap_loss(loss_fn, batch, step) if self.softmax else loss_fn

    def sync_unused_rows(self, *models: Model) -> None:
        """Call it before the head is used outside the wrapped loss: in validation, or to save."""
        if self.softmax:
            self.softmax.sync_unused_rows(*models)

    @property
    def head_row_count(self) -> int:
        """The rows of the head that a step multiplies by."""
        if self.softmax and self.softmax.is_active:
            return min(self.softmax.sample_size, len(self.softmax.candidate_ids))
        return self.vocab_size

    @property
    def sampled_vocab_size(self) -> int:
        """The token IDs per step if the loss is an estimate, or 0 if it equals the full softmax."""
        if self.softmax and self.softmax.is_active and not self.softmax.is_exact:
            return self.softmax.sample_size
        return 0

    @property
    def has_sparse_updates(self) -> bool:
        return bool(self.softmax and self.softmax.is_active and self.softmax.use_sparse_updates)

    @property
    def has_fused_attention(self) -> bool:
        return bool(self.layers and self.layers.attention_layers)
