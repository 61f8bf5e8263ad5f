"""Where the replies and the exchanges of a chat are among its tokens, under any chat template.

The chat is rendered twice: as it is, and with a placeholder for each reply. The second rendering
shows what the template writes around the replies. Matching the first against it locates them, and
checks that the template is one for which an exact loss mask exists.

An exchange is a user's turn and the replies to it. A chat that exceeds the context is cut only
between exchanges, and each part is prefixed with the preamble: all that precedes the first one.
"""

import re
from contextlib import suppress
from dataclasses import dataclass

from .chat_template import ChatTemplateError, Messages, get_system_messages
from .tokenizer import Tokenizer, count_common_prefix

# Escaped messages never contain this surrogate, so none can forge a placeholder.
PLACEHOLDER = "\udfff{}\udfff"
PLACEHOLDER_PATTERN = re.compile(PLACEHOLDER.format(r"(\d+)"))
# Some templates treat the last exchange differently, so the two that are measured are not last.
PROBE_ROLES = ["user", "assistant"] * 3


@dataclass(frozen=True)
class EncodedChat:
    tokens: list[int]
    reply_spans: list[slice]  # for each assistant message, its content and its closing token
    exchange_starts: list[int]  # token indices
    changed_turn_count: int  # messages that the template trims, rewrites or omits


def encode_chat(tokenizer: Tokenizer, messages: Messages, source: str = "the model") -> EncodedChat:
    """Encode a chat for training, to the same tokens as `tokenizer.apply_chat_template`.

    `source` names the model in the error for a template that fails or has no exact loss mask.
    """
    escaped_messages = tokenizer.template.escape_messages(messages)
    # Try twice: a template that writes the time fails if the clock ticks between its renderings.
    with suppress(ChatTemplateError):
        return encode_escaped_chat(tokenizer, escaped_messages)
    try:
        return encode_escaped_chat(tokenizer, escaped_messages)
    except ChatTemplateError as error:
        raise ChatTemplateError(error.problem, source) from None


def encode_escaped_chat(tokenizer: Tokenizer, messages: Messages) -> EncodedChat:
    text = tokenizer.template.render(messages)
    reply_indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    text_spans = locate_replies(tokenizer, messages, reply_indices, text)

    # A reply ends in a special token, which never merges with its neighbors. So the text can be
    # encoded in chunks that each end with a reply.
    tokens: list[int] = []
    reply_spans, exchange_ends = [], []
    offset, first_index, changed_turn_count = 0, 0, 0
    for index, text_span in zip(reply_indices, text_spans, strict=True):
        chunk = text[offset : text_span.stop]
        chunk_tokens = tokenizer.encode_rendered(chunk)
        tokens += chunk_tokens
        reply_length = count_reply_tokens(tokenizer, chunk_tokens, text[text_span])
        reply_spans.append(slice(len(tokens) - reply_length, len(tokens)))
        if index != reply_indices[-1] and messages[index + 1]["role"] not in ("assistant", "tool"):
            exchange_ends.append(len(tokens))
        changed_turn_count += count_changed_turns(messages[first_index:index], chunk)
        changed_turn_count += count_changed_turns([messages[index]], text[text_span])
        offset, first_index = text_span.stop, index + 1
    tokens += tokenizer.encode_rendered(text[offset:])
    changed_turn_count += count_changed_turns(messages[first_index:], text[offset:])

    exchange_starts = find_exchange_starts(tokenizer, messages, tokens, exchange_ends)
    return EncodedChat(tokens, reply_spans, exchange_starts, changed_turn_count)


def render_around(tokenizer: Tokenizer, messages: Messages, indices: list[int]) -> list[str] | None:
    """Return the rendered text before, between and after the contents of the messages at `indices`.
    Return None unless the template writes each of them once, in order."""
    probe = list(messages)
    for index in indices:
        probe[index] = {"role": messages[index]["role"], "content": PLACEHOLDER.format(index)}
    parts = PLACEHOLDER_PATTERN.split(tokenizer.template.render(probe))
    if [int(index) for index in parts[1::2]] != indices:
        return None
    return parts[::2]


