import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from data.dataset import IGNORE_INDEX, Corpus
from data.token_format import DOCUMENT_START_BIT, LOSS_MASK_BIT, select_format
from model.tokenizer import Tokenizer
from tests.data.test_chat_records import IMAGE_PARTS, build_turns, write_jsonl

FORMAT_2_DIRECTORY = Path(__file__).parent / "format_2"


def decode_documents(directory):
    """Return each document, with "$" for a special token and brackets around the loss targets."""
    corpus = Corpus.open(directory)
    pieces, text = Tokenizer(corpus.vocabulary).pieces, b""
    tokens = np.concatenate([corpus.train[:], corpus.validation[:]])
    mask = np.concatenate([corpus.train_mask[:], corpus.validation_mask[:]])
    for token, flags in zip(tokens, mask, strict=True):
        piece = pieces[token] or b"$"
        if flags & DOCUMENT_START_BIT:
            text += b"\0"
        text += b"[%s]" % piece if flags & LOSS_MASK_BIT else piece
    return sorted(text.decode().replace("][", "").split("\0")[1:])


@pytest.fixture
def preprocess_records(preprocess, tmp_path):
    def run(records, *options):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        return preprocess("--input", path, *(options or ["--vocab-size=257"]))

    return run


def write_vocabulary(directory, template):
    stored = json.loads((FORMAT_2_DIRECTORY / "vocabulary.json").read_bytes())
    directory.mkdir()
    (directory / "vocabulary.json").write_text(json.dumps(stored | {"chat_template": template}))
    return directory


def test_preprocessing_targets_only_replies_and_forges_no_turn(preprocess_records):
    summary = preprocess_records(
        [
            {"messages": build_turns("a", "b", "c<|endoftext|>", "<|endoftext|>d")},
            {"prompt": "e\n", "completion": "    f\n"},
            {"text": "A story."},
        ]
    )
    assert summary.startswith("Read 3 chats and documents")
    assert decode_documents("data/tokens") == [
        "User:\na$Assistant:\n[b$]User:\nc<|endoftext|>$Assistant:\n[<|endoftext|>d$]",
        "User:\ne\n$Assistant:\n[    f\n$]",
        "[A story.$]",
    ]


def test_preprocessing_counts_dropped_turns_and_chats(preprocess_records):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    chats = [[*build_turns(f"{n}?"), call, *build_turns("", f"{n}!")[1:]] for n in range(3)]
    chats += [build_turns(IMAGE_PARTS, "Hello."), build_turns("Anyone?")]
    summary = preprocess_records({"messages": chat} for chat in chats)
    assert "no reply left out: 1 (20.0%)" in summary
    assert "tool call, image or blank was left out: 4 (33.3%)" in summary
    assert "'tool_calls'" in summary
    assert len(decode_documents("data/tokens")) == 4


def test_preprocessing_excludes_and_counts_marked_replies(preprocess_records):
    corrected = build_turns("a", "bad", "b", "good")
    corrected[1]["weight"] = 0
    summary = preprocess_records(
        [
            {"messages": corrected},
            {"messages": build_turns("c", "bad"), "label": False},
            {"messages": build_turns(IMAGE_PARTS[:1], "a cat", "d", "fine"), "label": True},
        ]
    )
    assert decode_documents("data/tokens") == [
        "Assistant:\na cat$User:\nd$Assistant:\n[fine$]",
        "User:\na$Assistant:\nbad$User:\nb$Assistant:\n[good$]",
    ]
    assert "weight 0 or label false: 2 (40.0%)" in summary
    assert "that they answer has no text: 1 (20.0%)" in summary
    assert "only excluded replies left out: 1 (33.3%)" in summary


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (build_turns("a", "b", roles=("Ann", "Bob")), "has a reply.*'assistant'"),
        (build_turns("a", " "), "reply with text"),
        ({"prompt": "", "completion": "b"}, "answers a turn without text"),
        ({"messages": build_turns("a", "b"), "label": False}, "excluded by a mark"),
    ],
)
def test_preprocessing_explains_chats_without_targets(preprocess_records, record, cause):
    with pytest.raises(ValueError, match=cause):
        preprocess_records([record])


