"""Autoregressive sampling: compute the next token's logits, sample a token, and feed it back."""

from collections.abc import Callable, Iterator
from random import Random

import torch
from torch import Tensor

from .factory import Model
from .generation.logits_processors import RequiredWordsProcessor
from .kv_cache import KVCache
from .settings import Sampling
from .tokenizer import Tokenizer

MIN_TEMPERATURE = 1e-5  # a lower one would overflow the logits, so it means greedy decoding
TruncateFn = Callable[[list[int], int], list[int]]  # like `truncate_to_context`


@torch.no_grad()
def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: list[int],
    config: Sampling,
    rng: Random,
    truncate: TruncateFn | None = None,
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`, up to and including an end-of-sequence (EOS) token."""
    device, context_length = next(model.parameters()).device, model.config.context_length
    truncate = truncate or truncate_to_context  # a chat passes one that keeps its system prompt
    seen_mask = build_seen_mask(prompt, tokenizer).to(device)  # for the repetition penalty
    required_words = RequiredWordsProcessor(tokenizer, config)  # a no-op without `config.words`
    window = truncate(prompt, context_length)  # the tokens that the model attends to
    input_ids, cache = window, KVCache()  # prefill: the first step processes the whole window

    for _ in range(config.max_tokens):
        logits = model(torch.tensor([input_ids], device=device), cache)[:, -1].float()  # (1, V)
        logits = apply_repetition_penalty(logits, seen_mask, config.repetition_penalty)
        logits = required_words.apply_bias(logits)
        uniform_sample = torch.tensor([[1 - rng.random()]], device=device)  # in (0, 1]
        token = int(sample(logits, config, uniform_sample))
        yield token
        if token in tokenizer.eos_token_ids and config.stop_at_end:
            return

        seen_mask[0, token] = True
        required_words.update_state(token)
        window = window + [token]
        input_ids = [token]  # decode: the KV cache holds every token but the new one
        if len(window) > context_length:
            window = truncate(window, context_length)
            input_ids, cache = window, KVCache()


def truncate_to_context(tokens: list[int], context_length: int) -> list[int]:
    """Return a copy of `tokens` if they fit in the context, else the last half of a context.

    Truncation moves every token to a new position, which invalidates the KV cache. Dropping only
    the oldest token would need a prefill at every step; dropping half makes that rare.
    """
    if len(tokens) <= context_length:
        return tokens[:]
    return tokens[-max(1, context_length // 2) :]


def sample(logits: Tensor, config: Sampling, uniform_samples: Tensor) -> Tensor:
    """Sample tokens (B, 1) from logits (B, V), given `uniform_samples` (B, 1) in (0, 1]."""
    if config.temperature < MIN_TEMPERATURE:
        return logits.max(dim=-1, keepdim=True).indices
    probs, token_ids = logits_to_probs(logits, config)
    # Inverse transform sampling: find where each uniform sample falls in the cumulative sum.
    cumulative = probs.cumsum(dim=-1)
    indices = torch.searchsorted(cumulative, uniform_samples * cumulative[:, -1:])
    indices = indices.clamp_(max=cumulative.shape[-1] - 1)
    return indices if token_ids is None else token_ids.gather(-1, indices)


def logits_to_probs(logits: Tensor, config: Sampling) -> tuple[Tensor, Tensor | None]:
    """Apply temperature, top-k, top-p and min-p to logits (B, V), as `transformers` does.

    Return the unnormalized probabilities (B, K) of K candidates, zero where a filter has removed
    one, and their token IDs (B, K). Only top-k and top-p need a sort, which is slow. Without them
    the IDs are None, and the probabilities are those of all V tokens, in order.
    """
    token_ids = None
    if 0 < config.top_k < logits.shape[-1]:
        logits, token_ids = logits.topk(config.top_k)
    probs = (logits / config.temperature).softmax(dim=-1)

    if config.top_p < 1:
        if token_ids is None:
            probs, token_ids = probs.topk(count_top_p_candidates(probs, config.top_p))
        # Nucleus sampling: keep the most probable tokens until they sum to top_p, at least one.
        is_outside_nucleus = probs.cumsum(dim=-1) - probs >= config.top_p
        is_outside_nucleus[:, 0].zero_()
        probs = probs.masked_fill(is_outside_nucleus, 0)

    if config.min_p > 0:
        is_below_min_p = probs < config.min_p * probs.amax(dim=-1, keepdim=True)
        probs = probs.masked_fill(is_below_min_p, 0)
    return probs, token_ids


def count_top_p_candidates(probs: Tensor, top_p: float) -> int:
    """Return an upper bound on the tokens that top-p keeps, so that only those need sorting.

    Take the tokens whose probability is below (1 - top_p) / V. There are at most V, so together
    they have less than 1 - top_p, and the others reach top_p without them.
    """
    vocab_size = probs.shape[-1]
    if not probs.is_cpu:  # on a GPU, a full sort is faster than synchronizing to read a count
        return vocab_size
    return max(1, int((probs >= (1 - top_p) / vocab_size).sum(dim=-1).max()))


def apply_repetition_penalty(logits: Tensor, seen_mask: Tensor, penalty: float) -> Tensor:
    """Lower the logits (B, V) at `seen_mask`: divide positive ones, multiply negative ones."""
    if penalty == 1:
        return logits
    penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
    return torch.where(seen_mask, penalized, logits)


def build_seen_mask(prompt: list[int], tokenizer: Tokenizer) -> Tensor:
    """Return a mask (1, V) of the prompt's tokens, except EOS: a penalty must not delay the end."""
    seen_mask = torch.zeros(1, len(tokenizer.pieces), dtype=torch.bool)
    seen_mask[0, prompt] = True
    seen_mask[0, list(tokenizer.eos_token_ids)] = False
    return seen_mask
