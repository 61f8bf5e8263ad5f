"""The inference engines of `Storyteller`: one for the model's own code, one for the fused model."""

from collections.abc import Iterator
from itertools import batched
from typing import Protocol

import torch
from torch import Tensor

from ..factory import Model
from ..fast import copy_with_shared_weights
from ..fast.fused_model import FusedModel
from ..fast.optimize import build_fused_model, build_optimized_copy
from ..fast.source_hash import is_unmodified
from ..kv_cache import KVCache
from ..sampling import generate
from ..settings import Sampling
from ..tokenizer import Tokenizer
from .batch_decoder import BatchDecoder, CUDAGraphDecoder
from .cache_verifier import CacheVerifier
from .sequence import SequenceState

MAX_BATCH_SIZES = {"cuda": 64, "mps": 32, "cpu": 128}  # bound the memory for any number of prompts
MODIFIED_NOTE = "The model is modified, so its own code runs, one sequence at a time: slower."


class Engine(Protocol):
    max_batch_size: int

    def generate_tokens(
        self, sequences: list[SequenceState], config: Sampling
    ) -> Iterator[tuple[SequenceState, int]]:
        """Yield (sequence, token). The caller appends the token, which may finish the sequence."""

    def compute_next_logits(self, window: list[int]) -> Tensor:
        """Return the float32 logits (V,) of the token after `window`."""


def build_optimized_engine(
    model: Model, tokenizer: Tokenizer, device: torch.device, dtype_name: str | None, int8: bool
) -> tuple[Engine, list[str]]:
    """Return the fastest engine that is valid for `model`, and notes on any missing fast path."""
    if is_unmodified(model, generate, KVCache):
        fused_model, notes = build_fused_model(model, device, dtype_name, int8)
        return FusedEngine(fused_model, tokenizer), notes
    copy, notes = build_optimized_copy(model, device, dtype_name, int8)
    verifier = CacheVerifier(copy, is_float32=dtype_name in (None, "float32"))
    return EagerEngine(copy, tokenizer, verifier), [MODIFIED_NOTE, *notes]


def build_eager_engine(model: Model, tokenizer: Tokenizer) -> Engine:
    """Return an engine that runs `model` as written, without dropout whatever its mode."""
    copy = copy_with_shared_weights(model).eval()
    verifier = None
    if not is_unmodified(copy):
        verifier = CacheVerifier(copy, next(copy.parameters()).dtype == torch.float32)
    return EagerEngine(copy, tokenizer, verifier)


class EagerEngine:
    """Runs `sampling.generate` on the model's own `forward`, one sequence at a time."""

    max_batch_size = 1

    def __init__(self, model: Model, tokenizer: Tokenizer, verifier: CacheVerifier | None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.verifier = verifier  # only for a modified model

    def generate_tokens(
        self, sequences: list[SequenceState], config: Sampling
    ) -> Iterator[tuple[SequenceState, int]]:
        (sequence,) = sequences
        prompt, rng, truncate = sequence.prompt, sequence.rng, sequence.truncate
        if self.verifier is None:
            tokens = generate(self.model, self.tokenizer, prompt, config, rng, truncate)
        else:
            tokens = self.verifier.generate(self.tokenizer, prompt, config, rng, truncate)
        for token in tokens:
            yield sequence, token
            if sequence.is_finished:
                break

    @torch.no_grad()
    def compute_next_logits(self, window: list[int]) -> Tensor:
        device = next(self.model.parameters()).device
        return self.model(torch.tensor([window], device=device))[0, -1].float()


class FusedEngine:
    """Runs batches on the fused model, through CUDA graphs on a GPU."""

    def __init__(self, model: FusedModel, tokenizer: Tokenizer) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.device = model.embedding.device
        self.max_batch_size = MAX_BATCH_SIZES[self.device.type]
        self.decoder: BatchDecoder | None = None  # the last batch's, with its KV cache and graphs

    def generate_tokens(
        self, sequences: list[SequenceState], config: Sampling
    ) -> Iterator[tuple[SequenceState, int]]:
        max_length = max(len(sequence.prompt) for sequence in sequences) + config.max_tokens
        for batch in batched(sequences, self.model.get_max_batch_size(max_length)):
            decoder = self.acquire_decoder(len(batch))
            try:
                yield from decoder.generate(list(batch), config)
            finally:
                self.decoder = decoder

    def compute_next_logits(self, window: list[int]) -> Tensor:
        decoder = self.acquire_decoder(1)
        try:
            return decoder.compute_next_logits(window)
        finally:
            self.decoder = decoder

    def acquire_decoder(self, batch_size: int) -> BatchDecoder:
        """Reuse the last decoder if it fits. It is removed, so that two threads never share it."""
        decoder, self.decoder = self.decoder, None
        if decoder is not None and decoder.batch_size == batch_size:
            return decoder
        decoder_class = CUDAGraphDecoder if self.device.type == "cuda" else BatchDecoder
        return decoder_class(self.model, self.tokenizer, batch_size)
