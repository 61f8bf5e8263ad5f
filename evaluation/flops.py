"""Model FLOPs per training token: the unit of scaling laws and of model FLOPs utilization (MFU)."""

from collections.abc import Mapping
from typing import Any


def estimate_flops_per_token(config: Mapping[str, Any], parameter_count: int) -> int:
    """Return the FLOPs of one token's forward and backward pass, as nanoGPT's MFU counts them.

    `config` has the fields of `ModelConfig`. Each weight of a matmul costs 6 FLOPs, and an
    embedding lookup none. The estimate assumes the full softmax and the full context length.
    """
    width, context_length = config["width"], config["context_length"]
    matmul_weight_count = parameter_count
    if not config["tied_head"]:  # a tied embedding is also the head's matmul
        matmul_weight_count -= config["vocab_size"] * width
    if config["kind"] == "bigram":
        return 6 * matmul_weight_count
    if config["positions"] == "learned":
        matmul_weight_count -= context_length * width
    attention_flops = 12 * config["layers"] * context_length * width
    return 6 * matmul_weight_count + attention_flops
