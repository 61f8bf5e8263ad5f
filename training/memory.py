"""The memory plan: the fastest way to run a step within the memory budget.

Two techniques trade time for memory without changing the gradient: gradient accumulation over
smaller micro-batches, and gradient checkpointing, which recomputes blocks in the backward pass.
"""

import copy
import gc
import math
import warnings
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from evaluation.loss import compute_mean_loss
from model import UserError
from model.factory import Model
from model.runtime.device import GIB
from training.context import TrainingContext
from training.distributed import DistributedContext
from training.fast_paths import FastPaths, LossFn
from training.micro_batches import split_micro_batches
from training.optimizer import build_grad_scaler, make_optimizers

GPU_OVERHEAD_BYTES = 0.35 * GIB  # library workspaces and fragmentation
HEADROOM_FRACTION = 0.05  # of the budget, for fragmentation that grows during the run
MIN_FALLBACK_SAVING = 0.05  # a plan that saves less than a failed one would fail too
# Larger micro-batches gain nothing on a GPU, and fall out of the cache on a CPU.
MAX_MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 16_384, "cuda": 65_536}
MAX_CPU_ACTIVATION_ELEMENTS = 2**20  # tokens times width
RECOMPUTATION_COST = 0.3  # of a step's time, with every block checkpointed
MICRO_BATCH_COST_TOKENS = 1000  # each micro-batch reads all weights and adds to all gradients
MAX_ERROR_CHARACTERS = 120


class MemoryPlan(NamedTuple):
    micro_batch_size: int  # in sequences
    checkpointed_blocks: int
    use_compile: bool = False
    measured_bytes: int = 0  # the peak of a trial on CUDA


