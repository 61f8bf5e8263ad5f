"""The commands and code in docs/ecosystem.md and docs/export.md."""

import base64
import json
import re
import shlex
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from model import load
from model.checkpoint import Checkpoint
from model.metadata import ModelMetadata
from model.tokenizer import Tokenizer
from tests.model.llamas import build_messages
from tests.support import (
    EOS_TOKEN_ID,
    ROOT,
    VOCABULARY,
    build_random_model,
    run_script,
    save_model,
    start_script,
    wait_for_script,
)

PAGE = (ROOT / "docs/ecosystem.md").read_text("utf-8")


def find_commands(prefix):
    return [shlex.split(line) for line in PAGE.splitlines() if line.startswith(prefix)]


def run_python_blocks(page):
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    return namespace


class MockUploadHandler(BaseHTTPRequestHandler):
    """The hub's endpoints for creating a repository and committing files without LFS."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repository_url = f"http://127.0.0.1:{self.server.server_port}/YOUR_NAME/microlm"
        response = {}
        if self.path == "/api/repos/create":
            self.server.repository = json.loads(body)
            response = {"url": repository_url}
        elif "/preupload/" in self.path:
            upload_mode = {"uploadMode": "regular", "shouldIgnore": False}
            response = {"files": [entry | upload_mode for entry in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            for operation in map(json.loads, body.splitlines()):
                if operation["key"] == "file":
                    entry = operation["value"]
                    self.server.files[entry["path"]] = base64.b64decode(entry["content"])
            response = {"commitUrl": f"{repository_url}/commit/{'a' * 40}", "commitOid": "a" * 40}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        pass


def test_upload_command_sends_whole_export(tmp_path, run_export):
    path = save_model(build_random_model(positions="learned"), tmp_path / "model.pt")
    directory = run_export(path, tmp_path / "exports/microlm")
    (command,) = find_commands("hf upload")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockUploadHandler) as server:
        server.files = {}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "hf_mock",
            "HF_HUB_OFFLINE": "0",
            # These would contact other hosts, or need endpoints that the mock lacks.
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        try:
            run_script("-m", "huggingface_hub.cli.hf", *command[1:], env=env, cwd=tmp_path)
        finally:
            server.shutdown()
    assert server.repository.get("private") or server.repository["visibility"] == "private"
    assert server.files == {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("positions", ["rope", "learned"])
def test_lora_and_dpo_result_loads_in_generate(tmp_path, run_export, monkeypatch, positions):
    pytest.importorskip("trl")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # also stops telemetry
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    original = build_random_model(positions=positions, context_length=64)
    checkpoint = Checkpoint(original, Tokenizer(VOCABULARY), metadata=ModelMetadata(chats=True))
    checkpoint.write(tmp_path / "chat.pt")
    run_export("chat.pt", "exports/microlm")
    for filename, line in re.findall(r"^\| `(\w+\.jsonl)` \| `(.*)` \|$", PAGE, re.MULTILINE):
        lines = [line.replace("Hi", "Hi" * count) for count in range(1, 5)]
        (tmp_path / filename).write_text("\n".join(lines), "utf-8")

    hf_model = run_python_blocks(PAGE)["model"].cpu().eval()
    tuned, tokenizer = load("exports/tuned")
    tokens = torch.randint(EOS_TOKEN_ID, (1, 20))
    torch.testing.assert_close(tuned(tokens), hf_model(tokens).logits, atol=1e-4, rtol=0)
    prompt_length = len(
        tokenizer.apply_chat_template(build_messages("Hi"), add_generation_prompt=True)
    )
    chat = torch.tensor(tokenizer.apply_chat_template(build_messages("Hi", "Hello!")))

    def compute_reply_loss(model):
        logits = model(chat[None])[0, prompt_length - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, chat[prompt_length:])

    assert compute_reply_loss(tuned) < compute_reply_loss(original)

    (command,) = find_commands("python generate.py")
    arguments = ["--json", "--max-tokens", 2, "--temperature", 0, "--device", "cpu"]
    process = start_script(*command[1:], *arguments, cwd=tmp_path, stdin=subprocess.PIPE)
    assert json.loads(wait_for_script(process, "Hi\n").stdout)["prompt"] == "Hi"


def test_llama_server_answers_documented_requests(
    start_llama_server, trained, tmp_path, run_export
):
    gguf_path = run_export(trained, tmp_path / "microlm.gguf", "--format", "gguf")
    send_request = start_llama_server(gguf_path)
    choices = []
    for command in find_commands("curl"):
        body = json.loads(command[-1]) | {"temperature": 0, "max_tokens": 8}
        choices += send_request(command[1].partition(":8080")[2], body)["choices"]
    chat_choice, completion_choice = choices
    assert chat_choice["message"]["content"].strip() == completion_choice["text"].strip() != ""


def test_export_page_pipeline_continues_prompt(tmp_path, run_export, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model(build_random_model(positions="learned"), tmp_path / "model.pt")
    run_export("model.pt", "exports/microlm")
    capsys.readouterr()
    run_python_blocks((ROOT / "docs/export.md").read_text("utf-8"))
    assert re.match(r"(?s)Once upon a time.+\n", capsys.readouterr().out)
