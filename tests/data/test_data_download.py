"""The real script, against a hub on loopback and against local directories."""

import io
import json
import random
import shutil
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data import data_download
from data.data_download import TINYSTORIES
from tests.data.fake_hub import FakeHub
from tests.support import ROOT

TRAIN = ["", *(f"Story {number}.\n\nThe end." for number in range(1, 2400))]
VALIDATION = [TRAIN[1], *(f"Another story, {number}." for number in range(1, 150))]
FIRST_SHARD = "data/train-00000-of-00002-0a.parquet"
VALIDATION_SHARD = "data/validation-00000-of-00001-2c.parquet"


def encode_parquet(row_group_size=500, **columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=row_group_size)
    return file.getvalue()


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def build_chat(prompt, reply, **reply_keys):
    user, assistant = {"role": "user", "content": prompt}, {"role": "assistant", "content": reply}
    return [user, assistant | reply_keys]


TINYSTORIES_FILES = {
    "README.md": b"---\nlicense: cdla-sharing-1.0\n---\n",
    "TinyStories-train.txt": b"The repository also holds text files, which are not the splits.",
    FIRST_SHARD: encode_parquet(text=TRAIN[:1200]),
    "data/train-00001-of-00002-1b.parquet": encode_parquet(text=TRAIN[1200:]),
    VALIDATION_SHARD: encode_parquet(text=VALIDATION),
}
SUBSET_FILES = {
    "README.md": b"""---
configs:
- config_name: web
  data_files: [{split: train, path: "web/*"}]
- config_name: chats
  data_files:
  - {split: train_sft, path: chats/a.parquet}
  - {split: test_gen, path: chats/b.parquet}
  - {split: test_sft, path: chats/c.parquet}
---
""",
    "web/0.parquet": encode_parquet(text=TRAIN[1:101], score=range(100)),
    "chats/a.parquet": encode_parquet(messages=[build_chat("A?", "a."), build_chat("D?", "d.")]),
    "chats/b.parquet": encode_parquet(messages=[build_chat("B?", "b.")]),
    "chats/c.parquet": encode_parquet(messages=[build_chat("C?", "c.")]),
}


@pytest.fixture
def hub():
    with FakeHub() as server:
        server.repositories = {TINYSTORIES: dict(TINYSTORIES_FILES), "owner/mixed": SUBSET_FILES}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(run_data_script, hub, tmp_path):
    return partial(
        run_data_script,
        "data_download.py",
        HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
        HF_HOME=str(tmp_path / "home"),
        HF_HUB_CACHE=str(tmp_path / "home" / "hub"),
        HF_DATASETS_CACHE=str(tmp_path / "home" / "datasets"),
        HF_HUB_OFFLINE="0",
        HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",  # a request to another host
        NO_PROXY="127.0.0.1",
    )


def read_texts(directory, split):
    return pq.read_table(directory / f"{split}.parquet")["text"].to_pylist()


def assert_succeeded(result):
    assert (result.returncode, result.stderr) == (0, "")


def test_download_replaces_a_different_limit_and_survives_faults(
    download, hub, tmp_path, preprocess, encode_reference
):
    """Each run meets a rate limit, an unavailable server and a cut connection."""
    raw = tmp_path / "data/raw"
    faults = [
        ("HEAD", "README.md", 429),
        ("GET", "/tree/", 503),
        ("GET", FIRST_SHARD, "disconnect"),
        ("GET", VALIDATION_SHARD, 429),
    ]
    hub.faults = list(faults)
    for limit in (7, 1300):
        assert_succeeded(download("--limit", limit))
        assert read_texts(raw, "train") == TRAIN[:limit]
        assert read_texts(raw, "validation") == VALIDATION[: min(limit, 100)]
        assert any("00001-of-00002" in path for path in hub.requested_paths) == (limit > 1200)
        assert hub.faults == []

    hub.faults = faults[1:]  # README.md is cached by now
    assert_succeeded(download())
    assert hub.faults == []
    assert (read_texts(raw, "train"), read_texts(raw, "validation")) == (TRAIN, VALIDATION)
    assert len(list(raw.iterdir())) == 3

    hub.requested_paths.clear()
    assert "already" in download().stdout
    assert_succeeded(download("--out=offline", "--limit=9", HF_HUB_OFFLINE="1"))
    assert read_texts(tmp_path / "offline", "train") == TRAIN[:9]
    assert hub.requested_paths == []

    preprocess()
    for name, expected in (("train.bin", TRAIN[1:]), ("val.bin", VALIDATION[1:])):
        tokens = np.fromfile(tmp_path / "data/tokens" / name, "<u2")
        assert tokens.tolist() == encode_reference(expected)


def test_download_failure_leaves_nothing(download, hub, tmp_path, get_error_line):
    hub.repositories[TINYSTORIES][VALIDATION_SHARD] = b"truncated"
    assert "run again" in get_error_line(download("--limit=5"))
    assert not (tmp_path / "data" / "raw").exists()


def test_limit_reads_little_of_a_large_row_group_and_exits_cleanly(download, hub, tmp_path):
    rng = random.Random(0)
    rows = [rng.randbytes(400).hex() for _ in range(30_000)]
    content = encode_parquet(len(rows), text=rows)
    hub.repositories[TINYSTORIES][FIRST_SHARD] = content
    assert_succeeded(download("--limit=10"))
    assert read_texts(tmp_path / "data/raw", "train") == rows[:10]
    assert hub.sent_bytes < len(content) / 2


