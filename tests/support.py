"""Shared test helpers: a small offline corpus, small models, and functions that run the scripts."""

import base64
import json
import os
import random
import subprocess
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import train as train_script
from model.checkpoint import save
from model.config import ModelConfig
from model.factory import build_model
from model.tokenizer import Tokenizer
from tests import fork_server
from tests.fake_cuda import FakeDeviceStats
from training.config import parse_args
from training.distributed import DistributedContext
from training.schedule import Clock

ROOT = Path(__file__).parent.parent
STATS_DIRECTORY = tempfile.TemporaryDirectory()  # for the FakeDeviceStats of subprocesses
LIBRARIES = "data", "evaluation", "model", "training"
MERGES = [b"th", b"the", b" the", b"an", b"and", b" and", b"at", b"\xe2\x80"]
TOKEN_BYTES = [bytes([byte]) for byte in range(256)] + MERGES
EOS_TOKEN_ID = len(TOKEN_BYTES)
VOCABULARY = json.dumps(
    {
        "pattern": r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+""",
        "tokens": [base64.b64encode(token).decode() for token in TOKEN_BYTES],
    }
)
SMALL_CONFIG = ModelConfig(
    vocab_size=EOS_TOKEN_ID + 1, width=32, layers=2, heads=2, ffn_width=64, context_length=32
)
SMALL_MODEL_ARGUMENTS = (
    "--preset tiny --width 32 --layers 2 --heads 2 --ffn-width 64 --context-length 32".split()
)
SMALL_RUN_ARGUMENTS = [
    *SMALL_MODEL_ARGUMENTS,
    "--tokens-per-step",
    "256",
    "--validation-tokens",
    "512",
    "--device",
    "cpu",
]


def generate_documents(count, seed=0, names=("Ann", "Bob", "Cy", "Di")):
    rng = random.Random(seed)
    for _ in range(count):
        name, pet = rng.choice(names), rng.choice(["cat", "dog", "hen"])
        yield f"{name} met a {pet}. “Hi,” said {name}."


def encode_documents(texts):
    return [token for text in texts for token in (*text.encode(), EOS_TOKEN_ID)]


def write_tokens(directory, train=None, validation=None, vocabulary=VOCABULARY):
    directory.mkdir(parents=True, exist_ok=True)
    train = encode_documents(generate_documents(300)) if train is None else train
    validation = (
        encode_documents(generate_documents(20, seed=1)) if validation is None else validation
    )
    meta = {"format": 1, "synthetic": True}
    for split, name, tokens in (("train", "train", train), ("validation", "val", validation)):
        np.asarray(tokens, dtype="<u2").tofile(directory / "new.bin")
        (directory / "new.bin").replace(directory / f"{name}.bin")
        meta[split] = {"tokens": len(tokens)}
    (directory / "meta.json").write_text(json.dumps(meta), encoding="utf-8")
    (directory / "vocabulary.json").write_text(vocabulary, encoding="utf-8")
    return directory


def write_gpt2_sized_tokens(directory):
    """Write Zipf-distributed tokens with GPT-2's vocabulary size, for the 190M model."""
    token_bytes = TOKEN_BYTES + [b"<%d>" % number for number in range(50_256 - len(TOKEN_BYTES))]
    vocabulary = json.loads(VOCABULARY) | {
        "tokens": [base64.b64encode(p).decode() for p in token_bytes]
    }
    tokens = np.random.default_rng(0).zipf(1.3, size=1_000_000) % 50_257
    return write_tokens(directory, tokens, tokens[:1025], json.dumps(vocabulary))


def build_random_model(config=SMALL_CONFIG, seed=0, **changes):
    """Randomize every weight: the default initialization has zeros, which hide differences."""
    torch.manual_seed(seed)
    model = build_model(replace(config, **changes))
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data.normal_(mean=1, std=0.2)
        else:
            weight.data.normal_(mean=0, std=1.5 / weight.shape[-1] ** 0.5)
    return model


def save_model(model, path, vocabulary=VOCABULARY):
    save(path, model, Tokenizer(vocabulary))
    return path


def write_edited_source(directory, *edits):
    """Copy the source into `directory`, and apply `edits` to the copy.

    An edit is {old_text: new_text}, where old_text occurs in exactly one file, or
    {(path, old_text): new_text}.
    """
    libraries = (file for name in LIBRARIES for file in (ROOT / name).rglob("*.py"))
    files = [*ROOT.glob("*.py"), *libraries]
    texts = {file.relative_to(ROOT).as_posix(): file.read_text("utf-8") for file in files}
    for edit in edits:
        for key, new_text in edit.items():
            path, old_text = key if isinstance(key, tuple) else (None, key)
            matches = [name for name in texts if old_text in texts[name] and path in (None, name)]
            assert len(matches) == 1, f"expected {old_text!r} in one file, found it in {matches}"
            texts[matches[0]] = texts[matches[0]].replace(old_text, new_text)
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, "utf-8")
    return directory


def start_script(script, *arguments, env=None, fake_device=None, **popen_options):
    """Start `script` in a subprocess, with one thread because tests run in parallel.

    `script` may also be a full path, or Python's "-c" or "-m", which then run in the repository.
    With `fake_device`, a FakeDeviceSpec, the script runs on that device, and the result of
    `wait_for_script` has its FakeDeviceStats in an attribute of the same name.
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if script in ("-c", "-m"):
        options["cwd"] = ROOT
    else:
        script = ROOT / script
    command = [str(argument) for argument in (script, *arguments)]
    stats_path = None
    if fake_device:
        stats_path = Path(STATS_DIRECTORY.name, f"{uuid.uuid4()}.json")
        launcher = ROOT / "tests/fake_cuda/__main__.py"
        command = [str(launcher), json.dumps(vars(fake_device)), str(stats_path), *command]
    process = fork_server.popen(command, environment, encoding="utf-8", **(options | popen_options))
    process.stats_path = stats_path
    return process


def wait_for_script(process, text=None):
    stdout, stderr = process.communicate(text, timeout=400)
    assert "Traceback" not in stderr, stderr
    result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
    if (stats_path := getattr(process, "stats_path", None)) and stats_path.exists():
        result.fake_device = FakeDeviceStats(**json.loads(stats_path.read_bytes()))
    return result


def run_script(script, *arguments, **popen_options):
    result = wait_for_script(start_script(script, *arguments, **popen_options))
    assert result.returncode == 0, result.stderr
    return result


def run_expecting_error(script, *arguments, **popen_options):
    """Assert that the script fails with one line on stderr, and return that line."""
    result = wait_for_script(start_script(script, *arguments, **popen_options))
    assert result.returncode != 0, result.stdout
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def train_in_process(*arguments, plot_runs=lambda *_: None):
    """Run train.py in this process, with `plot_runs` mocked. Faster than `run_script`."""
    options = parse_args("", [str(argument) for argument in arguments])
    with mock.patch("training.logger.plot_runs", plot_runs):
        train_script.train(options, DistributedContext(torch.device("cpu")), Clock())


def load_weights(path):
    return torch.load(path, weights_only=True)["weights"]


def read_metrics_log(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_bytes().splitlines()]


def generate_greedy_reference(model, tokens, count):
    """Greedy decoding with no KV cache: the reference for every optimized path."""
    window, new_tokens = list(tokens), []
    context_length = model.config.context_length
    for _ in range(count):
        if len(window) > context_length:
            window = window[-(context_length // 2) :]
        with torch.no_grad():
            new_tokens.append(int(model(torch.tensor([window]))[0, -1].argmax()))
        window.append(new_tokens[-1])
    return new_tokens
