"""docs/modifying.md, with the page's own diffs and commands."""

import re
import shlex

import torch

from tests.support import (
    ROOT,
    SMALL_RUN_ARGUMENTS,
    load_weights,
    read_metrics_log,
    run_script,
    write_edited_source,
    write_tokens,
)

# With a window of 16, two layers have a receptive field of 30 earlier tokens.
CHECK_RECEPTIVE_FIELD = """
import sys, torch
from model import load
model, _ = load(sys.argv[1])
tokens = torch.zeros(3, 32, dtype=torch.long)
tokens[1, 0] = tokens[2, 1] = 65
baseline, outside, inside = model(tokens)[:, -1]
print(baseline.equal(outside), baseline.equal(inside))
"""


FILE_OR_DIFF = re.compile(r"[`\[]([\w/]+\.py)[`\]]|```diff\n(.*?)```", re.DOTALL)
WORKED_EXAMPLE, OTHER_EDITS = (
    (ROOT / "docs/modifying.md").read_text("utf-8").split("\n## Edit the model\n")
)


def parse_edits(markdown):
    """Return each diff as an edit to the last file that `markdown` names before it."""
    edits, path = [], None
    for named_path, diff in FILE_OR_DIFF.findall(markdown):
        if named_path:
            path = named_path
            continue
        lines = diff.splitlines()
        old_text = "\n".join(line[1:] for line in lines if not line.startswith("+"))
        new_text = "\n".join(line[1:] for line in lines if not line.startswith("-"))
        edits.append({(path, old_text): new_text})
    return edits


def apply_edits_and_train(markdown, directory):
    write_edited_source(directory, *parse_edits(markdown))
    for name in ("lab", "tokens"):
        write_tokens(directory / "data" / name)
    for command in re.findall(r"^python train\.py (.*)", markdown, re.MULTILINE):
        arguments = [*shlex.split(command), *SMALL_RUN_ARGUMENTS, "--steps", 4]
        run_script(directory / "train.py", *arguments, cwd=directory)


def test_worked_example_trains_and_loads_earlier_checkpoint(tmp_path, trained):
    apply_edits_and_train(WORKED_EXAMPLE, tmp_path)
    runs = sorted((tmp_path / "checkpoints/lab").iterdir())
    table = run_script("plot.py", *runs, cwd=tmp_path).stdout.replace("(synthetic data)", "")
    assert len(re.findall(r"^ \d\.\d+  \d\.\d+ ", table, re.MULTILINE)) == 3  # a mean and a stddev
    assert re.findall(r"\w+=\w+", table) == ["qk_norm=True", "window=16"]
    assert "blocks.1.attention.key_norm.weight" in load_weights(runs[2] / "best.pt")
    result = run_script("-c", CHECK_RECEPTIVE_FIELD, runs[-1], cwd=tmp_path)
    assert result.stdout.split() == ["True", "False"]
    assert run_script(tmp_path / "generate.py", "--checkpoint", trained, "--max-tokens", 4).stdout


def test_model_loss_and_optimizer_diffs_take_effect(tmp_path):
    apply_edits_and_train(OTHER_EDITS, tmp_path)
    base_metrics = read_metrics_log(tmp_path / "checkpoints/base")[-1]
    capped_metrics = read_metrics_log(tmp_path / "checkpoints/cap")[-1]
    assert base_metrics["z_loss"] > 0
    assert base_metrics["validation_loss"] != capped_metrics["validation_loss"]
    arguments = [*SMALL_RUN_ARGUMENTS, "--steps", 4, "--optimizer", "adafactor", "--out", "run"]
    run_script(tmp_path / "train.py", *arguments, cwd=tmp_path)
    assert "row_var" in str(torch.load(tmp_path / "run/last.pt")["training"]["optimizer"])
