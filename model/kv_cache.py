"""The KV cache, with which generation runs the model on only the new token at each step.

A token's key and value depend only on the tokens up to it, so they never change once computed.
"""

import torch
from torch import Tensor, nn


class KVCache:
    """Every attention layer's keys and values, for the tokens that the model has processed."""

    def __init__(self) -> None:
        self.length = 0
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def advance(self, offsets: Tensor) -> Tensor:
        """Return the absolute positions of T new tokens, whose `offsets` (1, T) count from 0."""
        positions = self.length + offsets
        self.length += offsets.shape[1]
        return positions

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Append the new tokens' keys and values (B, H, T, D), and return all of that layer's."""
        if layer in self.layers:
            keys, values = self.layers[layer]
            key, value = torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)
        self.layers[layer] = key, value
        return key, value
