"""Chat templates with the peculiarities of published ones, for the vocabulary in llamas.py."""

import json
from functools import cache
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from model.chat_template import build_default_template
from model.convert.hf_tokenizer import read_vocabulary
from model.tokenizer import Tokenizer
from tests.model.llamas import SPECIAL_TOKENS, write_llama

SPECIAL_TOKENS_MAP = {
    "bos_token": SPECIAL_TOKENS[0],
    "eos_token": SPECIAL_TOKENS[2],
    "pad_token": SPECIAL_TOKENS[1],
}
HEADER = "{{ '<|im_start|>' + m.role + '\\n' }}"
CLOSING = "{{ '<|im_end|>' }}"
NEWLINE = "{{ '\\n' }}"


def build_template(preamble="", header=HEADER, content="m.content", closing=CLOSING, gap=NEWLINE):
    """The `generation` block lets `transformers` compute the expected loss mask."""
    turn = "{{ " + content + " }}" + closing
    marked_turn = (
        "{% if m.role == 'assistant' %}{% generation %}" + turn + "{% endgeneration %}"
        "{% else %}" + turn + "{% endif %}"
    )
    return (
        preamble + "{% for m in messages %}" + header + marked_turn + gap + "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


TEMPLATES = {
    "default": None,
    "chatml": build_template(),
    "default_system_prompt": build_template(
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>"
        + NEWLINE
        + "{% endif %}"
    ),
    "trim": build_template(content="m.content | trim"),
    "header_ends_in_space": build_template(header="{{ m.role + ': ' }}", gap=""),
    "space_before_eos": build_template(closing="{{ ' ' + eos_token }}"),
    "bos_and_pad_tokens": build_template("{{ bos_token + pad_token }}"),
    "tools_and_date": build_template(
        "{% if tools is not none %}Use tools.{% endif %}{{ strftime_now('%%') }}<|im_end|>"
    ),
    "tojson": build_template(content="m.content if m.role == 'assistant' else m.content | tojson"),
    "lowercase": build_template(content="m.content | lower"),
    "reasoning_removed": build_template(content="m.content.split('</think>')[-1]"),
    "other_eos_in_last_turn": build_template(
        closing="{{ '<|endoftext|>' if loop.last else '<|im_end|>' }}"
    ),
    "last_turns_rewritten": build_template(
        header=HEADER + "{% if m.role == 'user' and loop.revindex <= 2 %}Be brief. {% endif %}"
    ),
    "only_replies_closed": build_template(
        header="", closing="{% if m.role == 'assistant' %}<|im_end|>{% endif %}", gap=""
    ),
}


@cache
def load_base_tokenizers():
    with TemporaryDirectory() as directory:
        write_llama(directory)
        reference = AutoTokenizer.from_pretrained(directory, **SPECIAL_TOKENS_MAP)
        return json.loads(read_vocabulary(directory)), reference


@cache
def build_tokenizer(template):
    stored, _ = load_base_tokenizers()
    changes = {
        "chat_template": template,
        "template_variables": SPECIAL_TOKENS_MAP,
        "eos_token_ids": [0, 2],
    }
    return Tokenizer(json.dumps(stored | changes))


def apply_reference_template(template, messages, **options):
    _, reference = load_base_tokenizers()
    template = template or build_default_template(SPECIAL_TOKENS)
    return reference.apply_chat_template(messages, chat_template=template, **options)
