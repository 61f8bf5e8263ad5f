import re
import tomllib
from dataclasses import asdict, fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT, SMALL_MODEL_ARGUMENTS
from training.config import RuntimeConfig, TrainingConfig, build_parser, parse_args
from training.config_file import format_table, list_options
from training.option_names import SYNONYMS, is_set_field

OPTIONS = list_options(build_parser(""))
# Each option's arguments, and the resolved fields that they must give. None is a default.
EXPECTED_FIELDS = {
    "--steps 7": {"steps": 7},
    "--tokens 5000": {"tokens": 5000},
    "--epochs 0.5": {"epochs": 0.5},
    "--minutes 0.25": {"minutes": 0.25},
    "--model bigram": {"kind": "bigram", "layers": 0},
    "--preset microlm": {"positions": "learned"},
    "--positions learned": {"positions": "learned"},
    "--width 48": {"width": 48},
    "--layers 3": {"layers": 3},
    "--heads 4": {"heads": 4},
    "--ffn-width 80": {"ffn_width": 80},
    "--context-length 16": {"context_length": 16},
    "--dropout 0.2": {"dropout": 0.2},
    "--set kv_heads=1 rope_base=500": {"kv_heads": 1, "rope_base": 500.0},
    "--init normal": {"init": "normal"},
    "--seed 5": {"seed": 5},
    "--batch-size 3": {"tokens_per_step": 96},
    "--tokens-per-step 64": {"tokens_per_step": 64},
    "--optimizer adamw": {"optimizer": "adamw"},
    "--lr 0.007 --optimizer adamw": dict.fromkeys(
        ["matrix_lr", "embedding_lr", "head_lr", "gain_lr"], 0.007
    ),
    "--matrix-lr 0.007": {"matrix_lr": 0.007},
    "--embedding-lr 0.007": {"embedding_lr": 0.007},
    "--head-lr 0.007": {"head_lr": 0.007},
    "--gain-lr 0.007": {"gain_lr": 0.007},
    "--lr-scale 2": {"lr_scale": 2},
    "--schedule constant": {"schedule": "constant"},
    "--warmup-steps 0": {"warmup_steps": 0},
    "--betas 0.8 0.9": {"betas": (0.8, 0.9)},
    "--adam-eps 1e-6": {"adam_eps": 1e-6},
    "--weight-decay 0": {"weight_decay": 0},
    "--grad-clip 0": {"grad_clip": 0},
    "--length-warmup 0": {"length_warmup": 0},
    "--soft-tying 0.2": {"soft_tying": 0.2},
    "--lookahead 0.3": {"lookahead": 0.3},
    "--softmax-rows 17": {"softmax_rows": 17},
    "--all-rows": {"all_rows": True, "softmax_rows": 0},
    "--ema": {"ema": True},
    "--overfit": {"overfit": True},
    "--plain": {"plain": True},
    "--validation-tokens 99": {"validation_tokens": 99},
    "--save-every 3": {"save_every": 3},
    "--eval-every 3": {"eval_every": 3},
    "--sample-prompt Hi": {"sample_prompt": "Hi"},
    "--tensorboard": {"tensorboard": True},
    "--dtype float16": {"dtype": "float16"},
    "--compile": {"compile": True},
    "--max-memory 1.5": {"max_memory": 1.5},
    "--gradient-accumulation-steps 4 --batch-size 12": {"sequences_per_pass": 3},
    "--sequences-per-pass 2": {"sequences_per_pass": 2},
    "--gradient-checkpointing": {"recomputed_blocks": 2},
    "--recomputed-blocks 1": {"recomputed_blocks": 1},
}
NON_FIELD_OPTIONS = "config data out resume overwrite init_from dry_run ignore_code_changes device"


@pytest.fixture
def resolve_fields(resolve_context, tokens_directory, monkeypatch):
    monkeypatch.setattr("training.config.find_spec", lambda _: True)

    def resolve(*arguments):
        context = resolve_context("--data", tokens_directory, *SMALL_MODEL_ARGUMENTS, *arguments)
        configs = context.model_config, context.training_config, context.runtime_config
        return {name: value for config in configs for name, value in asdict(config).items()}

    return resolve


def write_config(directory, text):
    path = directory / "run.toml"
    path.write_text(text, encoding="utf-8")
    return str(path)


