"""Decoding through CUDA graphs. Without a GPU, these tests run on the fake CUDA device."""

import pytest
import torch

from model.checkpoint import Checkpoint
from model.generation import batch_decoder
from model.generation.engine import EagerEngine
from model.settings import Sampling
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.model.fast.test_optimize import Experts
from tests.support import (
    EOS_TOKEN_ID,
    VOCABULARY,
    build_random_model,
    generate_greedy_reference,
    save_model,
)

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("positions", ["learned", "rope"])
def test_cuda_decoding_matches_reference(tmp_path, positions, plain):
    model = build_random_model(positions=positions, context_length=132, layers=1)
    generator = Storyteller.load(
        save_model(model, tmp_path / "m.pt"), "cuda", "float32", plain=plain
    )
    assert generator.notes == []
    prompts = ["", "Ann met", "x" * 120]  # the last outgrows the first cache, and then the context
    for stop_at_end in (False, True, True):  # the last time reuses the graphs
        greedy_config = Sampling(max_tokens=20, temperature=0, stop_at_end=stop_at_end)
        for prompt, completion in zip(
            prompts, generator.stories(prompts, greedy_config), strict=True
        ):
            expected = generate_greedy_reference(model, generator.encode(prompt), 20)
            if stop_at_end and EOS_TOKEN_ID in expected:
                expected = expected[: expected.index(EOS_TOKEN_ID)]
            assert completion.tokens == expected
    assert plain or generator.get_engine().decoder.graphs


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 30}, {"words": ["the", "zip"]}])
def test_cuda_graph_sampling_matches_cpu(tmp_path, options):
    path = save_model(build_random_model(), tmp_path / "m.pt")
    config = Sampling(16, top_p=0.9, min_p=0.02, repetition_penalty=1.3, **options)
    tokens = {}
    for device in ("cpu", "cuda"):
        completions = Storyteller.load(path, device, "float32").stories([""] * 4, config, 1)
        tokens[device] = [completion.tokens for completion in completions]
    assert tokens["cpu"] == tokens["cuda"]


@pytest.mark.parametrize("positions", ["learned", "rope"])
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "float16"}, {}])
def test_cuda_low_precision_logits_are_close(tmp_path, options, positions):
    model, tokens = build_random_model(positions=positions), torch.randint(200, (32,)).tolist()
    expected = model(torch.tensor([tokens]))[0, -1]
    generator = Storyteller.load(save_model(model, tmp_path / "m.pt"), "cuda", **options)
    assert len(generator.notes) == ("quantize" in options)  # int8 is ignored on a GPU
    assert (generator.get_engine().compute_next_logits(tokens).cpu() - expected).abs().mean() < 0.1
    assert generator.tell("Ann", 1, max_tokens=9) == generator.tell("Ann", 1, max_tokens=9)


def test_mixture_of_experts_runs_without_cuda_graph():
    model, greedy_config = build_random_model(layers=1).eval(), Sampling(9, 0, stop_at_end=False)
    model.blocks[0].ffn = Experts(model.config)
    generator = Storyteller.load(Checkpoint(model, Tokenizer(VOCABULARY)), "cuda")
    (completion,) = generator.stories(["Ann"], greedy_config)
    assert completion.tokens == generate_greedy_reference(model, generator.encode("Ann"), 9)
    engine = generator.get_engine()
    assert isinstance(engine, EagerEngine) and engine.verifier.uses_cache


def test_interrupt_during_graph_capture_leaves_gpu_usable(tmp_path, monkeypatch):
    path, sample = save_model(build_random_model(), tmp_path / "m.pt"), batch_decoder.sample

    def interrupt_capture(*arguments):
        if torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        return sample(*arguments)

    generator = Storyteller.load(path, "cuda", "float32")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batch_decoder, "sample", interrupt_capture)
        generator.tell("Ann")
    torch.cuda.synchronize()
    expected = Storyteller.load(path, "cpu", "float32").tell("Ann", temperature=0, max_tokens=9)
    assert generator.tell("Ann", temperature=0, max_tokens=9) == expected
