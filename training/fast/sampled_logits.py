"""The guard of the sampled softmax: a tensor that allows only operations that are valid on a
sample of the vocabulary. Any other operation raises, so a modified loss is never silently wrong."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from data.dataset import IGNORE_INDEX
from model import UserError
from training.transfer import get_host_values

NOT_SAMPLED = -1
METADATA_PROPERTIES = ("dtype", "device", "ndim")
# These treat every token ID equally, provided that they keep the last dimension.
ELEMENTWISE_OPERATIONS = (
    "flatten view reshape contiguous float to add sub mul div clamp tanh".split()
)


class FullVocabularyRequired(UserError):
    """Inside the loss function, `SampledSoftmax` catches it and switches to the full softmax. It
    reaches the user only from code that keeps the logits and uses them afterwards."""

    def __init__(self, operation: str) -> None:
        super().__init__(
            f"`{operation}` needs the logits of the full vocabulary, but the sampled softmax "
            "computes only some. Pass --all-rows."
        )
        self.operation = operation


@dataclass(frozen=True)
class VocabularySample:
    """The S token IDs of one step."""

    token_ids: Tensor  # (S,)
    log_q_correction: Tensor  # (S,): -log of each ID's probability of being sampled
    index_of_token: Tensor  # (V,): each ID's index in `token_ids`, or NOT_SAMPLED
    # Computes the loss from (logits, target indices, reduction).
    compute_cross_entropy: Callable[["SampledLogits", Tensor, str], Tensor]


class SampledLogits(Tensor):
    """The sampled rows of the head (S, C), or the logits (..., S) that are computed from them."""

    sample: VocabularySample
    log_denominator: Tensor | None = None  # cached, so that several targets can share it

    @classmethod
    def wrap(cls, tensor: Tensor, sample: VocabularySample) -> Self:
        wrapped = tensor.as_subclass(cls)
        wrapped.sample = sample
        return wrapped

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        first_argument = args[0] if args else kwargs.get("input")
        result = None
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                result = apply_head(*args, **kwargs)
            elif func is F.cross_entropy:
                result = apply_cross_entropy(*args, **kwargs)
            elif name in METADATA_PROPERTIES:
                result = func(*args, **kwargs)
            elif name in ELEMENTWISE_OPERATIONS and isinstance(first_argument, cls):
                result = apply_elementwise(func, first_argument, args, kwargs)
        if result is None:
            raise FullVocabularyRequired(name)
        return result


# Each of the following functions returns None if its result would be wrong on a sample.


def apply_head(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if isinstance(input, SampledLogits) or not isinstance(weight, SampledLogits):
        return None
    return SampledLogits.wrap(F.linear(input, weight, bias), weight.sample)


def apply_cross_entropy(logits: Tensor, targets: Tensor, **options: Any) -> Tensor | None:
    if not isinstance(logits, SampledLogits) or logits.ndim != 2 or targets.ndim != 1:
        return None
    if options["weight"] is not None or options["label_smoothing"]:
        return None
    host_targets = get_host_values(targets).numpy()
    host_targets = host_targets[host_targets != options["ignore_index"]]
    if NOT_SAMPLED in get_host_values(logits.sample.index_of_token).numpy()[host_targets]:
        return None  # a target that is not in the batch
    is_ignored = targets == options["ignore_index"]
    indices = logits.sample.index_of_token[targets.masked_fill(is_ignored, 0)]
    indices = indices.masked_fill(is_ignored, IGNORE_INDEX)
    return logits.sample.compute_cross_entropy(logits, indices, options["reduction"])


def apply_elementwise(
    func: Callable[..., Tensor], logits: SampledLogits, args: Any, kwargs: dict[str, Any]
) -> Tensor | None:
    operands = [*args[1:], *(value for key, value in kwargs.items() if key != "input")]
    for operand in operands:
        if isinstance(operand, Tensor) and operand.shape[-1:] not in ((), (1,)):
            return None  # it has a value for each token ID
    with suppress(RuntimeError):  # such as a view whose shape assumes the full vocabulary
        result = func(*args, **kwargs)
        if result.shape[-1:] == logits.sample.token_ids.shape:
            return SampledLogits.wrap(result, logits.sample)
    return None
