import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from model.runtime import device
from model.runtime.device import GIB, get_gpu_error, get_memory_budget, select_device, select_dtype
from tests.support import ROOT

CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("is_native", "float16_speed", "dtype"),
    [(True, 9, torch.bfloat16), (False, 6, torch.float16), (False, 0.2, torch.float32)],
    ids=["RTX 3060", "T4", "GTX 1650"],
)
def test_select_dtype_ignores_emulated_bfloat16(monkeypatch, is_native, float16_speed, dtype):
    def is_bf16_supported(including_emulation=True):
        return is_native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_bf16_supported)
    speeds = {torch.float16: float16_speed, torch.float32: 1}
    monkeypatch.setattr(device, "measure_flops", lambda _, dtype: speeds[dtype])
    assert select_dtype(CUDA) == dtype


@pytest.mark.parametrize(
    ("name", "is_native"), [("gfx1030", False), ("gfx1100", True), ("gfx90a:xnack-", True)]
)
def test_has_native_bfloat16_checks_amd_architecture(monkeypatch, name, is_native):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(gcnArchName=name))
    assert device.has_native_bfloat16(CUDA) == is_native


def test_select_device_probes_mps_and_uses_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "ones", Mock(side_effect=RuntimeError("MPS backend out of memory")))
        assert select_device().type == "cpu"
        assert "virtual machine" in get_gpu_error()
        patch.setattr(torch, "ones", Mock())
        assert (select_device().type, select_dtype(select_device())) == ("mps", torch.float32)
    with pytest.raises(ValueError, match="no cuda device|needs a driver"):
        select_device("cuda")


@pytest.mark.parametrize(
    ("is_detected", "hip_version", "advice"),
    [
        (True, None, r"V100.*torch==2\.14.*cu126$"),
        (False, None, r"driver.*torch==2\.14.*cu126$"),
        (True, "7.14", "ROCm"),
    ],
)
def test_select_device_falls_back_to_cpu_with_advice(monkeypatch, is_detected, hip_version, advice):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_detected)
    monkeypatch.setattr(torch.version, "hip", hip_version)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image")))
    monkeypatch.setattr(device.shutil, "which", lambda name: name)
    assert select_device().type == "cpu"
    assert re.search(advice, get_gpu_error())


@pytest.mark.parametrize(
    ("free_gib", "total_gib", "max_memory", "expected_gib"),
    [(7.6, 8, None, 6.5), (5.25, 8, None, 5), (7.6, 8, 3.5, 3.5), (3.75, 4, 100, 3.5)],
)
def test_get_memory_budget_on_cuda(monkeypatch, free_gib, total_gib, max_memory, expected_gib):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * GIB, total_gib * GIB))
    assert get_memory_budget(CUDA, max_memory) == expected_gib * GIB


def test_get_memory_budget_in_container_and_on_mps(monkeypatch, tmp_path):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text(f"{GIB}\n")
    monkeypatch.setattr(
        device, "CGROUP_LIMIT_FILES", [tmp_path / "unlimited", tmp_path / "limited"]
    )
    assert get_memory_budget(torch.device("cpu")) == 0.7 * GIB
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * GIB)
    assert get_memory_budget(torch.device("mps")) == 7 * GIB


def test_select_dtype_is_float32_on_avx2(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    code = "from model.runtime.device import *; print(select_dtype(select_device('cpu')))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"torch.float32"
    )
