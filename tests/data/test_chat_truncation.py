import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.dataset import IGNORE_INDEX, ChatDataset, iter_validation_batches
from data.token_format import DOCUMENT_START_BIT, EXCHANGE_START_BIT, LOSS_MASK_BIT

# An exchange: its prompt's length, its reply's length, and whether the reply is a target.
EXCHANGES = st.tuples(st.integers(1, 5), st.integers(1, 5), st.booleans())
CHATS = st.tuples(st.integers(0, 3), st.lists(EXCHANGES, min_size=1, max_size=6))


def build_mask(chats):
    """Return the mask, and for each target reply the positions of its chat's preamble, of the
    chat's exchange starts, of its own exchange and of itself. A token's ID is its position."""
    mask, replies = [], []
    for preamble_length, exchanges in chats:
        chat_start, exchange_starts = len(mask), []
        mask += [0] * preamble_length
        preamble = list(range(chat_start, len(mask)))
        for prompt_length, reply_length, is_target in exchanges:
            exchange_starts.append(len(mask))
            mask += [EXCHANGE_START_BIT] + [0] * (prompt_length - 1)
            mask += [LOSS_MASK_BIT if is_target else 0] * reply_length
            if is_target:
                reply = range(len(mask) - reply_length, len(mask))
                replies.append((preamble, exchange_starts[:], reply))
        mask[chat_start] |= DOCUMENT_START_BIT
    return np.array(mask), replies


def get_contexts(batches):
    """Return each target token, with the inputs from which it is predicted."""
    contexts = []
    for batch in batches:
        for inputs, targets in zip(*batch, strict=True):
            for index in (targets != IGNORE_INDEX).nonzero()[:, 0].tolist():
                contexts.append((int(targets[index]), inputs[: index + 1].tolist()))
    return contexts


@settings(max_examples=300)
@given(st.lists(CHATS, min_size=1, max_size=4), st.integers(1, 30))
def test_chat_dataset_trains_each_reply_once_after_whole_turns(chats, context_length):
    mask, replies = build_mask(chats)
    tokens = np.arange(len(mask))
    fitting_replies = [
        (preamble, starts, reply)
        for preamble, starts, reply in replies
        if len(preamble) + reply.stop - starts[-1] <= context_length + 1
    ]
    if replies and not fitting_replies:
        with pytest.raises(ValueError, match=f"no reply fits context_length={context_length}"):
            ChatDataset(tokens, mask, context_length)
        return

    contexts = get_contexts(iter_validation_batches(tokens, mask, context_length, 3))
    expected_targets = [token for _, _, reply in fitting_replies for token in reply]
    assert sorted(target for target, _ in contexts) == expected_targets
    inputs_by_target = dict(contexts)
    for preamble, starts, reply in fitting_replies:
        for target in reply:
            whole_turns = [preamble + list(range(start, target)) for start in starts]
            assert inputs_by_target[target] in whole_turns
            assert len(inputs_by_target[target]) <= context_length

    truncation = ChatDataset(tokens, mask, context_length).truncation
    assert truncation.dropped_reply_count == len(replies) - len(fitting_replies)
    if truncation.dropped_reply_count:
        longer = ChatDataset(tokens, mask, truncation.required_context_length)
        assert longer.truncation.dropped_reply_count == 0


def test_chat_dataset_drops_oldest_exchanges_first():
    mask, _ = build_mask([(2, [(2, 1, True)] * 3)])
    inputs, _ = ChatDataset(np.arange(11), mask, 7).get_batch(np.arange(2))
    assert inputs[0].tolist() == [0, 1, 5, 6, 7, 8, 9]
    assert inputs[1, :4].tolist() == [0, 1, 2, 3]


def test_truncation_statistics_describe_long_chats():
    short, long, too_long = [(2, 1, True)], [(2, 1, True)] * 3, [(9, 1, True)]
    mask, _ = build_mask([(2, short), (2, long), (2, too_long)])
    tokens = np.arange(len(mask))
    assert ChatDataset(tokens, mask, 7).truncation.describe("training", 7) == (
        "2 of 3 training chats exceed context_length=7: 1 truncated to whole turns, 1 left out. "
        "1 of 5 replies do not fit with their prompts; --context-length 11 would keep them."
    )
    assert ChatDataset(tokens, mask, 11).truncation.describe("training", 11) == ""


def test_chat_dataset_keeps_first_turns_of_mask_without_exchange_marks():
    mask, _ = build_mask([(2, [(2, 1, True)] * 3)])
    dataset = ChatDataset(np.arange(11), mask & ~EXCHANGE_START_BIT, 8)
    contexts = get_contexts([dataset.get_batch(np.arange(len(dataset)))])
    assert contexts == [(4, list(range(4))), (7, list(range(7)))]
    assert "Preprocess the chats again" in dataset.truncation.describe("training", 8)


@given(st.lists(st.integers(2, 12), min_size=1, max_size=4), st.integers(1, 14))
def test_chat_dataset_cuts_plain_documents_into_windows(lengths, context_length):
    starts = np.cumsum([0, *lengths[:-1]])
    mask = np.full(sum(lengths), LOSS_MASK_BIT)
    mask[starts] |= DOCUMENT_START_BIT
    contexts = get_contexts(iter_validation_batches(np.arange(len(mask)), mask, context_length, 2))
    assert sorted(target for target, _ in contexts) == sorted(set(range(len(mask))) - set(starts))
    for target, inputs in contexts:
        assert inputs == list(range(target - len(inputs), target))
        assert len(inputs) <= context_length
        assert inputs[0] >= starts[starts < target].max()
