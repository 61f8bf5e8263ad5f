"""The unmodified architecture in NumPy: the reference for a model whose code has changed.

It shares no code with the model or with torch, so neither an edit nor a patch to torch affects it.
"""

import numpy as np
from numpy import ndarray

from ..config import ModelConfig


def compute_reference_logits(
    config: ModelConfig, state_dict: dict[str, ndarray], tokens: ndarray
) -> ndarray:
    """Token IDs (T,) -> float32 logits (T, V)."""
    weights = {name.removesuffix(".weight"): weight for name, weight in state_dict.items()}

    def rms_normalize(x: ndarray, name: str) -> ndarray:
        mean_square = (x * x).mean(axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + config.norm_epsilon) * weights[name]

    x = weights["token_embedding"][tokens]
    if config.kind == "bigram":
        return x @ weights["lm_head"].T
    if config.positions == "learned":
        x = x + weights["position_embedding"][: len(tokens)]
    for index in range(config.layers):
        block = f"blocks.{index}"
        qkv = rms_normalize(x, f"{block}.attention_norm") @ weights[f"{block}.attention.qkv"].T
        x = x + compute_attention(config, qkv) @ weights[f"{block}.attention.out"].T
        normalized = rms_normalize(x, f"{block}.ffn_norm")
        gate = normalized @ weights[f"{block}.ffn.w1"].T
        silu = gate * (1 + np.tanh(gate / 2)) / 2  # this form of the sigmoid cannot overflow
        x = x + silu * (normalized @ weights[f"{block}.ffn.w3"].T) @ weights[f"{block}.ffn.w2"].T
    return rms_normalize(x, "norm") @ weights["lm_head"].T


def compute_attention(config: ModelConfig, qkv: ndarray) -> ndarray:
    """The stacked queries, keys and values -> the concatenated head outputs (T, C)."""
    length = len(qkv)
    heads = qkv.reshape(length, -1, config.head_width).swapaxes(0, 1)
    queries, keys, values = np.split(heads, [config.heads, config.heads + config.kv_head_count])
    if config.positions == "rope":
        queries, keys = apply_rope(config, queries), apply_rope(config, keys)
    causal_mask = np.triu(np.full((length, length), -np.inf, dtype=np.float32), k=1)
    outputs = []
    for head, query in enumerate(queries):  # one T x T score matrix at a time bounds the memory
        kv_head = head * config.kv_head_count // config.heads
        scores = query / config.head_width**0.5 @ keys[kv_head].T + causal_mask
        scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
        outputs.append(scores @ values[kv_head] / scores.sum(axis=-1, keepdims=True))
    return np.concatenate(outputs, axis=-1)


def apply_rope(config: ModelConfig, heads: ndarray) -> ndarray:
    """Rotate `heads` (H, T, D)."""
    exponents = np.arange(0, config.head_width, 2, dtype=np.float32) / config.head_width
    inverse_frequencies = (config.rope_base ** -exponents.astype(np.float64)).astype(np.float32)
    angles = np.outer(np.arange(heads.shape[1], dtype=np.float32), inverse_frequencies)
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = np.split(heads, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
