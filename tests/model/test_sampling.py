from random import Random

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from model.generation.logits_processors import RequiredWordsProcessor
from model.sampling import apply_repetition_penalty, generate, logits_to_probs, sample
from model.settings import Sampling
from model.tokenizer import Tokenizer
from tests.support import EOS_TOKEN_ID, VOCABULARY, build_random_model, generate_greedy_reference

GENERATION_CONFIGS = st.builds(
    Sampling,
    temperature=st.floats(0.2, 3),
    top_k=st.sampled_from([0, 1, 7, 99, 5000]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.01, 0.4, 1.0]),
    repetition_penalty=st.sampled_from([0.7, 1.0, 1.5]),
)


@given(st.lists(st.integers(0, EOS_TOKEN_ID), min_size=1, max_size=20))
def test_generate_matches_uncached_reference(prompt):
    model = build_random_model(positions="rope", context_length=12, layers=1).double()
    greedy_config = Sampling(20, temperature=0, stop_at_end=False)
    tokens = generate(model, Tokenizer(VOCABULARY), prompt, greedy_config, Random(0))
    assert list(tokens) == generate_greedy_reference(model, prompt, 20)


def test_required_words_ignore_match_inside_longer_word():
    processor = RequiredWordsProcessor(Tokenizer(VOCABULARY), Sampling(words=["cat"]))
    logits = torch.zeros(1, EOS_TOKEN_ID + 1)
    for text, is_eos_allowed in (("a bobcat", False), (" and ", False), ("cat", True)):
        for token in text.encode():
            processor.update_state(token)
        assert processor.apply_bias(logits)[0, EOS_TOKEN_ID].isfinite() == is_eos_allowed
    assert processor.apply_bias(logits)[0, list(b"ch. ")].tolist() == [-torch.inf, -torch.inf, 0, 0]


def compute_probabilities(logits, config):
    probs, tokens = logits_to_probs(logits, config)
    if tokens is not None:
        probs = torch.zeros_like(logits).scatter(1, tokens, probs)
    return probs / probs.sum(dim=-1, keepdim=True)


@given(GENERATION_CONFIGS, st.integers(0, 10**6))
def test_logits_to_probs_matches_transformers(config, seed):
    torch.manual_seed(seed)
    logits, history = 3 * torch.randn(3, 300, dtype=torch.float64), torch.randint(300, (3, 40))
    hf_processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(config.repetition_penalty),
            transformers.TemperatureLogitsWarper(config.temperature),
            transformers.TopKLogitsWarper(config.top_k or 300),
            transformers.TopPLogitsWarper(config.top_p),
            transformers.MinPLogitsWarper(config.min_p),
        ]
    )
    seen_mask = torch.zeros(3, 300, dtype=torch.bool).scatter(1, history, True)
    actual = compute_probabilities(
        apply_repetition_penalty(logits, seen_mask, config.repetition_penalty), config
    )
    torch.testing.assert_close(actual, hf_processors(history, logits.clone()).softmax(dim=-1))


@given(GENERATION_CONFIGS, st.integers(0, 10**6))
def test_sample_frequencies_match_probabilities(config, seed):
    torch.manual_seed(seed)
    logits, count = 2 * torch.randn(1, 20), 2000
    uniform_samples = torch.arange(1, count + 1)[:, None] / count  # evenly spaced in (0, 1]
    frequencies = (
        sample(logits.expand(count, -1), config, uniform_samples)[:, 0].bincount(minlength=20)
        / count
    )
    expected = compute_probabilities(logits, config)[0]
    torch.testing.assert_close(frequencies, expected, atol=2 / count, rtol=0)
    assert not frequencies[expected == 0].any()


@pytest.mark.parametrize("temperature", [0, 1e-40, 2e-5])
def test_sample_is_greedy_near_zero_temperature(temperature):
    logits = torch.tensor([[1.0, 30.0, 2.0], [-4.0, -5.0, -3.0]])
    chosen = sample(logits, Sampling(temperature=temperature), torch.tensor([[1.0], [1e-9]]))
    assert chosen.tolist() == [[1], [2]]
