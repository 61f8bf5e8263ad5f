from collections import Counter
from unittest import mock

import torch

from tests import support
from tests.fake_cuda import FakeDeviceSpec, patch_cuda
from tests.fake_cuda.tensors import DeviceDispatchMode, is_on_device
from train import train, train_step
from training.config import parse_args
from training.distributed import DistributedContext
from training.schedule import Clock
from training.transfer import copy_to_device_async, get_host_values


def test_get_host_values_follows_in_place_changes(cuda):
    source = torch.arange(6).view(2, 3)
    device_tensor = copy_to_device_async(source, torch.device("cuda"))
    assert get_host_values(device_tensor.flatten()) is source
    assert get_host_values(device_tensor + 1).tolist() == [[1, 2, 3], [4, 5, 6]]
    device_tensor.flatten()[0] = 9
    assert get_host_values(device_tensor).tolist() == [[9, 1, 2], [3, 4, 5]]


def count_step_operations(tokens_directory, output_directory, micro_batch_size):
    """Count one step's reads from the fake GPU, and its new tensors of the embedding's shape."""
    counts = Counter()
    launch = DeviceDispatchMode.launch
    embedding_shape = (support.SMALL_CONFIG.vocab_size, support.SMALL_CONFIG.width)

    def launch_and_count(mode, op, args, kwargs):
        result = launch(mode, op, args, kwargs)
        is_tensor = isinstance(result, torch.Tensor)
        if args and isinstance(args[0], torch.Tensor) and is_on_device(args[0]):
            copies_to_host = is_tensor and not is_on_device(result)
            counts["host reads"] += copies_to_host or torch.Tag.data_dependent_output in op.tags
        if is_tensor and not (result.is_sparse or op.is_view or op._schema.is_mutable):
            counts["full gradients"] += result.shape == embedding_shape
        return result

    def count_train_step(*arguments):
        counts.clear()
        with mock.patch.object(DeviceDispatchMode, "launch", launch_and_count):
            return train_step(*arguments)

    arguments = ["--data", tokens_directory, "--out", output_directory, "--steps", 2]
    arguments += ["--device", "cuda", "--sequences-per-pass", micro_batch_size]
    arguments += ["--softmax-rows", 64, "--dtype", "float32"]
    with patch_cuda(FakeDeviceSpec()), mock.patch("train.train_step", count_train_step):
        args = parse_args("", [*support.SMALL_RUN_ARGUMENTS, *map(str, arguments)])
        train(args, DistributedContext(torch.device("cuda", 0)), Clock())
    return counts


def test_micro_batches_add_no_host_reads_or_full_gradients(tokens_directory, tmp_path):
    for micro_batch_size in (8, 2):
        directory = tmp_path / str(micro_batch_size)
        counts = count_step_operations(tokens_directory, directory, micro_batch_size)
        # The loss and the gradient norm; the gradients of the embedding and the head.
        assert counts == {"host reads": 2, "full gradients": 2}
