"""The contents of a checkpoint, and writing them to a file."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import UserError
from ..factory import Model, build_from_state_dict, copy_to_device
from ..fast.source_hash import is_unmodified
from ..metadata import ModelMetadata
from ..runtime.atomic_write import atomic_write
from ..tokenizer import Tokenizer
from .fingerprint import compute_fingerprint

FORMAT = 3
# The same keys as FORMAT. Its vocabulary has keys that a reader of FORMAT would silently ignore.
EXTENDED_VOCABULARY_FORMAT = 4


def save(path: str | Path, model: Any, tokenizer: Tokenizer, **metadata: bool) -> None:
    """Write a checkpoint that every script opens. A directory `path` gets a best.pt.

    The keywords are fields of `ModelMetadata`, and override those that `load` read.
    """
    while hasattr(model, "_orig_mod") or isinstance(model, nn.parallel.DistributedDataParallel):
        (model,) = model.children()  # unwrap torch.compile and DDP
    if model.config.vocab_size != len(tokenizer.pieces):
        raise UserError(
            f"The model has vocab_size={model.config.vocab_size:,}, but the tokenizer has "
            f"{len(tokenizer.pieces):,} tokens. Pass the tokenizer that the model was trained with."
        )
    path = Path(path)
    if path.is_dir():
        path /= "best.pt"
    Checkpoint(model, tokenizer, metadata=replace(tokenizer.metadata, **metadata)).write(path)


@dataclass(frozen=True)
class Checkpoint:
    model: Model  # once loaded: float32, on the CPU, in evaluation mode
    tokenizer: Tokenizer  # so that this one file generates text offline
    step: int = 0
    metadata: ModelMetadata = ModelMetadata()
    data_checksums: dict[str, str] | None = None  # of the token files that it was trained on
    training: dict[str, Any] | None = None  # the state that --resume needs; only in last.pt
    notes: tuple[str, ...] = ()  # messages from loading, for a script to print; not stored

    def write(self, path: Path) -> None:
        """Save atomically. `self.model` may be on any device, and is left unchanged."""
        cpu_model = copy_to_device(self.model, torch.device("cpu"), torch.float32)
        fingerprint = None  # an unmodified model needs none: reference.py recomputes its logits
        if not is_unmodified(self.model):
            fingerprint = compute_copy_fingerprint(cpu_model, self.model)
        is_extended = self.tokenizer.has_extended_vocabulary
        contents = {
            "microlm_format": EXTENDED_VOCABULARY_FORMAT if is_extended else FORMAT,
            "config": asdict(self.model.config),
            "weights": dict(cpu_model.state_dict()),
            "vocabulary": self.tokenizer.vocabulary,
            "fingerprint": fingerprint,
            "step": self.step,
            "tokens": self.data_checksums,
            "training": self.training,
            **asdict(self.metadata),
        }
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save(contents, file)
            except RuntimeError as error:  # torch's error hides the underlying OSError
                raise error.__context__ or error from None

    def materialize_model(self) -> Model:
        """Return the model with its weights copied out of the memory-mapped file, so that a
        training run can replace that file."""
        for weight in self.model.state_dict(keep_vars=True).values():
            is_memory_mapped = not weight.untyped_storage().resizable()
            if is_memory_mapped:
                weight.data = weight.data.clone()
        return self.model


def compute_copy_fingerprint(cpu_model: Model, original: Model) -> Tensor:
    """Return the fingerprint of `cpu_model`, the CPU copy of `original`.

    A closure in an edited model can keep a reference to a GPU tensor, so that the copy cannot run.
    The weights must still be saved, so a rebuilt model is fingerprinted in that case.
    """
    try:
        return compute_fingerprint(cpu_model)
    except RuntimeError:
        if next(original.parameters()).is_cpu:
            raise
        return compute_fingerprint(build_from_state_dict(cpu_model.config, cpu_model.state_dict()))
