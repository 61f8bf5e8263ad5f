"""Early stopping, the EMA and best.pt on a small corpus."""

import random
import re

import pytest

from model.checkpoint import load_checkpoint
from tests.support import (
    SMALL_RUN_ARGUMENTS,
    encode_documents,
    generate_documents,
    read_metrics_log,
    train_in_process,
    write_tokens,
)


def generate_random_words(count, seed):
    """Real words in a random order: the spelling can be learned, the order only memorized."""
    words, rng = "the a dog cat sat ran on by mat log big red".split(), random.Random(seed)
    return encode_documents(" ".join(rng.choices(words, k=12)) for _ in range(count))


@pytest.fixture(scope="module")
def small_corpus_arguments(tmp_path_factory):
    data = write_tokens(
        tmp_path_factory.mktemp("small"), generate_random_words(16, 0), generate_random_words(10, 1)
    )
    return "--data", data, *SMALL_RUN_ARGUMENTS, "--no-compile"


def read_validation_losses(directory):
    return {
        r["step"]: r["validation_loss"]
        for r in read_metrics_log(directory)
        if "validation_loss" in r
    }


@pytest.mark.parametrize("length", [("--epochs", 1000), ("--minutes", 600)])
def test_early_stopping_ends_long_run_near_best_loss(
    small_corpus_arguments, tmp_path, capsys, length
):
    for epochs in (4, 16):
        train_in_process(
            *small_corpus_arguments, "--epochs", epochs, "--out", tmp_path / str(epochs)
        )
    train_in_process(*small_corpus_arguments, *length, "--out", tmp_path)
    best = min(read_validation_losses(tmp_path).values())
    assert (
        best
        < min(min(read_validation_losses(tmp_path / name).values()) for name in ("4", "16")) + 0.05
    )
    assert max(read_validation_losses(tmp_path)) < 400
    step, (stdout, _) = load_checkpoint(tmp_path).step, capsys.readouterr()
    assert read_validation_losses(tmp_path)[step] == best
    assert "overfitting" in stdout
    assert re.search(
        rf"early stopping.*\n.*best.pt is from step {step}: validation loss {best:.3f}", stdout
    )


def test_overfit_option_disables_early_stopping(small_corpus_arguments, tmp_path):
    train_in_process(
        *small_corpus_arguments, "--steps", 250, "--overfit", "--dropout", 0, "--out", tmp_path
    )
    assert (
        read_validation_losses(tmp_path)[250] > min(read_validation_losses(tmp_path).values()) + 0.3
    )


def test_fine_tuning_validates_base_and_never_saves_worse_model(trained, tmp_path, capsys):
    data = write_tokens(
        tmp_path / "t",
        encode_documents(generate_documents(60, 5)),
        encode_documents(generate_documents(40, 6)),
    )
    arguments = "--init-from", trained, "--data", data, "--tokens-per-step", 256
    train_in_process(*arguments, "--out", tmp_path / "default")
    before, *_, after = read_validation_losses(tmp_path / "default").values()
    assert after < before + 0.005
    assert f"from {before:.3f} before fine-tuning" in capsys.readouterr().out
    train_in_process(*arguments, "--lr-scale", 10, "--steps", 2, "--out", tmp_path / "high_lr")
    assert read_validation_losses(tmp_path / "high_lr")[2] > before + 0.1
    assert load_checkpoint(tmp_path / "high_lr").step == 0
