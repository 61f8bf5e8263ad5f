import json
import re
import sys

import pytest
import torch

from benchmarks import commands, fine_tuning, gpu, harness
from benchmarks.baseline import BaselineConfig, BaselineTrainer
from data.dataset import Corpus
from model import UserError
from tests import fork_server, support
from tests.fake_cuda import FakeDeviceSpec, patch_cuda
from tests.model.llamas import build_messages, write_llama


@pytest.fixture
def run_benchmark(monkeypatch):
    """Runs a benchmark in this process, and the scripts that it starts from the fork server."""

    def start_process(command, env, **pipes):
        """A forked process ignores PYTHONPATH, so the repository goes into sys.path."""
        _, first, *rest = command
        if first == "-c":
            rest[0] = f"import sys; sys.path[0] = {str(support.ROOT)!r}\n{rest[0]}"
        directory = support.ROOT if first == "-m" else "."
        return fork_server.popen(
            [first, *rest], fork_server.STARTING_ENVIRONMENT, cwd=directory, **pipes
        )

    def run_main(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        module.main()

    monkeypatch.setattr(harness, "Popen", start_process)
    return run_main


@pytest.mark.parametrize("part", [name for name in gpu.PARTS if name != "tests"])
def test_gpu_benchmark_runs_at_small_size(run_benchmark, part, tokens_directory, tmp_path):
    run_benchmark(
        gpu, "--small", "--data", tokens_directory, "--out", tmp_path / "gpu.md", "--parts", part
    )
    text = (tmp_path / "gpu.md").read_text("utf-8")
    assert text.startswith(f"## {part}:")
    assert re.search(r"\| --- \|\n\| .*\d", text)


def test_gpu_benchmark_reports_failed_part_and_continues(
    run_benchmark, tokens_directory, tmp_path, monkeypatch
):
    (tmp_path / "tests/model/generation").mkdir(parents=True)
    for name in gpu.GPU_TEST_FILES:
        (tmp_path / "tests" / name).write_text("def test_it(): assert 6 * 7 == 43")
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    monkeypatch.setitem(gpu.PARTS, "walk", lambda _: 1 / 0)
    monkeypatch.setitem(gpu.PARTS, "long", lambda _: ["its table"])
    arguments = (
        "--data",
        tokens_directory,
        "--out",
        tmp_path / "gpu.md",
        "--parts",
        "tests",
        "walk",
        "long",
    )
    with pytest.raises(UserError, match="failed: tests, walk\\."):
        run_benchmark(gpu, *arguments)
    tests, walk, long = (tmp_path / "gpu.md").read_text("utf-8").split("## ")[1:]
    assert "assert (6 * 7) == 43" in tests
    assert "3 failed" in tests
    assert "ZeroDivisionError" in walk
    assert "its table" in long


def test_baseline_fits_small_gpu_and_selects_float16(tokens_directory):
    """A pass over all 32 sequences would need 0.7 GiB for its logits."""
    spec = FakeDeviceSpec(memory_gib=1.75, bfloat16=False, compiles=False, arithmetic=False)
    with patch_cuda(spec) as stats:
        baseline, config = BaselineTrainer(support.SMALL_CONFIG), BaselineConfig(1e-3, 1024)
        corpus = Corpus.open(tokens_directory)
        baseline.evaluate_run(corpus, baseline.train(corpus, config, steps=1))
    assert (baseline.dtype, baseline.scaler.is_enabled(), baseline.compiled) == (
        torch.float16,
        True,
        False,
    )
    assert stats.oom_count > 0
    assert 4 <= baseline.micro_batch_size < 32
    assert stats.matmul_counts["float16"] > stats.matmul_counts["float32"]


def test_fine_tuning_baseline_at_zero_lr_matches_evaluate(run_benchmark, tmp_path, capsys):
    base, tokens = write_llama(tmp_path / "base", max_position_embeddings=8192), tmp_path / "tokens"
    chats = (
        json.dumps({"messages": build_messages("Tell me.", text)})
        for text in support.generate_documents(40)
    )
    (tmp_path / "chats.jsonl").write_text("\n".join(chats), "utf-8")
    arguments = "--input", tmp_path / "chats.jsonl", "--tokenizer-from", base, "--out", tokens
    support.run_script("data/data_preprocessing.py", *arguments)
    arguments = "--checkpoint", base, "--data", tokens, "--samples", 0, "--json"
    untuned = json.loads(support.run_script("evaluate.py", *arguments).stdout)["loss"]
    run_benchmark(
        fine_tuning, "--model", base, "--data", tokens, "--peer-minutes", 0.01, "--peer-lrs", 0
    )
    baseline, microlm_loss = map(float, re.findall(r"\| (\d+\.\d+) \|", capsys.readouterr().out))
    assert baseline == pytest.approx(untuned, abs=0.02)
    assert microlm_loss < untuned + 0.02


def test_commands_benchmark_times_each_interface(
    run_benchmark, tokens_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    run_benchmark(commands, "--small", "--data", tokens_directory)
    stdout = capsys.readouterr().out
    assert len(re.findall(r"^\|[^|]*(\| [\d.,]+ ){4}\|$", stdout, re.M)) == 2
    assert len(re.findall(r"^\| `.*` \| [\d.]+ \|$", stdout, re.M)) == len(commands.CALLS)
