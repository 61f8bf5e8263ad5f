"""`attend` through torch's fused kernel (FlashAttention), which never stores the T x T scores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .source_hash import is_unmodified
from .torch_patches import is_attribute_patched


def fused_attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query_length, key_length = query.shape[-2], key.shape[-2]
    if query_length == key_length:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)
    # `is_causal` aligns the first query with the first key, which is wrong with a KV cache.
    mask = torch.ones(query_length, key_length, dtype=torch.bool, device=query.device)
    return F.scaled_dot_product_attention(query, key, value, mask.tril(key_length - query_length))


def fuse_attention(copy: nn.Module) -> bool:
    """Replace each unmodified `attend` in `copy`. Return whether all of them were replaced."""
    if is_attribute_patched(F, "scaled_dot_product_attention"):
        return False
    layers: list[Any] = [module for module in copy.modules() if hasattr(module, "attend")]
    for layer in layers:
        if is_unmodified(layer.attend):
            layer.attend = fused_attend
    return bool(layers) and all(layer.attend is fused_attend for layer in layers)
