import bz2
import csv
import gzip
import io
import json
from itertools import groupby
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.text import json_files, readers
from data.text.records import RECORD_LIMIT

DOCUMENTS = ["Zoë ran, fell; and got up.\n\nThe end.", '"Hello," said Tom.', "NA", "123"]
FRAGMENTS = st.sampled_from([*'ab ,;|\t\n"\\[]{}é🙂', "text", "<|end"])
ANY_DOCUMENTS = st.lists(st.lists(FRAGMENTS, max_size=12).map("".join), max_size=6)


def encode_csv(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def encode_parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=3)
    return file.getvalue()


ENCODERS = {
    "a.txt": lambda documents: "".join(f"{document}\n<|endoftext|>\n" for document in documents),
    "one.csv": lambda documents: encode_csv([document] for document in ["text", *documents]),
    "comma.CSV": lambda documents: encode_csv([("id", "Text"), *enumerate(documents)]),
    "semicolon.csv": lambda documents: encode_csv([("id", "STORY"), *enumerate(documents)], ";"),
    "a.tsv": lambda documents: encode_csv([("id", "text"), *enumerate(documents)], "\t"),
    "a.jsonl": lambda documents: "".join(
        json.dumps({"id": 1, "text": s}) + "\n" for s in documents
    ),
    "list.json": lambda documents: json.dumps(
        [{"story": s, "x": [1]} for s in documents], indent=1
    ),
    "lines.json": lambda documents: "\n".join(
        json.dumps({"body": document}) for document in documents
    ),
    "wrapped.json": lambda documents: (
        json.dumps(
            {"version": 1, "data": {"rows": [{"text": document} for document in documents]}},
            indent=1,
        )
        if documents
        else "[]"
    ),
    "strings.json": lambda documents: json.dumps(documents, ensure_ascii=False),
}


@pytest.mark.parametrize("name", ENCODERS)
@given(documents=ANY_DOCUMENTS, block_size=st.integers(1, 40))
def test_reader_reads_or_counts_every_document_at_any_block_size(
    read_documents, name, documents, block_size
):
    with (
        patch.object(readers, "BLOCK_CHARACTERS", block_size),
        patch.object(json_files, "WHOLE_JSON_LIMIT", 100 * block_size if block_size % 2 else 50),
    ):
        actual, statistics = read_documents(name, ENCODERS[name](documents))
    assert actual == [document.strip() for document in documents if document.strip()]
    assert len(actual) + statistics.empty_dropped == len(documents)


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_reader_ignores_byte_order_mark_and_crlf(read_documents, name, encoding):
    content = ("\ufeff" + ENCODERS[name](DOCUMENTS).replace("\n", "\r\n")).encode(encoding)
    assert read_documents(name, content, encoding=encoding)[0] == DOCUMENTS


@pytest.mark.parametrize("name", ["a.txt", "comma.CSV", "strings.json"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_reader_rejects_another_encoding_until_it_is_named(read_documents, name, encoding):
    content = ENCODERS[name](DOCUMENTS).encode(encoding)
    with pytest.raises(ValueError, match=f"{name} is not utf-8.*--encoding"):
        read_documents(name, content)
    assert read_documents(name, content, encoding=encoding)[0] == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "empty"),
    [
        ("a.txt", "<|endoftext|>a<|endoftext|> \n<|endoftext|>b", 2),
        ("a.csv", "id,text\n1,a\n\n2,\n,\n \n4,b,,\n", 4),
        ("a.csv", "\n;;\nid;text;\n1;a;\n2;b;\n", 0),
        ("a.csv", "sep=;\nid;text\n1;a\n2;b\n", 0),
        ("a.csv", "My documents,\n# saved today, by me\nid, Text \n1,a\n2,b\n", 0),
        ("a.csv", ",body\n0,a\n1,b\n", 0),
        ("a.csv", "story,text\nx,a\ny,b\n", 0),
        ("a.jsonl", '{"x":"y"}\n\n{"text":"a"}\n{"text":null}\n{}\n{"text":"b"}', 4),
        ("a.json", '[null, {"text":"a"}, {"text":""}, {"text":"b"}]', 2),
        ("a.parquet", encode_parquet(id=[1, 2, 3, 4], Text=["a", None, "", "b"]), 2),
        ("a.parquet", encode_parquet(body=pa.array(["a", "b"]).dictionary_encode()), 0),
    ],
    ids=range(11),
)
def test_reader_handles_irregular_files(read_documents, name, content, empty):
    documents, statistics = read_documents(name, content)
    assert (documents, statistics.empty_dropped) == (["a", "b"], empty)


