"""Loading a Hugging Face Llama, or any MicroLM export. No code from its directory is run."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from .. import UserError
from ..config import MAX_VALUES, ModelConfig
from ..metadata import ModelMetadata
from ..tokenizer import Tokenizer
from .hf_tokenizer import read_tokenizer
from .hub import fetch_file, find_file, read_hf_config, read_json, translate_read_errors
from .llama_names import CONFIG_KEYS, EMBEDDING_WEIGHT, FIXED_CONFIG, HEAD_WEIGHT, map_weight_names
from .model_code import MODEL_TYPE, WEIGHT_PREFIX, WRAPPER_FILE, collect_model_code, is_same_code

LLAMA_DEFAULTS = {"tie_word_embeddings": False, "rope_theta": 10_000.0, "rms_norm_eps": 1e-6}
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def load_hf_model(
    path: str | Path,
) -> tuple[ModelConfig, dict[str, Tensor], Tokenizer, ModelMetadata]:
    """Return a checkpoint's config, float32 weights, tokenizer and metadata.

    The weights are read last, so an unsupported model is rejected before a long download.
    """
    with translate_read_errors(path):
        hf_config = read_hf_config(path)
        is_llama = hf_config.get("model_type") != MODEL_TYPE
        if is_llama:
            config = convert_llama_config(path, hf_config)
        else:
            config = convert_exported_config(path, hf_config["model_config"])
        tokenizer, has_eos_prefix = read_tokenizer(path, hf_config)

        if "microlm" in hf_config:
            stored = hf_config["microlm"]
            flags = {field.name: stored[field.name] for field in fields(ModelMetadata)}
            metadata = ModelMetadata(**flags)
        else:
            # Version 1's exports have no metadata, no transformers_version and one special token.
            is_pretrained = "transformers_version" in hf_config or len(tokenizer.special_tokens) > 1
            metadata = ModelMetadata(
                has_endings=has_eos_prefix,
                chats=bool(tokenizer.chat_template),
                published=is_pretrained,
            )

        if is_llama:
            config, weights = convert_llama_weights(path, config, read_weights(path))
        else:
            weights = convert_exported_weights(read_weights(path), hf_config["tied_weights"])
        return config, weights, tokenizer, metadata


def matches_exported_code(path: str | Path) -> bool | None:
    """For an export of a modified model, return whether its model code equals that in model/.

    Return None for any other model, which computes what the unmodified code computes.
    """
    with translate_read_errors(path):
        if not read_hf_config(path).get("modified_code"):
            return None
        for filename, source in collect_model_code().items():
            if filename == WRAPPER_FILE:  # only `transformers` runs it
                continue
            exported_path = find_file(path, filename)
            if not exported_path or not is_same_code(exported_path.read_text("utf-8"), source):
                return False
        return True


def convert_llama_config(path: str | Path, hf_config: dict[str, Any]) -> ModelConfig:
    def require_value(key: str, value: object, expected: object) -> None:
        if value != expected:
            raise UserError(
                f"{path} has {key}={value!r}, but MicroLM supports only {expected!r}. Use a "
                "standard Llama, such as hf:HuggingFaceTB/SmolLM2-135M."
            )

    for key, expected in FIXED_CONFIG.items():
        require_value(key, hf_config.get(key, expected), expected)
    require_value("quantization_config", hf_config.get("quantization_config"), None)
    rope = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require_value("scaled RoPE, with rope_type", rope_type, "default")
    head_count = hf_config["num_attention_heads"]
    head_dim = hf_config["hidden_size"] // head_count
    require_value("head_dim", hf_config.get("head_dim") or head_dim, head_dim)

    values: dict[str, Any] = LLAMA_DEFAULTS | hf_config | rope
    if values.get("num_key_value_heads") in (None, head_count):
        values["num_key_value_heads"] = 0  # ModelConfig's value for multi-head attention
    settings = {field: values[key] for field, key in CONFIG_KEYS.items()}
    settings["context_length"] = min(settings["context_length"], MAX_VALUES["context_length"])
    return ModelConfig(positions="rope", **settings)


def convert_exported_config(path: str | Path, settings: dict[str, Any]) -> ModelConfig:
    unknown_fields = settings.keys() - {field.name for field in fields(ModelConfig)}
    if unknown_fields:
        raise UserError(
            f"{path} was trained with other code than is now in model/: ModelConfig has no field "
            f"{min(unknown_fields)!r}. Use the code that trained it."
        )
    return ModelConfig(**settings)


def read_weights(path: str | Path) -> dict[str, Tensor]:
    weight_paths = [fetch_file(path, *WEIGHT_FILES)]
    if weight_paths[0].suffix == ".json":
        shard_names = set(read_json(path, weight_paths[0].name)["weight_map"].values())
        weight_paths = [fetch_file(path, name) for name in sorted(shard_names)]
    weights: dict[str, Tensor] = {}
    for weight_path in weight_paths:
        if weight_path.suffix == ".safetensors":
            weights |= load_file(weight_path)
            continue
        try:
            weights |= torch.load(weight_path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch's message advises loading the file unsafely
            raise ValueError(f"{weight_path.name} is not a file of tensors") from error
    return weights


def convert_llama_weights(
    path: str | Path, config: ModelConfig, stored_weights: dict[str, Tensor]
) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Return the weights under our names, and `config` with the `tied_head` that they imply."""
    hf_weights = {}
    for name in list(stored_weights):
        weight = stored_weights.pop(name)
        if name.endswith("rotary_emb.inv_freq"):  # `transformers` also recomputes it from config
            continue
        if not name.startswith(("model.", "lm_head.")):  # saved by the base class, LlamaModel
            name = f"model.{name}"
        hf_weights[name] = weight

    if config.tied_head and hf_weights.keys() & {EMBEDDING_WEIGHT, HEAD_WEIGHT}:
        # A tied matrix is stored under either name or both. As in `transformers`, two different
        # matrices stay untied.
        if EMBEDDING_WEIGHT not in hf_weights:
            hf_weights[EMBEDDING_WEIGHT] = hf_weights[HEAD_WEIGHT]
        head_weight = hf_weights.setdefault(HEAD_WEIGHT, hf_weights[EMBEDDING_WEIGHT])
        config = replace(config, tied_head=torch.equal(head_weight, hf_weights[EMBEDDING_WEIGHT]))

    weight_names = map_weight_names(config)
    expected_names = {name for hf_names in weight_names.values() for name in hf_names}
    if unmatched_names := hf_weights.keys() ^ expected_names:
        name = min(unmatched_names)
        problem = "lacks the weight" if name in expected_names else "has the unexpected weight"
        raise UserError(
            f"{path} {problem} {name}, so it is not the Llama that its config.json describes. "
            "Use a standard Llama, or copy it again."
        )
    weights = {}
    for local_name, hf_names in weight_names.items():
        weights[local_name] = torch.cat([hf_weights.pop(name) for name in hf_names]).float()
    if config.tied_head:
        weights[HEAD_WEIGHT] = weights["token_embedding.weight"]
    return config, weights


def convert_exported_weights(
    stored_weights: dict[str, Tensor], tied_weights: dict[str, str]
) -> dict[str, Tensor]:
    weights = {}
    for name, weight in stored_weights.items():
        dtype = torch.float32 if weight.is_floating_point() else weight.dtype
        weights[name] = weight.to(dtype, copy=True)  # the copy does not keep the file mapped
    for alias, name in tied_weights.items():
        weights.setdefault(alias, weights[name])
    return {name.removeprefix(WEIGHT_PREFIX): weight for name, weight in weights.items()}
