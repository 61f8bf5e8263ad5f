"""Every path of `Evaluator` against the model's plain `forward`, one sequence at a time."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from evaluation.evaluator import Evaluator
from evaluation.log_likelihood import Window, split_into_windows
from evaluation.prefix_tree import build_prefix_trees
from model.checkpoint import Checkpoint
from model.tokenizer import Tokenizer
from tests.support import VOCABULARY, build_random_model

# With three token IDs, many sequences have a common prefix.
TOKEN_LISTS = st.lists(st.integers(0, 2), min_size=1, max_size=14)
WINDOWS = [Window((1, 2, 3, 4), (4, 5)), Window((1, 2, 7, 8), (8, 9)), Window((1, 2), (3,))]


def build_evaluator(model, device="cpu", **options):
    return Evaluator(Checkpoint(model.eval(), Tokenizer(VOCABULARY)), device, **options)


@torch.no_grad()
def check_window_scores(evaluator, windows, tolerance=1e-4):
    scores = list(evaluator.score_windows(windows))
    assert len(scores) == len(set(windows))
    assert {score.window for score in scores} == set(windows)
    for score in scores:
        targets = torch.tensor(score.window.targets)
        logits = evaluator.checkpoint.model(torch.tensor([score.window.inputs]))[0, -len(targets) :]
        expected = -F.cross_entropy(logits, targets, reduction="sum").item()
        assert score.log_likelihood == pytest.approx(expected, abs=tolerance)
        assert score.is_greedy == logits.argmax(dim=-1).equal(targets)


def add_token_shift(model):
    """Mix neighboring tokens outside attention, which prefix sharing would get wrong."""
    model.blocks[0].ffn.register_forward_hook(lambda _layer, _inputs, x: x + x.roll(1, dims=1))
    return model


@pytest.fixture(scope="module", params=["rope", "learned", "grouped", "bigram", "modified"])
def evaluator(request):
    if request.param == "modified":
        return build_evaluator(add_token_shift(build_random_model()), batch_size=3)
    changes = {
        "rope": {"positions": "rope"},
        "learned": {"positions": "learned"},
        "grouped": {"kv_heads": 1, "tied_head": True},
        "bigram": {"kind": "bigram"},
    }
    return build_evaluator(build_random_model(**changes[request.param]))


@settings(max_examples=15)
@given(st.lists(st.tuples(TOKEN_LISTS, TOKEN_LISTS), max_size=8))
def test_score_windows_matches_plain_forward(evaluator, pairs):
    windows = [window for pair in pairs for window in split_into_windows(*pair, 12)]
    with (
        mock.patch("evaluation.prefix_tree.MAX_MASKED_NODES", 10),
        mock.patch("evaluation.log_likelihood.LOGIT_CHUNK_SIZE", 5),
    ):
        check_window_scores(evaluator, windows)


def test_score_windows_detects_greedy_continuation(evaluator):
    greedy_token = evaluator.checkpoint.model(torch.tensor([[5, 6]]))[0, -1].argmax().item()
    windows = [Window((5, 6), (greedy_token,)), Window((5, 6), (greedy_token ^ 1,))]
    assert [score.is_greedy for score in evaluator.score_windows(windows)] == [True, False]


@pytest.mark.parametrize("is_modified", [False, True])
def test_score_windows_runs_on_cuda(cuda, is_modified):
    model = add_token_shift(build_random_model()) if is_modified else build_random_model()
    check_window_scores(build_evaluator(model, "cuda"), WINDOWS, tolerance=1e-2)


@given(TOKEN_LISTS, TOKEN_LISTS, st.integers(1, 20))
def test_split_into_windows_predicts_each_token_once(context, continuation, context_length):
    windows = split_into_windows(context, continuation, context_length)
    assert [token for window in windows for token in window.targets] == continuation
    tokens = list(context)
    for window in windows:
        tokens += window.targets
        assert list(window.inputs) == tokens[:-1][-context_length:]
        assert len(window.targets) <= len(window.inputs)


def test_prefix_tree_holds_long_shared_context_once():
    context = list(range(1000))
    (tree,) = build_prefix_trees([*context, choice, choice] for choice in range(4))
    assert len(tree.tokens) == 1000 + 4 * 2


def test_evaluator_follows_patched_linear_layer(monkeypatch):
    def forward_ternary(layer, x):
        scale = layer.weight.abs().mean()
        return F.linear(x, (layer.weight / scale).round().clamp(-1, 1) * scale)

    model, (inputs, targets) = build_random_model(), torch.randint(200, (2, 1, 30))
    unpatched_loss = F.cross_entropy(model(inputs)[0], targets[0]).item()
    monkeypatch.setattr(nn.Linear, "forward", forward_ternary)
    expected = F.cross_entropy(model(inputs)[0], targets[0]).item()
    assert expected != pytest.approx(unpatched_loss, rel=1e-3)
    evaluator = build_evaluator(model)
    assert evaluator.compute_loss([(inputs, targets)]) == pytest.approx(expected, rel=1e-6)
    check_window_scores(evaluator, WINDOWS)


class DoublingFunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


class DoublingDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        return 2 * result if operation is torch.ops.aten.mm.default else result


@pytest.mark.parametrize("mode_class", [DoublingFunctionMode, DoublingDispatchMode])
def test_evaluator_follows_active_torch_mode(mode_class):
    model, (inputs, targets) = build_random_model(), torch.randint(200, (2, 1, 30))
    unmodified_loss = F.cross_entropy(model(inputs)[0], targets[0]).item()
    with mode_class():
        expected = F.cross_entropy(model(inputs)[0], targets[0]).item()
        loss = build_evaluator(model).compute_loss([(inputs, targets)])
    assert expected != pytest.approx(unmodified_loss, rel=1e-3)
    assert loss == pytest.approx(expected, rel=1e-6)
