"""The `microlm` command and the `microlm` package, installed from a wheel."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import LIBRARIES, ROOT, SMALL_RUN_ARGUMENTS, generate_documents, run_script

VOCAB_SIZE = 280
USE_LIBRARIES = """
from microlm.data.dataset import Corpus
from microlm.model import load
from microlm.model.storyteller import Storyteller

Storyteller.load("checkpoints", "cpu").tell()
print(load("checkpoints")[0].config.vocab_size, Corpus.open("data/tokens").vocab_size)
"""
GENERATE_IN_TRANSFORMERS = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True)
inputs = AutoTokenizer.from_pretrained("model", trust_remote_code=True)("Ann", return_tensors="pt")
outputs = model.generate(**inputs, max_new_tokens=8, do_sample=False)
print(outputs[0, inputs.input_ids.shape[1] :].tolist())
"""
TASK_CONFIG = """
task: pets
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/pets.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: context
doc_to_choice: choices
doc_to_target: label
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


def write_json_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


@pytest.fixture
def install_directory(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    ignored = shutil.ignore_patterns(".*", "*.bin", "*.pt", "*.parquet", "raw", "build", "exports")
    shutil.copytree(ROOT, source, ignore=ignored)
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    subprocess.run([*pip, "--target", target, source], check=True, capture_output=True)
    return target


def test_wheel_contains_every_module_and_runs_dataset_to_export(install_directory, tmp_path):
    assert {path.name.split("-")[0] for path in install_directory.iterdir()} == {"bin", "microlm"}
    package_directory = install_directory / "microlm"
    for pattern in ["configs/*.toml", *(f"{name}/**/*.py" for name in LIBRARIES)]:
        expected_files = {file.relative_to(ROOT) for file in ROOT.glob(pattern)}
        installed_files = {
            file.relative_to(package_directory) for file in package_directory.glob(pattern)
        }
        assert installed_files == expected_files != set()

    # The user's own `data` and `model` must not shadow MicroLM's.
    project_directory = tmp_path / "project"
    (project_directory / "data").mkdir(parents=True)
    (project_directory / "model.py").write_text("raise RuntimeError")
    offline_environment = os.environ | {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    environment = offline_environment | {"PYTHONPATH": str(install_directory)}
    executable = shutil.which("microlm", path=install_directory / "bin")

    def run_microlm(*arguments, returncode=0):
        result = subprocess.run(
            [executable, *map(str, arguments)],
            env=environment,
            cwd=project_directory,
            capture_output=True,
            encoding="utf-8",
        )
        assert result.returncode == returncode, result.stderr
        return result

    for command in ("download", "sample-data", "prepare", "generate", "evaluate", "export", "plot"):
        assert f"microlm {command}" in run_microlm(command, "--help").stdout
    assert "microlm prepare" in run_microlm("train", returncode=1).stderr
    assert "unknown command" in run_microlm("fly", returncode=1).stderr

    for split, count, names in (("train", 200, ("Ann", "Bob")), ("validation", 20, ("Cy", "Di"))):
        texts = enumerate(generate_documents(count, names=names))
        records = [{"text": f"{index**5}: {text}"} for index, text in texts]
        write_json_lines(tmp_path / f"dataset/data/{split}-00000-of-00001.jsonl", records)
    run_microlm("download", "--dataset", tmp_path / "dataset")
    run_microlm("prepare", "--verbatim", "--vocab-size", VOCAB_SIZE)
    run_microlm("train", *SMALL_RUN_ARGUMENTS, "--positions", "learned", "--steps", 20)

    command = [sys.executable, "-c", USE_LIBRARIES]
    vocab_sizes = subprocess.check_output(command, env=environment, cwd=project_directory)
    assert list(map(int, vocab_sizes.split())) == [VOCAB_SIZE, VOCAB_SIZE]

    # The two questions have opposite labels for the same choices, so any model gets exactly one.
    question = {"context": "Ann met a", "choices": ["cat", "dog"]}
    questions = [question | {"label": label} for label in (0, 1)]
    write_json_lines(project_directory / "tasks/pets.jsonl", questions)
    (project_directory / "tasks/pets.yaml").write_text(TASK_CONFIG)
    arguments = ["--tasks", "pets", "--include-path", "tasks", "--samples", 0, "--json"]
    report = json.loads(run_microlm("evaluate", *arguments, "--device", "cpu").stdout)
    assert report["tasks"]["pets"]["acc"] == 0.5

    arguments = ["--prompt", "Ann", "--temperature", 0, "--max-tokens", 8, "--json"]
    arguments += ["--device", "cpu", "--dtype", "float32"]
    tokens = json.loads(run_microlm("generate", *arguments).stdout)["tokens"]
    script_output = run_script("generate.py", *arguments, cwd=project_directory).stdout
    assert tokens == json.loads(script_output)["tokens"] != []

    run_microlm("export", "--out", tmp_path / "elsewhere/model")
    command = [sys.executable, "-c", GENERATE_IN_TRANSFORMERS]
    output = subprocess.check_output(command, env=offline_environment, cwd=tmp_path / "elsewhere")
    assert json.loads(output)[: len(tokens)] == tokens
