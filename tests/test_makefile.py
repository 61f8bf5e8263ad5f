"""The Makefile's install rule, run with a fake `python` that logs its pip commands."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("make"), reason="needs make"
)
FAKE_PYTHON = """#!/bin/sh
case "$*" in
  *"import torch"*) test ! -e unsupported_gpu;;
  *"pip uninstall"*) echo "$*" >> installs;;
  -c*) exit {too_old};;
  "-m venv"*) rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; exit {no_venv};;
  *"pip show"*) test -e has_torch;;
  *"pip install"*) echo "$*" >> installs; ! echo "$*" | grep -qsF -f unavailable;;
esac"""


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def read_pip_commands(directory):
    return (directory / "installs").read_text().splitlines()


@pytest.fixture
def run_make_install(tmp_path):
    (tmp_path / "requirements.txt").touch()
    (tmp_path / "constraints.txt").touch()
    write_executable(tmp_path / "bin/uname", "#!/bin/sh\necho Linux")
    write_executable(tmp_path / "bin/nvidia-smi", "#!/bin/sh\nexit 1")

    def run(*options, too_old=0, no_venv=0):
        write_executable(
            tmp_path / "bin/python3", FAKE_PYTHON.format(too_old=too_old, no_venv=no_venv)
        )
        return subprocess.run(
            ["make", "-f", ROOT / "Makefile", ".venv/installed", "PYTHON=python3", *options],
            cwd=tmp_path,
            env={"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(("fault", "advice"), [("too_old", "3.15"), ("no_venv", "python3-venv")])
def test_make_rejects_unusable_python_and_leaves_no_venv(run_make_install, tmp_path, fault, advice):
    result = run_make_install(**{fault: 1})
    assert result.returncode != 0
    assert advice in result.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("too_old", [0, 1])
def test_make_recreates_venv_only_for_old_python(run_make_install, tmp_path, too_old):
    write_executable(tmp_path / ".venv/bin/python", FAKE_PYTHON.format(too_old=too_old, no_venv=0))
    (tmp_path / ".venv/mine").touch()
    assert run_make_install().returncode == 0
    assert (tmp_path / ".venv/mine").exists() != too_old


@pytest.mark.parametrize(("options", "build"), [([], "whl/rocm"), (["AMD_CARD="], "whl/cpu")])
def test_make_installs_rocm_build_for_amd_gpu(run_make_install, tmp_path, options, build):
    write_executable(tmp_path / "bin/rocminfo", "#!/bin/sh")
    assert run_make_install(*options).returncode == 0
    torch_command, requirements_command = read_pip_commands(tmp_path)
    assert build in torch_command
    assert "requirements.txt" in requirements_command


@pytest.mark.parametrize("unavailable", ["rocm10.0", "rocm"])
def test_make_tries_next_build_when_rocm_index_lacks_torch(run_make_install, tmp_path, unavailable):
    (tmp_path / "unavailable").write_text(unavailable)
    assert run_make_install("AMD_CARD=/dev/kfd").returncode == 0
    *_, torch_command, requirements_command = read_pip_commands(tmp_path)
    assert ("whl/cpu" if unavailable == "rocm" else "whl/rocm7.14") in torch_command
    assert "requirements.txt" in requirements_command


def test_make_replaces_rocm_build_that_cannot_run(run_make_install, tmp_path):
    (tmp_path / "unsupported_gpu").touch()
    result = run_make_install("AMD_CARD=/dev/kfd")
    assert result.returncode == 0
    assert "the CPU build is installed" in result.stdout
    rocm_command, uninstall_command, cpu_command, _ = read_pip_commands(tmp_path)
    assert "whl/rocm" in rocm_command
    assert "uninstall" in uninstall_command
    assert "whl/cpu" in cpu_command


@pytest.mark.parametrize("system", ["Linux", "Darwin"])
def test_make_installs_pinned_default_torch_for_gpu(run_make_install, tmp_path, system):
    write_executable(tmp_path / "bin/uname", f"#!/bin/sh\necho {system}")
    write_executable(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\ntest {system} = Linux")
    assert run_make_install().returncode == 0
    torch_command, requirements_command = read_pip_commands(tmp_path)
    assert "torch==" in torch_command
    assert "index" not in torch_command
    assert "-c constraints.txt" in requirements_command


def test_make_keeps_installed_torch(run_make_install, tmp_path):
    (tmp_path / "has_torch").touch()
    assert run_make_install().returncode == 0
    assert not any("torch" in line for line in read_pip_commands(tmp_path))


def test_make_falls_back_to_unpinned_versions(run_make_install, tmp_path):
    (tmp_path / "unavailable").write_text("torch==\nconstraints.txt\n")
    result = run_make_install("AMD_CARD=")
    assert result.returncode == 0
    assert "Trying the newest" in result.stdout
    _, torch_command, _, requirements_command = read_pip_commands(tmp_path)
    assert torch_command.endswith("whl/cpu torch>=2.16,<3")
    assert requirements_command.endswith("-r requirements.txt")


def test_make_does_not_mark_failed_install_complete(run_make_install, tmp_path):
    (tmp_path / "unavailable").write_text("requirements.txt\n")
    assert run_make_install().returncode != 0
    assert not (tmp_path / ".venv/installed").exists()
