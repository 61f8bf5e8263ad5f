"""Fake CUDA tensors: CPU tensors whose storage has an `Allocation`.

`DeviceFunctionMode` intercepts Python-level calls and translates device arguments.
`DeviceDispatchMode` intercepts each ATen operation, in the backward pass too. It rejects mixed
devices, allocates outputs on the device, and records CUDA graphs.
"""

import functools
import mmap
import time
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
MATMUL_OPS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
# CUDA's autocast computes these in float32, where the CPU's stays in 16 bits.
FLOAT32_AUTOCAST_OPS = {
    "softmax",
    "log_softmax",
    "sum",
    "cumsum",
    "exp",
    "log",
    "pow",
    "rsqrt",
    "layer_norm",
}
LARGE_TENSOR_NUMEL = 2**16  # with arithmetic=False, operations on larger tensors are skipped
CAPTURE_ERROR = "CUDA error: operation not permitted when stream is capturing"


class DeviceState:
    def __init__(self, spec, allocator, stats):
        self.spec, self.allocator, self.stats = spec, allocator, stats
        self.device = torch.device("cuda", 0)
        self.graph = None  # the graph being captured
        self.requested_device = None  # the device type in the current call's arguments, if any
        self.has_device_input = False  # whether that call has an input on the device

    @contextmanager
    def enter_call(self, requested_device, has_device_input):
        outer_call = self.requested_device, self.has_device_input
        self.requested_device, self.has_device_input = requested_device, has_device_input
        try:
            yield
        finally:
            self.requested_device, self.has_device_input = outer_call

    def record_host_access(self):
        """Fail during graph capture, which allows no host transfer or synchronization."""
        if self.graph is not None:
            self.graph.is_invalidated = True
            raise RuntimeError(CAPTURE_ERROR)


class Allocation:
    """A block of device memory, freed with its storage."""

    block = None

    def __init__(self, allocator, size):
        self.allocator, self.size = allocator, size
        self.block = allocator.allocate(size)

    def __del__(self):
        if self.block:
            self.allocator.free(self.block)


def flatten_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, (list, tuple)):
        return []
    return [tensor for part in value for tensor in flatten_tensors(part)]


def get_storage(tensor):
    with torch._C.DisableTorchFunction():  # bypass tensor subclasses
        if tensor.is_mkldnn:
            return None
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_on_device(tensor):
    return hasattr(get_storage(tensor), "allocation")


class DeviceFunctionMode(TorchFunctionMode):
    __module__ = "torch.cuda"  # it simulates torch, so it is no modification of the model

    def __init__(self, state):
        super().__init__()
        self.state = state

    def __torch_function__(self, function, types, args=(), kwargs=None):
        state, kwargs, name = self.state, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            overrides = {"device": state.device, "is_cuda": True, "is_cpu": False}
            attribute = function.__self__.__name__
            return (
                overrides[attribute]
                if attribute in overrides and is_on_device(args[0])
                else function(*args)
            )
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.to(name, *args, **kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0]

        has_device_input, requested_device = (
            any(map(is_on_device, flatten_tensors([*args, *kwargs.values()]))),
            None,
        )
        if kwargs.get("device") is not None:
            requested_device = torch.device(kwargs["device"]).type
            kwargs["device"] = "cpu" if requested_device == "cuda" else kwargs["device"]
        uses_device = requested_device == "cuda" or (has_device_input and requested_device is None)
        if uses_device and name in ("tensor", "as_tensor", "new_tensor", "__deepcopy__"):
            with state.enter_call(None, False):
                return self.to("cuda", function(*args, **kwargs))
        if has_device_input and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if has_device_input and name == "tolist":
            state.record_host_access()
        if (
            kwargs.get("generator")
            and getattr(kwargs["generator"], "is_on_device", False) != uses_device
        ):
            raise RuntimeError("Expected the generator to be on the tensor's device")
        autocasts_to_float32 = (
            has_device_input and name in FLOAT32_AUTOCAST_OPS and torch.is_autocast_enabled("cpu")
        )
        if autocasts_to_float32 and isinstance(args[0], Tensor) and args[0].is_floating_point():
            args = args[0].float(), *args[1:]
        with state.enter_call(requested_device, has_device_input):
            return function(*args, **kwargs)

    def to(self, name, tensor, *args, copy=False, **kwargs):
        source = "cuda" if is_on_device(tensor) else tensor.device.type
        if name in ("cpu", "cuda"):
            target, dtype = name, None
        elif args and isinstance(other := args[0], Tensor):
            target, dtype = "cuda" if is_on_device(other) else other.device.type, other.dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            target = device.type if device else source
        layout = kwargs.get("memory_format", torch.preserve_format)
        physical_device = "cpu" if target == "cuda" else target
        with self.state.enter_call(target, source == "cuda"):
            copy = copy or target != source
            return tensor.to(
                physical_device, dtype or tensor.dtype, copy=copy, memory_format=layout
            )


