import base64
import json
import shlex
from functools import partial

import numpy as np
import pytest
import tiktoken

from tests import support
from tests.data.corpora import generate_words

TRAIN = ["Once upon a time.", "â€œHi,â€ said Zoë.", "Seen twice."]
VALIDATION = ["Seen twice.", "Never seen.", "“Hi,” said Zoë."]


@pytest.fixture
def run_preprocessing(run_data_script, tmp_path, gpt2):
    for name, stories in (("train.txt", [*TRAIN, ""]), ("valid.txt", VALIDATION)):
        text = "".join(f"{story}\n<|endoftext|>\n" for story in stories)
        (tmp_path / name).write_text(text, encoding="utf-8")
    return partial(run_data_script, "data_preprocessing.py")


def load_tokens(tmp_path):
    directory = tmp_path / "data" / "tokens"
    metadata = json.loads((directory / "meta.json").read_text(encoding="utf-8"))
    train, validation = (
        np.fromfile(directory / f, "<u2").tolist() for f in ("train.bin", "val.bin")
    )
    assert (metadata["train"]["tokens"], metadata["validation"]["tokens"]) == (
        len(train),
        len(validation),
    )
    return train, validation, metadata


def test_verbatim_matches_tiktoken_without_network(
    run_preprocessing, tmp_path, encode_reference, no_network
):
    result = run_preprocessing(
        "--input=train.txt", "--validation=valid.txt", "--verbatim", **no_network
    )
    assert (result.returncode, result.stderr) == (0, "")
    train, validation, metadata = load_tokens(tmp_path)
    assert (train, validation) == (encode_reference(TRAIN), encode_reference(VALIDATION))
    assert (metadata["format"], metadata["synthetic"], metadata["train"]["stories"]) == (
        1,
        False,
        3,
    )

    saved = json.loads((tmp_path / "data/tokens/vocabulary.json").read_text(encoding="utf-8"))
    ranks = {base64.b64decode(token): rank for rank, token in enumerate(saved["tokens"])}
    rebuilt = tiktoken.Encoding(
        "saved", pat_str=saved["pattern"], mergeable_ranks=ranks, special_tokens={}
    )
    assert [*rebuilt.encode(TRAIN[1]), len(ranks)] == encode_reference(TRAIN[1:2])


def test_default_cleans_and_prints_each_count(run_preprocessing, tmp_path, encode_reference):
    result = run_preprocessing("--input=train.txt", "--validation=valid.txt")
    train, validation, metadata = load_tokens(tmp_path)
    assert train == encode_reference([TRAIN[0], "“Hi,” said Zoë.", TRAIN[2]])
    assert validation == encode_reference(["Never seen."])
    assert metadata["validation"]["stories"] == 1
    assert result.stdout.startswith("Read 6 documents (")
    for line in ("left out: 1 (14.3%)\n", "repaired: 2\n", "75.0% of it was left out"):
        assert line in result.stdout
    assert "surrogates" not in result.stdout


def test_overlap_is_printed_and_stored(preprocess, tmp_path, decode_splits):
    shared, novel = generate_words(0, 100), generate_words(1, 1100)
    (tmp_path / "a.txt").write_text(f"{generate_words(2, 300)} {shared}")
    (tmp_path / "b.txt").write_text(f"{shared} {novel}")
    arguments = "--input=a.txt", "--validation=b.txt", "--vocab-size=257"
    printed = preprocess(*arguments)
    overlap = decode_splits()[2]["validation_overlap"]
    assert overlap == pytest.approx(len(shared) / len(shared + novel), abs=0.01)
    assert f"Overlap: {overlap:.1%} of the validation text" in printed
    assert "Overlap: not measured" in preprocess(*arguments, "--verbatim")
    assert decode_splits()[2]["validation_overlap"] is None


def test_validation_quoted_from_training_is_replaced_aloud(preprocess, tmp_path, decode_splits):
    book = generate_words(0, 5000)
    (tmp_path / "book.txt").write_text(book)
    quotations = [book[start : start + 60] for start in range(0, 20_000, 400)]
    (tmp_path / "quotations.txt").write_text("<|endoftext|>".join(quotations))
    printed = preprocess("--input=book.txt", "--validation=quotations.txt", "--vocab-size=257")
    train, validation, metadata = decode_splits()
    assert sorted((train + validation).replace("\0", " ").split()) == sorted(book.split())
    assert (metadata["split"], metadata["validation_overlap"]) == ("position", 0)
    assert "The given validation split was left out" in printed
    assert len(list((tmp_path / "data" / "tokens").iterdir())) == 4


def test_long_book_is_split_by_position(run_preprocessing, tmp_path, encode_reference, gpt2):
    book = "".join(f"Chapter {n}.\n\n  It's “late”,  she said. \n" for n in range(60_000))
    (tmp_path / "book.txt").write_text(book, encoding="utf-8")
    result = run_preprocessing("--input=book.txt", "--verbatim", PYTHONPROFILEIMPORTTIME="1")
    train, validation, metadata = load_tokens(tmp_path)
    chunks = gpt2.encoding.decode(train + validation).split("<|endoftext|>")[:-1]
    assert train + validation == encode_reference(chunks)
    assert "".join(sorted(chunks, key=book.index)) == book.strip()
    assert len(validation) == pytest.approx(len(train) / 19, rel=0.1)
    assert "document" not in "".join(result.stdout.splitlines()[:3])
    assert metadata["split"] == "position"
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "tiktoken" in imported
    assert not imported & {"torch", "pandas"}