def test_download_takes_a_subset_and_its_own_test_split(
    download, preprocess, decode_splits, get_error_line
):
    assert "['web', 'chats']" in get_error_line(download("--dataset=owner/mixed"))
    assert_succeeded(download("--dataset=owner/mixed", "--subset=chats"))
    preprocess("--vocab-size=257")
    train, validation, metadata = decode_splits()
    assert train == "User:\nA?\0Assistant:\na.\0User:\nD?\0Assistant:\nd.\0"
    assert validation == "User:\nC?\0Assistant:\nc.\0"
    assert (metadata["dataset"], metadata["subset"]) == ("owner/mixed", "chats")


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("is_online", [True, False])
def test_demo_prefers_real_stories(
    download, hub, tmp_path, script_environment, no_network, is_online
):
    """The Makefile's own recipe, with a `python` that runs only the data scripts."""
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    run_script = f's=$1; shift; exec "{sys.executable}" "{ROOT}/$s" "$@"'
    python.write_text(f"#!/bin/sh\ncase $1 in data/*) {run_script};; esac")
    python.chmod(0o755)
    environment = script_environment | download.keywords | ({} if is_online else no_network)

    def run_demo():
        command = ["make", "-f", ROOT / "Makefile", "-o", ".venv/installed", "demo"]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    if is_online:  # but GPT-2's tokenizer is not on this hub
        rng = random.Random(0)
        words = ["".join(rng.choices("abcdefghij", k=6)) for _ in range(3000)]
        hub.repositories[TINYSTORIES][FIRST_SHARD] = encode_parquet(text=words)
    assert ("uses synthetic stories" in run_demo()) != is_online
    metadata = json.loads((tmp_path / "data/demo-tokens/meta.json").read_bytes())
    assert metadata["synthetic"] != is_online
    assert not {"raw", "tokens", "sample"} & {path.name for path in (tmp_path / "data").iterdir()}
    if is_online:
        hub.requested_paths.clear()
        run_demo()
        assert not any(TINYSTORIES in path for path in hub.requested_paths)


def test_download_error_without_network_suggests_alternatives(download, get_error_line, no_network):
    message = get_error_line(download(**no_network))
    assert "--input" in message
    assert "data_sample.py" in message


@pytest.fixture
def download_local(tmp_path, monkeypatch):
    """Write `files` into a directory, and run the script on it in this process."""
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # restored afterwards
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def run(files, *arguments, directory="corpus"):
        for name, content in files.items():
            (tmp_path / directory / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / directory / name).write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["data_download.py", "--dataset", directory, *arguments])
        data_download.main()

    return run


def test_local_dataset_without_a_held_out_split_replaces_one_with(
    download_local, preprocess, decode_splits, tmp_path
):
    download_local(SUBSET_FILES, "--subset=chats")
    download_local({}, "--subset=web", "--limit=50")
    names = {path.name for path in (tmp_path / "data/raw").iterdir()}
    assert names == {"train.parquet", "microlm-corpus.json"}
    preprocess("--vocab-size=257")
    train, validation, metadata = decode_splits()
    assert sorted((train + validation).split("\0")[:-1]) == sorted(TRAIN[1:51])
    assert metadata["split"] == "stories"
    assert "dataset" not in metadata


def test_local_dataset_is_read_again_after_a_change(download_local, tmp_path):
    for texts in (["One."], ["Two."]):
        download_local({"train.parquet": encode_parquet(text=texts)})
        assert read_texts(tmp_path / "data/raw", "train") == texts


def test_csv_dataset_keeps_text_that_looks_like_a_number_or_null(
    download_local, preprocess, decode_splits
):
    download_local({"train.csv": b"id,text\n1,007\n2,1.50\n", "test.csv": b"id,text\n3,NA\n"})
    preprocess("--vocab-size=257")
    assert decode_splits()[:2] == ("007\x001.50\0", "NA\0")


def test_json_dataset_keeps_turns_with_different_keys(download_local, preprocess, decode_splits):
    chats = [build_chat("A?", " a."), build_chat("B?", "b.", weight=0), build_chat("C?", "c.")]
    records = [{"messages": chat} for chat in chats]
    download_local(
        {"train.jsonl": encode_json_lines(records[:2]), "dev.jsonl": encode_json_lines(records[2:])}
    )
    preprocess("--vocab-size=257")
    assert decode_splits()[:2] == ("User:\nA?\0Assistant:\n a.\0", "User:\nC?\0Assistant:\nc.\0")


def test_download_keeps_every_column_but_binary_ones(download_local, tmp_path):
    download_local({"train.parquet": encode_parquet(title=["a"], body=["b"], image=[b"\0"])})
    assert pq.read_table(tmp_path / "data/raw/train.parquet").to_pydict() == {
        "title": ["a"],
        "body": ["b"],
    }


def test_split_option_selects_among_splits_with_other_names(download_local, tmp_path):
    files = {
        f"data/{name}-00000-of-00001.parquet": encode_parquet(text=[name]) for name in ("en", "fr")
    }
    with pytest.raises(ValueError, match="no split 'train'.*'en', 'fr'.*--split"):
        download_local(files)
    download_local({}, "--split=fr")
    assert read_texts(tmp_path / "data/raw", "train") == ["fr"]


@pytest.mark.parametrize(
    ("directory", "message"), [("corpus[1]", "glob pattern"), ("corpus", "cannot load")]
)
def test_unusable_local_directory_is_rejected(download_local, directory, message):
    with pytest.raises(ValueError, match=f"{message}.*--input"):
        download_local({"train.parquet": b"truncated"}, directory=directory)


def test_download_does_not_overwrite_a_users_file(download_local, tmp_path):
    content = encode_json_lines([{"text": "Mine."}])
    with pytest.raises(ValueError, match="train.jsonl would be overwritten"):
        download_local({"train.jsonl": content}, "--out=corpus")
    assert (tmp_path / "corpus/train.jsonl").read_bytes() == content