def test_csv_single_column_needs_no_quotes(read_documents):
    assert read_documents("a.csv", "text\nOne, two; three\n")[0] == ["One, two; three"]


def test_tsv_without_quoting_keeps_quote_marks(read_documents):
    content = 'id\ttext\n1\t"Go!"\n2\t"Hi," she said.\n3\t"Open\n4\tend\n'
    assert read_documents("a.tsv", content)[0] == ['"Go!"', '"Hi," she said.', '"Open', "end"]


def test_csv_document_read_as_header_is_reported(read_documents):
    assert read_documents("a.csv", "First one\nSecond one\n", notes := [])[0] == ["Second one"]
    assert "'First one'" in notes[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "kind;body\nstory;a\n"),
        ("a.jsonl", '{"kind": "story", "body": "a"}'),
        ("a.parquet", encode_parquet(kind=["story"], body=["a"])),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_reader_requires_column_option_for_unknown_name(read_documents, name, content):
    for column in (None, "wrong"):
        with pytest.raises(ValueError, match=r"'kind', 'body'.*--column"):
            read_documents(name, content, column=column)
    assert read_documents(name, content, column="body")[0] == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\0\1\2\3", "binary"),
        ("a.csv", b"\0\1\2\3", "binary"),
        ("a.json", b"\0\1\2\3", "binary"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "quote .* line 3"),
        ("a.csv", 'id,text\n1,"Hi," she said\n', "quote .* line 2"),
        ("a.csv", "id,text\n1,one, two\n", "line 2 .* 2 cells"),
        ("a.csv", "id,text\n1,one\nand two\n", "line 3 .* 2 cells"),
        ("a.csv", "text,text\na,b\n", "several"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2"),
        ("a.jsonl", '{"text": ["a"]}', "record 1 .* list"),
        ("a.json", '[{"text": "a"}', "line 1 column 15"),
        ("a.json", '[{"text": "a"} {"text": "b"}]', "line 1 column 16"),
        ("a.json", "[" * 100_000, "invalid"),
        ("a.parquet", b"", "parquet"),
        ("a.parquet", encode_parquet(text=["a"])[:-9], "parquet"),
        ("a.parquet", encode_parquet(text=[1]), "int, not text"),
    ],
    ids=range(16),
)
def test_reader_rejects_malformed_file_in_one_line(read_documents, name, content, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}") as error:
        read_documents(name, content)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["one.csv", "a.tsv", "a.jsonl", "list.json", "a.parquet"])
