"""Recovery of a real train.py process from signals, a full disk and non-finite losses."""

import os
import random
import shlex
import shutil
import signal
import subprocess
import time

import pytest
import torch

from model.checkpoint import Checkpoint, load_checkpoint
from tests import support
from tests.support import (
    load_weights,
    read_metrics_log,
    run_expecting_error,
    run_script,
    start_script,
    wait_for_script,
)

pytestmark = pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
KILLS = int(os.environ.get("MICROLM_KILLS", 3))
STEPS = max(250, 30 * KILLS)
# With every source of randomness.
RUN_ARGUMENTS = [*support.SMALL_RUN_ARGUMENTS, "--softmax-rows", 16, "--dropout", 0.1]
RUN_ARGUMENTS += ["--soft-tying", 0.5]


def count_logged_steps(directory):
    path = directory / "metrics.jsonl"
    return path.read_bytes().count(b"\n") - 1 if path.exists() else 0  # minus step 0's line


def wait_for_step(process, directory, step):
    deadline = time.monotonic() + 200
    while count_logged_steps(directory) < step:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory, tokens_directory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_script(
        "train.py", "--data", tokens_directory, *RUN_ARGUMENTS, "--steps", STEPS, "--out", directory
    )
    return directory


def assert_identical_runs(first_run, second_run):
    def read_untimed_metrics(run):
        return [
            {k: v for k, v in line.items() if "seconds" not in k} for line in read_metrics_log(run)
        ]

    assert read_untimed_metrics(first_run) == read_untimed_metrics(second_run)
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(
            load_weights(first_run / name), load_weights(second_run / name), atol=0, rtol=0
        )


def test_resume_after_signals_is_bit_exact(uninterrupted_run, tmp_path):
    data, directory = support.write_tokens(tmp_path / "tokens"), tmp_path / "my run"
    arguments = ["--data", data, *RUN_ARGUMENTS, "--steps", STEPS, "--out", directory]
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        process = start_script("train.py", *arguments)
        wait_for_step(process, directory, count_logged_steps(directory) + 10)
        support.write_tokens(data, [1] * 99)  # preprocessing again, under a running job
        process.send_signal(signal_number)
        result = wait_for_script(process)
        assert result.returncode == 128 + signal_number
        assert "Finishing the step" in result.stderr
        assert load_checkpoint(directory / "last.pt").step == count_logged_steps(directory) < STEPS
        arguments = shlex.split(result.stderr.split("To resume: python train.py")[1])
        if signal_number == signal.SIGINT:
            assert "train.bin is not the data" in run_expecting_error("train.py", *arguments)
        support.write_tokens(data)
    assert (
        f"--steps 9999 conflicts with the run in {directory}, which has {STEPS}"
        in run_expecting_error("train.py", *arguments, "--steps", 9999)
    )
    run_script("train.py", *arguments)
    assert_identical_runs(uninterrupted_run, directory)


def test_resume_after_random_kills_is_bit_exact(uninterrupted_run, tokens_directory, tmp_path):
    """MICROLM_KILLS=50 makes this a soak test."""
    rng = random.Random(0)
    arguments = ["--data", tokens_directory, *RUN_ARGUMENTS, "--steps", STEPS, "--save-every", 1]
    for _ in range(KILLS):
        process = start_script("train.py", *arguments, "--out", tmp_path)
        wait_for_step(process, tmp_path, count_logged_steps(tmp_path) + 2)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        wait_for_script(process)
        assert 0 < load_checkpoint(tmp_path / "last.pt").step < STEPS
        arguments = ["--resume", "--device", "cpu"]
    run_script("train.py", *arguments, "--out", tmp_path, "--save-every", 1000)
    assert_identical_runs(uninterrupted_run, tmp_path)


def test_train_continues_after_closed_pipe(uninterrupted_run, tokens_directory, tmp_path):
    arguments = "--data", tokens_directory, *RUN_ARGUMENTS, "--steps", STEPS, "--out", tmp_path
    process = start_script("train.py", *arguments, stderr=subprocess.STDOUT)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait() == 141
    assert_identical_runs(uninterrupted_run, tmp_path)


