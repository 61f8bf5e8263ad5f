import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from model.config import ModelConfig
from model.factory import build_model
from model.kv_cache import KVCache
from model.transformer import RMSNorm, attend
from tests.support import SMALL_CONFIG, build_random_model

POSITIONS = pytest.mark.parametrize("positions", ["learned", "rope"])
SMOLLM_OVERRIDES = {
    "heads": 4,
    "kv_heads": 2,
    "tied_head": True,
    "rope_base": 1e5,
    "norm_epsilon": 1e-2,
}


@pytest.mark.parametrize(("positions", "count"), [("learned", 190_853_376), ("rope", 190_460_160)])
def test_default_config_parameter_count(positions, count):
    with torch.device("meta"):
        model = build_model(ModelConfig(positions=positions))
    assert sum(weight.numel() for weight in model.parameters()) == count


def as_llama(model):
    config = model.config
    llama = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.width,
            intermediate_size=config.ffn_width,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            num_key_value_heads=config.kv_head_count,
            rms_norm_eps=config.norm_epsilon,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_base},
        )
    )
    llama.model.embed_tokens.weight = model.token_embedding.weight
    llama.model.norm.weight, llama.lm_head.weight = model.norm.weight, model.lm_head.weight
    for hf_layer, block in zip(llama.model.layers, model.blocks, strict=True):
        attention, mlp = hf_layer.self_attn, hf_layer.mlp
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        row_counts = [layer.out_features for layer in projections]
        for layer, weight in zip(
            projections, block.attention.qkv.weight.split(row_counts), strict=True
        ):
            layer.weight.data = weight
        attention.o_proj = block.attention.out
        mlp.gate_proj, mlp.down_proj, mlp.up_proj = block.ffn.w1, block.ffn.w2, block.ffn.w3
        hf_layer.input_layernorm.weight = block.attention_norm.weight
        hf_layer.post_attention_layernorm.weight = block.ffn_norm.weight
    return llama


@POSITIONS
@pytest.mark.parametrize("length", [32, 520])
@pytest.mark.parametrize("overrides", [{}, SMOLLM_OVERRIDES])
def test_transformer_matches_hf_llama(positions, length, overrides):
    model = build_random_model(positions=positions, context_length=length, **overrides)
    tokens = torch.randint(200, (2, length))
    if positions == "rope":
        expected = as_llama(model)(tokens).logits
    else:  # at position 0 Llama's RoPE does nothing, so only the learned embedding encodes position
        embedded = model.token_embedding(tokens) + model.position_embedding.weight
        zero_positions = {"position_ids": tokens * 0, "attention_mask": torch.ones_like(tokens)}
        expected = as_llama(model)(inputs_embeds=embedded, **zero_positions).logits
    torch.testing.assert_close(model(tokens), expected, atol=2e-4, rtol=0)


def test_attend_matches_torch_sdpa():
    query, key, value = torch.randn(3, 2, 4, 9, 8)
    expected = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    torch.testing.assert_close(attend(query, key, value), expected)


@POSITIONS
def test_attention_is_causal(positions):
    model, tokens = build_random_model(positions=positions), torch.randint(200, (1, 32))
    original_logits = model(tokens)
    for index in (1, 17, 31):
        changed = tokens.clone()
        changed[0, index] += 1
        differences = (model(changed) - original_logits).abs().amax(dim=-1)[0]
        assert not differences[:index].any()
        assert differences[index:].all()


@POSITIONS
@pytest.mark.parametrize("overrides", [{}, SMOLLM_OVERRIDES])
def test_kv_cache_matches_uncached_logits(positions, overrides):
    model = build_random_model(positions=positions, **overrides)
    tokens = torch.randint(200, (3, 32))
    cache = KVCache()
    with torch.no_grad():
        chunk_logits = [model(chunk, cache) for chunk in tokens.split([7, 1, 1, 12, 1, 10], dim=1)]
        torch.testing.assert_close(torch.cat(chunk_logits, dim=1), model(tokens), atol=1e-4, rtol=0)


@POSITIONS
def test_gradient_checkpointing_keeps_gradients_and_saves_fewer_tensors(positions):
    model, tokens = build_random_model(positions=positions), torch.randint(200, (2, 32))

    def compute_gradients(block_count):
        model.recomputed_blocks, saved_tensors = block_count, []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved_tensors.append(x) or x, lambda x: x
        ):
            loss = model(tokens).square().mean()
        return torch.autograd.grad(loss, list(model.parameters())), len(saved_tensors)

    (baseline_gradients, baseline_saved_count) = compute_gradients(0)
    (checkpointed_gradients, checkpointed_saved_count) = compute_gradients(2)
    assert all(gradient.any() for gradient in baseline_gradients)
    torch.testing.assert_close(checkpointed_gradients, baseline_gradients, atol=0, rtol=0)
    assert checkpointed_saved_count < baseline_saved_count / 2


def test_rms_norm_does_not_overflow_in_float16():
    x = torch.randn(4, 16) * 3000
    torch.testing.assert_close(
        RMSNorm(16)(x.half()), F.rms_norm(x, (16,)).half(), atol=3e-3, rtol=0
    )


def test_dropout_applies_only_in_training():
    model, tokens = build_random_model(dropout=0.5), torch.randint(200, (2, 32))
    assert not torch.allclose(model(tokens), build_random_model()(tokens), atol=0.1)
    torch.testing.assert_close(model.eval()(tokens), build_random_model()(tokens))


def test_tied_head_starts_uniform_and_trains():
    model, tokens = build_model(replace(SMALL_CONFIG, **SMOLLM_OVERRIDES)), torch.arange(33)
    matrix_parameter_count = sum(
        weight.numel() for weight in model.blocks.parameters() if weight.ndim == 2
    )
    assert model.config.block_parameter_count == matrix_parameter_count
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.02), []
    for _ in range(30):
        losses.append(F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[0].item() == pytest.approx(math.log(SMALL_CONFIG.vocab_size))
    assert losses[-1] < 1 and model.lm_head.weight is model.token_embedding.weight


@pytest.mark.parametrize(
    "overrides",
    [
        {"kind": "llama"},
        {"positions": "alibi"},
        {"layers": 1.5},
        {"heads": True},
        {"kv_heads": 5},
        {"kv_heads": -1},
        {"tied_head": "no"},
        {"tied_head": True, "kind": "bigram"},
        {"dropout": 1},
        {"rope_base": float("nan")},
        {"norm_epsilon": 0},
        {"norm_epsilon": "small"},
    ],
)
def test_model_config_rejects_invalid_field_by_name(overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        ModelConfig(**overrides)
