"""The checkpoint file. Only this package knows its format, which docs/formats.md describes."""

from .loading import load, load_checkpoint, read_checkpoint_file, resolve_checkpoint_path
from .saving import Checkpoint, save

__all__ = [
    "Checkpoint",
    "load",
    "load_checkpoint",
    "read_checkpoint_file",
    "resolve_checkpoint_path",
    "save",
]
