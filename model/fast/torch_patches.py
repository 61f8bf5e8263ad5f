"""Detection of monkey patches to torch, such as a replaced `nn.Linear.forward` or `F.linear`.

A patch changes what the model computes without changing any source in model/.
"""

import inspect
import sys
from functools import partialmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

LIBRARIES = {"torch", "numpy", "typing_extensions", *sys.stdlib_module_names}
TENSOR_METHOD_NAMES = set(dir(torch._C.TensorBase))
LAYER_CLASSES = (nn.Module, nn.ModuleList, nn.Linear, nn.Embedding, nn.Dropout)
# The functions that those layers call. source_hash.py covers those that model/ calls itself.
LAYER_FUNCTIONS = (
    (F, "linear"),
    (F, "embedding"),
    (F, "dropout"),
    (torch, "embedding"),
    (torch, "dropout"),
)
# The fused model calls these instead, so a patch to one would change only the fused model.
FUSED_FUNCTIONS = ((F, "rms_norm"), (F, "scaled_dot_product_attention"))


def are_layers_patched() -> bool:
    """Whether a torch layer that the model uses, or a function behind it, has been replaced."""
    if is_user_mode_active():
        return True
    if any(
        is_attribute_patched(module, name) for module, name in LAYER_FUNCTIONS + FUSED_FUNCTIONS
    ):
        return True
    for layer_class in (nn.Linear, nn.Embedding, nn.Dropout):
        qualified_name = getattr(layer_class.forward, "__qualname__", None)
        if qualified_name != f"{layer_class.__name__}.forward":
            return True
    return any(has_user_method(layer_class) for layer_class in LAYER_CLASSES)


def is_tensor_patched() -> bool:
    """Whether a method or an operator of Tensor, such as `softmax` or `@`, has been replaced."""
    return has_user_method(Tensor) or is_user_mode_active()


def is_user_mode_active() -> bool:
    """Whether a user's TorchFunctionMode or TorchDispatchMode intercepts torch's operations."""
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    return any(is_user_code(type(mode)) for mode in modes)


def is_attribute_patched(module: Any, name: str) -> bool:
    function = getattr(module, name)
    return not is_library_function(function) or function.__name__ != name


def has_user_method(cls: type) -> bool:
    """Whether code from outside the libraries has replaced a method that a forward pass can call.

    A new public method does not count: `transformers` adds one to nn.Module, for example.
    """
    for name, value in vars(cls).items():
        can_be_called = name.startswith("_") or name == "forward" or name in TENSOR_METHOD_NAMES
        is_method = isinstance(value, partialmethod) or callable(value)
        if can_be_called and is_method and not is_library_function(value):
            return True
    return False


def is_library_function(value: Any) -> bool:
    """Whether `value` is a builtin or a library's function. A partial or a mock is neither."""
    if isinstance(value, staticmethod):
        value = value.__func__
    if hasattr(value, "__wrapped__") and not is_library_function(value.__wrapped__):
        return False  # user code under a library's decorator
    if inspect.isfunction(value):
        return not is_user_code(value)
    return inspect.isbuiltin(value) or hasattr(value, "__objclass__")


def is_user_code(value: Any) -> bool:
    """Whether `value` is a function or a class that is defined outside LIBRARIES."""
    if inspect.isfunction(value):  # `functools.wraps` copies `__module__`, but not the globals
        return value.__globals__.get("__name__", "").split(".")[0] not in LIBRARIES
    return inspect.isclass(value) and value.__module__.split(".")[0] not in LIBRARIES
