"""After one edit to the source, every script runs the edited code and agrees with eager PyTorch."""

import json
import re
import sys

import pytest
import torch

from tests.fake_cuda import FakeDeviceSpec
from tests.scripts.test_train import assert_same_run, run_two_ranks
from tests.support import (
    SMALL_RUN_ARGUMENTS,
    encode_documents,
    generate_documents,
    read_metrics_log,
    run_expecting_error,
    run_script,
    start_script,
    wait_for_script,
    write_edited_source,
    write_tokens,
)
from training.source_snapshot import hash_source

MODEL = "model/transformer.py"
HEAD, ZEROS = "return self.lm_head(self.norm(x))", "nn.init.zeros_(self.lm_head.weight)"
MUON = '    if recipe.optimizer == "adamw":'
LOSSES = "    if lookahead:"
EXPERTS = """
class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.width, 4, bias=False)
        self.up = nn.Parameter(torch.randn(4, config.width, 16) / config.width**0.5)
        self.down = nn.ModuleList(nn.Linear(16, config.width, bias=False) for _ in range(4))
        self.w2 = self.down[0]

    def forward(self, x):
        probs = self.router(x).float().softmax(-1)
        top_probs, expert_indices = probs.max(-1)
        self.balance = 0.01 * (probs - 0.25).square().mean()
        out = torch.zeros_like(x)
        for index, down in enumerate(self.down):
            if (mask := expert_indices == index).any():  # else this expert gets no gradient
                expert_output = down(F.silu(x[mask] @ self.up[index]))
                out[mask] = (expert_output * top_probs[mask, None]).to(out.dtype)
        return out


class Block("""
EDITS = {
    "gelu": {(MODEL, "F.silu"): "F.gelu"},
    "norm weight": {
        (MODEL, "* self.weight"): "* (1 + self.weight)",
        (MODEL, "torch.ones(width)"): "torch.zeros(width)",
    },
    "window": {(MODEL, "distance < 0,"): "(distance < 0) | (distance >= 6),"},
    "soft cap": {(MODEL, HEAD): "return 3 * (self.lm_head(self.norm(x)) / 3).tanh()"},
    "bias": {(MODEL, "config.vocab_size, bias=False"): "config.vocab_size"},
    "tied": {("model/config.py", "tied_head: bool = False"): "tied_head: bool = True"},
    "grouped-query attention": {("model/config.py", "kv_heads: int = 0"): "kv_heads: int = 1"},
    "no head": {
        (MODEL, ZEROS): "del self.lm_head",
        (MODEL, HEAD): "return self.norm(x) @ self.token_embedding.weight.T",
    },
    "upper window": {
        (MODEL, "import torch\n"): "from functools import partial\n\nimport torch\n",
        (MODEL, "value: Tensor) -> Tensor:"): "value: Tensor, window=999) -> Tensor:",
        (MODEL, "key: Tensor) -> Tensor:"): "key: Tensor, window) -> Tensor:",
        (MODEL, "attention_weights(query, key) @"): "attention_weights(query, key, window) @",
        (MODEL, "distance < 0,"): "(distance < 0) | (distance >= window),",
        (MODEL, "        self.norm = RMSNorm"): "        for block in self.blocks[2:]:\n"
        "            block.attention.attend = partial(attend, window=6)\n"
        "        self.norm = RMSNorm",
    },
    "experts": {
        (MODEL, "\nclass Block("): EXPERTS,
        (MODEL, "SwiGLU(config)"): "Experts(config)",
        LOSSES: '    losses["balance"] = sum(block.ffn.balance for block in model.blocks)\n'
        + LOSSES,
    },
    "patched F.linear and a buffer": {
        (MODEL, "\nclass Block("): "\nlinear = F.linear\n"
        "F.linear = lambda x, weight, bias=None: linear(x, 2 * (weight / 2).tanh(), bias)\n"
        "\nclass Block(",
        (MODEL, ZEROS): ZEROS + "\n"
        '        self.register_buffer("shift", torch.ones(config.width), persistent=False)\n'
        "        self.shift[1:].zero_()",
        (MODEL, HEAD): "return self.lm_head(self.norm(x) + self.shift)",
    },
    "adafactor": {MUON: "    return [torch.optim.Adafactor(model.parameters(), 0.1)]\n" + MUON},
}
LLAMA_EDITS = "tied", "grouped-query attention", "adafactor"
FULL_SOFTMAX_EDITS = "no head", "adafactor"

