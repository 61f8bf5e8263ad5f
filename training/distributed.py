"""Data parallelism under torchrun. Without torchrun, there is one process and no communication.

Each process, or rank, holds the whole model and takes a part of each batch. The ranks all-reduce
their gradients, so all of them apply the same update. Only rank 0 writes files and prints.

A step has three kinds of collective: one `all_gather_scalars` before the gradients, an all-reduce
for each bucket of gradients, and one `all_gather_scalars` for the clocks and signals.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cli import log_message
from model import UserError
from model.runtime.device import get_local_rank

BUCKET_ELEMENTS = 2**24  # 64 MiB of float32: few all-reduces, in little extra memory
NO_GRADIENT, SPARSE_GRADIENT, DENSE_GRADIENT = range(3)


@dataclass
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    scalar_names: list[str] = field(default_factory=list)  # the same list on every rank
    is_out_of_memory: bool = False  # all ranks know that one of them ran out of memory

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def print0(self, message: str) -> None:
        if self.is_main_process:
            log_message(message)

    def set_step_seed(self, seed: int, step: int) -> None:
        """Give each step on each rank its own dropout masks."""
        torch.manual_seed(hash((seed, step, self.rank)) % 2**63)

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.all_reduce(torch.zeros(1))  # on the CPU, so that it needs no GPU memory

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's `value`. It pickles, so it is not for use in every step."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result on all. If it raises, all exit."""
        results: list[Any] = []
        try:
            if self.is_main_process:
                results.append(function())
        finally:
            message = [results]
            if self.world_size > 1:
                dist.broadcast_object_list(message, device=torch.device("cpu"))
        if not message[0]:
            raise SystemExit(1)
        return (results or message[0])[0]

    def all_gather_scalars(self, values: Mapping[str, float]) -> list[dict[str, float]]:
        """Return every rank's `values`, from one collective of a CPU tensor.

        Raises torch.OutOfMemoryError if a rank calls `sync_out_of_memory` instead.
        """
        if self.world_size == 1:
            return [dict(values)]
        out_of_memory_flags, new_name_flags, table = self.exchange_scalars(values)
        if out_of_memory_flags.any():
            self.is_out_of_memory = True
            raise torch.OutOfMemoryError(f"rank {int(out_of_memory_flags.argmax())}")
        if new_name_flags.any():  # as in the first step: agree on the names, and repeat
            for names in self.all_gather_object(list(values)):
                self.scalar_names += [name for name in names if name not in self.scalar_names]
            return self.all_gather_scalars(values)
        results = []
        for row in table.tolist():
            entries = zip(self.scalar_names, row, strict=True)
            results.append({name: value for name, (is_present, value) in entries if is_present})
        return results

    def all_reduce_max(self, **values: float) -> list[float]:
        """Return the maximum of each value over the ranks, in the order of the keywords."""
        rank_values = self.all_gather_scalars(values)
        return [max(scalars[name] for scalars in rank_values) for name in values]

    def exchange_scalars(
        self, values: Mapping[str, float], is_out_of_memory: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each rank's out-of-memory flag, its flag for a name that is not in `scalar_names`,
        and the table (world_size, len(scalar_names), 2) of pairs (is present, value)."""
        has_new_name = not values.keys() <= set(self.scalar_names)
        row = [(float(is_out_of_memory), float(has_new_name))]
        row += [(float(name in values), values.get(name, 0.0)) for name in self.scalar_names]
        table = torch.zeros(self.world_size, len(row), 2, dtype=torch.float64)
        table[self.rank] = torch.tensor(row, dtype=torch.float64)
        dist.all_reduce(table)
        return table[:, 0, 0], table[:, 0, 1], table[:, 1:]

    def sync_out_of_memory(self) -> None:
        """Make the other ranks raise torch.OutOfMemoryError too, in `all_gather_scalars`."""
        if self.world_size > 1 and not self.is_out_of_memory:
            self.exchange_scalars({}, is_out_of_memory=True)
            self.is_out_of_memory = True

    def all_reduce_step(
        self, model: nn.Module, losses: Mapping[str, Tensor | float]
    ) -> dict[str, float]:
        """Replace each gradient with its sum over the ranks, and return the summed losses."""
        scalars = {name: float(loss) for name, loss in losses.items()}
        if self.world_size == 1:
            return scalars
        # Allocate first: once the ranks have synchronized, they must all reach the all-reduce.
        parameters = {f"grad:{name}": parameter for name, parameter in model.named_parameters()}
        element_count = sum(parameter.numel() for parameter in parameters.values())
        bucket = torch.empty(min(BUCKET_ELEMENTS, element_count), device=self.device)
        layouts = {name: get_gradient_layout(parameter) for name, parameter in parameters.items()}
        rank_values = self.all_gather_scalars(scalars | layouts)

        dense_gradients = []
        for name, parameter in parameters.items():
            # In a mixture of experts, a parameter can have a gradient on only some of the ranks.
            rank_layouts = {values.pop(name) for values in rank_values}
            if rank_layouts == {SPARSE_GRADIENT} and parameter.grad is not None:
                dist.all_reduce(parameter.grad)
            elif rank_layouts != {NO_GRADIENT}:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parameter.grad = parameter.grad.to_dense().contiguous()
                dense_gradients.append(parameter.grad.view(-1))
        all_reduce_in_buckets(dense_gradients, bucket)

        loss_sums: dict[str, float] = {}
        for values in rank_values:
            for name, loss in values.items():
                loss_sums[name] = loss_sums.get(name, 0.0) + loss
        return loss_sums


def get_gradient_layout(parameter: Tensor) -> float:
    if parameter.grad is None:
        return NO_GRADIENT
    return SPARSE_GRADIENT if parameter.grad.is_sparse else DENSE_GRADIENT


def all_reduce_in_buckets(gradients: list[Tensor], bucket: Tensor) -> None:
    """Sum the flat `gradients` over the ranks, as many at a time as fit in the buffer `bucket`."""
    groups: list[list[Tensor]] = []
    free_elements = 0
    for gradient in gradients:
        if not groups or len(gradient) > free_elements:
            groups.append([])
            free_elements = len(bucket)
        groups[-1].append(gradient)
        free_elements -= len(gradient)
    for group in groups:
        if len(group) == 1:  # it may be larger than the bucket
            dist.all_reduce(group[0])
            continue
        sizes = [len(gradient) for gradient in group]
        flat_gradients = torch.cat(group, out=bucket[: sum(sizes)])
        dist.all_reduce(flat_gradients)
        torch._foreach_copy_(group, flat_gradients.split(sizes))


def format_launcher(world_size: int) -> str:
    """Return the command that starts this node's processes again, up to the script's name."""
    if world_size == 1:
        return "python"
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    launcher = f"torchrun --nproc-per-node {local_world_size}"
    if local_world_size < world_size:
        node_count = os.environ.get("GROUP_WORLD_SIZE", world_size // local_world_size)
        launcher += f" --nnodes {node_count} --node-rank {os.environ.get('GROUP_RANK', 0)}"
        launcher += f" --master-addr {os.environ['MASTER_ADDR']}"
        launcher += f" --master-port {os.environ['MASTER_PORT']}"
    return launcher


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    if device.type == "cuda":
        device = torch.device("cuda", get_local_rank())
        if device.index >= torch.cuda.device_count():
            raise UserError(
                f"This machine has {torch.cuda.device_count()} GPUs, and each process needs one. "
                f"Use --nproc-per-node {torch.cuda.device_count()}."
            )
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device)
        return
    if device.type == "mps":
        raise UserError("An Apple GPU takes one process. Run python train.py, without torchrun.")
    use_nccl = device.type == "cuda" and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo")
    try:
        distributed = DistributedContext(device, dist.get_rank(), dist.get_world_size())
        yield distributed
        distributed.barrier()  # no rank exits while rank 0 is still saving
    finally:
        dist.destroy_process_group()
