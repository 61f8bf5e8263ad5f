import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from model.convert.hf_tokenizer import read_vocabulary
from model.tokenizer import IncrementalDecoder, Tokenizer
from tests.model.llamas import SPECIAL_TOKENS, write_llama
from tests.support import EOS_TOKEN_ID, VOCABULARY

FRAGMENTS = [*" \n\t\x04\x1c\x85\xa012²!.é\U00040000", "  ", "'s", "the", "at", "<|im_", "end|>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS + SPECIAL_TOKENS)).map("".join) | st.text()
ADDED_TOKENS = ["<plan>", "<plan>s", "at the"]


@pytest.fixture(scope="module")
def llama_directory(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def tokenizer(llama_directory):
    return Tokenizer(read_vocabulary(llama_directory))


@pytest.fixture(scope="module")
def reference(llama_directory):
    return AutoTokenizer.from_pretrained(llama_directory)


@given(st.text(st.sampled_from("the and “”’🙂é\n")) | st.text())
def test_incremental_decoder_yields_whole_characters(text):
    tokenizer = Tokenizer(VOCABULARY)
    decoder = IncrementalDecoder(tokenizer)
    assert "".join(decoder.decode_token(token) for token in tokenizer.encode(text)) == text


def test_decode_drops_incomplete_last_character():
    tokenizer = Tokenizer(VOCABULARY)
    assert tokenizer.decode(tokenizer.encode("hi🙂")[:-1]) == "hi"


def test_encode_parses_special_token_names():
    assert Tokenizer(VOCABULARY).encode("a<|endoftext|>b") == [ord("a"), EOS_TOKEN_ID, ord("b")]


@settings(max_examples=300)
@given(text=TEXTS)
def test_encode_matches_transformers(tokenizer, reference, text):
    assert tokenizer.encode(text) == reference.encode(text)
    assert tokenizer.encode_ordinary(text) == reference.encode(text, split_special_tokens=True)


def test_encode_handles_long_whitespace_runs(tokenizer, reference):
    text = "the" + " " * 1_000_001 + "cat"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    text = " " * 20_001 + "1" + "\n " * 10_000 + "cat"
    assert tokenizer.encode(text) == reference.encode(text)


@pytest.fixture(scope="module")
def tokenizers_with_added_tokens(llama_directory, tokenizer):
    reference = AutoTokenizer.from_pretrained(llama_directory)
    reference.add_tokens(ADDED_TOKENS)
    stored = json.loads(tokenizer.vocabulary)
    stored["added_tokens"] = {text: reference.convert_tokens_to_ids(text) for text in ADDED_TOKENS}
    for text, token_id in stored["added_tokens"].items():
        stored["tokens"][token_id] = base64.b64encode(text.encode()).decode()
    return Tokenizer(json.dumps(stored)), reference


@given(text=st.lists(st.sampled_from([*ADDED_TOKENS, *"<s ", "the", "<|im_end|>"])).map("".join))
def test_encode_matches_added_tokens_like_transformers(tokenizers_with_added_tokens, text):
    tokenizer, reference = tokenizers_with_added_tokens
    assert tokenizer.encode(text) == reference.encode(text)
    assert tokenizer.encode_ordinary(text) == reference.encode(text, split_special_tokens=True)
    assert tokenizer.decode(tokenizer.encode_ordinary(text)) == text


def test_eos_token_ids_start_with_end_of_text(tokenizer):
    assert (tokenizer.eos_token_ids, tokenizer.has_extended_vocabulary) == ((2,), False)
    extended = Tokenizer(json.dumps(json.loads(tokenizer.vocabulary) | {"eos_token_ids": [0, 2]}))
    assert (extended.eos_token_ids, extended.has_extended_vocabulary) == ((2, 0), True)
