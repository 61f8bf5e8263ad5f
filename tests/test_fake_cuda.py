"""The fake CUDA device rejects what a real GPU rejects. If there is a real GPU, most of these
tests run on it instead, which checks that the two agree."""

import copy

import pytest
import torch

from tests.fake_cuda import FakeDeviceSpec, patch_cuda

MIB = 2**20
requires_cuda = pytest.mark.usefixtures("cuda")


@requires_cuda
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: cpu @ gpu,
        lambda gpu, cpu: torch.cat([gpu, cpu]),
        lambda gpu, cpu: gpu.mul_(torch.arange(2)),
        lambda gpu, cpu: gpu.cpu() + gpu,
        lambda gpu, cpu: cpu[gpu.long()],
        lambda gpu, cpu: torch.nn.functional.embedding(cpu.long(), gpu),
        lambda gpu, cpu: gpu.normal_(generator=torch.Generator()),
        lambda gpu, cpu: gpu.numpy(),
    ],
)
def test_fake_cuda_rejects_mixed_devices(invalid_operation, mode):
    with mode(), pytest.raises((RuntimeError, TypeError), match="device"):
        invalid_operation(torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


@requires_cuda
def test_fake_cuda_keeps_outputs_on_device():
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    moved = copy.deepcopy(layer).cuda()
    y = moved(x.to("cuda"))[torch.tensor([0, 2])] * torch.tensor(2.0)  # both may be on the CPU
    y.sum().backward()
    outputs = y, moved.weight.grad, y.new_tensor([1]), copy.deepcopy(y.detach()), x.to(y), y.half()
    assert all(tensor.device == torch.device("cuda", 0) for tensor in outputs)
    assert not any(t.is_cuda for t in (x, y.cpu(), y.to(x), torch.zeros_like(y, device="cpu")))
    torch.testing.assert_close(y.cpu(), 2 * layer(x)[::2])


@requires_cuda
def test_fake_cuda_autocast_uses_float16_matmul_and_float32_softmax():
    x = torch.ones(8, 8, device="cuda")
    with torch.autocast("cuda", torch.float16):
        assert ((x @ x).dtype, (x @ x).softmax(-1).dtype) == (torch.float16, torch.float32)


@requires_cuda
def test_fake_cuda_graph_runs_only_on_replay():
    counter, graph, step = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), 1
    with torch.cuda.graph(graph):
        doubled = counter.add_(step) * 2
    assert counter.item() == 0
    step = 100  # no effect: the graph captured the earlier value
    graph.replay()
    graph.replay()
    assert (counter.item(), doubled.item()) == (2, 4)


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor([1.0]),
    ],
)
def test_fake_cuda_graph_capture_rejects_host_access(invalid_operation):
    with (
        patch_cuda(FakeDeviceSpec()),
        torch.inference_mode(),
    ):  # a failed capture can corrupt a real CUDA context
        x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="stream is capturing"):
            invalid_operation(x)
        with pytest.raises(RuntimeError, match="previous error"):
            graph.capture_end()


def allocate_mib(count):
    return torch.empty(int(count * MIB), dtype=torch.uint8, device="cuda")


def test_fake_cuda_allocator_reuses_segments():
    def get_usage_mib():
        return torch.cuda.memory_allocated() / MIB, torch.cuda.memory_reserved() / MIB

    with patch_cuda(FakeDeviceSpec()):
        small, medium, large = allocate_mib(0.5), allocate_mib(2), allocate_mib(32.5)
        assert get_usage_mib() == (35, 2 + 20 + 34)
        view = large[:1]
        del small, medium, large
        assert get_usage_mib() == (32.5, 56)
        del view
        reallocated = allocate_mib(30)
        torch.cuda.empty_cache()
        assert get_usage_mib() == (reallocated.numel() / MIB, 34)


def test_fake_cuda_allocator_runs_out_of_memory_from_fragmentation():
    with patch_cuda(FakeDeviceSpec()) as stats:
        torch.cuda.set_per_process_memory_fraction(101 * MIB / torch.cuda.mem_get_info()[1])
        allocate_mib(100)  # one segment, which the next three share
        first, middle, last = allocate_mib(40), allocate_mib(20), allocate_mib(40)
        del first, last
        with pytest.raises(torch.OutOfMemoryError):
            allocate_mib(50)
        del middle
        assert allocate_mib(100).is_cuda
        with pytest.raises(ValueError, match="Invalid fraction"):
            torch.cuda.set_per_process_memory_fraction(1.2)
    assert (stats.oom_count, stats.peak_reserved) == (1, 100 * MIB)


def test_fake_cuda_memory_usage_is_equal_without_arithmetic():
    def run_step(spec):
        with patch_cuda(spec) as stats:
            model = torch.nn.Sequential(
                torch.nn.Embedding(999, 64), torch.nn.Linear(64, 999)
            ).cuda()
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            tokens = torch.randint(999, (512,), device="cuda")
            torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()
        return stats

    assert run_step(FakeDeviceSpec(arithmetic=False)) == run_step(FakeDeviceSpec())
