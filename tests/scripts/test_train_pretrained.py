"""Fine-tuning a Hugging Face Llama, with `transformers` as the reference."""

import json

import pytest
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

from model.checkpoint import load_checkpoint
from tests.model.llamas import write_llama
from tests.support import generate_documents, read_metrics_log, run_script, train_in_process


def build_chat(question, reply):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def compute_reply_loss(model_directory, chats):
    model = LlamaForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    total, count = 0, 0
    for messages in chats:
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)[
            "input_ids"
        ]
        reply = tokenizer.encode(messages[1]["content"] + "<|im_end|>")
        tokens = torch.tensor([prompt + reply])
        labels = torch.tensor([[-100] * len(prompt) + reply])
        total = total + model(tokens, labels=labels).loss.item() * len(reply)
        count = count + len(reply)
    return total / count


def test_chat_fine_tuning_loss_matches_transformers(tmp_path):
    base, directory = tmp_path / "base", tmp_path / "run"
    write_llama(base, max_position_embeddings=8192)
    chats = [
        build_chat("Tell me" + " more" * (n % 7) + "!" * (n // 7), text)
        for n, text in enumerate(generate_documents(24))
    ]
    for name, part in (("train", chats[:20]), ("validation", chats[20:])):
        lines = (json.dumps({"messages": messages}) + "\n" for messages in part)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines), "utf-8")
    files = "--input", tmp_path / "train.jsonl", "--validation", tmp_path / "validation.jsonl"
    arguments = "--verbatim", "--tokenizer-from", base, "--out", tmp_path / "t"
    run_script("data/data_preprocessing.py", *files, *arguments)

    corpus_tokens = json.loads((tmp_path / "t/meta.json").read_bytes())["train"]["tokens"]
    arguments = (
        "--init-from",
        base,
        "--data",
        tmp_path / "t",
        "--dtype",
        "float32",
        "--out",
        directory,
    )
    train_in_process(
        *arguments, "--tokens-per-step", corpus_tokens, "--sequences-per-pass", 3, "--steps", 4
    )
    first, second, *_, last = read_metrics_log(directory)
    assert first["validation_loss"] == pytest.approx(compute_reply_loss(base, chats[20:]), abs=1e-4)
    assert second["loss"] == pytest.approx(compute_reply_loss(base, chats[:20]), abs=1e-4)
    assert last["validation_loss"] < first["validation_loss"] - 0.5

    train_in_process(*arguments, "--steps", 4, "--tokens-per-step", corpus_tokens, "--overwrite")
    tuned = load_checkpoint(directory)
    assert (tuned.metadata.chats, tuned.metadata.published) == (True, True)
    assert tuned.model.config.context_length == 1024
    run_script("export.py", "--checkpoint", directory, "--out", tmp_path / "tuned")
    assert compute_reply_loss(tmp_path / "tuned", chats[20:]) == pytest.approx(
        last["validation_loss"], abs=1e-4
    )

    # By default the embedding and head have the matrices' rate, and a batch is whole chats.
    train_in_process(*arguments, "--steps", 1, "--overwrite")
    recipe = load_checkpoint(directory / "last.pt").training["recipe"]
    assert recipe["embedding_lr"] == recipe["head_lr"] == recipe["matrix_lr"]
    mean_length = corpus_tokens // 20 - 1  # in an average chat: all its tokens but the last
    assert recipe["tokens_per_step"] == 1024 // mean_length * mean_length
