"""`--words`: a logit bias that steers a sequence to contain the required words."""

import re
import unicodedata
from functools import lru_cache

import torch
from torch import Tensor

from ..settings import Sampling
from ..tokenizer import IncrementalDecoder, Tokenizer

INITIAL_BIAS = 3.0
BIAS_PER_TOKEN = 0.04  # added for each token since the last required word
TOKEN_LIMIT_SLOPE = 6  # near the token limit, the slope is this * missing words / remaining tokens
SPACE_TOKEN_MIN_BIAS = 15  # a lone space token is biased only once the bias exceeds this
FORCED_TOKEN_BIAS = 1e5  # selects a token at any temperature


class RequiredWordsProcessor:
    """Steers one sequence to the words in `config.words`.

    A missing word's first token gets a bias that grows until the word appears, so it appears where
    it is most probable. Its other tokens are then forced. EOS is banned while a word is missing.
    """

    def __init__(self, tokenizer: Tokenizer, config: Sampling) -> None:
        self.tokenizer = tokenizer
        self.decoder = IncrementalDecoder(tokenizer)
        self.text = ""
        self.missing_words = {word.strip(): self.encode_word(word.strip()) for word in config.words}
        self.remaining_tokens = config.max_tokens
        self.tokens_since_word = 0
        self.is_at_word_end = False
        self.forced_tokens: list[int] = []  # the rest of the word that is being generated

    def get_bias(self) -> float:
        limit_slope = TOKEN_LIMIT_SLOPE * len(self.missing_words) / max(1, self.remaining_tokens)
        return INITIAL_BIAS + max(BIAS_PER_TOKEN, limit_slope) * self.tokens_since_word

    def encode_word(self, word: str) -> list[int]:
        return self.tokenizer.encode_ordinary(f" {word}" if is_space_delimited(word) else word)

    def get_start_tokens(self) -> dict[int, list[int]]:
        """Map each token that could start a missing word here to the tokens that complete it."""
        start_tokens = {}
        for tokens in self.missing_words.values():
            # Biasing a lone space would split other words, so wait for the model to generate one.
            if self.tokenizer.pieces[tokens[0]] == b" ":
                if self.text.endswith(" "):
                    tokens = tokens[1:]
                elif self.get_bias() <= SPACE_TOKEN_MIN_BIAS:
                    continue
            if tokens:
                start_tokens[tokens[0]] = tokens[1:]
        return start_tokens

    def apply_bias(self, logits: Tensor) -> Tensor:
        """Return `logits` (1, V) with the bias added."""
        if self.is_at_word_end:  # "cat" must not become "catch"
            letter_mask = build_letter_mask(self.tokenizer).to(logits.device)
            logits = logits.masked_fill(letter_mask, -torch.inf)
        if not self.missing_words:
            return logits
        bias = torch.zeros_like(logits)
        if self.forced_tokens:
            bias[0, self.forced_tokens[0]] = FORCED_TOKEN_BIAS
        else:
            bias[0, list(self.get_start_tokens())] = self.get_bias()
        bias[0, list(self.tokenizer.eos_token_ids)] = -torch.inf
        return logits + bias

    def update_state(self, token: int) -> None:
        """Record the sequence's next token."""
        self.is_at_word_end = False
        if not self.missing_words:
            return
        if self.forced_tokens:
            self.forced_tokens = self.forced_tokens[1:]
        else:
            self.forced_tokens = self.get_start_tokens().get(token, [])
        self.text += self.decoder.decode_token(token)
        self.remaining_tokens -= 1
        self.tokens_since_word += 1
        for word in list(self.missing_words):
            pattern = re.escape(word)
            if is_space_delimited(word):
                pattern = rf"(?<!\w){pattern}(?!\w)"
            if not self.forced_tokens and re.search(pattern, self.text):
                del self.missing_words[word]
                self.tokens_since_word = 0
                self.is_at_word_end |= is_space_delimited(word) and self.text.endswith(word)


def is_space_delimited(word: str) -> bool:
    """False for Chinese, Japanese and Thai, which have no spaces between words."""
    return not unicodedata.name(word[0], "").startswith(("CJK", "HIRAGANA", "KATAKANA", "THAI"))


@lru_cache(maxsize=1)
def build_letter_mask(tokenizer: Tokenizer) -> Tensor:
    """Return a mask (V,) of the tokens that would extend a word, by their first UTF-8 byte."""
    letter = re.compile(rb"[\w\xc3-\xe1\xe4-\xed]")
    return torch.tensor([bool(letter.match(piece)) for piece in tokenizer.pieces])
