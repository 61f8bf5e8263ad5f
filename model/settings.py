"""The generation config. This module does not import torch, so `--help` can read it instantly."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import UserError

MAX_PROMPT_CHARACTERS = 100_000
MAX_WORDS = 100
MAX_WORD_CHARACTERS = 100
MAX_STOP_CHARACTERS = 1000
RANGES = {
    "max_tokens": (0, 10_000_000),
    "temperature": (0, 1000),
    "top_k": (0, 10**9),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class Sampling:
    """The generation config: `GenerationConfig` in `transformers`."""

    max_tokens: int = 512  # max_new_tokens
    temperature: float = 0.8  # 0 is greedy decoding
    top_k: int = 0  # 0 disables it
    top_p: float = 1.0  # nucleus sampling; 1 disables it
    min_p: float = 0.0  # 0 disables it
    repetition_penalty: float = 1.0  # 1 disables it
    stop_at_end: bool = True  # False ignores EOS tokens, as a benchmark needs
    words: Sequence[str] = ()  # required words, which each completion must contain
    stop: Sequence[str] = ()  # stop strings: a completion ends before any of them

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in RANGES.items():
            if not minimum <= getattr(self, name) <= maximum:
                raise UserError(
                    f"--{name.replace('_', '-')} needs a number from {minimum:,} to {maximum:,}, "
                    f"not {getattr(self, name)}."
                )
        if isinstance(self.words, str):
            raise UserError(f"words is one string. Pass a list, such as {self.words.split()}.")
        if isinstance(self.stop, str):
            raise UserError(f"stop is one string. Pass a list, such as {[self.stop]}.")
        for text in self.stop:
            if not 0 < len(text) <= MAX_STOP_CHARACTERS:
                raise UserError(
                    f"--stop needs strings of 1 to {MAX_STOP_CHARACTERS:,} characters, "
                    f"not {len(text):,}."
                )
        if len(self.words) > MAX_WORDS:
            raise UserError(f"--words takes up to {MAX_WORDS} words, not {len(self.words):,}.")
        for word in self.words:
            if not 0 < len(word.strip()) <= MAX_WORD_CHARACTERS:
                raise UserError(
                    f"--words needs words of 1 to {MAX_WORD_CHARACTERS} characters, "
                    f"not {len(word.strip()):,}."
                )
