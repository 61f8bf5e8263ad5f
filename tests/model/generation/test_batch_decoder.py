from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from model.fast.fused_model import FusedModel
from model.generation import batch_decoder
from model.generation.batch_decoder import BatchDecoder
from model.generation.sequence import SequenceState
from model.sampling import generate
from model.settings import Sampling
from model.tokenizer import Tokenizer
from tests.model.test_transformer import as_llama
from tests.support import EOS_TOKEN_ID, VOCABULARY, build_random_model, generate_greedy_reference

PROMPTS = st.lists(st.lists(st.integers(0, EOS_TOKEN_ID - 1), max_size=20), min_size=1, max_size=5)
TOKENIZER = Tokenizer(VOCABULARY)


def build_counting_fused_model(model):
    """Return a FusedModel that records the number of tokens in each forward pass."""
    fused_model = FusedModel(model.config, model.state_dict())
    fused_model.token_counts = []
    compute_hidden_states = fused_model.compute_hidden_states

    def count_tokens(tokens, *args):
        fused_model.token_counts.append(tokens.numel())
        return compute_hidden_states(tokens, *args)

    fused_model.compute_hidden_states = count_tokens
    return fused_model


def decode_batch(model, prompts, config, steps_per_sync=1, seeds=None, decoder=None):
    decoder = decoder or BatchDecoder(model, TOKENIZER, len(prompts))
    decoder.steps_per_sync = steps_per_sync
    completions = {
        SequenceState([EOS_TOKEN_ID, *prompt], Random(seed), TOKENIZER, config): []
        for prompt, seed in zip(prompts, seeds or range(len(prompts)), strict=True)
    }
    for sequence, token in decoder.generate(list(completions), config):
        sequence.append_token(token)
        completions[sequence].append(token)
    return list(completions.values())


def build_eos_biased_model(**changes):
    model = build_random_model(**changes)
    model.lm_head.weight.data[EOS_TOKEN_ID] *= 2.5
    return model


@pytest.mark.parametrize("positions", ["learned", "rope"])
@given(PROMPTS, st.sampled_from([1, 5]), st.sampled_from([0, 2]))
def test_batch_decoder_matches_reference_past_context(positions, prompts, steps_per_sync, kv_heads):
    model = build_eos_biased_model(
        positions=positions, context_length=12, layers=1, heads=4, kv_heads=kv_heads
    )
    completions = decode_batch(
        build_counting_fused_model(model), prompts, Sampling(25, temperature=0), steps_per_sync
    )
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = generate_greedy_reference(model, [EOS_TOKEN_ID, *prompt], 25)
        assert completion == expected[: (expected + [EOS_TOKEN_ID]).index(EOS_TOKEN_ID) + 1]


@pytest.mark.parametrize("words", [(), ("the", "zip")])
def test_sampled_tokens_are_independent_of_batch_and_match_generate(words):
    model = build_eos_biased_model()
    config = Sampling(80, temperature=1, repetition_penalty=1.3, words=words)
    prompts = [[5] * length for length in range(0, 40, 5)]
    batched_completions = decode_batch(
        build_counting_fused_model(model), prompts, config, steps_per_sync=4
    )
    assert len(set(map(len, batched_completions))) > 3 or words
    for seed, (prompt, completion) in enumerate(zip(prompts, batched_completions, strict=True)):
        assert [completion] == decode_batch(
            build_counting_fused_model(model), [prompt], config, seeds=[seed]
        )
        assert completion == list(
            generate(model, TOKENIZER, [EOS_TOKEN_ID, *prompt], config, Random(seed))
        )


def test_repetition_penalty_matches_transformers():
    model, prompt = build_random_model(positions="rope"), [4, 9, 200]
    hf_options = {"max_new_tokens": 25, "do_sample": False, "eos_token_id": None}
    hf_tokens = as_llama(model).generate(
        torch.tensor([[EOS_TOKEN_ID, *prompt]]), repetition_penalty=3.0, **hf_options
    )
    (tokens,) = decode_batch(
        build_counting_fused_model(model), [prompt], Sampling(25, 0, repetition_penalty=3.0)
    )
    assert (
        tokens
        == hf_tokens[0, 4:].tolist()
        != generate_greedy_reference(model, [EOS_TOKEN_ID, *prompt], 25)
    )


def test_batch_decoder_processes_each_token_less_than_twice():
    model = build_counting_fused_model(build_random_model())
    (completion,) = decode_batch(model, [[]], Sampling(max_tokens=300, stop_at_end=False))
    assert len(completion) == 300
    assert 300 < sum(model.token_counts) < 2 * 300


def test_prefill_is_chunked_and_cache_grows(monkeypatch):
    monkeypatch.setattr(batch_decoder, "PREFILL_CHUNK_TOKENS", 50)
    model = build_random_model(positions="rope", context_length=8192)
    fused_model = build_counting_fused_model(model)
    prompts = [torch.randint(200, (length,)).tolist() for length in (120, 9)]
    decoder = BatchDecoder(fused_model, TOKENIZER, 2)
    completions = decode_batch(
        fused_model, prompts, Sampling(20, 0, stop_at_end=False), decoder=decoder
    )
    assert completions == [
        generate_greedy_reference(model, [EOS_TOKEN_ID, *prompt], 20) for prompt in prompts
    ]
    assert max(fused_model.token_counts) == 50 and len(decoder.cache.positions) == 256


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12), st.booleans()), max_size=5))
def test_prefix_cache_is_reused_and_survives_interrupt(turns):
    model = build_random_model(positions="rope", layers=1)
    greedy_config = Sampling(4, 0, stop_at_end=False)
    fused_model, history = build_counting_fused_model(model), []
    decoder = BatchDecoder(fused_model, TOKENIZER, 1)
    for retained_count, added_count, interrupted in turns:
        is_continued = len(history) <= retained_count and len(history) + added_count < 27
        history = history[:retained_count] + [retained_count + turn for turn in range(added_count)]
        if interrupted:
            sequence = SequenceState(
                [EOS_TOKEN_ID, 7, *history], Random(), TOKENIZER, greedy_config
            )
            next(decoder.generate([sequence], greedy_config))
        fused_model.token_counts.clear()
        (reply,) = decode_batch(fused_model, [history], greedy_config, decoder=decoder)
        assert reply == generate_greedy_reference(model, [EOS_TOKEN_ID, *history], 4)
        if is_continued and not interrupted:
            assert sum(fused_model.token_counts) <= added_count + 4
        history += reply
