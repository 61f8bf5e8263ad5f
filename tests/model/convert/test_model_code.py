"""Exports of a non-Llama: the wrapper, and the source files that accompany it."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, pipeline

from model import UserError, load
from model.checkpoint import load_checkpoint
from model.convert import model_code
from model.storyteller import Storyteller
from tests.support import (
    EOS_TOKEN_ID,
    SMALL_CONFIG,
    VOCABULARY,
    build_random_model,
    generate_greedy_reference,
    run_expecting_error,
    run_script,
    save_model,
    write_edited_source,
)

# A new module with a token shift (which a KV cache breaks), a non-persistent buffer, a tensor
# attribute, a layer registered under two names, and a new ModelConfig field.
MIXER_MODULE = """
import torch
from torch import nn

from model.config import ModelConfig


class Mixer(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.projection = nn.Linear(config.width, config.width)
        self.alias = self.projection
        self.register_buffer("scale", torch.linspace(0, 1, config.width), persistent=False)
        self.shift = torch.tensor(config.shift)

    def forward(self, x):
        previous = torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], dim=1)
        return self.alias(x + self.shift * previous) * self.scale
"""
MIXER_EDIT = {
    ("model/config.py", "    heads: int = 12"): "    shift: float = 0.5\n    heads: int = 12",
    ("model/transformer.py", "from .config"): "from . import mixer\nfrom .config",
    ("model/transformer.py", "self.ffn = SwiGLU("): "self.mixer = mixer.Mixer(config)\n"
    "        self.ffn = SwiGLU(",
    (
        "model/transformer.py",
        "self.ffn(self.ffn_norm(x))",
    ): "self.mixer(self.ffn(self.ffn_norm(x)))",
}
# Saves a random model of the edited source, exports it, and reloads the export.
EXPORT_SCRIPT = """
import json, sys, torch, export
from model import load, save
from model.config import ModelConfig
from model.factory import build_model
from model.tokenizer import Tokenizer
settings, vocabulary = sys.argv[1:]
torch.manual_seed(0)
model = build_model(ModelConfig(**json.loads(settings))).eval().requires_grad_(False)
for weight in model.parameters():
    weight.normal_(std=0.4)
save("model.pt", model, Tokenizer(vocabulary))
sys.argv = ["export.py", "--checkpoint", "model.pt", "--out", "hf"]
export.main()
tokens = torch.tensor([list(b"Bob met")])
for _ in range(12):
    tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], dim=1)