# One interpreter runs all the scripts, and then computes their reference from the model alone.
DRIVER_SCRIPT = """
import json, runpy, sys, numpy, torch, training.logger
training.logger.SAMPLE_TOKENS = 1
def run_script(*arguments):
    sys.argv = list(arguments)
    runpy.run_path(arguments[0], run_name="__main__")
device, steps, data, *train_options = sys.argv[1:]
device_options = ["--device", device, "--dtype", "float32"]
run_script("train.py", "--data", data, *train_options, *device_options, "--steps", steps)
run_script("train.py", "--resume", *device_options, "--steps", str(2 * int(steps)))
path = "checkpoints/last.pt"
run_script("evaluate.py", "--checkpoint", path, *device_options, "--samples", "0", "--json")
for options in ([], ["--plain"]):
    options += ["--prompt=Bob", "--temperature=0", "--max-tokens=6", "--json"]
    run_script("generate.py", "--checkpoint", path, *device_options, *options)

from model import load
model, tokenizer = load(path)
tokens = [tokenizer.end_of_text, *b"Bob"]
while len(tokens) < 10 and tokenizer.end_of_text not in tokens[1:]:
    tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
completion = [token for token in tokens[4:] if token != tokenizer.end_of_text]
validation = torch.tensor(numpy.fromfile(data + "/val.bin", "<u2").tolist())
logits = torch.cat([model(window[None])[0] for window in validation[:-1].split(32)])
loss = torch.nn.functional.cross_entropy(logits, validation[1:]).item()
print(json.dumps({"tokens": completion, "loss": loss}))
run_script("export.py", "--checkpoint", path, "--format", "gguf")  # which needs a Llama
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_tokens(
        tmp_path_factory.mktemp("t"), None, encode_documents(generate_documents(2, seed=1))
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("edit", EDITS)
def test_scripts_agree_on_edited_model(edit, device, data_directory, tmp_path):
    source = write_edited_source(tmp_path, EDITS[edit])
    (source / "driver.py").write_text(DRIVER_SCRIPT, "utf-8")
    layer_count = 3 if edit == "upper window" else 1
    arguments = [
        *SMALL_RUN_ARGUMENTS,
        "--layers",
        layer_count,
        "--eval-every",
        1000,
        "--no-compile",
    ]
    is_cpu = device == "cpu"
    if is_cpu:
        steps, fake_device = 35, None
        arguments += ["--softmax-rows", 24]
    else:  # the fake CUDA device is slow, so the run is short
        steps, fake_device = 1, FakeDeviceSpec()
    command = [source / "driver.py", device, steps, data_directory, *arguments]
    result = wait_for_script(start_script(*command, cwd=source, fake_device=fake_device))
    metrics, default_completion, plain_completion, reference = map(
        json.loads, re.findall(r"^\{.*", result.stdout, re.M)
    )
    records = read_metrics_log(source / "checkpoints")
    assert metrics["loss"] == pytest.approx(reference["loss"], abs=1e-4)
    assert records[-1]["validation_loss"] == pytest.approx(reference["loss"], abs=1e-4)
    assert default_completion["tokens"] == plain_completion["tokens"] == reference["tokens"]
    assert result.returncode == (0 if edit in LLAMA_EDITS else 1)
    assert edit in LLAMA_EDITS or re.search("^error: .*Llama", result.stderr, re.MULTILINE)
    assert ("balance" in records[-1]) == (edit == "experts")
    if is_cpu:
        assert metrics["loss"] == pytest.approx(records[-1]["loss"], abs=0.15)
        assert metrics["loss"] < 0.8  # logits capped at 3 cannot get below 0.5
        assert ("sampled softmax" in result.stderr) == (edit not in FULL_SOFTMAX_EDITS)
        # The sampled softmax cannot know what a patched F.linear does with the head's rows.
        assert ("needs the full vocabulary" in result.stderr) == ("patched F.linear" in edit)
    else:  # the steps must equal those of --plain on a CPU
        arguments += ["--plain", "--lookahead", 0, "--dtype", "float32", "--steps", steps]
        run_script(
            source / "train.py", "--data", data_directory, *arguments, "--out", tmp_path / "plain"
        )
        for record, plain_record in zip(
            records[1:], read_metrics_log(tmp_path / "plain")[1:], strict=False
        ):
            for name in ("loss", "gradient_norm"):
                assert record[name] == pytest.approx(plain_record[name], rel=1e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs WSL")
def test_torchrun_handles_expert_without_tokens_on_one_rank(data_directory, tmp_path):
    script = write_edited_source(tmp_path / "source", EDITS["experts"]) / "train.py"
    arguments = [
        "--data",
        data_directory,
        *SMALL_RUN_ARGUMENTS,
        "--context-length",
        2,
        "--tokens-per-step",
        4,
    ]
    arguments += ["--steps", 4, "--dtype", "float32", "--lookahead", 0]
    run_two_ranks(script, *arguments, "--out", tmp_path / "two")
    run_script(script, *arguments, "--out", tmp_path / "one")
    assert_same_run(tmp_path / "one", tmp_path / "two")


def test_set_option_reaches_added_config_field(data_directory, trained, tmp_path):
    edit = {
        "    layers: int = 12": "    layers: int = 12\n    cap: float = 0.0\n    on: bool = False",
        (MODEL, HEAD): "logits = self.lm_head(self.norm(x))\n"
        "        return logits.clamp(max=self.config.cap) if self.config.on else logits",
    }
    source, output_directory = write_edited_source(tmp_path / "source", edit), tmp_path / "run"
    arguments = [source / "train.py", "--data", data_directory, *SMALL_RUN_ARGUMENTS]
    arguments += ["--steps", 2, "--out", output_directory, "--set"]
    assert "cap needs a value like 0.0, not 'high'" in run_expecting_error(*arguments, "cap=high")
    assert "The names are" in run_expecting_error(*arguments, "cup=1")
    run_script(*arguments, "cap=2", "on=true", "rope_base=1e3")
    config = torch.load(output_directory / "best.pt", weights_only=True)["config"]
    assert [config[name] for name in ("cap", "on", "rope_base")] == [2.0, True, 1000.0]
    assert "--set cap=3.0 conflicts" in run_expecting_error(*arguments, "cap=3", "--resume")
    assert run_script(source / "generate.py", "--checkpoint", trained).stdout  # the baseline opens

    record = json.loads((output_directory / "run.json").read_bytes())
    assert (record["config"], record["finished"], record["given"]["cap"]) == (config, True, 2)
    assert (output_directory / "code" / f"{MODEL}.txt").read_bytes() == (
        source / MODEL
    ).read_bytes()
    baseline = json.loads((trained / "run.json").read_bytes())["code"]
    commented_source = b'def f():\n    """Docstring."""\n\n    # comment\n    g()  # comment\n'
    assert hash_source(commented_source) == hash_source(b"def f():\n    g()")
    assert {name for name in baseline if baseline[name] != record["code"][name]} == {
        MODEL,
        "model/config.py",
    }
