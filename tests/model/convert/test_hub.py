"""Downloads from a mock hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PureWindowsPath

import pytest

from model import UserError, load
from model.convert import hub
from model.convert.hf_tokenizer import read_vocabulary
from tests.support import run_expecting_error, run_script

# Prints a model's vocabulary, with no delay between huggingface_hub's retries.
READ_VOCABULARY = """
import cli, time
from model.convert.hf_tokenizer import read_vocabulary
time.sleep = lambda seconds: None
cli.run_script(lambda: print(read_vocabulary("hf:some/llama")))
"""


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        path = self.server.model_directory / self.path.split("/")[-1]
        status_code, body = 404, b""
        if self.server.error_codes:
            status_code = self.server.error_codes.pop(0)
        elif not self.path.startswith("/some/llama/"):
            status_code = 401
        elif path.is_file():
            status_code, body = 200, path.read_bytes()
        self.send_response(status_code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(llama_directory, tmp_path):
    """Serves one model, some/llama. It first answers with each of `error_codes`. Like a mirror,
    it sends no X-Error-Code header."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.model_directory, server.requests, server.error_codes = llama_directory, [], []
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_VERBOSITY": "error",  # or each retry is logged
        }
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_load_downloads_only_with_hf_prefix(monkeypatch, tmp_path):
    requested = set()
    monkeypatch.setattr(hub, "download_file", lambda repository_id, _: requested.add(repository_id))
    monkeypatch.chdir(tmp_path)
    for path in ("local/name", "hf:owner/name"):
        with pytest.raises(UserError):
            load(path)
    assert requested == {"owner/name"}
    assert PureWindowsPath("hf:owner/name").as_posix() == "hf:owner/name"


def test_download_uses_cache_and_skips_weights_for_vocabulary(llama_directory, mock_hub):
    env, requests = mock_hub.environment, mock_hub.requests
    vocabulary = run_script("-c", READ_VOCABULARY, env=env).stdout.strip()
    assert vocabulary == read_vocabulary(llama_directory)
    assert not any("safetensors" in path for _, path in requests)

    command = ["generate.py", "--checkpoint", "hf:some/llama", "--prompt", "The", "--json"]
    command += ["--max-tokens", 8, "--temperature", 0, "--device", "cpu"]
    first_output = run_script(*command, env=env).stdout
    assert sum(method == "GET" and path.endswith("safetensors") for method, path in requests) > 1
    requests.clear()
    second_output = run_script(*command, env=env).stdout
    assert "--data" in run_expecting_error("evaluate.py", "--checkpoint", "hf:some/llama", env=env)
    assert not requests
    assert json.loads(first_output)["tokens"] == json.loads(second_output)["tokens"]


def test_download_retries_and_honors_offline_mode(llama_directory, mock_hub, tmp_path):
    env, expected = mock_hub.environment, read_vocabulary(llama_directory)
    offline_env = env | {"HF_HUB_OFFLINE": "1"}
    assert "HF_HUB_OFFLINE" in run_expecting_error("-c", READ_VOCABULARY, env=offline_env)
    assert not mock_hub.requests

    mock_hub.error_codes += [429, 503]
    assert run_script("-c", READ_VOCABULARY, env=env).stdout.strip() == expected

    mock_hub.requests.clear()
    for marker in tmp_path.glob("*/.no_exist/*/*"):  # `hf download` records no absent files
        marker.unlink()
    assert run_script("-c", READ_VOCABULARY, env=offline_env).stdout.strip() == expected
    assert not mock_hub.requests


def test_download_errors_are_one_line(mock_hub):
    env, command = mock_hub.environment, ["generate.py", "--checkpoint"]
    assert "no public model some/other" in run_expecting_error(*command, "hf:some/other", env=env)
    assert "hf:OWNER/NAME" in run_expecting_error(*command, "hf:llama", env=env)
    with socket.socket() as closed_socket:  # bound, but not listening
        closed_socket.bind(("127.0.0.1", 0))
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{closed_socket.getsockname()[1]}"}
        assert "needs the network" in run_expecting_error("-c", READ_VOCABULARY, env=env)
