"""Chat templates, which render a list of messages as the one text that the model continues.

`transformers` renders a pretrained model's Jinja template, in its sandbox. The default template,
for a vocabulary that has none, is rendered here, so it does not need `transformers`.
"""

__lazy_modules__ = ["transformers.utils.chat_template_utils"]

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

import regex
from transformers.utils.chat_template_utils import render_jinja_template

from . import UserError

Messages = Sequence[Mapping[str, str]]  # each has a "role" and a "content"

# A pretrained model has learned to ignore the text before its EOS token. So if its vocabulary has
# this token, the default template closes the system's and the user's turns with it instead.
END_OF_TURN = "<|im_end|>"

# No valid text contains a surrogate code point, so they are free for escaping.
SURROGATE = re.compile("[\ud800-\udfff]")
FIRST_SURROGATE = 0xD800


def get_system_messages[Message: Mapping[str, str]](messages: Sequence[Message]) -> list[Message]:
    """Return the system prompt: the system messages with which `messages` starts."""
    return list(takewhile(lambda message: message["role"] == "system", messages))


class ChatTemplateError(UserError):
    def __init__(self, problem: str, source: str = "the model") -> None:
        super().__init__(f"The chat template of {source} {problem}")
        self.problem = problem


class ChatTemplate:
    def __init__(
        self, source: str | None, special_tokens: Collection[str], variables: Mapping[str, str]
    ) -> None:
        """`source` is Jinja, or None for the default template. `variables` has `eos_token` and the
        other special tokens that a template can refer to."""
        self.source = source
        self.special_tokens = special_tokens
        self.variables = variables
        first_characters = sorted({name[0] for name in special_tokens})
        self.escapes = {
            character: chr(FIRST_SURROGATE + index)
            for index, character in enumerate(first_characters)
        }
        # Case-insensitive, because a template may apply `lower` or `capitalize` to a message.
        patterns = [f"{re.escape(name[0])}(?i:{re.escape(name[1:])})" for name in special_tokens]
        self.special_token_pattern = regex.compile("|".join(patterns))

    def escape_messages(self, messages: Messages) -> Messages:
        return [
            {"role": self.escape(message["role"]), "content": self.escape(message["content"])}
            for message in messages
        ]

    def escape(self, text: str) -> str:
        """Replace the first character of each special token in `text`, so it is encoded as text.

        A partial token at the end is escaped too, since the next message could complete it.
        """
        text = SURROGATE.sub("\ufffd", text)
        parts, offset = [], 0
        matches = self.special_token_pattern.finditer(text.rstrip(), overlapped=True, partial=True)
        for match in matches:
            if match.group():
                parts += [text[offset : match.start()], self.escapes[text[match.start()]]]
                offset = match.start() + 1
        return "".join(parts) + text[offset:]

    def unescape(self, text: str) -> str:
        for character, escape in self.escapes.items():
            text = text.replace(escape, character)
        return text

    def render(self, escaped_messages: Messages, add_generation_prompt: bool = False) -> str:
        """`add_generation_prompt` appends the header of the assistant's next turn."""
        if self.source is None:
            return self.render_default(escaped_messages, add_generation_prompt)
        try:
            rendered = render_jinja_template(
                conversations=[[dict(message) for message in escaped_messages]],
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                **self.variables,  # type: ignore[arg-type]
            )
        except ImportError as error:
            raise ChatTemplateError(
                f"needs the transformers package ({error}). Run pip install -r requirements.txt."
            ) from None
        except Exception as error:  # a template is a program, so it can raise any exception
            cause = " ".join(self.unescape(str(error)).split())
            raise ChatTemplateError(f"raised {type(error).__name__}: {cause}") from None
        return rendered[0][0]  # the result is (texts, generation spans), one of each per chat

    def render_default(self, messages: Messages, add_generation_prompt: bool) -> str:
        """Return what the template from `build_default_template` renders."""
        parts = []
        for message in messages:
            closing_token = self.variables["eos_token"]
            if message["role"] != "assistant" and END_OF_TURN in self.special_tokens:
                closing_token = END_OF_TURN
            parts.append(f"{message['role'].capitalize()}:\n{message['content']}{closing_token}")
        if add_generation_prompt:
            parts.append("Assistant:\n")
        return "".join(parts)


def build_default_template(special_tokens: Collection[str], assistant_mask: bool = True) -> str:
    """Return the default template as Jinja, for an export.

    With `assistant_mask`, a `generation` block marks the loss targets, which `transformers` returns
    for `return_assistant_tokens_mask=True` and TRL uses for `assistant_only_loss=True`.
    """
    closing_token = f"'{END_OF_TURN}'" if END_OF_TURN in special_tokens else "eos_token"
    if assistant_mask:
        turn = (
            "{{ turn['role'] | capitalize + ':\\n' }}{% if turn['role'] == 'assistant' %}"
            "{% generation %}{{ turn['content'] + eos_token }}{% endgeneration %}"
            "{% else %}{{ turn['content'] + " + closing_token + " }}{% endif %}"
        )
    else:
        turn = (
            "{{ turn['role'] | capitalize + ':\\n' + turn['content'] }}"
            "{{ eos_token if turn['role'] == 'assistant' else " + closing_token + " }}"
        )
    generation_prompt = "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
    return "{% for turn in messages %}" + turn + "{% endfor %}" + generation_prompt


def is_default_template(source: str, special_tokens: Collection[str]) -> bool:
    return source in (
        build_default_template(special_tokens, assistant_mask=True),
        build_default_template(special_tokens, assistant_mask=False),
    )


def needs_template_variables(
    source: str, special_tokens_map: Mapping[str, str], bos_token: str, eos_token: str
) -> bool:
    """Return True if the template refers to a variable for which `special_tokens_map` differs from
    the default, which is `bos_token` and `eos_token` alone."""
    defaults = {"bos_token": bos_token, "eos_token": eos_token}
    return any(
        name in source and special_tokens_map.get(name) != defaults.get(name)
        for name in [*defaults, *special_tokens_map]
    )
