"""Runs that earlier releases interrupted resume to the result that those releases gave.

Never regenerate the fixtures. Their validation text has letters that their training text lacks.
"""

import shutil
from pathlib import Path

import pytest

from tests.support import read_metrics_log, train_in_process

STOPPED = Path(__file__).parent / "stopped"


def resume_run(name, directory):
    shutil.copy(STOPPED / name, directory / "last.pt")
    train_in_process("--resume", "--out", directory, "--data", STOPPED / "tokens")
    return read_metrics_log(directory)


def test_format_1_resumes_from_step_15_of_30(tmp_path):
    records = resume_run("format_1.pt", tmp_path)
    assert [record["step"] for record in records] == list(range(16, 31))
    assert records[-1]["validation_loss"] < 2.132 + 0.02


def test_format_2_resumes_in_cooldown_of_49_steps(tmp_path):
    records = resume_run("format_2.pt", tmp_path)
    assert [record["step"] for record in records] == list(range(191, 226))
    rates = [(225 - step) / 49 for step in range(190, 225)]
    assert [record["rate"] for record in records] == pytest.approx(rates, rel=0.02)
    assert records[-1]["validation_loss"] == pytest.approx(2.003, abs=0.02)
