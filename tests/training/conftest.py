import pytest
import torch

from training.config import parse_args
from training.distributed import DistributedContext
from training.output_directory import OutputDirectory
from training.setup import setup_training


@pytest.fixture
def resolve_setup(tmp_path):
    """Return a function from train.py's arguments to the RunSetup that they give."""

    def resolve(*arguments, device="cpu"):
        args = parse_args("", [*map(str, arguments), "--out", str(tmp_path / "run")])
        directory = OutputDirectory(args.out)
        try:
            return setup_training(args, directory, DistributedContext(torch.device(device)))
        finally:
            directory.lock.release()

    return resolve


@pytest.fixture
def resolve_context(resolve_setup):
    return lambda *arguments, **options: resolve_setup(*arguments, **options).context
