import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from model import load, save
from model.checkpoint import Checkpoint
from model.explain import attention_maps
from model.fast import fused_model
from model.generation.sequence import SequenceState
from model.settings import Sampling
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.support import (
    EOS_TOKEN_ID,
    VOCABULARY,
    build_random_model,
    generate_greedy_reference,
    save_model,
)

BYTE_VOCABULARY = json.dumps(
    json.loads(VOCABULARY) | {"tokens": json.loads(VOCABULARY)["tokens"][:256]}
)


def test_storyteller_runs_given_model_as_written():
    model = build_random_model()
    rng_state = torch.get_rng_state()
    generator = Storyteller(model, Tokenizer(VOCABULARY))
    (completion,) = generator.stories(["Ann"], Sampling(70, 0, stop_at_end=False))
    assert completion.tokens == generate_greedy_reference(model, [EOS_TOKEN_ID, *b"Ann"], 70)
    assert generator.model is model and generator.notes == []
    assert torch.equal(torch.get_rng_state(), rng_state)  # dropout in training uses this generator


def test_stories_are_batched_within_bounds_and_reproducible(trained, monkeypatch):
    generator, config = Storyteller.load(trained, "cpu", "float32"), Sampling(40)
    first_result = [completion.text for completion in generator.stories([""] * 140, config, seed=3)]
    assert generator.get_engine().decoder.batch_size == 140 - 128
    monkeypatch.setattr(fused_model, "MAX_CACHE_BYTES", 9 * 32 * 2 * 2 * 32 * 4)  # nine contexts
    assert [
        completion.text for completion in generator.stories([""] * 140, config, seed=3)
    ] == first_result
    assert [
        completion.text for completion in generator.stories([""] * 140, config, seed=4)
    ] != first_result
    assert len(set(first_result)) > 8 and generator.get_engine().decoder.batch_size <= 9
    plain = Storyteller.load(trained, "cpu", plain=True)
    assert [
        completion.text for completion in plain.stories([""] * 10, config, seed=3)
    ] == first_result[:10]


def test_trailing_space_in_prompt_is_stripped(trained):
    generator = Storyteller.load(trained / "best.pt", "cpu")
    assert generator.tell("Bob met ", seed=1) == generator.tell("Bob met", seed=1)
    assert generator.tell("Bob met ", temperature=0).startswith("Bob met a ")
    with pytest.raises(ValueError, match="limit"):
        generator.tell("x" * 100_001)


def test_byte_vocabulary_keeps_trailing_space():
    generator = Storyteller(build_random_model(vocab_size=257), Tokenizer(BYTE_VOCABULARY))
    assert generator.encode("to be ") == [256, *b"to be "]
    assert generator.tell("to be ", max_tokens=0) == "to be "


def test_single_document_model_gets_no_eos_prefix(tmp_path):
    model, text = build_random_model(), torch.tensor([list(b"one long book,\nand no end to it")])
    model.lm_head.weight.data.zero_()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(text[:, :-1])[0], text[0, 1:]).backward()
        optimizer.step()
    save(tmp_path / "m.pt", model, Tokenizer(VOCABULARY), has_endings=False)
    save(tmp_path / "again.pt", *load(tmp_path / "m.pt"))
    format_2_contents = torch.load(tmp_path / "m.pt") | {"microlm_format": 2, "fingerprint": []}
    del format_2_contents["has_endings"]
    torch.save(format_2_contents, tmp_path / "old.pt")
    assert not Storyteller.load(tmp_path / "old.pt", "cpu").metadata.has_endings
    assert not Storyteller(*load(tmp_path / "m.pt")).metadata.has_endings
    generator = Storyteller.load(tmp_path / "again.pt", "cpu")
    assert generator.encode("one") == list(b"one")
    assert generator.encode("") == list(b"\n")
    assert generator.tell("one", temperature=0, max_tokens=10) == "one long book"


