"""A decoder-only transformer: at each position, it computes a logit for every possible next token.

    tokens -> embedding -> [RMSNorm, attention, RMSNorm, SwiGLU] x layers -> RMSNorm -> LM head

Each token becomes a vector, the residual stream, and every block adds to it. Attention moves
information between tokens; the feed-forward network works on each token alone. No layer has a bias.

Shapes in the comments:
    B  batch size         C  hidden size (width)    H  attention heads
    T  sequence length    V  vocabulary size        D  head dimension, C / H
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .config import ModelConfig
from .kv_cache import KVCache

Rotation = tuple[Tensor, Tensor]  # the cosines and sines of RoPE's angles


class RMSNorm(nn.Module):
    """Scales each token's vector to a root mean square of 1, then by a learned weight.

    The residual stream grows as blocks add to it; normalizing keeps each layer's input scale fixed.
    """

    def __init__(self, width: int, epsilon: float = 1e-6) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        # Square in float32. The float16 maximum is 65,504, so even 256 squared would overflow.
        upcast = x.to(torch.promote_types(x.dtype, torch.float32))
        mean_square = (upcast * upcast).mean(dim=-1, keepdim=True)  # (B, T, 1)
        return (upcast * torch.rsqrt(mean_square + self.epsilon) * self.weight).to(x.dtype)


class RotaryEmbedding(nn.Module):
    """Rotary position embedding (RoPE): encodes a position by rotating the query and the key.

    Each pair of dimensions rotates at its own frequency. The dot product of two rotated vectors
    depends only on the difference of their angles, so attention sees the relative position of two
    tokens, wherever they are in the sequence. RoPE has no parameters.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        exponents = torch.arange(0, config.head_width, 2) / config.head_width
        inverse_frequencies = config.rope_base**-exponents  # (D/2,), in radians per position
        angles = torch.outer(torch.arange(config.context_length), inverse_frequencies)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, positions: Tensor) -> Rotation:
        indices = positions[:, :, None]  # an axis for the heads, which all use the same angles
        return self.cos[indices], self.sin[indices]  # (B, T, 1, D/2) each


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply RoPE: rotate each pair (a, b). A head's first half holds the a's, the rest the b's."""
    cos, sin = rotation
    a, b = x.chunk(2, dim=-1)
    # (a, b) -> (a cos - b sin, b cos + a sin). Two full-width products are faster than four halves.
    return (x * cos.tile(2) + torch.cat([-b, a], dim=-1) * sin.tile(2)).to(x.dtype)


def attention_weights(query: Tensor, key: Tensor) -> Tensor:
    """How much each of the last T tokens attends to each of all S tokens, (B, H, T, S).

    In training S is T. In generation the KV cache supplies earlier keys, so S is larger.
    """
    # Scaled dot product: how well each query matches each key. Without the division by sqrt(D),
    # the scores would grow with D and saturate the softmax, leaving one key all of the weight.
    scores = (query / query.shape[-1] ** 0.5) @ key.mT
    # The causal mask: -inf gives every later token a weight of 0, so no token sees its target.
    query_length, key_length = scores.shape[-2:]
    positions = torch.arange(key_length, device=scores.device)
    distance = positions[-query_length:, None] - positions  # (T, S): query minus key position
    scores += torch.where(distance < 0, -torch.inf, 0.0)
    return scores.softmax(dim=-1)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Scaled dot-product attention: each token's weighted mean of the values, (B, H, T, D)."""
    return attention_weights(query, key) @ value


