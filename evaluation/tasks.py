"""Benchmark tasks of lm-evaluation-harness: loading them, running them, and their chance levels."""

import io
import logging
import os
import random
import statistics
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.group import Group
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks.manager import TaskDict

import cli
from evaluation import lm_eval_adapter
from evaluation.report import TaskScore
from model import UserError

# For metrics that are not means, such as perplexity. The standard error is then within about 2%
# of that from the harness's default of 100,000, which takes minutes on a full task.
BOOTSTRAP_ITERATIONS = 1000
ACCURACY_METRICS = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")


@contextmanager
def use_harness_environment() -> Iterator[None]:
    """Give the harness its default seeds, and keep what it prints out of the results on stdout."""
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    os.environ["DISABLE_MULTIPROC"] = "1"  # a process pool takes longer to start than a bootstrap
    # Many tasks import the `evaluate` package, which evaluate.py shadows while its directory
    # comes first on the path.
    original_path = sys.path[:]
    sys.path.sort(key=lambda entry: Path(entry).resolve() == cli.ROOT)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.path[:] = original_path


def load_tasks(names: list[str], include_path: Path | None, num_fewshot: int | None) -> TaskDict:
    """Load tasks, groups or tags by name, wildcard or YAML path. This downloads their data."""
    with use_harness_environment():
        # Indexing the harness's thousands of task files takes seconds, so skip it if possible.
        manager = TaskManager(include_path=include_path, include_defaults=False)
        if not set(names) <= set(manager.all_subtasks):
            manager = TaskManager(include_path=include_path)
        matched_names = [match for name in names for match in match_task_names(manager, name)]
        try:
            task_dict = manager.load(list(dict.fromkeys(matched_names)))
        except Exception as error:  # a task is third-party code, so any exception is possible
            raise UserError(
                f"--tasks {' '.join(names)} could not be loaded: {describe_error(error)}. Check "
                "the task's definition, and that its data set is reachable or cached."
            ) from None
    for task in task_dict["tasks"].values():
        # As in lm-eval, a task that is defined as zero-shot stays so.
        if num_fewshot is not None and task.get_config("num_fewshot") != 0:
            task.set_config("num_fewshot", num_fewshot)
        elif task.get_config("num_fewshot") is None:
            task.set_config("num_fewshot", 0)
    return task_dict


def match_task_names(manager: TaskManager, pattern: str) -> list[str]:
    matches = manager.match_tasks([pattern])
    if not matches and not Path(pattern).is_file():
        raise UserError(
            f"--tasks {pattern} matches no task. `lm-eval ls tasks` lists the built-in ones; "
            "for your own, pass the directory of their YAML files as --include-path."
        )
    return matches or [pattern]


def run_tasks(
    adapter: lm_eval_adapter.LMEvalAdapter, task_dict: TaskDict, limit: float | None
) -> list[TaskScore]:
    """Return a score for each metric of each task and group."""
    for task in task_dict["tasks"].values():
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)  # every checkpoint gets the same examples
    # The harness draws a progress bar for every task, even into a pipe. Show only its warnings.
    logger, handler = logging.getLogger("lm_eval"), logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    try:
        with use_harness_environment(), redirect_stderr(io.StringIO()):
            results = evaluate(
                lm=adapter,
                task_dict=task_dict,
                limit=limit,
                bootstrap_iters=BOOTSTRAP_ITERATIONS,
                log_samples=False,
            )
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.filename == lm_eval_adapter.__file__ for frame in frames):
            raise  # a bug in the model's code keeps its traceback
        raise UserError(
            f"lm-eval could not run --tasks: {describe_error(error)}. Check the task's "
            "definition, --num-fewshot and --limit."
        ) from None
    finally:
        logger.removeHandler(handler)
    return collect_scores(results, task_dict)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


def collect_scores(results: Any, task_dict: TaskDict) -> list[TaskScore]:
    """The harness's results have keys such as "acc,none" and "acc_stderr,none": metric, filter."""
    groups = task_dict["groups"]
    aggregated_names = {
        task.task_name
        for group in groups.values()
        if group.has_aggregation
        for task in group.get_all_tasks()
    }
    scores = []
    for name, task_or_group in (task_dict["tasks"] | groups).items():
        metrics = results["results"][name]
        for key, value in metrics.items():
            metric, _, filter_name = key.partition(",")
            if not filter_name or metric.endswith("_stderr") or not isinstance(value, Real):
                continue
            standard_error = metrics.get(f"{metric}_stderr,{filter_name}")  # may be "N/A"
            scores.append(
                TaskScore(
                    task=name,
                    metric=metric,
                    filter_name=filter_name,
                    value=float(value),
                    stderr=float(standard_error) if isinstance(standard_error, Real) else None,
                    chance=compute_chance_level(task_or_group, metric),
                    sample_count=metrics["sample_len"],
                    num_fewshot=results["n-shot"].get(name),
                    is_subtask=name in aggregated_names,
                )
            )
    return scores


def compute_chance_level(task: Task | Group, metric: str) -> float | None:
    """Return the expected accuracy of a uniform random guess, or None where it is not defined."""
    if isinstance(task, Group):
        return compute_group_chance_level(task, metric)
    if metric not in ACCURACY_METRICS or task.config.process_results is not None:
        return None
    if task.OUTPUT_TYPE == "loglikelihood":
        return 0.0  # at most one in the vocabulary size
    if task.OUTPUT_TYPE != "multiple_choice" or task.config.doc_to_choice is None:
        return None
    probabilities = []
    for document in get_evaluated_documents(task):
        correct_count = len(set(task.doc_to_target(document))) if task.multiple_target else 1
        probabilities.append(correct_count / len(task.doc_to_choice(document)))
    return statistics.fmean(probabilities)


def compute_group_chance_level(group: Group, metric: str) -> float | None:
    """Average the tasks' chance levels with the weights that the group gives to their scores."""
    levels, sizes = [], []
    for task in group.get_all_tasks():
        level = compute_chance_level(task, metric)
        if level is None:
            return None
        levels.append(level)
        sizes.append(len(get_evaluated_documents(task)))
    aggregation = next(entry for entry in group.aggregate_metric_list if entry.metric == metric)
    return statistics.fmean(levels, weights=sizes if aggregation.weight_by_size else None)


def get_evaluated_documents(task: Task) -> list[dict[str, Any]]:
    return list({request.doc_id: request.doc for request in task.instances}.values())
