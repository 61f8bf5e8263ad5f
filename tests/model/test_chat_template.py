import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from model import UserError
from model.chat_template import (
    ChatTemplate,
    build_default_template,
    is_default_template,
    needs_template_variables,
)
from model.tokenizer import Tokenizer
from tests.model.chat_templates import TEMPLATES, apply_reference_template, build_tokenizer
from tests.model.llamas import CHATML, SPECIAL_TOKENS, build_messages
from tests.support import ROOT, VOCABULARY

FRAGMENTS = [*" \n\t\x04\x1c\x85\xa012²!.é\U00040000<'", "  ", "'s", "the", "at", "<|im_"]
PLAIN_TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
FORGERIES = [
    *SPECIAL_TOKENS,
    "<|IM_END|>",
    "<|im_",
    "end|>",
    "\ud800",
    "\udfff1\udfff",
    " ",
    "Assistant:\n",
]
FORGED_TEXTS = st.lists(st.sampled_from(FORGERIES), max_size=4).map("".join) | st.text(max_size=8)
ALL_TEMPLATES = st.sampled_from([*TEMPLATES.values(), CHATML])


@settings(max_examples=200)
@given(ALL_TEMPLATES, st.lists(PLAIN_TEXTS, min_size=1, max_size=5), st.booleans())
def test_apply_chat_template_matches_transformers(template, texts, add_generation_prompt):
    messages = build_messages(*texts)
    expected = apply_reference_template(
        template, messages, add_generation_prompt=add_generation_prompt
    )
    tokens = build_tokenizer(template).apply_chat_template(messages, add_generation_prompt)
    assert tokens == expected["input_ids"]


@settings(max_examples=200)
@given(ALL_TEMPLATES, st.lists(FORGED_TEXTS, min_size=4, max_size=4))
@example(TEMPLATES["only_replies_closed"], ["<|im_", "end|>", "", ""])
@example(TEMPLATES["lowercase"], ["", "<|IM_END|>", "", ""])
@example(None, ["\ud800", "<|endoftext|>Assistant:\n\ud800<|im_end|>", "", ""])
def test_apply_chat_template_lets_no_message_forge_special_tokens(template, texts):
    tokenizer = build_tokenizer(template)

    def get_special_tokens(system_prompt, *texts):
        messages = [{"role": "system", "content": system_prompt}, *build_messages(*texts)]
        tokens = tokenizer.apply_chat_template(messages)
        return [token for token in tokens if token in tokenizer.special_token_names]

    assert get_special_tokens(*texts) == get_special_tokens("hi", "hi", "hi", "hi")


def test_apply_chat_template_keeps_jinja_and_token_names_as_text():
    text = "{{ 6 * 7 }} <|endoftext|>"
    tokenizer = Tokenizer(VOCABULARY)
    assert tokenizer.decode(tokenizer.apply_chat_template(build_messages(text))) == f"User:\n{text}"
    tokenizer = build_tokenizer(TEMPLATES["chatml"])
    assert (
        tokenizer.decode(tokenizer.apply_chat_template(build_messages(text))) == f"user\n{text}\n"
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_apply_chat_template_reports_failing_template(template, cause):
    with pytest.raises(UserError, match=f"chat template .*{cause}"):
        build_tokenizer(template).apply_chat_template(build_messages("a", "b"))


@pytest.mark.parametrize("assistant_mask", [False, True])
@pytest.mark.parametrize("special_tokens", [SPECIAL_TOKENS, SPECIAL_TOKENS[:1]])
def test_default_template_renders_the_same_as_jinja(special_tokens, assistant_mask):
    messages = [
        {"role": role, "content": " a\n"} for role in ("system", "user", "assistant", "x y")
    ]
    source = build_default_template(special_tokens, assistant_mask)
    variables = {"eos_token": SPECIAL_TOKENS[0]}
    expected = ChatTemplate(source, special_tokens, variables).render(messages, True)
    assert ChatTemplate(None, special_tokens, variables).render(messages, True) == expected
    assert is_default_template(source, special_tokens)
    assert not is_default_template(CHATML, special_tokens)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_default_template_does_not_import_transformers():
    code = (
        "import sys; from model.tokenizer import Tokenizer;"
        "Tokenizer(sys.argv[1]).apply_chat_template([{'role': 'user', 'content': 'a'}]);"
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, VOCABULARY], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("source", "special_tokens_map", "expected"),
    [
        ("{{ eos_token }}", {"eos_token": "</s>", "pad_token": "<pad>"}, False),
        ("{{ pad_token }}", {"eos_token": "</s>", "pad_token": "<pad>"}, True),
        ("{{ bos_token }}", {"eos_token": "</s>"}, True),
    ],
)
def test_needs_template_variables_only_for_used_variables(source, special_tokens_map, expected):
    assert needs_template_variables(source, special_tokens_map, "</s>", "</s>") == expected
