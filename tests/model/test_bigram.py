import torch

from tests.support import build_random_model


def test_bigram_logits_equal_factored_matrix():
    model, tokens = build_random_model(kind="bigram", layers=0), torch.randint(200, (2, 9))
    logit_matrix = model.token_embedding.weight @ model.lm_head.weight.T
    torch.testing.assert_close(model(tokens), logit_matrix[tokens])
