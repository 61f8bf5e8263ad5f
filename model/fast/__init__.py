"""Optimized inference. Nothing here mutates the caller's model, and a fast path that replaces
code in model/ runs only while that code is unmodified."""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn


def copy_with_shared_weights[M: nn.Module](model: M) -> M:
    """Return new module objects that share the parameters, buffers and hooks of `model`.

    The copy's submodules, attributes and mode can be changed without affecting `model`.
    """
    copies: dict[Any, Any] = {module: object.__new__(type(module)) for module in model.modules()}

    def is_remapped(value: Any) -> bool:
        return remap_modules(value) is not value

    def remap_modules(value: Any) -> Any:
        """Replace references to the original modules. A value that has none is shared."""
        if isinstance(value, nn.Module):
            return copies.get(value, value)
        if isinstance(value, MethodType) and is_remapped(value.__self__):
            return MethodType(value.__func__, remap_modules(value.__self__))
        if isinstance(value, partial) and is_remapped(value.func):
            return partial(remap_modules(value.func), *value.args, **value.keywords)
        if type(value) in (list, tuple) and any(map(is_remapped, value)):
            return type(value)(map(remap_modules, value))
        if isinstance(value, dict) and any(map(is_remapped, value.values())):
            return value | {key: remap_modules(item) for key, item in value.items()}
        return value

    for module, copy in copies.items():
        vars(copy).update({name: remap_modules(value) for name, value in vars(module).items()})
        copy._modules = dict(copy._modules)  # `remap_modules` shares an empty dict
    return copies[model]
