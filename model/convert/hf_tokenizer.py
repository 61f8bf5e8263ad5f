"""Conversion between our vocabulary and Hugging Face's tokenizer files."""

import base64
import json
from pathlib import Path
from typing import Any

from .. import UserError
from ..chat_template import build_default_template, is_default_template, needs_template_variables
from ..config import MAX_VALUES
from ..tokenizer import END_OF_TEXT, Tokenizer
from .hub import find_file, read_hf_config, read_json, read_optional_json, translate_read_errors
from .merges import compute_merges, decode_byte_level, encode_byte_level, matches_merges

# Data collators exclude the padding token from the loss, so padding with EOS would exclude every
# EOS target. The byte 0xFF never occurs in UTF-8, so its token is exported as a padding token.
PAD_TOKEN, PAD_BYTE = "<|pad:0xFF|>", b"\xff"
# Options that make an added token's match depend on the adjacent text. None is supported.
CONTEXT_OPTIONS = ("single_word", "lstrip", "rstrip")

# Pre-tokenization patterns. SmolLM2 isolates each digit, and splits the rest as GPT-2 does.
GPT2_PATTERN = (
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
)
SMOLLM_PATTERN = (
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++|\p{N}| ?[^\s\p{L}\p{N}]++|\s+(?![^\s\p{N}])|\s"""
)
BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": True,
}


def build_pre_tokenizers(pattern: str) -> list[dict[str, Any]]:
    """Return the `tokenizers` pre-tokenizers that split text as the regex `pattern` does."""
    if pattern == GPT2_PATTERN:
        return [BYTE_LEVEL]
    if pattern == SMOLLM_PATTERN:
        return [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return [split, BYTE_LEVEL | {"use_regex": False}]


# Export


def get_chat_template(tokenizer: Tokenizer, chats: bool, assistant_mask: bool) -> str | None:
    """Return the tokenizer's template, else the default one if the model was trained on chats."""
    if tokenizer.chat_template or not chats:
        return tokenizer.chat_template
    return build_default_template(tokenizer.special_tokens, assistant_mask=assistant_mask)


def get_special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the tokenizer's special tokens, and PAD_TOKEN if the vocabulary has PAD_BYTE."""
    if PAD_BYTE not in tokenizer.pieces:
        return tokenizer.special_tokens
    return tokenizer.special_tokens | {PAD_TOKEN: tokenizer.pieces.index(PAD_BYTE)}


def select_pad_token(tokenizer: Tokenizer, template: str | None) -> str:
    """Return the last special token that is not BOS, EOS or in the template, else the EOS token."""
    reserved_ids = {tokenizer.bos_token_id, *tokenizer.eos_token_ids}
    for name, token_id in reversed(get_special_tokens(tokenizer).items()):
        if token_id not in reserved_ids and name not in (template or ""):
            return name
    return tokenizer.special_token_names[tokenizer.end_of_text]


def build_special_tokens_map(tokenizer: Tokenizer, template: str | None) -> dict[str, str]:
    """Return `bos_token`, `eos_token`, `pad_token` and so on, for tokenizer_config.json."""
    special_tokens_map = {
        "bos_token": tokenizer.special_token_names[tokenizer.bos_token_id],
        "eos_token": tokenizer.special_token_names[tokenizer.end_of_text],
        "pad_token": select_pad_token(tokenizer, template),
    }
    # A variable that the template reads keeps the value that it had here, which may be undefined.
    for variable in list(special_tokens_map):
        if variable in (template or ""):
            del special_tokens_map[variable]
    return special_tokens_map | tokenizer.template_variables


def build_tokenizer_json(tokenizer: Tokenizer, add_start: bool) -> dict[str, Any]:
    """Return tokenizer.json. With `add_start`, the EOS token precedes each text, as in training.

    It is built as plain data, because the file format is more stable than the `tokenizers` API.
    """
    special_tokens = get_special_tokens(tokenizer)
    added_tokens = special_tokens | tokenizer.added_tokens
    added_ids = set(added_tokens.values())
    vocab = {
        encode_byte_level(piece): token_id
        for token_id, piece in enumerate(tokenizer.pieces)
        if piece and token_id not in added_ids
    }
    eos_token = tokenizer.special_token_names[tokenizer.end_of_text]
    prefix = [{"SpecialToken": {"id": eos_token, "type_id": 0}}] if add_start else []
    first_text = [*prefix, {"Sequence": {"id": "A", "type_id": 0}}]
    second_text = [*prefix, {"Sequence": {"id": "B", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [
            {
                "id": token_id,
                "content": content,
                "special": content in special_tokens,
                "normalized": content not in special_tokens,
                **dict.fromkeys(CONTEXT_OPTIONS, False),
            }
            for content, token_id in added_tokens.items()
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": build_pre_tokenizers(tokenizer.pattern),
        },
        "decoder": BYTE_LEVEL,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first_text,
            "pair": first_text + second_text,
            "special_tokens": {
                eos_token: {"id": eos_token, "ids": [tokenizer.end_of_text], "tokens": [eos_token]}
            },
        },
        "model": {
            "type": "BPE",
            "vocab": vocab | added_tokens,
            "merges": compute_merges(tokenizer),
        },
    }


# Import


class UnsupportedTokenizerError(UserError):
    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(
            f"The tokenizer of {path} {reason}. MicroLM loads byte-level BPE tokenizers such as "
            "GPT-2's and SmolLM2's."
        )


def read_vocabulary(path: str | Path) -> str:
    """Return a Hugging Face model's vocabulary.json text, without downloading its weights."""
    with translate_read_errors(path):
        tokenizer, _ = read_tokenizer(path, read_hf_config(path))
    return tokenizer.vocabulary


def read_tokenizer(path: str | Path, hf_config: dict[str, Any]) -> tuple[Tokenizer, bool]:
    """Return the tokenizer, and whether it puts the EOS token before each text."""
    vocab_size, max_vocab_size = hf_config["vocab_size"], MAX_VALUES["vocab_size"]
    if vocab_size > max_vocab_size:
        reason = f"has vocab_size={vocab_size:,}, but 16-bit token IDs allow {max_vocab_size:,}"
        raise UnsupportedTokenizerError(path, reason)
    tokenizer_config = read_json(path, "tokenizer_config.json")
    stored = read_json(path, "tokenizer.json")
    check_tokenizer_type(path, stored, tokenizer_config)
    pattern = find_pattern(path, stored["pre_tokenizer"], hf_config)

    special_tokens_map = read_special_tokens_map(path, tokenizer_config)
    eos_token_ids = read_eos_token_ids(path, hf_config)
    special_tokens, added_tokens = {}, {}
    for token in sorted(stored["added_tokens"], key=lambda token: token["id"]):
        has_role = token["content"] in special_tokens_map.values() or token["id"] in eos_token_ids
        if token["special"] or has_role:
            special_tokens[token["content"]] = token["id"]
        else:
            added_tokens[token["content"]] = token["id"]

    bpe = stored["model"]
    if max((bpe["vocab"] | special_tokens | added_tokens).values()) >= vocab_size:
        reason = f"has more token IDs than the model, whose vocab_size is {vocab_size:,}"
        raise UnsupportedTokenizerError(path, reason)
    pieces = [b""] * vocab_size
    for text in bpe["vocab"].keys() - special_tokens.keys() - added_tokens.keys():
        pieces[bpe["vocab"][text]] = decode_byte_level(text)
    for text, token_id in added_tokens.items():
        pieces[token_id] = text.encode()
    if PAD_TOKEN in special_tokens:
        pieces[special_tokens.pop(PAD_TOKEN)] = PAD_BYTE

    # The primary EOS token, which separates documents, is the tokenizer's own if it has one.
    if special_tokens_map.get("eos_token") in special_tokens:
        eos_token_ids.insert(0, special_tokens[special_tokens_map["eos_token"]])
    special_eos_ids = [i for i in eos_token_ids if i in special_tokens.values()]
    if not special_eos_ids:
        raise UnsupportedTokenizerError(path, "has no special token as its EOS token")
    eos_token_id = special_eos_ids[0]

    tokens = [base64.b64encode(piece).decode() for piece in pieces]
    vocabulary: dict[str, Any] = {
        "pattern": pattern,
        "tokens": tokens,
        "end_of_text": eos_token_id,
        "special": special_tokens,
    }
    template = read_chat_template(path, tokenizer_config)
    if template and not is_default_template(template, special_tokens):
        vocabulary |= build_template_keys(
            template, special_tokens_map, special_tokens, eos_token_id
        )
    elif special_tokens == {END_OF_TEXT: vocab_size - 1} and all(pieces[:-1]):
        vocabulary = {"pattern": pattern, "tokens": tokens[:-1]}  # as preprocessing writes it
    if len(set(eos_token_ids)) > 1:
        vocabulary["eos_token_ids"] = sorted(set(eos_token_ids))
    if added_tokens:
        vocabulary["added_tokens"] = added_tokens

    tokenizer = Tokenizer(json.dumps(vocabulary))
    check_bpe_model(path, bpe, tokenizer)
    return tokenizer, has_eos_prefix(path, stored, tokenizer)


def check_tokenizer_type(
    path: str | Path, stored: dict[str, Any], tokenizer_config: dict[str, Any]
) -> None:
    bpe = stored["model"]
    if "merges" not in bpe or not stored["pre_tokenizer"]:
        raise UnsupportedTokenizerError(path, "is not a byte-level BPE")
    for option in ("byte_fallback", "dropout", "end_of_word_suffix"):
        if bpe.get(option):
            raise UnsupportedTokenizerError(path, f"has {option}={bpe[option]!r}")
    if stored.get("normalizer") or tokenizer_config.get("add_prefix_space"):
        raise UnsupportedTokenizerError(path, "has a normalizer or add_prefix_space")
    for token in stored["added_tokens"]:
        for option in CONTEXT_OPTIONS:
            if token.get(option):
                reason = f"has {option}=True on the added token {token['content']!r}"
                raise UnsupportedTokenizerError(path, reason)


def find_pattern(path: str | Path, pre_tokenizer: dict[str, Any], hf_config: dict[str, Any]) -> str:
    """Return the regex that splits text as `pre_tokenizer` does."""
    *first_steps, last_step = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    steps = [*first_steps, BYTE_LEVEL | last_step | {"trim_offsets": True}]  # offsets are unused
    exported_pattern = hf_config.get("microlm", {}).get("pattern", GPT2_PATTERN)
    for pattern in (GPT2_PATTERN, SMOLLM_PATTERN, exported_pattern):
        if build_pre_tokenizers(pattern) == steps:
            return pattern
    raise UnsupportedTokenizerError(path, "has an unsupported pre_tokenizer")


def read_special_tokens_map(path: str | Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Return the named special tokens, such as `bos_token`, which a chat template can read."""
    entries = dict(tokenizer_config)
    if "added_tokens_decoder" not in tokenizer_config:  # the same condition as in `transformers`
        entries |= read_optional_json(path, "special_tokens_map.json")
    tokens = {name: token for name, token in entries.items() if name.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(entries.get(key), dict):
            tokens |= entries[key]
    special_tokens_map = {}
    for name, token in tokens.items():
        content = token["content"] if isinstance(token, dict) else token
        if isinstance(content, str):  # not None, nor a flag such as `add_bos_token`
            special_tokens_map[name] = content
    return special_tokens_map


def read_eos_token_ids(path: str | Path, hf_config: dict[str, Any]) -> list[int]:
    """Return the token IDs at which `generate` stops in `transformers`."""
    token_ids = read_optional_json(path, "generation_config.json").get("eos_token_id")
    if token_ids is None:
        token_ids = hf_config.get("eos_token_id")
    if token_ids is None:
        return []
    if not isinstance(token_ids, list):
        token_ids = [token_ids]
    if not all(isinstance(token_id, int) for token_id in token_ids):
        raise UserError(f"{path} has eos_token_id={token_ids!r}. Write token IDs as integers.")
    return [token_id for token_id in token_ids if token_id in range(hf_config["vocab_size"])]


def read_chat_template(path: str | Path, tokenizer_config: dict[str, Any]) -> str | None:
    if template_path := find_file(path, "chat_template.jinja"):
        return template_path.read_text("utf-8")
    template = tokenizer_config.get("chat_template")
    if not isinstance(template, list):
        return template
    for named_template in template:
        if named_template["name"] == "default":
            return named_template["template"]
    raise UnsupportedTokenizerError(path, "has several chat templates, and none named 'default'")


def build_template_keys(
    template: str,
    special_tokens_map: dict[str, str],
    special_tokens: dict[str, int],
    eos_token_id: int,
) -> dict[str, Any]:
    """Return the vocabulary's entries for a pretrained model's own chat template."""
    bos_token_id = special_tokens.get(special_tokens_map.get("bos_token", ""), eos_token_id)
    keys: dict[str, Any] = {"start_of_text": bos_token_id, "chat_template": template}
    names = {token_id: name for name, token_id in special_tokens.items()}
    bos_token, eos_token = names[bos_token_id], names[eos_token_id]
    if needs_template_variables(template, special_tokens_map, bos_token, eos_token):
        keys["template_variables"] = {
            name: token for name, token in sorted(special_tokens_map.items()) if name in template
        }
    return keys


def check_bpe_model(path: str | Path, bpe: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Check that tiktoken gives the same token IDs as the stored BPE model."""
    if bpe.get("unk_token") and tokenizer.bytes_without_id:
        raise UnsupportedTokenizerError(path, f"has unk_token={bpe['unk_token']!r}")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in bpe["merges"]]
    if not matches_merges(tokenizer, merges):
        reason = "does not number its tokens in the order of its merges"
        raise UnsupportedTokenizerError(path, reason)


def has_eos_prefix(path: str | Path, stored: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Return whether the post-processor puts EOS before each text. Reject any other addition."""
    post_processor = stored.get("post_processor") or {}
    layout = []
    for processor in post_processor.get("processors", [post_processor]):
        layout += processor.get("single", [])
    added_names = [part["SpecialToken"]["id"] for part in layout if "SpecialToken" in part]
    if not added_names:
        return False
    if (
        added_names == [tokenizer.special_token_names[tokenizer.end_of_text]]
        and "SpecialToken" in layout[0]
    ):
        return True
    raise UnsupportedTokenizerError(path, f"adds tokens to each text: {added_names}")
