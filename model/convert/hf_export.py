"""Writing a model directory for `transformers`: a standard Llama, or any model with its code."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .. import UserError
from ..checkpoint import Checkpoint
from ..factory import Model
from ..fast.source_hash import is_unmodified
from ..settings import Sampling
from .hf_tokenizer import (
    build_special_tokens_map,
    build_tokenizer_json,
    get_chat_template,
    get_special_tokens,
)
from .hub import CONFIG_FILE, MODEL_CARD_FILE
from .llama import convert_to_hf_state_dict
from .llama_names import CONFIG_KEYS, FIXED_CONFIG
from .model_code import (
    MODEL_TYPE,
    MODULE_PREFIX,
    WEIGHT_PREFIX,
    WRAPPER_FILE,
    collect_model_code,
)
from .verification import verify_model_code

# The files of an earlier model in the output directory that would override or accompany ours.
STALE_FILE_PATTERNS = (
    "chat_template.j*",
    "additional_chat_templates",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model*.bin*",
    WRAPPER_FILE,
    f"{MODULE_PREFIX}*.py",
)


def save_hf_model(directory: Path, checkpoint: Checkpoint, is_llama: bool, model_card: str) -> None:
    """Write into an empty `directory`. Unless `is_llama`, the model's source code is included."""
    model, tokenizer, metadata = checkpoint.model, checkpoint.tokenizer, checkpoint.metadata
    if is_llama:
        hf_config = build_llama_config(model)
        weights = convert_to_hf_state_dict(model)
    else:
        weights, tied_weights = deduplicate_weights(model)
        hf_config = build_wrapper_config(model, tied_weights)

    template = get_chat_template(tokenizer, metadata.chats, assistant_mask=True)
    special_tokens_map = build_special_tokens_map(tokenizer, template)
    eos_token_ids = tokenizer.eos_token_ids
    token_ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": eos_token_ids if len(eos_token_ids) > 1 else eos_token_ids[0],
        "pad_token_id": get_special_tokens(tokenizer).get(special_tokens_map.get("pad_token", "")),
    }
    json_files = {
        CONFIG_FILE: {
            **hf_config,
            "dtype": "float32",
            **token_ids,
            "microlm": {"pattern": tokenizer.pattern, **asdict(metadata)},
        },
        "generation_config.json": {
            "do_sample": True,
            "temperature": Sampling.temperature,
            "top_k": Sampling.top_k,
            "max_length": model.config.context_length,
            **token_ids,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **special_tokens_map,
            "chat_template": template,
            "padding_side": "left",
            "model_max_length": model.config.context_length,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
        "tokenizer.json": build_tokenizer_json(tokenizer, metadata.has_endings and not template),
    }
    for filename, contents in json_files.items():
        (directory / filename).write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
    (directory / MODEL_CARD_FILE).write_text(model_card, encoding="utf-8")
    weights_path = directory / "model.safetensors"
    try:
        save_file(weights, weights_path, metadata={"format": "pt"})
    except SafetensorError as error:  # for example, the disk is full
        raise OSError(str(error)) from error
    shutil.copymode(directory / CONFIG_FILE, weights_path)  # safetensors ignores the umask

    if not is_llama:
        for filename, source in collect_model_code().items():
            (directory / filename).write_text(source, encoding="utf-8")
        if hf_config["modified_code"]:
            verify_model_code(directory, model)


def build_llama_config(model: Model) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        **FIXED_CONFIG,
        **{key: getattr(model.config, field) for field, key in CONFIG_KEYS.items()},
        "num_key_value_heads": model.config.kv_head_count,
    }


def build_wrapper_config(model: Model, tied_weights: dict[str, str]) -> dict[str, Any]:
    """Return the config.json entries for the classes in modeling_microlm.py."""
    for name, value in asdict(model.config).items():
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(
                f"ModelConfig.{name}={value!r} cannot be stored in config.json. Make the field a "
                "number, string, boolean or list."
            ) from None
    module_name = Path(WRAPPER_FILE).stem
    return {
        "architectures": ["MicroLMForCausalLM"],
        "model_type": MODEL_TYPE,
        "auto_map": {
            "AutoConfig": f"{module_name}.MicroLMConfig",
            "AutoModelForCausalLM": f"{module_name}.MicroLMForCausalLM",
        },
        "model_config": asdict(model.config),
        "modified_code": not is_unmodified(model),
        "tied_weights": tied_weights,
        "tie_word_embeddings": bool(tied_weights),  # `transformers` ties nothing without it
        # Other libraries read these standard keys. The model is built from `model_config` alone.
        "vocab_size": model.config.vocab_size,
        "hidden_size": model.config.width,
        "num_hidden_layers": model.config.layers,
        "max_position_embeddings": model.config.context_length,
    }


def deduplicate_weights(model: Model) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return each tensor under its first name in the wrapper, and a map from its other names to
    that one. safetensors rejects a tensor that is stored twice."""
    weights: dict[str, Tensor] = {}
    tied_weights: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, weight in model.state_dict(prefix=WEIGHT_PREFIX, keep_vars=True).items():
        first_name = first_names.setdefault(id(weight), name)
        if first_name == name:
            weights[name] = weight.detach().contiguous()
        else:
            tied_weights[name] = first_name
    return weights, tied_weights