def test_resume_from_step_0_keeps_later_best_checkpoint(tokens_directory, tmp_path):
    arguments = "--data", tokens_directory, *RUN_ARGUMENTS, "--steps", 10**5, "--eval-every", 30
    process = start_script("train.py", *arguments, "--out", tmp_path)
    wait_for_step(process, tmp_path, 91)
    process.kill()
    wait_for_script(process)
    best = (tmp_path / "best.pt").read_bytes()
    assert load_checkpoint(tmp_path / "last.pt").step == 0
    (tmp_path / "loss.png").unlink(missing_ok=True)
    process = start_script("train.py", "--resume", "--out", tmp_path, "--eval-every", 2)
    while "step 4: validation" not in process.stderr.readline():
        assert process.poll() is None
    process.kill()
    wait_for_script(process)
    assert (tmp_path / "best.pt").read_bytes() == best


def start_one_hour_run(data, directory):
    """In a new session, because a stopped process gets SIGHUP when its shell exits."""
    arguments = (
        "--data",
        data,
        *RUN_ARGUMENTS,
        "--minutes",
        60,
        "--overfit",
        "--no-compile",
        "--out",
        directory,
    )
    return start_script("train.py", *arguments, start_new_session=True)


def test_clock_excludes_stopped_process(tokens_directory, tmp_path):
    process = start_one_hour_run(tokens_directory, tmp_path)
    wait_for_step(process, tmp_path, 3)
    process.send_signal(signal.SIGSTOP)
    time.sleep(4)
    stopped_at = count_logged_steps(tmp_path)
    process.send_signal(signal.SIGCONT)
    wait_for_step(process, tmp_path, stopped_at + 2)
    process.terminate()
    wait_for_script(process)
    before, _, after = read_metrics_log(tmp_path)[stopped_at : stopped_at + 3]
    assert after["seconds"] - before["seconds"] < 4


def test_timed_run_locks_directory_and_resumes_its_clock(tokens_directory, tmp_path):
    process = start_one_hour_run(tokens_directory, tmp_path)
    try:
        wait_for_step(process, tmp_path, 3)
        process.send_signal(signal.SIGSTOP)
        command = "train.py", "--data", tokens_directory, *RUN_ARGUMENTS, "--out", tmp_path
        assert "Another run is writing" in run_expecting_error(*command, "--overwrite")
        process.send_signal(signal.SIGCONT)
        process.terminate()
        wait_for_script(process)
    finally:
        process.kill()
    assert "--resume), replace it (--overwrite), or use another --out" in run_expecting_error(
        *command
    )

    contents = torch.load(tmp_path / "last.pt", weights_only=True)
    assert contents["training"]["position"]["seconds"] >= read_metrics_log(tmp_path)[-1]["seconds"]
    contents["training"]["position"]["seconds"] = 3599.0  # as if nearly all the hour had passed
    contents["training"]["device_type"] = "cuda"  # and on another kind of machine
    contents["training"]["machine"]["dtype"] = "float16"
    torch.save(contents, tmp_path / "last.pt")
    result = run_script("train.py", "--resume", "--out", tmp_path, "--device=cpu", "--no-compile")
    assert "Finished" in result.stdout
    assert ", float16" not in result.stderr
    assert read_metrics_log(tmp_path)[-1]["seconds"] >= 3600


def test_interrupt_handler_exits_immediately_on_second_sigint(tokens_directory, tmp_path):
    endless_step = "--tokens-per-step", 2**22, "--sequences-per-pass", 1, "--no-compile"
    process = start_script(
        "train.py", "--data", tokens_directory, *RUN_ARGUMENTS, *endless_step, "--out", tmp_path
    )
    while not (tmp_path / "metrics.jsonl").exists():
        assert process.poll() is None
        time.sleep(0.01)
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)
    assert wait_for_script(process).returncode == 130
    assert load_checkpoint(tmp_path / "last.pt").step == 0


def test_full_disk_keeps_previous_checkpoint(trained, tmp_path):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    directory = shutil.copytree(trained, tmp_path / "run")
    arguments = "--resume", "--out", directory, "--steps", 124, "--save-every", 2
    result = wait_for_script(start_script("train.py", *arguments, preexec_fn=limit_file_size))
    assert result.returncode == 1
    assert "training continues" in result.stderr
    assert "Free some disk space" in result.stderr.splitlines()[-1]
    assert (directory / "last.pt").read_bytes() == (trained / "last.pt").read_bytes()
    assert not list(directory.glob("*partial*"))


