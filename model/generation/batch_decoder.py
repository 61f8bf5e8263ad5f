"""Batched decoding: `sampling.generate` for many sequences, with one read of the weights a step."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..fast.fused_model import FusedModel, StaticKVCache
from ..sampling import apply_repetition_penalty, build_seen_mask, sample
from ..settings import Sampling
from ..tokenizer import Tokenizer, count_common_prefix
from .logits_processors import RequiredWordsProcessor
from .sequence import SequenceState

# Not cuDNN's attention: it builds a plan for each length, which takes longer than a whole sequence.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PREFILL_CHUNK_TOKENS = 1024  # bounds the activation memory of a long prompt
MIN_CACHE_CAPACITY = 128


@dataclass
class BatchSlot:
    """An unfinished sequence in the batch."""

    sequence: SequenceState
    window: list[int]  # the tokens that the model attends to
    required_words: RequiredWordsProcessor


class BatchDecoder:
    """Decodes up to `batch_size` sequences. Row i of each tensor belongs to the i-th slot."""

    steps_per_sync = 1  # decode steps between reads of the tokens from the device

    @torch.inference_mode()
    def __init__(self, model: FusedModel, tokenizer: Tokenizer, batch_size: int) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.batch_size = batch_size
        self.context_length = model.config.context_length
        embedding, vocab_size = model.embedding, len(model.embedding)
        self.cache = StaticKVCache(model.config, batch_size, 0, embedding)
        # Prefix caching, at batch size 1: the window, whose tokens are all cached but the last.
        self.cached_tokens: list[int] = []
        self.next_input_ids = embedding.new_zeros(batch_size, 1, dtype=torch.long)
        self.uniform_samples = embedding.new_ones(batch_size, 1, dtype=torch.float32)
        self.seen_mask = embedding.new_zeros(batch_size, vocab_size, dtype=torch.bool)
        self.logit_bias = embedding.new_zeros(batch_size, vocab_size, dtype=torch.float32)

    @torch.inference_mode()
    def generate(
        self, sequences: list[SequenceState], config: Sampling
    ) -> Iterator[tuple[SequenceState, int]]:
        """Yield (sequence, token). The caller appends the token, which may finish the sequence."""
        slots = []
        for index, sequence in enumerate(sequences):
            window = sequence.truncate(sequence.prompt, self.context_length)
            required_words = RequiredWordsProcessor(self.tokenizer, config)
            slots.append(BatchSlot(sequence, window, required_words))
            self.seen_mask[index].copy_(build_seen_mask(sequence.prompt, self.tokenizer)[0])
        self.prefill(0, [slot.window for slot in slots])

        remaining_tokens = config.max_tokens
        max_steps = 1 if config.words else self.steps_per_sync  # the bias changes at every token
        while slots and remaining_tokens:
            max_length = max(len(slot.window) for slot in slots)
            step_count = min(max_steps, remaining_tokens, self.context_length + 1 - max_length)
            remaining_tokens -= step_count
            new_tokens = self.decode_n_tokens(slots, config, step_count, max_length)
            for slot, tokens in zip(slots, new_tokens, strict=True):
                for token in tokens:
                    slot.window.append(token)
                    yield slot.sequence, token
                    if slot.sequence.is_finished:
                        break
                    slot.required_words.update_state(token)

            for index, slot in reversed(list(enumerate(slots))):
                if slot.sequence.is_finished:  # the last slot replaces it: slots stay contiguous
                    self.move_slot(len(slots) - 1, index)
                    slots[index] = slots[-1]
                    slots.pop()
                elif remaining_tokens and len(slot.window) > self.context_length:
                    slot.window = slot.sequence.truncate(slot.window, self.context_length)
                    self.prefill(index, [slot.window])

    @torch.inference_mode()
    @sdpa_kernel(ATTENTION_BACKENDS)
    def compute_next_logits(self, window: list[int]) -> Tensor:
        """Return the logits (V,) of the token after `window`. The batch size must be 1."""
        self.prefill(0, [window[:]])
        hidden_states = self.model.compute_hidden_states(
            self.next_input_ids, self.cache, slice(1), len(window)
        )
        return self.model.compute_logits(hidden_states)[0, 0].float()

    @sdpa_kernel(ATTENTION_BACKENDS)
    def prefill(self, first_index: int, windows: list[list[int]]) -> None:
        """Cache all but the last token of each window, in the slots from `first_index` on.

        At batch size 1, the prefix shared with the previous window is reused, as in a chat.
        """
        batch_slice = slice(first_index, first_index + len(windows))
        prefixes = [window[:-1] for window in windows]
        max_length = max(map(len, prefixes))
        reused_count = count_common_prefix(self.cached_tokens[:-1], prefixes[0])
        self.cached_tokens = self.cached_tokens[:reused_count]  # stays valid after a Ctrl-C
        self.reserve_cache(max_length + 1)
        self.cache.lengths[batch_slice] = reused_count

        # Right padding is harmless: its keys are overwritten before any token attends to them.
        new_tensor = self.next_input_ids.new_tensor
        padded = new_tensor([prefix + [0] * (max_length - len(prefix)) for prefix in prefixes])
        chunk_length = max(1, PREFILL_CHUNK_TOKENS // len(windows))
        for start in range(reused_count, max_length, chunk_length):
            end = min(start + chunk_length, max_length)
            self.model.compute_hidden_states(padded[:, start:end], self.cache, batch_slice, end)
        self.cache.lengths[batch_slice] = new_tensor([len(prefix) for prefix in prefixes])
        self.next_input_ids[batch_slice] = new_tensor([window[-1:] for window in windows])
        self.cached_tokens = windows[0] if self.batch_size == 1 else []

    def reserve_cache(self, kv_length: int) -> None:
        """Grow the cache to at least `kv_length`. A full-context cache could waste gigabytes."""
        old_cache, old_capacity = self.cache, len(self.cache.positions)
        if kv_length > old_capacity:
            power_of_two = 1 << (kv_length - 1).bit_length()
            capacity = min(self.context_length, max(MIN_CACHE_CAPACITY, power_of_two))
            cache = StaticKVCache(
                self.model.config, self.batch_size, capacity, self.model.embedding
            )
            cache.keys_values[:, :, :, :old_capacity] = old_cache.keys_values
            cache.lengths = old_cache.lengths
            self.cache = cache

    @sdpa_kernel(ATTENTION_BACKENDS)
    def decode_n_tokens(
        self, slots: list[BatchSlot], config: Sampling, step_count: int, max_length: int
    ) -> list[list[int]]:
        """Run `step_count` decode steps, and return each slot's new tokens."""
        kv_length = max_length + step_count - 1
        self.reserve_cache(kv_length)
        if config.words:
            zeros = torch.zeros(1, self.logit_bias.shape[1])
            biases = [slot.required_words.apply_bias(zeros) for slot in slots]
            self.logit_bias[: len(slots)].copy_(torch.cat(biases))
        samples = [[1 - slot.sequence.rng.random() for _ in range(step_count)] for slot in slots]
        tokens = []
        for step_samples in self.uniform_samples.new_tensor(samples).split(1, dim=1):
            self.uniform_samples[: len(slots)] = step_samples
            self.decode_one_token(len(slots), config, kv_length)
            tokens.append(self.next_input_ids[: len(slots)].clone())
        return torch.cat(tokens, dim=1).tolist()

    def decode_one_token(self, slot_count: int, config: Sampling, kv_length: int) -> None:
        """Run the model on `next_input_ids`, and replace them with the sampled tokens."""
        input_ids, seen_mask = self.next_input_ids[:slot_count], self.seen_mask[:slot_count]
        hidden_states = self.model.compute_hidden_states(
            input_ids, self.cache, slice(slot_count), kv_length
        )
        logits = self.model.compute_logits(hidden_states)[:, 0].float()
        logits = apply_repetition_penalty(logits, seen_mask, config.repetition_penalty)
        if config.words:
            logits = logits + self.logit_bias[:slot_count]
        input_ids.copy_(sample(logits, config, self.uniform_samples[:slot_count]))
        seen_mask.scatter_(1, input_ids, True)

    def move_slot(self, source: int, target: int) -> None:
        if source != target:
            keys_values = self.cache.keys_values.transpose(0, 1)
            for tensor in (keys_values, self.cache.lengths, self.next_input_ids, self.seen_mask):
                tensor[target] = tensor[source]


