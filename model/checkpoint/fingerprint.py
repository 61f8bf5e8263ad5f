"""Whether the current code computes the same logits as the code that trained a checkpoint.

A checkpoint holds weights but no code. With other code, they would silently give wrong results.
"""

import torch
from torch import Tensor

from ..config import ModelConfig
from ..factory import Model
from ..fast.source_hash import is_unmodified
from .reference import compute_reference_logits

TOLERANCE = 2e-4  # relative; over ten times the float32 rounding error of a deep model
MIN_PROBE_TOKENS = 512
MAX_PROBE_TOKENS = 4096
MAX_PROBE_WORK = 2**37  # tokens times parameters: a few seconds on a laptop
PROJECTION_SIZE = 16


def build_probe_tokens(config: ModelConfig) -> Tensor:
    """Return fixed tokens (1, T) that fill the context, unless it and the model are very large."""
    token_budget = max(MIN_PROBE_TOKENS, MAX_PROBE_WORK // max(1, config.block_parameter_count))
    positions = torch.arange(min(config.context_length, MAX_PROBE_TOKENS, token_budget))
    tokens = positions * positions * 37 + positions
    tokens[3:7] = positions[3:7] - 4  # the last ID and the first three: one of them is the EOS
    return tokens[None] % config.vocab_size


def project_logits(logits: Tensor) -> Tensor:
    """Logits (T, V) -> (T, PROJECTION_SIZE), by a fixed projection to which every logit adds."""
    frequencies = torch.arange(1, PROJECTION_SIZE + 1)
    projection = torch.outer(torch.arange(logits.shape[1]), frequencies).cos()
    return logits.nan_to_num(neginf=0) @ projection


@torch.no_grad()
def compute_fingerprint(model: Model) -> Tensor:
    """Return the projected logits of a float32 CPU model at each position of the probe."""
    return project_logits(model(build_probe_tokens(model.config))[0])


def compute_reference_fingerprint(config: ModelConfig, weights: dict[str, Tensor]) -> Tensor:
    """Return the fingerprint that the unmodified code has with `weights`."""
    arrays = {name: weight.detach().numpy() for name, weight in weights.items()}
    logits = compute_reference_logits(config, arrays, build_probe_tokens(config)[0].numpy())
    return project_logits(torch.from_numpy(logits))


def matches_reference(model: Model, weights: dict[str, Tensor] | None = None) -> bool:
    """Whether `model` computes what the unmodified code does with `weights` (default: its own)."""
    if is_unmodified(model):
        return True
    try:
        reference = compute_reference_fingerprint(model.config, weights or model.state_dict())
    except (KeyError, IndexError, TypeError, ValueError):  # other names, shapes or dtypes
        return False
    return are_rows_close(compute_fingerprint(model), reference)


def are_rows_close(result: Tensor, reference: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Whether each row of `result` has a relative L2 error of at most `tolerance`."""
    if result.shape != reference.shape:
        return False
    result = result.float().nan_to_num(neginf=0)
    reference = reference.float().nan_to_num(neginf=0)
    return bool(((result - reference).norm(dim=-1) <= tolerance * reference.norm(dim=-1)).all())
