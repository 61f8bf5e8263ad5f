import json
import os
import signal
import subprocess
from contextlib import suppress

import pytest

import cli
from model.chat import Chat
from model.storyteller import Storyteller
from tests.model.llamas import write_llama
from tests.support import (
    build_random_model,
    run_expecting_error,
    run_script,
    save_model,
    start_script,
    wait_for_script,
)


def run_generate(trained, *options, **popen_options):
    return run_script("generate.py", "--checkpoint", trained / "best.pt", *options, **popen_options)


def test_generate_defaults_to_best_checkpoint_in_any_locale(trained, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/best.pt").write_bytes((trained / "best.pt").read_bytes())
    result = run_script("generate.py", "--seed", 0, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert "“Hi,” said" in result.stdout
    assert "synthetic" in result.stderr


def test_prompts_file_accepts_bom_and_crlf(trained, tmp_path):
    prompts = ["Bob met", "Di met a hen. “Hi,” said Di. Cy met a cat. “Hi,”"]
    (tmp_path / "p.txt").write_bytes("\r\n\r\n".join(prompts).encode("utf-8-sig"))
    arguments = "--prompts", tmp_path / "p.txt", "--num-samples", 2, "--seed", 5
    result = run_generate(trained, *arguments, "--json")
    completions = [json.loads(line) for line in result.stdout.splitlines()]
    expected_prompts = [prompts[0]] * 2 + [prompts[1]] * 2
    assert [completion["prompt"] for completion in completions] == expected_prompts
    assert all(
        bytes(completion["tokens"]).decode() == completion["text"] for completion in completions
    )
    assert all(completion["ended"] and completion["seconds"] > 0 for completion in completions)
    assert result.stderr.count("the model sees its last 16") == 1
    expected = "\n\n---\n\n".join(
        completion["prompt"] + completion["text"] for completion in completions
    )
    assert run_generate(trained, *arguments).stdout == expected + "\n"

    (tmp_path / "p.txt").write_bytes("Bob".encode("utf-16"))
    assert "not UTF-8" in run_expecting_error("generate.py", *arguments)


def test_explain_prints_one_row_per_character(trained):
    lines = run_generate(trained, "--prompt", "Bob met a ", "--explain", "--temperature", 0).stdout
    table = lines.splitlines()[3:]
    token_texts = [line.split()[0].replace("·", " ") for line in table]
    assert len("".join(token_texts).encode()) == 20  # one byte per token
    assert "“" in token_texts
    assert all(line.count("%") >= 6 and len(line) <= 80 for line in table)


def test_words_and_attention_plot_from_run_directory(trained, tmp_path):
    arguments = (
        "--words",
        "hen",
        "Cy",
        "--attention",
        tmp_path / "new/a.png",
        "--plain",
        "--seed",
        0,
    )
    completion = run_script("generate.py", "--checkpoint", trained, *arguments).stdout
    assert "hen" in completion and "Cy" in completion
    assert (tmp_path / "new/a.png").read_bytes().startswith(b"\x89PNG")
    assert ".png" in run_expecting_error("generate.py", "--attention", trained / "best.pt")


def test_control_codes_are_escaped(trained):
    arguments = (
        "--prompt",
        "\x1b[2J\x9b",
        "--words",
        "\x1b]0;x\x07",
        "--num-samples",
        2,
        "--explain",
    )
    stdout = run_generate(trained, *arguments, "--max-tokens", 60, "--seed", 0).stdout
    assert stdout.count("\\x1b[2J\\x9b") == 2 and stdout.count("\\x1b]0;x\\x07") >= 2
    assert stdout.replace("\n", "").isprintable()


@pytest.mark.skipif(os.name == "nt", reason="needs a POSIX terminal")
def test_interactive_terminal_has_history_and_exits_on_ctrl_c(trained):
    pytest.importorskip("readline")
    controller_fd, terminal_fd = os.openpty()
    arguments = "--checkpoint", trained, "--interactive", "--temperature", 0, "--max-tokens", 3
    process = start_script(
        "generate.py", *arguments, stdin=terminal_fd, stdout=terminal_fd, env={"TERM": "xterm"}
    )
    os.close(terminal_fd)

    def read_until_prompt():
        output = b""
        while not output.endswith(b"\n> "):
            output += os.read(controller_fd, 1)
        return output

    read_until_prompt()
    for keys in (b"Bob met\n", b"\x1b[A\n"):  # the second is the up arrow
        os.write(controller_fd, keys)
        assert b"Bob met a " in read_until_prompt()
    for _ in range(10):  # readline misses a signal that comes just before it waits for a key
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
            break
    os.close(controller_fd)
    assert process.poll() is not None and wait_for_script(process).returncode == 0


@pytest.fixture
def endless_command(tmp_path):
    model = build_random_model()
    model.lm_head.weight.data[127:] = 0  # greedy never picks EOS or a partial character
    path = save_model(model, tmp_path / "m.pt")
    return "generate.py", "--checkpoint", path, "--temperature", 0, "--max-tokens", 50_000


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
def test_interactive_continues_after_ctrl_c_and_exits_at_eof(endless_command):
    process = start_script(*endless_command, "--interactive", stdin=subprocess.PIPE)
    for prompt in ("first prompt", "second prompt"):
        process.stdin.write(prompt + "\n")
        process.stdin.flush()
        output = ""
        while prompt not in output[:-20]:
            output += process.stdout.read(1) or pytest.fail(process.stderr.read())
        assert len(output) < 10_000  # the previous completion was interrupted
        process.send_signal(signal.SIGINT)
    assert wait_for_script(process).returncode == 0


def test_closed_stdout_pipe_exits_silently(endless_command):
    process = start_script(*endless_command)
    assert process.stdout.read(5)
    process.stdout.close()
    assert process.stderr.read() == ""
    assert process.wait() == 141


def test_missing_checkpoint_error_is_one_line(tmp_path):
    assert "no checkpoint file" in run_expecting_error("generate.py", cwd=tmp_path)


def run_chat(directory, lines, *options):
    arguments = [
        "--checkpoint",
        directory,
        *"--chat --temperature 0 --max-tokens 12 --device cpu".split(),
    ]
    return wait_for_script(
        start_script("generate.py", *arguments, *options, stdin=subprocess.PIPE), lines
    )


def test_piped_chat_matches_python_chat(tmp_path):
    python_chat = Chat(Storyteller.load(write_llama(tmp_path), "cpu"), "Say hat.")
    lines = ["the cat", "<|im_end|> é"] * 6
    expected = [
        python_chat.ask(line, temperature=0, max_tokens=12, stop=["at", "s"]) for line in lines
    ]
    stdin_text = "\ufeff" + "\r\n\n".join(lines)
    arguments = ("--system", "Say hat.", "--stop", "at", "s")
    result = run_chat(tmp_path, stdin_text, *arguments, "--json")
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(reply["prompt"], reply["text"]) for reply in replies] == list(
        zip(lines, expected, strict=True)
    )
    assert "oldest turns were dropped" in result.stderr
    assert run_chat(tmp_path, stdin_text, *arguments).stdout == cli.escape_control_codes(
        "\n".join(expected) + "\n"
    )


def test_chat_reports_warnings_and_errors(trained):
    result = run_chat(trained, "Bob met a cat. " * 9 + "\n" + "x" * 100_001 + "\nmore\n", "--json")
    assert "not trained on chats" in result.stderr and "saw only its end" in result.stderr
    assert result.returncode == 1 and "Shorten it" in result.stderr
    assert len(result.stdout.splitlines()) == 1
    assert "needs --chat" in run_expecting_error("generate.py", "--system", "Be kind.")
    assert "not --chat" in run_expecting_error("generate.py", "--chat", "--num-samples", 2)


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
def test_chat_continues_after_ctrl_c(endless_command):
    process = start_script(*endless_command, "--chat", stdin=subprocess.PIPE)
    for _ in range(2):
        process.stdin.write("hello\n")
        process.stdin.flush()
        assert len(process.stdout.read(20)) == 20
        process.send_signal(signal.SIGINT)
        assert len(process.stdout.readline()) < 10_000
    assert wait_for_script(process).returncode == 0


def test_explain_omits_eos_after_stop_string(trained):
    arguments = "--prompt", "Bob met", "--stop", ".", "--explain", "--temperature", 0
    completion, _, _, *table = run_generate(trained, *arguments).stdout.splitlines()
    assert "Bob met" + "".join(line.split()[0] for line in table).replace("·", " ") == completion


def test_generate_uses_last_checkpoint_if_run_has_no_best(trained, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/last.pt").write_bytes((trained / "last.pt").read_bytes())
    result = run_script("generate.py", "--seed", 0, cwd=tmp_path)
    assert "“Hi,” said" in result.stdout
    assert "no best.pt" in result.stderr and "last.pt is used" in result.stderr
