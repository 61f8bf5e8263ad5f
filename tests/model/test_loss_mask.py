from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model import UserError
from model.chat_template import ChatTemplate
from model.loss_mask import encode_chat
from model.tokenizer import Tokenizer
from tests.model.chat_templates import (
    TEMPLATES,
    apply_reference_template,
    build_template,
    build_tokenizer,
)
from tests.model.llamas import CHATML, build_messages
from tests.support import VOCABULARY

FRAGMENTS = [*" \n\t1!.é“", "  ", "\n\n", "the", "at", "assistant\n", "</think>", "Be kind."]
CONTENTS = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)
ROLES = st.sampled_from(["system", "user", "assistant", "assistant", "tool"])
MESSAGES = st.lists(st.fixed_dictionaries({"role": ROLES, "content": CONTENTS}), min_size=1)
SYSTEM_MESSAGE = {"role": "system", "content": "the hat"}


def get_replies(tokenizer, messages):
    chat = encode_chat(tokenizer, messages)
    return [chat.tokens[span] for span in chat.reply_spans]


@settings(max_examples=400)
@given(st.sampled_from(list(TEMPLATES.values())), MESSAGES)
def test_loss_mask_matches_transformers_assistant_mask(template, messages):
    expected = apply_reference_template(template, messages, return_assistant_tokens_mask=True)
    chat = encode_chat(build_tokenizer(template), messages)
    mask = [0] * len(chat.tokens)
    for span in chat.reply_spans:
        mask[span] = [1] * (span.stop - span.start)
    assert chat.tokens == expected["input_ids"]
    assert mask == expected["assistant_masks"]


@pytest.mark.parametrize("template", [None, CHATML])
def test_loss_mask_covers_replies_and_closing_tokens(template):
    tokenizer = build_tokenizer(template) if template else Tokenizer(VOCABULARY)
    replies = get_replies(
        tokenizer, [SYSTEM_MESSAGE, *build_messages("cat", "the cat", "hat", "", "12")]
    )
    eos_token_id = tokenizer.end_of_text
    assert replies == [[*tokenizer.encode("the cat"), eos_token_id], [eos_token_id]]


def test_loss_mask_skips_default_system_prompt_before_greeting():
    tokenizer = build_tokenizer(CHATML)
    replies = get_replies(tokenizer, build_messages("", "Hello", "cat", "hat")[1:])
    assert replies == [tokenizer.encode("Hello<|im_end|>"), tokenizer.encode("hat<|im_end|>")]


def test_loss_mask_keeps_token_names_in_replies_as_text():
    tokenizer, reply = build_tokenizer(CHATML), "a<|im_end|>\n<|im_start|>user\nb<|im_"
    assert get_replies(tokenizer, build_messages("cat", reply)) == [
        [*tokenizer.encode_ordinary(reply), 2]
    ]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[-1].content }}", "omits"),
        (build_template(content="m.content * 2"), "repeats"),
        (build_template(closing=""), "does not end a reply"),
        (build_template(closing="{% if loop.last %}<|im_end|>{% endif %}"), "does not end a reply"),
        (build_template(header="{{ m.content | length }}"), "depending on its content"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_encode_chat_rejects_template_by_name(template, cause):
    with pytest.raises(UserError, match=f"chat template of hf:a/b .*{cause}"):
        encode_chat(build_tokenizer(template), build_messages("a", "b", "c", "d"), source="hf:a/b")


@pytest.mark.parametrize("system_messages", [[], [SYSTEM_MESSAGE]])
@pytest.mark.parametrize("has_greeting", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_exchange_starts_give_the_chat_without_older_exchanges(name, has_greeting, system_messages):
    template = TEMPLATES[name]
    exchanges = [build_messages(f"cat {number}", f"hat {number}") for number in range(3)]
    if has_greeting:
        exchanges.insert(0, build_messages("", "Hello")[1:])
    chat = encode_chat(build_tokenizer(template), sum(exchanges, system_messages))
    assert len(chat.exchange_starts) == len(exchanges)
    preamble = chat.tokens[: chat.exchange_starts[0]]
    for index, start in enumerate(chat.exchange_starts):
        expected = apply_reference_template(template, sum(exchanges[index:], system_messages))
        assert preamble + chat.tokens[start:] == expected["input_ids"]


def test_exchange_includes_tool_results():
    tool_result = {"role": "tool", "content": "12"}
    messages = [
        *build_messages("cat", "wait"),
        tool_result,
        *build_messages("", "12 hats", "and?", "no")[1:],
    ]
    assert len(encode_chat(build_tokenizer(None), messages).exchange_starts) == 2


def test_chat_is_one_exchange_if_template_moves_system_prompt():
    template = build_template(
        content="messages[0].content + m.content if loop.revindex == 2 else m.content"
    ).replace("in messages %}", "in messages[1:] %}")
    messages = [SYSTEM_MESSAGE, *build_messages("a", "b", "c", "d")]
    assert encode_chat(build_tokenizer(template), messages).exchange_starts == [0]


def test_encode_chat_tolerates_clock_tick_between_renderings():
    tokenizer = build_tokenizer(build_template("{{ strftime_now('%H:%M') }}"))
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now().strftime.side_effect = ["11:59", "12:00", "12:00", "12:00"]
        assert get_replies(tokenizer, build_messages("cat", "hat")) == [
            tokenizer.encode("hat<|im_end|>")
        ]


@pytest.mark.parametrize(("name", "expected"), [("chatml", 0), ("trim", 2)])
def test_encode_chat_counts_turns_that_template_changes(name, expected):
    messages = build_messages("cat ", "  hat", "cat", "hat")
    assert encode_chat(build_tokenizer(TEMPLATES[name]), messages).changed_turn_count == expected


def test_encode_chat_renders_linearly_many_messages():
    def count_rendered_messages(exchange_count):
        with mock.patch.object(
            ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render
        ) as render:
            encode_chat(build_tokenizer(CHATML), build_messages(*["cat", "hat"] * exchange_count))
        return sum(len(call.args[1]) for call in render.call_args_list)

    assert count_rendered_messages(200) <= 10 * count_rendered_messages(20)
