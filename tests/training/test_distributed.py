import pytest
import torch
import torch.nn.functional as F

from training.distributed import DistributedContext, format_launcher


@pytest.mark.parametrize(
    ("world_size", "expected"),
    [
        (1, "python"),
        (4, "torchrun --nproc-per-node 4"),
        (8, "torchrun --nproc-per-node 4 --nnodes 2 --node-rank 1 --master-addr a --master-port 7"),
    ],
)
def test_format_launcher_repeats_node_layout(monkeypatch, world_size, expected):
    variables = {"LOCAL_WORLD_SIZE": "4", "GROUP_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "7"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert format_launcher(world_size) == expected


def test_step_seed_differs_by_rank_and_step():
    masks = []
    for rank, step in ((0, 0), (1, 0), (0, 1), (0, 0)):
        DistributedContext(torch.device("cpu"), rank, world_size=2).set_step_seed(0, step)
        masks.append(tuple(F.dropout(torch.ones(64)).tolist()))
    assert len(set(masks)) == 3
    assert masks[0] == masks[-1]
