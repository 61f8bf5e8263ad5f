"""With any edit or missing kernel, generation matches the eager model without a KV cache."""

import importlib
import platform
import shutil
import sys
from dataclasses import asdict
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from model import sampling, transformer
from model.checkpoint import Checkpoint, load_checkpoint
from model.checkpoint.fingerprint import matches_reference
from model.fast.linear import build_half_linear, build_int8_linear, build_plain_linear
from model.fast.optimize import build_optimized_copy
from model.generation.engine import FusedEngine
from model.settings import Sampling
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.support import (
    EOS_TOKEN_ID,
    ROOT,
    SMALL_CONFIG,
    VOCABULARY,
    build_random_model,
    generate_greedy_reference,
    save_model,
)

ON_X86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="x86")
CPU = torch.device("cpu")
PROMPTS = ["", "Ann met", "x" * 50]
MASK, HEAD = "distance < 0,", "        return self.lm_head(self.norm(x))"
ZEROS, BLOCKS = "nn.init.zeros_(self.lm_head.weight)", "        self.norm = RMSNorm("
SWIGLU = "        return self.w2(F.silu"
NEW_BUFFER = '        self.register_buffer("shift", torch.ones(config.width), persistent=False)\n'
ZEROED_BUFFER = NEW_BUFFER + "        self.shift[1:].zero_()\n"
INITIALIZED_BUFFER = NEW_BUFFER + "        nn.init.constant_(self.shift, 0.5)\n"
ADD_BUFFER = "        return self.lm_head(self.norm(x) + self.shift)"
# For each edit: whether a KV cache is still valid, whether it is still a Llama, and the changes.
EDITS = {
    "gelu": (True, False, {"F.silu": "F.gelu"}),
    "norm weight": (True, False, {"* self.weight": "* (1 + self.weight)"}),
    "epsilon": (True, False, {"+ self.epsilon": "+ 1e-3"}),
    "scale": (True, False, {"shape[-1] ** 0.5": "shape[-1] ** 0.51"}),
    "window": (True, False, {MASK: "(distance < 0) | (distance >= 28),"}),
    "alibi": (True, False, {"-torch.inf, 0.0)": "-torch.inf, -distance / 50)"}),
    "window in the top layer": (
        True,
        False,
        {
            "key: Tensor) -> Tensor:": "key: Tensor, window: int) -> Tensor:",
            MASK: "(distance < 0) | (distance >= window),",
            "value: Tensor) -> Tensor:": "value: Tensor, window: int = 10**9) -> Tensor:",
            "attention_weights(query, key) @": "attention_weights(query, key, window) @",
            BLOCKS: "        self.blocks[-1].attention.attend = lambda *x: attend(*x, 16)\n"
            + BLOCKS,
        },
    ),
    "square mask": (
        False,
        True,
        {"positions[-query_length:, None]": "positions[:query_length, None]"},
    ),
    "no mask": (False, False, {MASK: "distance < -99,"}),
    "token shift": (False, False, {SWIGLU: "        x = x + F.pad(x, (0, 0, 1, -1))\n" + SWIGLU}),
    "late shift": (
        False,
        False,
        {SWIGLU: "        x = x + F.pad(x, (0, 0, 29, 0))[:, :-29]\n" + SWIGLU},
    ),
    "no cache argument": (False, True, {", cache: KVCache | None = None)": ", *, cache=None)"}),
    "soft cap": (True, False, {HEAD: "        return 3 * (self.lm_head(self.norm(x)) / 3).tanh()"}),
    "bias": (True, False, {"config.vocab_size, bias=False": "config.vocab_size"}),
    "tied": (True, True, {ZEROS: "self.lm_head.weight = self.token_embedding.weight"}),
    "head's weight": (True, True, {HEAD: "        return self.norm(x) @ self.lm_head.weight.T"}),
    "zeroed buffer": (True, False, {BLOCKS: ZEROED_BUFFER + BLOCKS, HEAD: ADD_BUFFER}),
    "nn.init buffer": (True, False, {BLOCKS: INITIALIZED_BUFFER + BLOCKS, HEAD: ADD_BUFFER}),
    "nn.init on RoPE": (True, False, {BLOCKS: "        nn.init.ones_(self.rotary.cos)\n" + BLOCKS}),
    "no head": (
        True,
        False,
        {
            ZEROS: "del self.lm_head",
            HEAD: "        return self.norm(x) @ self.token_embedding.weight.T",
        },
    ),
}


