"""Train a model on the tokens from data/data_preprocessing.py.

With no options: the 190M model, for one epoch. On a laptop: --preset auto --minutes 5.
"""

import argparse
import copy
import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import cli
from training.config import parse_args
from training.schedule import Clock, Schedule

if __name__ == "__main__":  # before torch, whose import takes seconds, so that --help is instant
    CLOCK, ARGS = Clock(), parse_args(__doc__)
    cli.install_signal_handler(cli.exit_immediately)

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from data.dataset import IGNORE_INDEX, Batches
from model import UserError
from model.factory import Model
from model.runtime.device import get_local_rank, select_device
from training import DivergenceError, memory, summary
from training.checkpoint_manager import CheckpointManager, restore_state
from training.config_file import list_invocations
from training.context import TrainingContext
from training.cost import count_curve_points
from training.distributed import DistributedContext, init_distributed
from training.ema import update_ema
from training.fast_paths import FastPaths, LossFn
from training.initialization import initialize_model
from training.interrupt import InterruptHandler
from training.logger import TrainingLogger
from training.micro_batches import MicroBatch, split_micro_batches
from training.optimizer import (
    build_grad_scaler,
    clip_gradients,
    make_optimizers,
    set_learning_rates,
)
from training.output_directory import OutputDirectory
from training.record import RunRecord
from training.setup import setup_training
from training.soft_tying import share_updates
from training.source_snapshot import read_sources
from training.validation import validate_on_rank_zero

MAX_CONSECUTIVE_SKIPS = 20  # enough for float16's loss scale to settle


def next_token_loss(
    model: Model, inputs: Tensor, targets: Tensor, lookahead: float = 0.0
) -> dict[str, Tensor]:
    """Compute the cross-entropy of the true next tokens: the mean of -log softmax(logits)[target].

    Training minimizes the sum of the returned losses, and logs each by name, so add your own here.
    `inputs` and `targets` are token IDs (B, T). Targets of IGNORE_INDEX, such as a chat's user
    turns, are left out.
    """
    # (B * T, V). Under the default sampled softmax, these are NOT the full vocabulary: there is a
    # column for each sampled token ID, and F.cross_entropy maps the targets to those columns. Any
    # use that needs all V columns switches the run to the full softmax, as --all-rows does.
    logits = model(inputs).flatten(0, 1)
    losses = {"loss": F.cross_entropy(logits, targets.flatten())}
    if lookahead:  # multi-token prediction: early on, the logits also predict the token after next
        second_targets = F.pad(targets[:, 1:], (0, 1), value=IGNORE_INDEX)
        losses["lookahead"] = lookahead * F.cross_entropy(logits, second_targets.flatten())
    return losses


def train_step(
    model: Model,
    loss_fn: LossFn,
    micro_batches: Iterable[MicroBatch],
    optimizers: list[Optimizer],
    scaler: GradScaler,
    context: TrainingContext,
    distributed: DistributedContext,
) -> dict[str, float]:
    """Take one optimizer step. Return the batch's losses and its gradient norm."""
    config = context.training_config

    # 1. Forward and backward. With gradient accumulation, the batch goes through in micro-batches
    #    that fit in memory, and their gradients add up.
    loss_sums: dict[str, Tensor | float] = defaultdict(float)
    for inputs, targets, loss_weight in micro_batches:
        with context.hardware.autocast():  # mixed precision: 16-bit matmuls, 32-bit weights
            losses = loss_fn(model, inputs, targets)
        total_loss = torch.stack(list(losses.values())).sum()
        scaler.scale(loss_weight * total_loss).backward()
        for name, loss in losses.items():
            loss_sums[name] += loss_weight * loss.detach()
    metrics = distributed.all_reduce_step(model, loss_sums)  # with several GPUs, sum over them

    # 2. Gradient clipping.
    for optimizer in optimizers:
        scaler.unscale_(optimizer)  # undo float16's loss scaling
    metrics["gradient_norm"] = clip_gradients(model, config.grad_clip)

    # 3. Update the weights, unless something has overflowed.
    if math.isfinite(sum(metrics.values())):
        # Soft weight tying: the embedding and the head each get part of the other's update.
        with share_updates(model, optimizers, config.soft_tying, context.data.token_counts):
            for optimizer in optimizers:
                optimizer.step()
    scaler.update()
    model.zero_grad()
    return metrics


