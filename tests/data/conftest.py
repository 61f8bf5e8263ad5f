import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from data import data_preprocessing
from data.text import DOCUMENT_SEPARATOR
from data.text.bpe import load_gpt2_vocabulary
from data.text.cleaning import clean_text
from data.text.readers import Reader
from data.text.split_statistics import SplitStatistics
from model.tokenizer import Tokenizer

SCRIPT_DIRECTORY = Path(__file__).resolve().parents[2] / "data"


@pytest.fixture(scope="session")
def gpt2():
    try:
        return Tokenizer(load_gpt2_vocabulary())
    except ValueError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def encode_reference(gpt2):
    """The reference: tiktoken, one whole document at a time."""
    encode = gpt2.encoding.encode_ordinary
    return lambda documents: [token for text in documents for token in [*encode(text), 50256]]


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    """For property tests, which cannot use a function-scoped fixture."""
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def read_documents(module_directory):
    """Save `content` as the file `name`, and return its documents and their SplitStatistics."""

    def read(name, content, notes=None, **reader_options):
        path = module_directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode("utf-8"))
        statistics = SplitStatistics()
        reader = Reader(**reader_options, notes=[] if notes is None else notes)
        text = b"".join(clean_text(reader.read_file(str(path)), statistics, repair=False))
        documents = [document.decode("utf-8") for document in text.split(DOCUMENT_SEPARATOR)]
        assert documents.pop() == ""
        return documents, statistics

    return read


@pytest.fixture
def preprocess(tmp_path, monkeypatch, capsys):
    """Run preprocessing in this process, in an empty directory, and return what it prints."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["data_preprocessing.py", *map(str, arguments)])
        data_preprocessing.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def decode_splits(tmp_path):
    """Return a token directory's two texts, with NUL for end-of-text, and its meta.json."""

    def decode(directory="data/tokens"):
        directory = tmp_path / directory
        tokenizer = Tokenizer((directory / "vocabulary.json").read_text("utf-8"))
        token_bytes = [*tokenizer.pieces[:-1], b"\0"]
        splits = [np.fromfile(directory / name, "<u2") for name in ("train.bin", "val.bin")]
        texts = [b"".join(token_bytes[token] for token in split).decode() for split in splits]
        return *texts, json.loads((directory / "meta.json").read_bytes())

    return decode


@pytest.fixture
def script_environment():
    """An ASCII locale, and no waiting between retries."""
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    python_path = [str(Path(__file__).with_name("no_backoff")), os.environ.get("PYTHONPATH")]
    return os.environ | locale | {"PYTHONPATH": os.pathsep.join(filter(None, python_path))}


@pytest.fixture
def run_data_script(tmp_path, script_environment):
    """Run a script as a process, in an empty directory."""

    def run(name, *arguments, **environment):
        return subprocess.run(
            [sys.executable, SCRIPT_DIRECTORY / name, *map(str, arguments)],
            cwd=tmp_path,
            env=script_environment | environment,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )

    return run


@pytest.fixture
def get_error_line():
    """Return the message of a script that must have failed with one line."""

    def get_line(result):
        assert result.returncode != 0
        assert result.stdout == ""
        [line] = result.stderr.splitlines()
        assert line.startswith("error: ")
        return line

    return get_line


@pytest.fixture
def no_network():
    """Environment variables that point the hub at a loopback port where nothing listens."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{port.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
