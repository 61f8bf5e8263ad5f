import json
import pickle
import re
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from model.config import ModelConfig
from tests.support import (
    SMALL_MODEL_ARGUMENTS,
    SMALL_RUN_ARGUMENTS,
    VOCABULARY,
    train_in_process,
    write_tokens,
)
from training import defaults
from training.context import Hardware, TrainingData
from training.setup import setup_training
from training.summary import list_notes

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("large"), np.arange(20_000_000) % 200)


def test_context_keeps_tokens_when_files_are_replaced(resolve_context, tmp_path):
    data = write_tokens(tmp_path / "tokens", [7] * 999)
    context = resolve_context("--data", data, *SMALL_RUN_ARGUMENTS)
    write_tokens(data, [8] * 999)
    assert set(context.data.corpus.train[:].tolist()) == {7}


def test_setup_rejects_different_tokens_on_another_node(resolve_setup, tmp_path):
    data = write_tokens(tmp_path / "tokens", [7] * 999)
    message = pickle.dumps(resolve_setup("--data", data, *SMALL_RUN_ARGUMENTS))
    write_tokens(data, [8] * 999)
    distributed = Mock(rank=1, world_size=2, run_on_rank_zero=lambda _: pickle.loads(message))
    with pytest.raises(ValueError, match="differs from the first machine's"):
        setup_training(None, None, distributed)
    (data / "train.bin").unlink()
    with pytest.raises(ValueError, match="no tokens in"):
        pickle.loads(message)


