"""A fake CUDA device, on which the source's CUDA branches run unmodified. See docs/gpu.md.

    run_script("train.py", ..., fake_device=FakeDeviceSpec(memory_gib=4))    # in a subprocess
    with patch_cuda(FakeDeviceSpec()) as stats: ...            # in the test's process

The CPU computes the values. `tensors` tracks which tensors are on the device, `allocator`
simulates their memory usage, and this module patches `torch.cuda`.
"""

import zipfile
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_post_hook

from .allocator import CachingAllocator
from .tensors import DeviceDispatchMode, DeviceFunctionMode, DeviceState, FakeCUDAGraph

GIB = 2**30


@dataclass(frozen=True)
class FakeDeviceSpec:
    memory_gib: float = 8  # nominal size; the driver reserves 3% of it
    used_gib: float = 1  # used by the desktop and the CUDA context
    bfloat16: bool = True  # True is an RTX 30xx, False a T4
    tensor_cores: bool = True  # False, with bfloat16=False, is a GTX 10xx
    count: int = 1  # GPUs in the machine; a process uses one
    compiles: bool = True  # True: torch.compile is a no-op. False: it fails, as on Windows
    arithmetic: bool = True  # False skips the computation of large tensors, which stay zero
    oom_at_allocation: int = 0  # the allocation at which another program takes all free memory
    oom_after_updates: int = (
        0  # the optimizer steps after which `oom_at_allocation` starts counting
    )
    overflow_backward_passes: tuple[
        int, ...
    ] = ()  # backward passes, counted from 1, whose gradients overflow


@dataclass
class FakeDeviceStats:
    """Counters of the fake device."""

    peak_allocated: int = 0  # bytes. Unlike torch's peaks, these two are never reset.
    peak_reserved: int = 0
    limit: int = 0  # the maximum of reserved bytes
    allocations: int = 0
    oom_count: int = 0  # allocations that raised OutOfMemoryError
    backward_passes: int = 0
    updates: list[int] = field(default_factory=list)  # `allocations` after each optimizer step
    compiled_calls: int = 0
    graphs: int = 0
    replays: int = 0
    matmul_counts: dict[str, int] = field(default_factory=dict)  # matmuls, counted by dtype


@contextmanager
def patch_cuda(spec):
    stats, total = FakeDeviceStats(), int(0.97 * spec.memory_gib * GIB)
    allocator = CachingAllocator(total, total - int(spec.used_gib * GIB), spec, stats)
    state = DeviceState(spec, allocator, stats)
    replacements = {
        torch: {
            "autocast": FakeAutocast,
            "compile": build_fake_compile(spec, stats),
            "Generator": Generator,
        },
        torch.accelerator: {"synchronize": do_nothing, "current_accelerator": do_nothing},
        torch.autograd: {"_engine_run_backward": build_fake_backward(state)},
        torch.cuda: build_device_patches(state)
        | build_memory_patches(allocator)
        | build_graph_patches(state),
        torch.distributed: {"is_nccl_available": lambda: False},
    }
    if not spec.arithmetic:  # write a sparse file instead of gigabytes of zeros
        replacements[torch]["save"] = wrap_save_without_data(torch.save)
        replacements[zipfile.ZipExtFile] = {
            "_update_crc": do_nothing
        }  # a sparse file fails the CRC
    with ExitStack() as stack:
        for module, names in replacements.items():
            stack.enter_context(mock.patch.multiple(module, **names))
        # Gradient checkpointing compares devices, and reads one in C++, where it is the CPU.
        checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
        stack.enter_context(mock.patch.dict(checks, default=lambda t: {"is": (t.shape, t.dtype)}))
        step_hook = register_optimizer_step_post_hook(
            lambda *_: stats.updates.append(stats.allocations)
        )
        stack.callback(step_hook.remove)
        stack.enter_context(DeviceFunctionMode(state))
        stack.enter_context(DeviceDispatchMode(state))
        yield stats


def do_nothing(*_, **__):
    pass


def build_constant_function(value):
    return lambda *_, **__: value


def wrap_save_without_data(save):
    def save_shapes(*arguments, **keywords):
        with torch.serialization.skip_data():
            save(*arguments, **keywords)

    return save_shapes


def build_device_patches(state):
    spec = state.spec
    if spec.bfloat16:
        major, minor = 8, 6
    elif spec.tensor_cores:
        major, minor = 7, 5
    else:
        major, minor = 6, 1
    name, total = "fake CUDA device", state.allocator.total
    properties = SimpleNamespace(
        name=name, major=major, minor=minor, total_memory=total, multi_processor_count=40
    )

    def set_device(device):
        state.device = torch.device("cuda", getattr(device, "index", device))

    return {
        "is_available": build_constant_function(True),
        "device_count": build_constant_function(spec.count),
        "current_device": lambda: state.device.index,
        "set_device": set_device,
        "get_device_name": build_constant_function(name),
        "get_device_capability": build_constant_function((major, minor)),
        "get_device_properties": build_constant_function(properties),
        "is_bf16_supported": lambda including_emulation=True: spec.bfloat16 or including_emulation,
        "synchronize": do_nothing,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda rng_state, *_: torch.set_rng_state(rng_state),
    }


def build_memory_patches(allocator):
    return {
        "mem_get_info": lambda *_: (allocator.capacity - allocator.reserved, allocator.total),
        "memory_allocated": lambda *_: allocator.allocated,
        "memory_reserved": lambda *_: allocator.reserved,
        "max_memory_allocated": lambda *_: allocator.peak_allocated,
        "max_memory_reserved": lambda *_: allocator.peak_reserved,
        "reset_peak_memory_stats": lambda *_: allocator.reset_peaks(),
        "set_per_process_memory_fraction": lambda fraction, *_: allocator.set_fraction(fraction),
        "empty_cache": allocator.empty_cache,
    }


def build_graph_patches(state):
    stream = SimpleNamespace(
        wait_stream=do_nothing, synchronize=do_nothing
    )  # execution is synchronous

    @contextmanager
    def capture_graph(graph, *_, **__):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    return {
        "CUDAGraph": lambda: FakeCUDAGraph(state),
        "graph": capture_graph,
        "graph_pool_handle": do_nothing,
        "is_current_stream_capturing": lambda: state.graph is not None,
        "Stream": build_constant_function(stream),
        "current_stream": build_constant_function(stream),
        "stream": nullcontext,
    }


def build_fake_compile(spec, stats):
    def fake_compile(function, **_):
        def call_compiled(*arguments, **keywords):
            if torch._dynamo.eval_frame._stance.stance != "force_eager":
                if not spec.compiles:  # the real one also fails only when it is first used
                    raise RuntimeError("Cannot find a working triton installation.")
                stats.compiled_calls += 1
            return function(*arguments, **keywords)

        return call_compiled

    return fake_compile


def build_fake_backward(state):
    original_backward = torch.autograd._engine_run_backward

    def run_backward(outputs, gradients, *arguments, **keywords):
        state.stats.backward_passes += 1
        if state.stats.backward_passes in state.spec.overflow_backward_passes:
            gradients = tuple(gradient * 2.0**30 for gradient in gradients)
        with DeviceFunctionMode(state):  # checkpointed blocks and hooks query devices too
            return original_backward(outputs, gradients, *arguments, **keywords)

    return run_backward


class FakeAutocast(torch.autocast):
    def __init__(self, device_type, *arguments, **keywords):
        super().__init__("cpu", *arguments, **keywords)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_on_device = torch.device(device).type == "cuda"
        return generator
