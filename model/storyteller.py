"""Text generation from a checkpoint, for generate.py and for notebooks:

from model.storyteller import Storyteller
generator = Storyteller.load("checkpoints/best.pt")
print(generator.tell("Once upon a time", temperature=0.7, words=["dragon", "cake"]))
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import batched
from pathlib import Path
from random import Random
from typing import Any, Self

import torch

from . import UserError
from .checkpoint import Checkpoint, load_checkpoint
from .config import DTYPES
from .factory import Model, copy_to_device
from .generation.engine import Engine, build_eager_engine, build_optimized_engine
from .generation.sequence import SequenceState
from .runtime.device import select_device
from .sampling import TruncateFn, truncate_to_context
from .settings import MAX_PROMPT_CHARACTERS, Sampling
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class Story:
    """A generation result. The field names are the keys of `generate.py --json`."""

    prompt: str
    text: str  # the completion
    tokens: list[int]  # the completion's token IDs, without the EOS token
    seconds: float  # the time to decode the batch that it was in
    ended: bool  # True after an EOS token or a stop string, False at the token limit


class Storyteller:
    """A text generator: a model, its tokenizer and an inference engine."""

    def __init__(self, model: Model, tokenizer: Tokenizer, **metadata: bool) -> None:
        """Generate from `model` as written. The keywords are fields of `ModelMetadata`."""
        self.eager_model = model
        self.config = model.config
        self.tokenizer = tokenizer
        self.metadata = replace(tokenizer.metadata, **metadata)
        self.device = next(model.parameters()).device
        self.notes: list[str] = []  # on the checkpoint, and on fast paths that are not taken
        self.optimized_engine: Engine | None = None  # has its own copy of the weights

    @classmethod
    def load(
        cls,
        path: str | Path | Checkpoint,
        device: str = "auto",
        dtype: str | None = None,
        quantize: str | None = None,
        plain: bool = False,
        ignore_code_changes: bool = False,
    ) -> Self:
        """Load a checkpoint. `plain` is eager mode: it runs the model's own code, with no fast
        path. The default `dtype` is the fastest on the device, or float32 with `plain`."""
        if quantize not in (None, "int8"):
            raise UserError(f"quantize must be 'int8' or None, not {quantize!r}.")
        if dtype not in (None, *DTYPES):
            raise UserError(f"dtype must be one of {', '.join(DTYPES)} or None, not {dtype!r}.")
        if quantize and plain:
            raise UserError(
                "--quantize is a fast path, which --plain disables. Remove one of them."
            )
        selected_device = select_device(device)
        if isinstance(path, Checkpoint):
            checkpoint = path
        else:
            checkpoint = load_checkpoint(path, ignore_code_changes)
        model = checkpoint.materialize_model()
        if plain:
            model = copy_to_device(model, selected_device, getattr(torch, dtype or "float32"))
        generator = cls(model, checkpoint.tokenizer, **asdict(checkpoint.metadata))
        generator.device = selected_device
        generator.notes += checkpoint.notes
        if not plain:
            generator.optimized_engine, notes = build_optimized_engine(
                model, checkpoint.tokenizer, selected_device, dtype, int8=bool(quantize)
            )
            generator.notes += notes
        return generator

    @property
    def model(self) -> Model:
        """The `nn.Module`. Reading it switches to eager mode, so that later calls follow any
        change to its weights or hooks."""
        self.optimized_engine = None
        return self.eager_model

    def get_engine(self) -> Engine:
        """Return the optimized engine, or else an eager engine for the model's current state."""
        if self.optimized_engine is not None:
            return self.optimized_engine
        model, weight = self.eager_model, next(self.eager_model.parameters())
        if weight.is_cpu and self.device.type != "cpu":
            model = copy_to_device(model, self.device, weight.dtype)
        return build_eager_engine(model, self.tokenizer)

    def tell(self, prompt: str = "", seed: int | None = None, **sampling: Any) -> str:
        """Generate one completion, and return it after its prompt. The keywords are fields of
        `Sampling`."""
        (completion,) = self.stories([prompt], Sampling(**sampling), seed)
        return completion.prompt + completion.text

    def stories(
        self,
        prompts: Iterable[str | list[int]],
        sampling: Sampling,
        seed: int | None = None,
        stream: Callable[[str], None] | None = None,
        truncate: TruncateFn = truncate_to_context,
    ) -> Iterator[Story]:
        """Generate a completion for each prompt, which is text or token IDs, in batches.

        `stream` receives the first completion's text as it is decoded. `truncate` shortens a window
        that exceeds the context. A single prompt reuses the KV cache of the previous call's prefix.
        """
        if seed is None:
            seed = Random().getrandbits(64)
        engine = self.get_engine()
        for batch in batched(enumerate(prompts), engine.max_batch_size):
            start_time = time.perf_counter()
            first_index, first_prompt = batch[0]
            if self.metadata.ignores_eos and isinstance(first_prompt, str):  # IDs may be a chat
                sampling = replace(sampling, stop_at_end=False)
            sequences = []
            for index, prompt in batch:
                token_ids = self.encode(prompt) if isinstance(prompt, str) else prompt
                rng = Random(f"{seed}/{index}")  # its own, so that the batch does not affect it
                sequences.append(SequenceState(token_ids, rng, self.tokenizer, sampling, truncate))

            first_stream = stream if first_index == 0 else None
            for sequence, token in engine.generate_tokens(sequences, sampling):
                new_text = sequence.append_token(token)
                if first_stream and sequence is sequences[0]:
                    first_stream(new_text)
            if first_stream and sequences[0].pending_text:
                first_stream(sequences[0].pending_text)

            seconds = time.perf_counter() - start_time
            for (_, prompt), sequence in zip(batch, sequences, strict=True):
                yield Story(
                    prompt=self.strip_trailing_spaces(prompt) if isinstance(prompt, str) else "",
                    text=sequence.text + sequence.pending_text,
                    tokens=sequence.tokens,
                    seconds=seconds,
                    ended=sequence.is_finished,
                )

    def encode(self, prompt: str) -> list[int]:
        """Return the prompt's token IDs, after an EOS token if each training document followed one.

        The model needs at least one token, so an otherwise empty prompt becomes a newline.
        """
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise UserError(
                f"A prompt has {len(prompt):,} characters, and the limit is "
                f"{MAX_PROMPT_CHARACTERS:,}. Keep only its end, which is all that the model sees."
            )
        token_ids = self.tokenizer.encode(self.strip_trailing_spaces(prompt))
        if self.metadata.has_endings:
            return [self.tokenizer.end_of_text, *token_ids]
        return token_ids or self.tokenizer.encode("\n")

    def strip_trailing_spaces(self, prompt: str) -> str:
        """Most vocabularies merge a space into the token of the next word. With those, a trailing
        space would become a lone space token, which is rare in the training data."""
        merges_spaces = any(piece[:1] == b" " and piece.strip() for piece in self.tokenizer.pieces)
        return prompt.rstrip(" \t") if merges_spaces else prompt
