"""Small random Llamas in SmolLM2's format, built with `transformers` and `tokenizers` alone."""

import json
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = """{% if messages[0].role != 'system' %}
<|im_start|>system
Be kind.<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
TEXT = "The cat's 12 hats!!  3 ²\n\n  the   user and the assistant said, “that's it”... été\t\n"
VOCAB_SIZE = 320


@cache
def train_tokenizer_json():
    """Digits are isolated, special tokens come first, and the bytes 04, F1 and FF have no ID."""
    bpe = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = [letter for letter in pre_tokenizers.ByteLevel.alphabet() if letter not in "Ąñÿ"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 4,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    bpe.train_from_iterator([TEXT], trainer)
    return bpe.to_str()


def write_llama(
    directory, template=CHATML, max_shard_size="1GB", dtype=torch.float32, **config_overrides
):
    """The embedding has more rows than the tokenizer has tokens, as in many pretrained models."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(train_tokenizer_json()),
        eos_token=SPECIAL_TOKENS[2 if template else 0],
        chat_template=template,
    )
    tokenizer.save_pretrained(directory)
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "rope_theta": 500.0,
        "rms_norm_eps": 1e-2,
        "initializer_range": 0.3,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    llama = LlamaForCausalLM(LlamaConfig(**settings | config_overrides))
    for weight in llama.parameters():
        if weight.ndim == 1:
            weight.data.normal_(1, 0.2)
    llama.to(dtype).save_pretrained(directory, max_shard_size=max_shard_size)
    return directory


def edit_json(path, change):
    """`change` is a dict of entries to set, or a function that mutates the file's contents."""
    contents = json.loads(path.read_text("utf-8"))
    if callable(change):
        change(contents)
    else:
        contents.update(change)
    path.write_text(json.dumps(contents), "utf-8")


def build_messages(*texts):
    """Return messages whose roles alternate, starting with the user."""
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
