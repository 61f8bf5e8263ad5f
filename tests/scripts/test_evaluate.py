import base64
import json
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from data.token_format import DOCUMENT_START_BIT, LOSS_MASK_BIT
from model.checkpoint import load_checkpoint, save
from model.tokenizer import Tokenizer
from tests import support
from tests.support import EOS_TOKEN_ID, SMALL_RUN_ARGUMENTS, run_expecting_error, run_script

CHAT_DIRECTORY = support.ROOT / "tests/data/format_2"


def run_evaluation(*arguments, **options):
    """Run evaluate.py on one checkpoint, and return its JSON object."""
    return json.loads(run_script("evaluate.py", *arguments, "--json", **options).stdout)


def save_chat_model(path, context_length):
    vocabulary = (CHAT_DIRECTORY / "vocabulary.json").read_text("utf-8")
    vocab_size = len(Tokenizer(vocabulary).pieces)
    model = support.build_random_model(vocab_size=vocab_size, context_length=context_length)
    return support.save_model(model, path, vocabulary)


def test_metrics_of_several_checkpoints_match_reference(trained, tokens_directory, tmp_path):
    paths = trained / "best.pt", support.save_model(support.build_random_model(), tmp_path / "m.pt")
    command = "evaluate.py", "--checkpoint", *paths, "--data", tokens_directory
    results = [json.loads(line) for line in run_script(*command, "--json").stdout.splitlines()]
    tokens = torch.tensor(support.encode_documents(support.generate_documents(20, seed=1)))
    for path, result in zip(paths, results, strict=True):
        model = load_checkpoint(path).model
        logits = torch.cat([model(window[None])[0] for window in tokens[:-1].split(32)])
        loss_sum = F.cross_entropy(logits, tokens[1:], reduction="sum").item()
        assert result["tokens"] == len(tokens) - 1
        assert result["loss"] == pytest.approx(loss_sum / result["tokens"], rel=1e-5)
        assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
        byte_count = (tokens[1:] != EOS_TOKEN_ID).sum().item()  # each of these tokens is one byte
        expected_bits = loss_sum / math.log(2) / byte_count
        assert result["bits_per_byte"] == pytest.approx(expected_bits, rel=1e-5)
    assert results[0]["copied"] > 0.5 > results[1]["copied"]
    assert results[0]["ended"] == results[0]["validation_stories"]["ended"] == 1

    table = run_script(*command, "--batch-size", 1, "--samples", 1).stdout.splitlines()
    assert f"{results[1]['loss']:.4f}" in table[2]
    assert table[3].startswith("validation stories")


def test_missing_data_is_reported_in_one_line(trained, tmp_path):
    error = run_expecting_error("evaluate.py", "--checkpoint", trained, "--data", tmp_path)
    assert "no tokens in" in error


def test_default_data_is_training_corpus_and_other_data_is_flagged(tmp_path):
    data_directory = support.write_tokens(tmp_path / "data/tokens")
    run_directory = tmp_path / "checkpoints"
    support.train_in_process(
        "--data", data_directory, *SMALL_RUN_ARGUMENTS, "--steps", 2, "--out", run_directory
    )
    copied_path = shutil.copy(run_directory / "best.pt", tmp_path / "copy.pt")
    arguments = "--samples", 0, "--checkpoint"
    assert run_evaluation(*arguments, copied_path, cwd=tmp_path)["other_text"] is False
    assert run_evaluation(*arguments, run_directory, cwd=data_directory)["other_text"] is False

    support.write_tokens(data_directory, validation=[1, 2, 3])
    command = "evaluate.py", *arguments
    assert "with --data" in run_expecting_error(*command, "checkpoints", cwd=tmp_path)
    assert "other tokens" in run_script(*command, copied_path, "--data", data_directory).stdout


def test_all_checkpoints_are_loaded_before_any_is_evaluated(trained, tmp_path):
    contents = torch.load(trained / "best.pt")
    del contents["weights"]["norm.weight"]
    torch.save(contents, tmp_path / "m.pt")
    error = run_expecting_error("evaluate.py", "--checkpoint", trained, tmp_path / "m.pt")
    assert "norm.weight" in error


def test_text_is_retokenized_for_other_vocabulary(tokens_directory, tmp_path):
    vocabulary = json.loads(support.VOCABULARY)
    vocabulary["tokens"] = vocabulary["tokens"][:256] + [base64.b64encode(b"me").decode()]
    uniform_model = support.build_random_model(vocab_size=258)
    uniform_model.lm_head.weight.data.zero_()
    path = support.save_model(uniform_model, tmp_path / "m.pt", json.dumps(vocabulary))
    result = run_evaluation("--checkpoint", path, "--data", tokens_directory, "--samples", 2)
    # Each document has one token more for EOS and one fewer in "met": one token for each byte.
    assert result["bits_per_byte"] == pytest.approx(math.log2(258))


