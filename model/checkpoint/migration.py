"""Migration of checkpoint formats 1 and 2. No other module knows how they differ from format 3."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import transformer
from ..factory import Model
from ..fast.duplicate_rows import find_duplicate_rows
from ..tokenizer import Tokenizer
from .fingerprint import are_rows_close

# Config fields that were constants in formats 1 and 2.
FIXED_CONFIG = {"kv_heads": 0, "tied_head": False, "rope_base": 1e4, "norm_epsilon": 1e-6}
DECAY_RATIO = 0.6  # the fraction of a format 3 schedule in which the learning rate decays
MIN_EOS_DISTANCE = 0.25  # relative distance of a trained EOS row from an untrained row


def migrate_checkpoint(stored: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Give the contents of an older file the keys of format 3, in place."""
    stored["config"] = FIXED_CONFIG | stored["config"]
    stored.setdefault("tokens", stored["training"] and stored["training"]["checksums"])
    stored.setdefault("fingerprint", [])  # format 1 has none
    stored["has_endings"] = was_trained_on_eos(stored["weights"], tokenizer)
    stored |= {"published": False, "chats": False}
    if training := stored["training"]:
        training |= {"given": {}, "expected": None, "weights": None}
        training["machine"].pop("loss_chunk", None)
        migrate_schedule(training, stored["config"]["context_length"])
        migrate_optimizer(training, stored["weights"])


def migrate_schedule(training: dict[str, Any], context_length: int) -> None:
    """Express the run's length, and any cooldown in progress, as a first and a last step."""
    training_config, state = training["recipe"], training["position"]
    training_config.pop("early_decay_step", None)
    state.pop("best_loss", None)
    state.pop("best_step", None)

    token_count = int(training["checksums"]["train.bin"].split(":")[0])
    epoch_tokens = (token_count - 1) // context_length * context_length
    total_tokens = training_config["epochs"] * epoch_tokens
    epoch_steps = math.ceil(total_tokens / training_config["tokens_per_step"])
    state["last_step"] = training_config["steps"] or epoch_steps

    cooldown_steps = state.pop("cooldown_steps", 0)
    lr_multiplier = state.pop("cooldown_rate", 0)
    if cooldown_steps and state["progress"] >= 1:
        state["stopped_early"] = True
    elif cooldown_steps:
        # The multiplier decays from `lr_multiplier` to 0, as at the end of a schedule this long.
        schedule_steps = math.ceil(cooldown_steps / DECAY_RATIO / max(lr_multiplier, 1e-3))
        last_step = state["first_step"] + cooldown_steps
        state |= {"first_step": last_step - schedule_steps, "last_step": last_step}
        state["progress"] = 1 - (last_step - state["step"]) / schedule_steps


def migrate_optimizer(training: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Give each token ID that the text lacks its own row of AdamW moments."""
    training_config, optimizer_states = training["recipe"], training["optimizer"]["optimizers"]
    adamw = optimizer_states[0]
    head_weight = weights.get("lm_head.weight", torch.empty(0))
    head_index = sum("embedding" in name for name in weights)  # it follows the embeddings
    head_moments = adamw.get(head_index, {})

    if (is_unused := training.pop("shared", None)) is not None:
        # Format 1 stored one last row for all the unused IDs.
        used_count = int((~is_unused).sum())
        training_config["softmax_rows"] = used_count + 1
        row_indices = ((~is_unused).cumsum(0) - 1).masked_fill(is_unused, used_count)
        for moments in (adamw[index] for index in (0, head_index) if index in adamw):
            moments |= {name: moments[name][row_indices] for name in ("exp_avg", "exp_avg_sq")}
    elif "exp_avg_sq" in head_moments and len(head_moments["exp_avg_sq"]) == len(head_weight):
        # In format 2, a few of the unused IDs received the gradients of all of them.
        unused_ids = find_duplicate_rows(head_weight).nonzero()[:, 0]
        fraction = head_moments["exp_avg_sq"][unused_ids].any(dim=1).float().mean()
        for name, scale in (("exp_avg", fraction), ("exp_avg_sq", fraction**2)):
            head_moments[name][unused_ids] = head_moments[name][unused_ids[0]] * scale

    optimizer_states[:] = [{"state": state, "param_groups": []} for state in optimizer_states]
    if training_config.get("plain") or training_config["all_rows"]:
        training_config["softmax_rows"] = 0


def was_trained_on_eos(weights: dict[str, Tensor], tokenizer: Tokenizer) -> bool:
    """A model that never saw the EOS token has the same LM head row for it as for the byte 0xFF,
    which does not occur in UTF-8."""
    head_weight = weights.get("lm_head.weight")
    if head_weight is None or b"\xff" not in tokenizer.pieces:
        return True
    eos_row = head_weight[tokenizer.end_of_text]
    untrained_row = head_weight[tokenizer.pieces.index(b"\xff")]
    return bool((eos_row - untrained_row).norm() >= MIN_EOS_DISTANCE * untrained_row.norm())


@torch.no_grad()
def matches_old_fingerprint(model: Model, stored_fingerprint: list[Tensor]) -> bool:
    """Format 2 stored some logits for 16 tokens, and the output of `attend` on fixed inputs."""
    if not stored_fingerprint:
        return True
    config = model.config
    tokens = (torch.arange(min(16, config.context_length)) * 37 - 1) % min(config.vocab_size, 512)
    tokens[0] = config.vocab_size - 1
    results = [model(tokens[None])[0, :, :256]]
    if len(stored_fingerprint) > 1:
        length = min(config.context_length, 1024)
        indices = torch.arange(3 * length * config.width).view(3, 1, config.heads, length, -1)
        query, key, value = indices * indices % 10_007 * (6 / 10_007) - 3
        with suppress(TypeError):  # an edited `attend` may need more arguments
            results.append(transformer.attend(query, key, value)[0, :, -1])
    return all(
        are_rows_close(result.flatten(), expected.flatten())
        for result, expected in zip(results, stored_fingerprint, strict=False)
    )
