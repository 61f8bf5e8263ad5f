"""A run's settings, and the options that set them. It imports no torch, so `--help` is instant."""

import argparse
import ast
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cli import (
    RUN_DIRECTORY,
    ArgumentParser,
    add_device_options,
    add_ignore_code_changes_option,
    build_range_parser,
)
from data.token_format import DEFAULT_DIRECTORY
from model.config import CHOICES, MAX_VALUES, PRESETS, ModelConfig
from training.config_file import apply_config_file, list_options
from training.option_names import (
    ALTERNATIVES,
    MODEL_OPTIONS,
    describe_unknown_option,
    format_flag,
)

MAX_COUNT = 10**12
PYTHON_CONSTANTS = {"true": "True", "false": "False", "none": "None"}


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters, stored as "recipe". The field names are stored keys and option names.

    training/defaults.py resolves each field that is 0, None or "" here, unless the user sets it.
    """

    steps: int = 0  # exactly one of these four is the run's length
    minutes: float = 0
    epochs: float = 0
    tokens: int = 0
    overfit: bool = False  # disables early stopping
    ema: bool | None = None  # validate and save an exponential moving average of the weights
    seed: int = 0
    init: str = "unigram"
    tokens_per_step: int = 0  # the total batch size
    optimizer: str = ""
    schedule: str = "linear"
    warmup_steps: int = 0
    length_warmup: float | None = None  # the fraction of the run that uses short sequences
    lookahead: float | None = None  # multi-token prediction: the second target's initial weight
    soft_tying: float = 0  # the fraction of each update that the embedding and the head share
    matrix_lr: float = 0
    embedding_lr: float = 0.06
    head_lr: float = 0
    gain_lr: float = 0.01  # of the norm weights
    lr_scale: float = 0
    # A rare token's row gets a large gradient once in many steps. A high beta2 retains it, and
    # keeps AdamW from amplifying the small gradients in between.
    betas: tuple[float, float] = (0.5, 0.99)
    adam_eps: float = 1e-10  # well below the gradient of a rare token's row
    weight_decay: float | None = None
    grad_clip: float = 1.0  # the maximum gradient norm; 0 disables clipping
    softmax_rows: int = 0  # the sampled vocabulary size; once resolved, 0 is the full softmax
    all_rows: bool = False  # the full softmax
    plain: bool = False  # eager mode: run nothing from fast/
    validation_tokens: int = 0


@dataclass(frozen=True)
class RuntimeConfig:
    """The execution settings, stored as "machine". Apart from dropout masks, they change the
    weights only by rounding, so a resumed run may change them. None selects automatically."""

    dtype: str | None = None
    compile: bool | None = None
    max_memory: float | None = None
    sequences_per_pass: int | None = None  # the micro-batch size
    recomputed_blocks: int | None = None  # the number of blocks with gradient checkpointing
    save_every: int | None = None
    eval_every: int | None = None
    sample_prompt: str | None = None
    tensorboard: bool = False


def accept_integer(maximum: int = MAX_COUNT, minimum: int = 1) -> dict[str, Any]:
    return {"type": build_range_parser(int, minimum, maximum), "metavar": "N"}


def accept_positive(maximum: float, metavar: Any = "X") -> dict[str, Any]:
    return {"type": build_range_parser(float, 0, maximum, exclude_minimum=True), "metavar": metavar}


def accept_nonnegative(maximum: float, metavar: Any = "X") -> dict[str, Any]:
    return {"type": build_range_parser(float, 0, maximum), "metavar": metavar}


def add_file_options(add: Callable[..., Any]) -> None:
    add(
        "--config",
        type=Path,
        metavar="FILE",
        help="TOML config file, such as a run's config.toml; the command line overrides it",
    )
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help=f"token directory (default: {DEFAULT_DIRECTORY.as_posix()})",
    )
    add("--out", type=Path, metavar="DIR", default=RUN_DIRECTORY, help="output directory")
    add("--resume", action="store_true", help="resume the run in --out, with its own settings")
    add("--overwrite", action="store_true", help="replace the run in --out")
    add("--init-from", metavar="PATH", help="fine-tune this checkpoint, run or hf:OWNER/NAME")
    add(
        "--dry-run",
        action="store_true",
        help="print the resolved settings and the memory plan, and write nothing",
    )
    add_ignore_code_changes_option(add)


def add_length_options(add: Callable[..., Any]) -> None:
    add("--steps", **accept_integer(), help="number of optimizer steps")
    add("--tokens", **accept_integer(10**15), help="number of training tokens, in whole steps")
    add("--epochs", **accept_positive(10**6), help="number of passes over the training tokens")
    add("--minutes", **accept_positive(10**6), help="wall time, including start-up and compilation")


def add_model_options(add: Callable[..., Any]) -> None:
    add(
        "--model",
        dest="kind",
        choices=CHOICES["kind"],
        help="model type (default: transformer)",
    )
    add(
        "--preset",
        choices=[*PRESETS, "auto"],
        help="model size: 190M, 49M or 21M parameters, or selected from the run's length, the "
        "hardware and the data (default: microlm)",
    )
    add(
        "--positions",
        choices=CHOICES["positions"],
        help="position embedding type; a GGUF export needs rope",
    )
    size_help = {
        "width": "hidden size",
        "layers": "number of transformer blocks",
        "heads": "number of attention heads",
        "ffn_width": "intermediate size of the feed-forward layer",
        "context_length": "context length in tokens",
    }
    for name, help_text in size_help.items():
        add(format_flag(name), **accept_integer(MAX_VALUES[name]), help=help_text)
    add(
        "--dropout",
        **accept_nonnegative(0.99, "P"),
        help="dropout probability for embeddings and residual branches (default: 0)",
    )
    add(
        "--set",
        type=parse_model_field,
        nargs="+",
        action="extend",
        metavar="NAME=VALUE",
        help="set any field of ModelConfig in model/config.py, including one that you have added",
    )
    add(
        "--init",
        choices=("unigram", "normal", "constructor"),
        help="weight initialization: the constructor's with a unigram prior in the head, normal "
        "with a standard deviation of 0.02, or the constructor's alone (default: unigram)",
    )


def add_optimization_options(add: Callable[..., Any]) -> None:
    add("--seed", **accept_integer(2**32 - 1, minimum=0), help="random seed (default: 0)")
    add("--batch-size", **accept_integer(2**24), help="batch size in sequences per optimizer step")
    add(
        "--tokens-per-step",
        **accept_integer(2**24),
        help="batch size in tokens (default: about twice the square root of the run's tokens)",
    )
    optimizer_help = "optimizer of the blocks' matrices (default: muon; adamw if pretrained)"
    add("--optimizer", choices=("muon", "adamw"), help=optimizer_help)
    add(
        "--lr",
        **accept_positive(10),
        help="peak learning rate of every parameter group; needs the adamw optimizer",
    )
    add(
        "--matrix-lr",
        **accept_positive(10),
        help="peak learning rate of the blocks' matrices (default: 0.02 with muon, 0.3 / width "
        "with adamw, 0.6 / width if pretrained)",
    )
    add(
        "--embedding-lr",
        **accept_positive(10),
        help="peak learning rate of the embeddings (default: 0.06; 0.6 / width if pretrained)",
    )
    add(
        "--head-lr",
        **accept_positive(10),
        help="peak learning rate of the LM head (default: 3 / width, at most 0.01; 0.6 / width if "
        "pretrained)",
    )
    add(
        "--gain-lr",
        **accept_positive(10),
        help="peak learning rate of the RMSNorm weights (default: 0.01)",
    )
    add(
        "--lr-scale",
        **accept_positive(10),
        help="multiplier of every learning rate (default: 1; lower when fine-tuning without --lr)",
    )
    add(
        "--schedule",
        choices=("linear", "cosine", "constant"),
        help="learning-rate schedule after warmup; linear is constant for 40%% of the run, and "
        "both decays end at 0 (default: linear)",
    )
    add(
        "--warmup-steps",
        **accept_integer(minimum=0),
        help="linear learning-rate warmup steps (default: 2%% of total steps, at most 200)",
    )
    add(
        "--betas",
        **accept_nonnegative(0.999999, ("B1", "B2")),
        nargs=2,
        help="AdamW's betas (default: 0.5 0.99)",
    )
    add("--adam-eps", **accept_positive(1), help="AdamW's epsilon (default: 1e-10)")
    add(
        "--weight-decay",
        **accept_nonnegative(10),
        help="decoupled weight decay of the blocks' matrices and the head (default: 0.08; up to "
        "0.3 over several epochs; 0 if pretrained)",
    )
    add(
        "--grad-clip",
        **accept_nonnegative(10**6),
        help="gradient clipping: the maximum norm, or 0 to disable it (default: 1)",
    )


def add_technique_options(add: Callable[..., Any]) -> None:
    add_switch = partial(add, action=argparse.BooleanOptionalAction)
    add(
        "--length-warmup",
        **accept_nonnegative(1),
        help="sequence-length warmup: the fraction of the run with 128-token sequences (default: "
        "0.8 for a new RoPE model on a CPU, otherwise 0)",
    )
    add(
        "--lookahead",
        **accept_nonnegative(1),
        help="multi-token prediction: the initial loss weight of the token after next (default: "
        "0.5 for a new model in 200 or more CPU steps, otherwise 0)",
    )
    add(
        "--soft-tying",
        **accept_nonnegative(0.9),
        help="soft weight tying: the fraction of each update that the embedding and the head share "
        "(default: 0.5 where --lookahead is on by default, for at most 2 epochs and over 8,192 "
        "token IDs; otherwise 0)",
    )
    add(
        "--softmax-rows",
        **accept_integer(2**16),
        help="sampled softmax: token IDs per step (default: about 1,024 or more; 8,192 on CUDA)",
    )
    add_switch("--all-rows", help="full softmax in place of the sampled softmax")
    add_switch(
        "--ema",
        help="validate and save an exponential moving average (EMA) of the weights (default: in a "
        "run of over 2 epochs, unless --overfit)",
    )
    add_switch("--overfit", help="disable early stopping, and the default EMA")
    add_switch(
        "--plain", help="eager mode: no sampled softmax, fused attention kernel or torch.compile"
    )
    add(
        "--validation-tokens",
        **accept_integer(),
        help="tokens per validation (default: 2,048 to 32,768 on a CPU; 131,072 on a GPU)",
    )


def add_logging_options(add: Callable[..., Any]) -> None:
    add(
        "--save-every",
        **accept_integer(),
        help="checkpoint interval in steps; last.pt is also saved every 3 minutes",
    )
    add(
        "--eval-every",
        **accept_integer(),
        help="validation interval in steps (default: up to 10 times a run, and every 1,000 steps)",
    )
    add(
        "--sample-prompt",
        metavar="TEXT",
        help="prompt of the sample at each validation (default: the validation text's start)",
    )
    add("--tensorboard", action=argparse.BooleanOptionalAction, help="also log to TensorBoard")


def add_runtime_options(add: Callable[..., Any]) -> None:
    add_switch = partial(add, action=argparse.BooleanOptionalAction)
    add_device_options(add)
    add_switch(
        "--compile",
        help="use torch.compile (default: in a run of over 5 minutes on CUDA, or 15 on a CPU)",
    )
    add(
        "--max-memory",
        **accept_positive(10**6, "GIB"),
        help="memory budget for tensors (default: most of the free memory)",
    )
    add(
        "--gradient-accumulation-steps",
        **accept_integer(10**6),
        help="gradient accumulation: micro-batches per step in each process; the batch size is "
        "unchanged",
    )
    add(
        "--sequences-per-pass",
        **accept_integer(10**6),
        help="micro-batch size in sequences (default: the fastest that fits in memory)",
    )
    add_switch("--gradient-checkpointing", help="gradient checkpointing in every block")
    add(
        "--recomputed-blocks",
        **accept_integer(MAX_VALUES["layers"], minimum=0),
        help="gradient checkpointing in N blocks (default: as many as the memory budget requires)",
    )


def build_parser(description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description, "python train.py --preset auto --minutes 5")
    groups = {
        "files": add_file_options,
        "total length (default: one epoch)": add_length_options,
        "model (the preset sets the defaults)": add_model_options,
        "optimization": add_optimization_options,
        "techniques": add_technique_options,
        "logging (may change on --resume)": add_logging_options,
        "runtime (may change on --resume)": add_runtime_options,
    }
    for title, add_options in groups.items():
        add_options(parser.add_argument_group(title).add_argument)
    return parser


def parse_args(description: str | None, argv: list[str] | None = None) -> argparse.Namespace:
    """Parse the command line and --config. A setting that neither gives is None, so that a
    resumed run can tell it from a default."""
    parser = build_parser(description)
    options = list_options(parser)
    unset_args = argparse.Namespace(**{action.dest: None for action in options.values()})
    args, unknown_arguments = parser.parse_known_args(argv, unset_args)
    if unknown_arguments:
        parser.error(describe_unknown_option(unknown_arguments[0], options, format_flag))
    args.extensions = []
    if args.config:
        apply_config_file(parser, args)
    for action in options.values():
        if getattr(args, action.dest) is None:
            setattr(args, action.dest, action.default)
    if args.betas:
        args.betas = tuple(args.betas)

    for names in ALTERNATIVES:
        flags = [format_flag(name) for name in names if getattr(args, name) is not None]
        if len(flags) > 1:
            parser.error(f"{flags[0]} is not allowed with {flags[1]}; choose one")
    if args.resume and args.overwrite:
        parser.error("--resume keeps the run and --overwrite replaces it; choose one")
    if args.plain and args.compile:
        parser.error("--plain disables every fast path, and --compile is one; choose one")
    if args.tensorboard and not find_spec("tensorboard"):
        parser.error("--tensorboard needs its package: pip install tensorboard")
    return args


def parse_model_field(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE, where VALUE has the type of that `ModelConfig` field's default."""
    name, separator, value_text = text.partition("=")
    name = name.replace("-", "_")
    defaults = asdict(ModelConfig())
    if not separator or name not in defaults:
        names = ", ".join(defaults)
        raise argparse.ArgumentTypeError(f"needs NAME=VALUE, not {text!r}. The names are {names}")
    default = defaults[name]
    if isinstance(default, str):
        return name, value_text
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(PYTHON_CONSTANTS.get(value_text, value_text))
        if default is None or type(value) is type(default):
            return name, value
        if (type(value), type(default)) in ((int, float), (list, tuple)):
            return name, type(default)(value)
    raise argparse.ArgumentTypeError(f"{name} needs a value like {default}, not {value_text!r}")


def get_model_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the `ModelConfig` fields that the user set, by their own options or by --set."""
    values = {name: getattr(args, name) for name in MODEL_OPTIONS}
    overrides = {name: value for name, value in values.items() if value is not None}
    return overrides | dict(args.set or ())