class Experts(nn.Module):
    """A mixture of experts: which layers run, and on how many tokens, depends on the data."""

    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.width, 3, bias=False)
        self.experts = nn.ModuleList(transformer.SwiGLU(config) for _ in range(3))

    def forward(self, x):
        expert_indices, out = self.router(x).argmax(dim=-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            out[expert_indices == index] = expert(x[expert_indices == index])
        return out


def load_generator(model, **options):
    return Storyteller.load(Checkpoint(model.eval(), Tokenizer(VOCABULARY)), "cpu", **options)


def assert_matches_model(generator, model):
    greedy_config = Sampling(45, 0, stop_at_end=False)
    for prompt, story in zip(PROMPTS, generator.stories(PROMPTS, greedy_config), strict=True):
        assert story.tokens == generate_greedy_reference(model, generator.encode(prompt), 45)
    tokens = torch.randint(EOS_TOKEN_ID, (2, 32))
    copy, _ = build_optimized_copy(model, CPU, None, int8=False)  # what evaluate.py runs
    torch.testing.assert_close(copy(tokens), model(tokens), atol=1e-4, rtol=1e-4)


@pytest.fixture
def import_edited(tmp_path, monkeypatch):
    """Return a function that edits a copy of model/, which is importable as `edited_model`."""

    def edit(replacements):
        shutil.copytree(
            ROOT / "model", tmp_path / "edited_model", ignore=shutil.ignore_patterns("*.pyc")
        )
        files = [tmp_path / "edited_model" / name for name in ("transformer.py", "config.py")]
        for old, new in replacements.items():
            (file,) = (file for file in files if old in file.read_text("utf-8"))
            file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        return lambda name: importlib.import_module(f"edited_model.{name}")

    yield edit
    for name in [name for name in sys.modules if name.split(".")[0] == "edited_model"]:
        del sys.modules[name]


@pytest.mark.parametrize("edit", EDITS)
def test_edited_model_runs_as_written_and_loads_only_with_its_code(import_edited, edit, tmp_path):
    supports_cache, is_llama, replacements = EDITS[edit]
    import_module, overrides = (
        import_edited(replacements),
        {"positions": "rope", "heads": 4, "layers": 3},
    )
    model = (
        import_module("factory")
        .build_model(import_module("config").ModelConfig(**asdict(SMALL_CONFIG) | overrides))
        .eval()
    )
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data.normal_(mean=1, std=0.2)
        else:
            weight.data.normal_(mean=0, std=0.25)
    import_module("checkpoint").save(path := tmp_path / "edited.pt", model, Tokenizer(VOCABULARY))
    load = partial(import_module("storyteller").Storyteller.load, path, "cpu")
    generator = load()
    assert "modified" in generator.notes[0]
    assert_matches_model(generator, model)
    assert generator.get_engine().verifier.uses_cache == supports_cache
    assert_matches_model(load(plain=True), model)
    assert load(quantize="int8").tell("Ann", max_tokens=3)

    baseline = save_model(build_random_model(**overrides), tmp_path / "baseline.pt")
    cross_loads = (load_checkpoint, path), (import_module("checkpoint").load_checkpoint, baseline)
    for (load_function, file), is_loadable in zip(
        cross_loads, (is_llama, is_llama and edit != "tied"), strict=True
    ):
        if is_loadable:
            assert load_function(file)
        else:
            with pytest.raises(ValueError, match="other code.*--ignore-code-changes"):
                load_function(file)
        assert (
            load_function(file, ignore_code_changes=True)
            .model(torch.tensor([[1]]))
            .isfinite()
            .all()
        )


def test_comments_and_weight_initializers_keep_fast_path(import_edited):
    import_module = import_edited(
        {"std=0.5)": "std=0.02)  # as GPT-2", "The language model:": "A new\ndocstring:"}
    )
    model = (
        import_module("factory")
        .build_model(import_module("config").ModelConfig(**asdict(SMALL_CONFIG)))
        .eval()
    )
    checkpoint = import_module("checkpoint").Checkpoint(model, Tokenizer(VOCABULARY))
    assert import_module("storyteller").Storyteller.load(checkpoint, "cpu").notes == []


def test_patched_sample_function_is_used(monkeypatch):
    monkeypatch.setattr(sampling, "sample", lambda *_: torch.tensor([[ord("z")]]))
    assert load_generator(build_random_model()).tell(max_tokens=3) == "zzz"


def test_cache_verifier_fallback_changes_no_sampled_token():
    class ShiftAfterPosition40(nn.Module):
        def forward(self, x):
            return x + (torch.arange(x.shape[1]) >= 40)[:, None]

    model, config = build_random_model(context_length=64).eval(), Sampling(60, stop_at_end=False)
    model.blocks[1].ffn_dropout = ShiftAfterPosition40()
    generator, uncached = load_generator(model), load_generator(model)
    uncached.get_engine().verifier.uses_cache = False
    assert (
        next(generator.stories([""], config, 1)).tokens
        == next(uncached.stories([""], config, 1)).tokens
    )
    assert not generator.get_engine().verifier.uses_cache


@pytest.mark.parametrize(
    "overrides",
    [
        {"positions": "learned"},
        {"positions": "rope", "heads": 4, "kv_heads": 1, "tied_head": True},
        {"positions": "rope", "rope_base": 50, "norm_epsilon": 0.1},
        {"layers": 0},
        {"kind": "bigram"},
    ],
)
def test_fused_float32_matches_model_without_mutating_it(overrides):
    model = build_random_model(**overrides)
    model.lm_head.weight.data[50:200] = model.lm_head.weight.data[50].clone()

    def get_state():
        return repr(model), [
            (w.data_ptr(), w.tolist(), w.requires_grad) for w in model.parameters()
        ]

    before, rng_state = get_state(), torch.get_rng_state()
    generator = load_generator(model, dtype="float32")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert isinstance(generator.get_engine(), FusedEngine) and generator.notes == []
    assert_matches_model(generator, model)
    assert get_state() == before


@pytest.mark.parametrize("width", [32, 20])
@pytest.mark.parametrize(
    "options", [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"dtype": "float16"}]
)
@pytest.mark.parametrize("machine", [platform.machine(), "arm64"])
def test_low_precision_logits_are_close(monkeypatch, machine, options, width):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    model = build_random_model(width=width, context_length=128)
    generator = load_generator(model, **options)
    assert generator.notes == []
    for length in (1, 5, 128):  # each uses a different kernel
        tokens = torch.randint(200, (1, length))
        logits = generator.get_engine().compute_next_logits(tokens[0].tolist())
        assert 0 < (logits - model(tokens)[0, -1]).abs().mean() < 0.1


