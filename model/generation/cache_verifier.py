"""Generation from a modified model, for which a KV cache may be invalid.

With a cache, the model processes one token at a time. An edit that mixes adjacent tokens outside
attention, or assumes that the first query is at position 0, then computes something else. So tokens
are withheld until one uncached forward pass over the same window has given the same logits.
"""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.fingerprint import TOLERANCE, are_rows_close
from ..factory import Model
from ..kv_cache import KVCache
from ..sampling import TruncateFn, generate
from ..settings import Sampling
from ..tokenizer import Tokenizer

VERIFY_INTERVAL_TOKENS = 32
HALF_PRECISION_TOLERANCE = 0.05


class CacheVerifier(nn.Module):
    """Wraps the model that `generate` calls, and records its inputs and logits."""

    def __init__(self, model: Model, is_float32: bool) -> None:
        super().__init__()
        self.model = model
        self.config = model.config
        self.tolerance = TOLERANCE if is_float32 else HALF_PRECISION_TOLERANCE
        self.uses_cache = True
        self.cache: KVCache | None = None
        self.unverified_logits: list[Tensor] = []  # of the window's last tokens

    def forward(self, tokens: Tensor, cache: KVCache) -> Tensor:
        if cache is not self.cache:  # a new window starts
            self.verify_logits()
            self.cache, self.window = cache, tokens[:, :0]
        self.window = torch.cat([self.window, tokens], dim=1)
        if not self.uses_cache:
            return self.model(self.window)
        logits = self.model(tokens, cache)
        self.unverified_logits.append(logits[:, -1].clone())
        return logits

    @torch.no_grad()
    def verify_logits(self) -> None:
        if self.unverified_logits:
            cached_logits = torch.cat(self.unverified_logits)
            self.unverified_logits = []
            uncached_logits = self.model(self.window)[0, -len(cached_logits) :]
            if not are_rows_close(cached_logits, uncached_logits, self.tolerance):
                raise ValueError("The KV cache changes the logits.")

    def generate(
        self: Any,
        tokenizer: Tokenizer,
        prompt: list[int],
        config: Sampling,
        rng: Random,
        truncate: TruncateFn,
    ) -> Iterator[int]:
        """Yield the tokens that `generate` would yield without a KV cache."""
        self.unverified_logits = []
        yielded_count = 0
        if self.uses_cache:
            try:
                tokens = generate(self, tokenizer, prompt, config, copy(rng), truncate)
                while chunk := list(islice(tokens, VERIFY_INTERVAL_TOKENS)):
                    self.verify_logits()
                    yield from chunk
                    yielded_count += len(chunk)
                return
            except Exception:  # an error that the cache did not cause is raised again below
                self.uses_cache = False
                self.unverified_logits = []
        tokens = generate(self, tokenizer, prompt, config, rng, truncate)
        yield from islice(tokens, yielded_count, None)
