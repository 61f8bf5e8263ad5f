"""Prefix sharing: one forward pass over many sequences, with each common prefix computed once.

The sequences form a trie, whose nodes are packed into one row with no padding. A node's position is
its depth, and it attends only to itself and its ancestors (tree attention). This is exact only
where attention is the sole operation that mixes tokens, so it is for unmodified models.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.factory import Model
from model.kv_cache import KVCache
from model.tokenizer import count_common_prefix

# Attention also computes the scores that the mask then hides. With this many nodes outside a
# sequence's own path, they are a small part of the work, and the matmuls are already efficient.
MAX_MASKED_NODES = 256


class PrefixTree:
    """A trie of token sequences. The lists `tokens`, `depths` and `parents` are indexed by node."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.parents: list[int | None] = []
        self.paths: list[list[int]] = []  # the nodes of each sequence

    def find_shared_path(self, sequence: list[int]) -> list[int]:
        """Return the nodes of the prefix that `sequence` has in common with the last one added."""
        if not self.paths:
            return []
        last_sequence = [self.tokens[node] for node in self.paths[-1]]
        return self.paths[-1][: count_common_prefix(last_sequence, sequence)]

    def add_sequence(self, sequence: list[int]) -> None:
        path = self.find_shared_path(sequence)
        for depth in range(len(path), len(sequence)):
            self.parents.append(path[-1] if path else None)
            path.append(len(self.tokens))
            self.tokens.append(sequence[depth])
            self.depths.append(depth)
        self.paths.append(path)

    def build_attention_mask(self) -> Tensor:
        """Return a mask (N, N) that is True where the key is the query's node or an ancestor."""
        mask = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent is not None:
                mask[node] |= mask[parent]
        return torch.from_numpy(mask)


class TreePositions(KVCache):
    """Passes each node's position to `forward`, which asks its cache. It stores nothing."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__()
        self.positions = positions

    def advance(self, offsets: Tensor) -> Tensor:
        return self.positions

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        return key, value


def build_prefix_trees(sequences: Iterable[list[int]]) -> Iterator[PrefixTree]:
    """Pack `sequences` into trees, in order. Sorted sequences share the most."""
    tree = PrefixTree()
    for sequence in sequences:
        if len(tree.tokens) - len(tree.find_shared_path(sequence)) > MAX_MASKED_NODES:
            yield tree
            tree = PrefixTree()
        tree.add_sequence(sequence)
    if tree.paths:
        yield tree


def forward_tree(model: Model, tree: PrefixTree, device: torch.device) -> Tensor:
    """Return the model's output for each node. It sets `attend`, so pass a private copy."""
    mask = tree.build_attention_mask().to(device)
    for layer in model.modules():
        if hasattr(layer, "attend"):
            vars(layer)["attend"] = partial(F.scaled_dot_product_attention, attn_mask=mask)
    positions = torch.tensor([tree.depths], device=device)
    return model(torch.tensor([tree.tokens], device=device), TreePositions(positions))[0]