@pytest.mark.parametrize("steps", [5000, 20_000])
def test_defaults_follow_selected_batch_size(resolve_context, large_corpus, steps):
    arguments = ["--data", large_corpus, "--preset", "tiny", "--steps", steps, "--dtype", "float32"]
    automatic = resolve_context(*arguments)
    config = automatic.training_config
    assert config.tokens_per_step > 2048
    explicit = resolve_context(*arguments, "--tokens-per-step", config.tokens_per_step)
    assert (explicit.training_config, explicit.model_config) == (config, automatic.model_config)
    assert config.warmup_steps == min(200, steps // 50 + 1)


def test_auto_preset_grows_with_length_and_corpus(resolve_context, large_corpus, tokens_directory):
    def count_parameters(data, minutes):
        context = resolve_context("--data", data, "--preset", "auto", "--minutes", minutes)
        return context.model_config.block_parameter_count

    largest_count = count_parameters(large_corpus, 600)
    assert count_parameters(tokens_directory, 600) < largest_count
    assert count_parameters(large_corpus, 0.2) < largest_count


def test_auto_preset_prints_sizes_that_repeat_it(tokens_directory, tmp_path, capsys):
    arguments = ["--data", tokens_directory, "--steps", 1, "--validation-tokens", 1]
    train_in_process(*arguments, "--preset", "auto", "--out", tmp_path / "auto")
    stderr = capsys.readouterr().err
    sizes = re.search("--layers.*", stderr)[0].split()
    train_in_process(*arguments, *sizes, "--positions", "rope", "--out", tmp_path / "repeat")
    auto, repeat = (
        json.loads((tmp_path / n / "run.json").read_bytes()) for n in ("auto", "repeat")
    )
    assert (auto["config"], auto["recipe"]) == (repeat["config"], repeat["recipe"])
    assert "tiny" not in stderr
    assert "too large" not in stderr


def test_notes_warn_of_model_too_large_for_corpus(resolve_setup, tokens_directory, monkeypatch):
    monkeypatch.setattr("training.summary.describe_gguf_limitation", lambda _: None)
    setup = resolve_setup("--data", tokens_directory, "--max-memory", 100, "--steps", 1)
    notes = list_notes(setup.context, setup.state, torch.nn.Identity())
    assert "too large for this text. --preset auto" in notes[-1]


def test_dropout_defaults_to_zero(resolve_context, tmp_path):
    data = write_tokens(tmp_path / "tokens", [1] * 60_000)
    arguments = ["--data", data, "--preset", "tiny", "--epochs", 8]
    assert resolve_context(*arguments).model_config.dropout == 0
    assert resolve_context(*arguments, "--dropout", 0.1).model_config.dropout > 0


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
@pytest.mark.parametrize("base", ["best.pt", "last.pt", "."])
def test_fine_tuning_never_replaces_base_checkpoint(
    resolve_setup, trained, tmp_path, base, options
):
    directory = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(ValueError, match="which it starts from") as error:
        resolve_setup("--init-from", directory / base, *options)
    assert "--overwrite" not in str(error.value)


def test_token_mismatch_error_gives_preprocessing_command(resolve_setup, trained, tmp_path):
    def write_tokens_with_command(command, **options):
        meta_path = write_tokens(tmp_path / "tokens", **options) / "meta.json"
        meta_path.write_text(json.dumps(json.loads(meta_path.read_text()) | {"command": command}))
        return meta_path.parent

    vocabulary = json.dumps(json.loads(VOCABULARY) | {"pattern": "(?s)."})
    command = "python prepare --input a.txt --vocab-size 265"
    data = write_tokens_with_command(command, vocabulary=vocabulary)
    with pytest.raises(ValueError, match="`python prepare --input a.txt --tokenizer-from .* --out"):
        resolve_setup("--data", data, "--init-from", trained)

    train_in_process("--data", data, *SMALL_RUN_ARGUMENTS, "--steps", 1, "--out", tmp_path / "run")
    write_tokens_with_command("python prepare --input b.txt", train=[1] * 99)
    with pytest.raises(ValueError, match=f"`{command} --out"):
        resolve_setup("--resume")


def test_short_corpus_error_suggests_working_context_length(tmp_path):
    data = write_tokens(tmp_path / "tokens", range(27), [1, 2])
    arguments = ["--data", data, "--out", tmp_path, *SMALL_MODEL_ARGUMENTS]
    with pytest.raises(ValueError, match="--context-length 16") as error:
        train_in_process(*arguments)
    train_in_process(*arguments, *re.search(r"--context-length \d+", str(error.value))[0].split())
    assert (tmp_path / "best.pt").exists()


@pytest.fixture
def cuda_request(monkeypatch):
    """One epoch of the 190M model on all of TinyStories."""
    monkeypatch.setattr(defaults, "measure_flops", lambda *_: 3e13)
    corpus = Mock(train=range(474_000_000), has_chats=False, vocab_size=50_257)
    data = TrainingData(corpus, token_counts=np.arange(50_257) < 29_000, checksums={})
    hardware = Hardware(torch.device("cuda"), torch.float16, 2**33)
    return defaults.RunRequest({"epochs": 1}, ModelConfig(), data, hardware)


def test_cuda_defaults_use_large_sample_and_one_target(cuda_request):
    config = defaults.fill_defaults(cuda_request)
    assert (config.softmax_rows, config.tokens_per_step) == (8192, 65_536)
    full_softmax = replace(cuda_request, overrides={"epochs": 1, "all_rows": True})
    assert defaults.fill_defaults(full_softmax).softmax_rows == 50_257
    assert cuda_request.data.count_unique_head_rows(ModelConfig(), has_zero_head=True) == 29_001
    assert config.lookahead == config.length_warmup == config.soft_tying == 0


@pytest.mark.parametrize(
    ("epochs", "vocab_size", "is_fine_tuning", "expected"),
    [(1, 50_257, False, 0.5), (3, 50_257, False, 0), (1, 257, False, 0), (1, 50_257, True, 0)],
)
def test_cpu_default_of_soft_tying(cuda_request, epochs, vocab_size, is_fine_tuning, expected):
    request = replace(
        cuda_request,
        overrides={"epochs": epochs},
        model_config=ModelConfig(vocab_size=vocab_size),
        hardware=Hardware(torch.device("cpu"), torch.float32, 2**33),
        is_fine_tuning=is_fine_tuning,
    )
    assert defaults.fill_defaults(request).soft_tying == expected


def test_throughput_estimate_counts_sampled_rows(cuda_request):
    sampled = replace(cuda_request, model_config=ModelConfig(layers=6, width=384, ffn_width=1024))
    full = replace(sampled, overrides={"epochs": 1, "all_rows": True})
    assert defaults.estimate_throughput(full) < 0.8 * defaults.estimate_throughput(sampled)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("minutes", "expected"), [(1.5, False), (30, True)])
def test_cuda_compiles_only_long_runs(
    resolve_context, tokens_directory, monkeypatch, minutes, expected
):
    monkeypatch.setattr(defaults, "measure_flops", lambda *_: 3e13)
    arguments = ["--data", tokens_directory, "--preset", "auto", "--minutes", minutes]
    assert resolve_context(*arguments, device="cuda").runtime_config.compile == expected


def test_mixed_gpus_use_minimum_memory_budget_and_common_dtype(resolve_setup, tokens_directory):
    setup = resolve_setup("--data", tokens_directory, *SMALL_RUN_ARGUMENTS)
    other_rank_values = iter([2**30, torch.float32])
    distributed = Mock(rank=0, world_size=2, device=CPU, run_on_rank_zero=lambda _: setup)
    distributed.all_gather_object = lambda value: [value, next(other_rank_values)]
    hardware = setup_training(None, None, distributed).context.hardware
    assert (hardware.memory_budget_bytes, hardware.dtype) == (2**30, torch.float32)
