import importlib.util
from functools import partial, partialmethod, wraps
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import transformer
from model.fast import copy_with_shared_weights
from model.fast.attention import fuse_attention, fused_attend
from model.fast.source_hash import EXPECTED_HASHES, hash_source, is_unmodified
from model.fast.update_hashes import compute_hashes
from model.kv_cache import KVCache
from model.transformer import Transformer, attend
from tests.support import build_random_model


def test_expected_hashes_match_current_source():
    assert compute_hashes() == EXPECTED_HASHES, (
        "The code in model/ has changed. An experiment needs nothing more: it runs as written. To "
        "release the change, make the files that model/fast/update_hashes.py lists compute the "
        "same, and run `python -m model.fast.update_hashes`. If the same weights now give "
        "different logits, stored checkpoints also need a new format and a migration."
    )


def wrap_doubling(function):
    return wraps(function)(lambda *arguments: 2 * function(*arguments))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (transformer, "attention_weights"),
        (transformer, "rotate"),
        (transformer.RMSNorm, "forward"),
        (transformer.Block, "__init__"),
        (nn.Linear, "forward"),
        (nn.Linear, "__init__"),
        (nn.Embedding, "forward"),
        (nn.Module, "__call__"),
        (F, "silu"),
        (F, "linear"),
        (F, "embedding"),
        (F, "dropout"),
    ],
)
def test_is_unmodified_detects_patched_function(monkeypatch, owner, name):
    model = build_random_model()
    assert is_unmodified(model, Transformer)
    monkeypatch.setattr(owner, name, wrap_doubling(getattr(owner, name)))
    assert not is_unmodified(Transformer) and not is_unmodified(model)
    assert is_unmodified(attend) == (name != "attention_weights")


CHANGES = {
    "attend": lambda model: setattr(model.blocks[2].attention, "attend", partial(attend)),
    "forward": lambda model: setattr(model.blocks[1].ffn, "forward", torch.tanh),
    "attribute": lambda model: setattr(model.blocks[2].ffn_norm, "epsilon", 0.1),
    "layer": lambda model: setattr(model.blocks[0], "ffn_norm", nn.Identity()),
    "bias": lambda model: setattr(model.lm_head, "bias", nn.Parameter(torch.ones(265))),
    "tie": lambda model: setattr(model.lm_head, "weight", model.token_embedding.weight),
    "fewer blocks": lambda model: model.blocks.pop(1),
    "buffer": lambda model: model.rotary.sin.neg_(),
    "hook": lambda model: model.blocks[2].ffn.w1.register_forward_hook(print),
    "pre-hook": lambda model: model.norm.register_forward_pre_hook(print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_is_unmodified_detects_changed_module(change):
    model = build_random_model(layers=3, positions="rope")
    model.recomputed_blocks = 2
    assert is_unmodified(model, copy_with_shared_weights(model).eval())
    CHANGES[change](model)
    assert not is_unmodified(model)


def test_hash_source_changes_only_with_behavior(tmp_path):
    def import_and_hash(text, later_text=None):
        path = tmp_path / f"file{len(list(tmp_path.iterdir()))}.py"
        path.write_text(text)
        spec = importlib.util.spec_from_file_location("file", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        path.write_text(later_text or text)
        return hash_source(module.f)

    text = "K = 1\ndef g(x, y=0):\n    return x + K\ndef f(x):\n    return g(x)\n"
    assert import_and_hash(text) == "c720d52952f50079"  # in every version of Python
    assert import_and_hash(
        text.replace("f(x):", "f(x: int) -> int:\n    'Docstring.'  # comment")
    ) == import_and_hash(text)
    for old, new in (("K = 1", "K = 2"), ("x + K", "x - K"), ("y=0", "y=False"), ("n g(x)", "n x")):
        assert import_and_hash(text.replace(old, new)) != import_and_hash(text)
    # Reverting the file does not change the hash of code that is already imported.
    assert import_and_hash(text.replace("x + K", "x - K"), later_text=text) != import_and_hash(text)


def test_copy_with_shared_weights_remaps_module_references():
    model = build_random_model()
    ffn, loss = model.blocks[1].ffn, model.norm.weight.sum()
    model.layer_list, model.layer_dict = [ffn], {"top": (ffn, loss)}
    model.bound_method, model.partial_method, model.log = ffn.forward, partial(ffn.forward), [loss]
    copy = copy_with_shared_weights(model)
    copied_ffn = copy.blocks[1].ffn
    assert copied_ffn is not ffn and model.layer_list == [ffn] and model.layer_dict["top"][0] is ffn
    assert (
        copy.layer_list == [copied_ffn]
        and copy.layer_dict["top"][0] is copied_ffn
        and copy.layer_dict["top"][1] is loss
    )
    assert copy.bound_method.__self__ is copy.partial_method.func.__self__ is copied_ffn
    assert copy.log is model.log and copied_ffn.w1._parameters is ffn.w1._parameters
    copied_ffn.w1.extra = nn.Identity()
    assert not hasattr(ffn.w1, "extra")


def test_fuse_attention_replaces_only_unmodified_attend_in_copy():
    model, tokens, cache = build_random_model(layers=3), torch.randint(200, (2, 32)), KVCache()
    assert fuse_attention(copy_with_shared_weights(model))
    model.blocks[1].attention.attend = edit = lambda query, key, value: -attend(query, key, value)
    copy = copy_with_shared_weights(model)
    assert not fuse_attention(copy)
    assert [block.attention.attend for block in copy.blocks] == [fused_attend, edit, fused_attend]
    assert [block.attention.attend for block in model.blocks] == [attend, edit, attend]
    assert all(a is b for a, b in zip(copy.parameters(), model.parameters(), strict=True))
    chunk_logits = [copy(chunk, cache) for chunk in tokens.split([9, 1, 22], dim=1)]
    torch.testing.assert_close(torch.cat(chunk_logits, dim=1), model(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (F, "linear", partial(F.linear)),
        (F, "linear", torch.no_grad()(wrap_doubling(F.linear))),
        (F, "dropout", F.alpha_dropout),
        (nn.Dropout, "forward", nn.Identity.forward),
        (nn.Linear, "forward", partialmethod(nn.Linear.forward)),
        (nn, "Linear", type("Linear", (nn.Linear,), {"forward": wrap_doubling(nn.Linear.forward)})),
    ],
)
def test_is_unmodified_detects_any_form_of_torch_patch(monkeypatch, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    assert not is_unmodified(build_random_model())


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Tensor, "softmax"), (Tensor, "__matmul__"), (F, "scaled_dot_product_attention")],
)
def test_attention_is_not_fused_under_patched_operation(owner, name):
    model = build_random_model()
    with mock.patch.object(owner, name, wrap_doubling(getattr(owner, name))):
        assert not is_unmodified(model)
        assert not fuse_attention(copy_with_shared_weights(model))
    assert is_unmodified(model)


def test_is_unmodified_ignores_added_public_method(monkeypatch):
    for owner in (nn.Module, Tensor):
        monkeypatch.setattr(owner, "print_summary", lambda self: None, raising=False)
    assert is_unmodified(build_random_model())
