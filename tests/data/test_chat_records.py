import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.text.readers import Reader
from data.text.records import extract_documents, select_fields

PROMPT, REPLY = "  Hi.\n\nYou.\n", "    Hello.\n"
EXPECTED = [("user", PROMPT), ("assistant", REPLY)]


def build_turns(*contents, roles=("user", "assistant"), keys=("role", "content")):
    return [
        dict(zip(keys, (roles[index % 2], content), strict=True))
        for index, content in enumerate(contents)
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def write_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def write_in_each_format(directory, records):
    """Return the paths. CSV is included only if every value is a scalar."""
    (directory / "list.json").write_text(json.dumps(records, indent=1))
    (directory / "wrapped.json").write_text(json.dumps({"data": records}))
    if len(records) == 1:
        (directory / "one.json").write_text(json.dumps(records[0], indent=1))
    write_jsonl(directory / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), directory / "a.parquet")
    if not any(isinstance(value, list | dict) for value in records[0].values()):
        write_csv(directory / "a.csv", records)
    return list(directory.iterdir())


def read_chats(path, **options):
    return [
        [(turn.role, turn.content) for turn in chat]
        for chat, _ in Reader(**options).read_file(path)
    ]


def parse_records(*records, column=None):
    notes = []
    return list(extract_documents(select_fields(iter(records), column, notes), notes)), notes


def build_parts(key, **extra):
    return [[{key: text[:5], **extra}, {key: text[5:], **extra}] for text in (PROMPT, REPLY)]


MESSAGES = build_turns(PROMPT, REPLY)
SHAREGPT = build_turns(PROMPT, REPLY, roles=("human", "gpt"), keys=("from", "value"))
IMAGE_PARTS = [{"type": "image"}, {"type": "text", "text": PROMPT}]
RECORDS = {
    "messages": {"id": 1, "Messages": MESSAGES},
    "messages_and_rendered_text": {"text": "<s>Hi.", "messages": MESSAGES},
    "parts": {"messages": build_turns(IMAGE_PARTS, [{"type": "text", "text": REPLY}])},
    "parts_with_value": {"messages": build_turns(*build_parts("value", type="Text"))},
    "gemini": {
        "contents": build_turns(
            *build_parts("text"), roles=("user", "model"), keys=("role", "parts")
        )
    },
    "sharegpt": {"id": "a", "conversations": SHAREGPT},
    "alpaca": {"instruction": "  Hi.", "input": "You.\n", "output": REPLY, "text": "Below is"},
    "alpaca_without_input": {"output": REPLY, "instruction": PROMPT, "input": ""},
    "dolly": {"instruction": "  Hi.", "context": "You.\n", "response": REPLY, "category": "qa"},
    "completion": {"prompt": PROMPT, "completion": REPLY},
    "completion_and_rendered_text": {"text": "<s>Hi.", "prompt": PROMPT, "completion": REPLY},
    "messages_and_last_exchange": {"prompt": "a", "response": "b", "messages": MESSAGES},
    "completion_as_turns": {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
    "completion_repeats_prompt": {"prompt": PROMPT, "completion": MESSAGES},
    "question_answer": {"question": PROMPT, "answer": REPLY},
    "input_output": {"input": PROMPT, "output": REPLY},
}


@pytest.mark.parametrize("name", RECORDS)
def test_reader_gives_same_chat_for_each_layout_and_file_format(tmp_path, name):
    for path in write_in_each_format(tmp_path, [RECORDS[name]]):
        assert read_chats(path) == [EXPECTED], path.name


@given(st.lists(st.text(min_size=1), min_size=2, max_size=2))
def test_chat_parser_keeps_content_verbatim(contents):
    (chat,), _ = parse_records({"messages": build_turns(*contents)})
    assert [turn.content for turn in chat] == contents


def test_reader_reads_chats_from_semicolon_csv(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f'id;Completion;Prompt;System\n1;"{REPLY}";"{PROMPT}";Be kind.\n;;;\n')
    assert read_chats(path) == [[("system", "Be kind."), *EXPECTED], []]
    assert list(Reader().read_file(path))[1] == ("", True)


def test_reader_keeps_system_prompt_and_history(tmp_path):
    records = [
        {"system": "Be kind.", "conversations": SHAREGPT},
        {"system": [{"type": "text", "text": "Be kind."}], "messages": SHAREGPT},
        {"system_prompt": "Be kind.", "instruction": PROMPT, "response": REPLY},
        {"systemInstruction": {"parts": [{"text": "Be kind."}]}, **RECORDS["gemini"]},
        {"instruction": "2 + 2?", "output": 4, "history": [[PROMPT, REPLY]]},
        {"prompt": "2 + 2?", "response": 4, "history": SHAREGPT},
    ]
    with_system_prompt = [("system", "Be kind."), *EXPECTED]
    with_history = [*EXPECTED, ("user", "2 + 2?"), ("assistant", "4")]
    chats = read_chats(write_jsonl(tmp_path / "a.jsonl", records))
    assert chats == [with_system_prompt] * 4 + [with_history] * 2


@pytest.mark.parametrize("history", [[1], ["Hi.", "Hello."], [["Hi."]], '[["Hi.", "Hello."]]'])
def test_reader_rejects_malformed_history(tmp_path, history):
    record = {"prompt": "2 + 2?", "response": "4", "history": history}
    with pytest.raises(ValueError, match="record 1 holds a history"):
        read_chats(write_jsonl(tmp_path / "a.jsonl", [record]))


def test_reader_column_selects_plain_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [RECORDS["alpaca"]])
    assert list(Reader(column="text").read_file(path)) == [("Below is", True)]


