"""Reading and validating a checkpoint. No code from the file is ever executed."""

import re
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import UserError
from ..config import ModelConfig
from ..convert.hub import is_hf_model
from ..factory import Model, build_from_state_dict, get_model_class
from ..fast.source_hash import is_unmodified
from ..metadata import ModelMetadata
from ..tokenizer import Tokenizer
from .fingerprint import are_rows_close, compute_fingerprint, matches_reference
from .migration import matches_old_fingerprint, migrate_checkpoint
from .saving import EXTENDED_VOCABULARY_FORMAT, FORMAT, Checkpoint

METADATA_KEYS = [field.name for field in fields(ModelMetadata)]
HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # OWNER/NAME
CRC_THREAD_COUNT = 4
CRC_CHUNK_BYTES = 2**18
LOGITS_DIFFER = "the same weights give different logits"


def load(path: str | Path, ignore_code_changes: bool = False) -> tuple[Model, Tokenizer]:
    """Return the float32 model on the CPU, in evaluation mode but trainable, and its tokenizer."""
    checkpoint = load_checkpoint(path, ignore_code_changes)
    checkpoint.tokenizer.metadata = checkpoint.metadata  # so that `save` stores it again
    return checkpoint.materialize_model(), checkpoint.tokenizer


def resolve_checkpoint_path(path: str | Path) -> Path:
    """A run directory stands for its best.pt, or for its last.pt if that is its only checkpoint."""
    if not Path(path).is_dir():
        return Path(path)
    best_path, last_path = Path(path, "best.pt"), Path(path, "last.pt")
    if last_path.exists() and not best_path.exists():
        return last_path
    return best_path


def load_checkpoint(path: str | Path, ignore_code_changes: bool = False) -> Checkpoint:
    """Open a checkpoint file, a run directory or a Hugging Face model."""
    if is_hf_model(path):
        return load_hf_checkpoint(path, ignore_code_changes)

    file_path = resolve_checkpoint_path(path)
    stored, config, tokenizer = read_checkpoint_file(file_path)
    model = build_stored_model(file_path, config, stored["weights"], ignore_code_changes)
    if not ignore_code_changes:
        verify_fingerprint(file_path, model, stored)
    notes = []
    if file_path == Path(path, "last.pt"):
        notes.append(f"{path} has no best.pt yet, so {file_path} is used.")
    return Checkpoint(
        model,
        tokenizer,
        step=stored["step"],
        metadata=ModelMetadata(**{name: stored[name] for name in METADATA_KEYS}),
        data_checksums=stored["tokens"],
        training=stored["training"],
        notes=tuple(notes),
    )


def load_hf_checkpoint(path: str | Path, ignore_code_changes: bool) -> Checkpoint:
    # Not through __lazy_modules__, which Python 3.12 ignores: a .pt file must open without the
    # conversion libraries.
    from ..convert.hf_import import load_hf_model, matches_exported_code

    config, weights, tokenizer, metadata = load_hf_model(path)
    model = build_stored_model(path, config, weights, ignore_code_changes)
    if not ignore_code_changes:
        is_same_code = matches_exported_code(path)  # None unless it is an export of edited code
        if is_same_code is None and not matches_reference(model, weights):
            raise build_code_change_error(path, LOGITS_DIFFER)
        if is_same_code is False:
            raise build_code_change_error(path, "the export's source files differ")
    return Checkpoint(model, tokenizer, metadata=metadata)


