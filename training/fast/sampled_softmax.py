"""The sampled softmax: each step computes logits for only a sample of the vocabulary.

The head has a row for each of 50,257 token IDs, and in a small model it takes nine tenths of the
time. Yet a batch has only some hundreds of distinct IDs. The others matter only in the softmax's
denominator, a sum that a sample can estimate: an ID that is sampled with probability q counts
1 / q times, so -log q is added to its logit.

The model's own `forward` and loss run on the true token IDs, with the head reduced to the sampled
rows. If they do anything that is invalid on a sample, training switches to the full softmax.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.dataset import IGNORE_INDEX, Batch
from model.factory import Model
from model.fast.duplicate_rows import ROW_MULTIPLE, find_duplicate_rows
from training.fast.module_state import ModelSnapshot, override_attribute
from training.fast.sampled_logits import (
    NOT_SAMPLED,
    FullVocabularyRequired,
    SampledLogits,
    VocabularySample,
)
from training.sparse_adamw import SparseAdamW
from training.transfer import copy_to_device_async

LossFn = Callable[[Model, Tensor, Tensor], dict[str, Tensor]]  # (model, inputs, targets)

COUNT_SMOOTHING = 0.3  # lets a token ID that never occurs be sampled
IMPORTANCE_EXPONENT = 0.75  # flattens the unigram distribution, as in word2vec
SAMPLE_GROWTH_FRACTION = 0.25  # a batch with unusually many IDs grows the sample in such increments


class SampledSoftmax:
    def __init__(
        self,
        model: Model,
        optimizers: list[torch.optim.Optimizer],
        *,
        sample_size: int,
        token_counts: np.ndarray,
        base_model_token_counts: Tensor | None,
        seed: int,
        use_compile: bool,
        log: Callable[[str], None],
    ) -> None:
        self.is_active = type(getattr(model, "lm_head", None)) is nn.Linear
        if not self.is_active:
            return
        head, embedding = model.lm_head, model.token_embedding
        self.device, self.seed, self.log = head.weight.device, seed, log
        self.use_compile = use_compile
        self.dense_cross_entropy = compute_corrected_cross_entropy
        if use_compile:
            self.dense_cross_entropy = torch.compile(compute_corrected_cross_entropy)

        # A sampled row gets a large gradient in a few steps, which is tested only with SparseAdamW.
        # With another optimizer, every ID is in the sample.
        adamw_parameters = set()
        for optimizer in optimizers:
            if type(optimizer) is SparseAdamW:
                for group in optimizer.param_groups:
                    adamw_parameters.update(group["params"])
        can_sample = head.weight in adamw_parameters and embedding.weight in adamw_parameters
        self.sample_size = sample_size if can_sample else len(head.weight)
        # A sparse gradient spares each micro-batch two tensors of the vocabulary's size.
        self.use_sparse_gradients = can_sample and self.device.type in ("cpu", "cuda")
        # On a CPU they stay sparse, so that SparseAdamW updates only their rows. On a GPU they are
        # accumulated in dense gradients, as coalescing them would synchronize with the host.
        self.use_sparse_updates = can_sample and self.device.type == "cpu"

        # The denominator is dominated by frequent IDs, and by those that a base model predicts.
        counts = token_counts
        if base_model_token_counts is not None:
            counts = counts + base_model_token_counts.numpy()
        self.importance = (counts + COUNT_SMOOTHING) ** IMPORTANCE_EXPONENT
        # IDs that never occur start with equal rows in the head, and get equal gradients from a
        # full softmax. The first of them therefore represents them all exactly.
        can_share_row = head.bias is None and head.weight is not embedding.weight
        is_unused = torch.from_numpy((token_counts == 0) & can_share_row)
        unused_ids = find_duplicate_rows(head.weight.detach().cpu(), is_unused).nonzero()[:, 0]
        self.importance[unused_ids[1:].numpy()] = 0
        self.importance[unused_ids[:1].numpy()] = np.inf
        self.unused_token_ids = unused_ids.to(self.device)
        self.shared_token_id = int(unused_ids[0]) if len(unused_ids) else NOT_SAMPLED
        # Allocated now, because saving after an out-of-memory error must allocate nothing.
        self.shared_row = head.weight.new_empty(head.in_features)
        self.candidate_ids = np.flatnonzero(self.importance)

    @property
    def is_exact(self) -> bool:
        """Whether every candidate is always sampled, so that the loss is the full softmax's."""
        return self.sample_size >= len(self.candidate_ids)

    def sample_token_ids(self, batch: Batch, step: int) -> tuple[Tensor, Tensor]:
        """Return the step's token IDs (S,) and their log-Q corrections (S,). They depend only on
        the seed, the step and the whole batch, so micro-batches and ranks do not change them."""
        importance = self.importance.copy()
        for tokens in batch:
            importance[tokens[tokens != IGNORE_INDEX].numpy()] = np.inf
        importance = importance[self.candidate_ids]
        # Leave at least one increment for IDs that are not in the batch.
        increment = math.ceil(SAMPLE_GROWTH_FRACTION * self.sample_size)
        sample_size = max(
            self.sample_size, (np.isinf(importance).sum() // increment + 2) * increment
        )

        token_ids, corrections = self.candidate_ids, np.zeros(len(importance))
        if sample_size < len(token_ids):
            # Priority sampling: keep the highest values of importance / uniform. If the highest
            # rejected value is `threshold`, an ID is kept with q = min(1, importance / threshold).
            rng = np.random.RandomState([self.seed, step, 1])
            priorities = importance / (1 - rng.random_sample(len(token_ids)))
            order = np.argpartition(-priorities, sample_size)
            kept_indices, threshold = np.sort(order[:sample_size]), priorities[order[sample_size]]
            token_ids = token_ids[kept_indices]
            corrections = -np.log(np.minimum(1, importance[kept_indices] / threshold))
        if len(self.unused_token_ids):
            shared_index = np.searchsorted(token_ids, self.shared_token_id)
            corrections[shared_index] = math.log(len(self.unused_token_ids))
        return torch.from_numpy(token_ids), torch.from_numpy(corrections).float()

    def build_sample(self, batch: Batch, step: int) -> VocabularySample:
        token_ids, corrections = self.sample_token_ids(batch, step)
        index_of_token = token_ids.new_full((len(self.importance),), NOT_SAMPLED)
        index_of_token[token_ids] = torch.arange(len(token_ids))
        # Pad `token_ids` to a multiple of ROW_MULTIPLE for faster matmuls. Padding gets a
        # correction of -inf.
        padding = -len(token_ids) % ROW_MULTIPLE
        token_ids = torch.cat([token_ids, token_ids[:1].expand(padding)])
        corrections = F.pad(corrections, (0, padding), value=-torch.inf)
        return VocabularySample(
            token_ids=copy_to_device_async(token_ids, self.device),
            log_q_correction=copy_to_device_async(corrections, self.device),
            index_of_token=copy_to_device_async(index_of_token, self.device),
            compute_cross_entropy=self.compute_cross_entropy,
        )

    def wrap_loss(self, loss_fn: LossFn, batch: Batch, step: int) -> LossFn:
        """Return `loss_fn` over this step's sample, for `batch` or any of its micro-batches."""
        if not self.is_active:
            return loss_fn
        sample = self.build_sample(batch, step)

        def compute_sampled_loss(
            model: Model, inputs: Tensor, targets: Tensor
        ) -> dict[str, Tensor]:
            if self.is_active:
                snapshot = ModelSnapshot(model)
                try:
                    return self.call_with_sample(loss_fn, model, sample, inputs, targets)
                except FullVocabularyRequired as error:
                    self.log(
                        f"`{error.operation}` needs the full vocabulary, so training switches to "
                        "the full softmax, which is slower."
                    )
                    snapshot.restore()  # the forward pass is about to run a second time
                    self.sync_unused_rows(model)
                    self.is_active = False
            return loss_fn(model, inputs, targets)

        return compute_sampled_loss

    def call_with_sample(
        self,
        loss_fn: LossFn,
        model: Model,
        sample: VocabularySample,
        inputs: Tensor,
        targets: Tensor,
    ) -> dict[str, Tensor]:
        if self.use_sparse_gradients and not self.use_sparse_updates:
            for weight in (model.token_embedding.weight, model.lm_head.weight):
                if weight.requires_grad and weight.grad is None:
                    weight.grad = torch.zeros_like(weight)  # autograd adds to it in place
        overrides = self.build_parameter_overrides(model, sample)
        with ExitStack() as stack:
            if self.use_sparse_gradients:
                stack.enter_context(override_attribute(model.token_embedding, "sparse", True))
            return torch.func.functional_call(
                LossModule(model, loss_fn), overrides, (inputs, targets), tie_weights=False
            )

    def build_parameter_overrides(
        self, model: Model, sample: VocabularySample
    ) -> dict[str, Tensor]:
        """Return the sampled rows of the head, by their parameter names in a `LossModule`."""
        head, unused_ids = model.lm_head, self.unused_token_ids
        rows = F.embedding(sample.token_ids, head.weight, sparse=self.use_sparse_gradients)
        if len(unused_ids):
            # The shared row gets the sum of the unused IDs' gradients. Divide it among them.
            index = sample.index_of_token[unused_ids[:1]]
            if self.use_sparse_gradients:
                rows[index] = rows[index].detach().lerp(rows[index], 1 / len(unused_ids))
            else:
                rows[index] = F.embedding(unused_ids, head.weight).mean(dim=0)
        overrides: dict[str, Tensor] = {"model.lm_head.weight": SampledLogits.wrap(rows, sample)}
        if head.bias is not None:
            overrides["model.lm_head.bias"] = head.bias[sample.token_ids]
        return overrides

    def compute_cross_entropy(
        self, sampled_logits: SampledLogits, target_indices: Tensor, reduction: str
    ) -> Tensor:
        """-log softmax(logits)[target], which is log(the denominator) - logits[target]."""
        logits = sampled_logits.as_subclass(Tensor)
        correction = sampled_logits.sample.log_q_correction
        is_training_loss = reduction == "mean" and torch.is_grad_enabled()
        if self.use_compile or not self.use_sparse_updates or not is_training_loss:
            return self.dense_cross_entropy(logits, correction, target_indices, reduction)
        if sampled_logits.log_denominator is None:
            sampled_logits.log_denominator = LogSumExp.apply(logits, correction)
        target_logits = logits.gather(1, target_indices.clamp(min=0)[:, None], sparse_grad=True)
        losses = sampled_logits.log_denominator - target_logits
        return losses[target_indices != IGNORE_INDEX].mean()

    @torch.no_grad()
    def sync_unused_rows(self, *models: Model) -> None:
        """Sparse gradients update only the first unused ID's row. Copy it to the others."""
        if self.is_active and self.use_sparse_gradients and len(self.unused_token_ids):
            for model in models:
                head = model.lm_head.weight
                self.shared_row.copy_(head[self.shared_token_id])
                head[self.unused_token_ids] = self.shared_row


def compute_corrected_cross_entropy(
    logits: Tensor, log_q_correction: Tensor, target_indices: Tensor, reduction: str
) -> Tensor:
    return F.cross_entropy(logits + log_q_correction, target_indices, reduction=reduction)


class LogSumExp(torch.autograd.Function):
    """`torch.logsumexp(logits + correction)`. It saves the exponentials for the backward pass:
    divided by their sum, they are its gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, correction: Tensor) -> Tensor:
        terms = logits + correction
        maxima = terms.amax(dim=1, keepdim=True)
        sums = terms.sub_(maxima).exp_().sum(dim=1, keepdim=True)
        ctx.save_for_backward(terms, sums)
        return maxima + sums.log()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        terms, sums = ctx.saved_tensors
        return terms * (gradient / sums), None


class LossModule(nn.Module):
    """A model and its loss function as one module, which `functional_call` requires."""

    def __init__(self, model: Model, loss_fn: LossFn) -> None:
        super().__init__()
        self.model = model
        self.forward = partial(loss_fn, model)
