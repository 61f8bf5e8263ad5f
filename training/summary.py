"""A run's messages: its resolved settings, its result, and how to resume it."""

import math
from dataclasses import fields

import torch
from torch.optim import Optimizer

from cli import escape_control_codes, quote_path
from model import UserError
from model.convert.llama import describe_gguf_limitation
from model.factory import Model
from model.runtime.device import GIB, get_gpu_error, select_device
from training import DivergenceError, schedule
from training.checkpoint_manager import CheckpointManager
from training.context import TrainingContext
from training.distributed import DistributedContext, format_launcher
from training.fast_paths import FastPaths
from training.memory import MemoryPlan, count_block_parameters, estimate_peak_bytes
from training.optimizer import get_peak_learning_rates
from training.option_names import SIZE_OPTIONS, format_argument, is_set_field
from training.output_directory import BEST_CHECKPOINT, LAST_CHECKPOINT
from training.record import count_parameters, get_effective_settings
from training.schedule import TrainState

LABEL_WIDTH = 10
# A model with more block parameters than both limits can only memorize its corpus.
MAX_PARAMETERS_PER_TOKEN, SMALL_MODEL_PARAMETERS = 100, 10**6
MIN_PRINTED_INTERVAL = 0.005  # a smaller confidence interval would print as 0.00


def format_count(count: float, noun: str) -> str:
    return f"{count:,.12g} {noun}" if count == 1 else f"{count:,.12g} {noun}s"


def format_config(
    context: TrainingContext,
    state: TrainState,
    plan: MemoryPlan,
    model: Model,
    optimizers: list[Optimizer],
    fast_paths: FastPaths,
) -> str:
    """Return the run's first lines, from the objects that will train."""
    model_config, config = context.model_config, context.training_config
    effective_settings = get_effective_settings(context, model, optimizers, fast_paths)
    initialization = effective_settings["initialization"]
    techniques = list_techniques(context, fast_paths, effective_settings["soft_tying"])
    rates = get_peak_learning_rates(model, optimizers)
    sizes = (format_argument(name, getattr(model_config, name)) for name in SIZE_OPTIONS)
    accumulation_steps = math.ceil(context.local_batch_size / plan.micro_batch_size)
    rows = [
        ("data", describe_data(context)),
        ("length", describe_length(context, state)),
        ("model", describe_model(context, model)),
        ("", " ".join(sizes)),
        ("init", f"{context.init_from or initialization}, seed {config.seed}"),
        (
            "batch",
            f"{format_count(context.batch_size, 'sequence')}, {config.tokens_per_step:,} tokens "
            f"per step, {format_count(accumulation_steps, 'gradient accumulation step')}",
        ),
        ("optimizer", describe_optimizers(context, optimizers)),
        ("peak lr", ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items())),
        ("schedule", describe_schedule(context)),
        ("loss", describe_loss(context, fast_paths)),
        ("also", ", ".join(techniques) or "nothing else"),
        ("device", describe_device(context, plan)),
        ("memory", describe_memory(context, plan, model)),
    ]
    lines = [f"{label:<{LABEL_WIDTH}}{text}" for label, text in rows]
    return "\n".join(lines + list_notes(context, state, model))


def describe_data(context: TrainingContext) -> str:
    corpus = context.data.corpus
    noun = "synthetic tokens" if corpus.synthetic else "tokens"
    return f"{len(corpus.train):,} {noun} in {corpus.directory}"


def describe_length(context: TrainingContext, state: TrainState) -> str:
    config = context.training_config
    epochs = format_count(float(f"{context.total_epochs:.2g}"), "epoch")
    if state.last_step:
        total_tokens = state.last_step * config.tokens_per_step
        text = f"{format_count(state.last_step, 'step')}, {total_tokens:,} tokens, {epochs}"
    else:
        text = f"{format_count(config.minutes, 'minute')}, about {epochs}"
    if state.step:
        text += f", from step {state.step:,}"
    return text


def describe_model(context: TrainingContext, model: Model) -> str:
    config = context.model_config
    parts = [config.kind, f"{count_parameters(model):,} parameters"]
    if config.kind != "bigram":
        parts.append(f"{config.positions} positions")
    if config.dropout:
        parts.append(f"dropout {config.dropout}")
    for field in fields(config):
        value = getattr(config, field.name)
        if is_set_field(field.name) and field.name != "vocab_size" and value != field.default:
            parts.append(f"{field.name}={value}")
    return ", ".join(parts)


def describe_optimizers(context: TrainingContext, optimizers: list[Optimizer]) -> str:
    names, weight_decays = [], []
    for optimizer in optimizers:
        name = type(optimizer).__name__.replace("SparseAdamW", "AdamW")
        group = optimizer.param_groups[0]
        if name == "Muon":
            name += " (matrices)"
        elif "betas" in group and "eps" in group:
            name += f" (betas {' '.join(map(str, group['betas']))}, eps {group['eps']})"
        names.append(name)
        weight_decays += [group.get("weight_decay", 0) for group in optimizer.param_groups]
    grad_clip = context.training_config.grad_clip
    clipping = f"gradient clipping {grad_clip:g}" if grad_clip else "no gradient clipping"
    return f"{' + '.join(names)}, weight decay {max(weight_decays):g}, {clipping}"


def describe_schedule(context: TrainingContext) -> str:
    config = context.training_config
    shapes = {
        "linear": f"constant, then linear decay to 0 over the last {schedule.DECAY_RATIO:.0%}",
        "cosine": "cosine decay to 0",
    }
    shape = shapes.get(config.schedule, config.schedule)
    return f"{format_count(config.warmup_steps, 'warmup step')}, {shape}"


