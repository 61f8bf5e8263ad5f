"""Export a checkpoint as a directory for transformers, or as a GGUF file for llama.cpp."""

# Imported on first use: importing torch takes seconds, and --help does not need it.
__lazy_modules__ = [
    "evaluation.validation_data",
    "model.checkpoint",
    "model.convert.gguf_writer",
    "model.convert.hf_export",
    "model.convert.llama",
    "model.convert.model_card",
    "model.runtime.atomic_write",
]

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import cli
from evaluation.metrics_file import METRICS_FILE, read_metrics
from evaluation.validation_data import find_training_corpus
from model import UserError
from model.checkpoint import Checkpoint, load_checkpoint, resolve_checkpoint_path
from model.convert.gguf_writer import write_gguf
from model.convert.hf_export import STALE_FILE_PATTERNS, save_hf_model
from model.convert.hub import ADAPTER_CONFIG_FILE, CONFIG_FILE, MODEL_CARD_FILE, get_repository_id
from model.convert.llama import find_llama_mismatch
from model.convert.model_card import Provenance, build_model_card
from model.runtime.atomic_write import atomic_write

DEFAULT_OUTPUT_PATHS = {"hf": Path("exports/microlm"), "gguf": Path("exports/microlm.gguf")}


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__, "python export.py --format gguf --gguf-type q8_0")
    parser.add_argument(
        "--checkpoint",
        type=Path,
        default=cli.BEST_CHECKPOINT,
        metavar="PATH",
        help="checkpoint file, run directory, Hugging Face model directory or hf:OWNER/NAME",
    )
    parser.add_argument(
        "--format",
        choices=list(DEFAULT_OUTPUT_PATHS),
        default="hf",
        help="output format: hf for transformers (any model), gguf for llama.cpp (a Llama only)",
    )
    default_paths = " or ".join(map(str, DEFAULT_OUTPUT_PATHS.values()))
    parser.add_argument(
        "--out",
        type=Path,
        metavar="PATH",
        help=f"output directory or GGUF file (default: {default_paths})",
    )
    parser.add_argument(
        "--gguf-type",
        type=str.lower,
        choices=("f16", "q8_0"),
        help="GGUF weight type: float16, or 8-bit quantization (default: f16)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    cli.add_ignore_code_changes_option(parser.add_argument)
    args = parser.parse_args()
    if args.gguf_type and args.format != "gguf":
        parser.error("--gguf-type needs --format gguf")
    args.out = args.out or DEFAULT_OUTPUT_PATHS[args.format]
    return args


def check_output_path(path: Path, export_format: str, overwrite: bool) -> None:
    """Raise UserError if the export would replace anything but an earlier export."""
    if not path.exists():
        return
    if path.is_dir() != (export_format == "hf") or path.suffix == ".pt":
        raise UserError(f"--out {path} is not an earlier {export_format} export. Change --out.")
    if (path / ADAPTER_CONFIG_FILE).exists():
        raise UserError(
            f"--out {path} holds a PEFT adapter, which transformers would apply to the exported "
            "model. Change --out."
        )
    if (path / MODEL_CARD_FILE).exists() and not (path / CONFIG_FILE).exists():
        raise UserError(
            f"--out {path} is not an earlier hf export, and the model card would replace its "
            f"{MODEL_CARD_FILE}. Change --out."
        )
    is_empty = path.is_dir() and all(child.name.startswith(".") for child in path.iterdir())
    if not is_empty and not overwrite:
        raise UserError(f"--out {path} already exists. Pass --overwrite, or change --out.")


def find_token_directory(checkpoint_path: Path, checkpoint: Checkpoint) -> Path | None:
    try:
        return find_training_corpus(checkpoint_path, checkpoint).directory
    except UserError:
        return None


def build_gguf_error(checkpoint_path: Path, checkpoint: Checkpoint, mismatch: str) -> UserError:
    """Return the error for a non-Llama, with the conversion command if RoPE is all it lacks."""
    message = f"{checkpoint_path} is not a Llama, which GGUF needs: {mismatch}. Use --format hf"
    config = checkpoint.model.config
    if config.kind != "transformer" or config.positions == "rope":
        return UserError(f"{message}.")
    token_directory = find_token_directory(checkpoint_path, checkpoint)
    data_argument = cli.quote_path(token_directory or "TOKEN_DIRECTORY")
    return UserError(
        f"{message}, or convert it: python train.py --init-from {cli.quote_path(checkpoint_path)} "
        f"--positions rope --data {data_argument} --steps 500 --out checkpoints/rope"
    )


def read_provenance(checkpoint_path: Path, checkpoint: Checkpoint) -> Provenance:
    """Read the records of the run that wrote the checkpoint, for the model card."""
    if repository_id := get_repository_id(checkpoint_path):
        return Provenance(base_model=repository_id)
    file_path = resolve_checkpoint_path(checkpoint_path)
    run: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        run = json.loads((file_path.parent / "run.json").read_bytes())
    # The directory may also hold a checkpoint that was copied from another run.
    is_from_run = file_path.name in ("best.pt", "last.pt") and checkpoint.data_checksums
    if not is_from_run or run.get("tokens") != checkpoint.data_checksums:
        return Provenance()

    corpus = run.get("corpus")  # earlier releases did not record it
    if not corpus and (token_directory := find_token_directory(checkpoint_path, checkpoint)):
        corpus = json.loads((token_directory / "meta.json").read_bytes())
    metrics = {}
    with suppress(OSError, UserError):  # a missing or corrupt log only leaves out the scores
        for record in read_metrics(file_path.parent / METRICS_FILE):
            if record["step"] == checkpoint.step and "validation_loss" in record:
                metrics = record
    return Provenance(
        base_model=get_repository_id(run["init_from"] or ""),
        is_fine_tuned=bool(run["init_from"]),
        corpus=corpus or {},
        training_config=run["recipe"] | {"dtype": run["dtype"]},
        metrics=metrics,
    )


def main() -> None:
    args = parse_args()
    check_output_path(args.out, args.format, args.overwrite)
    checkpoint = load_checkpoint(args.checkpoint, args.ignore_code_changes)
    for note in checkpoint.notes:
        cli.log_message(note)

    mismatch = find_llama_mismatch(checkpoint.model)
    if mismatch and args.format == "gguf":
        raise build_gguf_error(args.checkpoint, checkpoint, mismatch)
    is_llama = mismatch is None
    provenance = read_provenance(args.checkpoint, checkpoint)
    model_card = build_model_card(checkpoint, provenance, args.format, is_llama)
    if args.format == "gguf":
        with atomic_write(args.out) as temporary_path:
            write_gguf(temporary_path, checkpoint, args.gguf_type == "q8_0", model_card)
    else:
        with atomic_write(args.out, CONFIG_FILE, STALE_FILE_PATTERNS) as temporary_directory:
            save_hf_model(temporary_directory, checkpoint, is_llama, model_card)

    if mismatch:
        cli.log_message(
            f"This model is not a Llama: {mismatch}. The export includes its code, so load it "
            "with trust_remote_code=True."
        )
    if checkpoint.metadata.synthetic:
        cli.log_message("This model was trained on synthetic stories.")
    print(cli.escape_control_codes(str(args.out)))


if __name__ == "__main__":
    cli.run_script(main)
