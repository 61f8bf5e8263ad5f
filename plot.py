"""Compare training runs: print their losses and differences, and plot their loss curves."""

# Imported on first use, so that --help is instant.
__lazy_modules__ = ["evaluation.plots", "evaluation.runs"]

import argparse
import json
import math
import statistics
import textwrap
from pathlib import Path
from typing import Any

import cli
from evaluation.plots import draw_comparison, draw_scaling, save_figure
from evaluation.runs import (
    RunLog,
    find_changes,
    format_group_name,
    has_different_validation,
    load_run_groups,
    select_baseline,
)

TABLE_WIDTH = 80
ROW_FORMAT = "{:>6} {:>6} {:>11} {:>11} {:>7}  "
COLUMN_FORMATS = {
    "loss": ".3f",
    "stddev": ".3f",
    "parameters": ",.0f",
    "tokens": ",.0f",
    "seconds": ",.0f",
}
MAX_LISTED_FILES = 8  # between two releases nearly every file differs; --json lists them all


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__, "python plot.py checkpoints/baseline-* checkpoints/idea-*")
    add = parser.add_argument
    add(
        "runs",
        type=Path,
        nargs="*",
        metavar="RUN",
        help=f"run directories of train.py (default: {cli.RUN_DIRECTORY})",
    )
    add(
        "--out",
        type=Path,
        default=Path("loss.png"),
        metavar="FILE",
        help="output image: a .png, .svg or .pdf file",
    )
    add(
        "--x",
        choices=("tokens", "seconds", "flops", "parameters"),
        help="x axis of a log-log plot of the validation loss (default: linear loss curves)",
    )
    add("--json", action="store_true", help="print a JSON object for each row of the table")
    args = parser.parse_args()
    if args.out.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--out {args.out} must end in .png, .svg or .pdf")
    return args


def summarize_group(group: list[RunLog], baseline: RunLog) -> dict[str, Any]:
    """Return a group's means and its differences from `baseline`. An unknown number is None."""
    first_run, losses = group[0], [run.best_loss for run in group]
    token_count = statistics.fmean(run.token_count for run in group)
    has_stddev = len(group) > 1 and all(map(math.isfinite, losses))
    numbers = {
        "loss": statistics.fmean(losses),
        "stddev": statistics.stdev(losses) if has_stddev else math.nan,
        "parameters": first_run.parameter_count,
        "tokens": token_count,
        "seconds": statistics.fmean(run.seconds for run in group),
        "flops": token_count * first_run.flops_per_token,
    }
    summary: dict[str, Any] = {"runs": [run.name for run in group]}
    summary |= {name: value if math.isfinite(value) else None for name, value in numbers.items()}
    summary |= {
        "finished": first_run.is_finished,
        "synthetic": first_run.is_synthetic,
        "changed_settings": {},
        "changed_files": [],
        "different_validation": has_different_validation(baseline, first_run),
        "curves": [list_validations(run) for run in group],
    }
    if first_run.has_record:
        summary["changed_settings"] = find_changes(baseline.settings, first_run.settings)
        summary["changed_files"] = list(find_changes(baseline.checksums, first_run.checksums))
    return summary


def list_validations(run: RunLog) -> list[dict[str, float]]:
    names = ["tokens", "seconds", "validation_loss"]
    return [dict(zip(names, row, strict=True)) for row in run.validations[names].tolist()]


def format_differences(summary: dict[str, Any]) -> str:
    differences = [f"{name}={value}" for name, value in summary["changed_settings"].items()]
    changed_files = summary["changed_files"]
    differences += changed_files[:MAX_LISTED_FILES]
    if len(changed_files) > MAX_LISTED_FILES:
        differences.append(f"and {len(changed_files) - MAX_LISTED_FILES} more (see --json)")
    text = ", ".join(differences)
    if summary["different_validation"]:
        text += ". Validated on different text: do not compare its loss with the first row's."
    return text


def format_table(groups: list[list[RunLog]]) -> str:
    """Return a row for each group, with the mean and standard deviation of its best losses."""
    baseline = select_baseline(groups)
    lines = [ROW_FORMAT.format(*COLUMN_FORMATS) + "runs: what differs"]
    for group in groups:
        summary = summarize_group(group, baseline)
        cells = [
            "-" if summary[name] is None else format(summary[name], format_spec)
            for name, format_spec in COLUMN_FORMATS.items()
        ]
        prefix, description = ROW_FORMAT.format(*cells), format_group_name(group)
        if differences := format_differences(summary):
            description += f": {differences}"
        lines += textwrap.wrap(
            cli.escape_control_codes(description),
            TABLE_WIDTH,
            initial_indent=prefix,
            subsequent_indent=" " * len(prefix),
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def main() -> None:
    args = parse_args()
    groups = load_run_groups(args.runs or [cli.RUN_DIRECTORY])
    figure = draw_scaling(groups, args.x) if args.x else draw_comparison(groups)
    if args.json:
        for group in groups:
            print(json.dumps(summarize_group(group, select_baseline(groups))))
    else:
        print(format_table(groups))
    save_figure(figure, args.out)
    cli.log_message(f"Saved the plot to {args.out}")


if __name__ == "__main__":
    cli.run_script(main)
