"""The output of evaluate.py: its tables, and the benchmark scores as JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cli
from data.dataset import Corpus

LOSS_COLUMN_FORMATS = {
    "loss": ".4f",
    "perplexity": ".2f",
    "bits_per_byte": ".4f",
    "tokens": ",",
    "ended": ".0%",
    "repeated": ".1%",
    "copied": ".1%",
}


@dataclass(frozen=True)
class TaskScore:
    """One metric of one benchmark task or group."""

    task: str
    metric: str
    filter_name: str  # how lm-eval extracted the answer from a generated text, or "none"
    value: float
    stderr: float | None
    chance: float | None
    sample_count: int
    num_fewshot: int | None
    is_subtask: bool  # whether the score of a group includes this one

    def format_key(self, suffix: str = "") -> str:
        """Return "acc", "acc_stderr" or, with a filter, "exact_match_stderr,strict-match"."""
        if self.filter_name == "none":
            return self.metric + suffix
        return f"{self.metric}{suffix},{self.filter_name}"


def convert_scores_to_json(scores: list[TaskScore]) -> dict[str, dict[str, Any]]:
    tasks: dict[str, dict[str, Any]] = {}
    for score in scores:
        entry = tasks.setdefault(score.task, {})
        entry[score.format_key()] = score.value
        entry[score.format_key("_stderr")] = score.stderr
        entry[score.format_key("_chance")] = score.chance
        entry["sample_count"] = score.sample_count
        entry["num_fewshot"] = score.num_fewshot
    return tasks


def format_checkpoint_name(result: dict[str, Any]) -> str:
    if result["synthetic"]:
        return f"{result['checkpoint']} (synthetic)"
    return result["checkpoint"]


def format_validation_results(results: list[dict[str, Any]], corpora: list[Corpus | None]) -> str:
    """Return a row for each checkpoint and for each corpus's reference samples, then any notes."""
    rows, notes = [], []
    reference_rows: dict[Path, dict[str, Any]] = {}
    for result, corpus in zip(results, corpora, strict=True):
        if corpus is None:
            continue
        rows.append(result)
        if result["other_text"]:
            notes.append(f"{result['checkpoint']} trained on other tokens than {result['data']}.")
        elif result["other_text"] is None:
            notes.append(
                f"{result['checkpoint']} does not record whether it trained on {result['data']}."
            )
        if "validation_stories" in result and corpus.directory not in reference_rows:
            name = "validation replies" if corpus.has_chats else "validation stories"
            if reference_rows:
                name += f" in {corpus.directory}"
            reference_row = {"checkpoint": name, "synthetic": corpus.synthetic}
            reference_rows[corpus.directory] = reference_row | result["validation_stories"]
    if len({row["data"] for row in rows}) > 1:
        notes.append("Each was evaluated on its own data. To compare them on one text, use --data.")
    if not rows:
        return ""
    table = format_loss_table([*rows, *reference_rows.values()])
    return "\n".join([table, *map(cli.escape_control_codes, notes)])


def format_loss_table(results: list[dict[str, Any]]) -> str:
    """Return a row for each result, with the columns that at least one of them has."""
    columns = [name for name in LOSS_COLUMN_FORMATS if any(name in result for result in results)]
    rows = [["checkpoint", *(name.replace("_", " ") for name in columns)]]
    for result in results:
        cells = [format_cell(result.get(name), LOSS_COLUMN_FORMATS[name]) for name in columns]
        rows.append([format_checkpoint_name(result), *cells])
    return align_columns(rows, text_column_count=1)


def format_task_table(checkpoint_name: str, scores: list[TaskScore]) -> str:
    """Return a row for each score, except those that a group's score includes."""
    rows = [[checkpoint_name, "metric", "value", "stderr", "chance", "samples", "shots"]]
    for score in scores:
        if score.is_subtask:
            continue
        estimates = [format_cell(x, ",.4f") for x in (score.value, score.stderr, score.chance)]
        counts = [format_cell(count, ",") for count in (score.sample_count, score.num_fewshot)]
        rows.append([score.task, score.format_key(), *estimates, *counts])
    return align_columns(rows, text_column_count=2)


def format_cell(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def align_columns(rows: list[list[str]], text_column_count: int) -> str:
    """Left-align the first `text_column_count` columns, and right-align the others."""
    rows = [[cli.escape_control_codes(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        text_cells = map(str.ljust, row[:text_column_count], widths)
        number_cells = map(str.rjust, row[text_column_count:], widths[text_column_count:])
        lines.append("  ".join([*text_cells, *number_cells]).rstrip())
    return "\n".join(lines)
