"""Loading Hugging Face Llamas from a directory, compared with `transformers`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from model import UserError, load
from model.checkpoint import load_checkpoint
from model.convert import hub
from model.convert.hf_tokenizer import GPT2_PATTERN, read_vocabulary
from model.storyteller import Storyteller
from tests.model.llamas import TEXT, VOCAB_SIZE, build_messages, edit_json, write_llama
from tests.support import EOS_TOKEN_ID, VOCABULARY, build_random_model, save_model


def assert_same_logits(directory):
    model, _ = load(directory)
    hf_model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokens = torch.randint(VOCAB_SIZE, (2, 100))
    torch.testing.assert_close(model(tokens), hf_model(tokens).logits, atol=1e-3, rtol=0)
    assert sum(map(torch.numel, model.parameters())) == hf_model.num_parameters()


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"max_shard_size": "20KB", "dtype": torch.bfloat16},
        {"num_key_value_heads": 4, "tie_word_embeddings": False, "template": None},
        {"num_key_value_heads": 1, "max_position_embeddings": 131_072},
    ],
    ids=str,
)
def test_load_matches_transformers_logits(tmp_path, overrides):
    assert_same_logits(write_llama(tmp_path, **overrides))


@pytest.mark.parametrize(
    "layout", ["head_only", "both_copies", "different_head", "inv_freq", "base_model", "pickle"]
)
def test_load_accepts_equivalent_weight_layouts(tmp_path, layout):
    path = write_llama(tmp_path) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    path.unlink()
    if layout == "head_only":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    elif layout == "both_copies":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    elif layout == "different_head":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    elif layout == "inv_freq":
        for prefix in ("model", "model.layers.1.self_attn"):
            weights[f"{prefix}.rotary_emb.inv_freq"] = 500.0 ** -(torch.arange(4) / 4)
    elif layout == "base_model":
        weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
    if layout == "pickle":
        torch.save(weights, tmp_path / "pytorch_model.bin")
    else:
        save_file(weights, path, metadata={"format": "pt"})
    assert_same_logits(tmp_path)


def test_load_rejects_pickled_objects(tmp_path):
    (write_llama(tmp_path) / "model.safetensors").unlink()
    torch.save({"weight": Path("not a tensor")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="not a file of tensors"):
        load(tmp_path)


def test_greedy_text_matches_transformers(llama_directory):
    metadata = load_checkpoint(llama_directory).metadata
    assert metadata.published and metadata.chats
    hf_tokenizer = AutoTokenizer.from_pretrained(llama_directory)
    hf_model = AutoModelForCausalLM.from_pretrained(llama_directory)
    (tokens,) = hf_model.generate(**hf_tokenizer("The cat", return_tensors="pt"), max_new_tokens=20)
    expected = hf_tokenizer.decode(tokens, skip_special_tokens=True).replace("\ufffd", "")
    generator = Storyteller.load(llama_directory, "cpu", "float32")
    assert generator.tell("The cat", temperature=0, max_tokens=20) == expected


def swap_merges(contents):
    contents["model"]["merges"][:2] = contents["model"]["merges"][1::-1]


@pytest.mark.parametrize(
    ("filename", "change", "cause"),
    [
        ("config", {"model_type": "qwen2"}, "qwen2"),
        ("config", {"attention_bias": True}, "attention_bias"),
        ("config", {"mlp_bias": True}, "mlp_bias"),
        ("config", {"hidden_act": "gelu"}, "gelu"),
        ("config", {"head_dim": 16}, "head_dim"),
        ("config", {"rope_scaling": {"type": "linear", "factor": 2}}, "scaled RoPE"),
        ("config", {"rope_parameters": {"rope_type": "llama3"}}, "scaled RoPE"),
        ("config", {"vocab_size": 128_256}, "65,536"),
        ("config", {"vocab_size": 100}, "more token IDs than the model"),
        ("config", {"quantization_config": {"bits": 4}}, "quantiz"),
        ("config", lambda contents: contents.pop("hidden_size"), "hidden_size"),
        ("generation_config", {"eos_token_id": ["0", "2"]}, "as integers"),
        ("config", {}, "no model.safetensors"),
        ("tokenizer", {"normalizer": {"type": "NFC"}}, "normalizer"),
        ("tokenizer", {"pre_tokenizer": {"type": "Metaspace"}}, "pre_tokenizer"),
        ("tokenizer", {"model": {"type": "Unigram", "vocab": []}}, "not a byte-level BPE"),
        ("tokenizer", lambda contents: contents["model"].update(byte_fallback=True), "fallback"),
        ("tokenizer", lambda contents: contents["added_tokens"][1].update(rstrip=True), "rstrip"),
        ("tokenizer", lambda contents: contents["model"].update(unk_token="!"), "unk_token"),
        ("tokenizer", swap_merges, "order of its merges"),
        (
            "tokenizer",
            {"post_processor": {"single": [{"SpecialToken": {"id": "<|im_start|>"}}]}},
            "adds tokens",
        ),
    ],
)
def test_load_rejects_unsupported_model_before_weights(
    llama_directory, tmp_path, filename, change, cause
):
    directory = tmp_path / "llama"
    shutil.copytree(llama_directory, directory, ignore=shutil.ignore_patterns("model*"))
    edit_json(directory / f"{filename}.json", change)
    with pytest.raises(UserError, match=cause) as error:
        load(directory)
    assert "\n" not in str(error.value)


def test_load_rejects_unexpected_or_truncated_weights(tmp_path):
    weights_path = write_llama(tmp_path) / "model.safetensors"
    edit_json(tmp_path / "config.json", {"num_hidden_layers": 1})
    with pytest.raises(UserError, match=r"layers\.1"):
        load(tmp_path)
    weights_path.write_bytes(weights_path.read_bytes()[:-9])
    with pytest.raises(UserError, match="Copy it again"):
        load(tmp_path)


def test_load_names_malformed_json_file(llama_directory, tmp_path):
    shutil.copytree(llama_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 2],}')
    with pytest.raises(UserError, match="generation_config.json is not a JSON object"):
        load(tmp_path)


@pytest.mark.parametrize("has_base_model", [False, True])
def test_load_rejects_peft_adapter(tmp_path, has_base_model):
    if has_base_model:
        write_llama(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for read_model in (load, read_vocabulary):
        with pytest.raises(UserError, match="(?i)merge it first"):
            read_model(tmp_path)


def test_load_prefers_best_checkpoint_to_export_in_same_directory(llama_directory, tmp_path):
    shutil.copytree(llama_directory, tmp_path, dirs_exist_ok=True)
    model = build_random_model()
    save_model(model, tmp_path / "best.pt")
    assert load(tmp_path)[0].config == model.config


def test_load_reads_version_1_export():
    directory = Path(__file__).parent / "first_export"
    checkpoint = load_checkpoint(directory)
    assert checkpoint.tokenizer.vocabulary == json.dumps(
        json.loads(VOCABULARY) | {"pattern": GPT2_PATTERN}
    )
    assert checkpoint.metadata.has_endings and not checkpoint.metadata.published
    tokens = torch.randint(EOS_TOKEN_ID, (1, 16))
    expected = AutoModelForCausalLM.from_pretrained(directory)(tokens).logits
    torch.testing.assert_close(checkpoint.model(tokens), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_smollm2_matches_transformers():
    name = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        checkpoint = load_checkpoint(name)
    except UserError as error:
        if "Cannot download" not in str(error) and "no public model" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")
    directory = hub.fetch_file(name, "config.json").parent
    # This class follows tokenizer.json. From version 5, AutoTokenizer skips its Digits step.
    hf_tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    text = TEXT + "!\x04! \U00040000 किताब 猫🙂<|im_end|>  2027"
    assert checkpoint.tokenizer.encode(text) == hf_tokenizer.encode(text)
    assert not checkpoint.tokenizer.has_extended_vocabulary  # so older token directories match
    messages = build_messages("Hi", "Hello!", "2 + 2?")
    tokens = checkpoint.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    encoded = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert tokens == encoded["input_ids"]
    hf_model = AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
    batch = torch.tensor([tokens])
    torch.testing.assert_close(checkpoint.model(batch), hf_model(batch).logits, atol=1e-3, rtol=0)