def locate_replies(
    tokenizer: Tokenizer, messages: Messages, reply_indices: list[int], text: str
) -> list[slice]:
    """Return the span in `text` of each reply, from its content through its closing token."""
    surroundings = render_around(tokenizer, messages, reply_indices)
    if surroundings is None:
        raise build_template_error("omits, repeats or reorders the assistant's replies")
    mismatch = build_template_error("changes the text around a reply depending on its content")
    if not text.startswith(surroundings[0]):
        raise mismatch

    spans = []
    start = len(surroundings[0])
    for following_text in surroundings[1:]:
        # Whitespace before the closing token is a target too, or the model would never reach it.
        padding, closing_token = split_at_special_token(tokenizer, following_text)[:2]
        if (
            padding.strip()
            or tokenizer.special_tokens.get(closing_token) not in tokenizer.eos_token_ids
        ):
            eos_token = tokenizer.special_token_names[tokenizer.end_of_text]
            raise build_template_error(f"does not end a reply in an EOS token such as {eos_token}")
        # The content is escaped, so the next special token is the template's.
        closing = tokenizer.special_token_pattern.search(text, start)
        if closing is None:
            raise mismatch
        content_end = closing.start() - len(padding)
        if content_end < start or not text.startswith(following_text, content_end):
            raise mismatch
        spans.append(slice(start, closing.end()))
        start = content_end + len(following_text)
    if start != len(text):
        raise mismatch
    return spans


def split_at_special_token(tokenizer: Tokenizer, text: str) -> tuple[str, str, str]:
    """Like `str.partition`, at the first special token."""
    match = tokenizer.special_token_pattern.search(text)
    if match is None:
        return text, "", ""
    return text[: match.start()], match.group(), text[match.end() :]


def build_template_error(problem: str) -> ChatTemplateError:
    return ChatTemplateError(
        f"{problem}, so no exact loss mask exists. Edit the template, or use another model."
    )


def count_reply_tokens(tokenizer: Tokenizer, chunk_tokens: list[int], reply: str) -> int:
    """Return how many of the last `chunk_tokens` cover `reply`. As in `transformers`, that includes
    a token which merges the end of the header with the start of the reply."""
    byte_count = sum(len(tokenizer.pieces[token]) for token in tokenizer.encode_rendered(reply))
    token_count = 1  # the closing token, which has no bytes
    while byte_count > 0:
        token_count += 1
        byte_count -= len(tokenizer.pieces[chunk_tokens[-token_count]])
    return token_count


def count_changed_turns(messages: Messages, text: str) -> int:
    """Return how many contents are not in `text` verbatim."""
    count, offset = 0, 0
    for message in messages:
        index = text.find(message["content"], offset)
        if index < 0:
            count += 1
        else:
            offset = index + len(message["content"])
    return count


def find_exchange_starts(
    tokenizer: Tokenizer, messages: Messages, tokens: list[int], exchange_ends: list[int]
) -> list[int]:
    """Return token indices such that the preamble, followed by the tokens from any of them on, is
    the chat without its older exchanges. [0] means that the chat cannot be cut."""
    if not exchange_ends:
        return [0]
    system_messages = get_system_messages(messages)
    probe = [*system_messages, *({"role": role, "content": ""} for role in PROBE_ROLES)]
    surroundings = render_around(tokenizer, probe, list(range(len(system_messages), len(probe))))
    if surroundings is None:
        return [0]
    before_first_turn, _, after_first_reply = surroundings[:3]
    if any(message["content"].strip() not in before_first_turn for message in system_messages):
        return [0]  # the template puts the system prompt into a later turn

    # Both texts end in the user's header. Removing it leaves the preamble, and the separator that
    # the template writes between exchanges.
    preamble = encode_prefix(tokenizer, before_first_turn)
    separator = encode_prefix(tokenizer, split_at_special_token(tokenizer, after_first_reply)[2])
    header_length = count_common_prefix(preamble[::-1], separator[::-1])
    preamble = preamble[: len(preamble) - header_length]
    separator = separator[: len(separator) - header_length]

    if tokens[: len(preamble)] != preamble:
        return [0]
    starts = [len(preamble)]
    for end in exchange_ends:
        starts.append(end + count_common_prefix(separator, tokens[end : end + len(separator)]))
    return starts


def encode_prefix(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the tokens of `text` that do not depend on which word follows it."""
    first, second = tokenizer.encode_rendered(text + "a"), tokenizer.encode_rendered(text + "b")
    return first[: count_common_prefix(first, second)]
