import time
from pathlib import Path
from unittest.mock import Mock

from training.output_directory import OutputDirectory


def test_checkpoint_stays_pending_while_file_is_locked(tmp_path, monkeypatch):
    directory, replace = OutputDirectory(tmp_path), Path.replace
    directory.write_checkpoint("last.pt", Mock(write=lambda path: path.write_text("old")))

    def replace_unless_locked(source, target):
        if target.name == "last.pt":
            raise PermissionError
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_locked)
        patch.setattr(time, "sleep", lambda _: None)
        directory.write_checkpoint("last.pt", Mock(write=lambda path: path.write_text("new")))
    assert (tmp_path / "last.pt").read_text() == "old"
    assert directory.get_latest_path("last.pt").read_text() == "new"
    OutputDirectory(tmp_path).acquire_lock()
    assert (tmp_path / "last.pt").read_text() == "new"
