import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import SMALL_CONFIG, build_random_model
from training.soft_tying import share_updates

VOCAB_SIZE = SMALL_CONFIG.vocab_size
USED_ID_COUNT = 100
TOKEN_COUNTS = (np.arange(VOCAB_SIZE) < USED_ID_COUNT).astype(int)
EMBEDDING_LR, HEAD_LR = 0.6, 0.1


def backpropagate(model):
    inputs, targets = torch.randint(USED_ID_COUNT, (2, 3, 16))
    F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_share_updates_equals_sgd_on_mixed_gradients(is_sparse):
    model = build_random_model().double()
    embedding, head = model.token_embedding.weight, model.lm_head.weight
    backpropagate(model)
    mask = torch.zeros_like(head)
    mask[:USED_ID_COUNT, 1:] = 1
    expected_embedding = embedding - EMBEDDING_LR * (embedding.grad + 0.4 * mask * head.grad)
    expected_head = head - HEAD_LR * (head.grad + 0.4 * mask * embedding.grad)

    if is_sparse:
        embedding.grad, head.grad = embedding.grad.to_sparse(1), head.grad.to_sparse(1)
    groups = [{"params": [embedding], "lr": EMBEDDING_LR}, {"params": [head], "lr": HEAD_LR}]
    optimizer = torch.optim.SGD(groups)
    with share_updates(model, [optimizer], 0.4, TOKEN_COUNTS):
        optimizer.step()
    torch.testing.assert_close((embedding, head), (expected_embedding, expected_head))


@pytest.mark.parametrize("case", ["strength 0", "tied", "frozen", "not optimized"])
def test_share_updates_leaves_step_unchanged(case):
    model = build_random_model(tied_head=case == "tied")
    model.token_embedding.requires_grad_(case != "frozen")
    weights = []
    for strength in (None, 0 if case == "strength 0" else 0.5):
        trained = copy.deepcopy(model)
        torch.manual_seed(0)
        backpropagate(trained)
        parameters = list(trained.parameters())
        optimizer = torch.optim.SGD(parameters[1:] if case == "not optimized" else parameters, 0.1)
        if strength is None:
            optimizer.step()
        else:
            with share_updates(trained, [optimizer], strength, TOKEN_COUNTS):
                optimizer.step()
        weights.append(trained.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)
