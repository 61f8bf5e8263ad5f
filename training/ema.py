"""The exponential moving average (EMA) of the weights, which overfits less than the weights do."""

import torch
from torch import nn

EMA_WINDOW_DIVISOR = 8  # the average spans about the last eighth of the steps so far
MAX_EMA_UPDATE = 0.15  # so that it spans at least about 7 steps


@torch.no_grad()
def update_ema(ema_model: nn.Module, model: nn.Module, step: int) -> None:
    """Move the parameters of `ema_model` toward those of `model`, and copy its other state."""
    update_weight = min(MAX_EMA_UPDATE, EMA_WINDOW_DIVISOR / step)
    for average, parameter in zip(ema_model.parameters(), model.parameters(), strict=True):
        average.lerp_(parameter, update_weight)
    for ema_buffer, buffer in zip(ema_model.buffers(), model.buffers(), strict=True):
        ema_buffer.copy_(buffer)
    for ema_module, module in zip(ema_model.modules(), model.modules(), strict=True):
        for name, value in vars(module).items():
            if isinstance(value, int | float):  # such as a counter that `forward` increments
                vars(ema_module)[name] = value
