"""Starts Python scripts in milliseconds, by forking a server that has imported torch already.

Importing the libraries takes longer than most tests' real work. The server imports nothing of
MicroLM, so a script still loads its own source, and has its own pipes, signals and exit code.
"""

import atexit
import ctypes
import functools
import gc
import importlib.util
import io
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

PRELOADED_MODULES = """torch torch._dynamo torch.utils.checkpoint torch.utils.serialization
torch.profiler._cupti_monitor numpy.random tiktoken tqdm psutil filelock matplotlib.figure
matplotlib.backends.backend_agg""".split()
# Prefixes of the environment variables that neither Python nor PRELOADED_MODULES read at import
# time. Only these can change after the fork.
FORK_SAFE_PREFIXES = ("PYTEST_", "MICROLM_", "HF_", "TIKTOKEN_", "TERM", "COLUMNS", "NO_COLOR")
FORK_SAFE_PREFIXES += ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_")  # as torchrun sets them
FORK_SAFE_PREFIXES += (
    "TORCHINDUCTOR_",
)  # torch sets one itself, and reads them only when it compiles
STARTING_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


def popen(arguments, env, **options):
    """`subprocess.Popen([python, *arguments])`, forked when that is equivalent."""
    changed_variables = {name for name, _ in env.items() ^ STARTING_ENVIRONMENT.items()}
    can_fork = (
        sys.platform == "linux"  # Windows cannot fork, and macOS's libraries do not survive it
        and all(name.startswith(FORK_SAFE_PREFIXES) for name in changed_variables)
        and options.keys() <= {"stdin", "stdout", "stderr", "cwd", "encoding", "start_new_session"}
    )
    process_class = ForkedProcess if can_fork else subprocess.Popen
    return process_class([sys.executable, *arguments], env=env, **options)


class ForkedProcess(subprocess.Popen):
    """Popen creates the pipes. The server forks, and replies with the PID and the exit status."""

    def __init__(self, command, env, cwd=".", start_new_session=False, **options):
        self.request = command[1:], env, str(Path(cwd).resolve()), start_new_session
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        pipes = arguments[10:16]  # the reading and the writing end of stdin, stdout and stderr
        child_descriptors = pipes[0], pipes[3], pipes[5]
        streams = [number if end == -1 else end for number, end in enumerate(child_descriptors)]
        client_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_socket:
            request = json.dumps(self.request).encode()
            socket.send_fds(get_server_socket(), [request], [server_socket.fileno(), *streams])
        self._close_pipe_fds(*pipes)
        self.replies, self.pid = client_socket, int(client_socket.recv(32))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self.replies], [], [], timeout)[0]:
            with self.replies:
                self.returncode = int(self.replies.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


@functools.cache
def get_server_socket():
    client_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_socket:
        get_server_socket.process = subprocess.Popen(
            [sys.executable, __file__, str(server_socket.fileno())],
            env=STARTING_ENVIRONMENT,
            pass_fds=[server_socket.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    return client_socket


def serve_requests(requests):
    """Fork for each request. Return only in the child process, with its request."""
    if shutil.which("nvidia-smi"):  # Triton reports frozen objects as leaks, on stderr
        atexit.register(gc.unfreeze)
    else:  # gc.unfreeze takes a second, and Triton is unused without a GPU
        sys.modules["triton"] = None
    for name in PRELOADED_MODULES:
        if importlib.util.find_spec(name):  # some are in only some versions of torch
            importlib.import_module(name)
    gc.freeze()  # otherwise garbage collection triggers copy-on-write of the libraries' pages
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # once Python has ended, skip torch's slow C++ destructors
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 2**20, 4)
        if not request:  # pytest has exited: kill the server's own process group
            os.killpg(0, signal.SIGKILL)
        if os.fork() == 0:
            break
        for file in descriptors:
            os.close(file)

    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():  # the intermediate process only reports its child's exit status
        for stream in descriptors[1:]:
            os.close(stream)
        try:
            os.write(descriptors[0], b"%d" % pid)
            os.write(descriptors[0], b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    for number, stream in enumerate(descriptors[1:]):
        os.dup2(stream, number)
    for file in descriptors:
        os.close(file)
    return json.loads(request)


def reset_process_state(environment, working_directory, new_session):
    """Give the forked process the state of a new interpreter."""
    if new_session:
        os.setsid()
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old_stream = getattr(sys, name)
        unbuffered = old_stream.write_through and name != "stdin"  # as PYTHONUNBUFFERED asks
        file = os.fdopen(number, f"{old_stream.mode}b", 0 if unbuffered else -1, closefd=False)
        line_buffering = not old_stream.write_through and (name == "stderr" or file.isatty())
        new_stream = io.TextIOWrapper(
            file,
            old_stream.encoding,
            old_stream.errors,
            "\n",
            line_buffering,
            old_stream.write_through,
        )
        setattr(sys, name, new_stream)
        setattr(sys, f"__{name}__", new_stream)
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()


def run_as_python(arguments):
    """Emulate `python script.py ...`, `python -m module ...` or `python -c code ...`."""
    target, *remaining_arguments = arguments
    if target not in ("-c", "-m"):
        sys.argv, sys.path[0] = arguments, str(Path(target).resolve().parent)
        runpy.run_path(target, run_name="__main__")
        return
    sys.argv, sys.path[0] = [target, *remaining_arguments[1:]], str(Path.cwd())
    if target == "-c":
        exec(remaining_arguments[0], {"__name__": "__main__"})
    else:
        runpy.run_module(remaining_arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    arguments, *process_settings = serve_requests(socket.socket(fileno=int(sys.argv[1])))
    reset_process_state(*process_settings)
    run_as_python(arguments)
