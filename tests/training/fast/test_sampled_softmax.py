import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cli import log_message
from model import UserError
from tests.support import EOS_TOKEN_ID, build_random_model
from train import next_token_loss
from training.fast.sampled_softmax import SampledSoftmax
from training.optimizer import clip_gradients
from training.sparse_adamw import SparseAdamW

COUNTS = np.where(np.arange(EOS_TOKEN_ID + 1) < 200, 5000 // np.arange(1, EOS_TOKEN_ID + 2), 0)


def build_model_with_equal_unused_rows(counts=COUNTS):
    model = build_random_model().double()
    model.lm_head.weight.data[counts == 0] = model.lm_head.weight.data[-1].clone()
    return model


def build_softmax(model, sample_size, counts=COUNTS, optimizer=None, base_counts=None):
    return SampledSoftmax(
        model,
        [optimizer or SparseAdamW(model.parameters())],
        sample_size=sample_size,
        token_counts=counts,
        base_model_token_counts=base_counts,
        seed=1,
        use_compile=False,
        log=log_message,
    )


@given(
    st.lists(st.integers(0, 199), min_size=1, max_size=150), st.integers(1, 300), st.integers(0, 99)
)
def test_sample_contains_batch_and_is_deterministic(tokens, sample_size, step):
    model, batch = (
        build_model_with_equal_unused_rows(),
        (torch.tensor([tokens]), torch.tensor([[-100]])),
    )
    token_ids, corrections = build_softmax(model, sample_size).sample_token_ids(batch, step)
    assert token_ids.tolist() == sorted(set(token_ids.tolist()))
    assert len(token_ids) >= min(sample_size, 201)
    assert set(tokens) <= set(token_ids[corrections == 0].tolist())
    assert torch.equal(
        build_softmax(model, sample_size).sample_token_ids(batch, step)[0], token_ids
    )


def test_denominator_estimate_is_unbiased():
    softmax = build_softmax(build_model_with_equal_unused_rows(), sample_size=40)
    noise = np.random.default_rng(0).normal(0, 0.5, EOS_TOKEN_ID + 1) * (COUNTS > 0)
    logits = torch.from_numpy(np.log(COUNTS + 5.0) + noise)
    samples = (
        softmax.sample_token_ids((torch.tensor([[0, 150]]),) * 2, step) for step in range(2000)
    )
    estimates = torch.stack(
        [(logits[token_ids] + corrections).exp().sum() for token_ids, corrections in samples]
    )
    assert estimates.std() > 0
    assert estimates.mean().item() == pytest.approx(logits.exp().sum().item(), rel=0.01)


def test_sample_contains_unused_id_that_base_model_predicts():
    base_counts = F.one_hot(torch.tensor(250), EOS_TOKEN_ID + 1) * 5000.0
    softmax = build_softmax(build_random_model(), 40, base_counts=base_counts)
    assert all(
        250 in softmax.sample_token_ids((torch.tensor([[0]]),) * 2, step)[0] for step in range(20)
    )


@pytest.mark.parametrize("optimizer_class", [SparseAdamW, torch.optim.Adafactor, torch.optim.SGD])
@pytest.mark.parametrize(
    "used_count", [30, EOS_TOKEN_ID, EOS_TOKEN_ID + 1]
)  # many unused IDs, one, and none
def test_sampled_softmax_is_exact_with_large_sample_or_other_optimizer(optimizer_class, used_count):
    counts = (np.arange(EOS_TOKEN_ID + 1) < used_count).astype(int)
    reference_model = build_model_with_equal_unused_rows(counts)
    model, is_sparse_adamw = copy.deepcopy(reference_model), optimizer_class is SparseAdamW
    optimizer = optimizer_class(model.parameters(), lr=0.01, weight_decay=0)
    reference = (torch.optim.AdamW if is_sparse_adamw else optimizer_class)(
        reference_model.parameters(), 0.01, weight_decay=0
    )
    softmax = build_softmax(model, EOS_TOKEN_ID + 1 if is_sparse_adamw else 8, counts, optimizer)
    for step in range(5):
        inputs = (torch.randperm(288) % used_count).view(
            9, 32
        )  # every ID, so that every row is updated
        targets = torch.randint(used_count, (9, 32)).masked_fill(inputs == 3, -100)
        loss = softmax.wrap_loss(next_token_loss, (inputs, targets), step)(model, inputs, targets)
        expected = F.cross_entropy(reference_model(inputs).flatten(0, 1), targets.flatten())
        assert loss["loss"].item() == pytest.approx(expected.item(), abs=1e-6)
        for step_loss, step_optimizer in ((loss["loss"], optimizer), (expected, reference)):
            step_loss.backward()
            step_optimizer.step()
            step_optimizer.zero_grad()
    softmax.sync_unused_rows(model)
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict(), atol=1e-5, rtol=0)


