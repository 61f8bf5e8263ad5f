"""The models, their checkpoints, and text generation. docs/python.md has examples.

from model import load, save        # once installed: from microlm.model import load, save
model, tokenizer = load("checkpoints/best.pt")
"""

from typing import Any


class UserError(ValueError):
    """A mistake that the user can fix. Its message names the cause and the fix, in one line."""


def __getattr__(name: str) -> Any:
    """Import `load` and `save` on first use, because torch takes seconds to import."""
    if name not in ("load", "save"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import checkpoint

    return getattr(checkpoint, name)
