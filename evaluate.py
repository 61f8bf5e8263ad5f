"""Evaluate checkpoints: validation loss, metrics of generated text, and standard benchmarks."""

# Imported on first use, so that --help does not wait for torch.
__lazy_modules__ = [
    "data.dataset",
    "evaluation.evaluator",
    "evaluation.generation_metrics",
    "evaluation.report",
    "evaluation.validation_data",
    "model.checkpoint",
    "model.tokenizer",
]

import argparse
import json
import math
from dataclasses import asdict
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cli
from data.dataset import IGNORE_INDEX, Batch, ChatDataset, Corpus, iter_validation_batches
from evaluation.evaluator import Evaluator
from evaluation.generation_metrics import (
    Sample,
    compute_generation_metrics,
    get_reference_chunks,
    get_reference_documents,
    get_reference_replies,
)
from evaluation.report import (
    TaskScore,
    convert_scores_to_json,
    format_checkpoint_name,
    format_task_table,
    format_validation_results,
)
from evaluation.validation_data import find_training_corpus, read_validation_tokens
from model import UserError
from model.checkpoint import Checkpoint, load_checkpoint
from model.settings import Sampling
from model.tokenizer import Tokenizer

REFERENCE_SAMPLE_COUNT = 500
# A pretrained model's context is about 8,192 tokens, whose logits alone would take gigabytes.
PRETRAINED_CONTEXT_LENGTH = 1024
MAX_EXPONENT = 700  # math.exp overflows above 709


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__, "python evaluate.py --checkpoint one/best.pt two/best.pt")
    add = parser.add_argument
    add(
        "--checkpoint",
        type=Path,
        nargs="+",
        action="extend",
        metavar="PATH",
        help=f"checkpoint files, run directories or hf:OWNER/NAME (default: {cli.BEST_CHECKPOINT})",
    )
    add(
        "--context-length",
        type=cli.build_range_parser(int, 1, 10**12),
        metavar="N",
        help="maximum sequence length (default: the model's; for the validation loss of a "
        f"pretrained model, at most {PRETRAINED_CONTEXT_LENGTH})",
    )
    add(
        "--batch-size",
        type=cli.build_range_parser(int, 1, 256),
        metavar="N",
        help="sequences per forward pass (default: automatic; 1 for a modified model)",
    )
    add("--seed", type=int, default=0, metavar="N", help="random seed for generation")
    add("--quantize", choices=["int8"], help="quantize the weights, as generate.py does")
    cli.add_device_options(add, dtype="float32")
    cli.add_ignore_code_changes_option(add)
    add("--json", action="store_true", help="print a JSON object for each checkpoint")

    add = parser.add_argument_group("validation split").add_argument
    add("--data", type=Path, metavar="DIR", help="token directory (default: each checkpoint's own)")
    add(
        "--validation-tokens",
        type=cli.build_range_parser(int, 0, 10**12),
        metavar="N",
        help="approximate number of tokens to evaluate; 0 runs only --tasks (default: all)",
    )
    add(
        "--samples",
        type=cli.build_range_parser(int, 0, 10_000),
        default=32,
        metavar="N",
        help="number of samples to generate for the generation metrics",
    )

    add = parser.add_argument_group("benchmarks (these need: pip install lm-eval)").add_argument
    add(
        "--tasks",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="lm-evaluation-harness tasks or groups, such as blimp lambada_openai arc_easy",
    )
    add("--include-path", type=Path, metavar="DIR", help="directory of additional task YAML files")
    add(
        "--limit",
        type=cli.build_range_parser(float, 0, 10**12, exclude_minimum=True),
        metavar="N",
        help="maximum number of examples per task, or their fraction if below 1 (default: all)",
    )
    add(
        "--num-fewshot",
        type=cli.build_range_parser(int, 0, 10_000),
        metavar="N",
        help="number of few-shot examples in each prompt (default: the task's own)",
    )

    args = parser.parse_args()
    resolve_task_options(parser, args)
    return args


