"""Resolves the options, the data and any checkpoint into the context of a new, fine-tuned or
resumed run. Invalid input is rejected here, before any file is written."""

import argparse
import copy
import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cli import get_overrides, log_message, quote_path
from data.dataset import iter_validation_batches
from evaluation.loss import compute_mean_loss
from model import UserError
from model.checkpoint import Checkpoint, load_checkpoint, resolve_checkpoint_path
from model.config import PRESETS, ModelConfig
from model.metadata import ModelMetadata
from model.runtime.device import get_memory_budget, select_dtype
from training import defaults, memory
from training.config import RuntimeConfig, TrainingConfig, get_model_overrides
from training.context import Hardware, TrainingContext, TrainingData
from training.data_loading import check_vocabulary, load_data, load_resumed_data
from training.defaults import RunRequest
from training.distributed import DistributedContext
from training.option_names import (
    DEVICE_OPTIONS,
    LEARNING_RATE_OPTIONS,
    LENGTH_OPTIONS,
    SIZE_OPTIONS,
    format_argument,
)
from training.output_directory import LAST_CHECKPOINT, OutputDirectory
from training.schedule import TrainState

# Fine-tuning cannot change these. Any other field may change if the weight shapes still match.
FIXED_FIELDS = "kind vocab_size width layers heads kv_heads ffn_width tied_head".split()
BASE_MODEL_PROBE_TOKENS = 2048
# The most widely supported dtype is first.
DTYPES_BY_SUPPORT = [torch.float32, torch.float16, torch.bfloat16]


class RunSetup(NamedTuple):
    context: TrainingContext
    state: TrainState
    weights: dict[str, Tensor] | None = None  # of the base model, or of the resumed checkpoint
    saved_training: dict[str, Any] | None = None  # the "training" entry of a resumed last.pt


def setup_training(
    args: argparse.Namespace, output_directory: OutputDirectory, distributed: DistributedContext
) -> RunSetup:
    """Resolve the run on rank 0, and return it on every rank."""
    setup = distributed.run_on_rank_zero(lambda: resolve_run(args, output_directory, distributed))
    if distributed.world_size == 1:
        return setup
    context = setup.context
    corpus = context.data.corpus
    if distributed.rank and corpus.compute_statistics()[1] != context.data.checksums:
        raise UserError(f"{corpus.directory} differs from the first machine's. Copy it here.")
    # Different GPUs get the smallest memory budget, and a dtype that all of them support.
    local = select_hardware(distributed, context.runtime_config)
    budgets = distributed.all_gather_object(local.memory_budget_bytes)
    dtype = min(distributed.all_gather_object(local.dtype), key=DTYPES_BY_SUPPORT.index)
    hardware = replace(local, dtype=dtype, memory_budget_bytes=min(budgets))
    return setup._replace(context=replace(context, hardware=hardware))


def resolve_run(
    args: argparse.Namespace, output_directory: OutputDirectory, distributed: DistributedContext
) -> RunSetup:
    if args.resume:
        output_directory.check_resumable()
        if not args.dry_run:
            output_directory.acquire_lock()
        setup = configure_resumed_run(args, output_directory, distributed)
    elif args.init_from:
        setup = configure_fine_tuning(args, output_directory, distributed)
    else:
        setup = configure_new_run(args, distributed)
    memory.list_memory_plans(setup.context)  # rejects a model that cannot fit, before it is built
    if not (args.resume or args.dry_run):
        output_directory.acquire_lock()
        output_directory.check_replaceable(args.overwrite)
    return setup


def configure_new_run(args: argparse.Namespace, distributed: DistributedContext) -> RunSetup:
    data = load_data(args.data)
    runtime_config = RuntimeConfig(**get_overrides(args, RuntimeConfig))
    request = RunRequest(
        overrides=expand_overrides(get_user_overrides(args)),
        model_config=replace(PRESETS["microlm"], vocab_size=data.corpus.vocab_size),
        data=data,
        hardware=select_hardware(distributed, runtime_config),
    )
    if args.preset == "auto":
        base_config = defaults.select_model_size(request)
    else:
        base_config = replace(PRESETS[args.preset or "microlm"], vocab_size=data.corpus.vocab_size)
    request = replace(request, model_config=apply_model_overrides(args, base_config))
    context = build_context(args, request, defaults.fill_defaults(request), runtime_config)
    return RunSetup(context, TrainState(last_step=context.max_steps))


