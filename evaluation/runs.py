"""Run directories as plot.py compares them: metrics.jsonl and run.json. It imports no torch."""

import json
import math
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from evaluation.flops import estimate_flops_per_token
from evaluation.metrics_file import METRICS_FILE, read_metrics
from model import UserError

RECORD_FILE = "run.json"
METRIC_NAMES = ("tokens", "seconds", "loss", "validation_loss")
# Validation losses are comparable only between runs that agree on these.
VALIDATION_SETTINGS = ("val.bin", "val.mask", "validation_tokens", "context_length")


class RunLog:
    """One run. A number that it does not record is NaN."""

    def __init__(self, directory: Path, name: str) -> None:
        self.directory = directory
        self.name = name if name.isprintable() else repr(name)[1:-1]
        self.metrics = load_metrics(directory)
        self.validations = self.metrics[np.isfinite(self.metrics["validation_loss"])]
        self.best_loss = min(self.validations["validation_loss"], default=math.nan)
        self.token_count = max(self.metrics["tokens"], default=0)
        self.seconds = max(self.metrics["seconds"], default=0)

        path = directory / RECORD_FILE
        self.has_record = path.exists()
        try:
            record = json.loads(path.read_bytes()) if self.has_record else {}
            self.settings, self.checksums = collect_settings(record), collect_checksums(record)
            self.parameter_count = float(record.get("parameters", math.nan))
            self.flops_per_token = math.nan
            if self.has_record:
                self.flops_per_token = estimate_flops_per_token(
                    record["config"], record["parameters"]
                )
        except (ValueError, TypeError, AttributeError, KeyError):
            raise UserError(f"{path} is damaged. Delete it, and the run still plots.") from None
        self.is_finished = bool(record.get("finished"))
        self.is_synthetic = bool(record.get("synthetic"))

    def format_status(self) -> str:
        """Return the suffix of the run's name in tables and legends."""
        status = ""
        if self.is_synthetic:
            status += " (synthetic data)"
        if not self.has_record:
            status += f" (no {RECORD_FILE})"
        elif not self.is_finished:
            status += " (unfinished)"
        return status


def load_metrics(directory: Path) -> np.ndarray:
    """Return a structured array with the fields `METRIC_NAMES`, and a row for each step."""
    path = directory / METRICS_FILE
    if not path.is_file():
        raise UserError(f"{directory} has no {METRICS_FILE}. Name an --out directory of train.py.")
    rows = (tuple(map(line.get, METRIC_NAMES)) for line in read_metrics(path))
    return np.fromiter(rows, [(name, float) for name in METRIC_NAMES])


def collect_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return every recorded setting that can change the result, except the seed."""
    settings = record.get("config", {}) | record.get("recipe", {}) | record.get("effective", {})
    settings |= {name: record.get(name) for name in ("init_from", "device", "dtype")}
    settings.pop("seed", None)
    # In a run timed in minutes, the default warmup is a fixed fraction of a step count that is
    # itself a measurement, like the seconds of other runs.
    if settings.get("minutes") and "warmup_steps" not in record.get("given", {}):
        settings["warmup_steps"] = "default"
    for section in ("length", "effective"):
        settings |= collect_superseded_values(record, section)
    return settings


def collect_checksums(record: dict[str, Any]) -> dict[str, Any]:
    """Return the checksum of each token file and source file, by its name."""
    checksums = record.get("tokens", {}) | record.get("code", {})
    return checksums | collect_superseded_values(record, "code")


def collect_superseded_values(record: dict[str, Any], section: str) -> dict[str, Any]:
    """Return the values that a resume replaced: {"epochs[:400]": 1} held until step 400."""
    values = {}
    for segment, next_segment in pairwise(record.get("history", [])):
        for name, value in find_changes(next_segment[section], segment[section]).items():
            values[f"{name}[:{next_segment['step']}]"] = value
    return values


def find_changes(baseline: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `other` that differ from those of `baseline`. A missing one is None."""
    names = other | baseline
    return {name: other.get(name) for name in names if other.get(name) != baseline.get(name)}


def find_run_changes(baseline: RunLog, run: RunLog) -> dict[str, Any]:
    return find_changes(baseline.settings | baseline.checksums, run.settings | run.checksums)


def differ_only_in_seed(baseline: RunLog, run: RunLog) -> bool:
    return baseline.is_finished and run.is_finished and not find_run_changes(baseline, run)


def has_different_validation(baseline: RunLog, run: RunLog) -> bool:
    """Return whether the records show that the two validation losses are not comparable."""
    changes = find_run_changes(baseline, run)
    return run.has_record and any(name in changes for name in VALIDATION_SETTINGS)


def load_run_groups(directories: list[Path]) -> list[list[RunLog]]:
    """Group finished runs that differ in nothing but the seed. Any other run is its own group."""
    unique_directories = {directory.resolve(): directory for directory in directories}
    has_unique_names = len({path.name for path in unique_directories}) == len(unique_directories)
    groups: list[list[RunLog]] = []
    for path, directory in unique_directories.items():
        run = RunLog(directory, name=path.name if has_unique_names else str(directory))
        for group in groups:
            if differ_only_in_seed(group[0], run):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def select_baseline(groups: list[list[RunLog]]) -> RunLog:
    """Return the run that the others are compared with: the first that has a record."""
    return next((group[0] for group in groups if group[0].has_record), groups[0][0])


def format_group_name(group: list[RunLog]) -> str:
    return ", ".join(run.name for run in group) + group[0].format_status()
