"""Config files, --dry-run, the AdamW baseline, and the record of what ran."""

import json
import math
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import train
from data.dataset import Batches, TokenDataset
from model import load
from tests.support import (
    ROOT,
    SMALL_RUN_ARGUMENTS,
    encode_documents,
    generate_documents,
    load_weights,
    read_metrics_log,
    train_in_process,
    write_tokens,
)
from training.checkpoint_manager import CheckpointManager
from training.source_snapshot import read_sources

BASELINE = ROOT / "configs/adamw_baseline.toml"


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """An epoch is 4 steps."""
    train_tokens = encode_documents(generate_documents(25))
    data = write_tokens(tmp_path_factory.mktemp("tokens"), train_tokens, train_tokens[:65])
    return ["--data", data, *SMALL_RUN_ARGUMENTS, "--dtype", "float32"]


@pytest.fixture(autouse=True)
def shorten_samples(monkeypatch):
    monkeypatch.setattr("training.logger.SAMPLE_TOKENS", 1)


def read_record(directory):
    return json.loads((directory / "run.json").read_bytes())


def read_config(directory):
    return tomllib.loads((directory / "config.toml").read_text("utf-8"))


def assert_config_repeats_run(directory):
    repeat = directory.with_name("repeat")
    train.main(
        train.parse_args("", ["--config", str(directory / "config.toml"), "--out", str(repeat)]),
        train.Clock(),
    )
    for name in ("last.pt", "best.pt"):
        expected = load_weights(directory / name)
        torch.testing.assert_close(load_weights(repeat / name), expected, atol=0, rtol=0)
    assert read_config(repeat) == read_config(directory)


@pytest.fixture(autouse=True)
def skip_plot(monkeypatch):
    monkeypatch.setattr("training.logger.plot_runs", lambda *_: None)


@pytest.mark.parametrize(
    "options",
    [
        "--epochs 2 --dropout 0.1 --sequences-per-pass 3 --softmax-rows 16 --set kv_heads=1",
        "--steps 3 --soft-tying 0.5 --softmax-rows 16",
        "--tokens 3000 --model bigram --plain",
        f"--steps 3 --config {BASELINE.name}",
    ],
)
def test_config_toml_repeats_run_exactly(arguments, tmp_path, monkeypatch, options):
    monkeypatch.chdir(BASELINE.parent)
    train_in_process(*arguments, *options.split(), "--out", tmp_path / "run")
    assert_config_repeats_run(tmp_path / "run")


def test_config_toml_repeats_extended_fine_tuning(arguments, trained, tmp_path):
    directory = tmp_path / "run"
    train_in_process(*arguments, "--init-from", trained, "--epochs", 1, "--out", directory)
    train_in_process("--resume", "--epochs", 3, "--out", directory)
    history = read_record(directory)["history"]
    assert [entry["length"] for entry in history] == [{"epochs": 1}, {"epochs": 3}]
    assert [entry["effective"]["ema"] for entry in history] == [False, True]
    assert_config_repeats_run(directory)


def test_config_toml_of_timed_auto_run_holds_size_and_steps(tokens_directory, tmp_path):
    options = ["--preset", "auto", "--minutes", 0.005, "--validation-tokens", 1]
    train_in_process("--data", tokens_directory, *options, "--out", tmp_path / "run")
    config, record = read_config(tmp_path / "run"), read_record(tmp_path / "run")
    assert not config.keys() & {"minutes", "preset"}
    assert config["steps"] == read_metrics_log(tmp_path / "run")[-1]["step"]
    # Another length keeps everything that the rules selected.
    options = ["--config", tmp_path / "run/config.toml", "--steps", 2]
    train_in_process(*options, "--out", tmp_path / "other")
    other_record = read_record(tmp_path / "other")
    assert other_record["config"] == record["config"]
    assert other_record["recipe"] == record["recipe"] | {"minutes": 0, "steps": 2}


def test_run_keeps_handwritten_config_toml(arguments, tmp_path):
    (tmp_path / "config.toml").write_text("steps = 1\n")
    with pytest.raises(ValueError, match="would replace .*config.toml"):
        train_in_process(*arguments, "--config", tmp_path / "config.toml", "--out", tmp_path)
    assert (tmp_path / "config.toml").read_text() == "steps = 1\n"


def test_dry_run_prints_settings_and_writes_nothing(arguments, tmp_path, capsys):
    options = "--dry-run --epochs 3 --lookahead 0.5 --softmax-rows 16 --positions learned"
    options += " --gradient-accumulation-steps 2 --gradient-checkpointing"
    train_in_process(*arguments, *options.split(), "--out", tmp_path / "run")
    stdout = capsys.readouterr().out
    expected_phrases = [
        *("Muon", "betas 0.5 0.99", "matrix 0.02", "linear decay", "learned positions", "GGUF"),
        *("8 sequences", "2 gradient accumulation steps", "gradient checkpointing in 2 blocks"),
        *("sampled softmax", "multi-token prediction", "EMA", "early stopping", "unigram"),
    ]
    assert [phrase for phrase in expected_phrases if phrase not in stdout] == []
    assert not list(tmp_path.iterdir())


