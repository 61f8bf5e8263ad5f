import re
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from model.config import ModelConfig
from model.runtime.device import GIB, get_memory_budget
from training.config import RuntimeConfig, TrainingConfig
from training.context import Hardware
from training.memory import MemoryPlan, estimate_peak_bytes, list_memory_plans

BLOCK_PARAMETERS = ModelConfig().block_parameter_count


def build_context(gib=75.0, batch_size=128, softmax_rows=8192, device="cuda", **overrides):
    """Return a stand-in for the context of the 190M model's run."""
    return Mock(
        model_config=ModelConfig(),
        training_config=TrainingConfig(optimizer="muon", softmax_rows=softmax_rows),
        runtime_config=RuntimeConfig(**overrides),
        hardware=Hardware(torch.device(device), torch.bfloat16, gib * GIB),
        dataset=Mock(max_length=512),
        local_batch_size=batch_size,
        unique_head_row_count=50_257,
    )


@pytest.mark.parametrize(
    ("plan", "measured_gib"),  # reserved on an H100, by a simpler implementation
    [((2, 0), 4.1), ((4, 0), 5.5), ((8, 0), 7.5), ((4, 12), 4.1)],
)
def test_estimate_is_near_measured_memory(plan, measured_gib):
    estimate = estimate_peak_bytes(
        build_context(softmax_rows=0), BLOCK_PARAMETERS, MemoryPlan(*plan)
    )
    assert estimate / GIB == pytest.approx(measured_gib, rel=0.15)


@given(st.floats(3.5, 80), st.integers(1, 256))
def test_plan_fits_budget_and_splits_batch_evenly(gib, batch_size):
    context = build_context(gib, batch_size)
    plan = list_memory_plans(context)[0]
    assert estimate_peak_bytes(context, BLOCK_PARAMETERS, plan) <= gib * GIB
    size = plan.micro_batch_size  # no smaller size needs as few micro-batches:
    assert -batch_size % size < -(-batch_size // size)


def test_three_gpus_need_fewer_micro_batches_than_two():
    two_gpu_plan = list_memory_plans(build_context(6.5, batch_size=64))[0]
    three_gpu_plan = list_memory_plans(build_context(6.5, batch_size=43))[0]
    assert three_gpu_plan.micro_batch_size > 1  # although 43 is prime
    assert 43 / three_gpu_plan.micro_batch_size < 64 / two_gpu_plan.micro_batch_size


def test_large_gpu_gets_whole_batch_unless_overridden():
    assert list_memory_plans(build_context())[0] == MemoryPlan(128, 0)
    context = build_context(sequences_per_pass=3, recomputed_blocks=5)
    assert list_memory_plans(context) == [MemoryPlan(3, 5)]


@pytest.mark.parametrize("gib", [3.5, 6.5, 40])
def test_fallback_plans_decrease_to_smallest(gib):
    context = build_context(gib)
    plans = list_memory_plans(context)
    estimates = [estimate_peak_bytes(context, BLOCK_PARAMETERS, plan) for plan in plans]
    assert estimates == sorted(set(estimates), reverse=True)
    assert plans[-1] == MemoryPlan(1, 12)


def test_memory_error_names_minimum_budget():
    with pytest.raises(ValueError) as error:
        list_memory_plans(build_context(2))
    minimum_gib = float(re.search(r"--max-memory (\S+)", str(error.value))[1])
    assert list_memory_plans(build_context(minimum_gib))
    with pytest.raises(ValueError):
        list_memory_plans(build_context(minimum_gib - 0.02))


def test_memory_error_names_override():
    with pytest.raises(ValueError, match="Lower --sequences-per-pass"):
        list_memory_plans(build_context(6.5, sequences_per_pass=128))


@pytest.mark.parametrize("softmax_rows", [29_001, 0])
def test_plan_exists_for_4_gb_gpu(monkeypatch, softmax_rows):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (3.8 * GIB, 4 * GIB))
    gib = get_memory_budget(torch.device("cuda")) / GIB
    assert list_memory_plans(build_context(gib, softmax_rows=softmax_rows))


def test_estimate_includes_attention_weights_on_mps():
    mps_bytes, cuda_bytes = (
        estimate_peak_bytes(build_context(device=name), BLOCK_PARAMETERS, MemoryPlan(8, 0))
        for name in ("mps", "cuda")
    )
    assert mps_bytes - cuda_bytes >= 12 * 8 * 12 * 512**2 * 4


def test_plan_counts_added_parameters():
    assert list_memory_plans(build_context(6.5))
    with pytest.raises(ValueError, match="needs at least"):
        list_memory_plans(build_context(6.5), 8 * BLOCK_PARAMETERS)
