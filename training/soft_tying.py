"""Soft weight tying: the token embedding and the LM head share part of each other's updates.

Both have a row for each token ID, and tokens that are similar as inputs are similar as outputs. In
a short run most rows get few gradients, so each table learns faster with the other's. Unlike with a
tied head, the two remain separate parameters.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from model.factory import Model
from training.optimizer import get_peak_lr_by_parameter


def get_lr_ratio(model: Model, optimizers: list[Optimizer]) -> float | None:
    """Return the head's learning rate divided by the embedding's, or None if they cannot share
    updates: they are one parameter, their shapes differ, or one of them is not trained."""
    parameters = dict(model.named_parameters())  # a tied head is not listed
    embedding, head = parameters.get("token_embedding.weight"), parameters.get("lm_head.weight")
    if embedding is None or head is None or embedding.shape != head.shape:
        return None
    rates = get_peak_lr_by_parameter(optimizers)
    if not all(weight.requires_grad and rates.get(weight) for weight in (embedding, head)):
        return None
    return rates[head] / rates[embedding]


@contextmanager
def share_updates(
    model: Model, optimizers: list[Optimizer], strength: float, token_counts: np.ndarray
) -> Iterator[None]:
    """The context contains the optimizer step. Each table then gets the other's update, rescaled to
    its own learning rate and multiplied by `strength`."""
    lr_ratio = get_lr_ratio(model, optimizers) if strength else None
    if lr_ratio is None:
        yield
        return
    token_ids = select_token_ids(model.lm_head.weight, token_counts)
    # Column 0 is left out, because it holds the unigram prior.
    embedding = model.token_embedding.weight.detach()[:, 1:]
    head = model.lm_head.weight.detach()[:, 1:]
    old_embedding, old_head = embedding[token_ids], head[token_ids]

    yield

    embedding_update = embedding[token_ids] - old_embedding
    head_update = head[token_ids] - old_head
    embedding[token_ids] += head_update * (strength / lr_ratio)
    head[token_ids] += embedding_update * (strength * lr_ratio)


def select_token_ids(head: Tensor, token_counts: np.ndarray) -> Tensor:
    """Return the token IDs that occur in the training data, and whose rows this step updates."""
    is_used = torch.from_numpy(token_counts > 0)
    if head.grad is not None and head.grad.is_sparse:
        sampled_ids = head.grad.coalesce().indices()[0]
        return sampled_ids[is_used[sampled_ids]]
    return is_used.nonzero()[:, 0].to(head.device)