def test_failure_leaves_previous_tokens(run_preprocessing, tmp_path, get_error_line):
    run_preprocessing("--input=train.txt")
    before = load_tokens(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    assert "empty.txt holds no text" in get_error_line(run_preprocessing("--input=empty.txt"))
    assert "image.png" in get_error_line(
        run_preprocessing("--input=image.png", "--validation=valid.txt")
    )
    (tmp_path / "repeated.txt").write_text("Again.<|endoftext|>" * 9)
    assert "repeats itself" in get_error_line(
        run_preprocessing("--input=repeated.txt", "--validation=repeated.txt")
    )
    assert load_tokens(tmp_path) == before
    assert len(list((tmp_path / "data" / "tokens").iterdir())) == 4


def test_sample_is_used_only_when_named(
    run_preprocessing, run_data_script, tmp_path, get_error_line
):
    run_data_script("data_sample.py", "--stories=40")
    message = get_error_line(run_preprocessing())
    assert all(
        alternative in message for alternative in ("data_download.py", "--input", "data_sample.py")
    )
    assert "synthetic" in run_preprocessing("--input=data/sample").stdout
    metadata = load_tokens(tmp_path)[2]
    assert (metadata["synthetic"], metadata["split"], metadata["train"]["stories"]) == (
        True,
        "given",
        40,
    )


def test_missing_tokenizer_without_network_is_one_line(
    run_data_script, tmp_path, get_error_line, no_network
):
    (tmp_path / "a.txt").write_text("A story.", encoding="utf-8")
    cache = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    result = run_data_script("data_preprocessing.py", "--input=a.txt", **cache, **no_network)
    assert "tokenizer" in get_error_line(result)


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_unknown_encoding_is_rejected(run_data_script, get_error_line, encoding):
    assert encoding in get_error_line(
        run_data_script("data_preprocessing.py", "--encoding", encoding)
    )


@pytest.fixture
def notes_input(tmp_path):
    lines = [f"Note {number} is about {number**3}." for number in range(60)]
    (tmp_path / "my notes.txt").write_text("\n\n".join(lines), encoding="utf-8")
    return "--input=my notes.txt"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    "name", ["meta.json", "train.bin", "val.bin", "val.mask", "vocabulary.json"]
)
def test_preprocessing_does_not_replace_a_users_file(preprocess, notes_input, tmp_path, name):
    (tmp_path / name).write_bytes(b'{"format": "mine"}')
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match=f"{name} would be overwritten"):
        preprocess(notes_input, "--vocab-size=257", "--out=.")
    assert read_files(tmp_path) == before


def test_replaced_tokens_are_reported_with_their_command(
    preprocess, notes_input, tmp_path, monkeypatch
):
    assert "Replaced" not in preprocess(
        notes_input, "--vocab-size=265", "--separator=line", "--verbatim"
    )
    first = read_files(tmp_path / "data/tokens")
    command = json.loads(first.pop("meta.json"))["command"]
    printed = preprocess(notes_input, "--vocab-size=257")
    assert "from my notes.txt" in printed
    assert command in printed
    assert command.startswith("python data/data_preprocessing.py ")
    monkeypatch.chdir(tmp_path / "data")
    preprocess(*shlex.split(command)[2:], "--out", tmp_path / "again")
    assert first.items() <= read_files(tmp_path / "again").items()


def test_single_document_note_suggests_separators(preprocess, notes_input, decode_splits):
    printed = preprocess(notes_input, "--vocab-size=257")
    assert "--separator blank-line" in printed
    assert "--separator line" in printed
    assert "--separator" not in preprocess(
        notes_input, "--vocab-size=257", "--separator=blank-line"
    )
    assert [decode_splits()[2][split]["stories"] for split in ("train", "validation")] == [54, 6]


@pytest.mark.parametrize("text", ["One.\nTwo.\nThree.\n", "abcdefghijk", "日本語の本"])
def test_very_short_text_gives_two_usable_splits(preprocess, tmp_path, decode_splits, text):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    preprocess("--input=a.txt", "--vocab-size=257")
    train, validation, metadata = decode_splits()
    assert "".join(sorted((train + validation).split("\0"), key=text.index)) == text.strip()
    assert min(metadata["train"]["tokens"], metadata["validation"]["tokens"]) >= 2


def test_single_character_is_rejected(preprocess, tmp_path):
    (tmp_path / "a.txt").write_text("a", encoding="utf-8")
    with pytest.raises(ValueError, match="too short"):
        preprocess("--input=a.txt", "--vocab-size=257")


@pytest.mark.parametrize("source", ["tokens", "run", "run/best.pt"])
def test_tokenizer_from_copies_vocabulary_exactly(
    preprocess, notes_input, tmp_path, decode_splits, source
):
    support.write_tokens(tmp_path / "tokens")
    support.save_model(support.build_random_model(), tmp_path / "run" / "best.pt")
    preprocess(notes_input, f"--tokenizer-from={source}")
    assert (tmp_path / "data/tokens/vocabulary.json").read_bytes() == support.VOCABULARY.encode()
    text = (tmp_path / "my notes.txt").read_text()
    assert "".join(sorted("".join(decode_splits()[:2]).split("\0"), key=text.index)) == text


def test_vocab_size_is_suggested_only_for_poor_compression(preprocess, tmp_path, gpt2):
    for text, is_poor in (
        ("Жили-были дед да баба.", True),
        ("Once there lived an old man.", False),
    ):
        (tmp_path / "a.txt").write_text(text, encoding="utf-8")
        assert ("--vocab-size" in preprocess("--input=a.txt")) == is_poor


def test_vocab_size_needs_no_network(
    run_data_script, notes_input, tmp_path, no_network, get_error_line
):
    cache = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    run = partial(run_data_script, "data_preprocessing.py", notes_input, **cache, **no_network)
    assert run("--vocab-size=265").returncode == 0
    assert "65,536" in get_error_line(run("--vocab-size=65537"))
