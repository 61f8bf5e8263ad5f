"""Writing a Llama as a GGUF file for llama.cpp."""

from pathlib import Path

import gguf
from gguf import GGMLQuantizationType, LlamaFileType, TokenType
from torch import Tensor

from .. import UserError
from ..checkpoint import Checkpoint
from ..config import ModelConfig
from ..settings import Sampling
from .hf_tokenizer import GPT2_PATTERN, PAD_BYTE, SMOLLM_PATTERN, get_chat_template
from .llama import convert_to_hf_state_dict
from .merges import compute_merges, encode_byte_level

Q8_BLOCK_SIZE = 32  # the number of weights that share one scale in Q8_0
# llama.cpp selects a pre-tokenization pattern by name.
PRE_TOKENIZER_NAMES = {
    GPT2_PATTERN: "gpt-2",
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+""": "gpt-2",
    SMOLLM_PATTERN: "smollm",
    # The pattern of a vocabulary trained with --vocab-size.
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+": "qwen35",
}
# Without a template, llama.cpp wraps each message in ChatML markers that a base model has never
# seen. This template renders only the last user message, so the model continues it.
PASS_THROUGH_TEMPLATE = (
    "{{ (messages | selectattr('role', 'equalto', 'user') | list | last).content }}"
)


def write_gguf(path: Path, checkpoint: Checkpoint, quantize: bool, model_card: str) -> None:
    """Write matrices as Q8_0 if `quantize`, else as float16. Check `find_llama_mismatch` first."""
    config = checkpoint.model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("MicroLM")
    writer.add_description(model_card)
    writer.add_file_type(LlamaFileType.MOSTLY_Q8_0 if quantize else LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_architecture(writer, config)
    add_sampling_defaults(writer)
    add_tokenizer(writer, checkpoint)
    add_weights(writer, config, convert_to_hf_state_dict(checkpoint.model), quantize)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def add_architecture(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_head_count)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)


def add_sampling_defaults(writer: gguf.GGUFWriter) -> None:
    """Store generate.py's defaults. llama.cpp's own enable top-k, top-p and min-p."""
    writer.add_sampling_temp(Sampling.temperature)
    writer.add_sampling_top_k(Sampling.top_k)
    writer.add_sampling_top_p(Sampling.top_p)
    writer.add_sampling_min_p(Sampling.min_p)
    writer.add_sampling_penalty_repeat(Sampling.repetition_penalty)


def add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer = checkpoint.tokenizer
    if tokenizer.pattern not in PRE_TOKENIZER_NAMES:
        raise UserError(
            f"llama.cpp has no pre-tokenizer for the pattern {tokenizer.pattern!r}. "
            "Use --format hf."
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZER_NAMES[tokenizer.pattern])

    added_ids = set(tokenizer.added_tokens.values())
    token_texts, token_types = [], []
    for token_id, piece in enumerate(tokenizer.pieces):
        if token_id in added_ids:
            token_texts.append(piece.decode())
            token_types.append(TokenType.USER_DEFINED)
        elif piece:
            token_texts.append(encode_byte_level(piece))
            token_types.append(TokenType.NORMAL)
        else:
            token_texts.append(tokenizer.special_token_names.get(token_id, f"[PAD{token_id}]"))
            token_types.append(TokenType.CONTROL)
    writer.add_token_list(token_texts)
    writer.add_token_types(token_types)
    # llama.cpp requires a merge, so a vocabulary of single bytes gets one that no text contains.
    merges = compute_merges(tokenizer) or [[encode_byte_level(PAD_BYTE)] * 2]
    writer.add_token_merges([" ".join(pair) for pair in merges])

    # llama.cpp stops at the end-of-sequence, end-of-turn and end-of-message tokens.
    eos_setters = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    if len(tokenizer.eos_token_ids) > len(eos_setters):
        raise UserError(
            f"The model has eos_token_ids={list(tokenizer.eos_token_ids)}, but GGUF stores at most "
            f"{len(eos_setters)}. Use --format hf."
        )
    for set_token_id, token_id in zip(eos_setters, tokenizer.eos_token_ids, strict=False):
        set_token_id(token_id)
    writer.add_bos_token_id(tokenizer.bos_token_id)
    # Not every GGUF reader implements Jinja's `generation` tag, which the assistant mask needs.
    template = get_chat_template(tokenizer, checkpoint.metadata.chats, assistant_mask=False)
    writer.add_add_bos_token(checkpoint.metadata.has_endings and not template)
    writer.add_chat_template(template or PASS_THROUGH_TEMPLATE)


def add_weights(
    writer: gguf.GGUFWriter, config: ModelConfig, hf_weights: dict[str, Tensor], quantize: bool
) -> None:
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for hf_name, weight in hf_weights.items():
        if "q_proj" in hf_name or "k_proj" in hf_name:
            # Our RoPE pairs rows i and i + head_dim / 2 of a head. llama.cpp pairs adjacent rows.
            half_heads = weight.unflatten(0, (-1, 2, config.head_width // 2))
            weight = half_heads.transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            tensor_type = GGMLQuantizationType.F32
        elif quantize and weight.shape[-1] % Q8_BLOCK_SIZE == 0:
            tensor_type = GGMLQuantizationType.Q8_0
        else:
            tensor_type = GGMLQuantizationType.F16
        gguf_name = name_map.get_name(hf_name, try_suffixes=[".weight"])
        assert gguf_name is not None
        data = gguf.quantize(weight.numpy(), tensor_type)
        writer.add_tensor(gguf_name, data, raw_dtype=tensor_type)
