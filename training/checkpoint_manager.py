"""Saving best.pt and last.pt, and restoring the training state from last.pt."""

import copy
import math
from dataclasses import asdict, dataclass
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from cli import log_message
from model import UserError
from model.checkpoint import Checkpoint, load_checkpoint
from model.factory import Model
from model.tokenizer import Tokenizer
from training import DivergenceError
from training.context import TrainingContext
from training.output_directory import BEST_CHECKPOINT, LAST_CHECKPOINT, OutputDirectory
from training.schedule import TrainState
from training.validation import ValidationResult, estimate_validation_loss

SAVE_INTERVAL_SECONDS = 180


def restore_state(
    saved_training: dict[str, Any], model: Model, optimizers: list[Optimizer], scaler: GradScaler
) -> None:
    """Load the optimizers, the loss scaler and, in an EMA run, the unaveraged weights."""
    saved = copy.deepcopy(saved_training["optimizer"])  # the copy releases the mapped file
    if len(saved["optimizers"]) != len(optimizers):
        raise UserError(
            f"The run was saved with {len(saved['optimizers'])} optimizers, but make_optimizers "
            f"now returns {len(optimizers)}. Use --init-from in place of --resume."
        )
    for optimizer, optimizer_state in zip(optimizers, saved["optimizers"], strict=True):
        # A later version of torch can add keys to a parameter group.
        new_groups = optimizer.state_dict()["param_groups"]
        saved_groups = optimizer_state["param_groups"] or new_groups
        groups = [new | old for new, old in zip(new_groups, saved_groups, strict=True)]
        optimizer.load_state_dict(optimizer_state | {"param_groups": groups})
    if saved["scaler"]:
        scaler.load_state_dict(saved["scaler"])
    if saved_training["weights"]:
        model.load_state_dict(saved_training["weights"])


@dataclass
class CheckpointManager:
    """Saves the run's checkpoints. Every rank has one, but only rank 0 writes files."""

    context: TrainingContext
    state: TrainState
    directory: OutputDirectory
    model: Model
    eval_model: Model  # the checkpoints' weights: `model` itself, or its EMA
    optimizers: list[Optimizer]
    scaler: GradScaler
    is_main_process: bool = True
    best_result: ValidationResult = ValidationResult(math.inf, 0.0)  # of the file best.pt
    best_step: int = 0

    def __post_init__(self) -> None:
        self.tokenizer = Tokenizer(self.context.data.corpus.vocabulary)
        self.last_save_seconds = self.state.seconds

    def start_new_run(self) -> None:
        """Save step 0, which detects a full disk early, and only then delete an older run."""
        self.save_last(raise_on_error=True)
        self.directory.remove_previous_run()

    def evaluate_best_checkpoint(self) -> None:
        """Recompute best.pt's validation loss: after a crash, the log may not match the file."""
        path = self.directory.get_latest_path(BEST_CHECKPOINT)
        if path.exists():
            checkpoint = load_checkpoint(path, ignore_code_changes=True)
            model = checkpoint.model.to(self.context.hardware.device)
            self.best_result = estimate_validation_loss(model, self.context)
            self.best_step = checkpoint.step

    def should_save(self) -> bool:
        interval = self.context.runtime_config.save_every
        if interval and self.state.step % interval == 0:
            return True
        return self.state.seconds - self.last_save_seconds > SAVE_INTERVAL_SECONDS

    def save_if_best(self, result: ValidationResult) -> None:
        """best.pt is for sharing, so it holds no training state and no local path."""
        if result.loss < self.best_result.loss and self.write_checkpoint(BEST_CHECKPOINT):
            self.best_result, self.best_step = result, self.state.step

    def save_last(self, raise_on_error: bool) -> None:
        context = self.context
        self.last_save_seconds = self.state.seconds
        training = {
            "recipe": asdict(context.training_config),
            "machine": asdict(context.runtime_config),
            "position": asdict(self.state),
            "given": context.user_overrides,
            "device_type": context.hardware.device.type,
            "data": str(context.data.corpus.directory.resolve()),
            "command": context.data.corpus.command,
            "checksums": context.data.checksums,
            "init_from": context.init_from,
            "expected": context.base_model_token_counts,
            "weights": None if self.eval_model is self.model else dict(self.model.state_dict()),
            "optimizer": {
                "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
                "scaler": self.scaler.state_dict(),
            },
        }
        self.write_checkpoint(LAST_CHECKPOINT, training, raise_on_error)

    def write_checkpoint(
        self, name: str, training: dict[str, Any] | None = None, raise_on_error: bool = False
    ) -> bool:
        """Return whether the checkpoint was written. A failure keeps the previous file."""
        if not self.is_main_process:
            return False
        # On the CPU, because the device may be out of memory.
        weights = (tensor.cpu() for tensor in self.eval_model.state_dict().values())
        if not all(weight.sum().isfinite() for weight in weights):
            raise DivergenceError("The weights are not finite")
        checkpoint = Checkpoint(
            self.eval_model,
            self.tokenizer,
            step=self.state.step,
            metadata=self.context.metadata,
            data_checksums=self.context.data.checksums,
            training=training,
        )
        try:
            self.directory.write_checkpoint(name, checkpoint)
        except OSError as error:
            message = (
                f"{self.directory.path / name} could not be saved ({error.strerror}); any earlier "
                "one is kept. Free some disk space"
            )
            if raise_on_error:
                action = "resume" if self.state.step else "retry"
                raise UserError(f"{message}, then {action}.") from None
            log_message(f"{message}; training continues and will retry.")
            return False
        return True