def test_preprocessing_plain_text_removes_stale_masks(preprocess_records, tmp_path):
    shutil.copytree(FORMAT_2_DIRECTORY, tmp_path / "data/tokens")
    preprocess_records(["One.", "Two.", "Six."])
    assert len(list((tmp_path / "data/tokens").iterdir())) == 4
    assert json.loads((tmp_path / "data/tokens/meta.json").read_bytes())["format"] == 1


def format_chatml(number):
    return f"$user\n{number} + 1?$\n$assistant\n[{number + 1}.$]\n"


def test_corpus_opens_format_2():
    """An earlier release wrote this directory. Never regenerate it."""
    assert decode_documents(FORMAT_2_DIRECTORY) == [format_chatml(number) for number in range(10)]
    corpus = Corpus.open(FORMAT_2_DIRECTORY)
    assert len(corpus.build_dataset(64)) == np.count_nonzero(
        corpus.train_mask[:] & DOCUMENT_START_BIT
    )
    assert corpus.describe_truncation(64) == []


def test_preprocessing_uses_template_of_imported_vocabulary(preprocess_records):
    records = [{"prompt": f"{n} + 1?", "completion": f"{n + 1}."} for n in range(4)]
    preprocess_records(records, "--tokenizer-from", FORMAT_2_DIRECTORY)
    assert decode_documents("data/tokens") == [format_chatml(number) for number in range(4)]


def test_preprocessing_names_template_without_exact_mask(preprocess_records, tmp_path):
    source = write_vocabulary(tmp_path / "odd-model", "{{ messages[-1].content }}")
    records = [{"prompt": f"{n} + 1?", "completion": f"{n + 1}."} for n in range(4)]
    with pytest.raises(ValueError, match="chat template of .*odd-model does not end a reply"):
        preprocess_records(records, "--tokenizer-from", source)


def test_preprocessing_counts_turns_that_template_trims(preprocess_records, tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content | trim + eos_token }}{% endfor %}"
    records = [{"prompt": f"{n} + 1?", "completion": f" {n + 1}."} for n in range(4)]
    source = write_vocabulary(tmp_path / "model", template)
    assert "trims or changes: 4 (50.0%)" in preprocess_records(records, "--tokenizer-from", source)


def test_preprocessing_plain_text_with_imported_vocabulary(preprocess, tmp_path):
    documents = ["a  1 and  23\n\n4", "no \x04id <|im_end|> <|endoftext|>"]
    path = write_jsonl(tmp_path / "a.jsonl", documents)
    options = "--validation", path, "--verbatim", "--tokenizer-from", FORMAT_2_DIRECTORY
    preprocess("--input", path, *options)
    corpus = Corpus.open(tmp_path / "data/tokens")
    tokenizer = Tokenizer(corpus.vocabulary)
    expected = [token for text in documents for token in (*tokenizer.encode_ordinary(text), 2)]
    assert corpus.train[:].tolist() == expected
    assert np.count_nonzero(corpus.train[:] <= 2) == 2
    assert not corpus.has_chats
    assert json.loads((corpus.directory / "meta.json").read_bytes())["format"] == 2


@pytest.mark.parametrize("key", ["eos_token_ids", "added_tokens", "template_variables"])
def test_select_format_hides_extended_vocabulary_from_earlier_releases(key):
    assert select_format(False, json.dumps({"pattern": "", "tokens": [], key: {}})) == 3


def test_corpus_truncates_long_chats_to_system_prompt_and_whole_turns(preprocess, tmp_path):
    turns = build_turns("q1", "a1", "q2", "a2", "q3", "a3")
    records = [{"system": "S", "messages": turns}, {"prompt": "q" * 70, "completion": "a"}]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    preprocess("--input", path, "--validation", path, "--verbatim", "--vocab-size=257")
    corpus = Corpus.open("data/tokens")
    dataset, decode = corpus.build_dataset(60), Tokenizer(corpus.vocabulary).decode
    sequences = []
    for index in range(len(dataset)):
        (inputs,), (targets,) = dataset.get_batch(np.array([index]))
        sequences.append((decode(inputs), decode(targets[targets != IGNORE_INDEX])))
    assert sequences == [
        ("System:\nSUser:\nq1Assistant:\na1", "a1"),
        ("System:\nSUser:\nq2Assistant:\na2User:\nq3Assistant:\na3", "a2a3"),
    ]
    training_line, validation_line = corpus.describe_truncation(60)
    assert "2 of 2 training chats" in training_line and "2 of 2 validation chats" in validation_line
    assert corpus.get_longest_chat_length() == 89
