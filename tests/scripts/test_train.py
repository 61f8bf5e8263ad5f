import json
import re
import shutil
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from tests import support
from tests.support import (
    ROOT,
    SMALL_RUN_ARGUMENTS,
    load_weights,
    read_metrics_log,
    run_expecting_error,
    run_script,
    train_in_process,
)


def test_training_lowers_loss_and_writes_outputs(trained):
    records = read_metrics_log(trained)
    assert [record["step"] for record in records] == list(range(121))
    prompt = next(support.generate_documents(1, seed=1))[:12]  # of the validation text
    validations = [record for record in records if "validation_loss" in record]
    assert validations[-1]["validation_loss"] < 0.3 < records[1]["loss"]
    assert validations[0]["step"] == 0
    assert all(record["samples"][0].startswith(prompt) for record in validations)
    best = min(validations, key=lambda record: record["validation_loss"])
    assert torch.load(trained / "best.pt", weights_only=True)["step"] == best["step"]
    assert load_weights(trained / "last.pt")["lm_head.weight"].shape == (
        support.EOS_TOKEN_ID + 1,
        32,
    )
    assert (trained / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_bigram_loss_exceeds_transformer_loss_with_clean_piped_output(
    trained, tokens_directory, tmp_path
):
    arguments = "--model", "bigram", "--steps", 120, "--out", tmp_path
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run_script(
        "train.py", "--data", tokens_directory, *SMALL_RUN_ARGUMENTS, *arguments, env=ascii_locale
    )
    bigram, transformer = (
        read_metrics_log(run)[-1]["validation_loss"] for run in (tmp_path, trained)
    )
    assert bigram > transformer + 0.3
    assert not re.search(r"%\||\x1b", result.stderr)
    assert "synthetic" in result.stdout
    run_script("plot.py", tmp_path, trained, "--out", tmp_path / "both.svg")
    assert all(
        run.name in (tmp_path / "both.svg").read_text("utf-8") for run in (tmp_path, trained)
    )


# 7 sequences a step, which no micro-batch size or process count divides.
REFERENCE_ARGUMENTS = [
    *SMALL_RUN_ARGUMENTS,
    *"--steps 6 --dtype float32 --tokens-per-step 224 --softmax-rows 16".split(),
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, tokens_directory):
    directory = tmp_path_factory.mktemp("reference")
    run_script("train.py", "--data", tokens_directory, *REFERENCE_ARGUMENTS, "--out", directory)
    return directory


def assert_same_run(first_run, second_run):
    losses = (
        [record["loss"] for record in read_metrics_log(run)[1:]] for run in (first_run, second_run)
    )
    assert next(losses) == pytest.approx(next(losses), abs=1e-4)
    weights = (load_weights(run / "last.pt") for run in (first_run, second_run))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


def test_memory_plan_does_not_change_weights(reference, tokens_directory, tmp_path):
    arguments = "--sequences-per-pass", 2, "--recomputed-blocks", 1
    result = run_script(
        "train.py", "--data", tokens_directory, *REFERENCE_ARGUMENTS, *arguments, "--out", tmp_path
    )
    assert "micro-batches of 2 sequences, gradient checkpointing in 1 block" in result.stderr
    assert_same_run(reference, tmp_path)


@pytest.mark.parametrize("arguments", ["--plain", "--all-rows"])
def test_sampled_softmax_loss_is_near_full_softmax_loss(
    tokens_directory, tmp_path, capsys, arguments
):
    common = "--data", tokens_directory, *SMALL_RUN_ARGUMENTS, "--epochs", 2, "--softmax-rows", 16
    train_in_process(*common, "--out", tmp_path / "fast")
    assert "sampled softmax" in capsys.readouterr().err
    train_in_process(*common, arguments, "--out", tmp_path / "full")
    assert "sampled softmax" not in capsys.readouterr().err
    fast, full = (
        read_metrics_log(tmp_path / name)[-1]["validation_loss"] for name in ("fast", "full")
    )
    assert fast == pytest.approx(full, abs=0.02)


def test_sample_prompt_is_escaped_and_tensorboard_is_logged(tokens_directory, tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    arguments = (
        "--steps",
        3,
        "--sample-prompt",
        "One\nTwo \x1b[2J",
        "--tensorboard",
        "--out",
        tmp_path,
    )
    train_in_process("--data", tokens_directory, *SMALL_RUN_ARGUMENTS, *arguments)
    assert "    One\n    Two \\x1b[2J" in capsys.readouterr().err
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    expected = [record["loss"] for record in read_metrics_log(tmp_path)[1:]]
    assert [event.value for event in logged] == pytest.approx(expected)
    train_in_process(
        "--data",
        tokens_directory,
        *SMALL_RUN_ARGUMENTS,
        "--steps",
        1,
        "--out",
        tmp_path,
        "--overwrite",
    )
    assert not list(tmp_path.glob("tensorboard/*"))


def test_plot_accepts_any_directory_name_and_backend(tokens_directory, tmp_path):
    directory, notebook = tmp_path / "cost_$5_$10 故事", {"MPLBACKEND": "no-such-backend"}
    result = run_script(
        "train.py",
        "--data",
        tokens_directory,
        *REFERENCE_ARGUMENTS,
        "--out",
        directory,
        env=notebook,
    )
    assert (directory / "loss.png").exists()
    assert "Warning" not in result.stderr


def test_plot_error_does_not_end_run(tokens_directory, tmp_path, capsys):
    train_in_process(
        "--data",
        tokens_directory,
        *REFERENCE_ARGUMENTS,
        "--out",
        tmp_path,
        plot_runs=lambda *_: 1 / 0,
    )
    assert "Finished" in capsys.readouterr().out


def test_progress_line_reports_mfu_and_remaining_time(
    tokens_directory, tmp_path, monkeypatch, capsys
):
    steps = Mock(wraps=support.train_script.train_step)
    clock = Mock(read_seconds=lambda: 3600.0 * steps.call_count)  # each step takes an hour
    monkeypatch.setattr("train.train_step", steps)
    monkeypatch.setattr("tests.support.Clock", lambda: clock)
    train_in_process(
        "--data", tokens_directory, *SMALL_RUN_ARGUMENTS, "--steps", 13, "--out", tmp_path
    )
    stderr = capsys.readouterr().err
    assert re.search(r"step 5, loss .*, MFU \d+%, 8:00:00 left", stderr)
    assert "would take roughly 11 hours" in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limit on address space")
def test_memory_limit_error_is_one_line(tokens_directory, tmp_path):
    import resource

    def limit_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**30,) * 2)

    code = "import train, psutil; print(psutil.Process().memory_info().vms)"
    size = int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    arguments = "--data", tokens_directory, "--out", tmp_path, "--device", "cpu"
    assert "GiB of memory" in run_expecting_error(
        "train.py", *arguments, preexec_fn=limit_address_space
    )


