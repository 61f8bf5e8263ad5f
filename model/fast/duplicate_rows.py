"""Deduplication of the LM head: one row for all the token IDs whose rows are equal.

A corpus uses few of GPT-2's 50,257 IDs. The head is zero-initialized, so the IDs that never occur
get equal gradients and their rows stay equal. One dot product gives the logit of all of them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import LinearFactory, LinearFn

ROW_MULTIPLE = 64  # matmuls are fastest at multiples of this size
COMPARISON_CHUNK_ROWS = 1024  # bounds the temporary memory


def find_duplicate_rows(matrix: Tensor, among: Tensor | None = None) -> Tensor:
    """Return a mask (V,) of the largest group of identical rows within the mask `among`."""
    mask = torch.ones(len(matrix), dtype=torch.bool) if among is None else among.clone()
    if mask.any():
        # Equal rows have equal first elements, which finds a candidate row quickly.
        values, counts = matrix[mask, 0].unique(return_counts=True)
        mask &= matrix[:, 0] == values[counts.argmax()]
        candidate = matrix[mask.nonzero()[-1]].detach().numpy()
        row_chunks = matrix.detach().split(COMPARISON_CHUNK_ROWS)
        for rows, mask_chunk in zip(row_chunks, mask.split(COMPARISON_CHUNK_ROWS), strict=True):
            mask_chunk &= torch.from_numpy((rows.numpy() == candidate).all(axis=1))
    return mask


def build_deduplicated_head(
    weight: Tensor, build_linear: LinearFactory, device: torch.device | str
) -> LinearFn:
    """Return a function that computes all V logits from a matmul with only the unique rows."""
    is_duplicate = find_duplicate_rows(weight)
    if is_duplicate.sum() < ROW_MULTIPLE and len(weight) % ROW_MULTIPLE == 0:
        return build_linear(weight)
    unique_ids = torch.cat([(~is_duplicate).nonzero()[:, 0], is_duplicate.nonzero()[:1, 0]])
    row_indices = torch.full((len(weight),), len(unique_ids) - 1)  # by token ID
    row_indices[unique_ids] = torch.arange(len(unique_ids))
    row_indices = row_indices.to(device)
    padded_ids = F.pad(unique_ids, (0, -len(unique_ids) % ROW_MULTIPLE))  # no ID maps to padding
    linear = build_linear(weight.index_select(0, padded_ids))
    return lambda x: linear(x).gather(-1, row_indices.expand(*x.shape[:-1], -1))
