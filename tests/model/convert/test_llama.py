from functools import partial

import pytest
import torch
import torch.nn.functional as F

from model import transformer
from model.convert.llama import (
    convert_to_hf_state_dict,
    describe_gguf_limitation,
    find_llama_mismatch,
)
from model.factory import build_model
from tests.support import build_random_model


def compute_geglu(self, x):
    return self.w2(F.gelu(self.w1(x)) * self.w3(x))


def attend_in_window(query, key, value, window):
    distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    return F.scaled_dot_product_attention(query, key, value, (distance >= 0) & (distance < window))


def test_find_llama_mismatch_detects_modified_block(monkeypatch):
    model = build_random_model(positions="rope")
    assert find_llama_mismatch(model) is None
    assert len(convert_to_hf_state_dict(model)) == 3 + 9 * 2
    with monkeypatch.context() as patch:
        patch.setattr(transformer.SwiGLU, "forward", compute_geglu)
        assert "logits differ" in find_llama_mismatch(model)
    model.blocks[1].gate = torch.nn.Parameter(torch.ones(1))
    assert "blocks.1.gate" in find_llama_mismatch(model)


@pytest.mark.parametrize("layer", [0, 3])
def test_find_llama_mismatch_detects_sliding_window_in_one_layer(layer):
    model = build_random_model(positions="rope", layers=4, context_length=128)
    model.blocks[layer].attention.attend = partial(attend_in_window, window=128)  # no effect
    assert find_llama_mismatch(model) is None
    model.blocks[layer].attention.attend = partial(attend_in_window, window=120)
    assert "logits differ" in find_llama_mismatch(model)


def test_find_llama_mismatch_rejects_modification_beyond_probe():
    model = build_random_model(positions="rope", layers=1, context_length=6000)
    model.blocks[0].attention.attend = partial(attend_in_window, window=5000)
    assert "too long to compare" in find_llama_mismatch(model)


@pytest.mark.parametrize("target", ["torch.nn.functional.linear", "torch.nn.Linear.forward"])
def test_find_llama_mismatch_detects_patched_torch(monkeypatch, target):
    model, linear = build_random_model(positions="rope"), F.linear
    replacements = {
        "torch.nn.functional.linear": lambda x, weight, bias=None: linear(x, weight.sign() / 5),
        "torch.nn.Linear.forward": lambda self, x: linear(x, self.weight.sign() / 5),
    }
    monkeypatch.setattr(target, replacements[target])
    assert "logits differ" in find_llama_mismatch(model)


def test_describe_gguf_limitation_needs_no_trained_weights(monkeypatch):
    config = build_random_model(positions="rope").config
    assert describe_gguf_limitation(build_model(config)) is None
    assert "learned positions" in describe_gguf_limitation(build_random_model(positions="learned"))
    assert "bigram" in describe_gguf_limitation(build_random_model(kind="bigram"))
    monkeypatch.setattr(transformer.SwiGLU, "forward", compute_geglu)
    assert "modified" in describe_gguf_limitation(build_model(config))
