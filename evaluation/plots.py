"""Loss curves of training runs."""

# train.py imports this module, and its first step should not wait for matplotlib.
__lazy_modules__ = ["matplotlib.axes", "matplotlib.figure", "matplotlib.ticker"]

import textwrap
import warnings
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, EngFormatter, LogLocator, NullFormatter

from evaluation.runs import (
    RECORD_FILE,
    RunLog,
    format_group_name,
    has_different_validation,
    load_run_groups,
    select_baseline,
)
from model import UserError
from model.runtime.atomic_write import atomic_write

MAX_TRAINING_POINTS = 100  # the training loss is averaged over this many intervals
LABEL_WIDTH = 60  # characters
X_LABELS = {
    "tokens": "training tokens",
    "seconds": "seconds",
    "flops": "training FLOPs",
    "parameters": "parameters",
}


def plot_runs(directories: list[Path], path: Path) -> None:
    save_figure(draw_comparison(load_run_groups(directories)), path)


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # characters that the font lacks
        figure.savefig(temporary_path)


def draw_comparison(groups: list[list[RunLog]]) -> Figure:
    """Draw the loss curves on linear axes, and below them each run's best validation loss."""
    heights = [4.1, 0.3 * len(groups) + 0.8]  # inches
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=heights, squeeze=False).flat
    overview_axes, token_axes, time_axes = top.subplots(1, 3)
    for index, group in enumerate(groups):
        color = f"C{index}"
        for run in group:
            draw_training_loss(overview_axes, run, color)
            overview_axes.plot("tokens", "validation_loss", ".-", data=run.validations, color=color)
            second_half = run.validations[run.validations["tokens"] >= run.token_count / 2]
            token_axes.plot("tokens", "validation_loss", ".-", data=second_half, color=color)
            time_axes.plot("seconds", "validation_loss", ".-", data=second_half, color=color)
    overview_axes.set(
        title="Validation loss (faint: training)", xlabel="tokens", ylabel="nats per token"
    )
    token_axes.set(title="Second half, by tokens", xlabel="tokens")
    time_axes.set(title="Second half, by time", xlabel="seconds")
    for axes in (overview_axes, token_axes):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    draw_best_losses(bottom.subplots(), groups)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def draw_training_loss(axes: Axes, run: RunLog, color: str) -> None:
    steps = run.metrics[np.isfinite(run.metrics["loss"])]
    if not len(steps):
        return
    intervals = np.array_split(steps, min(MAX_TRAINING_POINTS, len(steps)))
    token_counts = [interval["tokens"].mean() for interval in intervals]
    losses = [interval["loss"].mean() for interval in intervals]
    axes.plot(token_counts, losses, color=color, alpha=0.3, linewidth=1)


def draw_best_losses(axes: Axes, groups: list[list[RunLog]]) -> None:
    """Draw a row for each group, with a point for each run and the mean in the right margin."""
    margin_transform = axes.get_yaxis_transform()  # x is a fraction of the width
    for index, group in enumerate(groups):
        losses = [run.best_loss for run in group]
        axes.plot(losses, [index] * len(group), "o-", color=f"C{index}")
        axes.text(1.01, index, f"{np.mean(losses):.3f}", va="center", transform=margin_transform)
    axes.set(xlabel="best validation loss, a point for each run", ylim=(len(groups) - 0.5, -0.5))
    labels = [textwrap.fill(format_group_name(group), LABEL_WIDTH) for group in groups]
    axes.set_yticks(range(len(groups)), labels, parse_math=False)  # a name may contain "$"
    warn_if_incomparable(axes, groups)


def draw_scaling(groups: list[list[RunLog]], x_name: str) -> Figure:
    """Draw the validation loss against one of `X_LABELS`, on log-log axes."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", yscale="log", xlabel=X_LABELS[x_name])
    axes.set_ylabel("validation loss, nats per token")
    legend_lines = []
    for index, group in enumerate(groups):
        for run in group:
            (line,) = axes.plot(*get_scaling_curve(run, x_name), "o-", color=f"C{index}", ms=4)
        legend_lines.append(line)
    labels = [textwrap.fill(format_group_name(group), LABEL_WIDTH) for group in groups]
    for text in axes.legend(legend_lines, labels).get_texts():
        text.set_parse_math(False)
    # These ranges are often under a decade, so label more than the powers of ten.
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_locator(AutoLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3, which="both")
    warn_if_incomparable(axes, groups)
    return figure


def get_scaling_curve(run: RunLog, x_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the x values and the validation losses. By parameters, a run is one point."""
    if x_name in ("flops", "parameters") and not run.has_record:
        raise UserError(
            f"--x {x_name} needs {run.directory / RECORD_FILE}, which is missing. Omit that run, "
            "or use --x tokens."
        )
    if x_name == "parameters":
        return np.array([run.parameter_count]), np.array([run.best_loss])
    validations = run.validations[run.validations["tokens"] > 0]  # a log axis has no zero
    if x_name == "flops":
        return validations["tokens"] * run.flops_per_token, validations["validation_loss"]
    return validations[x_name], validations["validation_loss"]


def warn_if_incomparable(axes: Axes, groups: list[list[RunLog]]) -> None:
    baseline = select_baseline(groups)
    if any(has_different_validation(baseline, group[0]) for group in groups):
        axes.set_title("These runs were validated on different text: see the table", color="red")