@pytest.mark.parametrize("plain", [False, True])
def test_required_words_appear_and_completion_ends(trained, plain):
    generator, words = Storyteller.load(trained, "cpu", plain=plain), ["hen", "Di"]

    def has_words(completion):
        return all(re.search(rf"\b{word}\b", completion.text) for word in words)

    completions = list(generator.stories([""] * 10, Sampling(300, words=words), seed=0))
    assert all(has_words(completion) and completion.ended for completion in completions)
    assert not all(map(has_words, generator.stories([""] * 10, Sampling(300), seed=0)))


@pytest.mark.parametrize("word", ["Zanzibar", "ice cream", "кот", "龙", "$5"])
def test_required_word_unseen_in_training_appears(trained, word):
    assert word in Storyteller.load(trained, "cpu").tell(words=[word], seed=0, max_tokens=200)


@pytest.mark.parametrize("words", ["cat", [" "], ["x" * 101], ["a"] * 101])
def test_sampling_rejects_invalid_words(words):
    with pytest.raises(ValueError, match="words"):
        Sampling(words=words)


@pytest.mark.parametrize(
    "options", [{"quantize": "int4"}, {"dtype": "half"}, {"quantize": "int8", "plain": True}]
)
def test_load_rejects_invalid_options(trained, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Storyteller.load(trained, **options)


def test_dropout_is_disabled_without_changing_model_mode():
    model = build_random_model(dropout=0.5).train()
    generator = Storyteller(model, Tokenizer(VOCABULARY))
    (completion,) = generator.stories(["Ann"], Sampling(40, 0, stop_at_end=False))
    assert all(layer.training for layer in model.modules()) and generator.notes == []
    assert completion.tokens == generate_greedy_reference(model.eval(), [EOS_TOKEN_ID, *b"Ann"], 40)


def test_model_property_changes_affect_later_completions(tmp_path):
    original = build_random_model(layers=3).eval()
    greedy_config = Sampling(20, 0, stop_at_end=False)
    generator = Storyteller.load(save_model(original, tmp_path / "m.pt"), "cpu", "float32")

    def assert_same_completion():
        (completion,) = generator.stories(["Ann"], greedy_config)
        assert completion.tokens == generate_greedy_reference(original, [EOS_TOKEN_ID, *b"Ann"], 20)
        return completion.text

    first_result = assert_same_completion()
    for model in (generator.model, original):
        model.blocks[1].ffn.w2.weight.data.zero_()
    ablated = assert_same_completion()
    assert ablated != first_result and generator.notes == []

    recorded_outputs = [], []
    for model, outputs in zip((generator.model, original), recorded_outputs, strict=True):
        for block in model.blocks:
            block.register_forward_hook(lambda _, __, out, outputs=outputs: outputs.append(out))
        model(torch.tensor([[1, 2, 3]]))
    torch.testing.assert_close(*recorded_outputs)
    torch.testing.assert_close(
        *(attention_maps(candidate, [1, 2, 3]) for candidate in (generator.model, original))
    )
    for model in (generator.model, original):
        model.blocks[0].attention.register_forward_hook(lambda _, __, out: -out)
    assert assert_same_completion() != ablated


STOP_STRINGS = st.text("ath “", min_size=1, max_size=3)


@given(st.text("ath “", max_size=20), st.lists(STOP_STRINGS, max_size=3))
def test_sequence_state_ends_before_stop_string_and_never_streams_it(text, stop):
    tokenizer = Tokenizer(VOCABULARY)
    sequence = SequenceState([], None, tokenizer, Sampling(stop=stop))
    streamed, tokens = "", tokenizer.encode(text)
    expected = text
    for count, token in enumerate(tokens, start=1):
        streamed += sequence.append_token(token)
        decoded = tokenizer.decode(tokens[:count])
        assert sequence.is_finished == any(stop_string in decoded for stop_string in stop)
        if sequence.is_finished:
            expected = decoded[
                : min(decoded.index(stop_string) for stop_string in stop if stop_string in decoded)
            ]
            break
    assert streamed + sequence.pending_text == sequence.text + sequence.pending_text == expected
    assert tokenizer.decode(sequence.tokens).startswith(expected)
    assert not sequence.tokens or len(tokenizer.decode(sequence.tokens[:-1])) < len(expected)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("stop", ["i,” s", ". never"])
def test_stories_end_before_stop_string(trained, plain, stop):
    generator, streamed = Storyteller.load(trained, "cpu", "float32", plain=plain), []
    full_completions = list(generator.stories([""] * 5, Sampling(60), seed=1))
    stopped_completions = list(
        generator.stories([""] * 5, Sampling(60, stop=[stop]), 1, streamed.append)
    )
    assert [completion.text for completion in stopped_completions] == [
        completion.text.split(stop)[0] for completion in full_completions
    ]
    assert any(stop in completion.text for completion in full_completions) == (stop != ". never")
    assert "".join(streamed) == stopped_completions[0].text


@pytest.mark.parametrize("stop", ["end", [""], ["x" * 1001]])
def test_sampling_rejects_invalid_stop(stop):
    with pytest.raises(ValueError, match="stop"):
        Sampling(stop=stop)


@pytest.mark.parametrize("true_flag", [None, "has_endings", "chats", "published"])
def test_storyteller_ignores_eos_only_for_single_document_model(trained, true_flag):
    metadata = {name: name == true_flag for name in ("has_endings", "chats", "published")}
    (completion,) = Storyteller(*load(trained), **metadata).stories(["Bob met"], Sampling(60, 0))
    assert (completion.ended, len(completion.tokens) == 60) == (
        true_flag is not None,
        true_flag is None,
    )


def build_generator(engine_name, model, vocabulary=VOCABULARY):
    if engine_name == "verified":  # a hook that changes nothing makes the model count as modified
        model.norm.register_forward_hook(lambda *_: None)
    checkpoint = Checkpoint(model.eval(), Tokenizer(vocabulary))
    return Storyteller.load(checkpoint, "cpu", "float32", plain=engine_name == "plain")


@pytest.mark.parametrize("engine_name", ["fused", "plain", "verified"])
def test_generation_stops_at_every_eos_id(engine_name):
    model = build_random_model()
    reference = generate_greedy_reference(model, [EOS_TOKEN_ID, *b"Ann"], 9)
    second_eos_id = reference[4]
    eos_keys = {
        "special": {"<|endoftext|>": EOS_TOKEN_ID, "<|eot|>": second_eos_id},
        "eos_token_ids": [EOS_TOKEN_ID, second_eos_id],
    }
    generator = build_generator(engine_name, model, json.dumps(json.loads(VOCABULARY) | eos_keys))

    (completion,) = generator.stories(["Ann"], Sampling(9, 0))
    assert completion.ended and completion.tokens == reference[: reference.index(second_eos_id)]
    (completion,) = generator.stories(["Ann"], Sampling(9, 0, stop_at_end=False))
    assert completion.tokens == reference
    (completion,) = generator.stories(["Ann"], Sampling(200, 0, words=["zip"]))
    assert "zip" in completion.text


@pytest.mark.parametrize("engine_name", ["fused", "plain", "verified"])
def test_stories_use_given_truncation_for_prompt_and_completion(engine_name):
    def keep_prefix(tokens, context_length):
        return tokens[:] if len(tokens) <= context_length else tokens[:5] + tokens[-20:]

    model, prompts = build_random_model(), [list(range(40)), [7, 8, 9]]
    generator = build_generator(engine_name, model)
    config = Sampling(45, 0, stop_at_end=False)
    for batch in (prompts, prompts[:1]):  # a single prompt uses the prefix cache
        completions = generator.stories(batch, config, truncate=keep_prefix)
        for window, completion in zip(batch, completions, strict=True):
            expected = []
            for _ in range(45):
                window = keep_prefix(window, 32)
                expected.append(int(model(torch.tensor([window]))[0, -1].argmax()))
                window.append(expected[-1])
            assert completion.tokens == expected