def estimate_peak_bytes(
    context: TrainingContext, block_parameter_count: int, plan: MemoryPlan
) -> float:
    """Estimate the peak memory of all tensors. It assumes uncompiled code, which needs more than
    compiled code, because compilation can fail."""
    config, training_config = context.model_config, context.training_config
    device_type, element_bytes = context.hardware.device.type, context.hardware.dtype.itemsize
    width, sequence_length = config.width, context.dataset.max_length
    head_rows = config.vocab_size  # modified code may need them all, which only a trial shows
    if device_type == "cuda" and training_config.softmax_rows:
        head_rows = min(training_config.softmax_rows, context.unique_head_row_count)

    # In float32: weights, gradients, AdamW's two moments or Muon's one, and any EMA.
    embedding_count = 1 if config.tied_head else 2
    parameter_count = block_parameter_count + embedding_count * config.vocab_size * width
    state_bytes = 4 * parameter_count * (5 if training_config.ema else 4)
    if training_config.optimizer == "muon":
        state_bytes -= 4 * block_parameter_count

    # The activations that one block saves per token for the backward pass. Added experts save more.
    block_bytes = 16 * width + element_bytes * (8 * width + 4 * config.ffn_width)
    block_bytes *= max(1, block_parameter_count // max(1, config.block_parameter_count))
    if device_type != "cuda" or training_config.plain:  # only CUDA's fused attention never stores
        block_bytes += 4 * config.heads * sequence_length  # the attention weights
    tokens = plan.micro_batch_size * sequence_length
    stored_blocks = config.layers - plan.checkpointed_blocks
    # A checkpointed block saves only its input. The embeddings and final norm save 6 such tensors.
    residual_bytes = (plan.checkpointed_blocks + 6) * 4 * width
    activation_bytes = tokens * (stored_blocks * block_bytes + residual_bytes)
    if element_bytes == 2:  # each stored block also holds a 16-bit copy of its weights
        activation_bytes += 2 * block_parameter_count * stored_blocks // max(1, config.layers)

    # The peak is either in the loss (logits, log-probabilities, their gradients and the head's
    # rows) or in one block's backward pass.
    loss_bytes = tokens * head_rows * (12 + element_bytes) + head_rows * width * (4 + element_bytes)
    backward_bytes = tokens * block_bytes * (1.5 if plan.checkpointed_blocks else 0.5)
    overhead_bytes = 0 if device_type == "cpu" else GPU_OVERHEAD_BYTES
    return state_bytes + activation_bytes + max(loss_bytes, backward_bytes) + overhead_bytes


def estimate_step_cost(context: TrainingContext, plan: MemoryPlan) -> float:
    """Return a step's relative time, in units of one token's forward and backward pass."""
    micro_batch_count = math.ceil(context.local_batch_size / plan.micro_batch_size)
    tokens = context.local_batch_size * context.dataset.max_length
    layer_count = max(1, context.model_config.layers)
    slowdown = 1 + RECOMPUTATION_COST * plan.checkpointed_blocks / layer_count
    return slowdown * (tokens + MICRO_BATCH_COST_TOKENS * micro_batch_count)


def list_candidate_plans(context: TrainingContext) -> list[MemoryPlan]:
    """Return the plans that split the batch evenly, or that the user's options require."""
    config, overrides = context.model_config, context.runtime_config
    batch_size, device_type = context.local_batch_size, context.hardware.device.type
    if overrides.sequences_per_pass is not None:
        sizes = [min(overrides.sequences_per_pass, batch_size)]
    else:
        max_tokens = MAX_MICRO_BATCH_TOKENS[device_type]
        if device_type == "cpu":
            max_tokens = min(max_tokens, MAX_CPU_ACTIVATION_ELEMENTS // config.width)
        max_size = max(1, max_tokens // context.dataset.max_length)
        even_sizes = {math.ceil(batch_size / count) for count in range(1, batch_size + 1)}
        sizes = [size for size in even_sizes if size <= max_size]
    block_counts = list(range(config.layers + 1))
    if overrides.recomputed_blocks is not None:
        block_counts = [min(overrides.recomputed_blocks, config.layers)]
    use_compile = bool(overrides.compile)
    return [MemoryPlan(size, count, use_compile) for size, count in product(sizes, block_counts)]


def list_memory_plans(context: TrainingContext, block_parameter_count: int = 0) -> list[MemoryPlan]:
    """Return the fastest plan that is estimated to fit, then ever smaller fallbacks for a failed
    trial, down to the smallest plan. Raises UserError if none fits."""
    block_parameter_count = block_parameter_count or context.model_config.block_parameter_count
    peak_bytes = {
        plan: estimate_peak_bytes(context, block_parameter_count, plan)
        for plan in list_candidate_plans(context)
    }
    smallest_plan = min(peak_bytes, key=peak_bytes.__getitem__)
    limit_bytes = context.hardware.memory_budget_bytes
    if peak_bytes[smallest_plan] > limit_bytes:
        raise build_memory_error(context, smallest_plan, "at least", peak_bytes[smallest_plan])

    plans = []
    for plan in sorted(peak_bytes, key=lambda plan: estimate_step_cost(context, plan)):
        if peak_bytes[plan] <= limit_bytes:
            plans.append(plan)
            limit_bytes = (1 - MIN_FALLBACK_SAVING) * peak_bytes[plan]
    if smallest_plan not in plans:
        plans.append(smallest_plan)
    return plans


def build_memory_error(
    context: TrainingContext, smallest_plan: MemoryPlan, qualifier: str, required_bytes: float
) -> UserError:
    required_gib = required_bytes / GIB + 0.005  # so that it rounds up
    fix = f"Pass --max-memory {required_gib:.2f} if the device has it, or use a smaller --preset"
    uses_all_checkpointing = smallest_plan.checkpointed_blocks == context.model_config.layers
    if smallest_plan.micro_batch_size > 1 or not uses_all_checkpointing:
        fix = "Lower --sequences-per-pass, or raise --recomputed-blocks"
    budget_gib = context.hardware.memory_budget_bytes / GIB
    return UserError(
        f"This run needs {qualifier} {required_gib:,.2f} GiB of memory and has {budget_gib:,.2f}. "
        f"{fix}."
    )


def count_block_parameters(model: Model) -> int:
    return sum(weight.numel() for name, weight in model.named_parameters() if "blocks." in name)


def plan_memory(
    context: TrainingContext,
    model: Model,
    loss_fn: LossFn,
    train_step: Callable[..., object],
    log: Callable[[str], None],
    skip_trial: bool = False,
) -> MemoryPlan:
    """Return the first plan that passes a trial. Only a trial shows whether a plan fits on a GPU,
    and whether the model compiles."""
    device, budget_bytes = context.hardware.device, context.hardware.memory_budget_bytes
    is_cuda = device.type == "cuda"
    plans = list_memory_plans(context, count_block_parameters(model))
    if skip_trial or not (is_cuda or plans[0].use_compile):
        return plans[0]
    if is_cuda:
        # Without this limit, the allocator would keep caching freed memory, and on Windows the
        # driver would spill into system memory instead of failing.
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(budget_bytes / total_bytes)

    compile_error = None
    while plans:
        plan = plans[0]
        try:
            peak_bytes = run_trial_steps(context, plan, model, loss_fn, train_step)
            if peak_bytes <= (1 - HEADROOM_FRACTION) * budget_bytes or len(plans) == 1:
                break
            plans.pop(0)
        except torch.OutOfMemoryError:
            plans.pop(0)
        except Exception as error:  # the compiler raises many types, some only at the first call
            if not plan.use_compile:
                raise
            first_line = str(error).strip().partition("\n")[0]
            compile_error = first_line[:MAX_ERROR_CHARACTERS] or type(error).__name__
            plans = [candidate._replace(use_compile=False) for candidate in plans]
        torch.compiler.reset()
    if not plans:
        raise build_memory_error(context, plan, "about", 1.1 * budget_bytes)
    if compile_error:
        log(f"torch.compile failed ({compile_error}), so training continues uncompiled.")
    release_memory(device)
    return plan._replace(measured_bytes=peak_bytes)


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def run_trial_steps(
    context: TrainingContext,
    plan: MemoryPlan,
    model: Model,
    loss_fn: LossFn,
    train_step: Callable[..., object],
) -> int:
    """Run two training steps and one validation batch on a copy of `model`. Return the peak
    reserved CUDA memory in bytes, or 0 on other devices."""
    device = context.hardware.device
    release_memory(device)  # from the previous trial
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    model = copy.deepcopy(model).to(device)
    model.recomputed_blocks = plan.checkpointed_blocks  # type: ignore[assignment]
    eval_model = copy.deepcopy(model) if context.training_config.ema else model
    optimizers = make_optimizers(model, context.training_config, context.hardware.dtype)
    scaler = build_grad_scaler(device, torch.float32)  # an overflow would skip the optimizers

    # Two micro-batches of the longest sequences, because the peak is in the second.
    shape = (2 * plan.micro_batch_size, context.dataset.max_length)
    token_ids = context.data.corpus.train[: math.prod(shape)].astype(np.int64)
    tokens = torch.from_numpy(np.resize(token_ids, shape))
    batch = (tokens, tokens)
    fast_paths = FastPaths(model, optimizers, context, plan.use_compile, log=lambda _: None)
    loss_fn = fast_paths.wrap_loss(loss_fn, batch, step=0)
    single_process = DistributedContext(device)
    with warnings.catch_warnings(), fast_paths.patch_layers():
        warnings.simplefilter("ignore")  # the compiler's warnings are not actionable
        for _ in range(2):
            micro_batches = split_micro_batches(batch, plan.micro_batch_size, single_process)
            train_step(model, loss_fn, micro_batches, optimizers, scaler, context, single_process)
    with context.hardware.autocast():
        compute_mean_loss(eval_model.eval(), [(tokens[:1], tokens[:1])], device)
    return torch.cuda.max_memory_reserved() if device.type == "cuda" else 0