def test_adamw_baseline_matches_independent_loop(arguments, tmp_path, monkeypatch):
    save_last = CheckpointManager.save_last

    def keep_initial_checkpoint(manager, raise_on_error):
        save_last(manager, raise_on_error)
        if manager.state.step == 0:
            shutil.copy(tmp_path / "last.pt", tmp_path / "initial.pt")

    monkeypatch.setattr(CheckpointManager, "save_last", keep_initial_checkpoint)
    steps, warmup_steps, lr = 30, 3, 0.01
    options = ["--config", BASELINE, "--steps", steps, "--warmup-steps", warmup_steps, "--lr", lr]
    train_in_process(*arguments, *options, "--out", tmp_path)

    model = load(tmp_path / "initial.pt")[0].train()
    decayed = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)]
    others = [weight for weight in model.parameters() if weight not in set(decayed)]
    for weight in model.parameters():
        if weight.ndim == 2:
            assert weight.std().item() == pytest.approx(0.02, rel=0.1)
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(1, (step + 1) / warmup_steps) * (1 + math.cos(math.pi * step / steps)) / 2,
    )
    batches = Batches(TokenDataset(arguments[1] / "train.bin", 32), sequences_per_step=8, seed=0)
    for step, record in zip(range(steps), read_metrics_log(tmp_path)[1:], strict=True):
        inputs, targets = batches.for_step(step)
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert record["learning_rate"] == pytest.approx(scheduler.get_last_lr()[0])
        assert "lookahead" not in record
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    torch.testing.assert_close(
        load_weights(tmp_path / "last.pt"), model.state_dict(), atol=1e-3, rtol=0
    )


def test_record_has_effective_softmax_and_initialization(arguments, tmp_path, monkeypatch):
    def compute_z_loss(model, inputs, targets, lookahead):
        logits = model(inputs).flatten(0, 1)
        z_loss = logits.logsumexp(dim=-1).square().mean()
        return {"loss": F.cross_entropy(logits, targets.flatten()), "z_loss": z_loss}

    def get_effective(name, *options):
        options = [*options, "--steps", 1, "--softmax-rows", 16, "--out", tmp_path / name]
        train_in_process(*arguments, *options)
        effective = read_record(tmp_path / name)["effective"]
        return effective["softmax"], effective["initialization"]

    assert get_effective("default") == ("sampled", "unigram")
    assert get_effective("tied", "--set", "tied_head=true") == ("sampled", "constructor")
    monkeypatch.setattr(train, "next_token_loss", compute_z_loss)
    assert get_effective("z_loss") == ("full", "unigram")


@pytest.mark.parametrize(("is_tied", "expected"), [("false", 0.5), ("true", 0)])
def test_run_reports_soft_tying_only_if_in_effect(arguments, tmp_path, capsys, is_tied, expected):
    options = ["--steps", 1, "--soft-tying", 0.5, "--set", f"tied_head={is_tied}"]
    train_in_process(*arguments, *options, "--out", tmp_path)
    assert read_record(tmp_path)["effective"]["soft_tying"] == expected
    assert ("soft weight tying 0.5" in capsys.readouterr().err) == bool(expected)


def test_resume_keeps_source_of_every_invocation(arguments, tmp_path, monkeypatch):
    train_in_process(*arguments, "--steps", 1, "--out", tmp_path)
    sources = read_sources(Path(train.__file__).resolve())
    assert {"data/dataset.py", "evaluation/loss.py", "cli.py"} < sources.keys()
    edited_source = sources["train.py"] + b"EDITED = True\n"
    monkeypatch.setattr(train, "read_sources", lambda _: sources | {"train.py": edited_source})
    for steps in (2, 3):
        train_in_process("--resume", "--steps", steps, "--out", tmp_path)
    directories = [entry["code_directory"] for entry in read_record(tmp_path)["history"]]
    assert directories == ["code", "code/resume-1", "code/resume-1"]
    assert (tmp_path / "code/train.py.txt").read_bytes() == sources["train.py"]
    assert (tmp_path / "code/resume-1/train.py.txt").read_bytes() == edited_source


def test_read_sources_follows_imports_of_user_modules(tmp_path):
    files = {
        "main.py": 'import os, layers.moe as moe\n"""\nimport of a sentence\n"""\n',
        "layers/__init__.py": "",
        "layers/moe.py": "def build():\n    from . import (\n        router,\n    )\n",
        "layers/router.py": "from .moe import build\n",
        "unused.py": "",
    }
    (tmp_path / "layers").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert read_sources(tmp_path / "main.py").keys() == files.keys() - {"unused.py"}


def test_curve_points_change_neither_weights_nor_best_checkpoint(arguments, tmp_path, monkeypatch):
    train_in_process(*arguments, "--steps", 40, "--out", tmp_path / "curve")
    monkeypatch.setattr(train, "count_curve_points", lambda *_: 0)
    train_in_process(*arguments, "--steps", 40, "--out", tmp_path / "sparse")
    curve_steps, sparse_steps = (
        {record["step"] for record in read_metrics_log(tmp_path / name) if "samples" in record}
        for name in ("curve", "sparse")
    )
    assert curve_steps > sparse_steps
    assert curve_steps >= set(range(0, 41, 4))
    for name in ("last.pt", "best.pt"):
        expected = load_weights(tmp_path / "sparse" / name)
        torch.testing.assert_close(
            load_weights(tmp_path / "curve" / name), expected, atol=0, rtol=0
        )