def train(args: argparse.Namespace, distributed: DistributedContext, clock: Clock) -> None:
    output_directory = OutputDirectory(args.out)
    sources = read_sources(Path(__file__).resolve())
    # `context` holds the resolved settings and the data, and `state` the step count and progress.
    context, state, weights, saved_training = setup_training(args, output_directory, distributed)
    config, hardware, print0 = context.training_config, context.hardware, distributed.print0
    if state.finished:
        print0("This run is complete. To train it further, pass --resume with a greater length.")
        return

    model = initialize_model(
        context.model_config, config.init, config.seed, context.data.token_counts, weights
    )
    plan = memory.plan_memory(context, model, next_token_loss, train_step, print0, args.dry_run)
    model.recomputed_blocks = plan.checkpointed_blocks  # type: ignore[assignment]
    model.to(hardware.device)
    # `eval_model` is validated and saved. By default, beyond 2 epochs it is an exponential moving
    # average (EMA) of the weights, which reduces overfitting.
    eval_model = copy.deepcopy(model) if config.ema else model
    optimizers = make_optimizers(model, config, hardware.dtype)  # with the peak learning rates
    scaler = build_grad_scaler(hardware.device, hardware.dtype)
    if saved_training:
        restore_state(saved_training, model, optimizers, scaler)
    del weights, saved_training  # they map the checkpoint's file, which is about to be replaced
    # The sampled softmax, the fused attention kernel and torch.compile. --plain disables them.
    fast_paths = FastPaths(model, optimizers, context, plan.use_compile, print0)

    is_main = distributed.is_main_process
    description = summary.format_config(context, state, plan, model, optimizers, fast_paths)
    if args.dry_run:
        if is_main:
            print(cli.escape_control_codes(description))
        return
    print0(description)
    checkpoints = CheckpointManager(
        context, state, output_directory, model, eval_model, optimizers, scaler, is_main
    )
    distributed.run_on_rank_zero(
        checkpoints.evaluate_best_checkpoint if args.resume else checkpoints.start_new_run
    )
    record = RunRecord(args, context, state, plan, model, optimizers, fast_paths, sources, is_main)
    record.write_files()
    batches = Batches(context.dataset, context.batch_size, config.seed)
    schedule = Schedule(config, state, context.epochs_per_step, clock)
    logger = TrainingLogger(checkpoints, schedule, fast_paths)
    curve_point_count = count_curve_points(model, context, fast_paths.head_row_count)

    def validate(can_be_best: bool) -> float:
        fast_paths.sync_unused_rows(model, eval_model)
        result = validate_on_rank_zero(eval_model, context, distributed)
        if state.finished and config.ema:  # the rate has decayed, so the EMA may be the worse one
            final_result = validate_on_rank_zero(model, context, distributed)
            if final_result.loss < result.loss:
                eval_model.load_state_dict(model.state_dict())
                result = final_result
        if not math.isfinite(result.loss):
            raise DivergenceError("The validation loss is not finite")
        logger.log_validation(eval_model, result, show_sample=can_be_best)
        if can_be_best:
            checkpoints.save_if_best(result)
        return result.loss

    def save_checkpoint(raise_on_error: bool) -> None:
        fast_paths.sync_unused_rows(model, eval_model)
        checkpoints.save_last(raise_on_error)
        record.write_files()

    stop_signal, consecutive_skips = 0.0, 0
    with InterruptHandler() as interrupts, logger:
        try:
            if state.step == 0:
                state.start_loss = validate(can_be_best=bool(context.init_from))
                state.seconds = schedule.get_elapsed_seconds()
                logger.flush_metrics()

            while not (state.finished or stop_signal):
                # The batch and the dropout masks depend on the step, so resuming is exact.
                distributed.set_step_seed(config.seed, state.step)
                batch = batches.for_step(state.step)
                micro_batches = split_micro_batches(
                    batch, plan.micro_batch_size, distributed, schedule.get_sequence_length()
                )
                lookahead = schedule.get_lookahead_weight()
                loss_fn: LossFn = partial(next_token_loss, lookahead=lookahead)
                loss_fn = fast_paths.wrap_loss(loss_fn, batch, state.step)  # the sampled softmax
                lr_multiplier = schedule.get_lr_multiplier()  # warmup and decay, from 0 to 1
                set_learning_rates(optimizers, lr_multiplier)  # lr = peak lr * lr_multiplier
                with fast_paths.patch_layers():
                    metrics = train_step(
                        model, loss_fn, micro_batches, optimizers, scaler, context, distributed
                    )
                state.step += 1
                if config.ema:
                    update_ema(eval_model, model, state.step)
                previous_progress, state.progress = state.progress, schedule.get_progress()
                logger.log_step(metrics, lr_multiplier)
                # Each rank has its own clock and gets its own signals, but all must stop together.
                state.progress, stop_signal = distributed.all_reduce_max(
                    progress=state.progress, stop_signal=interrupts.signal_number
                )

                # Divergence: a step that overflows is skipped, but not indefinitely.
                if math.isfinite(sum(metrics.values())):
                    consecutive_skips = 0
                else:
                    consecutive_skips += 1
                    state.skipped += 1
                is_loss_finite = math.isfinite(metrics["loss"])
                ends_nonfinite = state.finished and not is_loss_finite
                if consecutive_skips >= MAX_CONSECUTIVE_SKIPS or ends_nonfinite:
                    reason = f"The loss or gradient was not finite for {consecutive_skips} steps"
                    raise DivergenceError(reason)

                if schedule.should_validate(previous_progress, context.runtime_config.eval_every):
                    state.record_validation_loss(validate(can_be_best=True))
                    state.stopped_early = schedule.should_stop_early()
                elif schedule.should_add_curve_point(previous_progress, curve_point_count):
                    validate(can_be_best=False)
                state.seconds = schedule.get_elapsed_seconds()
                logger.flush_metrics()
                is_last_step = state.finished or bool(stop_signal)
                if is_last_step or (is_loss_finite and checkpoints.should_save()):
                    save_checkpoint(raise_on_error=is_last_step)
        except DivergenceError as error:
            raise UserError(summary.describe_divergence(error, checkpoints)) from None
        except torch.OutOfMemoryError:  # as when another program takes some of the GPU's memory
            distributed.sync_out_of_memory()
            state.progress = min(state.progress, 1 - 1e-9)  # the final validation is still to come
            logger.flush_metrics()
            save_checkpoint(raise_on_error=True)
            distributed.barrier()
            message = summary.describe_resume(checkpoints, distributed)
            raise UserError(f"The GPU ran out of memory. {message}") from None

    if not state.finished and get_local_rank() == 0:
        cli.log_message(summary.describe_resume(checkpoints, distributed), fallback_to_tty=True)
    logger.save_plot()
    output_directory.lock.release()
    distributed.barrier()  # torchrun kills the other ranks as soon as one exits
    if not state.finished:
        sys.exit(cli.SIGNAL_EXIT_BASE + int(stop_signal))
    if is_main:
        summary.print_summary(checkpoints)


def main(args: argparse.Namespace, clock: Clock) -> None:
    cli.configure_malloc()
    with init_distributed(select_device(args.device)) as distributed:
        for invocation_args in list_invocations(args):  # several, to repeat an extended run
            train(invocation_args, distributed, clock)
            clock = Clock()
            memory.release_memory(distributed.device)


if __name__ == "__main__":
    cli.run_script(lambda: main(ARGS, CLOCK))