class DeviceDispatchMode(TorchDispatchMode):
    __module__ = "torch.cuda"  # it simulates torch, so it is no modification of the model

    def __init__(self, state):
        super().__init__()
        self.state = state

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if is_composite(op):  # inference mode does not decompose these
                with self:
                    return op._op_dk(COMPOSITE, *args, **kwargs or {})
            return self.launch(op, args, kwargs or {})

    def launch(self, op, args, kwargs):
        state, inputs = self.state, flatten_tensors([*args, *kwargs.values()])
        reads_device = any(map(is_on_device, inputs))
        has_device_input = reads_device if inputs else state.has_device_input
        writes_device = (
            state.requested_device == "cuda" if state.requested_device else has_device_input
        )
        if reads_device or writes_device:
            self.check_devices(
                op, inputs, is_transfer=bool(inputs) and reads_device != writes_device
            )

        if is_view_op(op):
            result = op(*args, **kwargs)
        elif state.graph is not None and writes_device:
            result = state.graph.record(op, args, kwargs)
        elif op is aten.mm.default and reads_device and args[0].shape == (4096, 4096):
            result = self.simulate_benchmark_matmul(*args)
        elif not state.spec.arithmetic and has_large_floats(op, inputs):
            try:
                result = build_zero_outputs(op, args, kwargs)
            except (RuntimeError, NotImplementedError):  # the output shape is data-dependent
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)

        if writes_device:
            self.allocate_outputs(result, inputs)
            if op.overloadpacket in MATMUL_OPS:
                counts = state.stats.matmul_counts
                dtype = str(result.dtype).removeprefix("torch.")
                counts[dtype] = counts.get(dtype, 0) + 1
        return result

    def check_devices(self, op, inputs, is_transfer):
        """CUDA accepts a CPU tensor only as a scalar, as indices, or in a copy."""
        cpu_inputs = [tensor for tensor in inputs if tensor.ndim and not is_on_device(tensor)]
        op_packet = op.overloadpacket
        may_mix = op_packet is aten.copy_ or (op_packet in INDEXING_OPS and is_on_device(inputs[0]))
        if cpu_inputs and not may_mix and not is_transfer:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda:0 and cpu: {op}"
            )
        if cpu_inputs or is_transfer or torch.Tag.data_dependent_output in op.tags:
            self.state.record_host_access()

    def allocate_outputs(self, result, inputs):
        """Allocate device memory for each new or resized output storage."""
        for storage in map(get_storage, flatten_tensors(result)):
            if hasattr(storage, "allocation"):
                is_new = storage.allocation.size != storage.nbytes()
            else:
                is_new = not any(storage is get_storage(tensor) for tensor in inputs)
            if is_new:
                storage.allocation = Allocation(self.state.allocator, storage.nbytes())

    def simulate_benchmark_matmul(self, a, b):
        """Sleep for the duration of `measure_flops`'s matmul, which would take a CPU minutes."""
        spec = self.state.spec
        is_fast = {torch.float16: spec.tensor_cores, torch.bfloat16: spec.bfloat16}.get(a.dtype)
        time.sleep(2 * a.numel() * b.shape[1] / (30e12 if is_fast else 5e12))
        return build_zero_outputs(aten.mm.default, (a, b), {})


class FakeCUDAGraph:
    """A CUDA graph. Operations do not run during capture, and each replay reads and writes
    the same tensors as the capture."""

    def __init__(self, state):
        self.state, self.launches, self.is_invalidated = state, [], False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.state.graph = self

    def record(self, op, args, kwargs):
        try:
            result = build_zero_outputs(op, args, kwargs)
        except (RuntimeError, NotImplementedError):
            if torch.Tag.dynamic_output_shape in op.tags:  # this needs a host synchronization
                self.state.record_host_access()
            raise
        self.launches.append((op, args, kwargs, result))
        return result

    def capture_end(self):
        self.state.graph = None
        if self.is_invalidated:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        self.state.stats.graphs += 1

    @torch.inference_mode()
    def replay(self):
        self.state.stats.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for op, args, kwargs, recorded in self.launches:
                results = flatten_tensors(op(*args, **kwargs))
                for old, new in zip(flatten_tensors(recorded), results, strict=True):
                    old.copy_(new)


@functools.cache
def is_composite(op):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has_kernel(COMPOSITE) and not has_kernel("CPU")


@functools.cache
def is_view_op(op):
    return op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags


def has_large_floats(op, inputs):
    if any(tensor.is_sparse for tensor in inputs) or op.namespace != "aten":
        return False
    return any(
        tensor.numel() > LARGE_TENSOR_NUMEL and tensor.is_floating_point() for tensor in inputs
    )


def build_zero_outputs(op, args, kwargs):
    """Return zero outputs of the right shapes and dtypes, without running `op`."""
    if op._schema.is_mutable:
        return kwargs.get("out", args[0]) if op._schema.returns else None
    return build_zeros(
        infer_output_metadata(op, extract_metadata(args), extract_metadata(tuple(kwargs.items())))
    )


class TensorMetadata(tuple):
    """A tensor's sizes, strides and dtype."""


def extract_metadata(value):
    if isinstance(value, Tensor):
        return TensorMetadata((tuple(value.shape), value.stride(), value.dtype))
    return tuple(map(extract_metadata, value)) if isinstance(value, list | tuple) else value


@functools.cache
def infer_output_metadata(op, args, kwargs):
    def to_meta_tensor(value):
        if isinstance(value, TensorMetadata):
            return torch.empty_strided(*value[:2], dtype=value[2], device="meta")
        if isinstance(value, torch.device):
            return torch.device("meta")
        return list(map(to_meta_tensor, value)) if isinstance(value, tuple) else value

    return extract_metadata(op(*to_meta_tensor(args), **dict(to_meta_tensor(kwargs))))


def build_zeros(value):
    if not isinstance(value, TensorMetadata):
        return tuple(map(build_zeros, value)) if isinstance(value, tuple) else value
    sizes, strides, dtype = value
    count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if 0 in sizes or count <= LARGE_TENSOR_NUMEL:
        return torch.empty_strided(sizes, strides, dtype=dtype).zero_()
    pages = mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY)
    storage = torch.frombuffer(pages, dtype=dtype).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, sizes, strides)
