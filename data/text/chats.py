"""Chats in the pipeline: from parsed turns to a split's file, and from that file to tokens."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..token_format import (
    DOCUMENT_START_BIT,
    EXCHANGE_START_BIT,
    LOSS_MASK_BIT,
    MASK_DTYPE,
    TOKEN_DTYPE,
)
from . import DOCUMENT_SEPARATOR, TARGET_MARKER, TURN_SEPARATOR
from .chat_records import Turn
from .encoder import EncodedBatch
from .split_statistics import SplitStatistics

Messages = list[dict[str, str]]
ChatEncoder = Callable[[Messages], Any]  # model.loss_mask.encode_chat, bound to a tokenizer


def serialize_chat(
    turns: list[Turn], statistics: SplitStatistics, encode_utf8: Callable[[str], bytes]
) -> bytes | None:
    """Return the chat as a split's file stores it, or None if it has no loss target."""
    statistics.chats_read += 1
    statistics.turns_read += len(turns)
    parts = []
    has_reply, is_prompt_dropped = False, False
    for turn in turns:
        is_blank = not turn.content.strip()
        if is_blank or turn.has_non_text:
            statistics.turns_not_text += 1
        if turn.role == "user":
            is_prompt_dropped = is_blank
        if turn.role == "assistant":
            statistics.replies_read += 1
        if is_blank:
            continue

        parts += [TURN_SEPARATOR, encode_utf8(turn.role), b"\n"]
        if turn.role == "assistant":
            has_reply = True
            if turn.is_excluded:
                statistics.replies_excluded += 1
            elif is_prompt_dropped:
                statistics.replies_without_prompt += 1
            else:
                parts.append(TARGET_MARKER)
        parts.append(encode_utf8(turn.content))

    if not has_reply:
        statistics.unanswered_dropped += 1
        return None
    if TARGET_MARKER not in parts:
        statistics.excluded_dropped += 1
        return None
    return b"".join(parts)


def explain_missing_targets(statistics: SplitStatistics, source: Path) -> str:
    """Return the error message for a split in which every chat was dropped."""
    if statistics.replies_excluded:
        return (
            f"no reply in {source} is a loss target: {statistics.replies_excluded:,} are excluded "
            "by a mark such as weight 0 or label false. Add replies without such a mark."
        )
    if statistics.replies_without_prompt:
        return f"every reply in {source} answers a turn without text. Give those turns text."
    if statistics.replies_read:
        return (
            f"no chat in {source} has a reply with text: all {statistics.replies_read:,} are blank "
            "or hold only a tool call or an image. Put each reply's text in its 'content'."
        )
    return f"no chat in {source} has a reply. Give the replies the role 'assistant'."


def deserialize_chat(document: bytes) -> tuple[Messages, list[bool]]:
    """Return the messages, and for each assistant message whether it is a loss target."""
    messages, is_target = [], []
    for turn in document.split(TURN_SEPARATOR)[1:]:
        role, _, content = turn.partition(b"\n")
        if role == b"assistant":
            is_target.append(content.startswith(TARGET_MARKER))
        content = content.removeprefix(TARGET_MARKER)
        messages.append({"role": role.decode(), "content": content.decode()})
    return messages, is_target


def encode_chats(
    blocks: Iterable[bytes],
    tokenizer: Any,
    statistics: SplitStatistics,
    encode_chat: ChatEncoder,
) -> Iterator[EncodedBatch]:
    """Yield the tokens and the mask of each chat, and of each plain document among them."""
    for document in iter_documents(blocks):
        if document.startswith(TURN_SEPARATOR):
            messages, is_target = deserialize_chat(document)
            chat = encode_chat(messages)
            statistics.turns_changed_by_template += chat.changed_turn_count
            tokens, mask = chat.tokens, build_chat_mask(chat, is_target)
        else:
            tokens = [*tokenizer.encode_ordinary(document.decode()), tokenizer.end_of_text]
            mask = np.full(len(tokens), LOSS_MASK_BIT, MASK_DTYPE)
        mask[0] |= DOCUMENT_START_BIT
        yield EncodedBatch(len(document), np.array(tokens, TOKEN_DTYPE), mask.tobytes())


def iter_documents(blocks: Iterable[bytes]) -> Iterator[bytes]:
    pending: list[bytes] = []  # the parts of a document that spans blocks
    for block in blocks:
        *endings, remainder = block.split(DOCUMENT_SEPARATOR)
        for ending in endings:
            yield b"".join([*pending, ending])
            pending = []
        pending.append(remainder)


def build_chat_mask(chat: Any, is_target: list[bool]) -> np.ndarray:
    mask = np.zeros(len(chat.tokens), MASK_DTYPE)
    for span, is_reply_target in zip(chat.reply_spans, is_target, strict=True):
        if is_reply_target:
            mask[span] = LOSS_MASK_BIT
    mask[chat.exchange_starts] |= EXCHANGE_START_BIT
    return mask