def test_chat_loss_covers_only_replies(trained, tmp_path):
    path = save_chat_model(tmp_path / "m.pt", context_length=512)
    arguments = "--data", CHAT_DIRECTORY, "--device", "cpu", "--checkpoint"
    result = run_evaluation(*arguments, path, "--samples", 2)

    checkpoint, loss_sum = load_checkpoint(path), 0
    tokens = torch.tensor(np.fromfile(CHAT_DIRECTORY / "val.bin", "<u2").tolist())
    flags = torch.tensor(np.fromfile(CHAT_DIRECTORY / "val.mask", "u1"))
    is_reply, chat_starts = flags & LOSS_MASK_BIT > 0, (flags & DOCUMENT_START_BIT).nonzero()[:, 0]
    for indices in torch.arange(len(tokens)).tensor_split(chat_starts[1:]):
        logits = checkpoint.model(tokens[None, indices[:-1]])[0]
        losses = F.cross_entropy(logits, tokens[indices[1:]], reduction="none")
        loss_sum += losses[is_reply[indices[1:]]].sum().item()
    reply_tokens = tokens[is_reply].tolist()
    assert result["tokens"] == len(reply_tokens) < len(tokens) - 1
    assert result["loss"] == pytest.approx(loss_sum / len(reply_tokens), rel=1e-5)
    byte_count = sum(len(checkpoint.tokenizer.pieces[token]) for token in reply_tokens)
    assert result["bits_per_byte"] == pytest.approx(loss_sum / math.log(2) / byte_count, rel=1e-5)
    assert result["validation_stories"]["ended"] == 1
    assert "--tokenizer-from" in run_expecting_error("evaluate.py", *arguments, trained)


def test_validation_tokens_and_context_length_limit_the_evaluation(trained):
    limits = "--validation-tokens", 8, "--context-length", 8
    result = run_evaluation("--checkpoint", trained, *limits, "--samples", 0, "--device", "cpu")
    tokens = torch.tensor(support.encode_documents(support.generate_documents(1, seed=1)))
    expected = F.cross_entropy(load_checkpoint(trained).model(tokens[None, :8])[0], tokens[1:9])
    assert (result["tokens"], result["loss"]) == (8, pytest.approx(expected.item(), rel=1e-4))


def test_single_document_has_no_eos_rate(tmp_path):
    data_directory = support.write_tokens(tmp_path / "book")
    metadata = json.loads((data_directory / "meta.json").read_bytes())
    metadata["train"]["stories"] = 1
    (data_directory / "meta.json").write_text(json.dumps(metadata))
    save(tmp_path, support.build_random_model(), Tokenizer(support.VOCABULARY), has_endings=False)
    arguments = "--data", data_directory, "--samples", 1, "--device", "cpu"
    result = run_evaluation("--checkpoint", tmp_path, *arguments)
    assert "repeated" in result
    assert "ended" not in result | result["validation_stories"]


def test_chats_that_exceed_context_are_counted(tmp_path):
    data_directory = shutil.copytree(CHAT_DIRECTORY, tmp_path / "chats")
    # A chat of 5 tokens with a reply of 2, and one of 20 whose prompt alone exceeds the context.
    flags = [DOCUMENT_START_BIT, 0, 0] + [LOSS_MASK_BIT] * 2
    flags += [DOCUMENT_START_BIT] + [0] * 16 + [LOSS_MASK_BIT] * 3
    np.array(flags, "u1").tofile(data_directory / "val.mask")
    path = save_chat_model(tmp_path / "m.pt", context_length=8)
    arguments = "--checkpoint", path, "--data", data_directory, "--samples", 0, "--json"
    process = run_script("evaluate.py", *arguments)
    assert "1 of 2 validation chats exceed context_length=8" in process.stderr
    result = json.loads(process.stdout)
    assert (result["tokens"], result["truncation"]["dropped_chat_count"]) == (2, 1)


def test_tasks_without_lm_eval_name_the_install_command():
    script = "import sys; sys.modules['lm_eval'] = None; import evaluate; evaluate.parse_args()"
    assert "pip install lm-eval" in run_expecting_error("-c", script, "--tasks", "blimp")


@pytest.mark.parametrize("option", ["--limit", "--num-fewshot", "--validation-tokens"])
def test_benchmark_options_require_tasks(option):
    value = 0 if option == "--validation-tokens" else 5
    assert "--tasks" in run_expecting_error("evaluate.py", option, value)
