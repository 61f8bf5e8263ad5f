from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from model import UserError
from model.chat import Chat
from model.settings import Sampling
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.model.llamas import build_messages, write_llama
from tests.support import VOCABULARY, build_random_model

GREEDY = Sampling(temperature=0, max_tokens=12)
IM_END_TOKEN_ID = 2


@pytest.fixture(scope="module")
def llama_directory(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def generate_reference_reply(llama_directory):
    tokenizer = AutoTokenizer.from_pretrained(llama_directory)
    model = AutoModelForCausalLM.from_pretrained(llama_directory)

    def generate(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :].tolist()

    return generate


@pytest.fixture
def byte_generator():
    """One token for each byte, a context of 256, and greedy replies that never end early."""
    model = build_random_model(context_length=256)
    model.lm_head.weight.data[127:] = 0
    return Storyteller(model, Tokenizer(VOCABULARY))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("system", [None, "Say hat."])
def test_chat_replies_match_transformers(llama_directory, generate_reference_reply, system, plain):
    generator = Storyteller.load(llama_directory, "cpu", "float32", plain=plain)
    chat = Chat(teller=generator, system=system)
    messages = [{"role": "system", "content": system}] if system else []
    for text in ("the cat", "12 hats", "and?"):
        parts, messages = [], messages + build_messages(text)
        reply = chat.reply(text, GREEDY, stream=parts.append)
        tokens = [*reply.tokens, IM_END_TOKEN_ID] if reply.ended else reply.tokens
        assert tokens == generate_reference_reply(messages)
        assert (reply.prompt, reply.text) == (text, "".join(parts))
        messages.append({"role": "assistant", "content": reply.text})
    assert chat.system + chat.messages == messages


def test_chat_reply_ends_at_eos_or_before_stop_string(llama_directory):
    generator = Storyteller.load(llama_directory, "cpu", "float32")
    full_text = Chat(generator).ask("the cat", temperature=0, max_tokens=12)
    chat = Chat(generator)
    text = chat.ask("the cat", temperature=0, max_tokens=12, stop=[full_text[4:6]])
    assert text == full_text.partition(full_text[4:6])[0] == chat.messages[-1]["content"]

    reply = Chat(generator).reply("the cat", Sampling(temperature=50, max_tokens=5000), seed=0)
    assert reply.ended and IM_END_TOKEN_ID not in reply.tokens


def test_chat_drops_oldest_exchanges_and_keeps_system_prompt(byte_generator):
    chat, exchange_counts = Chat(byte_generator, "Be kind."), []
    for number in range(12):
        chat.reply(f"message {number}", GREEDY)
        assert len(chat.prompt) + GREEDY.max_tokens <= 256
        prompt_text = byte_generator.tokenizer.decode(chat.prompt)
        assert prompt_text.startswith("System:\nBe kind.User:\nmessage ")
        user_texts = [message["content"] for message in chat.messages[::2]]
        assert user_texts == [f"message {n}" for n in range(number + 1)][-len(user_texts) :]
        exchange_counts.append(len(user_texts))
    assert exchange_counts == [1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 3, 4]

    assert len(chat.reply("x" * 1000, GREEDY).tokens) == 12
    with pytest.raises(UserError, match="Shorten it"):
        chat.ask("x" * 200_000)
    assert len(chat.messages) == 2


def test_chat_drops_whole_exchanges_of_edited_history(byte_generator):
    chat = Chat(byte_generator)
    greeting_and_history = build_messages("", "Hello", *["question", "answer"] * 20)[1:]
    chat.messages = [{"role": "system", "content": "Be kind."}, *greeting_and_history]
    chat.reply("last", GREEDY)
    prompt_text = byte_generator.tokenizer.decode(chat.prompt)
    assert prompt_text.startswith("System:\nBe kind.User:\nquestionAssistant:\nanswer")


@pytest.mark.parametrize(
    ("text", "expected_start"),
    [
        ("Go on.", "System:\nBe kind.User:\nGo on.Assistant:\n"),
        ("x" * 1000, "System:\nBe kind.User:\nxxx"),
    ],
    ids=["long_reply", "long_message"],
)
def test_chat_keeps_system_prompt_when_context_fills_mid_reply(
    byte_generator, text, expected_start
):
    chat, windows = Chat(byte_generator, "Be kind."), []
    chat.messages = build_messages(*["question", "answer"] * 5)

    def truncate_window(*args):
        windows.append(Chat.truncate_window(chat, *args))
        return windows[-1]

    with mock.patch.object(chat, "truncate_window", truncate_window):
        reply = chat.reply(text, Sampling(temperature=0, max_tokens=400))
    assert len(reply.tokens) == 400
    assert len(windows) > 2
    for window in windows[1:]:
        assert byte_generator.tokenizer.decode(window).startswith(expected_start)
        assert "Assistant:\n" in byte_generator.tokenizer.decode(window)
        assert len(window) <= 256


@pytest.mark.parametrize("context_length", [1, 2, 7, 8])
def test_chat_replies_within_context_smaller_than_template(context_length):
    model = build_random_model(context_length=context_length)
    model.lm_head.weight.data[127:] = 0
    assert len(Chat(Storyteller(model, Tokenizer(VOCABULARY))).reply("Hi", GREEDY).tokens) == 12


def test_chat_rejects_system_prompt_longer_than_context(byte_generator):
    with pytest.raises(UserError, match="system prompt .* context_length=256"):
        Chat(byte_generator, "x" * 250)


def test_chat_truncation_encodes_linearly_many_messages(byte_generator):
    def count_encoded_messages(exchange_count):
        chat = Chat(byte_generator)
        with mock.patch.object(chat, "encode_prompt", wraps=chat.encode_prompt) as encode_prompt:
            chat.truncate_history(
                build_messages(*["question", "answer"] * exchange_count, "last"), 0
            )
        return sum(len(call.args[0]) for call in encode_prompt.call_args_list)

    assert count_encoded_messages(500) <= 11 * count_encoded_messages(50)


def test_chat_keeps_partial_reply_after_interrupt(llama_directory, generate_reference_reply):
    chat, parts = Chat(Storyteller.load(llama_directory, "cpu", "float32")), []

    def interrupt(part):
        parts.append(part)
        if len(parts) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        chat.reply("the cat", GREEDY, stream=interrupt)
    expected = generate_reference_reply(build_messages("the cat", "".join(parts), "and?"))
    assert chat.reply("and?", GREEDY).tokens == expected