def test_shared_denominator_gives_full_softmax_gradients():
    reference_model, (inputs, targets) = (
        build_random_model().double(),
        torch.randint(200, (2, 4, 32)),
    )
    targets[:, :5] = -100
    model = copy.deepcopy(reference_model)
    loss_fn = partial(next_token_loss, lookahead=0.3)
    losses = build_softmax(model, EOS_TOKEN_ID + 1).wrap_loss(loss_fn, (inputs, targets), 0)(
        model, inputs, targets
    )
    logits = reference_model(inputs)
    expected = (
        compute_cross_entropy(logits, targets),
        0.3 * compute_cross_entropy(logits[:, :-1], targets[:, 1:]),
    )
    torch.testing.assert_close(tuple(losses.values()), expected)
    sum(losses.values()).backward()
    sum(expected).backward()
    for weight, reference in zip(model.parameters(), reference_model.parameters(), strict=True):
        torch.testing.assert_close(weight.grad.to_dense(), reference.grad)


def test_no_grad_cross_entropy_does_not_affect_training_loss():
    def loss_fn(model, inputs, targets):
        logits = model(inputs).flatten(0, 1)
        with torch.no_grad():
            metric = F.cross_entropy(logits, inputs.flatten())
        return {"loss": F.cross_entropy(logits, targets.flatten()), "score": metric}

    reference_model, batch = build_random_model().double(), tuple(torch.randint(200, (2, 4, 32)))
    model = copy.deepcopy(reference_model)
    build_softmax(model, EOS_TOKEN_ID + 1).wrap_loss(loss_fn, batch, 0)(model, *batch)[
        "loss"
    ].backward()
    loss_fn(reference_model, *batch)["loss"].backward()
    for weight, reference in zip(model.parameters(), reference_model.parameters(), strict=True):
        torch.testing.assert_close(weight.grad.to_dense(), reference.grad)


def test_sample_is_padded_to_row_multiple():
    model, tokens = build_random_model(), torch.randint(200, (2, 32))
    softmax = build_softmax(model, EOS_TOKEN_ID + 1)
    with torch.profiler.profile(record_shapes=True) as profile:
        softmax.wrap_loss(next_token_loss, (tokens, tokens), 0)(model, tokens, tokens)
    weight_shapes = [
        event.input_shapes[1] for event in profile.events() if event.name == "aten::linear"
    ]
    assert weight_shapes[-1] == [320, 32]  # for 265 IDs