@pytest.mark.parametrize("leading_shape", [(1, 1), (2, 3), (1, 100), (5, 1)])
def test_int8_linear_preserves_small_inputs_beside_outlier(leading_shape):
    weight, x = torch.randn(192, 64), torch.randn(*leading_shape, 64)
    weight[7, 3], x[..., 3] = 30, 300  # as in a trained model's SwiGLU
    error = build_int8_linear(weight, build_plain_linear)(x) - x @ weight.T
    assert error.std() < 0.1  # the small inputs add up to about 8


@ON_X86
@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 4), st.sampled_from([1, 2, 30, 100]))
def test_tiled_linear_matches_matmul_for_any_shape(out_features, in_features, batch_size, length):
    torch.manual_seed(out_features)
    weight, x = torch.randn(out_features, in_features), torch.randn(batch_size, length, in_features)
    for linear, error in (
        (build_half_linear(weight, torch.float16, build_plain_linear), 0.02),
        (build_half_linear(weight, torch.bfloat16, build_plain_linear), 0.15),
        (build_int8_linear(weight, build_plain_linear), 0.15),
    ):
        torch.testing.assert_close(linear(x), x @ weight.T, atol=error, rtol=0)


def raise_missing_operator(*_):
    raise AttributeError("this torch has no such operator")


