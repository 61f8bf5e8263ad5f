from dataclasses import replace

import numpy as np
import pytest
import torch

from model.factory import build_model
from tests.support import EOS_TOKEN_ID, SMALL_CONFIG
from training.initialization import init_unigram_prior


@pytest.mark.parametrize("std", [0.5, 0.02, 3])
@pytest.mark.parametrize("kind", ["transformer", "bigram"])
def test_unigram_prior_predicts_token_frequencies(std, kind):
    model = build_model(replace(SMALL_CONFIG, width=128, kind=kind))
    torch.nn.init.normal_(model.token_embedding.weight, std=std)
    counts = 10**6 // np.arange(1, EOS_TOKEN_ID + 2) ** 2
    init_unigram_prior(model, counts)
    frequencies = torch.from_numpy(counts / counts.sum())
    log_probabilities = model(torch.randint(EOS_TOKEN_ID, (8, 32))).log_softmax(-1)
    assert (frequencies * (frequencies.log() - log_probabilities)).sum(-1).mean() < 0.02
