"""export.py's command line."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from model import UserError
from model.checkpoint import load_checkpoint
from model.runtime.atomic_write import WORK_DIRECTORY
from tests.model.llamas import write_llama
from tests.support import (
    ROOT,
    SMALL_RUN_ARGUMENTS,
    build_random_model,
    run_expecting_error,
    save_model,
    train_in_process,
)


@pytest.fixture
def checkpoint_path(tmp_path):
    return save_model(build_random_model(positions="rope"), tmp_path / "model.pt")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX file modes and signals")
def test_export_cleans_up_after_signal_and_respects_umask(checkpoint_path, tmp_path, run_export):
    output_directory = tmp_path / "hf"
    code = (
        "import cli, export, os, safetensors.torch as st; "
        "st.save_file = lambda *_, **__: os.kill(os.getpid(), 15); cli.run_script(export.main)"
    )
    arguments = ["--checkpoint", checkpoint_path, "--out", output_directory]
    result = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT)
    assert result.returncode == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == [checkpoint_path]

    (output_directory / WORK_DIRECTORY / "new").mkdir(parents=True)  # as after a power failure
    run_export(checkpoint_path, output_directory)
    (tmp_path / "reference").touch()
    modes = {path.stat().st_mode for path in output_directory.iterdir()}
    assert modes == {(tmp_path / "reference").stat().st_mode}


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids control codes in filenames")
def test_export_escapes_control_codes_in_path(checkpoint_path, tmp_path, run_export, capsys):
    run_export(checkpoint_path, tmp_path / "\x1b[2J")
    assert capsys.readouterr().out.endswith("\\x1b[2J\n")


def test_overwrite_removes_earlier_model_files(checkpoint_path, tmp_path, run_export):
    output_directory = write_llama(tmp_path / "hf", max_shard_size="20KB")
    (output_directory / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    (output_directory / "additional_chat_templates").mkdir()
    (output_directory / "additional_chat_templates/tool_use.jinja").write_text("stale")
    (output_directory / "notes.txt").write_text("not a model file")
    learned_path = save_model(build_random_model(positions="learned"), tmp_path / "learned.pt")
    run_export(learned_path, output_directory, "--overwrite")
    run_export(checkpoint_path, output_directory, "--overwrite")

    expected_files = read_files(run_export(checkpoint_path, tmp_path / "empty"))
    assert read_files(output_directory) == expected_files | {"notes.txt": b"not a model file"}
    assert AutoTokenizer.from_pretrained(output_directory).chat_template is None
    assert load_checkpoint(output_directory).tokenizer.chat_template is None


@pytest.mark.parametrize("filename", ["README.md", "adapter_config.json"])
def test_overwrite_rejects_other_directory(checkpoint_path, tmp_path, run_export, filename):
    (tmp_path / filename).write_text("{}")
    files = read_files(tmp_path)
    with pytest.raises(UserError, match="Change --out"):
        run_export(checkpoint_path, tmp_path, "--overwrite")
    assert read_files(tmp_path) == files


def test_gguf_error_for_learned_positions_gives_conversion_command(tmp_path):
    path = save_model(build_random_model(positions="learned"), tmp_path / "model.pt")
    arguments = ["--checkpoint", path, "--format", "gguf", "--out", tmp_path / "model.gguf"]
    message = run_expecting_error("export.py", *arguments)
    assert f"--init-from {path.as_posix()} --positions rope --data TOKEN_DIRECTORY" in message
    assert list(tmp_path.iterdir()) == [path]


def test_conversion_command_trains_on_original_tokens(
    tokens_directory, tmp_path, run_export, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arguments = ["--data", tokens_directory, "--positions", "learned", "--steps", 2]
    train_in_process(*SMALL_RUN_ARGUMENTS, *arguments, "--out", "my run")
    with pytest.raises(UserError) as error:
        run_export("my run", "model.gguf", "--format", "gguf")
    arguments = shlex.split(str(error.value).partition("python train.py")[2])
    train_in_process(*arguments, "--steps", 2, "--device", "cpu", "--validation-tokens", 64)
    original, converted = load_checkpoint("my run"), load_checkpoint("checkpoints/rope/last.pt")
    assert converted.data_checksums == original.data_checksums
    run_export("checkpoints/rope", "model.gguf", "--format", "gguf")
    assert (tmp_path / "model.gguf").read_bytes().startswith(b"GGUF")
