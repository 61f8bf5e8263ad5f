"""Building a model from its config: newly initialized, or around existing weights."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import UserError
from .bigram import Bigram
from .config import ModelConfig
from .fast import copy_with_shared_weights
from .transformer import Transformer

Model = Transformer | Bigram


def get_model_class(config: ModelConfig) -> type[Model]:
    return Bigram if config.kind == "bigram" else Transformer


def build_model(config: ModelConfig) -> Model:
    return get_model_class(config)(config)


def build_from_state_dict(
    config: ModelConfig, weights: dict[str, Tensor], strict: bool = True, skip_init: bool = False
) -> Model:
    """Return a model in evaluation mode that uses the tensors of `weights`, without copying them.

    With `strict=False`, unexpected weights are ignored and missing ones keep their initial values.
    `skip_init` is safe only for an unmodified model: an edit may initialize a tensor that is not
    in the state dict, such as a non-persistent buffer.
    """
    with torch.random.fork_rng(devices=[]), NoInitWeights() if skip_init else nullcontext():
        model = build_model(config)
    tensors = model.state_dict(keep_vars=True)
    names = tensors.keys() | weights.keys() if strict else tensors.keys() & weights.keys()
    for name in sorted(names):
        if name not in tensors:
            raise UserError(f"the model has no weight {name}")
        if name not in weights:
            raise UserError(f"the checkpoint has no weight {name}")
        if tensors[name].shape != weights[name].shape:
            raise UserError(
                f"{name} has shape {list(weights[name].shape)} in the checkpoint, and "
                f"{list(tensors[name].shape)} in the model"
            )
        tensors[name].data = weights[name]  # the same Parameter, so that tied weights stay tied
    return model.eval()


def copy_to_device(model: Model, device: torch.device, dtype: torch.dtype) -> Model:
    """`model.to(device, dtype).eval()` on a frozen copy. Weights that need no move are shared."""
    copy = copy_with_shared_weights(model)
    frozen: dict[Any, Any] = {
        weight: nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()
    }
    for module in copy.modules():
        module._parameters = {name: frozen.get(old) for name, old in module._parameters.items()}
        module._buffers = dict(module._buffers)
        for name, value in vars(module).items():
            if isinstance(value, Tensor):  # not a buffer, so `to` would leave it on its device
                vars(module)[name] = value.to(device)
    return copy.to(device, dtype).eval()


class NoInitWeights(TorchFunctionMode):
    """Disables `torch.nn.init`. Sampling 190M values only to replace them takes a second.

    Building on the "meta" device would also skip them, but its imports take longer than that.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_initializer = getattr(func, "__module__", None) == "torch.nn.init"
        if is_initializer or func is Tensor.zero_:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
