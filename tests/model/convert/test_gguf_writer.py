import json
import re
import shutil
import subprocess

import gguf
import jinja2
import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from model import UserError
from model.checkpoint import Checkpoint
from model.convert.gguf_writer import write_gguf
from model.settings import Sampling
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.model.llamas import build_messages, edit_json, write_llama
from tests.support import EOS_TOKEN_ID, ROOT, VOCABULARY, build_random_model, run_script

TEXT = "the cat and  Ann said, “that's it” 🙂\n\n12 "
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="needs llama.cpp on the PATH"
)


def run_llama_cpp(program, gguf_path, *arguments):
    command = [program, "-m", gguf_path, *arguments]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout


def read_metadata(gguf_path):
    return {name: field.contents() for name, field in gguf.GGUFReader(gguf_path).fields.items()}


@pytest.fixture
def base_model_gguf(tmp_path):
    checkpoint = Checkpoint(build_random_model(positions="rope"), Tokenizer(VOCABULARY))
    write_gguf(tmp_path / "model.gguf", checkpoint, quantize=False, model_card="# MicroLM")
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(("quantize", "tolerance"), [(False, 0.004), (True, 0.06)])
def test_gguf_weights_give_same_logits_in_transformers(tmp_path, quantize, tolerance):
    model, path = build_random_model(positions="rope", heads=4, kv_heads=2), tmp_path / "m.gguf"
    write_gguf(path, Checkpoint(model, Tokenizer(VOCABULARY)), quantize, "# MicroLM")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    tensor_types = {tensor.tensor_type.name for tensor in tensors.values()}
    assert tensor_types == {"F32", "Q8_0" if quantize else "F16"}
    metadata = read_metadata(path)
    llama = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=metadata["llama.vocab_size"],
            hidden_size=metadata["llama.embedding_length"],
            intermediate_size=metadata["llama.feed_forward_length"],
            num_hidden_layers=metadata["llama.block_count"],
            num_attention_heads=metadata["llama.attention.head_count"],
            num_key_value_heads=metadata["llama.attention.head_count_kv"],
        )
    )
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in llama.named_parameters():
        tensor = tensors[name_map.get_name(name, try_suffixes=[".weight"])]
        value = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:  # undo llama.cpp's interleaving of RoPE pairs
            value = torch.cat([torch.cat([head[0::2], head[1::2]]) for head in value.split(8)])
        weight.data = value
    tokens = torch.randint(EOS_TOKEN_ID, (2, 32))
    assert (llama(tokens).logits - model(tokens)).norm() < tolerance * model(tokens).norm()


@needs_llama_cpp
@pytest.mark.parametrize("gguf_type", ["f16", "q8_0"])
def test_llama_cpp_generates_same_text(trained, tmp_path, gguf_type):
    path = tmp_path / "model.gguf"
    arguments = ["--format", "gguf", "--gguf-type", gguf_type, "--out", path]
    run_script("export.py", "--checkpoint", trained / "best.pt", *arguments)

    generator = Storyteller.load(trained / "best.pt", "cpu", "float32")
    tokens = json.loads(run_llama_cpp("llama-tokenize", path, "--ids", "-p", TEXT))
    assert tokens == [EOS_TOKEN_ID, *generator.tokenizer.encode(TEXT)]
    arguments = ["-no-cnv", "-p", "Bob met a c", "-n", "16", "--temp", "0", "-t", "1"]
    text = run_llama_cpp("llama-completion", path, *arguments)
    assert text.strip() == generator.tell("Bob met a c", temperature=0, max_tokens=16).strip()


def test_llama_server_gives_same_reply(
    start_llama_server, chat_checkpoint, conversation, tmp_path, run_export
):
    messages, prompt, reply = conversation
    path = run_export(chat_checkpoint, tmp_path / "model.gguf", "--format", "gguf")
    send_request = start_llama_server(path)
    body = {"messages": messages, "temperature": 0, "max_tokens": 6}
    response = send_request("/v1/chat/completions", body)
    assert response["usage"]["prompt_tokens"] == len(prompt)
    assert response["choices"][0]["message"]["content"] == reply


def test_gguf_stores_sampling_defaults(base_model_gguf):
    metadata = read_metadata(base_model_gguf)
    assert metadata["general.sampling.temp"] == pytest.approx(Sampling.temperature)
    for name in ("top_k", "top_p", "min_p"):
        assert metadata[f"general.sampling.{name}"] == getattr(Sampling, name)


def test_llama_server_applies_sampling_defaults(start_llama_server, base_model_gguf):
    settings = start_llama_server(base_model_gguf)("/props")["default_generation_settings"]
    for name in ("temperature", "top_k", "top_p", "min_p"):
        assert settings["params"][name] == pytest.approx(getattr(Sampling, name))


def test_base_model_template_renders_last_user_message(base_model_gguf):
    template = jinja2.Template(read_metadata(base_model_gguf)["tokenizer.chat_template"])
    messages = [
        {"role": "system", "content": "Be kind."},
        *build_messages("Ann", " ran.", "Bob met"),
    ]
    assert template.render(messages=messages) == "Bob met"


def test_gguf_stores_every_eos_token_or_rejects_model(tmp_path, run_export):
    directory = write_llama(tmp_path / "llama", eos_token_id=[0, 2, 40])
    metadata = read_metadata(run_export(directory, tmp_path / "three.gguf", "--format", "gguf"))
    token_ids = [metadata[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot", "eom")]
    assert token_ids == [2, 0, 40]
    edit_json(directory / "generation_config.json", {"eos_token_id": [0, 1, 2, 40]})
    with pytest.raises(UserError, match="at most 3"):
        run_export(directory, tmp_path / "four.gguf", "--format", "gguf")
    assert not (tmp_path / "four.gguf").exists()


@needs_llama_cpp
def test_llama_cpp_matches_added_tokens(tmp_path, run_export):
    directory = write_llama(tmp_path / "llama")
    hf_tokenizer = AutoTokenizer.from_pretrained(directory)
    hf_tokenizer.add_tokens(["<step>", "naïve idea"])
    hf_tokenizer.save_pretrained(directory)
    path = run_export(directory, tmp_path / "model.gguf", "--format", "gguf")
    text = "the<step> a naïve idea<step><step>"
    tokens = json.loads(run_llama_cpp("llama-tokenize", path, "--ids", "-p", text))
    assert tokens == hf_tokenizer.encode(text)


def test_required_gguf_version_has_bytes_to_unicode():
    minimum = re.search(r"gguf>=(\d+)\.(\d+)", (ROOT / "requirements.txt").read_text("utf-8"))
    assert tuple(map(int, minimum.groups())) >= (0, 18)
