"""A forked script behaves like one in a new interpreter."""

import os
import signal
import subprocess
import sys

import pytest

from tests import fork_server, support

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
PRINT_PROCESS_STATE = """
import atexit, os, signal, sys
atexit.register(print, "the end")
print(__name__, sys.argv, sys.path[0], os.getcwd(), os.environ["MICROLM_A"], sys.stdin.read())
print([signal.getsignal(n) for n in (1, 2, 13, 15, 17)], len(os.listdir("/proc/self/fd")))
print([(s.encoding, s.errors, s.line_buffering) for s in (sys.stdin, sys.stdout, sys.stderr)])
print([name for name in ("cli", "model", "data", "training") if name in sys.modules])
sys.exit("“rejected”")
"""


def test_fork_server_matches_new_interpreter(tmp_path):
    (tmp_path / "script.py").write_text(PRINT_PROCESS_STATE, "utf-8")
    options = {"cwd": tmp_path, "env": {"MICROLM_A": "b"}, "stdin": subprocess.PIPE}
    forked = support.start_script(tmp_path / "script.py", "a b", **options)
    fresh = support.start_script(tmp_path / "script.py", "a b", **options, close_fds=True)
    assert (type(forked), type(fresh)) == (fork_server.ForkedProcess, subprocess.Popen)
    assert vars(support.wait_for_script(forked, "typed")) == vars(
        support.wait_for_script(fresh, "typed")
    )
    assert forked.returncode == 1


def test_fork_server_supports_wait_and_kill():
    process = support.start_script(
        "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(99)"
    )
    assert int(process.stdout.readline()) == process.pid
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.01)
    process.kill()
    assert support.wait_for_script(process).returncode == -signal.SIGKILL


def test_fork_server_reseeds_random_generators():
    code = "import numpy, random, torch; print(random.random(), numpy.random.rand(), torch.rand(3))"
    one, other = (support.run_script("-c", code).stdout.split(maxsplit=2) for _ in range(2))
    assert all(a != b for a, b in zip(one, other, strict=True))


def test_fork_server_is_bypassed_for_startup_variable():
    code = "import sys; print(sys.stdout.encoding)"
    assert support.run_script("-c", code, env={"PYTHONIOENCODING": "ascii"}).stdout == "ascii\n"


def test_conftest_ignores_sighup_in_pytest_only_under_nohup(tmp_path):
    (tmp_path / "test_hangup.py").write_text(
        "import os, signal, subprocess\n"
        "def test_hangup():\n"
        "    os.kill(os.getpid(), signal.SIGHUP)\n"
        "    assert subprocess.run('kill -HUP $$', shell=True).returncode == -signal.SIGHUP\n"
    )
    code = "import pytest, signal; signal.signal(signal.SIGHUP, signal.SIG_IGN); "
    code += f"exit(pytest.main(['-p', 'tests.conftest', {os.fspath(tmp_path)!r}]))"
    assert "1 passed" in support.run_script("-c", code).stdout
