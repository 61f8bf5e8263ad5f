"""plot.py on synthetic run directories, which need only metrics.jsonl and run.json."""

import json
import re
import statistics
import subprocess
import sys
from dataclasses import asdict

import pytest

from evaluation.flops import estimate_flops_per_token
from evaluation.plots import draw_comparison, draw_scaling, save_figure
from evaluation.runs import find_run_changes, load_run_groups
from model import UserError
from model.config import ModelConfig
from plot import format_table
from tests.support import (
    ROOT,
    SMALL_RUN_ARGUMENTS,
    run_expecting_error,
    run_script,
    train_in_process,
)

# The keys that version 3.0 wrote. Later records add "effective" and "history".
RECORD = {
    "config": asdict(ModelConfig(vocab_size=2048, width=96, layers=3, context_length=256)),
    "recipe": {"seed": 0, "steps": 400, "warmup_steps": 8, "validation_tokens": 8192},
    "given": {"steps": 400},
    "parameters": 615_072,
    "tokens": {"train.bin": "9000:aa", "val.bin": "900:bb"},
    "code": {"train.py": "cc", "model/transformer.py": "dd"},
    "device": "cpu",
    "finished": True,
}
FORMAT_2_RUN = ROOT / "tests/model/format_2"


def write_run(directory, loss=3.0, steps=400, **changes):
    """Write a run whose validation loss falls from 6 to `loss`, with `changes` to RECORD."""
    directory.mkdir(parents=True)
    lines = []
    for step in range(steps + 1):
        step_loss = loss + (6 - loss) * (400 / (step + 20) - 400 / 420) / (20 - 400 / 420)
        metrics = {"step": step, "tokens": 4096 * step, "seconds": step / 4}
        metrics["loss"] = step_loss if step else None
        if step % 80 == 0:
            metrics["validation_loss"] = step_loss
        lines.append(json.dumps(metrics) + "\n")
    (directory / "metrics.jsonl").write_text("".join(lines) + '{"st', "utf-8")
    record = dict(RECORD)
    for key, value in changes.items():
        record[key] = RECORD.get(key, {}) | value if isinstance(value, dict) else value
    (directory / "run.json").write_text(json.dumps(record), "utf-8")
    return directory


def build_segment(step, steps=400, checksum="cc", softmax="sampled"):
    """Return an entry of run.json's "history"."""
    return {
        "step": step,
        "length": {"steps": steps},
        "code": {"train.py": checksum},
        "effective": {"softmax": softmax},
    }


def get_table_rows(*directories):
    """Return the table's rows, each unwrapped and with single spaces."""
    text = format_table(load_run_groups(list(directories)))
    assert max(map(len, text.splitlines())) <= 80
    return [" ".join(row.split()) for row in re.split(r"\n(?! {20})", text)[1:]]


@pytest.fixture
def render_figure(tmp_path):
    def render(*directories, x_name=None):
        groups = load_run_groups(list(directories))
        figure = draw_scaling(groups, x_name) if x_name else draw_comparison(groups)
        save_figure(figure, tmp_path / "loss.png")
        return figure

    return render


def test_table_groups_seeds_and_names_differences(tmp_path):
    losses = 3.0, 3.01, 3.05
    runs = [
        write_run(tmp_path / f"a{seed}", loss, recipe={"seed": seed}, given={"seed": seed})
        for seed, loss in enumerate(losses)
    ]
    runs.insert(1, write_run(tmp_path / "b", 2.9, config={"window": 8}, code={"train.py": "ee"}))
    mean, stddev = statistics.mean(losses), statistics.stdev(losses)
    assert get_table_rows(*runs, runs[0]) == [
        f"{mean:.3f} {stddev:.3f} 615,072 1,638,400 100 a0, a1, a2",
        "2.900 - 615,072 1,638,400 100 b: window=8, train.py",
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"recipe": {"warmup_steps": 9}}, "warmup_steps=9"),
        ({"recipe": {"warmup_steps": 50}, "given": {"warmup_steps": 50}}, "warmup_steps=50"),
        ({"recipe": {"steps": 0, "epochs": 2}}, "steps=0, epochs=2"),
        ({"effective": {"softmax": "full"}}, "softmax=full"),
        ({"code": {"data/dataset.py": "ff"}}, "data/dataset.py"),
        ({"dtype": "bfloat16"}, "dtype=bfloat16"),
        ({"history": [build_segment(0, steps=200), build_segment(200)]}, "steps[:200]=200"),
        ({"history": [build_segment(0, checksum="00"), build_segment(90)]}, "train.py[:90]"),
        ({"history": [build_segment(0, softmax="full"), build_segment(7)]}, "softmax[:7]=full"),
    ],
)
def test_table_separates_runs_by_any_recorded_difference(changes, expected, tmp_path):
    rows = get_table_rows(write_run(tmp_path / "a"), write_run(tmp_path / "b", **changes))
    assert rows[1].endswith(f" b: {expected}")