@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_reader_rejects_turns_saved_as_text(tmp_path, serialize):
    (tmp_path / "a.tsv").write_text(f"id\tmessages\n1\t{serialize(build_turns('a', 'b'))}\n")
    with pytest.raises(ValueError, match="record 1 .* JSON Lines"):
        read_chats(tmp_path / "a.tsv")


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        ({"weight": 0}, True),
        ({"weight": 1}, False),
        ({"weight": None}, False),
        ({"train": False}, True),
        ({"loss": "False"}, True),
        ({"masked": True}, True),
        ({"masked": False}, False),
        ({"weight": "0.00"}, True),
        ({"weight": "1.00"}, False),
        ({"label": "No"}, True),
        ({"trainable": False}, True),
        ({"content": [{"text": "a", "weight": 0}, {"text": "b"}]}, True),
        ({"content": [{"text": "a", "weight": 1}, {"text": "b"}]}, False),
    ],
)
def test_chat_parser_obeys_turn_marks(mark, expected):
    (chat,), notes = parse_records({"messages": [MESSAGES[0], MESSAGES[1] | mark]})
    assert (chat[1].is_excluded, notes) == (expected, [])


@pytest.mark.parametrize("labels", [(False, True), (0, 1)])
@pytest.mark.parametrize("name", ["messages", "completion"])
def test_reader_obeys_record_labels_in_each_file_format(tmp_path, name, labels):
    records = [RECORDS[name] | {"label": label} for label in labels]
    for path in write_in_each_format(tmp_path, records):
        assert [chat[1].is_excluded for chat, _ in Reader().read_file(path)] == [True, False], (
            path.name
        )


def test_chat_parser_obeys_label_beside_selected_column():
    (chat,), _ = parse_records({"dialog": MESSAGES, "label": False}, column="dialog")
    assert chat[1].is_excluded


def test_reader_lists_ignored_keys_in_each_file_format(tmp_path):
    for path in write_in_each_format(tmp_path, [RECORDS["dolly"]]):
        reader = Reader()
        list(reader.read_file(path))
        assert "Ignored these keys of the records: 'category'." in reader.notes, path.name


def test_select_fields_mentions_pair_beside_plain_text():
    documents, (note,) = parse_records({"text": "A passage.", "question": "a", "answer": "b"})
    assert documents == ["A passage."]
    assert "'question', 'answer' as chats" in note


def test_chat_parser_lists_ignored_turn_keys_and_roles():
    messages = [
        {"from": "human", "value": "Weight?", "name": "Ann"},
        {"from": "function_call", "value": '{"name": "weigh"}'},
        {"from": "observation", "value": "20"},
        {"from": "gpt", "value": "20 grams.", "weight": 0.5},
    ]
    (chat,), notes = parse_records({"conversations": messages})
    assert [turn.content for turn in chat] == ["Weight?", "", "20", "20 grams."]
    assert notes == [
        "Ignored these keys of the chats: 'name', 'weight'.",
        "Left out the turns with these roles, as tool calls: 'function_call'.",
        "Kept the turns with these roles as context, not loss targets: 'observation'.",
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"chosen": MESSAGES, "rejected": MESSAGES},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": SHAREGPT[1]},
        {"input": {"messages": MESSAGES}, "preferred_output": "a", "non_preferred_output": "b"},
    ],
)
def test_reader_rejects_preference_pairs(tmp_path, record):
    for path in write_in_each_format(tmp_path, [record, record]):
        with pytest.raises(ValueError, match="preference pairs"):
            read_chats(path)


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([{"messages": [{"role": "user", "message": "a"}]}], "no 'content' key, but 'message'"),
        ([{"messages": [*MESSAGES, {"content": "a"}]}], "no role"),
        ([{"conversation": [{"human": "a", "bot": "b"}]}], "items are not turns"),
        ([{"question": "a", "answer": ["b", "c"]}], "list of 2 replies"),
        (MESSAGES, "single turn"),
        ([{"messages": MESSAGES, "label": label} for label in range(3)], "'label' ambiguous"),
    ],
)
def test_chat_parser_rejects_malformed_records_for_true_cause(records, cause):
    with pytest.raises(ValueError, match=cause):
        parse_records(*records)