def describe_loss(context: TrainingContext, fast_paths: FastPaths) -> str:
    text = "full softmax"
    if fast_paths.sampled_vocab_size:
        text = f"sampled softmax over {fast_paths.sampled_vocab_size:,} token IDs per step"
    if weight := context.training_config.lookahead:
        text += f", multi-token prediction (lookahead {weight:g})"
    return text


def list_techniques(
    context: TrainingContext, fast_paths: FastPaths, soft_tying: float
) -> list[str]:
    config = context.training_config
    techniques = []
    if soft_tying:
        techniques.append(f"soft weight tying {soft_tying:g}")
    short_length = schedule.WARMUP_SEQUENCE_LENGTH
    context_length = context.model_config.context_length
    is_splittable = context_length > short_length and context_length % short_length == 0
    if config.length_warmup and is_splittable:
        techniques.append(f"length warmup ({short_length} tokens for {config.length_warmup:.0%})")
    if fast_paths.has_sparse_updates:
        techniques.append("sparse AdamW updates")
    if config.ema:
        techniques.append("EMA")
    can_repeat = config.minutes or context.total_epochs > schedule.EARLY_STOPPING_MIN_EPOCHS
    if can_repeat and not config.overfit:
        techniques.append("early stopping")
    if fast_paths.has_fused_attention:
        techniques.append("fused attention kernel")
    return techniques


def describe_device(context: TrainingContext, plan: MemoryPlan) -> str:
    hardware = context.hardware
    name = hardware.device.type
    if name == "cpu":
        name = f"cpu (threads: {torch.get_num_threads()})"
    elif name == "cuda":
        name = torch.cuda.get_device_name(hardware.device)
    if hardware.world_size > 1:
        name += f" x {hardware.world_size}"
    parts = [name, hardware.dtype_name]
    if plan.use_compile:
        parts.append("compiled")
    return ", ".join(parts)


def describe_memory(context: TrainingContext, plan: MemoryPlan, model: Model) -> str:
    text = f"micro-batches of {format_count(plan.micro_batch_size, 'sequence')}"
    if plan.checkpointed_blocks:
        text += f", gradient checkpointing in {format_count(plan.checkpointed_blocks, 'block')}"
    if plan.measured_bytes:
        peak = f"{plan.measured_bytes / GIB:.1f}"
    else:
        estimated_bytes = estimate_peak_bytes(context, count_block_parameters(model), plan)
        peak = f"about {estimated_bytes / GIB:.2f}"
    return f"{text}; {peak} of {context.hardware.memory_budget_bytes / GIB:.1f} GiB"


def list_notes(context: TrainingContext, state: TrainState, model: Model) -> list[str]:
    corpus, model_config = context.data.corpus, context.model_config
    notes = list(corpus.describe_truncation(model_config.context_length))
    if context.hardware.device.type == "cpu" and (gpu_error := get_gpu_error()):
        notes.append(gpu_error)
    if gguf_limitation := describe_gguf_limitation(model):
        notes.append(gguf_limitation)
    max_parameters = max(MAX_PARAMETERS_PER_TOKEN * len(corpus.train), SMALL_MODEL_PARAMETERS)
    is_new_model = not context.init_from and not state.step
    if is_new_model and model_config.block_parameter_count > max_parameters:
        notes.append(
            "This model is far too large for this text. --preset auto selects one that fits."
        )
    return notes


def describe_resume(checkpoints: CheckpointManager, distributed: DistributedContext) -> str:
    """Return the message for a run that was saved before its end, with this node's command."""
    launcher = format_launcher(distributed.world_size)
    command = f"{launcher} train.py --resume --out {quote_path(checkpoints.directory.path)}"
    if distributed.device.type != select_device().type:
        command += f" --device {distributed.device.type}"
    return f"Saved at step {checkpoints.state.step:,}. To resume: {command}"


def describe_divergence(error: DivergenceError, checkpoints: CheckpointManager) -> str:
    fix = "Start again with a lower --lr-scale and another --out"
    if checkpoints.context.hardware.dtype != torch.float32:
        fix += ", or resume with --dtype float32"
    path = checkpoints.directory.path / LAST_CHECKPOINT
    return f"{error}, at step {checkpoints.state.step:,}. {path} is from before that. {fix}."


def print_summary(checkpoints: CheckpointManager) -> None:
    """Print a finished run's result to stdout."""
    context, state = checkpoints.context, checkpoints.state
    text = f"Finished {format_count(state.step, 'step')}"
    if context.metadata.synthetic:
        text += " on synthetic stories"
    text += f" in {state.seconds:,.0f} s"
    if state.stopped_early:
        text += ", by early stopping: the model was overfitting"
    print(f"{text}.")

    loss, interval = checkpoints.best_result
    if math.isinf(loss):
        raise UserError(f"{BEST_CHECKPOINT} could not be saved. last.pt has the final weights.")
    path = escape_control_codes(str(checkpoints.directory.get_latest_path(BEST_CHECKPOINT)))
    text = f"{path} is from step {checkpoints.best_step:,}: validation loss {loss:.3f}"
    if math.isinf(interval):
        text += " on one sequence"
    elif interval >= MIN_PRINTED_INTERVAL:
        text += f" on a sample (95% confidence interval: ± {interval:.2f})"
    if context.init_from and math.isfinite(state.start_loss):
        text += f", from {state.start_loss:.3f} before fine-tuning"
    print(f"{text}.")
    if loss >= state.start_loss:
        print("The validation loss never fell below step 0's. Add text, or lower --lr-scale.")