def test_missing_compiler_falls_back_to_eager(reference, tokens_directory, tmp_path):
    missing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    arguments = "--compile", "--out", tmp_path
    result = run_script(
        "train.py", "--data", tokens_directory, *REFERENCE_ARGUMENTS, *arguments, env=missing
    )
    assert result.stderr.count("continues uncompiled") == 1
    assert_same_run(reference, tmp_path)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_compile_cache_separates_cpu_capabilities(reference, tokens_directory, tmp_path):
    for capability in ("avx512", "avx2"):
        cpu = {
            "ATEN_CPU_CAPABILITY": capability,
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        }
        arguments = "--compile", "--out", tmp_path / capability
        run_script(
            "train.py", "--data", tokens_directory, *REFERENCE_ARGUMENTS, *arguments, env=cpu
        )
        assert_same_run(reference, tmp_path / capability)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_torchrun(*arguments):
    address_options = "--master-addr", "127.0.0.1", "--master-port", find_free_port()
    return run_script(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        *address_options,
        "train.py",
        *arguments,
    )


def run_two_ranks(script, *arguments, returncode=0):
    """Run two ranks as torchrun does, without its start-up time. Return their results."""
    environment = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    ranks = [
        support.start_script(script, *arguments, env=environment | {"RANK": rank}) for rank in "01"
    ]
    results = [support.wait_for_script(rank) for rank in ranks]
    assert [result.returncode for result in results] == [returncode] * 2, results
    return results


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs WSL")
def test_torchrun_matches_single_process_and_resumes_across_world_sizes(
    reference, tokens_directory, tmp_path
):
    two_process_run, first_run = tmp_path / "two", tmp_path / "one"
    result = run_torchrun(
        "--data",
        tokens_directory,
        *REFERENCE_ARGUMENTS,
        "--sequences-per-pass",
        3,
        "--out",
        two_process_run,
    )
    assert result.stdout.count("Finished") == result.stderr.count("parameters") == 1
    assert_same_run(reference, two_process_run)
    shutil.copytree(reference, first_run)
    run_two_ranks("train.py", "--resume", "--steps", 9, "--out", first_run, "--device", "cpu")
    run_script("train.py", "--resume", "--steps", 9, "--out", two_process_run, "--device", "cpu")
    assert_same_run(first_run, two_process_run)


