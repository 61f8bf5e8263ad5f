"""Selection of the device, the mixed-precision dtype and the memory budget."""

import functools
import os
import shutil
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from .. import UserError

GIB = 2**30
CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
MIN_FLOAT16_SPEEDUP = 1.2  # over float32; a smaller difference may be timing noise
MIN_BENCHMARK_SECONDS = 0.1
MIN_BENCHMARK_RUNS = 3
MAX_DESKTOP_RESERVE_BYTES = 1.5 * GIB  # GPU memory left to the desktop, whose usage can grow
FREE_MEMORY_MARGIN_BYTES = 0.25 * GIB  # for CUDA's allocations outside torch's allocator
SHARED_MEMORY_FRACTION = 0.7  # of memory that the OS and other programs use too (CPU and MPS)
# torch 2.14 is the last release with a CUDA 12 build, which is the only build for these GPUs.
CUDA_12_ADVICE = (
    "use a Python 3.14 venv, and after requirements.txt run: "
    'pip install "torch==2.14.*" --index-url https://download.pytorch.org/whl/cu126'
)


def select_device(name: str = "auto") -> torch.device:
    """Return the device `name`. "auto" selects the first usable of CUDA, MPS and the CPU."""
    if name == "auto":
        for device_type in ("cuda", "mps"):
            if get_device_error(device_type) is None:
                return torch.device(device_type)
        return torch.device("cpu")
    if name != "cpu" and (reason := get_device_error(name)):
        raise UserError(f"--device {name} is not usable. {reason}")
    return torch.device(name)


def get_device_error(device_type: str) -> str | None:
    """Return why torch cannot compute on `device_type`, with the fix, or None if it can."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's warnings about unsupported GPUs are many lines
        if device_type == "mps" and torch.backends.mps.is_available():
            return probe_mps()
        if device_type == "cuda" and torch.cuda.is_available():
            return probe_cuda()
    if device_type == "cuda" and torch.version.cuda and shutil.which("nvidia-smi"):
        return (
            f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, and finds "
            f"none. Update NVIDIA's driver. To keep a CUDA 12 driver, {CUDA_12_ADVICE}"
        )
    return (
        f"torch {torch.__version__} finds no {device_type} device. "
        "Install a build for your GPU from https://pytorch.org, or pass --device cpu."
    )


def probe_mps() -> str | None:
    """Run one kernel on the Apple GPU, which a virtual machine can report but not provide."""
    with suppress(RuntimeError):
        torch.ones(1, device="mps").add(1).item()
        return None
    return "torch cannot compute on this Apple GPU. Run outside a virtual machine."


def get_local_rank() -> int:
    """Return this process's index on its node under torchrun, which is also its GPU's index."""
    return int(os.environ.get("LOCAL_RANK", 0))


def probe_cuda() -> str | None:
    """Run one kernel on this process's GPU: a build can detect a GPU that it has no kernels for."""
    device_index = get_local_rank() % max(1, torch.cuda.device_count())
    try:
        torch.ones(1, device=f"cuda:{device_index}").add(1).item()
    except RuntimeError as error:
        if "out of memory" in str(error):
            return f"The memory of cuda:{device_index} is full. Close the programs that use it."
        problem = f"torch {torch.__version__} cannot compute on cuda:{device_index}."
        if torch.version.hip:
            return f"{problem} Check that ROCm supports this GPU, or pass --device cpu."
        return f"{problem} For a GTX 10xx, P100 or V100, {CUDA_12_ADVICE}"
    return None


def get_gpu_error() -> str | None:
    """Return why the machine's GPU is unusable, or None if it is usable or there is none."""
    if torch.backends.mps.is_available():
        return get_device_error("mps")
    if shutil.which("nvidia-smi"):
        return get_device_error("cuda")
    return None


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is up to 20 times slower."""
    if device.type == "cuda" and torch.version.hip:  # on ROCm, is_bf16_supported is always True
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        return not architecture.startswith(("gfx8", "gfx900", "gfx906", "gfx10"))
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    with suppress(AttributeError):  # these functions are private, and may be removed
        return (
            device.type == "cpu"
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
            and torch.cpu._is_avx512_bf16_supported()
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    return False


def select_dtype(device: torch.device, name: str | None = None) -> torch.dtype:
    """Return the dtype `name`, or by default the fastest that `device` supports."""
    if name is not None:
        return getattr(torch, name)
    if has_native_bfloat16(device):
        return torch.bfloat16
    if device.type == "cuda":  # without tensor cores, float16 can be several times slower
        speedup = measure_flops(device, torch.float16) / measure_flops(device, torch.float32)
        if speedup > MIN_FLOAT16_SPEEDUP:
            return torch.float16
    return torch.float32


@functools.cache
def measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of several square matmuls on `device`."""
    size = 512 if device.type == "cpu" else 4096
    matrix = torch.full((size, size), 0.01, device=device, dtype=dtype)
    durations: list[float] = []  # the first is a warm-up
    while len(durations) < MIN_BENCHMARK_RUNS or sum(durations[1:]) < MIN_BENCHMARK_SECONDS:
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def get_memory_budget(device: torch.device, max_memory: float | None = None) -> float:
    """Return the bytes that tensors may use: `max_memory` GiB or a default, capped by what is
    available."""
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        # The reserve is a quarter of the memory beyond 2 GiB: budgets are 3.5 of 4 GiB, 6.5 of 8.
        reserve_bytes = min(MAX_DESKTOP_RESERVE_BYTES, max(0, total_bytes - 2 * GIB) / 4)
        available_bytes = free_bytes - FREE_MEMORY_MARGIN_BYTES
        default_bytes = total_bytes - reserve_bytes
    else:
        if device.type == "mps":
            available_bytes = torch.mps.recommended_max_memory()
        else:
            available_bytes = get_host_memory_limit()
        default_bytes = SHARED_MEMORY_FRACTION * available_bytes
    return min(available_bytes, max_memory * GIB if max_memory else default_bytes)


def get_host_memory_limit() -> float:
    """Return the lowest of physical memory, the cgroup limit and `ulimit -v`, in bytes."""
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_bytes()))
    if sys.platform == "linux":
        process = psutil.Process()
        address_space_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space_limit > 0:
            limits.append(address_space_limit - process.memory_info().vms)
    return min(limits)
