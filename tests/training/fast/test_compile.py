import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support import EOS_TOKEN_ID, SMALL_RUN_ARGUMENTS, build_random_model
from train import next_token_loss, train_step
from training.distributed import DistributedContext
from training.fast_paths import FastPaths
from training.micro_batches import MicroBatch, split_micro_batches
from training.optimizer import build_grad_scaler, make_optimizers

CPU = DistributedContext(torch.device("cpu"))


@pytest.mark.parametrize(
    ("micro_batch_size", "checkpointed_blocks", "dtype", "use_compile", "tolerance"),
    [
        (6, 0, torch.float32, False, 1e-5),
        (1, 2, torch.float32, False, 1e-5),
        (4, 1, torch.float32, False, 1e-5),  # the last micro-batch is smaller
        (3, 1, torch.float32, True, 1e-4),
        (3, 0, torch.bfloat16, False, 0.1),
        (3, 0, torch.float16, False, 0.02),
    ],
)
def test_train_step_equals_one_large_batch_for_every_memory_plan(
    resolve_context,
    tokens_directory,
    micro_batch_size,
    checkpointed_blocks,
    dtype,
    use_compile,
    tolerance,
):
    reference = build_random_model(positions="rope")
    inputs, targets = torch.randint(EOS_TOKEN_ID + 1, (2, 6, 32))
    targets[0, 5:], targets[3, :9] = -100, -100
    model, initial_model = copy.deepcopy(reference), copy.deepcopy(reference)
    expected_loss = F.cross_entropy(reference(inputs).flatten(0, 1), targets.flatten())
    expected_loss.backward()
    expected_norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)

    context = resolve_context("--data", tokens_directory, *SMALL_RUN_ARGUMENTS, "--all-rows")
    context = replace(context, hardware=replace(context.hardware, dtype=dtype))
    model.recomputed_blocks = checkpointed_blocks
    micro_batches = split_micro_batches((inputs, targets), micro_batch_size, CPU)
    if use_compile:  # one shape, so that it compiles once
        micro_batches = [
            MicroBatch(inputs[:3], targets[:3], 69 / 156),
            MicroBatch(inputs[3:], targets[3:], 87 / 156),
        ]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1)]
    scaler = build_grad_scaler(CPU.device, dtype)
    with FastPaths(model, optimizers, context, use_compile, print).patch_layers():
        metrics = train_step(
            model, next_token_loss, micro_batches, optimizers, scaler, context, CPU
        )
    assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=tolerance / 10)
    assert metrics["gradient_norm"] == pytest.approx(expected_norm.item(), rel=tolerance)
    parameters = model.parameters(), initial_model.parameters(), reference.parameters()
    for updated, initial, expected in zip(*parameters, strict=True):
        error = initial - updated - expected.grad
        assert error.norm() < (tolerance + 1e-4) * expected.grad.norm()


def get_object_ids(model):
    attribute_ids = []
    for module in model.modules():
        attributes = vars(module) | module._modules | module._forward_hooks
        attribute_ids.append({name: id(value) for name, value in attributes.items()})
    return attribute_ids, [weight.data_ptr() for weight in model.parameters()]


def build_fast_paths(model, context):
    optimizers = make_optimizers(model, context.training_config, torch.float32)
    return FastPaths(model, optimizers, context, use_compile=False, log=print)


@pytest.fixture
def context(resolve_context, tokens_directory):
    return resolve_context("--data", tokens_directory, *SMALL_RUN_ARGUMENTS, "--dtype", "float32")


def test_fast_paths_restore_the_model(context):
    model, tokens = build_random_model(dropout=0.1), torch.randint(100, (2, 32))
    object_ids, attend = get_object_ids(model), model.blocks[0].attention.attend
    fast_paths = build_fast_paths(model, context)
    loss_fn = fast_paths.wrap_loss(next_token_loss, (tokens, tokens), 0)
    with fast_paths.patch_layers():
        assert model.blocks[0].attention.attend is not attend
        loss_fn(model, tokens, tokens)["loss"].backward()
    assert get_object_ids(model) == object_ids
    assert model(tokens).shape == (2, 32, EOS_TOKEN_ID + 1)


@pytest.mark.parametrize("label_smoothing", [0, 0.1])  # 0.1 reruns the first forward pass
def test_fast_paths_keep_side_effects_of_forward(context, label_smoothing):
    def count_call(block, _inputs):
        block.call_count += 1
        block.buffered_count.add_(1)

    def compute_loss(model, inputs, targets):
        logits = model(inputs).flatten(0, 1)
        return {"loss": F.cross_entropy(logits, targets.flatten(), label_smoothing=label_smoothing)}

    model, tokens = build_random_model(), torch.randint(100, (2, 32))
    block = model.blocks[0]
    block.call_count = 0
    block.register_buffer("buffered_count", torch.zeros(()))
    block.register_forward_pre_hook(count_call)
    fast_paths = build_fast_paths(model, context)
    for step in range(3):
        with fast_paths.patch_layers():
            fast_paths.wrap_loss(compute_loss, (tokens, tokens), step)(model, tokens, tokens)
    assert block.call_count == block.buffered_count == 3