def configure_fine_tuning(
    args: argparse.Namespace, output_directory: OutputDirectory, distributed: DistributedContext
) -> RunSetup:
    base_path = resolve_checkpoint_path(args.init_from)
    if output_directory.would_replace(base_path):
        raise UserError(
            f"A run in --out {args.out} would replace {base_path}, which it starts from. "
            f"Use another directory, such as --out {quote_path(args.out / 'tuned')}."
        )
    base = load_checkpoint(args.init_from, args.ignore_code_changes)
    for note in base.notes:
        log_message(note)
    data = load_data(args.data)
    check_vocabulary(data.corpus, base.tokenizer.vocabulary, args.init_from, args.out)
    runtime_config = RuntimeConfig(**get_overrides(args, RuntimeConfig))
    request = RunRequest(
        overrides=expand_overrides(get_user_overrides(args)),
        model_config=base.model.config,
        data=data,
        hardware=select_hardware(distributed, runtime_config),
        is_fine_tuning=True,
        is_pretrained=base.metadata.published,
    )
    context_length = defaults.select_fine_tuning_context_length(request)
    default_config = replace(base.model.config, context_length=context_length, dropout=0.0)
    model_config = apply_model_overrides(args, default_config)
    fixed_values = {name: getattr(model_config, name) for name in FIXED_FIELDS}
    check_no_conflicts(fixed_values, asdict(base.model.config), "the checkpoint")
    request = replace(request, model_config=model_config)

    base_loss, base_token_counts = probe_base_model(
        base,
        data,
        context_length=min(model_config.context_length, context_length),
        max_tokens=min(BASE_MODEL_PROBE_TOKENS, defaults.select_validation_tokens(request) // 2),
    )
    lr_scale = defaults.select_fine_tuning_lr_scale(request, base.step, base_loss)
    training_config = defaults.fill_defaults(request, lr_scale)
    context = build_context(args, request, training_config, runtime_config, base.metadata)
    context = replace(context, base_model_token_counts=base_token_counts)
    return RunSetup(context, TrainState(last_step=context.max_steps), base.model.state_dict())


def configure_resumed_run(
    args: argparse.Namespace, output_directory: OutputDirectory, distributed: DistributedContext
) -> RunSetup:
    path = output_directory.get_latest_path(LAST_CHECKPOINT)
    checkpoint = load_checkpoint(path, args.ignore_code_changes)
    saved = checkpoint.training
    if saved is None:
        raise UserError(f"{path} holds only weights. Use it with --init-from.")
    data = load_resumed_data(args.data, saved, args.out)
    check_vocabulary(data.corpus, checkpoint.tokenizer.vocabulary, args.out, args.out)

    run_name, model_config = f"the run in {args.out}", checkpoint.model.config
    requested_config = apply_model_overrides(args, model_config)
    check_no_conflicts(asdict(requested_config), asdict(model_config), run_name)
    if args.init_from:
        check_no_conflicts({"init_from": args.init_from}, saved, run_name)
    sequence_length = data.get_mean_sequence_length(model_config.context_length)
    training_config, state = restore_training_config(args, saved, sequence_length, run_name)

    runtime_values = dict(saved["machine"])
    if saved["device_type"] != distributed.device.type:
        runtime_values |= dict.fromkeys(DEVICE_OPTIONS)
    runtime_config = RuntimeConfig(**runtime_values | get_overrides(args, RuntimeConfig))
    request = RunRequest(
        overrides=asdict(training_config),
        model_config=model_config,
        data=data,
        hardware=select_hardware(distributed, runtime_config),
        is_fine_tuning=bool(saved["init_from"]),
        is_pretrained=checkpoint.metadata.published,
    )
    if training_config.ema is None:
        training_config = replace(training_config, ema=defaults.should_use_ema(request))
    context = replace(
        build_context(args, request, training_config, runtime_config, checkpoint.metadata),
        user_overrides=saved["given"],
        init_from=saved["init_from"],
        base_model_token_counts=copy.deepcopy(saved["expected"]),  # releases the mapped file
    )
    if not state.progress:  # a schedule is about to start
        state.last_step = context.max_steps
        if state.last_step <= state.step and training_config.minutes * 60 <= state.seconds:
            raise UserError(
                f"The run has had {state.step:,} steps in {state.seconds / 60:.1f} minutes. "
                "A length is the run's total, so ask for more than that."
            )
    return RunSetup(context, state, checkpoint.model.state_dict(), saved)


def restore_training_config(
    args: argparse.Namespace, saved: dict[str, Any], sequence_length: int, run_name: str
) -> tuple[TrainingConfig, TrainState]:
    """Return the saved settings and state, with the changes that --resume allows: --overfit,
    --ema, and a new length for a finished run, which starts a new schedule."""
    saved_config, state = TrainingConfig(**saved["recipe"]), TrainState(**saved["position"])
    requested = get_overrides(args, TrainingConfig)
    if args.lr:
        check_single_lr(saved_config.optimizer, args.lr)
        requested = expand_lr(args.lr) | requested
    if args.batch_size:
        saved_batch_size = max(1, saved_config.tokens_per_step // sequence_length)
        check_no_conflicts(
            {"batch_size": args.batch_size}, {"batch_size": saved_batch_size}, run_name
        )
    if requested.get("steps") == state.last_step:  # the same length, as in the run's config.toml
        del requested["steps"]

    config = saved_config
    if state.finished and requested.keys() & LENGTH_OPTIONS:
        lengths: Any = {name: requested.get(name, 0) for name in LENGTH_OPTIONS}
        config = replace(config, **lengths)
    if config != saved_config or (state.stopped_early and args.overfit):
        state = replace(
            state, progress=0.0, first_step=state.step, low_loss=math.inf, stopped_early=False
        )
    if args.overfit:
        config = replace(config, overfit=True)
    if args.ema is not None:
        config = replace(config, ema=args.ema)
    elif config != saved_config and "ema" not in saved["given"]:
        config = replace(config, ema=None)  # the default depends on what has changed
    check_no_conflicts(requested, asdict(config), run_name)
    return config, state


def build_context(
    args: argparse.Namespace,
    request: RunRequest,
    training_config: TrainingConfig,
    runtime_config: RuntimeConfig,
    base_metadata: ModelMetadata | None = None,
) -> TrainingContext:
    """Check the settings against each other, and resolve the runtime options that need them."""
    if args.lr:
        check_single_lr(training_config.optimizer, args.lr)
    request = replace(request, overrides=asdict(training_config))
    context = TrainingContext(
        model_config=request.model_config,
        training_config=training_config,
        runtime_config=runtime_config,
        user_overrides=get_user_overrides(args),
        data=request.data,
        hardware=request.hardware,
        metadata=build_metadata(request.data, base_metadata),
        total_tokens=defaults.estimate_total_tokens(request),
        init_from=args.init_from,
    )
    check_batch_size(context)
    if runtime_config.compile is None:
        runtime_config = replace(runtime_config, compile=defaults.should_compile(request))
    if args.gradient_accumulation_steps:
        size = compute_micro_batch_size(context.local_batch_size, args.gradient_accumulation_steps)
        runtime_config = replace(runtime_config, sequences_per_pass=size)
    if args.gradient_checkpointing is not None:
        block_count = request.model_config.layers if args.gradient_checkpointing else 0
        runtime_config = replace(runtime_config, recomputed_blocks=block_count)
    return replace(context, runtime_config=runtime_config)


def get_user_overrides(args: argparse.Namespace) -> dict[str, Any]:
    overrides = get_overrides(args, TrainingConfig) | get_model_overrides(args)
    for name in ("batch_size", "lr"):
        if getattr(args, name):
            overrides[name] = getattr(args, name)
    return overrides


def expand_overrides(user_overrides: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that --lr implies, and the default length."""
    overrides = dict(user_overrides)
    if "lr" in overrides:
        overrides = expand_lr(overrides["lr"]) | overrides
    if not overrides.keys() & LENGTH_OPTIONS:
        overrides["epochs"] = 1.0
    return overrides


def expand_lr(lr: float) -> dict[str, float]:
    return dict.fromkeys(LEARNING_RATE_OPTIONS, lr) | {"lr_scale": 1.0}


def select_hardware(distributed: DistributedContext, runtime_config: RuntimeConfig) -> Hardware:
    return Hardware(
        device=distributed.device,
        dtype=select_dtype(distributed.device, runtime_config.dtype),
        memory_budget_bytes=get_memory_budget(distributed.device, runtime_config.max_memory),
        world_size=distributed.world_size,
    )


def build_metadata(data: TrainingData, base: ModelMetadata | None) -> ModelMetadata:
    """A flag is set if it holds for this run's data or for the base model's."""
    base = base or ModelMetadata(has_endings=False)
    corpus = data.corpus
    return replace(
        base,
        synthetic=base.synthetic or corpus.synthetic,
        chats=base.chats or corpus.has_chats,
        has_endings=base.has_endings or not (corpus.is_single_document or corpus.has_chats),
    )


def probe_base_model(
    base: Checkpoint, data: TrainingData, context_length: int, max_tokens: int
) -> tuple[float, Tensor]:
    """Run the base model on a sample of the training split. Return its loss, and the token counts
    (V,) that it predicts for the whole split."""
    corpus = data.corpus
    probability_sums = torch.zeros(corpus.vocab_size)

    def compute_logits(inputs: Tensor) -> Tensor:
        logits = base.model(inputs)
        probability_sums.add_(logits.softmax(dim=-1).sum(dim=(0, 1)))
        return logits

    batches = iter_validation_batches(
        corpus.train, corpus.train_mask, context_length, 1, max_tokens
    )
    loss = compute_mean_loss(compute_logits, batches, torch.device("cpu"))
    return loss, probability_sums * (len(corpus.train) / probability_sums.sum())


def apply_model_overrides(args: argparse.Namespace, base_config: ModelConfig) -> ModelConfig:
    values = asdict(base_config)
    if args.preset in PRESETS:  # a preset sets the size, and keeps a checkpoint's other fields
        values |= {name: getattr(PRESETS[args.preset], name) for name in SIZE_OPTIONS}
    values |= get_model_overrides(args)
    if values["vocab_size"] != base_config.vocab_size:
        raise UserError(
            f"--set vocab_size={values['vocab_size']} conflicts with the data, which has "
            f"{base_config.vocab_size:,} token IDs. Pass --vocab-size to data_preprocessing.py."
        )
    if values["kind"] == "bigram":
        values["layers"] = 0
    return ModelConfig(**values)


def compute_micro_batch_size(local_batch_size: int, accumulation_steps: int) -> int:
    micro_batch_size = math.ceil(local_batch_size / accumulation_steps)
    resulting_steps = math.ceil(local_batch_size / micro_batch_size)
    if resulting_steps != accumulation_steps:
        raise UserError(
            f"--gradient-accumulation-steps {accumulation_steps} does not divide the "
            f"{local_batch_size} sequences of a step in each process. Use {resulting_steps}, or "
            "change --batch-size."
        )
    return micro_batch_size


def check_batch_size(context: TrainingContext) -> None:
    batch_tokens = context.training_config.tokens_per_step
    context_length = context.model_config.context_length
    if batch_tokens % context_length and not context.data.corpus.has_chats:
        nearest_tokens = max(1, round(batch_tokens / context_length)) * context_length
        raise UserError(
            f"--tokens-per-step {batch_tokens} is not a whole number of "
            f"{context_length}-token sequences. Use {nearest_tokens}."
        )
    world_size = context.hardware.world_size
    if context.batch_size < world_size:
        raise UserError(
            f"A batch of {context.batch_size} sequences is too small for {world_size} processes. "
            f"Use fewer processes, or --batch-size {world_size}."
        )


def check_single_lr(optimizer: str, lr: float) -> None:
    if optimizer == "muon":
        raise UserError(
            f"--lr {lr:g} sets one rate for every AdamW group, but the optimizer is Muon, whose "
            "rate has another scale. Use --lr-scale to multiply all rates, or --optimizer adamw."
        )


def check_no_conflicts(requested: dict[str, Any], stored: dict[str, Any], owner: str) -> None:
    for name, value in requested.items():
        if value != stored[name]:
            raise UserError(
                f"{format_argument(name, value)} conflicts with {owner}, which has "
                f"{stored[name] or 'none'}. Remove the option, or start a new run."
            )
