"""Temporary changes to a module's attributes, and rolling back the side effects of a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

MISSING = object()


@contextmanager
def override_attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute within the context. A value that the module assigns there stays."""
    attributes = vars(module)
    original_value = attributes.get(name, MISSING)
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:
            del attributes[name]
            if original_value is not MISSING:
                attributes[name] = original_value


class ModelSnapshot:
    """The state that `forward` can change: attributes, buffers and the CPU's random state."""

    def __init__(self, model: nn.Module) -> None:
        self.rng_state = torch.get_rng_state()
        self.dictionaries: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.buffers = []
        for module in model.modules():
            self.dictionaries.append((vars(module), dict(vars(module))))
            self.dictionaries.append((module._buffers, dict(module._buffers)))
            for buffer in module._buffers.values():
                if buffer is not None:
                    self.buffers.append((buffer, buffer.clone()))

    @torch.no_grad()
    def restore(self) -> None:
        torch.set_rng_state(self.rng_state)
        for dictionary, saved_dictionary in self.dictionaries:
            dictionary.clear()
            dictionary.update(saved_dictionary)
        for buffer, saved_buffer in self.buffers:
            buffer.copy_(saved_buffer)
