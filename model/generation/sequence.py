"""The state of one sequence during generation: its tokens, its text, and whether it is finished."""

from random import Random

from ..sampling import TruncateFn, truncate_to_context
from ..settings import Sampling
from ..tokenizer import IncrementalDecoder, Tokenizer


class SequenceState:
    def __init__(
        self,
        prompt: list[int],
        rng: Random,
        tokenizer: Tokenizer,
        config: Sampling,
        truncate: TruncateFn = truncate_to_context,
    ) -> None:
        self.prompt = prompt
        self.rng = rng
        self.truncate = truncate
        self.eos_token_ids = tokenizer.eos_token_ids if config.stop_at_end else ()
        self.stop_strings = config.stop
        self.decoder = IncrementalDecoder(tokenizer)
        self.tokens: list[int] = []
        self.token_offsets: list[int] = []  # where each token starts in the text
        self.text = ""
        self.pending_text = ""  # follows `text`, and may be the start of a stop string
        self.is_finished = False

    def append_token(self, token: int) -> str:
        """Return the new text that is certain not to be part of a stop string."""
        if token in self.eos_token_ids:
            self.is_finished = True
            return ""
        self.tokens.append(token)
        self.token_offsets.append(len(self.text) + len(self.pending_text))
        new_text = self.pending_text + self.decoder.decode_token(token)

        stop_offsets = [new_text.index(stop) for stop in self.stop_strings if stop in new_text]
        if stop_offsets:
            self.is_finished = True
            new_text, self.pending_text = new_text[: min(stop_offsets)], ""
            text_length = len(self.text) + len(new_text)
            del self.tokens[sum(offset < text_length for offset in self.token_offsets) :]
        else:
            offset = self.find_partial_stop(new_text)
            new_text, self.pending_text = new_text[:offset], new_text[offset:]
        self.text += new_text
        return new_text

    def find_partial_stop(self, text: str) -> int:
        """Return the offset of the longest suffix of `text` that is a prefix of a stop string."""
        for offset in range(len(text)):
            if any(stop.startswith(text[offset:]) for stop in self.stop_strings):
                return offset
        return len(text)