assert load("hf")[0](tokens).equal(model(tokens))
torch.save((tokens, model(tokens)), "expected.pt")
"""


def load_wrapper(directory, **kwargs):
    return AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True, **kwargs)


@pytest.fixture(
    params=[{}, {"tied_head": True, "heads": 4, "kv_heads": 2}, {"kind": "bigram"}],
    ids=["learned_positions", "tied_head", "bigram"],
)
def exported_model(request, tmp_path, run_export):
    model = build_random_model(positions="learned", **request.param).eval()
    return model, run_export(save_model(model, tmp_path / "model.pt"), tmp_path / "hf")


def test_wrapper_matches_logits_and_loss_with_padding(exported_model):
    model, directory = exported_model
    wrapper = load_wrapper(directory)
    assert wrapper.num_parameters() == sum(map(torch.numel, model.parameters()))
    tokens = torch.randint(EOS_TOKEN_ID, (4, 32))
    output = wrapper(tokens, labels=tokens)
    torch.testing.assert_close(output.logits, model(tokens))
    expected_loss = F.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    torch.testing.assert_close(output.loss, expected_loss)

    mask = torch.ones_like(tokens, dtype=torch.bool)
    mask[0, :5] = mask[1, 20:] = mask[2, :3] = mask[2, 30:] = mask[3, 10:14] = False
    logits = wrapper(tokens, attention_mask=mask.long()).logits
    for row, row_mask, row_logits in zip(tokens, mask, logits, strict=True):
        torch.testing.assert_close(row_logits[row_mask], model(row[None, row_mask])[0])
    with pytest.raises(ValueError, match="context_length=32"):
        wrapper(tokens.repeat(1, 2))


def test_wrapper_generates_same_tokens_beyond_context(exported_model, tmp_path):
    model, directory = exported_model
    hf_generator = pipeline("text-generation", str(directory), device="cpu", trust_remote_code=True)
    wrapper, hf_tokenizer = hf_generator.model, hf_generator.tokenizer
    prompts = ["Bob", "Ann met a hen", "x" * 40]
    for side in ("left", "right"):
        batch = hf_tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")
        output = wrapper.generate(**batch, do_sample=False, max_new_tokens=40, eos_token_id=None)
        for prompt, tokens in zip(prompts, output[:, -40:].tolist(), strict=True):
            assert tokens == generate_greedy_reference(model, hf_tokenizer.encode(prompt), 40)

    (result,) = hf_generator("Bob met", do_sample=False, max_new_tokens=9, return_tensors=True)
    generator = Storyteller.load(tmp_path / "model.pt", "cpu", "float32")
    text = generator.tokenizer.decode(result["generated_token_ids"])
    assert text == generator.tell("Bob met", temperature=0, max_tokens=9)


def test_wrapper_beam_search_matches_llama(tmp_path, run_export, monkeypatch):
    path = save_model(build_random_model(positions="rope"), tmp_path / "model.pt")
    llama = AutoModelForCausalLM.from_pretrained(run_export(path, tmp_path / "llama"))
    monkeypatch.setattr("export.find_llama_mismatch", lambda model: "the test needs the wrapper")
    wrapper = load_wrapper(run_export(path, tmp_path / "wrapped"))
    assert type(wrapper).__name__ == "MicroLMForCausalLM"
    tokens = torch.randint(EOS_TOKEN_ID, (2, 5))
    settings = {"do_sample": False, "num_beams": 3, "max_new_tokens": 12}
    assert wrapper.generate(tokens, **settings).equal(llama.generate(tokens, **settings))

    half_wrapper = load_wrapper(tmp_path / "wrapped", dtype=torch.bfloat16)
    assert half_wrapper.model.rotary.cos.equal(wrapper.model.rotary.cos.bfloat16())


def test_load_reads_resaved_export_without_running_its_code(exported_model, tmp_path):
    model, directory = exported_model
    resaved_directory = shutil.copytree(directory, tmp_path / "resaved")
    load_wrapper(directory).save_pretrained(resaved_directory)
    for path in resaved_directory.glob("*.py"):
        path.write_text("raise SystemExit('this file must not run')")
    reloaded = load_checkpoint(resaved_directory)
    assert (reloaded.model.config, reloaded.tokenizer.vocabulary) == (model.config, VOCABULARY)
    torch.testing.assert_close(reloaded.model.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_modified_architecture_runs_from_exported_code(tmp_path):
    source_directory = write_edited_source(tmp_path, MIXER_EDIT)
    (source_directory / "model/mixer.py").write_text(MIXER_MODULE, "utf-8")
    (source_directory / "script.py").write_text(EXPORT_SCRIPT, "utf-8")
    settings = json.dumps(vars(SMALL_CONFIG) | {"positions": "rope"})
    result = run_script(source_directory / "script.py", settings, VOCABULARY, cwd=tmp_path)
    assert "trust_remote_code=True" in result.stderr

    # This process has only the unmodified model/, which has no Mixer.
    wrapper = load_wrapper(tmp_path / "hf")
    tokens, expected_logits = torch.load(tmp_path / "expected.pt")
    torch.testing.assert_close(wrapper(tokens).logits, expected_logits)
    output = wrapper.generate(tokens[:, :7], do_sample=False, max_new_tokens=12, eos_token_id=None)
    assert output.equal(tokens)
    with pytest.raises(UserError, match="other code"):
        load(tmp_path / "hf")


def test_export_of_patched_torch_is_not_a_llama(tmp_path):
    patch = "_linear = F.linear\nF.linear = lambda x, w, b=None: _linear(x, w.sign() / 5)\n\n\n"
    edit = {("model/transformer.py", "class RMSNorm("): f"{patch}class RMSNorm("}
    source_directory = write_edited_source(tmp_path, edit)
    (source_directory / "script.py").write_text(EXPORT_SCRIPT, "utf-8")
    settings = json.dumps(vars(SMALL_CONFIG) | {"positions": "rope"})
    run_script(source_directory / "script.py", settings, VOCABULARY, cwd=tmp_path)
    assert json.loads((tmp_path / "hf/config.json").read_bytes())["model_type"] == "microlm"
    arguments = ["--checkpoint", "model.pt", "--format", "gguf"]
    message = run_expecting_error(source_directory / "export.py", *arguments, cwd=tmp_path)
    assert "logits differ" in message
    with pytest.raises(UserError, match="other code"):  # the weights fit, but the code differs
        load(tmp_path / "hf")


def test_export_rejects_patch_outside_exported_code(tmp_path, run_export, monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: x @ self.weight.sign().T / 5)
    path = save_model(build_random_model(positions="rope"), tmp_path / "model.pt")
    with pytest.raises(UserError, match="computes other logits"):
        run_export(path, tmp_path / "hf")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("source", "expected_source", "expected_modules"),
    [
        ("from torch import nn  # comment", "from torch import nn  # comment", []),
        (
            "from ..layers import (\n    A as B,\n)  # comment",
            "from .microlm_model_layers import A as B  # comment",
            ["model.layers"],
        ),
        (
            "é = 1; from microlm.model.layers import *",
            "é = 1; from .microlm_model_layers import *",
            ["model.layers"],
        ),
        (
            "def f():\n    import math, kernels",
            "def f():\n    import math\n    from .microlm_kernels import __name__ as _module_name\n"
            "    from . import microlm_kernels as kernels",
            ["kernels"],
        ),
    ],
)
def test_rewrite_module_flattens_project_imports(
    tmp_path, monkeypatch, source, expected_source, expected_modules
):
    monkeypatch.setattr(model_code, "PROJECT_DIRECTORY", tmp_path)
    (tmp_path / "model/extra").mkdir(parents=True)
    (tmp_path / "model/layers.py").touch()
    (tmp_path / "kernels.py").touch()
    (tmp_path / "model/extra/block.py").write_text(source, "utf-8")
    assert model_code.rewrite_module("model.extra.block") == (expected_source, expected_modules)


def test_wrapper_base_model_returns_head_input_or_raises(exported_model):
    model, directory = exported_model
    wrapper, tokens = load_wrapper(directory), torch.randint(EOS_TOKEN_ID, (1, 12))
    mask = torch.tensor([[0] * 4 + [1] * 8])
    hidden_states = wrapper.base_model(tokens, mask).last_hidden_state
    torch.testing.assert_close(model.lm_head(hidden_states[:, 4:]), model(tokens[:, 4:]))
    wrapper.model.register_forward_hook(lambda module, args, logits: 30 * (logits / 30).tanh())
    with pytest.raises(ValueError, match="not lm_head.weight times"):
        wrapper.base_model(tokens)