def test_reader_enforces_record_limit(read_documents, name):
    write = ENCODERS.get(name, lambda documents: encode_parquet(text=documents))
    line = "a" * 9999 + "\n"
    book = line * 300 + "end"
    assert read_documents(name, write([book]))[0] == [book]
    with pytest.raises(ValueError, match="limit of 16,000,000"):
        read_documents(name, write([line * (RECORD_LIMIT // len(line)) + "end"]))


@given(st.lists(st.sampled_from([*" \n\xa0\x1c.a", "'s", "the"]), max_size=60).map("".join))
def test_text_chunks_end_at_token_boundaries(gpt2, book):
    with patch.object(readers, "BLOCK_CHARACTERS", 4):
        chunks = [text for text, _ in readers.Reader().read_text(io.StringIO(f"a{book}"))]
    chunk_tokens = [token for text in chunks for token in gpt2.encoding.encode_ordinary(text)]
    assert chunk_tokens == gpt2.encoding.encode_ordinary(f"a{book}")


def test_text_reader_streams_a_long_document():
    file = io.StringIO("word " * 2_000_000)
    assert next(readers.Reader().read_text(file))[1] is False
    assert file.tell() <= 2 * readers.BLOCK_CHARACTERS


def encode_json_lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def test_json_records_may_spell_the_key_differently(read_documents):
    keys = ["text"] * 25 + ["Text", "STORY", "story"] * 20
    content = encode_json_lines(*({"id": 1, key: f"s{number}"} for number, key in enumerate(keys)))
    content += encode_json_lines({"text": None, "story": "last"})
    assert read_documents("a.jsonl", content)[0] == [*(f"s{n}" for n in range(85)), "last"]


def test_json_records_with_another_key_are_reported(read_documents):
    text_record, other = {"text": "a"}, {"body": "b"}
    with pytest.raises(ValueError, match="40 of 70 .*'body'.*--column"):
        read_documents("a.jsonl", encode_json_lines(*[text_record] * 30, *[other] * 40))
    read_documents("a.jsonl", encode_json_lines(text_record, text_record, other), notes := [])
    assert "1 of 3" in notes[0]


COMPRESSORS = {
    "gz": gzip.compress,
    "GZ": gzip.compress,
    "bz2": bz2.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_reader_decompresses_and_detects_truncation(read_documents, name, suffix):
    content = COMPRESSORS[suffix](("\ufeff" + ENCODERS[name](DOCUMENTS)).encode())
    assert read_documents(f"{name}.{suffix}", content)[0] == DOCUMENTS
    with pytest.raises(ValueError, match="truncated"):
        read_documents(f"{name}.{suffix}", content[:-12])


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.zip", "Unpack"), ("a.tar.gz", "Unpack"), ("a.XLSX", "as CSV"), ("a.pdf", "plain text")],
)
def test_unsupported_format_error_suggests_conversion(read_documents, name, advice):
    with pytest.raises(ValueError, match=advice) as error:
        read_documents(name, b"PK\3\4\x99\0")
    assert "--encoding" not in str(error.value)


@pytest.mark.parametrize("name", ["a.jl", "a.jsonlines", "a.ldjson", "a.txt", "a"])
def test_json_lines_is_detected_under_any_suffix(read_documents, name):
    assert read_documents(name, ENCODERS["a.jsonl"](DOCUMENTS))[0] == DOCUMENTS


@pytest.mark.parametrize("limit", [20, 1000], ids=["streamed", "whole"])
def test_json_with_several_lists_requires_column_option(read_documents, monkeypatch, limit):
    monkeypatch.setattr(json_files, "WHOLE_JSON_LIMIT", limit)
    content = json.dumps({"tags": ["x"], "train": [{"text": "a"}], "test": [{"text": "b"}]})
    with pytest.raises(ValueError, match="'train', 'test'.*--column train.text"):
        read_documents("a.json", content)
    assert read_documents("a.json", content, column="test.text")[0] == ["b"]


@pytest.mark.parametrize(
    "content",
    [
        '{"stories": ["a"]}',
        '{"text": ["a"], "id": [1]}',
        '{"text": "a", "id": [1]}',
        '{"version": 1, "stories": ["a"]}',
        '[{"text": "a", "score": NaN}, {"text": NaN}]',
    ],
)
def test_json_reader_accepts_other_layouts(read_documents, content):
    assert read_documents("a.json", content)[0] == ["a"]


def test_json_tags_are_not_taken_for_documents(read_documents):
    content = json.dumps({"text": DOCUMENTS[0], "tags": ["sad", "short"]})
    assert read_documents("a.json", content)[0] == DOCUMENTS[:1]


@pytest.mark.parametrize("limit", [20, 1000], ids=["streamed", "whole"])
class TestJsonWrapperObject:
    @pytest.fixture(autouse=True)
    def set_json_limit(self, monkeypatch, limit):
        monkeypatch.setattr(json_files, "WHOLE_JSON_LIMIT", limit)

    @pytest.mark.parametrize("key", ["stories", "text", "data.items"])
    def test_json_reads_list_of_strings(self, read_documents, key):
        assert read_documents("a.json", json.dumps({key: DOCUMENTS}))[0] == DOCUMENTS

    @pytest.mark.parametrize("items", [DOCUMENTS, [{"text": document} for document in DOCUMENTS]])
    def test_json_description_is_not_taken_for_documents(self, read_documents, items):
        content = json.dumps({"text": "Some stories.", "items": items})
        with pytest.raises(ValueError, match="'text' and a list under 'items'") as error:
            read_documents("a.json", content)
        column = str(error.value).removesuffix(".").split()[-1]
        assert read_documents("a.json", content, column=column)[0] == DOCUMENTS
        assert read_documents("a.json", content, notes := [], column="text")[0] == ["Some stories."]
        assert "'items' was not read" in notes[0]

    @pytest.mark.parametrize(
        "table",
        [
            {"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}},
            {"0": {"text": "a"}, "1": {"text": "b"}},
            {"columns": ["text"], "index": [0, 1], "data": [["a"], ["b"]]},
        ],
        ids=["columns", "index", "split"],
    )
    @pytest.mark.parametrize("column", [None, "text"])
    def test_json_pandas_table_error_suggests_records_orient(self, read_documents, table, column):
        with pytest.raises(ValueError, match="orient='records'"):
            read_documents("a.json", json.dumps(table), column=column)


@pytest.mark.parametrize("column", [None, "text"])
def test_text_file_with_header_is_read_as_table(read_documents, column):
    for content in (
        ENCODERS["a.tsv"](DOCUMENTS),
        "Title\t\n" + encode_csv([("text", "id"), *((s, 1) for s in DOCUMENTS)], "\t"),
    ):
        assert read_documents("a.txt", content, column=column)[0] == DOCUMENTS


@pytest.mark.parametrize("title", ["Story, story", "Text", "\tStory", "Text; and context"])
def test_text_title_is_not_taken_for_header(read_documents, title):
    assert read_documents("a.txt", f"{title}\nOnce.")[0] == [f"{title.strip()}\nOnce."]


def test_reader_reports_inapplicable_options(read_documents):
    assert read_documents("a.txt", ENCODERS["comma.CSV"](DOCUMENTS), column="text")[0] == DOCUMENTS
    with pytest.raises(ValueError, match="--column"):
        read_documents("a.txt", "Once upon a time.\nThe end.", column="text")
    read_documents("a.csv", ENCODERS["comma.CSV"](DOCUMENTS), notes := [], separator="line")
    assert "--separator is for text files" in notes[0]


def test_zstd_long_window_error_suggests_decompression(read_documents):
    """A frame that declares a window of 2 GB, as zstd --long=31 writes from a pipe."""
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + b"\x09\x00\x00a"
    with pytest.raises(ValueError, match="zstd -d --long=31"):
        read_documents("a.txt.zst", frame)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_reader_selects_nested_column(read_documents, name):
    post = {"by": "Al", "part": {"body": "a"}}
    content = (
        encode_json_lines({"post": post}) if name == "a.jsonl" else encode_parquet(post=[post])
    )
    with pytest.raises(ValueError, match="'post.part.body'"):
        read_documents(name, content)
    assert read_documents(name, content, column="post.part.body")[0] == ["a"]


@given(st.lists(st.sampled_from([*"ab \n\n", "<|endoftext|>"])).map("".join), st.integers(1, 9))
def test_separator_splits_documents_at_any_block_size(read_documents, text, block_size):
    marked = text.replace("<|endoftext|>", "\n\n").split("\n")
    paragraphs = ["\n".join(run) for _, run in groupby(marked, lambda line: not line.strip())]
    with patch.object(readers, "BLOCK_CHARACTERS", block_size):
        for separator, parts in (("line", marked), ("blank-line", paragraphs)):
            documents, _ = read_documents("a.txt", text, separator=separator)
            assert documents == [part.strip() for part in parts if part.strip()]
