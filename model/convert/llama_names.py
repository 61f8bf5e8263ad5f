"""Llama's names for our settings and weights, for both import and export."""

from ..config import ModelConfig

# Each ModelConfig field's name in config.json.
CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn_width": "intermediate_size",
    "context_length": "max_position_embeddings",
    "tied_head": "tie_word_embeddings",
    "rope_base": "rope_theta",
    "norm_epsilon": "rms_norm_eps",
}
# The config.json values that our transformer implements. They are also Llama's defaults.
FIXED_CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
}
BLOCK_MODULE_NAMES = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "ffn_norm": ["post_attention_layernorm"],
    "ffn.w1": ["mlp.gate_proj"],
    "ffn.w2": ["mlp.down_proj"],
    "ffn.w3": ["mlp.up_proj"],
}
EMBEDDING_WEIGHT = "model.embed_tokens.weight"
HEAD_WEIGHT = "lm_head.weight"


def map_weight_names(config: ModelConfig) -> dict[str, list[str]]:
    """Map each of our weights to the Llama weights that are concatenated in it."""
    names = {"token_embedding.weight": [EMBEDDING_WEIGHT], "norm.weight": ["model.norm.weight"]}
    for layer in range(config.layers):
        for local_module, hf_modules in BLOCK_MODULE_NAMES.items():
            hf_names = [f"model.layers.{layer}.{module}.weight" for module in hf_modules]
            names[f"blocks.{layer}.{local_module}.weight"] = hf_names
    names[HEAD_WEIGHT] = [HEAD_WEIGHT]
    return names
