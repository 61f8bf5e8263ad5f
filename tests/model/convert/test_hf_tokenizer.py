"""EOS tokens, template variables and added tokens, through import, saving and export."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from model import load, save
from model.convert.hf_tokenizer import read_vocabulary
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.model.llamas import CHATML, build_messages, edit_json, write_llama

VARIABLES_TEMPLATE = "{{ bos_token }}|{{ pad_token }}|{{ unk_token }}|{{ turn_token }}" + CHATML


@pytest.fixture
def round_trip(tmp_path, run_export):
    """Saves a Hugging Face model as a checkpoint, and returns that checkpoint's export."""

    def run(directory):
        save(tmp_path / "saved.pt", *load(directory))
        export_directory = run_export(tmp_path / "saved.pt", tmp_path / "export")
        assert read_vocabulary(export_directory) == read_vocabulary(directory)
        return export_directory

    return run


@pytest.mark.parametrize("filename", ["generation_config.json", "config.json"])
def test_generation_stops_at_every_eos_token(tmp_path, round_trip, filename):
    directory = write_llama(tmp_path / "llama", tie_word_embeddings=False)
    prompt = AutoTokenizer.from_pretrained(directory).encode("The cat")

    def generate_in_transformers(path):
        hf_model = AutoModelForCausalLM.from_pretrained(path)
        output = hf_model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)
        return output[0, len(prompt) :].tolist()

    stop_token_id = generate_in_transformers(directory)[4]
    if filename == "config.json":
        (directory / "generation_config.json").unlink()
    edit_json(directory / filename, {"eos_token_id": [stop_token_id, 0, 2]})
    expected = generate_in_transformers(directory)
    assert len(expected) <= 5

    export_directory = round_trip(directory)
    assert generate_in_transformers(export_directory) == expected
    for path in (directory, tmp_path / "saved.pt", export_directory):
        generator = Storyteller.load(path, "cpu", "float32")
        assert generator.tokenizer.eos_token_ids == (2, 0, stop_token_id)
        text = generator.tell("The cat", temperature=0, max_tokens=9)
        assert text == generator.tokenizer.decode(prompt + expected[:-1])


@pytest.mark.parametrize(
    ("filename", "entries"),
    [
        ("tokenizer_config.json", {}),
        ("tokenizer_config.json", {"pad_token": "<|endoftext|>", "add_bos_token": False}),
        (
            "tokenizer_config.json",
            {"bos_token": {"__type": "AddedToken", "content": "<|im_start|>", "special": True}},
        ),
        ("tokenizer_config.json", {"extra_special_tokens": {"turn_token": "<|im_start|>"}}),
        ("special_tokens_map.json", {"unk_token": {"content": "<|endoftext|>"}}),
    ],
    ids=["unset", "string", "object", "model_specific", "legacy_file"],
)
def test_template_variables_match_transformers(tmp_path, round_trip, filename, entries):
    directory = write_llama(tmp_path / "llama", template=VARIABLES_TEMPLATE)
    (directory / "special_tokens_map.json").write_text("{}")
    edit_json(directory / filename, entries)
    messages = build_messages("the cat", "12 hats")
    expected = AutoTokenizer.from_pretrained(directory).apply_chat_template(messages)["input_ids"]
    assert Tokenizer(read_vocabulary(directory)).apply_chat_template(messages) == expected
    exported_tokenizer = AutoTokenizer.from_pretrained(round_trip(directory))
    assert exported_tokenizer.apply_chat_template(messages)["input_ids"] == expected


def test_named_templates_select_default(tmp_path):
    directory = write_llama(tmp_path, template=None)
    templates = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": CHATML}]
    edit_json(directory / "tokenizer_config.json", {"chat_template": templates})
    assert json.loads(read_vocabulary(directory))["chat_template"] == CHATML


def test_added_tokens_match_transformers(tmp_path, round_trip):
    directory = write_llama(tmp_path / "llama")
    hf_tokenizer = AutoTokenizer.from_pretrained(directory)
    assert "at" in hf_tokenizer.vocab  # an added token can also be one that longer merges use
    added_tokens = ["<step>", "<step>>", "naïve idea", "at"]
    hf_tokenizer.add_tokens(added_tokens)
    hf_tokenizer.save_pretrained(directory)
    tokenizer = Tokenizer(read_vocabulary(directory))
    exported_tokenizer = AutoTokenizer.from_pretrained(round_trip(directory))
    fragments = [*added_tokens, "<ste", ">", " ", "the", " cat", "that's", "12", "\n"]

    @given(st.lists(st.sampled_from(fragments)).map("".join))
    def check_text(text):
        expected = hf_tokenizer.encode(text)
        assert tokenizer.encode_ordinary(text) == exported_tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == text

    check_text()
