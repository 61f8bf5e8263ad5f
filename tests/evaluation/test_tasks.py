"""Benchmarks on local tasks, against lm-eval's own `hf` model on an export of the checkpoint."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("lm_eval")

from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import evaluate as evaluate_script
from evaluation.evaluator import Evaluator
from evaluation.lm_eval_adapter import LMEvalAdapter
from evaluation.tasks import load_tasks, run_tasks
from model import UserError
from model.checkpoint import load_checkpoint, save
from model.tokenizer import Tokenizer
from tests import support

DOCUMENTS = [
    {"question": "Ann met a", "choices": ["cat.", "the"], "answer": 0},
    {"question": "Bob met a dog. “Hi,” said", "choices": ["a", "Bob.", "Bo", "Cy."], "answer": 1},
    {"question": "A long question, " * 4, "choices": ["and", "or", "at", "then"], "answer": 3},
    {"question": "Di", "choices": ["said", "met a hen"], "answer": 1},
]
CORRECT_CHOICE = "{{choices[answer]}}"
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    },
    "pair": {
        "output_type": "multiple_choice",
        "doc_to_text": "",
        "doc_to_choice": "{{choices[:2]}}",
        "doc_to_target": 0,
        "num_fewshot": 0,
    },
    "cloze": {"output_type": "loglikelihood", "doc_to_target": CORRECT_CHOICE},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": CORRECT_CHOICE,
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8},
    },
}


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    data_path = directory / "documents.jsonl"
    data_path.write_text("\n".join(map(json.dumps, DOCUMENTS)), "utf-8")
    defaults = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_path)}, "cache_dir": str(directory)},
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": "question",
    }
    for name, config in TASKS.items():  # JSON is valid YAML
        (directory / f"{name}.yaml").write_text(json.dumps(defaults | config | {"task": name}))
    group = {"group": "both", "task": ["choice", "pair"]}
    group["aggregate_metric_list"] = [{"metric": "acc"}]
    (directory / "both.yaml").write_text(json.dumps(group))
    return directory


@pytest.fixture(scope="module")
def checkpoint_path(trained, tmp_path_factory):
    """Without a leading EOS token, which the `hf` model would score in a rolling task."""
    path = tmp_path_factory.mktemp("checkpoint") / "model.pt"
    save(path, load_checkpoint(trained).model, Tokenizer(support.VOCABULARY), has_endings=False)
    return path


@pytest.fixture(scope="module")
def reference_model(checkpoint_path):
    directory = checkpoint_path.parent / "hf"
    support.run_script("export.py", "--checkpoint", checkpoint_path, "--out", directory)
    return HFLM(str(directory), device="cpu", dtype="float32")


@pytest.fixture
def run_main(checkpoint_path, task_directory, monkeypatch, capsys):
    """Return a function that runs evaluate.py in this process, and returns its output."""
    local_manager = TaskManager(include_path=task_directory, include_defaults=False)
    # Indexing the built-in tasks would take seconds.
    monkeypatch.setattr("evaluation.tasks.TaskManager", lambda **_options: local_manager)

    def run_with_arguments(*arguments):
        common = "--checkpoint", checkpoint_path, "--include-path", task_directory
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *map(str, common + arguments)])
        evaluate_script.main()
        return capsys.readouterr()

    return run_with_arguments


def build_adapter(path):
    return LMEvalAdapter(Evaluator(load_checkpoint(path), "cpu"), context_length=32)


def build_requests(*argument_tuples):
    return [SimpleNamespace(args=arguments) for arguments in argument_tuples]


@pytest.mark.parametrize("num_fewshot", [0, 2])
@pytest.mark.parametrize("name", TASKS)
def test_adapter_responses_match_hf_model(
    name, num_fewshot, task_directory, checkpoint_path, reference_model
):
    task_dict = load_tasks([name], task_directory, num_fewshot)
    assert run_tasks(build_adapter(checkpoint_path), task_dict, limit=None)
    requests = task_dict["tasks"][name].instances
    expected_responses = getattr(reference_model, requests[0].request_type)(requests)
    for request, expected in zip(requests, expected_responses, strict=True):
        assert request.resps[0] == pytest.approx(expected, abs=1e-3)
    if name == "choice":
        assert requests[0].args[0].count("\n\n") == num_fewshot


def test_adapter_prepends_eos_for_model_trained_on_documents(trained):
    adapter, eos = build_adapter(trained), support.EOS_TOKEN_ID
    assert adapter.tok_encode("Cy") == adapter.tok_encode("<|endoftext|>Cy") == [eos, *b"Cy"]
    requests = build_requests(("", "Cy"), ("C", "y"), ("", "C"))
    (whole, _), (second, _), (first, _) = adapter.loglikelihood(requests)
    assert whole == pytest.approx(first + second, abs=1e-5)
    assert adapter.loglikelihood_rolling(build_requests(("Cy",))) == pytest.approx([whole])


def test_adapter_scores_requests_that_hf_model_rejects(checkpoint_path):
    adapter, long_text = build_adapter(checkpoint_path), "Bob met a dog. " * 6
    # "a" and "t" merge into one token; " " leaves no context; `long_text` exceeds the context.
    requests = build_requests(("a", "t"), (" ", "Bob"), ("", " Bob"), ("", long_text))
    merged, space, no_context, long = (score for score, _ in adapter.loglikelihood(requests))
    logits = adapter.checkpoint.model(torch.tensor([[ord("a")]]))[0, 0]
    assert merged == pytest.approx(logits.log_softmax(-1)[ord("t")].item(), abs=1e-4)
    assert space == no_context
    assert adapter.loglikelihood_rolling(build_requests((long_text,))) == pytest.approx([long])
    (text,) = adapter.generate_until(build_requests((long_text, {"max_gen_toks": 256})))
    assert text


def test_adapter_rejects_nan_logits(tmp_path):
    model = support.build_random_model()
    model.norm.weight.data.fill_(torch.nan)
    adapter = build_adapter(support.save_model(model, tmp_path / "model.pt"))
    with pytest.raises(UserError, match="NaN"):
        adapter.loglikelihood(build_requests(("a", " b")))


def test_json_has_standard_error_and_chance_level(run_main, checkpoint_path):
    output = run_main("--tasks", "choice,cloze", "--json", "--checkpoint", checkpoint_path)
    first_result, second_result = map(json.loads, output.out.splitlines())
    assert first_result == second_result
    choice, cloze = first_result["tasks"]["choice"], first_result["tasks"]["cloze"]
    assert choice["acc_chance"] == choice["acc_norm_chance"] == (1 / 2 + 1 / 4) / 2
    assert choice["acc_stderr"] == pytest.approx((choice["acc"] * (1 - choice["acc"]) / 3) ** 0.5)
    assert (cloze["acc_chance"], cloze["perplexity_chance"], cloze["sample_count"]) == (0, None, 4)
    assert "5 requests were truncated" in output.err


def test_table_shows_group_in_place_of_its_tasks(run_main, tokens_directory):
    arguments = "--tasks", "both", "--limit", 2, "--data", tokens_directory, "--samples", 0
    loss_table, task_table = run_main(*arguments).out.split("\n\n")
    assert "perplexity" in loss_table
    _, row = task_table.splitlines()
    name, metric, _, _, chance, sample_count, _ = row.split()
    assert (name, metric, chance, sample_count) == ("both", "acc", "0.4375", "4")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--tasks", "no_such_task"], "no_such_task matches no task"),
        (["--tasks", "choice", "--num-fewshot", 50], "--num-fewshot"),
    ],
)
def test_invalid_task_options_raise_one_line(arguments, expected, run_main):
    with pytest.raises(UserError, match=expected) as error:
        run_main(*arguments)
    assert "\n" not in str(error.value)


def test_task_imports_evaluate_package_and_not_evaluate_script(task_directory, trained, tmp_path):
    (tmp_path / "hooks.py").write_text(
        "import evaluate\n\ndef get_text(document):\n    return evaluate.load.__name__\n"
    )
    (tmp_path / "custom.yaml").write_text(
        f"include: {task_directory / 'choice.yaml'}\n"
        "task: custom\n"
        "doc_to_text: !function hooks.get_text\n"
    )
    arguments = "--checkpoint", trained, "--include-path", tmp_path, "--samples", 0, "--json"
    result = json.loads(support.run_script("evaluate.py", "--tasks", "custom", *arguments).stdout)
    assert result["tasks"]["custom"]["sample_count"] == 4
    assert result["loss"] > 0
