"""Copies between the CPU and a GPU that avoid host synchronization.

The CPU queues kernels far ahead of the GPU. A blocking copy in either direction waits for that
queue to drain, and the GPU is then idle until the CPU has refilled it.
"""

from typing import Any

import torch
from torch import Tensor


def copy_to_device_async(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`. On CUDA it does not wait, and the copy keeps its source."""
    if device.type != "cuda":
        return tensor.to(device)
    device_tensor: Any = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    device_tensor.host_source = tensor
    device_tensor.source_version = device_tensor._version  # any in-place operation increments it
    return device_tensor


def get_host_values(tensor: Tensor) -> Tensor:
    """Return a CPU tensor that includes all the values of `tensor`. It does not synchronize if
    `tensor` is an unchanged result of `copy_to_device_async`, or a view of one."""
    base: Any = tensor if tensor._base is None else tensor._base
    if getattr(base, "source_version", None) == tensor._version:
        return base.host_source
    return tensor.cpu()
