import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.text import DOCUMENT_SEPARATOR, encoder
from data.text.bpe import GPT2_PATTERN, LEARNED_PATTERN, serialize_vocabulary
from model.tokenizer import Tokenizer

EDGE_CASES = [*" \n\t\r\xa0\x1c\x85\u3000\u2003'sa1.à”🙂", "  ", "\xa0 ", "'ll", "<|endoftext|>"]
TEXTS = st.lists(st.sampled_from(EDGE_CASES), max_size=25).map("".join) | st.text(max_size=30)


def encode_documents(documents, tokenizer, block=10**6):
    text = b"".join(document.encode("utf-8") + DOCUMENT_SEPARATOR for document in documents)
    blocks = [text[start : start + block] for start in range(0, len(text), block)]
    return np.concatenate(
        [tokens for _, tokens, _ in encoder.encode_text_file(blocks, tokenizer)]
    ).tolist()


def test_encoder_gives_known_token_ids(gpt2):
    expected = [7454, 2402, 257, 640, 11, 564, 250, 5303, 447, 251, 32485, 50256]
    assert encode_documents(["Once upon a time, “hi” 🙂"], gpt2) == expected


@settings(max_examples=300)
@given(st.lists(TEXTS, min_size=1, max_size=5), st.sampled_from([1, 8, 1000]))
def test_encoder_matches_tiktoken(gpt2, encode_reference, documents, size):
    sizes = {"BATCH_BYTES": size, "TAIL_BYTES": 9, "WORD_CACHE_SIZE": 5}
    with patch.multiple(encoder, **sizes):
        assert encode_documents(documents, gpt2, size) == encode_reference(documents)


SPACES = [space.encode() for space in " \n\t\xa0\x85\u3000\u2003"]
TOKENS_WITH_SPACES = (
    [bytes([byte]) for byte in range(256)] + SPACES[3:] + [b"\xe3\x80", b"\xe2\x80"]
)
TOKENS_WITH_SPACES += [first + second for first in SPACES for second in SPACES]
TOKENS_WITH_SPACES += [b".\n", b"\ta", b"11", b" 1"]
IMPORTED_PATTERN = json.loads((Path(__file__).parent / "format_2/vocabulary.json").read_bytes())[
    "pattern"
]


@pytest.mark.parametrize("pattern", [GPT2_PATTERN, LEARNED_PATTERN, IMPORTED_PATTERN], ids=range(3))
@settings(max_examples=200)
@given(TEXTS, st.sampled_from([1, 3, 1000]))
def test_encoder_handles_spaces_inside_tokens(pattern, document, size):
    tokenizer = Tokenizer(serialize_vocabulary(pattern, TOKENS_WITH_SPACES))
    with patch.object(encoder, "BATCH_BYTES", size):
        assert encode_documents([document], tokenizer, size) == [
            *tokenizer.encoding.encode_ordinary(document),
            tokenizer.end_of_text,
        ]


def test_encoder_handles_space_after_no_break_space(gpt2, encode_reference):
    documents = ["a \xa0 \xa0 \xa0 \xa0 b"]
    assert encode_documents(documents, gpt2) == encode_reference(documents)


def test_encoder_treats_literal_end_of_text_as_text(gpt2):
    assert encode_documents(["a <|endoftext|> b"], gpt2).count(50256) == 1


@pytest.mark.parametrize("space", [" ", "\n", "\t"])
def test_encoder_handles_a_million_spaces(gpt2, space):
    text = f"a{space * 1_100_000}b"
    assert gpt2.encoding.decode(encode_documents([text], gpt2)[:-1]) == text


def test_encoder_word_cache_is_bounded(gpt2):
    """A word that was evicted, or is too long to cache, is encoded again."""
    long = b" " + b"long" * 100
    blocks = [b" a b", b" a b", long + b" c", long + b" c d e f g h i j k l", b" a z"]
    with (
        patch.multiple(encoder, BATCH_BYTES=1, WORD_CACHE_SIZE=5, map_threaded=map),
        patch.object(gpt2, "encode_ordinary", wraps=gpt2.encode_ordinary) as encode_ordinary,
    ):
        list(encoder.encode_text_file(blocks, gpt2))
    words = [call.args[0] for call in encode_ordinary.call_args_list]
    assert (words.count(" b"), words.count(long.decode()), words.count(" a")) == (1, 2, 2)


def test_encoder_batches_text_without_spaces(gpt2, encode_reference):
    document = "日本語の本。\n\n" * 50 + "終"
    with patch.object(encoder, "BATCH_BYTES", 100):
        assert len(list(encoder.iter_batches([document.encode()[:200]] * 3))) == 4
        assert encode_documents([document], gpt2, 50) == encode_reference([document])


def test_pipeline_keeps_an_added_token_with_a_space_whole(preprocess, tmp_path):
    vocabulary = json.loads(serialize_vocabulary(GPT2_PATTERN, [*TOKENS_WITH_SPACES[:256], b"a b"]))
    vocabulary["added_tokens"] = {"a b": 256}
    (tmp_path / "vocabulary.json").write_text(json.dumps(vocabulary))
    (tmp_path / "a.txt").write_text("c a b")
    preprocess("--input=a.txt", "--validation=a.txt", "--verbatim", "--tokenizer-from=.")
    assert np.fromfile(tmp_path / "data/tokens/train.bin", "<u2").tolist() == [*b"c ", 256, 257]
