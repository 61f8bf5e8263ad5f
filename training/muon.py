"""Muon: momentum, with each matrix's update replaced by the nearest orthogonal matrix.

A gradient matrix is dominated by a few singular directions. Orthogonalization gives the weak
directions as large a step as the strong ones, which makes it more sample-efficient than AdamW.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from training.eager_optimizer import EagerOptimizer

MOMENTUM = 0.92
NEWTON_SCHULZ_STEPS = 5
MAX_BATCH_ELEMENTS = 16_000_000  # orthogonalized at once; this bounds the working memory


def orthogonalize_newton_schulz(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Map every singular value of each matrix (N, rows, columns) to about 1, without an SVD.

    X -> aX + b(XX')X + c(XX')(XX')X applies s -> as + bs^3 + cs^5 to each singular value s, and
    keeps the singular vectors. The coefficients raise small values as fast as is stable.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices.div_(norms.clamp(min=1e-7)).to(dtype)  # now every s is at most 1
    is_tall = x.shape[1] > x.shape[2]  # then X'X is the smaller Gram matrix
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = x @ polynomial if is_tall else polynomial @ x
    return x


class MatrixViews(NamedTuple):
    weight: Tensor
    gradient: Tensor
    momentum: Tensor


class Muon(EagerOptimizer):
    """Unlike `torch.optim.Muon`, it batches matrices of the same shape, and works in any `dtype`.

    In a "stacked" group, each parameter is a vertical stack of square matrices, such as the query,
    key and value projections. They are orthogonalized separately, as are the matrices of a
    three-dimensional parameter, such as a layer's experts.
    """

    def __init__(self, groups: Any, lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "stacked": False})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        batches = defaultdict(list)
        for group in self.param_groups:
            for views in self.iter_matrices(group):
                batches[views.weight.shape, group["lr"], group["weight_decay"]].append(views)
        for (shape, lr, weight_decay), matrices in batches.items():
            batch_size = max(1, MAX_BATCH_ELEMENTS // shape.numel())
            for start in range(0, len(matrices), batch_size):
                self.update_matrices(matrices[start : start + batch_size], lr, weight_decay)

    def iter_matrices(self, group: dict[str, Any]) -> Iterator[MatrixViews]:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            row_count = parameter.shape[-1 if group["stacked"] else -2]
            tensors = parameter, parameter.grad, state["momentum"]
            yield from map(MatrixViews, *(x.flatten(0, -2).split(row_count) for x in tensors))

    def update_matrices(self, matrices: list[MatrixViews], lr: float, weight_decay: float) -> None:
        """Update matrices of one shape. Each _foreach_ call operates on a list of tensors."""
        weights, gradients, momenta = zip(*matrices, strict=True)
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov momentum
        updates = torch.stack(gradients)
        updates.copy_(orthogonalize_newton_schulz(updates, self.dtype))
        aspect_ratio = max(1, updates.shape[1] / updates.shape[2])
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr * aspect_ratio**0.5)
