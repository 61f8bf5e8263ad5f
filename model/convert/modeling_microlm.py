"""A `transformers` wrapper for any MicroLM model. An export of a non-Llama includes this file.

MicroLM never imports it. The wrapped model maps token IDs to logits and has no attention mask, so
the wrapper removes the padding before it calls the model.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from ..config import ModelConfig
from ..factory import build_model
from ..kv_cache import KVCache

# Maps a sequence's token IDs to the length of its context window and that window's KV cache.
# Because the key is the content, beam search can reorder and duplicate sequences freely.
DecodingStates = dict[tuple[int, ...], tuple[int, KVCache]]
HEAD_TOLERANCE = 0.02  # a relative error, several times the rounding of bfloat16


def build_mask(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Return a boolean mask (B, T) that is False for padding."""
    if attention_mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    return attention_mask.bool()


class MicroLMConfig(PreTrainedConfig):
    model_type = "microlm"


class MicroLMForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = MicroLMConfig
    supports_gradient_checkpointing = True

    def __init__(self, config: MicroLMConfig) -> None:
        super().__init__(config)
        # `from_pretrained` builds on the meta device, in the requested dtype. Tensors that are not
        # stored, such as RoPE's table, need their real values, computed in float32.
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        with torch.device("cpu"):
            self.model = build_model(ModelConfig(**config.model_config)).to(dtype)
        torch.set_default_dtype(dtype)
        self.computed_buffers = {
            module: dict(module.named_buffers(recurse=False)) for module in self.model.modules()
        }
        self._tied_weights_keys = config.tied_weights
        self.gradient_checkpointing = False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Restore the non-persistent buffers, which `from_pretrained` leaves uninitialized."""
        for name, value in self.computed_buffers.get(module, {}).items():
            if name in module._non_persistent_buffers_set:
                module.get_buffer(name).copy_(value)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.token_embedding

    def get_output_embeddings(self) -> nn.Module | None:
        return getattr(self.model, "lm_head", None)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoding_states: DecodingStates | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Return logits (B, T, V), or (B, 1, V) if `generate` passes `decoding_states`."""
        if decoding_states is None:
            logits = self.run_without_padding(self.model, input_ids, attention_mask)
        else:
            logits = self.compute_next_logits(input_ids, attention_mask, decoding_states)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def run_without_padding(
        self, function: Callable[[Tensor], Tensor], input_ids: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        """Call `function` with each row's padding moved to its end, where a causal model's other
        positions ignore it. Return the result (B, T, *) in the original order."""
        mask = build_mask(input_ids, attention_mask)
        length = max(1, int(mask.sum(dim=1).max()))
        context_length = self.model.config.context_length
        if length > context_length:
            raise ValueError(f"input_ids has {length} tokens, but context_length={context_length}.")
        block_count = self.model.config.layers if self.gradient_checkpointing else 0
        self.model.recomputed_blocks = block_count  # type: ignore[assignment]
        order = (~mask).argsort(dim=1, stable=True)
        output = function(input_ids.gather(1, order)[:, :length])
        output = F.pad(output, (0, 0, 0, input_ids.shape[1] - length))
        return output.take_along_dim(order.argsort(dim=1)[..., None], dim=1)

    @property
    def base_model(self) -> Any:
        """The model without its head. TRL calls it, and applies the head's weight itself."""

        def run(input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
            states = self.run_without_padding(self.compute_hidden_states, input_ids, attention_mask)
            return BaseModelOutput(last_hidden_state=states)  # type: ignore[arg-type]

        return run

    def compute_hidden_states(self, tokens: Tensor) -> Tensor:
        """Return the head's input (B, T, C), if the logits are a plain linear function of it."""
        head = self.model.lm_head
        head_calls = []
        with head.register_forward_hook(lambda _, args, output: head_calls.append((*args, output))):
            logits = self.model(tokens)
        if head_calls and head_calls[-1][-1] is logits:
            hidden_states = head_calls[-1][0]
            linear_logits = hidden_states[:, -1] @ head.weight.T
            if head.bias is not None:
                linear_logits = linear_logits + head.bias
            if (linear_logits - logits[:, -1]).norm() <= HEAD_TOLERANCE * linear_logits.norm():
                return hidden_states
        raise ValueError("This model's logits are not lm_head.weight times a hidden state.")

    def compute_next_logits(
        self, input_ids: Tensor, attention_mask: Tensor | None, decoding_states: DecodingStates
    ) -> Tensor:
        """Run one decoding step for each sequence, and update `decoding_states` in place."""
        context_length = self.model.config.context_length
        previous_states = dict(decoding_states)
        decoding_states.clear()
        next_logits = []
        for row, row_mask in zip(input_ids, build_mask(input_ids, attention_mask), strict=True):
            tokens = row[row_mask]
            key = tuple(tokens.tolist())
            window_length, cache = previous_states.get(key[:-1], (len(key) - 1, KVCache()))
            window_length += 1
            if window_length > context_length:  # as in MicroLM, keep the latest half of a context
                window_length, cache = max(1, context_length // 2), KVCache()
            window = tokens[None, -window_length:]
            if self.config.modified_code:  # modified code may compute other logits with a KV cache
                logits = self.model(window)
            else:
                cache = copy(cache)  # another beam may extend the same prefix
                cache.layers = dict(cache.layers)
                logits = self.model(window[:, cache.length :], cache)
            decoding_states[key] = (window_length, cache)
            next_logits.append(logits[:, -1:])
        return torch.cat(next_logits)

    def prepare_inputs_for_generation(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoding_states: DecodingStates | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        return {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "decoding_states": decoding_states,
        }

    def generate(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Generate with MicroLM's KV cache in place of that of `transformers`."""
        kwargs.update(use_cache=False, decoding_states={})
        return super().generate(*args, **kwargs)  # type: ignore[misc]