def resolve_task_options(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.tasks:
        args.tasks = [name for names in args.tasks for name in names.split(",")]  # as lm-eval does
        if not find_spec("lm_eval"):
            parser.error("--tasks needs lm-evaluation-harness: pip install lm-eval")
        if args.include_path and not args.include_path.is_dir():
            parser.error(f"--include-path {args.include_path} is not a directory")
        return
    if args.validation_tokens == 0:
        parser.error("--validation-tokens 0 leaves nothing to evaluate without --tasks")
    for name in ("include_path", "limit", "num_fewshot"):
        if getattr(args, name) is not None:
            parser.error(f"--{name.replace('_', '-')} {getattr(args, name)} needs --tasks")


def open_corpus(path: Path, checkpoint: Checkpoint, args: argparse.Namespace) -> Corpus | None:
    """Return the corpus to evaluate on, or None if there are only benchmarks to run."""
    if args.validation_tokens == 0:
        return None
    if args.data:
        return Corpus.open(args.data)
    try:
        return find_training_corpus(path, checkpoint)
    except UserError:
        if args.tasks:
            return None
        raise


def get_context_length(checkpoint: Checkpoint, requested_length: int | None) -> int:
    model_length = checkpoint.model.config.context_length
    return min(model_length, requested_length or model_length)


def build_validation_batches(
    evaluator: Evaluator, corpus: Corpus, context_length: int, args: argparse.Namespace
) -> list[Batch]:
    tokens = read_validation_tokens(corpus, evaluator.checkpoint.tokenizer)
    batch_size = evaluator.select_batch_size(context_length)
    if corpus.has_chats:
        batch_size = args.batch_size or 1  # chats differ in length, and padding costs time
    batches = iter_validation_batches(
        tokens, corpus.validation_mask, context_length, batch_size, args.validation_tokens or 0
    )
    return list(batches)


def evaluate_loss(evaluator: Evaluator, batches: list[Batch]) -> dict[str, Any]:
    loss = evaluator.compute_loss(cli.create_progress_bar(iterable=batches))
    token_bytes = evaluator.checkpoint.tokenizer.pieces
    target_ids = [
        token for _, targets in batches for token in targets[targets != IGNORE_INDEX].tolist()
    ]
    byte_count = sum(len(token_bytes[token]) for token in target_ids)
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, MAX_EXPONENT)),
        "bits_per_byte": loss * len(target_ids) / math.log(2) / max(1, byte_count),
        "tokens": len(target_ids),
    }


def evaluate_generation(
    evaluator: Evaluator, corpus: Corpus, batches: list[Batch], args: argparse.Namespace
) -> dict[str, Any]:
    """Return the metrics of generated documents or replies, and those of the validation split's."""
    corpus_tokenizer, generation_config = Tokenizer(corpus.vocabulary), Sampling()
    max_tokens, eos_token_id = generation_config.max_tokens, corpus_tokenizer.end_of_text
    count = REFERENCE_SAMPLE_COUNT
    prompts: list[Any] = [""]
    if corpus.has_chats:
        eos_token_ids = corpus_tokenizer.eos_token_ids
        prompts, references = get_reference_replies(batches, count, max_tokens, eos_token_ids)
    elif corpus.is_single_document:
        references = get_reference_chunks(corpus.validation, count, max_tokens, eos_token_id)
    else:
        references = get_reference_documents(corpus.validation, count, max_tokens, eos_token_id)

    generator, samples = evaluator.load_generator(), []
    sample_prompts = islice(cycle(prompts), args.samples)
    for result in generator.stories(sample_prompts, generation_config, args.seed):
        tokens = result.tokens
        if corpus.vocabulary != generator.tokenizer.vocabulary:  # n-grams need the same token IDs
            tokens = corpus_tokenizer.encode_ordinary(result.text)
        samples.append(Sample(tokens, result.ended))

    metrics, reference_metrics = compute_generation_metrics([samples, references], corpus.train)
    has_document_boundaries = corpus.has_chats or not corpus.is_single_document
    if not has_document_boundaries and not evaluator.checkpoint.metadata.has_endings:
        del metrics["ended"], reference_metrics["ended"]
    return metrics | {"validation_stories": reference_metrics}