def test_table_groups_run_that_was_resumed_without_changes(tmp_path):
    uninterrupted = write_run(tmp_path / "a", history=[build_segment(0)])
    resumed = write_run(tmp_path / "b", history=[build_segment(0), build_segment(150)])
    assert len(get_table_rows(uninterrupted, resumed)) == 1


def test_table_groups_records_of_real_runs_by_seed_alone(tokens_directory, tmp_path):
    def train(name, *arguments):
        common = "--data", tokens_directory, *SMALL_RUN_ARGUMENTS, "--out", tmp_path / name
        train_in_process(*common, *arguments)
        return tmp_path / name

    runs = [train(f"seed{seed}", "--steps", 4, "--seed", seed) for seed in (0, 1)]
    runs.append(train("tied", "--steps", 4, "--set", "tied_head=true"))
    runs.append(train("extended", "--steps", 2))
    train_in_process("--resume", "--steps", 4, "--out", runs[-1])
    seeds_row, tied_row, extended_row = get_table_rows(*runs)
    assert seeds_row.endswith("seed0, seed1 (synthetic data)")
    assert "tied_head=True" in tied_row
    assert "initialization=" in tied_row
    assert "steps[:2]=2" in extended_row


def test_table_ignores_only_default_warmup_of_timed_runs(tmp_path):
    recipe = {"steps": 0, "minutes": 5}
    baseline = write_run(tmp_path / "a", recipe=recipe)
    faster = write_run(tmp_path / "b", recipe=recipe | {"warmup_steps": 9})
    explicit = write_run(tmp_path / "c", recipe=recipe, given={"warmup_steps": 8})
    larger_batch = write_run(tmp_path / "d", recipe=recipe | {"tokens_per_step": 8192})
    rows = get_table_rows(baseline, faster, explicit, larger_batch)
    expected = ["a, b", "c: warmup_steps=8", "d: tokens_per_step=8192"]
    assert [row.split(" 100 ")[1] for row in rows] == expected


def test_table_abbreviates_long_list_of_changed_files(tmp_path):
    code = {f"{index}.py": index for index in range(11)}
    rows = get_table_rows(write_run(tmp_path / "a"), write_run(tmp_path / "b", code=code))
    assert rows[1].endswith("6.py, 7.py, and 3 more (see --json)")


@pytest.mark.parametrize(
    ("changes", "expects_warning"),
    [
        ({"tokens": {"val.bin": "900:00"}}, True),
        ({"tokens": {"val.mask": "900:00"}}, True),
        ({"recipe": {"validation_tokens": 512}}, True),
        ({"config": {"context_length": 64}}, True),
        ({"tokens": {"train.bin": "9000:00"}}, False),
    ],
)
def test_table_and_plots_warn_of_different_validation_text(changes, expects_warning, tmp_path):
    runs = [write_run(tmp_path / "a"), write_run(tmp_path / "b", **changes)]
    first_row, second_row = get_table_rows(*runs)
    assert "different text" not in first_row
    assert ("different text" in second_row) == expects_warning
    groups = load_run_groups(runs)
    for figure in (draw_comparison(groups), draw_scaling(groups, "tokens")):
        assert ("different text" in figure.axes[-1].get_title()) == expects_warning


def test_unrecorded_and_unfinished_runs_are_never_grouped(tmp_path, render_figure):
    runs = [
        ROOT / "tests/model/format_1/run",
        FORMAT_2_RUN,
        write_run(tmp_path / "done"),
        write_run(tmp_path / "half", steps=200, finished=False),
        write_run(tmp_path / "new", steps=-1, finished=False),
    ]
    rows = get_table_rows(*runs)
    assert rows[1] == "0.179 - - 51,200 9 format_2 (no run.json)"
    assert rows[2] == "3.000 - 615,072 1,638,400 100 done"
    assert rows[3].endswith("819,200 50 half (unfinished)")
    assert rows[4].startswith("- - 615,072")
    assert len(render_figure(*runs).axes[-1].get_yticklabels()) == 5
    assert render_figure(runs[-1])
    assert render_figure(runs[-1], x_name="flops")


