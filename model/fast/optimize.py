"""Selection of the fast paths for a model, a device and the installed torch."""

import platform
from functools import partial

import torch
from torch import Tensor, nn

from ..factory import Model, copy_to_device
from ..runtime.device import has_native_bfloat16, select_dtype
from .attention import fuse_attention
from .duplicate_rows import build_deduplicated_head
from .fused_model import FusedModel
from .linear import (
    LinearFactory,
    LinearFn,
    build_half_linear,
    build_int8_linear,
    build_packed_linear,
    build_plain_linear,
)
from .source_hash import is_unmodified
from .torch_patches import are_layers_patched

NO_GPU_INT8_NOTE = "--quantize int8 is ignored: torch has no faster int8 matmul on a GPU."
NO_CPU_INT8_NOTE = "--quantize int8 is ignored: this torch has no int8 kernel for this CPU."
PATCHED_INT8_NOTE = "--quantize int8 is ignored: it would bypass your patch to torch's layers."
NO_PACKING_NOTE = "This torch cannot prepack weights, so batches are about half as fast."


@torch.no_grad()
def build_fused_model(
    model: Model, device: torch.device, dtype_name: str | None, int8: bool
) -> tuple[FusedModel, list[str]]:
    """Return the fused form of an unmodified model, and notes on any unavailable fast path."""
    if device.type == "cpu" and dtype_name is None:
        dtype = select_cpu_weight_dtype()
    else:
        dtype = select_dtype(device, dtype_name)
    build_linear, notes = select_linear(device, dtype, int8)
    activation_dtype = get_activation_dtype(device, dtype)
    fused = FusedModel(model.config, model.state_dict(), build_linear, device, activation_dtype)
    return fused, notes


@torch.no_grad()
def build_optimized_copy(
    model: Model, device: torch.device, dtype_name: str | None, int8: bool
) -> tuple[Model, list[str]]:
    """Return a copy that runs the model's own `forward`, and notes on any unavailable fast path.

    Each unmodified `attend` uses the fused kernel. The linear layers are replaced only in an
    unmodified model, or if `int8` asks for it: a modified model runs as written.
    """
    dtype = getattr(torch, dtype_name or "float32")
    notes = []
    if int8 and device.type != "cpu":
        notes.append(NO_GPU_INT8_NOTE)
    elif int8 and are_layers_patched():
        notes.append(PATCHED_INT8_NOTE)
        int8 = False

    if device.type == "cpu" and (int8 or is_unmodified(model)):
        copy = copy_to_device(model, device, get_activation_dtype(device, dtype))
        build_linear, kernel_notes = select_linear(device, dtype, int8)
        replace_linear_layers(copy, build_linear)
        notes += kernel_notes
    else:
        copy = copy_to_device(model, device, dtype)
    fuse_attention(copy)
    return copy, notes


def replace_linear_layers(copy: Model, build_linear: LinearFactory) -> None:
    for name, layer in copy.named_modules():
        if type(layer) is nn.Linear and layer.bias is None and "forward" not in vars(layer):
            if name == "lm_head":
                linear = build_deduplicated_head(layer.weight, build_linear, "cpu")
            else:
                linear = build_linear(layer.weight)
            vars(layer)["forward"] = partial(apply_to_any_shape, linear, layer.weight)


def apply_to_any_shape(linear: LinearFn, weight: Tensor, x: Tensor) -> Tensor:
    """Edited code may pass any shape, or no tokens at all, as to an idle expert."""
    if not x.numel():
        return x @ weight.T
    return linear(x.reshape(1, -1, x.shape[-1])).view(*x.shape[:-1], -1)


def select_cpu_weight_dtype() -> torch.dtype:
    """A CPU with AVX2 converts float16 as it loads it, even if it cannot compute in float16."""
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return torch.float16 if has_avx else torch.float32


def get_activation_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """On a CPU only the matmuls gain from 16 bits; the other operations are faster in float32."""
    return torch.float32 if device.type == "cpu" else dtype


def select_linear(
    device: torch.device, dtype: torch.dtype, int8: bool
) -> tuple[LinearFactory, list[str]]:
    """Return the fastest available linear layer, and notes on any kernel that is missing."""
    notes = []
    if device.type != "cpu":
        if int8:
            notes.append(NO_GPU_INT8_NOTE)
        return lambda weight: build_plain_linear(weight.to(device, dtype)), notes

    batched_fallback: LinearFactory = build_plain_linear
    if platform.machine().lower() in ("x86_64", "amd64"):
        if not is_kernel_supported(build_packed_linear):
            notes.append(NO_PACKING_NOTE)
        elif dtype != torch.float32 and has_native_bfloat16(device):
            batched_fallback = partial(build_packed_linear, dtype=torch.bfloat16)
        else:
            batched_fallback = build_packed_linear

    if int8:
        build_quantized = partial(build_int8_linear, batched_fallback=batched_fallback)
        if is_kernel_supported(build_quantized):
            return build_quantized, notes
        notes.append(NO_CPU_INT8_NOTE)
    if dtype == torch.float32:
        return batched_fallback, notes
    return partial(build_half_linear, dtype=dtype, batched_fallback=batched_fallback), notes


def is_kernel_supported(build_linear: LinearFactory) -> bool:
    """These kernels are private to torch, so any release may remove or change them."""
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    x = weight[None, :1]
    try:
        return torch.allclose(build_linear(weight)(x), x @ weight.T, atol=0.5)
    except (AttributeError, RuntimeError, TypeError):
        return False
