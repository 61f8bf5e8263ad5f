import json
import re
import runpy
import sys
from itertools import product
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from tests.support import ROOT


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["make_chats.py"])
    return lambda: runpy.run_path(str(ROOT / "examples/make_chats.py"), run_name="__main__")


def test_make_chats_writes_replies_that_contain_requested_words(run_example):
    stories = [
        f"Once a {size} {pet} lived here. It liked {food}. " + "Then it ran and ran. " * length
        for size, pet, food, length in product(
            ("big", "tiny"), ("cat", "hen"), ("jam", "pie"), (15, 40)
        )
    ]
    Path("data/raw").mkdir(parents=True)
    parquet.write_table(pyarrow.table({"text": [*stories, ""]}), "data/raw/train.parquet")
    run_example()
    chats = [json.loads(line)["messages"] for line in Path("chats.jsonl").read_text().splitlines()]
    assert len(chats) == 8
    for chat in chats:
        for prompt, reply in zip(chat[::2], chat[1::2], strict=True):
            words = re.search(r"words (\w+), (\w+) and (\w+)\.", prompt["content"]).groups()
            assert re.search(".*".join(words), reply["content"])


def test_make_chats_names_download_command_if_input_is_missing(run_example):
    with pytest.raises(SystemExit, match="data_download.py"):
        run_example()