@pytest.mark.filterwarnings("error")
def test_comparison_plot_has_every_validation_and_resolves_small_gap(tmp_path, render_figure):
    names = "cost_$5_$10", "_故事", *"abcdef"
    runs = [
        write_run(tmp_path / name, 3 + 0.03 * index, config={"width": index})
        for index, name in enumerate(names)
    ]
    overview_axes, *_, best_loss_axes = render_figure(*runs).axes
    assert overview_axes.get_ylim()[1] > 6
    curves = [line for line in overview_axes.lines if len(line.get_xdata()) == 6]
    assert [curve.get_linestyle() for curve in curves] == ["-"] * 8
    assert tuple(label.get_text() for label in best_loss_axes.get_yticklabels()) == names
    (left, _), (right, _) = best_loss_axes.transData.transform([(3, 0), (3.03, 0)])
    assert right - left > 50  # pixels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("x_name", ["tokens", "seconds", "flops", "parameters"])
def test_scaling_plot_has_requested_values_on_log_axes(x_name, tmp_path, render_figure):
    name = "_cost_$5_$10"
    (axes,) = render_figure(write_run(tmp_path / name), x_name=x_name).axes
    flops_per_token = estimate_flops_per_token(RECORD["config"], RECORD["parameters"])
    steps = range(80, 401, 80)
    expected = {
        "tokens": [4096 * step for step in steps],
        "seconds": [step / 4 for step in steps],
        "flops": [4096 * step * flops_per_token for step in steps],
        "parameters": [615_072],
    }
    (curve,) = axes.lines
    assert list(curve.get_xdata()) == expected[x_name]
    assert curve.get_ydata()[-1] == pytest.approx(3)
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [name]


def test_scaling_page_runs_differ_only_in_size(tokens_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = re.findall(
        r"^python train\.py (.*)", (ROOT / "docs/scaling.md").read_text("utf-8"), re.M
    )
    overrides = "--data", tokens_directory, "--steps", 1, "--device", "cpu"
    directories = [tmp_path / str(index) for index in range(len(commands))]
    for command, directory in zip(commands, directories, strict=True):
        train_in_process(*command.split(), *overrides, "--out", directory)
    baseline, *larger_runs = (run for (run,) in load_run_groups(directories))
    changes = [set(find_run_changes(baseline, run)) for run in larger_runs]
    assert changes == [{"layers", "width", "heads", "ffn_width"}] * 3


def test_scaling_plot_by_flops_rejects_run_without_record():
    with pytest.raises(UserError, match=r"--x flops needs .*run\.json"):
        draw_scaling(load_run_groups([FORMAT_2_RUN]), "flops")


def test_json_has_an_object_for_each_group(tmp_path):
    runs = [
        write_run(tmp_path / "a0", 3.0),
        write_run(tmp_path / "a1", 3.2, recipe={"seed": 1}),
        write_run(tmp_path / "b", config={"window": 8}, code={"train.py": "ee"}),
        FORMAT_2_RUN,
    ]
    output = run_script("plot.py", *runs, "--json", "--x", "tokens", cwd=tmp_path).stdout
    baseline, variant, unrecorded = map(json.loads, output.splitlines())
    assert baseline["runs"] == ["a0", "a1"]
    assert (baseline["loss"], baseline["stddev"]) == pytest.approx((3.1, 0.2 / 2**0.5))
    last_point = {"tokens": 1_638_400, "seconds": 100, "validation_loss": 3.2}
    assert baseline["curves"][1][-1] == pytest.approx(last_point)
    assert (variant["changed_settings"], variant["changed_files"]) == ({"window": 8}, ["train.py"])
    assert unrecorded["parameters"] is unrecorded["flops"] is unrecorded["stddev"] is None
    assert (tmp_path / "loss.png").exists()


def test_table_shows_paths_of_directories_with_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = (write_run(tmp_path / parent / "0").relative_to(tmp_path) for parent in "ab")
    assert re.search("a.0, b.0$", get_table_rows(*runs)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_script_imports_no_torch_and_escapes_names(tmp_path):
    directory = write_run(tmp_path / "red\x1b[31m\udcff")
    script = "import plot, sys; plot.cli.run_script(plot.main); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, directory, "--out", tmp_path / "loss.svg"]
    assert r"red\x1b[31m\udcff" in subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    assert r"red\x1b[31m" in (tmp_path / "loss.svg").read_text("utf-8")


def test_script_rejects_directory_without_metrics(tmp_path):
    assert "has no metrics.jsonl" in run_expecting_error("plot.py", tmp_path)


@pytest.mark.parametrize("text", ["{", "[]", '{"code": 3}'])
def test_damaged_record_is_rejected(text, tmp_path):
    (write_run(tmp_path / "run") / "run.json").write_text(text)
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        load_run_groups([tmp_path / "run"])
