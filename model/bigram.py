"""The bigram baseline: it predicts the next token from the current token alone."""

from torch import Tensor, nn

from .config import ModelConfig
from .kv_cache import KVCache


class Bigram(nn.Module):
    """A V x V logit matrix would have 2.5 billion entries, so it is a low-rank factorization."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        nn.init.normal_(self.token_embedding.weight, std=0.5)
        nn.init.zeros_(self.lm_head.weight)

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        """(B, T) -> logits (B, T, V). Earlier tokens have no effect, so `cache` is unused."""
        return self.lm_head(self.dropout(self.token_embedding(tokens)))
