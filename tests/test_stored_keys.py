"""The keys of every released file format. Most are dataclass fields that `asdict` writes, so
renaming a field changes a format. A format may gain keys, and must keep each of these."""

import json

import pytest
import torch

from tests.support import SMALL_RUN_ARGUMENTS, read_metrics_log, run_script

CHECKPOINT_KEYS = """microlm_format config weights vocabulary fingerprint step tokens training
    synthetic has_endings chats published"""
MODEL_CONFIG_KEYS = """kind vocab_size width layers heads ffn_width context_length positions dropout
    kv_heads tied_head rope_base norm_epsilon"""
WEIGHT_NAMES = """token_embedding position_embedding norm lm_head blocks.0.attention_norm
    blocks.0.attention.qkv blocks.0.attention.out blocks.0.ffn_norm blocks.0.ffn.w1 blocks.0.ffn.w2
    blocks.0.ffn.w3"""
TRAINING_KEYS = """recipe machine position given device_type data command checksums init_from
    expected weights optimizer"""
RECIPE_KEYS = """steps minutes epochs overfit seed tokens_per_step optimizer schedule warmup_steps
    length_warmup lookahead matrix_lr embedding_lr head_lr gain_lr lr_scale weight_decay
    softmax_rows all_rows plain validation_tokens"""
MACHINE_KEYS = """dtype compile max_memory sequences_per_pass recomputed_blocks save_every
    eval_every sample_prompt tensorboard"""
POSITION_KEYS = """step progress first_step last_step seconds skipped start_loss low_loss low_step
    stopped_early"""
META_KEYS = "format chats source command synthetic verbatim vocab_size split train validation"
SPLIT_KEYS = """stories tokens bytes records_read empty_dropped chats_read unanswered_dropped
    turns_read turns_not_text characters_repaired surrogates_replaced duplicates_removed
    shared_bytes_removed"""
METRICS_KEYS = """step tokens loss lookahead gradient_norm rate skipped seconds step_seconds
    validation_loss validation_margin samples"""
RUN_KEYS = "finished given config recipe parameters init_from tokens synthetic device dtype code"


def find_missing_keys(stored, expected_keys):
    return set(expected_keys.split()) - set(stored)


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds a corpus, its tokens, a run with each kind of positions, and an export."""
    root = tmp_path_factory.mktemp("formats")
    run_script("data/data_sample.py", "--stories", 100, "--out", root / "corpus")
    arguments = ["--input", root / "corpus", "--vocab-size", 300, "--out", root / "tokens"]
    run_script("data/data_preprocessing.py", *arguments)
    for positions in ("learned", "rope"):
        arguments = ["--data", root / "tokens", "--out", root / positions, "--steps", 2]
        run_script(
            "train.py",
            *SMALL_RUN_ARGUMENTS,
            *arguments,
            "--positions",
            positions,
            "--lookahead",
            0.5,
        )
    run_script("export.py", "--checkpoint", root / "rope", "--out", root / "export")
    return root


def test_stored_keys_of_checkpoint_and_run_directory(directory):
    checkpoint = torch.load(directory / "learned/last.pt", weights_only=True)
    assert not find_missing_keys(checkpoint, CHECKPOINT_KEYS)
    assert not find_missing_keys(checkpoint["config"], MODEL_CONFIG_KEYS)
    weight_names = [name.removesuffix(".weight") for name in checkpoint["weights"]]
    assert not find_missing_keys(weight_names, WEIGHT_NAMES)

    training = checkpoint["training"]
    assert not find_missing_keys(training, TRAINING_KEYS)
    assert not find_missing_keys(training["recipe"], RECIPE_KEYS)
    assert not find_missing_keys(training["machine"], MACHINE_KEYS)
    assert not find_missing_keys(training["position"], POSITION_KEYS)
    assert not find_missing_keys(training["optimizer"], "optimizers scaler")

    # Optimizer state is matched to parameter groups by index, so their order is stored too.
    adamw, muon = training["optimizer"]["optimizers"]
    assert [group["peak_lr"] for group in adamw["param_groups"]] == [0.06, 0.01, 0.01]
    assert [len(group["params"]) for group in adamw["param_groups"]] == [2, 1, 5]
    assert [group["stacked"] for group in muon["param_groups"]] == [False, True]
    assert list(muon["state"][0]) == ["momentum"]

    logged_keys = {key for record in read_metrics_log(directory / "learned") for key in record}
    assert not find_missing_keys(logged_keys, METRICS_KEYS)
    assert not find_missing_keys(read_json(directory / "learned/run.json"), RUN_KEYS)


def test_stored_keys_of_corpus_tokens_and_export(directory):
    manifest = read_json(directory / "corpus/microlm-corpus.json")
    assert not find_missing_keys(manifest, "description synthetic train validation")

    meta = read_json(directory / "tokens/meta.json")
    assert not find_missing_keys(meta, META_KEYS)
    assert not find_missing_keys(meta["train"], SPLIT_KEYS)
    assert not find_missing_keys(meta["validation"], SPLIT_KEYS)
    assert not find_missing_keys(read_json(directory / "tokens/vocabulary.json"), "pattern tokens")

    exported = read_json(directory / "export/config.json")["microlm"]
    assert not find_missing_keys(exported, "pattern synthetic has_endings chats published")