def evaluate_corpus(
    path: Path, evaluator: Evaluator, corpus: Corpus, args: argparse.Namespace
) -> dict[str, Any]:
    """Return the JSON fields that come from the validation split of `corpus`."""
    checkpoint = evaluator.checkpoint
    is_other_text = None  # unknown, unless the checkpoint records its training data
    if checkpoint.data_checksums:
        is_other_text = (
            bool(args.data) and corpus.compute_statistics()[1] != checkpoint.data_checksums
        )
    result: dict[str, Any] = {
        "synthetic": checkpoint.metadata.synthetic or corpus.synthetic,
        "data": str(corpus.directory),
        "other_text": is_other_text,
    }
    default_length = PRETRAINED_CONTEXT_LENGTH if checkpoint.metadata.published else None
    context_length = get_context_length(checkpoint, args.context_length or default_length)
    batches = build_validation_batches(evaluator, corpus, context_length, args)
    cli.log_message(f"Evaluating {path} on {corpus.validation.path}")
    if corpus.validation_mask is not None:
        chats = ChatDataset(corpus.validation, corpus.validation_mask, context_length)
        result["truncation"] = asdict(chats.truncation)
        if description := chats.truncation.describe("validation", context_length):
            cli.log_message(description)
    result |= evaluate_loss(evaluator, batches)
    if args.samples:
        result |= evaluate_generation(evaluator, corpus, batches, args)
    return result


def evaluate_tasks(evaluator: Evaluator, tasks: Any, args: argparse.Namespace) -> list[TaskScore]:
    from evaluation.lm_eval_adapter import LMEvalAdapter  # lm-eval is an optional dependency
    from evaluation.tasks import run_tasks

    context_length = get_context_length(evaluator.checkpoint, args.context_length)
    adapter = LMEvalAdapter(evaluator, context_length, args.seed)
    scores = run_tasks(adapter, tasks, args.limit)
    if adapter.truncated_request_count:
        cli.log_message(
            f"{adapter.truncated_request_count:,} requests were truncated from the left to fit "
            f"context_length={context_length}."
        )
    return scores


def main() -> None:
    args = parse_args()

    # Open all the inputs first, so that an error in the last one wastes no computation.
    paths = args.checkpoint or [cli.BEST_CHECKPOINT]
    checkpoints = [load_checkpoint(path, args.ignore_code_changes) for path in paths]
    corpora = [
        open_corpus(path, checkpoint, args)
        for path, checkpoint in zip(paths, checkpoints, strict=True)
    ]
    tasks = None
    if args.tasks:
        from evaluation.tasks import load_tasks  # lm-eval is an optional dependency

        tasks = load_tasks(args.tasks, args.include_path, args.num_fewshot)
    cli.configure_malloc()

    results, task_tables = [], []
    for path, checkpoint, corpus in zip(paths, checkpoints, corpora, strict=True):
        evaluator = Evaluator(checkpoint, args.device, args.dtype, args.quantize, args.batch_size)
        for note in [*checkpoint.notes, *evaluator.notes]:
            cli.log_message(note)
        result: dict[str, Any] = {
            "checkpoint": str(path),
            "synthetic": checkpoint.metadata.synthetic,
        }
        if corpus:
            result |= evaluate_corpus(path, evaluator, corpus, args)
        if tasks:
            cli.log_message(f"Evaluating {path} on {' '.join(args.tasks)}")
            scores = evaluate_tasks(evaluator, tasks, args)
            result["tasks"] = convert_scores_to_json(scores)
            task_tables.append(format_task_table(format_checkpoint_name(result), scores))
        results.append(result)

    if args.json:
        print(*map(json.dumps, results), sep="\n")
        return
    tables = [format_validation_results(results, corpora), *task_tables]
    print(*filter(None, tables), sep="\n\n")


if __name__ == "__main__":
    cli.run_script(main)