def build_stored_model(
    path: str | Path, config: ModelConfig, weights: dict[str, Tensor], ignore_code_changes: bool
) -> Model:
    strict = not ignore_code_changes
    skip_init = strict and is_unmodified(get_model_class(config))
    try:
        return build_from_state_dict(config, weights, strict, skip_init)
    except (ValueError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise build_code_change_error(path, reason, can_ignore=strict) from None


def verify_fingerprint(path: Path, model: Model, stored: dict[str, Any]) -> None:
    """Raise UserError unless `model` computes what the model that was saved did."""
    stored_fingerprint = stored["fingerprint"]
    unknown_fields = sorted(stored["config"].keys() - asdict(model.config).keys())
    reason = LOGITS_DIFFER
    if stored_fingerprint is None:  # the saved model was unmodified
        is_match = matches_reference(model, stored["weights"])
    elif isinstance(stored_fingerprint, list):  # formats 1 and 2
        is_match = not unknown_fields and matches_old_fingerprint(model, stored_fingerprint)
    else:
        is_match = are_rows_close(compute_fingerprint(model), stored_fingerprint)
        if not is_unmodified(model):
            reason += " (also the case if the model has random or trained state that is not in "
            reason += "its state_dict)"
    if unknown_fields:
        reason = f"ModelConfig has no field {unknown_fields[0]!r}"
    if not is_match:
        raise build_code_change_error(path, reason)


def build_code_change_error(path: str | Path, reason: str, can_ignore: bool = True) -> UserError:
    fix = "Use the code that trained it"
    if can_ignore:
        fix += ", or pass --ignore-code-changes"
    return UserError(f"{path} was trained with other code than is now in model/: {reason}. {fix}.")


def read_checkpoint_file(path: Path) -> tuple[dict[str, Any], ModelConfig, Tokenizer]:
    """Return the file's contents in the current format, its config and its tokenizer.

    The file is memory-mapped, so an unused tensor, such as the optimizer state, takes no memory.
    """
    if not path.is_file():
        raise UserError(f"There is no checkpoint file at {path}. {suggest_checkpoint(path)}")
    if path.suffix in (".safetensors", ".gguf"):
        raise UserError(
            f"{path} is in a format for other programs. Pass a .pt file from train.py, or a "
            "directory that has a config.json beside its safetensors."
        )
    try:
        verify_crc(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's warnings about other programs' pickles
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = stored.pop("microlm_format")
        if version in range(1, EXTENDED_VOCABULARY_FORMAT + 1):
            return parse_contents(stored, version)
    except PermissionError:
        raise
    except Exception as error:  # a corrupt file can raise any exception type
        raise UserError(
            f"{path} is truncated, damaged or not a MicroLM checkpoint. "
            "Use a best.pt or last.pt from train.py, or copy it again."
        ) from error
    raise UserError(
        f"{path} has checkpoint format {version}, and this MicroLM reads up to format "
        f"{EXTENDED_VOCABULARY_FORMAT}. Update MicroLM."
    )


def suggest_checkpoint(missing_path: Path) -> str:
    """Return the fix for a checkpoint path that does not exist."""
    name = missing_path.as_posix()
    if missing_path.name == "best.pt" and missing_path.with_name("last.pt").exists():
        return f"That run has not been validated yet: use {missing_path.with_name('last.pt')}."
    is_local = missing_path.suffix == ".pt" or missing_path.parent.exists()
    if HUB_NAME_PATTERN.fullmatch(name) and not is_local:
        return f"Add hf: for a model on the Hugging Face hub, as in hf:{name}."
    return "Train one with python train.py, or pass another path."


def parse_contents(
    stored: dict[str, Any], version: int
) -> tuple[dict[str, Any], ModelConfig, Tokenizer]:
    tokenizer = Tokenizer(stored["vocabulary"])
    if version < FORMAT:
        migrate_checkpoint(stored, tokenizer)
    field_names = {field.name for field in fields(ModelConfig)}
    known_fields = {name: value for name, value in stored["config"].items() if name in field_names}
    config = ModelConfig(**known_fields)
    if missing_keys := {"fingerprint", "step", "tokens", "training", *METADATA_KEYS} - set(stored):
        raise ValueError(f"missing keys: {sorted(missing_keys)}")
    if len(tokenizer.pieces) != config.vocab_size:
        raise ValueError(f"vocab_size={config.vocab_size} does not match the vocabulary")
    # A corrupt width could exhaust the memory when the model is built.
    if not any(config.width in weight.shape for weight in stored["weights"].values()):
        raise ValueError(f"width={config.width} does not match any weight")
    return stored, config, tokenizer


def verify_crc(path: Path) -> None:
    """A checkpoint is a zip archive with a CRC for each member, which torch does not check."""
    with zipfile.ZipFile(path) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.file_size)
    groups = [members[start::CRC_THREAD_COUNT] for start in range(CRC_THREAD_COUNT)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(read_members, path), groups))


def read_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    """Read each member to its end, where zipfile compares its CRC."""
    with zipfile.ZipFile(path) as archive:
        for member in members:
            with archive.open(member) as file:
                while file.read(CRC_CHUNK_BYTES):
                    pass