def compute_cross_entropy(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


VALID_ON_A_SAMPLE = {
    "an ignored id": lambda x, y: compute_cross_entropy(x, y, ignore_index=7),
    "targets of -100": lambda x, y: compute_cross_entropy(x, y.masked_fill(y < 50, -100)),
    "a weight by id": lambda x, y: (
        compute_cross_entropy(x, y, reduction="none") * (y.flatten() == 7)
    ).sum(),
    "keyword arguments": lambda x, y: compute_cross_entropy(torch.clamp(input=x, min=-1, max=1), y),
    "a soft cap": lambda x, y: compute_cross_entropy(2 * (x / 2).tanh(), y),
}
NEEDS_FULL_VOCABULARY = {
    "smoothing": lambda x, y: compute_cross_entropy(x, y, label_smoothing=0.1),
    "class weights": lambda x, y: compute_cross_entropy(
        x, y, weight=torch.arange(EOS_TOKEN_ID + 1.0).double()
    ),
    "a bias by id": lambda x, y: compute_cross_entropy(x + torch.arange(x.shape[-1]) / 99, y),
    "a banned id": lambda x, y: compute_cross_entropy(x.index_fill(-1, torch.tensor([2]), -9), y),
    "the vocabulary's size": lambda x, y: (
        compute_cross_entropy(x, y) / x.size(-1) * x.shape[-1] ** 0.5
    ),
    "a target outside the batch": lambda x, y: compute_cross_entropy(x, torch.full_like(y, 9)),
    "keyword reduction": lambda x, y: (
        compute_cross_entropy(x, y) + torch.amax(input=x, dim=-1).mean()
    ),
    "centering": lambda x, y: compute_cross_entropy(x, y) + x.mean(-1).square().mean(),
    "log_softmax and gather": lambda x, y: -x.log_softmax(-1).gather(-1, y[..., None]).mean(),
    "channels first": lambda x, y: F.cross_entropy(x.mT, y),
    "a view of all ids": lambda x, y: F.cross_entropy(x.view(-1, EOS_TOKEN_ID + 1), y.view(-1)),
}


@pytest.mark.parametrize("edit", VALID_ON_A_SAMPLE | NEEDS_FULL_VOCABULARY)
def test_modified_loss_equals_full_vocabulary_loss(edit, capsys):
    counts = COUNTS * (np.arange(EOS_TOKEN_ID + 1) % 3 > 0)  # so that no ID equals its index
    model, loss = (
        build_model_with_equal_unused_rows(counts),
        (VALID_ON_A_SAMPLE | NEEDS_FULL_VOCABULARY)[edit],
    )
    inputs, targets = torch.randint(60, (2, 8, 32)) * 3 + 1
    softmax = build_softmax(model, EOS_TOKEN_ID + 1, counts)
    loss_fn = softmax.wrap_loss(lambda m, x, y: {"loss": loss(m(x), y)}, (inputs, targets), 0)
    expected = loss(model(inputs), targets).item()
    for _ in range(2):
        assert loss_fn(model, inputs, targets)["loss"].item() == pytest.approx(expected, rel=1e-6)
    assert capsys.readouterr().err.count("needs the full vocabulary") == (
        edit in NEEDS_FULL_VOCABULARY
    )


def test_tied_head_shares_no_rows_and_gets_both_gradients():
    reference_model, tokens = build_model_with_equal_unused_rows(), torch.randint(200, (2, 32))
    reference_model.token_embedding.weight = reference_model.lm_head.weight
    model = copy.deepcopy(reference_model)
    softmax = build_softmax(model, EOS_TOKEN_ID + 1)
    softmax.wrap_loss(next_token_loss, (tokens, tokens), 0)(model, tokens, tokens)[
        "loss"
    ].backward()
    compute_cross_entropy(reference_model(tokens), tokens).backward()
    assert len(softmax.unused_token_ids) == 0
    norm = torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 0.1).item()
    assert clip_gradients(model, 0.1) == pytest.approx(norm)
    torch.testing.assert_close(
        model.lm_head.weight.grad.to_dense(), reference_model.lm_head.weight.grad
    )


def test_logits_used_outside_the_loss_raise_error_naming_all_rows():
    def keep_logits(model, inputs, targets):
        model.logits = model(inputs)
        return {"loss": compute_cross_entropy(model.logits, targets)}

    model, tokens = build_random_model(), torch.randint(200, (2, 32))
    build_softmax(model, 40).wrap_loss(keep_logits, (tokens, tokens), 0)(model, tokens, tokens)
    with pytest.raises(UserError, match="`max` needs .* --all-rows"):
        model.logits.max()