def get_parse_error(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_error:
        parse_args("", list(arguments))
    stderr = capsys.readouterr().err
    assert (exit_error.value.code, stderr.count("\n")) == (2, 1)
    return stderr


def test_options_each_set_their_config_field(resolve_fields):
    default_fields = resolve_fields()
    for arguments, expected in EXPECTED_FIELDS.items():
        resolved = resolve_fields(*arguments.split())
        for name, value in expected.items():
            assert resolved[name] == value != default_fields[name], arguments
    tested = {arguments.split()[0][2:].replace("-", "_") for arguments in EXPECTED_FIELDS}
    assert tested | set(NON_FIELD_OPTIONS.split()) == OPTIONS.keys()
    for field in (*fields(TrainingConfig), *fields(RuntimeConfig)):
        assert field.name in tested


def test_options_page_lists_every_option():
    page = (ROOT / "docs/train-options.md").read_text("utf-8")
    documented = re.findall(r"^\| `(--[a-z-]+)", page, re.MULTILINE)
    assert sorted(documented) == sorted(action.option_strings[0] for action in OPTIONS.values())


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--max-iters", "--steps"),
        ("--n_layer=4", "--layers"),
        ("--block-size", "--context-length"),
        ("--eval-interval", "--eval-every"),
        ("--train.micro_batch_size", "--sequences-per-pass"),
        ("--batch_size", "--batch-size"),
        ("--num_key_value_heads", "--set kv_heads="),
        ("--warmup-step", "--warmup-steps"),
    ],
)
def test_unknown_option_error_names_equivalent_option(capsys, option, expected):
    assert f"use {expected}." in get_parse_error(capsys, option, "4")


def test_synonyms_map_foreign_names_to_real_options():
    synonyms = " ".join(SYNONYMS.values()).split()
    assert len(synonyms) == len(set(synonyms) - OPTIONS.keys())
    assert all(name in OPTIONS or is_set_field(name) for name in SYNONYMS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_iters = 5", "'max_iters'; use steps"),
        ("kv_heads = 1", "use set.kv_heads"),
        ("[trainer]\nsteps = 5", "'trainer'"),
        ('steps = "5"', "steps needs a number, not '5'"),
        ("steps = 1.5", "steps needs a whole number"),
        ("steps = true", "steps needs a number"),
        ("lr = nan", "lr needs a number above 0"),
        ("plain = 1", "plain needs true or false"),
        ("betas = 0.9", "betas needs a list of 2"),
        ("data = 3", "data needs a string"),
        ('schedule = "step"', "schedule needs linear or cosine or constant"),
        ('set.kv_heads = "1"', "kv_heads has the wrong type"),
        ("batch_size = 1\nbatch-size = 2", "batch-size is given twice"),
        ("steps = 5\nepochs = 1", "--steps is not allowed with --epochs"),
        ("steps =", "line 1"),
    ],
)
def test_config_file_error_names_key(capsys, tmp_path, text, message):
    assert message in get_parse_error(capsys, "--config", write_config(tmp_path, text + "\n"))


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("seed = 1\nsteps = 5", "--seed 0", {"seed": 0, "steps": 5}),
        ("steps = 5", "--epochs 2", {"steps": None, "epochs": 2}),
        ("tokens_per_step = 64", "--batch-size 4", {"tokens_per_step": None}),
        ("all_rows = true", "--no-all-rows", {"all_rows": False}),
        ("width = 64", "--preset small", {"width": None}),
        ("head_lr = 0.1\nlr_scale = 0.5", "--lr 0.01", {"head_lr": None, "lr_scale": None}),
        ('optimizer = "adamw"\nlr = 0.01', "--optimizer muon", {"lr": None}),
        ('device = "cuda"\ndtype = "float16"', "--device cpu", {"dtype": None}),
        (
            "set.kv_heads = 1",
            "--set tied_head=true",
            {"set": [("kv_heads", 1), ("tied_head", True)]},
        ),
    ],
)
def test_command_line_overrides_config_file(tmp_path, text, arguments, expected):
    args = parse_args("", ["--config", write_config(tmp_path, text), *arguments.split()])
    assert {name: getattr(args, name) for name in expected} == expected


@given(st.text() | st.floats(allow_nan=False, allow_infinity=False) | st.lists(st.integers()))
def test_format_table_round_trips_through_toml(value):
    assert tomllib.loads(format_table({"key": value, "unset": None})) == {"key": value}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--lr 0.001", "Muon.* --lr-scale"),
        ("--batch-size 8 --gradient-accumulation-steps 5", "Use 4"),
        ("--set vocab_size=300", "--vocab-size"),
    ],
)
def test_setup_rejects_contradictory_options(resolve_fields, arguments, message):
    with pytest.raises(ValueError, match=message):
        resolve_fields(*arguments.split())
