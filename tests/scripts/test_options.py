"""Every script's --help, and every numeric option at zero, negative, NaN and huge."""

import re
import runpy
import sys

import pytest

from tests.support import ROOT, SMALL_RUN_ARGUMENTS, run_script

SCRIPTS = [
    str(p.relative_to(ROOT)) for p in (*ROOT.glob("[a-z]*.py"), *ROOT.glob("data/data_*.py"))
]
SCRIPTS.remove("cli.py")


@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_help_has_example_and_imports_no_heavy_library(script):
    result = run_script(script, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "example:" in result.stdout
    assert "default" in result.stdout
    assert not re.search(
        r"\| +(torch|numpy|pyarrow|datasets|transformers)$", result.stderr, re.MULTILINE
    )


@pytest.mark.parametrize("script", ["train.py", "generate.py", "evaluate.py"])
def test_extreme_numeric_option_works_or_fails_in_one_line(
    script, trained, tokens_directory, tmp_path, monkeypatch, capsys
):
    base_arguments = {
        "train.py": ["--data", tokens_directory, *SMALL_RUN_ARGUMENTS, "--overwrite", "--out"],
        "generate.py": ["--checkpoint", trained / "best.pt", "--max-tokens", 5],
        "evaluate.py": ["--checkpoint", trained / "best.pt", "--data", tokens_directory],
    }[script]
    flags = re.findall(r"^  (--[a-z-]+) (?:N|X|GIB)\b", run_script(script, "--help").stdout, re.M)
    assert len(flags) >= 3
    success_count = 0
    for flag in flags:
        for value in ("0", "-1", "nan", "inf", "1e300", "9" * 30):
            arguments = [*base_arguments]
            if script == "train.py":
                arguments.append(tmp_path / f"{flag}{value}")
                if flag not in ("--steps", "--minutes", "--epochs", "--tokens"):
                    arguments += ["--steps", 1]
            monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), f"{flag}={value}"])
            try:
                runpy.run_path(str(ROOT / script), run_name="__main__")
                assert value != "nan"
                success_count += 1
                capsys.readouterr()
            except SystemExit as exit_error:
                message = capsys.readouterr().err or exit_error.code
                assert flag in message
                assert "\n" not in message.strip()
    assert success_count
