import os
import signal
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import settings

from tests import support
from tests.fake_cuda import FakeDeviceSpec, patch_cuda

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that the xdist workers finish at about the same time."""
    slowest_files = "test_train.py", "test_train_cuda.py", "test_installed.py"
    items.sort(key=lambda item: item.path.name not in slowest_files)


@pytest.fixture(scope="session", autouse=True)
def reset_ignored_signals():
    """Subprocesses inherit SIG_IGN, which a background job has for SIGINT and nohup sets for
    SIGHUP. They do not inherit a handler, so a no-op handler ignores SIGHUP in pytest alone."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def seed_torch():
    """Make each test's random numbers independent of the test order."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def restore_environment():
    """An in-process script sets environment variables, which would disable the fork server."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def cuda():
    """Provide a CUDA device: the real GPU if there is one, otherwise the fake device."""
    with nullcontext() if torch.cuda.is_available() else patch_cuda(FakeDeviceSpec()):
        yield


@pytest.fixture(scope="session")
def tokens_directory(tmp_path_factory):
    return support.write_tokens(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tokens_directory):
    """The output directory of a finished run. Copy it before modifying it."""
    run_directory = tmp_path_factory.mktemp("run")
    arguments = (
        "--data",
        tokens_directory,
        *support.SMALL_RUN_ARGUMENTS,
        "--steps",
        120,
        "--out",
        run_directory,
    )
    support.run_script("train.py", *arguments)
    return run_directory