@ON_X86
@pytest.mark.parametrize(
    ("library", "operator", "quantize"),
    [
        ("mkldnn", "_reorder_linear_weight", None),
        ("mkldnn", "_linear_pointwise", None),
        ("quantized", "embedding_bag_byte_prepack", "int8"),
        ("quantized", "embedding_bag_byte_rowwise_offsets", "int8"),
    ],
)
def test_missing_kernel_falls_back_with_note(monkeypatch, library, operator, quantize):
    monkeypatch.setattr(getattr(torch.ops, library), operator, raise_missing_operator)
    model = build_random_model()
    generator = load_generator(model, dtype="float32", quantize=quantize)
    assert len(generator.notes) == 1 and isinstance(generator.get_engine(), FusedEngine)
    assert_matches_model(generator, model)


@pytest.mark.parametrize("attribute", ["ffn_dropout", "ffn"])
def test_replaced_submodule_in_one_block_is_detected(attribute):
    model = build_random_model(layers=3)
    setattr(model.blocks[2], attribute, Experts(model.config))
    generator = load_generator(model)
    assert "modified" in generator.notes[0]
    assert_matches_model(generator, model)
    assert generator.get_engine().verifier.uses_cache


def ternarize(weight):
    scale = weight.abs().mean()
    return (weight / scale).round().clamp(-1, 1) * scale


def build_torch_patches():
    linear, silu, softmax = F.linear, F.silu, torch.Tensor.softmax
    return {
        "Linear.forward": (nn.Linear, "forward", lambda self, x: x @ ternarize(self.weight).T),
        "F.linear": (F, "linear", lambda x, weight, bias=None: linear(x, ternarize(weight), bias)),
        "F.silu": (F, "silu", lambda x: silu(2 * x)),
        "Tensor.softmax": (torch.Tensor, "softmax", lambda self, dim: softmax(2 * self, dim)),
    }


@pytest.mark.parametrize("patch_name", build_torch_patches())
def test_patched_torch_runs_as_written_and_loads_only_with_patch(patch_name, tmp_path):
    model = build_random_model(positions="rope").eval()
    baseline_path = save_model(model, tmp_path / "baseline.pt")
    with mock.patch.object(*build_torch_patches()[patch_name]):
        patched_path = save_model(model, tmp_path / "patched.pt")
        assert_matches_model(Storyteller.load(patched_path, "cpu"), model)
        assert not matches_reference(model)
        with pytest.raises(ValueError, match="different logits"):
            load_checkpoint(baseline_path)
    with pytest.raises(ValueError, match="different logits"):
        load_checkpoint(patched_path)


def test_int8_does_not_bypass_patched_linear():
    model, tokens = build_random_model().eval(), torch.randint(200, (1, 9))
    with mock.patch.object(*build_torch_patches()["F.linear"]):
        copy, (note,) = build_optimized_copy(model, CPU, None, int8=True)
        torch.testing.assert_close(copy(tokens), model(tokens), atol=1e-4, rtol=1e-4)
    assert "int8 is ignored" in note


@pytest.mark.parametrize("dtype_name", [None, "bfloat16"])
def test_modified_model_keeps_its_linear_layers_unless_quantized(dtype_name):
    model = build_random_model().eval()
    model.blocks[0].ffn = Experts(model.config)
    for int8 in (False, True):
        copy, _ = build_optimized_copy(model, CPU, dtype_name, int8)
        layers = [module for module in copy.modules() if isinstance(module, nn.Linear)]
        assert {"forward" in vars(layer) for layer in layers} == {int8}
        assert copy(torch.tensor([[1, 2]])).isfinite().all()
