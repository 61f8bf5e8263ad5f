"""The scripts' CUDA branches, on the fake CUDA device. docs/gpu.md says what this can show."""

import json
import re
import shlex
import shutil
import sys

import pytest
import torch

from model.checkpoint import load_checkpoint
from tests import support
from tests.fake_cuda import GIB, FakeDeviceSpec
from tests.scripts.test_train import find_free_port
from tests.support import (
    load_weights,
    read_metrics_log,
    run_expecting_error,
    run_script,
    start_script,
    wait_for_script,
)

STEPS = 8
T4 = FakeDeviceSpec(bfloat16=False)


@pytest.fixture(scope="module")
def arguments(tokens_directory):
    """A later argument overrides an earlier one, so a test may change any of these."""
    options = "--layers 1 --validation-tokens 64 --eval-every 1000"
    options += " --lookahead 0.5 --length-warmup 0"  # their defaults depend on the device
    run_arguments = ["--data", tokens_directory, *support.SMALL_RUN_ARGUMENTS, *options.split()]
    return *run_arguments, "--steps", STEPS, "--device", "cuda"


@pytest.fixture(scope="module")
def cpu_run(arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cpu")
    run_script("train.py", *arguments, "--device", "cpu", "--dtype", "float32", "--out", directory)
    return directory


@pytest.fixture(scope="module")
def uninterrupted_run(arguments, tmp_path_factory):
    """A run in bfloat16, with the fake device's counters."""
    directory = tmp_path_factory.mktemp("cuda")
    return directory, run_script(
        "train.py", *arguments, "--out", directory, fake_device=FakeDeviceSpec()
    )


def get_final_loss(directory):
    return read_metrics_log(directory)[-1]["validation_loss"]


def test_bfloat16_loss_matches_cpu(uninterrupted_run, cpu_run):
    directory, result = uninterrupted_run
    assert "fake CUDA device, bfloat16\n" in result.stderr
    assert result.fake_device.matmul_counts["bfloat16"] > 0
    assert get_final_loss(directory) == pytest.approx(get_final_loss(cpu_run), abs=0.03)
    assert get_final_loss(directory) < read_metrics_log(directory)[0]["validation_loss"] - 0.3


def test_memory_trial_does_not_change_losses(arguments, cpu_run, tmp_path):
    options = "--dtype", "float32", "--recomputed-blocks", 1, "--sequences-per-pass", 5, "--compile"
    result = run_script(
        "train.py", *arguments, *options, "--out", tmp_path, fake_device=FakeDeviceSpec()
    )
    assert result.fake_device.backward_passes > 2 * STEPS  # the trial's
    assert result.fake_device.compiled_calls > 0
    losses = (
        [record["loss"] for record in read_metrics_log(directory)[1:]]
        for directory in (tmp_path, cpu_run)
    )
    assert next(losses) == pytest.approx(next(losses), abs=1e-3)


def test_float16_skips_overflowing_step(arguments, uninterrupted_run, tmp_path):
    last_pass = uninterrupted_run[1].fake_device.backward_passes
    fake_device = FakeDeviceSpec(bfloat16=False, overflow_backward_passes=(last_pass - 1,))
    result = run_script("train.py", *arguments, "--out", tmp_path, fake_device=fake_device)
    assert "fake CUDA device, float16" in result.stderr
    assert "bfloat16" not in result.fake_device.matmul_counts
    assert [record["skipped"] for record in read_metrics_log(tmp_path)[-3:]] == [0, 1, 1]
    assert get_final_loss(tmp_path) == pytest.approx(get_final_loss(uninterrupted_run[0]), abs=0.15)
    training = torch.load(tmp_path / "last.pt", weights_only=True)["training"]
    assert training["optimizer"]["scaler"]["_growth_tracker"] == 1  # steps since it was halved


def test_gpu_without_tensor_cores_uses_float32(arguments, tmp_path):
    fake_device = FakeDeviceSpec(bfloat16=False, tensor_cores=False)
    result = run_script(
        "train.py", *arguments, "--steps", 1, "--out", tmp_path, fake_device=fake_device
    )
    assert "fake CUDA device, float32" in result.stderr


def test_compile_failure_does_not_change_weights(arguments, uninterrupted_run, tmp_path):
    result = run_script(
        "train.py",
        *arguments,
        "--compile",
        "--out",
        tmp_path,
        fake_device=FakeDeviceSpec(compiles=False),
    )
    assert result.stderr.count("uncompiled") == 1
    assert_same_weights(tmp_path, uninterrupted_run[0])


def assert_same_weights(first_run, second_run, atol=0):
    torch.testing.assert_close(
        *(load_weights(run / "last.pt") for run in (first_run, second_run)), atol=atol, rtol=0
    )


@pytest.mark.parametrize(
    "options",
    ["--softmax-rows 16", "--plain --positions learned", "--epochs 3 --tokens-per-step 8192"],
)
def test_train_keeps_tensors_on_device_with_other_options(arguments, options, tmp_path):
    if "--epochs" in options:
        arguments = arguments[:-4] + arguments[-2:]  # without --steps
    else:
        arguments = *arguments, "--steps", 3
    run_script(
        "train.py",
        *arguments,
        *options.split(),
        "--dropout",
        0.1,
        "--out",
        tmp_path,
        fake_device=FakeDeviceSpec(),
    )
    assert get_final_loss(tmp_path) < read_metrics_log(tmp_path)[0]["validation_loss"]


def test_run_resumes_across_devices(uninterrupted_run, tmp_path):
    directory = shutil.copytree(uninterrupted_run[0], tmp_path / "run")
    resume = "train.py", "--resume", "--out", directory, "--steps"
    assert "cpu" in run_script(*resume, STEPS + 2, "--device", "cpu").stderr
    assert (
        "device, float16"
        in run_script(*resume, STEPS + 4, "--device", "cuda", fake_device=T4).stderr
    )
    assert [record["step"] for record in read_metrics_log(directory)] == list(range(STEPS + 5))
    assert get_final_loss(directory) < get_final_loss(uninterrupted_run[0])


@pytest.mark.parametrize("phase", ["forward", "backward", "update", "validation"])
def test_out_of_memory_saves_and_resumes(arguments, uninterrupted_run, phase, tmp_path):
    updates = uninterrupted_run[1].fake_device.updates  # a step has two, one for each optimizer
    step = updates[-1] - updates[-3]  # the allocations of the last step
    allocation_index = {
        "forward": 9,
        "backward": 2 * step // 3,
        "update": step,
        "validation": step + 20,
    }
    fake_device = FakeDeviceSpec(
        oom_at_allocation=allocation_index[phase], oom_after_updates=len(updates) - 2
    )
    result = wait_for_script(
        start_script("train.py", *arguments, "--out", tmp_path, fake_device=fake_device)
    )
    assert result.returncode == 1
    assert "out of memory" in result.stderr.splitlines()[-1]
    assert load_checkpoint(tmp_path / "last.pt").step >= STEPS - 1

    run_script(
        "train.py",
        *shlex.split(result.stderr.split("python train.py")[-1]),
        fake_device=FakeDeviceSpec(),
    )
    # After a failed final validation, one more step at a rate near zero leads to another.
    steps = STEPS + 1 if phase == "validation" else STEPS
    assert [record["step"] for record in read_metrics_log(tmp_path)] == list(range(steps + 1))
    if phase == "update":  # one optimizer had stepped already, and so steps twice
        assert get_final_loss(tmp_path) == pytest.approx(
            get_final_loss(uninterrupted_run[0]), abs=0.05
        )
    else:
        assert_same_weights(
            tmp_path, uninterrupted_run[0], atol=1e-6 if phase == "validation" else 0
        )
    assert load_checkpoint(tmp_path / "best.pt").step == steps


def test_out_of_memory_in_trial_selects_smaller_plan(arguments, tmp_path):
    """The plan cannot know that this edit keeps 0.5 MB more for each token."""
    gate = "F.silu(self.w1(x))"
    memory_edit = {gate: f"({gate} + 0 * x.repeat(1, 1, 4096).exp().mean())"}
    script = support.write_edited_source(tmp_path / "source", memory_edit) / "train.py"
    options = "--tokens-per-step", 2048, "--steps", 1, "--max-memory", 1, "--out", tmp_path / "run"
    result = run_script(script, *arguments, *options, fake_device=FakeDeviceSpec(arithmetic=False))
    assert result.fake_device.oom_count > 0
    assert int(re.search(r"micro-batches of (\d+)", result.stderr)[1]) < 64


def test_full_gpu_fails_before_writing(arguments, tmp_path):
    result = wait_for_script(
        start_script(
            "train.py",
            *arguments,
            "--out",
            tmp_path,
            fake_device=FakeDeviceSpec(oom_at_allocation=30),
        )
    )
    assert result.returncode == 1
    assert "GiB of memory" in result.stderr.splitlines()[-1]
    assert not list(tmp_path.glob("*.pt"))


def test_device_mismatch_fails_on_fake_cuda_only(arguments, tmp_path):
    device_edit = {("model/transformer.py", ", device=tokens.device"): ""}
    script = support.write_edited_source(tmp_path / "source", device_edit) / "train.py"
    arguments = (
        *arguments,
        "--positions",
        "learned",
        "--steps",
        1,
        "--overwrite",
        "--out",
        tmp_path / "run",
    )
    run_script(script, *arguments, "--device", "cpu")
    assert (
        "on the same device"
        in start_script(script, *arguments, fake_device=FakeDeviceSpec()).communicate()[1]
    )


def test_generation_and_evaluation_match_cpu(trained):
    common = "--checkpoint", trained, "--dtype", "float32", "--json", "--device"
    generate_command = "generate.py", "--max-tokens", 20, "--num-samples", 2, "--seed", 1, *common
    cuda_result = run_script(*generate_command, "cuda", fake_device=FakeDeviceSpec())
    cpu_result = run_script(*generate_command, "cpu", "--plain")
    assert cuda_result.fake_device.replays > cuda_result.fake_device.graphs > 0
    assert get_generated_tokens(cuda_result) == get_generated_tokens(cpu_result)

    evaluate_command = "evaluate.py", "--samples", 0, *common
    cuda_result = run_script(*evaluate_command, "cuda", fake_device=FakeDeviceSpec())
    cpu_result = run_script(*evaluate_command, "cpu")
    assert cuda_result.fake_device.matmul_counts
    assert json.loads(cuda_result.stdout)["loss"] == pytest.approx(
        json.loads(cpu_result.stdout)["loss"], 1e-4
    )


def get_generated_tokens(result):
    return [json.loads(line)["tokens"] for line in result.stdout.splitlines()]


@pytest.mark.skipif(sys.platform == "win32", reason="torch cannot start several processes there")
def test_mixed_gpus_use_minimum_budget_and_common_dtype(arguments, cpu_run, tmp_path):
    port = str(find_free_port())
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    specs = {
        "0": FakeDeviceSpec(memory_gib=24, count=2),
        "1": FakeDeviceSpec(memory_gib=4, bfloat16=False, count=2),
    }
    command = "train.py", *arguments, "--out", tmp_path
    ranks = [
        start_script(
            *command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}, fake_device=fake_device
        )
        for rank, fake_device in specs.items()
    ]
    small, large = map(wait_for_script, reversed(ranks))
    assert large.returncode == small.returncode == 0, large.stderr + small.stderr
    assert large.fake_device.limit == pytest.approx(small.fake_device.limit)
    assert "bfloat16" not in small.fake_device.matmul_counts
    assert get_final_loss(tmp_path) == pytest.approx(get_final_loss(cpu_run), abs=0.03)


