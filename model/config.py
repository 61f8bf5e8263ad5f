"""The model configuration. This module does not import torch, so `--help` can read it instantly."""

from dataclasses import dataclass, fields

from . import UserError

DEVICES = ("auto", "cuda", "mps", "cpu")
DTYPES = ("float32", "bfloat16", "float16")
MAX_VALUES = {
    "vocab_size": 65_536,
    "width": 16_384,
    "layers": 256,
    "heads": 256,
    "kv_heads": 256,
    "ffn_width": 65_536,
    "context_length": 32_768,
}
RANGES = {"dropout": (0, 0.99), "rope_base": (1, 1e12), "norm_epsilon": (1e-20, 1)}
CHOICES = {"kind": ("transformer", "bigram"), "positions": ("learned", "rope")}


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are the 190M model. A comment starts with the field's name in `transformers`."""

    kind: str = "transformer"  # model_type: "transformer" or "bigram"
    vocab_size: int = 50_257  # GPT-2's vocabulary; the last ID is the end-of-sequence (EOS) token
    width: int = 768  # hidden_size: the dimension of the embeddings and the residual stream
    layers: int = 12  # num_hidden_layers
    heads: int = 12  # num_attention_heads
    ffn_width: int = 3072  # intermediate_size of the feed-forward network
    context_length: int = 512  # max_position_embeddings: the longest sequence, in tokens
    positions: str = "learned"  # position_embedding_type: "learned" or "rope"
    dropout: float = 0.0  # dropout probability for the embeddings and the residual branches
    kv_heads: int = 0  # num_key_value_heads, for grouped-query attention; 0 means `heads`
    tied_head: bool = False  # tie_word_embeddings: the LM head shares the embedding matrix
    rope_base: float = 10_000.0  # rope_theta: the longest wavelength is about 2 pi times this
    norm_epsilon: float = 1e-6  # rms_norm_eps: prevents division by zero in RMSNorm

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if requirement := get_unmet_requirement(field.name, value):
                raise UserError(f"{field.name} is {value!r}. Use {requirement}.")
        multiple = self.heads
        if self.positions == "rope":  # RoPE rotates pairs, so the head dimension must be even
            multiple *= 2
        if self.kind != "bigram" and self.width % multiple:
            raise UserError(
                f"--width {self.width} does not divide into {self.heads} heads with "
                f"{self.positions} positions. Use a multiple of {multiple}, or change --heads."
            )
        if self.kind == "bigram" and self.tied_head:
            raise UserError(
                "tied_head=True is not supported with kind='bigram': the logit matrix would be "
                "symmetric. Set tied_head=False."
            )
        if self.heads % self.kv_head_count:
            raise UserError(f"kv_heads is {self.kv_heads}. Use a divisor of heads, {self.heads}.")

    @property
    def head_width(self) -> int:
        """head_dim: the dimension of one attention head."""
        return self.width // self.heads

    @property
    def kv_head_count(self) -> int:
        """The number of key heads, which is also the number of value heads."""
        return self.kv_heads or self.heads

    @property
    def block_parameter_count(self) -> int:
        """The parameters in the matrices of all blocks: four for attention, three for SwiGLU."""
        attention_width = 2 * (self.heads + self.kv_head_count) * self.head_width
        return self.layers * self.width * (attention_width + 3 * self.ffn_width)


def get_unmet_requirement(name: str, value: object) -> str | None:
    """Return what the field `name` requires, or None if `value` is valid."""
    if name in MAX_VALUES:
        min_count = 0 if name in ("layers", "kv_heads") else 1
        if type(value) is not int or not min_count <= value <= MAX_VALUES[name]:
            return f"a whole number from {min_count} to {MAX_VALUES[name]:,}"
    if name in RANGES:
        minimum, maximum = RANGES[name]
        if not isinstance(value, int | float) or not minimum <= value <= maximum:
            return f"a number from {minimum:g} to {maximum:g}"
    if name in CHOICES and value not in CHOICES[name]:
        return " or ".join(CHOICES[name])
    if name == "tied_head" and not isinstance(value, bool):
        return "true or false"
    return None


PRESETS = {
    "microlm": ModelConfig(),
    "small": ModelConfig(width=384, layers=6, heads=6, ffn_width=1024, positions="rope"),
    "tiny": ModelConfig(
        width=192, layers=4, heads=3, ffn_width=512, context_length=256, positions="rope"
    ),
}
