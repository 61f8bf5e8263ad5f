"""Training on CUDA. They are skipped without a GPU: python -m pytest tests/test_gpu.py"""

import re

import pytest
import torch

from tests import support
from tests.support import SMALL_MODEL_ARGUMENTS, read_metrics_log, run_script

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("options", ["--dtype float16", "--dtype bfloat16 --compile"])
def test_mixed_precision_matches_float32_and_resumes_on_cpu(tmp_path, options):
    if "bfloat16" in options and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    common_options = (
        "--data",
        support.write_tokens(tmp_path / "tokens"),
        *SMALL_MODEL_ARGUMENTS,
        "--steps",
        60,
    )
    common_options += "--softmax-rows", 16, "--overfit", "--device", "cuda"
    run_script("train.py", *common_options, "--out", tmp_path / "wide", "--dtype", "float32")
    run_script("train.py", *common_options, "--out", tmp_path / "mixed", *options.split())
    float32_metrics, mixed_metrics = (
        read_metrics_log(tmp_path / name)[-1] for name in ("wide", "mixed")
    )
    assert mixed_metrics["validation_loss"] == pytest.approx(
        float32_metrics["validation_loss"], abs=0.03
    )
    run_script(
        "train.py", "--out", tmp_path / "mixed", "--resume", "--steps", 62, "--device", "cpu"
    )
    assert read_metrics_log(tmp_path / "mixed")[-1]["loss"] < float32_metrics["loss"] + 0.1


# Runs train.py, and then prints the peak of the whole process.
MEASURING_LAUNCHER = """
import runpy, sys, torch
sys.argv[0] = "train.py"
runpy.run_path("train.py", run_name="__main__")
print("peak", torch.cuda.max_memory_reserved() / 2**30)
"""


@pytest.mark.parametrize("options", ["--compile", "--no-compile", "--all-rows"])
@pytest.mark.parametrize("budget", [6.5, 3.5])
def test_190m_model_stays_within_memory_budget(tmp_path, budget, options):
    data, run_directory = support.write_gpt2_sized_tokens(tmp_path / "tokens"), tmp_path / "run"
    command = (
        "-c",
        MEASURING_LAUNCHER,
        "--data",
        data,
        "--out",
        run_directory,
        "--device",
        "cuda",
        options,
    )
    for run_options in (["--steps", 3, "--max-memory", budget], ["--steps", 6, "--resume"]):
        result = run_script(*command, *run_options)
        peak = float(re.search(r"peak (\S+)", result.stdout)[1])
        print(re.search("memory .*", result.stderr)[0], f"; peak {peak:.2f}")
        assert peak <= budget
    for file in run_directory.glob("*.pt"):
        file.unlink()