def test_init_distributed_rejects_more_processes_than_gpus(arguments, tmp_path):
    command = "train.py", *arguments, "--out", tmp_path
    assert "--nproc-per-node 1" in run_expecting_error(
        *command, env={"LOCAL_RANK": "1"}, fake_device=FakeDeviceSpec()
    )


@pytest.mark.parametrize(("memory_gib", "used_gib"), [(8, 1), (4, 0.3)])
def test_190m_run_fits_uncompiled_with_headroom(memory_gib, used_gib, tmp_path):
    """A step, a validation, a save and a resume, allocating tensors but computing nothing.
    The batch is cut to a few micro-batches, as further ones take no more memory."""
    fake_device = FakeDeviceSpec(memory_gib, used_gib, compiles=False, arithmetic=False)
    data, directory = support.write_gpt2_sized_tokens(tmp_path / "tokens"), tmp_path / "run"
    sample_edit = {"SAMPLE_TOKENS = 40": "SAMPLE_TOKENS = 2"}
    script = support.write_edited_source(tmp_path / "source", sample_edit) / "train.py"
    first = "--data", data, "--compile", "--tokens-per-step", 512 * memory_gib, "--steps", 1
    for options in (first, ("--resume", "--steps", 2)):
        result = run_script(
            script, *options, "--out", directory, "--device", "cuda", fake_device=fake_device
        )
        print(result.stderr, result.fake_device)
        assert "190,853,376 parameters" in result.stderr
        assert 0.7 * memory_gib * GIB < result.fake_device.limit < 0.9 * memory_gib * GIB
        assert 0.6 < result.fake_device.peak_allocated / result.fake_device.limit < 0.95
    assert [record["step"] for record in read_metrics_log(directory)] == [0, 1, 2]
    shutil.rmtree(directory)  # gigabytes, on a file system without sparse files
