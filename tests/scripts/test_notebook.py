import nbclient
import nbformat

from tests.model.llamas import write_llama
from tests.support import ROOT

# Two correct answers to the exercises, then two wrong ones: the first ignores word counts, and the
# second ignores top-k.
ANSWERS = """
check_merges(learn_merges)
check_sampler(sample_top_k)
check_merges(lambda words, count: learn_merges(dict.fromkeys(words, 1), count))
check_sampler(lambda logits, temperature, top_k: sample_top_k(logits, temperature, V))
"""


def test_notebook_runs_offline(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "tour.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (parameters_cell,) = (
        cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"]
    )
    (load_cell,) = (cell for cell in notebook.cells if "load(PRETRAINED_MODEL)" in cell.source)
    write_llama(tmp_path / "llama", template=None)
    parameters_cell.source += "\nSTORY_COUNT, STEPS, MINUTES = 400, 5, 0.01"
    parameters_cell.source += f"\nWORK_DIRECTORY = {str(tmp_path)!r}"
    parameters_cell.source += f"\nPRETRAINED_MODEL = {str(tmp_path / 'llama')!r}"
    load_without_hub = f"PRETRAINED_MODEL = 'hf:nobody/nothing'\n{load_cell.source}"
    notebook.cells += map(nbformat.v4.new_code_cell, (ANSWERS, load_without_hub))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    nbclient.execute(notebook, cwd=ROOT, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    for expected_text in (
        "synthetic stories",
        "attention layer agrees",
        "Finished",
        "is near",
        "after block  2",
    ):
        assert expected_text in printed
    for expected_text in ("Not written yet", "That is BPE", "The same, within", "They differ"):
        assert printed.count(expected_text) == 2
    assert printed.count("use the model of section 6") == 1
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
