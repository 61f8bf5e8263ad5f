"""Whether a model is a Llama, and its weights as one. An unmodified transformer with RoPE is."""

from torch import Tensor

from ..checkpoint.fingerprint import build_probe_tokens, matches_reference
from ..factory import Model
from ..fast.source_hash import is_unmodified
from .llama_names import HEAD_WEIGHT, map_weight_names


def find_structure_mismatch(model: Model) -> str | None:
    """Return how the model's configuration or weight names differ from a Llama's, or None."""
    if model.config.kind != "transformer":
        return f"it has kind={model.config.kind!r}"
    if model.config.positions != "rope":
        return f"it has {model.config.positions} positions, not RoPE"
    unmatched_names = model.state_dict().keys() ^ map_weight_names(model.config).keys()
    if unmatched_names:
        return f"its weights differ from a Llama's at {min(unmatched_names)}"
    return None


def find_llama_mismatch(model: Model) -> str | None:
    """Return why a trained model is not a Llama, or None if it computes a Llama's logits."""
    if mismatch := find_structure_mismatch(model):
        return mismatch
    if is_unmodified(model):
        return None
    if not matches_reference(model):
        return "its code is modified, and its logits differ from a Llama's"
    if build_probe_tokens(model.config).shape[1] < model.config.context_length:
        return "its code is modified, and its context is too long to compare every position"
    return None


def describe_gguf_limitation(model: Model) -> str | None:
    """Return a note for the start of a training run if GGUF export may fail, or None.

    Logits are not compared, because those of an untrained model are all zero.
    """
    if mismatch := find_structure_mismatch(model):
        return f"This model exports with --format hf, but not to GGUF: {mismatch}."
    if not is_unmodified(model):
        return (
            "This model's code is modified. It exports with --format hf, but to GGUF only if its "
            "logits equal a Llama's."
        )
    return None


def convert_to_hf_state_dict(model: Model) -> dict[str, Tensor]:
    """Return the weights under Llama's names. Check `find_llama_mismatch` first."""
    config = model.config
    state_dict = model.state_dict()
    kv_width = config.kv_head_count * config.head_width
    hf_weights: dict[str, Tensor] = {}
    for local_name, hf_names in map_weight_names(config).items():
        weights = [state_dict[local_name]]
        if local_name.endswith("qkv.weight"):
            weights = state_dict[local_name].split([config.width, kv_width, kv_width])
        hf_weights.update(zip(hf_names, weights, strict=True))
    head_weight = hf_weights.pop(HEAD_WEIGHT)
    if not config.tied_head:
        # Modified code may have tied it anyway, and safetensors rejects shared storage.
        hf_weights[HEAD_WEIGHT] = head_weight.clone()
    return hf_weights