def test_resume_reevaluates_best_checkpoint(tokens_directory, tmp_path, monkeypatch, capsys):
    write = Checkpoint.write

    def write_with_full_disk(checkpoint, path):
        if checkpoint.step > 10 and "best" in path.name:
            if checkpoint.step == 60:
                signal.raise_signal(signal.SIGTERM)
            raise OSError(28, "No space left on device")
        write(checkpoint, path)

    arguments = (
        "--data",
        tokens_directory,
        *RUN_ARGUMENTS,
        "--steps",
        62,
        "--eval-every",
        10,
        "--out",
        tmp_path,
    )
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Checkpoint, "write", write_with_full_disk)
        support.train_in_process(*arguments)
    assert load_checkpoint(tmp_path).step == 10
    # The last steps end worse than step 60, which is in the log but in no checkpoint.
    contents = torch.load(tmp_path / "last.pt", weights_only=True)
    contents["weights"]["lm_head.weight"] *= 0.6
    torch.save(contents, tmp_path / "last.pt")
    support.train_in_process("--resume", "--out", tmp_path)
    losses = {r["step"]: r["validation_loss"] for r in read_metrics_log(tmp_path) if "samples" in r}
    assert losses[60] < losses[62] < losses[10]
    assert load_checkpoint(tmp_path).step == 62
    assert f"from step 62: validation loss {losses[62]:.3f}" in capsys.readouterr().out


SWALLOWING_MODULE = """
import signal, time
try:
    signal.raise_signal({})
    time.sleep(0.2)
except:
    pass
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_survives_import_that_swallows_exceptions(tmp_path, signal_number):
    (tmp_path / "swallowing.py").write_text(SWALLOWING_MODULE.format(signal_number.value))
    code = f"import cli, sys, time; sys.path.append({str(tmp_path)!r}); "
    code += "wait = lambda: [time.sleep(0.01) for _ in range(900)]; "
    code += "cli.run_script(lambda: (__import__('swallowing'), wait(), print('continued')))"
    result = wait_for_script(start_script("-c", code))
    assert (result.returncode, result.stdout) == (128 + signal_number, "")


def test_finished_run_is_unchanged_unless_extended(trained, tmp_path):
    directory = shutil.copytree(trained, tmp_path / "run")
    assert "complete" in run_script("train.py", "--resume", "--out", directory).stderr
    assert "ask for more" in run_expecting_error(
        "train.py", "--resume", "--out", directory, "--steps", 50
    )
    assert (directory / "last.pt").read_bytes() == (trained / "last.pt").read_bytes()
    run_script(
        "train.py", "--resume", "--out", directory, "--steps", 130, "--sequences-per-pass", 2
    )
    assert [record["step"] for record in read_metrics_log(directory)] == list(range(131))


# Runs train.py with a model whose output, or else its gradient, is NaN in the steps named.
NAN_INJECTION_SCRIPT = """
import sys, cli, train
steps, part, loss_fn, calls = eval(sys.argv.pop(1)), sys.argv.pop(1), train.next_token_loss, []
def inject_nan(*arguments, **keywords):
    loss = loss_fn(*arguments, **keywords)["loss"]
    calls.append(1)
    if len(calls) in steps and part == "gradient":
        loss.register_hook(lambda gradient: gradient * float("nan"))
    return {"loss": loss * (float("nan") if len(calls) in steps and part == "loss" else 1)}
train.next_token_loss = inject_nan
cli.run_script(lambda: train.main(train.parse_args(""), train.Clock()))
"""


def run_with_nan(steps, part, *arguments):
    return wait_for_script(start_script("-c", NAN_INJECTION_SCRIPT, steps, part, *arguments))


@pytest.mark.parametrize(("part", "dtype"), [("loss", "float32"), ("gradient", "float16")])
def test_nonfinite_step_is_skipped_and_counted(tokens_directory, tmp_path, part, dtype):
    arguments = (
        "--data",
        tokens_directory,
        *RUN_ARGUMENTS,
        "--steps",
        12,
        "--dtype",
        dtype,
        "--out",
        tmp_path,
    )
    result = run_with_nan("[3, 4]", part, *arguments)
    assert result.returncode == 0, result.stderr
    assert "2 steps skipped" in result.stderr
    assert read_metrics_log(tmp_path)[-1]["validation_loss"] < 5


def test_divergence_check_ends_run_after_consecutive_nonfinite_steps(tokens_directory, tmp_path):
    arguments = (
        "--data",
        tokens_directory,
        *RUN_ARGUMENTS,
        "--steps",
        90,
        "--save-every",
        2,
        "--out",
        tmp_path,
    )
    result = run_with_nan("range(6, 99)", "loss", *arguments)
    assert result.returncode == 1
    assert "not finite for 20 steps" in result.stderr.splitlines()[-1]
    last = load_checkpoint(tmp_path / "last.pt")
    assert last.step == 4
    assert all(weight.isfinite().all() for weight in last.model.parameters())
