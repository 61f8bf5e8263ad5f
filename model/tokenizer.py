"""Text and chats to token IDs and back, using the vocabulary stored in every checkpoint."""

import binascii
import codecs
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

import regex
import tiktoken

from .chat_template import ChatTemplate, Messages
from .metadata import ModelMetadata

END_OF_TEXT = "<|endoftext|>"
LONG_WHITESPACE_RUN = re.compile(r"(?<!\s)\s{10000}")
# Optional vocabulary keys that earlier releases ignore. They raise a file's format number.
EXTENDED_VOCABULARY_KEYS = ("eos_token_ids", "added_tokens", "template_variables")


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest common prefix of two token sequences."""
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))


def compile_token_pattern(names: Collection[str]) -> re.Pattern[str]:
    """Return a regex that matches the longest of `names`. Its `split` keeps the matches."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")


def encode_with_tokens(
    text: str,
    pattern: re.Pattern[str],
    token_ids: dict[str, int],
    encode_between: Callable[[str], list[int]],
) -> list[int]:
    """Encode each match of `pattern` as one token, and the rest with `encode_between`."""
    tokens = []
    for part in pattern.split(text):
        if part in token_ids:
            tokens.append(token_ids[part])
        elif part:
            tokens += encode_between(part)
    return tokens


class Tokenizer:
    """A byte-level BPE tokenizer, run by tiktoken."""

    def __init__(self, vocabulary: str) -> None:
        """`vocabulary` is the text of a token directory's vocabulary.json."""
        self.vocabulary = vocabulary
        self.metadata = ModelMetadata()  # `model.load` sets it, so `model.save` can store it again
        stored = json.loads(vocabulary)
        self.has_extended_vocabulary = any(key in stored for key in EXTENDED_VOCABULARY_KEYS)
        self.pattern: str = stored["pattern"]  # the pre-tokenization regex
        # Each token's bytes, by ID. A special token has none.
        self.pieces = [binascii.a2b_base64(piece) for piece in stored["tokens"]]

        self.end_of_text: int = stored.get("end_of_text", len(self.pieces))  # the EOS token's ID
        if "end_of_text" not in stored:
            self.pieces.append(b"")
        other_eos_ids = sorted(set(stored.get("eos_token_ids", [])) - {self.end_of_text})
        self.eos_token_ids = (self.end_of_text, *other_eos_ids)  # each one ends generation
        self.bos_token_id: int = stored.get("start_of_text", self.end_of_text)
        self.special_tokens: dict[str, int] = stored.get("special", {END_OF_TEXT: self.end_of_text})
        self.special_token_names = {
            token_id: name for name, token_id in self.special_tokens.items()
        }
        self.special_token_pattern = compile_token_pattern(self.special_tokens)
        # Added tokens are ordinary text, but they are matched before BPE runs.
        self.added_tokens: dict[str, int] = stored.get("added_tokens", {})
        self.added_token_pattern = compile_token_pattern(self.added_tokens)

        self.chat_template: str | None = stored.get("chat_template")
        default_variables = {
            "bos_token": self.special_token_names[self.bos_token_id],
            "eos_token": self.special_token_names[self.end_of_text],
        }
        self.template_variables: dict[str, str] = stored.get(
            "template_variables", default_variables
        )

        added_ids = set(self.added_tokens.values())
        ranks = {
            piece: token_id
            for token_id, piece in enumerate(self.pieces)
            if piece and token_id not in added_ids
        }
        self.encoding = tiktoken.Encoding(
            "microlm",
            pat_str=self.pattern,
            mergeable_ranks=ranks,
            special_tokens=self.special_tokens,
        )
        self.bytes_without_id = bytes(byte for byte in range(256) if bytes([byte]) not in ranks)

    def encode(self, text: str) -> list[int]:
        """Encode text in which a special token's name, such as <|endoftext|>, is that token."""
        return encode_with_tokens(
            text, self.special_token_pattern, self.special_tokens, self.encode_ordinary
        )

    def encode_ordinary(self, text: str) -> list[int]:
        """Encode text without producing any special token."""
        if not self.added_tokens:
            return self.encode_bpe(text)
        return encode_with_tokens(
            text, self.added_token_pattern, self.added_tokens, self.encode_bpe
        )

    def encode_bpe(self, text: str) -> list[int]:
        utf8 = text.encode(errors="replace")
        has_unknown_bytes = utf8.translate(None, self.bytes_without_id) != utf8
        if not has_unknown_bytes and not LONG_WHITESPACE_RUN.search(text):
            return self.encoding.encode_ordinary(text)
        # tiktoken panics on a byte that has no ID, and on a very long run of whitespace. So
        # pre-tokenize here, and drop such bytes from each word, as `transformers` does.
        tokens = []
        for word in regex.findall(self.pattern, text):
            if known_bytes := word.encode(errors="replace").translate(None, self.bytes_without_id):
                tokens += self.encoding._encode_single_piece(known_bytes)
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="ignore")

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.chat_template, self.special_tokens, self.template_variables)

    def apply_chat_template(
        self, messages: Messages, add_generation_prompt: bool = False
    ) -> list[int]:
        """Encode a chat. Only the template can write a special token, so no message can forge a
        turn. `add_generation_prompt` appends the header of the assistant's next turn."""
        escaped_messages = self.template.escape_messages(messages)
        return self.encode_rendered(self.template.render(escaped_messages, add_generation_prompt))

    def encode_rendered(self, text: str) -> list[int]:
        """Encode a template's output, in which the messages are still escaped."""

        def encode_escaped(part: str) -> list[int]:
            return self.encode_ordinary(self.template.unescape(part))

        return encode_with_tokens(
            text, self.special_token_pattern, self.special_tokens, encode_escaped
        )


class IncrementalDecoder:
    """Decodes one token at a time. A token can end inside a UTF-8 character (“ is two tokens), so
    bytes are buffered until the character is complete. Invalid bytes are dropped."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.pieces = tokenizer.pieces
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def decode_token(self, token: int) -> str:
        return self.decoder.decode(self.pieces[token])
