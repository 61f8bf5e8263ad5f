import sys
from pathlib import Path

import numpy as np
import pytest

from model.runtime.atomic_write import WORK_DIRECTORY, atomic_write


def write_files(output_directory, content):
    with atomic_write(output_directory, index="index") as directory:
        for name in ("a", "index", "z"):
            (directory / name).write_bytes(content)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_atomic_write_keeps_unrelated_files(tmp_path):
    (tmp_path / "notes").write_bytes(b"mine")
    write_files(tmp_path, b"old")
    write_files(tmp_path, b"new")
    assert read_files(tmp_path) == {"a": b"new", "index": b"new", "z": b"new", "notes": b"mine"}


def test_atomic_write_removes_stale_files_only_on_success(tmp_path):
    for name in ("stale.txt", "notes"):
        (tmp_path / name).write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path, "index", ["*.txt"]):
        raise KeyboardInterrupt
    assert set(read_files(tmp_path)) == {"stale.txt", "notes"}
    with atomic_write(tmp_path, "index", ["*.txt", "stale*"]) as directory:
        (directory / "new.txt").write_bytes(b"new")
    assert read_files(tmp_path) == {"new.txt": b"new", "notes": b"old"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot rename a mapped file")
def test_atomic_write_keeps_old_bytes_for_open_reader(tmp_path):
    write_files(tmp_path, b"old")
    mapped = np.memmap(tmp_path / "a", mode="r")
    write_files(tmp_path, b"n")
    assert bytes(mapped) == b"old"


def test_atomic_write_removes_new_directory_on_interrupt(tmp_path):
    with (
        pytest.raises(KeyboardInterrupt),
        atomic_write(tmp_path / "out", index="index") as directory,
    ):
        (directory / "a").write_bytes(b"half")
        raise KeyboardInterrupt
    assert read_files(tmp_path) == {}


@pytest.mark.parametrize("failing_move", range(6))
def test_atomic_write_rolls_back_failed_move(tmp_path, monkeypatch, failing_move):
    write_files(tmp_path, b"old")
    original_files, move_indices, replace = read_files(tmp_path), iter(range(100)), Path.replace

    def replace_or_fail(source, target):
        if (tmp_path / "index").exists():  # the state after a power failure here
            assert (tmp_path / "a").read_bytes() == (tmp_path / "z").read_bytes() == b"old"
        if next(move_indices) == failing_move:
            raise PermissionError
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(ValueError, match="in use"):
        write_files(tmp_path, b"new")
    assert read_files(tmp_path) == original_files


def test_atomic_write_removes_stale_temporary_files(tmp_path):
    (tmp_path / WORK_DIRECTORY / "new").mkdir(parents=True)
    (tmp_path / WORK_DIRECTORY / "new" / "half").write_bytes(b"half")
    write_files(tmp_path, b"new")
    assert set(read_files(tmp_path)) == {"a", "index", "z"}


def test_atomic_write_rejects_concurrent_writer(tmp_path):
    with atomic_write(tmp_path, index="index") as directory:
        (directory / "index").write_bytes(b"first")
        with pytest.raises(ValueError, match="another command"):
            write_files(tmp_path, b"second")
    assert read_files(tmp_path) == {"index": b"first"}
