"""The unmodified models, fused into few operations for inference.

For one token, each operation is so small that its launch overhead exceeds its work, both in Python
and on a GPU. This module needs only a model's config and weights, and none of its code.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import ModelConfig
from .duplicate_rows import build_deduplicated_head
from .linear import LinearFactory, LinearFn, build_plain_linear

MAX_CACHE_BYTES = 1_240_000_000  # enough for 64 full contexts of the 190M model in 16 bits


class StaticKVCache:
    """A preallocated KV cache for sequences of different lengths, as a CUDA graph needs."""

    def __init__(self, config: ModelConfig, batch_size: int, capacity: int, like: Tensor) -> None:
        """The cache has the device and dtype of `like`."""
        layer_count = 0 if config.kind == "bigram" else config.layers
        # For each layer and sequence, the key heads and then the value heads.
        self.keys_values = like.new_zeros(
            layer_count, batch_size, 2 * config.kv_head_count, capacity, config.head_width
        )
        self.lengths = like.new_zeros(batch_size, dtype=torch.long)  # cached tokens, by sequence
        self.positions = torch.arange(capacity, device=like.device)


class FusedBlock(NamedTuple):
    qkv: LinearFn  # includes the attention norm's weight
    out: LinearFn
    gate_up: LinearFn  # w1 stacked on w3; includes the FFN norm's weight
    down: LinearFn


class FusedModel:
    def __init__(
        self,
        config: ModelConfig,
        weights: dict[str, Tensor],
        build_linear: LinearFactory = build_plain_linear,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`build_linear` makes each linear layer. The activations between them are in `dtype`."""
        self.config = config
        self.is_bigram = config.kind == "bigram"
        self.has_rope = config.positions == "rope" and not self.is_bigram
        weights = {name.removesuffix(".weight"): weight for name, weight in weights.items()}
        self.embedding = weights["token_embedding"].to(device, dtype)
        if not (self.has_rope or self.is_bigram):
            self.position_embedding = weights["position_embedding"].to(device, dtype)

        # RoPE is a complex multiplication once the two dimensions of each pair are adjacent, so
        # the query and key rows are interleaved. The values are rotated too, by an angle of 0.
        head_width = config.head_width
        rotated_heads = config.heads + config.kv_head_count
        qkv_order = torch.arange((rotated_heads + config.kv_head_count) * head_width)
        if self.has_rope:
            halves = qkv_order[: rotated_heads * head_width].view(rotated_heads, 2, -1)
            qkv_order[: halves.numel()] = halves.mT.flatten().clone()
            frequencies = config.rope_base ** -(torch.arange(0, head_width, 2) / head_width)
            value_frequencies = torch.zeros(config.kv_head_count * head_width // 2)
            all_frequencies = torch.cat([frequencies.repeat(rotated_heads), value_frequencies])
            self.inverse_frequencies = all_frequencies.to(device)

        # A norm's weight scales the inputs of the next matrix, so it is folded into the columns.
        def build_block(prefix: str) -> FusedBlock:
            qkv = weights[f"{prefix}.attention.qkv"].index_select(0, qkv_order)
            gate_up = torch.cat([weights[f"{prefix}.ffn.w1"], weights[f"{prefix}.ffn.w3"]])
            return FusedBlock(
                qkv=build_linear(qkv.mul_(weights[f"{prefix}.attention_norm"])),
                out=build_linear(weights[f"{prefix}.attention.out"]),
                gate_up=build_linear(gate_up.mul_(weights[f"{prefix}.ffn_norm"])),
                down=build_linear(weights[f"{prefix}.ffn.w2"]),
            )

        self.blocks: list[FusedBlock] = []
        if not self.is_bigram:
            self.blocks = [build_block(f"blocks.{index}") for index in range(config.layers)]
            self.norm_weight = weights["norm"].to(device, dtype)
        self.lm_head = build_deduplicated_head(weights["lm_head"], build_linear, device)

    def get_max_batch_size(self, length: int) -> int:
        """Return how many sequences of `length` tokens fit in MAX_CACHE_BYTES."""
        config = self.config
        elements_per_token = 2 * config.layers * config.kv_head_count * config.head_width
        elements_per_sequence = elements_per_token * min(length, config.context_length)
        bytes_per_sequence = elements_per_sequence * self.embedding.element_size()
        return max(1, MAX_CACHE_BYTES // max(1, bytes_per_sequence))

    def compute_hidden_states(
        self, tokens: Tensor, cache: StaticKVCache, batch_slice: slice, kv_length: int
    ) -> Tensor:
        """Tokens (B, T) that continue the sequences at `batch_slice` -> hidden states (B, T, C).

        Attention reads the first `kv_length` positions, which must cover the longest sequence.
        """
        config = self.config
        batch_size, length = tokens.shape
        positions = cache.lengths[batch_slice, None] + cache.positions[:length]  # (B, T)
        cache.lengths[batch_slice] += length
        x = F.embedding(tokens, self.embedding)
        if self.has_rope:
            angles = positions[..., None] * self.inverse_frequencies
            rotation = torch.polar(angles.new_ones(()), angles)
        elif not self.is_bigram:
            x += F.embedding(positions, self.position_embedding)

        keys_values = cache.keys_values[:, batch_slice, :, :kv_length]
        positions = positions[:, None, :, None]
        is_future = cache.positions[:kv_length] > positions  # (B, 1, T, kv_length)
        mask = x.new_zeros(is_future.shape).masked_fill_(is_future, -torch.inf)
        write_indices = positions.expand(-1, 2 * config.kv_head_count, -1, keys_values.shape[4])
        is_grouped = config.kv_head_count < config.heads
        head_counts = [config.heads, 2 * config.kv_head_count]
        layers = zip(self.blocks, keys_values, *keys_values.chunk(2, dim=2), strict=True)
        for block, layer_cache, keys, values in layers:
            qkv = block.qkv(self.rms_normalize(x))
            if self.has_rope:
                qkv = (qkv.float().view(torch.complex64) * rotation).view(torch.float32)
            qkv = qkv.to(x.dtype).view(batch_size, length, sum(head_counts), -1).transpose(1, 2)
            query, new_keys_values = qkv.split_with_sizes(head_counts, dim=1)
            layer_cache.scatter_(2, write_indices, new_keys_values)
            heads = F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=is_grouped)
            x += block.out(heads.transpose(1, 2).flatten(2))
            gate, up = block.gate_up(self.rms_normalize(x)).chunk(2, dim=2)
            x += block.down(F.silu(gate).mul_(up))
        return x

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        if self.is_bigram:
            return self.lm_head(hidden_states)
        return self.lm_head(self.rms_normalize(hidden_states) * self.norm_weight)

    def rms_normalize(self, x: Tensor) -> Tensor:
        """RMSNorm without its weight."""
        epsilon = self.config.norm_epsilon
        if x.is_cpu and x.numel() == x.shape[-1]:  # for one token, a Python scalar is faster
            return x * (torch.linalg.vector_norm(x).item() ** 2 / x.numel() + epsilon) ** -0.5
        return F.rms_norm(x, x.shape[-1:], None, epsilon)
