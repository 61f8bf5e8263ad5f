"""A multi-turn conversation. The model is stateless: each reply continues the whole chat so far.

chat = Chat(Storyteller.load("hf:HuggingFaceTB/SmolLM2-135M-Instruct"))
print(chat.ask("Name three animals.", temperature=0))
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from . import UserError
from .chat_template import get_system_messages
from .settings import MAX_PROMPT_CHARACTERS, Sampling
from .storyteller import Story, Storyteller
from .tokenizer import count_common_prefix

Message = dict[str, str]
# If a message and its reply exceed the context, the message keeps at most this fraction of the
# tokens after the system prompt. The rest is for the end of the reply.
MAX_MESSAGE_FRACTION = 0.75


class Chat:
    def __init__(self, teller: Storyteller, system: str | None = None) -> None:
        """`teller` generates the replies. `system` replaces the template's own system prompt."""
        self.generator = teller
        self.context_length = teller.config.context_length
        self.system = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[Message] = []  # the history, without the system prompt
        self.prompt: list[int] = []  # the token IDs that the latest reply continued
        self.reply_count = 0
        self.longest_reply_length = 0  # in tokens
        if system is not None:
            self.check_system_prompt()

    def check_system_prompt(self) -> None:
        token_count = len(self.encode_prompt([{"role": "user", "content": ""}]))
        if token_count >= self.context_length:
            raise UserError(
                f"The system prompt (--system) takes {token_count:,} tokens in the template, "
                f"which leaves none of context_length={self.context_length:,}. Shorten it."
            )

    def ask(self, text: str, seed: int | None = None, **sampling: Any) -> str:
        """Return the reply's text. The keyword arguments are the fields of `Sampling`."""
        return self.reply(text, Sampling(**sampling), seed).text

    def reply(
        self,
        text: str,
        sampling: Sampling,
        seed: int | None = None,
        stream: Callable[[str], None] | None = None,
    ) -> Story:
        """`stream` receives the reply as it is generated. After Ctrl-C, the history keeps the part
        that was generated."""
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise UserError(
                f"The message has {len(text):,} characters, and the limit is "
                f"{MAX_PROMPT_CHARACTERS:,}. Shorten it."
            )
        user_message = {"role": "user", "content": text}
        reply_message = {"role": "assistant", "content": ""}
        expected_reply_length = min(self.longest_reply_length, sampling.max_tokens)
        messages = self.truncate_history([*self.messages, user_message], expected_reply_length)
        self.prompt = self.encode_prompt(messages)
        self.messages = [*messages, reply_message]

        def append_text(part: str) -> None:
            reply_message["content"] += part
            if stream is not None:
                stream(part)

        if seed is not None:
            seed += self.reply_count + 1  # or every reply would use the same random numbers
        (result,) = self.generator.stories(
            [self.prompt], sampling, seed, append_text, truncate=self.truncate_window
        )
        self.reply_count += 1
        self.longest_reply_length = max(self.longest_reply_length, len(result.tokens))
        return replace(result, prompt=text)

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        tokenizer = self.generator.tokenizer
        return tokenizer.apply_chat_template(self.system + messages, add_generation_prompt=True)

    def truncate_history(self, messages: list[Message], reply_length: int) -> list[Message]:
        """Drop the oldest exchanges if `reply_length` more tokens would exceed the context.

        That invalidates the KV cache, so enough are dropped to leave half of the context free.
        """
        if len(self.encode_prompt(messages)) + reply_length <= self.context_length:
            return messages
        max_prompt_length = self.context_length - max(reply_length, self.context_length // 2)
        system_messages = get_system_messages(messages)
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

        def fits_from(start: int) -> bool:
            return len(self.encode_prompt(system_messages + messages[start:])) <= max_prompt_length

        # The latest message stays even if it does not fit.
        first_fitting = bisect_left(starts[:-1], True, key=fits_from)
        return system_messages + messages[starts[first_fitting] :]

    def truncate_window(self, window: list[int], context_length: int) -> list[int]:
        """Return the tokens that the model sees once `window`, a prompt and the reply so far,
        exceeds the context. The history goes first, and then the start of the reply."""
        if len(window) <= context_length:
            return window[:]
        system_messages = get_system_messages(self.messages)
        latest_prompt = self.encode_prompt([*system_messages, self.messages[-2]])
        empty_prompt = self.encode_prompt([*system_messages, {"role": "user", "content": ""}])
        preamble_length = count_common_prefix(latest_prompt, empty_prompt)
        pinned_prompt = clip_message(latest_prompt, preamble_length, context_length)

        # The window starts with the original prompt, or with one from an earlier call.
        prompts = self.prompt, latest_prompt, pinned_prompt
        prompt = next((tokens for tokens in prompts if window[: len(tokens)] == tokens), [])
        reply = window[len(prompt) :]
        if len(latest_prompt) + len(reply) <= context_length:
            return latest_prompt + reply
        # As in `truncate_to_context`, half of the space stays free, so that prefill is rare.
        reply_length = max(1, (context_length - len(pinned_prompt)) // 2)
        return (pinned_prompt + reply[-reply_length:])[-context_length:]


def clip_message(prompt: list[int], preamble_length: int, context_length: int) -> list[int]:
    """Return the preamble, and as much of the end of the message as leaves room for a reply."""
    if preamble_length >= context_length - 1:
        preamble_length = 0  # the context is too small even for the template's own text
    max_length = max(1, int(MAX_MESSAGE_FRACTION * (context_length - preamble_length)))
    return prompt[:preamble_length] + prompt[preamble_length:][-max_length:]