class CausalSelfAttention(nn.Module):
    """Multi-head causal self-attention: each token reads from itself and the tokens before it.

    A token offers a key ("what I am") and a value ("what I pass on"), and asks a query ("what
    I look for"). Each head does so on its own, so heads can attend to different things.

    In grouped-query attention (GQA), several heads share a key and a value: a smaller KV cache.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads, self.kv_head_count = config.heads, config.kv_head_count
        self.attend = attend  # an attribute, so that you can replace it in one layer alone
        # The query, key and value projections, stacked: one large matmul is faster than three.
        stacked_heads = self.heads + 2 * self.kv_head_count
        self.qkv = nn.Linear(config.width, stacked_heads * config.head_width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, rotation: Rotation | None, cache: KVCache | None) -> Tensor:
        heads = [self.heads, self.kv_head_count, self.kv_head_count]
        stacked = self.qkv(x).unflatten(-1, (sum(heads), -1))
        query, key, value = stacked.split(heads, dim=2)  # (B, T, head count, D) each
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        # Put heads before tokens, (B, H, T, D): a batched matmul then handles each head apart.
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if cache is not None:  # in generation, the KV cache has the earlier tokens' keys and values
            key, value = cache.extend(self, key, value)
        if self.kv_head_count < self.heads:  # GQA: repeat each shared key and value for its group
            group = self.heads // self.kv_head_count
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        attention_output = self.attend(query, key, value)
        # Concatenate the heads, (B, T, C), and mix them in the output projection.
        return self.out(attention_output.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    """The feed-forward network (FFN, or MLP), where most of the parameters are.

    `w3`, the up projection, expands a token's vector into features. `w1`, the gate projection,
    decides how much of each feature passes. `w2`, the down projection, returns to the hidden size.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.width, config.ffn_width, bias=False)
        self.w2 = nn.Linear(config.ffn_width, config.width, bias=False)
        self.w3 = nn.Linear(config.width, config.ffn_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))  # (B, T, C) -> (B, T, FFN) -> (B, T, C)


class Block(nn.Module):
    """A pre-norm block: attention, then FFN. Residual connections carry gradients past both."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.width, config.norm_epsilon)
        self.attention = CausalSelfAttention(config)
        self.ffn_norm = RMSNorm(config.width, config.norm_epsilon)
        self.ffn = SwiGLU(config)
        self.attention_dropout = nn.Dropout(config.dropout)
        self.ffn_dropout = nn.Dropout(config.dropout)
        # Zero-initialize both output projections: each block starts as the identity, at any depth.
        nn.init.zeros_(self.attention.out.weight)
        nn.init.zeros_(self.ffn.w2.weight)

    def forward(self, x: Tensor, rotation: Rotation | None, cache: KVCache | None) -> Tensor:
        x = x + self.attention_dropout(self.attention(self.attention_norm(x), rotation, cache))
        return x + self.ffn_dropout(self.ffn(self.ffn_norm(x)))


class Transformer(nn.Module):
    """The language model: the embeddings, the stack of blocks, a final norm and the LM head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.recomputed_blocks = 0  # how many blocks use gradient checkpointing; see `forward`

        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.token_embedding.weight, std=0.5)
        # Attention by itself ignores token order, so the model needs a position embedding.
        if config.positions == "rope":
            self.rotary = RotaryEmbedding(config)
        else:
            self.position_embedding = nn.Embedding(config.context_length, config.width)
            nn.init.normal_(self.position_embedding.weight, std=0.1)
        self.dropout = nn.Dropout(config.dropout)

        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_epsilon)
        # The LM head has a row for each token ID. At zero, it predicts the uniform distribution.
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        nn.init.zeros_(self.lm_head.weight)
        if config.tied_head:  # weight tying: the embedding matrix is also the LM head
            self.lm_head.weight = self.token_embedding.weight
            # An embedding cannot start at zero, so the final norm's weight does, to equal effect.
            nn.init.zeros_(self.norm.weight)

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        """Token IDs (B, T) -> logits (B, T, V): the next token's unnormalized log-probabilities.

        With a KV cache, `tokens` continue the sequence that the cache already holds.
        """
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]  # (1, T)
        if cache is not None:
            positions = cache.advance(positions)

        x = self.token_embedding(tokens)  # (B, T, C)
        rotation = None
        if self.config.positions == "rope":
            rotation = self.rotary(positions)
        else:
            x = x + self.position_embedding(positions)
        x = self.dropout(x)

        for index, block in enumerate(self.blocks):
            if index < self.recomputed_blocks and torch.is_grad_enabled():
                # Gradient checkpointing (activation checkpointing): discard the block's activations
                # and recompute them in the backward pass. More time, less memory, same gradients.
                x = checkpoint(block, x, rotation, None, use_reentrant=False)
            else:
                x = block(x, rotation, cache)
        return self.lm_head(self.norm(x))
