"""The optimizers and their parameter groups, loss scaling and gradient clipping."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from model.factory import Model
from training.config import TrainingConfig
from training.muon import Muon
from training.sparse_adamw import SparseAdamW

INITIAL_LOSS_SCALE = 2.0**14  # below torch's 2^16, which overflows in the first steps


def get_parameter_group(name: str, parameter: Tensor, model: Model) -> str:
    if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding):
        return "embedding"
    if name.startswith("lm_head"):
        return "head"
    if parameter.squeeze().ndim < 2:
        return "norm"
    return "qkv" if name.endswith("qkv.weight") else "matrix"


def classify_parameters(model: Model) -> dict[Tensor, str]:
    """Return each parameter's group. A tied parameter belongs to the group of its last name."""
    named_parameters = model.named_parameters(remove_duplicate=False)
    return {weight: get_parameter_group(name, weight, model) for name, weight in named_parameters}


def make_optimizers(model: Model, recipe: TrainingConfig, dtype: torch.dtype) -> list[Optimizer]:
    """Return Muon for the blocks' matrices, and AdamW for the rest: each row of an embedding or
    of the head needs its own step size, and norm weights are vectors.

    Any torch optimizers work here. Each group's `lr` is the peak, which the schedule multiplies.
    The default rates are in `select_learning_rates`, in training/defaults.py.
    """
    group_names = classify_parameters(model)

    def build_group(group_name: str, lr: float, **options: Any) -> dict[str, Any]:
        parameters = [weight for weight, name in group_names.items() if name == group_name]
        return {"params": parameters, "lr": lr * recipe.lr_scale, **options}

    def build_adamw(groups: list[dict[str, Any]]) -> Optimizer:
        return SparseAdamW(
            groups, betas=recipe.betas, eps=recipe.adam_eps, weight_decay=0, fused=True
        )

    # Checkpoints match optimizer state to groups by index, so the order of the groups is fixed.
    weight_decay = recipe.weight_decay or 0.0
    matrix_groups = [
        build_group("matrix", recipe.matrix_lr, weight_decay=weight_decay),
        build_group("qkv", recipe.matrix_lr, weight_decay=weight_decay, stacked=True),
    ]
    other_groups = [
        build_group("embedding", recipe.embedding_lr),
        build_group("head", recipe.head_lr, weight_decay=weight_decay),
        build_group("norm", recipe.gain_lr),
    ]
    if recipe.optimizer == "adamw":
        return [build_adamw(other_groups + matrix_groups)]
    return [build_adamw(other_groups), Muon(matrix_groups, recipe.matrix_lr, weight_decay, dtype)]


def set_learning_rates(optimizers: list[Optimizer], lr_multiplier: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("peak_lr", group["lr"]) * lr_multiplier


def get_peak_lr_by_parameter(optimizers: list[Optimizer]) -> dict[Tensor, float]:
    rates = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                rates[parameter] = float(group.get("peak_lr", group["lr"]))
    return rates


def get_peak_learning_rates(model: Model, optimizers: list[Optimizer]) -> dict[str, float]:
    """Return the peak rate that `optimizers` apply to each kind of parameter, matrices first."""
    group_names = classify_parameters(model)
    rates = {}
    for parameter, lr in get_peak_lr_by_parameter(optimizers).items():
        rates[group_names.get(parameter)] = lr
    return {name: rates[name] for name in ("matrix", "head", "embedding", "norm") if name in rates}


def build_grad_scaler(device: torch.device, dtype: torch.dtype) -> torch.amp.GradScaler:
    """Loss scaling. Small gradients underflow in float16, so the loss is multiplied before the
    backward pass, and the gradients are divided after it. Other dtypes disable the scaler."""
    return torch.amp.GradScaler(device.type, INITIAL_LOSS_SCALE, enabled=dtype == torch.float16)


def clip_gradients(model: nn.Module, max_norm: float) -> float:
    """Like torch's `clip_grad_norm_`, with support for sparse gradients. `max_norm=0` disables
    clipping. Return the norm before clipping."""
    gradients = []
    for parameter in model.parameters():
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # sums the entries of each row
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    norm = nn.utils.get_total_norm(gradients).item()
    if 0 < max_norm < norm:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm
