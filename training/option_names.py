"""How train.py's options relate to each other, and what other trainers call them."""

import difflib
from collections.abc import Callable, Collection
from typing import Any

from model.config import ModelConfig

LENGTH_OPTIONS = ("steps", "minutes", "epochs", "tokens")
LEARNING_RATE_OPTIONS = ("matrix_lr", "embedding_lr", "head_lr", "gain_lr")
SIZE_OPTIONS = ("layers", "width", "heads", "ffn_width", "context_length")  # what a preset names
MODEL_OPTIONS = (*SIZE_OPTIONS, "kind", "positions", "dropout")  # other fields need --set
# Values of these that suit one device type do not suit another.
DEVICE_OPTIONS = ("dtype", "compile", "max_memory", "sequences_per_pass", "recomputed_blocks")
# The options of each group set the same thing, so at most one of them may be given.
ALTERNATIVES = (
    LENGTH_OPTIONS,
    ("batch_size", "tokens_per_step"),
    ("gradient_accumulation_steps", "sequences_per_pass"),
    ("gradient_checkpointing", "recomputed_blocks"),
    ("init", "init_from"),
)
# Each option's names in nanoGPT, nanochat, litgpt, torchtitan and transformers.
SYNONYMS = {
    "data": "dataset data_dir data_path dataset_name dataset_path train_file",
    "out": "out_dir output_dir output output_directory save_dir checkpoint_dir",
    "resume": "resume_from_checkpoint resume_from resume_from_step",
    "overwrite": "overwrite_output_dir",
    "init_from": "model_name_or_path model_name pretrained from_pretrained initial_checkpoint_dir",
    "config": "config_file config_path",
    "steps": "max_iters max_steps num_iterations num_steps train_steps iters lr_decay_iters",
    "epochs": "num_epochs num_train_epochs max_epochs n_epochs",
    "tokens": "max_tokens total_tokens num_tokens train_tokens",
    "minutes": "max_time time_limit",
    "width": "n_embd n_embed hidden_size hidden_dim d_model dim model_dim embedding_dim",
    "layers": "n_layer n_layers num_layers num_hidden_layers depth",
    "heads": "n_head n_heads num_heads num_attention_heads",
    "ffn_width": "intermediate_size ffn_dim d_ff n_inner ffn_hidden_size",
    "context_length": "block_size seq_len seq_length sequence_length sequence_len max_seq_len "
    "max_seq_length max_length max_position_embeddings n_ctx n_positions",
    "positions": "position_embedding_type rope",
    "kv_heads": "n_kv_head n_kv_heads num_kv_heads num_key_value_heads n_query_groups",
    "tied_head": "tie_embeddings tie_word_embeddings tie_weights",
    "rope_base": "rope_theta",
    "norm_epsilon": "rms_norm_eps norm_eps",
    "init": "init_std initializer_range initialization",
    "batch_size": "global_batch_size train_batch_size",
    "tokens_per_step": "total_batch_size",
    "sequences_per_pass": "micro_batch_size device_batch_size local_batch_size "
    "per_device_train_batch_size",
    "gradient_accumulation_steps": "grad_accum grad_accum_steps accumulate_grad_batches",
    "gradient_checkpointing": "activation_checkpointing activation_checkpoint",
    "optimizer": "optim",
    "lr": "learning_rate max_lr peak_lr",
    "head_lr": "unembedding_lr",
    "gain_lr": "norm_lr scalar_lr",
    "schedule": "lr_scheduler_type lr_scheduler lr_schedule scheduler decay_lr min_lr",
    "warmup_steps": "warmup warmup_iters warmup_ratio lr_warmup_steps num_warmup_steps",
    "betas": "beta1 beta2 adam_beta1 adam_beta2",
    "adam_eps": "adam_epsilon eps",
    "weight_decay": "wd",
    "grad_clip": "max_grad_norm max_norm clip_grad_norm gradient_clip_val gradient_clipping",
    "all_rows": "full_softmax",
    "overfit": "early_stopping no_early_stopping early_stopping_patience",
    "plain": "eager",
    "validation_tokens": "eval_iters eval_tokens max_eval_samples",
    "eval_every": "eval_interval eval_steps val_check_interval eval_freq",
    "save_every": "save_interval save_steps checkpoint_interval",
    "tensorboard": "wandb_log wandb report_to logger_name",
    "device": "device_type use_cpu",
    "dtype": "precision mixed_precision bf16 fp16 torch_dtype",
    "compile": "torch_compile",
}


def is_set_field(name: str) -> bool:
    """Return whether `name` is a `ModelConfig` field that only --set reaches."""
    return name in ModelConfig.__dataclass_fields__ and name not in MODEL_OPTIONS


def format_flag(name: str) -> str:
    """Return the command-line spelling of the setting `name`."""
    if is_set_field(name):
        return f"--set {name}="
    if name == "kind":
        return "--model"
    return f"--{name.replace('_', '-')}"


def format_argument(name: str, value: Any) -> str:
    """Return the command-line argument that gives the setting `name` this value."""
    flag = format_flag(name)
    if is_set_field(name):
        return f"{flag}{value}"
    if value is True:
        return flag
    if value is False:
        return flag.replace("--", "--no-")
    if isinstance(value, tuple):
        return " ".join([flag, *map(str, value)])
    return f"{flag} {value}"


def describe_unknown_option(
    text: str, known_names: Collection[str], format_name: Callable[[str], str]
) -> str:
    """Return the error message for the unknown option `text`, which names the likely option."""
    option = text.partition("=")[0]
    name = option.lstrip("-").replace("-", "_").rpartition(".")[2]
    matches = [known for known, synonyms in SYNONYMS.items() if name in synonyms.split()]
    if is_set_field(name):
        matches.append(name)
    matches += difflib.get_close_matches(name, known_names, n=1, cutoff=0.75)
    if not matches:
        return f"unrecognized option {option!r}"
    return f"unrecognized option {option!r}; use {format_name(matches[0])}"
