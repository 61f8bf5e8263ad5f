"""Exports of a Llama, compared with `transformers`."""

import json
import shutil
import subprocess

import gguf
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    pipeline,
)

from data.text.bpe import train_bpe
from model.checkpoint import Checkpoint, load_checkpoint
from model.convert.hf_tokenizer import GPT2_PATTERN
from model.metadata import ModelMetadata
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.model.llamas import build_messages
from tests.support import (
    EOS_TOKEN_ID,
    VOCABULARY,
    build_random_model,
    run_expecting_error,
    run_script,
)

TEXT = "the cat and  Ann said, “that's it” 🙂\n\n12 "
MULTILINGUAL_TEXT = (
    "किताब पढ़ो। புத்தகம் படி. อ่านหนังสือที่นี่ The CAT'S 12 hats!\r\n\n  Жил-был кот. 从前有一只猫。 ÿ"
)


def test_llama_export_matches_in_transformers(trained, tmp_path):
    checkpoint_path, directory = trained / "best.pt", tmp_path / "hf"
    command = ["export.py", "--checkpoint", checkpoint_path, "--out", directory]
    run_script(*command)
    assert not list(directory.glob("*.py"))
    generator = Storyteller.load(checkpoint_path, "cpu", "float32")
    model = load_checkpoint(checkpoint_path).model
    hf_model = AutoModelForCausalLM.from_pretrained(directory)
    tokens = torch.randint(EOS_TOKEN_ID, (2, 32))
    torch.testing.assert_close(hf_model(tokens).logits, model(tokens), atol=1e-4, rtol=0)
    hf_tokens = AutoTokenizer.from_pretrained(directory)(TEXT).input_ids
    assert hf_tokens[1:] == generator.tokenizer.encode(TEXT)
    hf_generator = pipeline("text-generation", str(directory), device="cpu")
    (result,) = hf_generator("Bob met", do_sample=False, max_new_tokens=20)
    assert result["generated_text"] == generator.tell("Bob met", temperature=0, max_tokens=20)
    assert "--overwrite" in run_expecting_error(*command)


@pytest.mark.parametrize(
    ("vocab_size", "pattern", "has_endings"),
    [(257, None, True), (330, None, False), (330, GPT2_PATTERN, True)],
)
def test_trained_vocabulary_round_trips(tmp_path, run_export, vocab_size, pattern, has_endings):
    corpus = MULTILINGUAL_TEXT.encode() * 3
    vocabulary = json.loads(train_bpe([corpus], len(corpus), vocab_size))
    tokenizer = Tokenizer(json.dumps(vocabulary | {"pattern": pattern or vocabulary["pattern"]}))
    model, path = build_random_model(positions="rope", vocab_size=vocab_size), tmp_path / "m.pt"
    metadata = ModelMetadata(has_endings=has_endings)
    Checkpoint(model, tokenizer, metadata=metadata).write(path)
    text = MULTILINGUAL_TEXT + "Кошка 猫猫<|endoftext|>hat"
    expected_tokens = Storyteller.load(path, "cpu", plain=True).encode(text)
    assert (expected_tokens[0] == vocab_size - 1) == has_endings

    directory = run_export(path, tmp_path / "hf")
    assert AutoTokenizer.from_pretrained(directory)(text).input_ids == expected_tokens
    reloaded = load_checkpoint(directory)
    assert reloaded.tokenizer.vocabulary == tokenizer.vocabulary
    assert (reloaded.model.config, reloaded.metadata) == (model.config, metadata)
    torch.testing.assert_close(reloaded.model.state_dict(), model.state_dict(), atol=0, rtol=0)

    gguf_path = run_export(directory, tmp_path / "model.gguf", "--format", "gguf")
    assert gguf.GGUFReader(gguf_path).get_field("tokenizer.ggml.merges").contents()
    if shutil.which("llama-tokenize"):
        command = ["llama-tokenize", "-m", gguf_path, "--ids", "-p", text]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        assert json.loads(output) == expected_tokens


def test_chat_export_matches_in_transformers(chat_checkpoint, conversation, tmp_path, run_export):
    messages, prompt, reply = conversation
    directory = run_export(chat_checkpoint, tmp_path / "hf")
    hf_generator = pipeline("text-generation", str(directory), device="cpu")
    encoded = hf_generator.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    (result,) = hf_generator(messages, do_sample=False, max_new_tokens=6)
    assert (encoded["input_ids"], result["generated_text"][-1]["content"]) == (prompt, reply)
    original, reloaded = load_checkpoint(chat_checkpoint), load_checkpoint(directory)
    assert reloaded.metadata.chats
    assert reloaded.tokenizer.vocabulary == original.tokenizer.vocabulary
    assert reloaded.model.config == original.model.config

    hf_generator.save_pretrained(tmp_path / "saved by transformers")
    resaved = load_checkpoint(tmp_path / "saved by transformers")
    assert resaved.tokenizer.vocabulary == original.tokenizer.vocabulary

    # The collator's loss must include EOS tokens and exclude padding.
    rows = [{"input_ids": prompt}, {"input_ids": prompt[:3]}]
    labels = DataCollatorForLanguageModeling(hf_generator.tokenizer, mlm=False)(rows)["labels"]
    assert labels[0].tolist() == prompt
    assert (labels[1] != -100).sum() == 3


def test_default_template_gives_assistant_mask(tmp_path, run_export):
    model, metadata = build_random_model(positions="rope"), ModelMetadata(chats=True)
    Checkpoint(model, Tokenizer(VOCABULARY), metadata=metadata).write(tmp_path / "chat.pt")
    hf_tokenizer = AutoTokenizer.from_pretrained(run_export(tmp_path / "chat.pt", tmp_path / "hf"))
    messages = [
        {"role": "system", "content": "Rhyme."},
        *build_messages("cat", "  a “hat”", "Di?", "é\n"),
    ]
    encoded = hf_tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    targets = torch.tensor(encoded["input_ids"])[torch.tensor(encoded["assistant_masks"]).bool()]
    assert hf_tokenizer.decode(targets) == "  a “hat”<|endoftext|>é\n<|endoftext|>"