class CUDAGraphDecoder(BatchDecoder):
    """A decode step is over a hundred small kernels, which take longer to launch than to run.

    A CUDA graph captures the launches once and replays them with a single call. It needs no
    compiler, only static shapes and addresses.
    """

    steps_per_sync = 16  # the GPU does not wait for Python between these
    KV_LENGTH_MULTIPLE = 64  # one graph serves this many sequence lengths

    def __init__(self, model: FusedModel, tokenizer: Tokenizer, batch_size: int) -> None:
        super().__init__(model, tokenizer, batch_size)
        self.stream = torch.cuda.Stream()
        self.captured_with: tuple[StaticKVCache, Sampling] | None = None

    def decode_n_tokens(
        self, slots: list[BatchSlot], config: Sampling, step_count: int, max_length: int
    ) -> list[list[int]]:
        # A graph advances every row, so reset the idle rows before they overrun the cache.
        self.cache.lengths[len(slots) :] = 0
        return super().decode_n_tokens(slots, config, step_count, max_length)

    def decode_one_token(self, slot_count: int, config: Sampling, kv_length: int) -> None:
        if self.captured_with != (self.cache, config):
            self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
            self.memory_pool = torch.cuda.graph_pool_handle()
            self.captured_with = self.cache, config
        kv_length = min(kv_length + -kv_length % self.KV_LENGTH_MULTIPLE, self.context_length)
        if kv_length in self.graphs:
            self.graphs[kv_length].replay()
            return
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            # The real step, which is also the warmup that a capture needs.
            super().decode_one_token(self.batch_size, config, kv_length)
            try:
                # "relaxed", because Python may free an old graph during the capture.
                graph.capture_begin(self.memory_pool, "relaxed")
                super().decode_one_token(self.batch_size, config, kv_length)  # captured, not run
            finally:  # also after Ctrl-C, or the stream would stay in capture mode
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.graphs[kv_length] = graph
