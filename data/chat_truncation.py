"""From the tokens and the mask of chats to sequences that fit the context.

A chat that fits is one sequence. A longer one loses whole exchanges, oldest first, and keeps its
system prompt. The exchanges that it loses form further sequences in the same way, so each reply is
a target once, and always after the turn that it answers. A reply that cannot fit is dropped.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .token_format import DOCUMENT_START_BIT, EXCHANGE_START_BIT, LOSS_MASK_BIT


class SequenceSpan(NamedTuple):
    """The tokens [chat_start, chat_start + preamble_length), followed by [start, end)."""

    chat_start: int
    preamble_length: int
    start: int
    end: int


@dataclass
class TruncationStatistics:
    chat_count: int = 0
    truncated_chat_count: int = 0  # chats that exceed the context, and keep at least one reply
    dropped_chat_count: int = 0  # chats that keep none
    reply_count: int = 0
    dropped_reply_count: int = 0
    required_context_length: int = 0  # the least that would keep every dropped reply
    has_exchange_marks: bool = True  # False if an earlier release wrote a truncated chat's mask

    def describe(self, split: str, context_length: int) -> str:
        """Return one line for the user, or "" if every chat fits."""
        long_chat_count = self.truncated_chat_count + self.dropped_chat_count
        if not long_chat_count:
            return ""
        line = (
            f"{long_chat_count:,} of {self.chat_count:,} {split} chats exceed "
            f"context_length={context_length}: {self.truncated_chat_count:,} truncated to whole "
            f"turns, {self.dropped_chat_count:,} left out."
        )
        if self.dropped_reply_count:
            line += (
                f" {self.dropped_reply_count:,} of {self.reply_count:,} replies do not fit with "
                f"their prompts; --context-length {self.required_context_length} would keep them."
            )
        if not self.has_exchange_marks:
            line += " Preprocess the chats again to keep their later turns."
        return line


def plan_sequences(
    mask: np.ndarray, context_length: int
) -> tuple[list[SequenceSpan], TruncationStatistics]:
    """Return the sequences of every document in `mask`, of at most `context_length` inputs."""
    sequences: list[SequenceSpan] = []
    statistics = TruncationStatistics()
    is_target = mask & LOSS_MASK_BIT != 0
    is_document_start = mask & DOCUMENT_START_BIT != 0
    is_last_target = is_target.copy()  # of a reply, or of a plain document
    is_last_target[:-1] &= ~is_target[1:] | is_document_start[1:]
    target_ends = (np.flatnonzero(is_last_target) + 1).tolist()
    document_starts = np.flatnonzero(is_document_start).tolist()

    for start, end in pairwise([*document_starts, len(mask)]):
        if is_target[start] and is_target[start:end].all():  # a plain document: consecutive windows
            for offset in range(start, end - 1, context_length):
                window_end = min(offset + context_length + 1, end)
                sequences.append(SequenceSpan(offset, 0, offset, window_end))
            continue

        reply_ends = target_ends[bisect_right(target_ends, start) : bisect_right(target_ends, end)]
        statistics.chat_count += 1
        statistics.reply_count += len(reply_ends)
        if not reply_ends:
            continue
        if reply_ends[-1] - start <= context_length + 1:  # the last token is a target, not an input
            sequences.append(SequenceSpan(start, 0, start, min(end, start + context_length + 1)))
            continue

        exchange_starts = (start + np.flatnonzero(mask[start:end] & EXCHANGE_START_BIT)).tolist()
        if not exchange_starts:
            exchange_starts = [start]
            statistics.has_exchange_marks &= len(reply_ends) == 1
        parts = split_chat(start, exchange_starts, reply_ends, context_length, statistics)
        sequences += parts
        if parts:
            statistics.truncated_chat_count += 1
        else:
            statistics.dropped_chat_count += 1
    return sequences, statistics


def split_chat(
    chat_start: int,
    exchange_starts: list[int],
    reply_ends: list[int],
    context_length: int,
    statistics: TruncationStatistics,
) -> list[SequenceSpan]:
    """Fill sequences from the chat's last reply backward. All positions are token indices."""
    preamble_length = exchange_starts[0] - chat_start
    capacity = context_length + 1 - preamble_length
    sequences = []
    remaining_count = len(reply_ends)
    while remaining_count:
        end = reply_ends[remaining_count - 1]
        first_fitting = bisect_left(exchange_starts, end - capacity)
        own_exchange = bisect_left(exchange_starts, end) - 1
        if first_fitting <= own_exchange:
            start = exchange_starts[first_fitting]
            sequences.append(SequenceSpan(chat_start, preamble_length, start, end))
            remaining_count = bisect_right(reply_ends, start)
        else:
            input_count = preamble_length + end - exchange_starts[own_exchange] - 1
            statistics.required_context_length = max(
                statistics.required_context_length, input_count
            )
            statistics.dropped_reply_count += 1
            remaining_count -= 1
    return sequences[::-1]