def test_fine_tuning_learns_new_tokens_and_converts_positions(tokens_directory, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    arguments = "--positions", "learned", "--steps", 60, "--out", first
    run_script("train.py", "--data", tokens_directory, *SMALL_RUN_ARGUMENTS, *arguments)
    texts = list(support.generate_documents(200, names=("Zuzu", "Quq")))
    data = support.write_tokens(tmp_path / "t", *[support.encode_documents(texts)] * 2)
    arguments = "--init-from", first / "best.pt", "--data", data, "--out", second
    assert "--width 64 conflicts" in run_expecting_error("train.py", *arguments, "--width", 64)
    run_script(
        "train.py", *arguments, "--positions", "rope", "--steps", 100, "--tokens-per-step", 256
    )
    assert read_metrics_log(second)[1]["loss"] < 5  # a fresh model starts at log(265) = 5.6
    arguments = "--checkpoint", second / "best.pt", "--prompt", "Zu", "--temperature", 0, "--json"
    assert json.loads(run_script("generate.py", *arguments).stdout)["text"].startswith("zu met")
    # The names that only the first corpus had keep distinct rows.
    head = load_weights(second / "best.pt")["lm_head.weight"]
    assert torch.equal(head[1], head[2])
    assert len({tuple(head[token].tolist()) for token in (1, *b"ABCD")}) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data nowhere", "data_preprocessing.py"),
        ("--context-length 16384 --tokens-per-step 16384", "needs 16,385"),
        ("--width 30 --heads 4", "multiple of 8"),
        ("--tokens-per-step 100", "Use 96"),
        ("--width 16384 --layers 256 --ffn-width 65536", "needs at least"),
        ("--init-from none.pt", "no checkpoint file"),
        ("--resume", "no run to resume"),
        ("--steps 5 --minutes 1", "not allowed"),
        ("--out a-file/run", "cannot be written"),
    ],
)
def test_invalid_options_fail_in_one_line(tokens_directory, tmp_path, options, message):
    (tmp_path / "a-file").touch()
    command = "train.py", "--data", tokens_directory, *SMALL_RUN_ARGUMENTS, *options.split()
    assert message in run_expecting_error(*command, cwd=tmp_path)


def test_sampled_softmax_fine_tuning_unlearns_absent_tokens(trained, tmp_path):
    # The base model predicts lowercase.
    texts = (text.upper() for text in support.generate_documents(150))
    data = support.write_tokens(tmp_path / "t", *[support.encode_documents(texts)] * 2)
    arguments = "--init-from", trained, "--data", data, "--tokens-per-step", 128, "--steps", 40
    arguments += "--validation-tokens", 512
    train_in_process(*arguments, "--softmax-rows", 40, "--out", tmp_path / "fast")
    train_in_process(*arguments, "--all-rows", "--out", tmp_path / "full")
    fast, full = (
        read_metrics_log(tmp_path / name)[-1]["validation_loss"] for name in ("fast", "full")
    )
    assert fast == pytest.approx(full, abs=0.03)


def test_summary_reports_loss_that_never_improved(tmp_path, capsys):
    data = support.write_tokens(tmp_path / "t", None, list(range(128, 200)))
    train_in_process("--data", data, *SMALL_RUN_ARGUMENTS, "--steps", 20, "--out", tmp_path / "run")
    assert "never fell below step 0's" in capsys.readouterr().out


# Counts each step's collectives. Rank 1 runs out of memory in its fourth step.
FAILING_RANK_SCRIPT = """
import os, cli, torch, train
from unittest import mock
distributed, loss_fn = torch.distributed, train.next_token_loss
distributed.all_reduce = mock.Mock(wraps=distributed.all_reduce)
distributed.all_gather_object = mock.Mock(wraps=distributed.all_gather_object)
counts = []
def compute_loss(*arguments, **options):
    counts.append([distributed.all_reduce.call_count, distributed.all_gather_object.call_count])
    if len(counts) == 4 and os.environ["RANK"] == "1":
        print(counts)
        raise torch.OutOfMemoryError
    return loss_fn(*arguments, **options)
train.next_token_loss = compute_loss
cli.run_script(lambda: train.main(train.parse_args(""), train.Clock()))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs WSL")
def test_torchrun_step_has_three_collectives_and_saves_on_out_of_memory(tokens_directory, tmp_path):
    options = ["--all-rows", "--eval-every", 100, "--out", tmp_path]
    arguments = ["--data", tokens_directory, *REFERENCE_ARGUMENTS, *options]
    main_rank, failing_rank = run_two_ranks("-c", FAILING_RANK_SCRIPT, *arguments, returncode=1)
    *_, (all_reduce_count, pickled_count), next_counts = json.loads(failing_rank.stdout)
    assert next_counts == [all_reduce_count + 3, pickled_count]
    assert "out of memory. Saved at step 3. To resume: torchrun" in main_rank.stderr
    assert torch.load(tmp_path / "last.pt", weights_only=True)["step"] == 3
