import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack

import pytest

import export
from model import load
from model.chat import Chat
from model.checkpoint import Checkpoint
from model.metadata import ModelMetadata
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.model.llamas import build_messages, write_llama
from tests.support import VOCABULARY, build_random_model


@pytest.fixture(scope="session")
def llama_directory(tmp_path_factory):
    """A sharded chat Llama. Copy it before modifying it."""
    return write_llama(tmp_path_factory.mktemp("llama"), max_shard_size="60KB")


@pytest.fixture(autouse=True)
def isolate_remote_code_cache(tmp_path_factory, monkeypatch):
    """`transformers` copies an export's code to a cache. Keep it out of the user's."""
    directory = str(tmp_path_factory.getbasetemp() / "hf_modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", directory)


@pytest.fixture
def run_export(monkeypatch):
    """Runs export.py in this process, and returns the output path."""

    def run(checkpoint_path, output_path, *arguments):
        argv = ["export.py", "--checkpoint", checkpoint_path, "--out", output_path, *arguments]
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in argv])
        export.main()
        return output_path

    return run


@pytest.fixture(params=["pretrained_template", "pretrained_base", "from_scratch"])
def chat_checkpoint(request, tmp_path):
    """A chat model that generates only lowercase letters, which no program strips or repairs."""
    if request.param == "pretrained_template":
        model, tokenizer = load(write_llama(tmp_path))
    elif request.param == "pretrained_base":
        model, tokenizer = load(write_llama(tmp_path, template=None, tie_word_embeddings=False))
    else:
        model = build_random_model(positions="rope", context_length=256)
        tokenizer = Tokenizer(VOCABULARY)
    is_suppressed = [not piece.islower() or not piece.isalpha() for piece in tokenizer.pieces]
    model.lm_head.weight.data[is_suppressed] *= 0.05
    Checkpoint(model, tokenizer, metadata=ModelMetadata(chats=True)).write(tmp_path / "chat.pt")
    return tmp_path / "chat.pt"


@pytest.fixture
def conversation(chat_checkpoint):
    """Two exchanges in MicroLM: the messages before the second reply, its prompt and its text."""
    chat = Chat(Storyteller.load(chat_checkpoint, "cpu", "float32"))
    replies = [chat.ask(text, temperature=0, max_tokens=6) for text in ("the cat", "12 hats?")]
    return build_messages("the cat", replies[0], "12 hats?"), chat.prompt, replies[1]


@pytest.fixture
def start_llama_server():
    """Starts llama-server on loopback, and returns a function that sends it a request."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp on the PATH")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def start(gguf_path):
        with socket.create_server(("127.0.0.1", 0)) as unused_socket:
            port = unused_socket.getsockname()[1]
        command = ["llama-server", "-m", gguf_path, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen([*command, "-t", "1"], stderr=subprocess.DEVNULL)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)

        def send_request(path, body=None):
            data = json.dumps(body).encode() if body else None
            with opener.open(f"http://127.0.0.1:{port}{path}", data) as response:
                return json.load(response)

        while process.poll() is None:
            try:
                send_request("/health")
                return send_request
            except OSError as error:  # connection refused, or 503, while it starts
                assert getattr(error, "code", 503) == 503
                time.sleep(0.05)
        pytest.fail(f"llama-server exited with status {process.returncode}")

    with ExitStack() as cleanup:
        yield start
