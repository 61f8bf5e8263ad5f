import json
import shutil

import gguf
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from model.checkpoint import Checkpoint, load_checkpoint
from model.convert.model_card import Provenance, build_model_card
from model.metadata import ModelMetadata
from model.tokenizer import Tokenizer
from tests.model.llamas import edit_json
from tests.support import (
    SMALL_RUN_ARGUMENTS,
    VOCABULARY,
    build_random_model,
    read_metrics_log,
    save_model,
    train_in_process,
    write_tokens,
)


def test_model_card_has_data_settings_scores_and_credits(tmp_path, run_export):
    token_directory = write_tokens(tmp_path / "private-tokens")
    source = str(tmp_path / "private-notes.txt")
    entries = {"dataset": "roneneldan/TinyStories", "synthetic": False, "source": source}
    edit_json(token_directory / "meta.json", entries | {"command": f"prepare --input {source}"})
    base_path = save_model(build_random_model(positions="rope"), tmp_path / "private-base.pt")
    run_directory = tmp_path / "private-run"
    arguments = ["--init-from", base_path, "--data", token_directory, "--out", run_directory]
    train_in_process(*SMALL_RUN_ARGUMENTS[2:], *arguments, "--steps", 3, "--seed", 4321)
    token_count = (token_directory / "train.bin").stat().st_size // 2

    directory = run_export(run_directory, tmp_path / "hf")
    model_card = ModelCard((directory / "README.md").read_text("utf-8"))
    assert model_card.data.datasets == ["roneneldan/TinyStories"]
    step = load_checkpoint(run_directory).step
    losses = {row["step"]: row.get("validation_loss") for row in read_metrics_log(run_directory)}
    expected_texts = [f"{losses[step]:.3f}", f"{token_count:,} tokens", "Ronen Eldan"]
    expected_texts += ["| `seed` | `4321` |", "| `width` | `32` |", "a local checkpoint"]
    for text in expected_texts:
        assert text in model_card.text

    gguf_path = run_export(run_directory, tmp_path / "model.gguf", "--format", "gguf")
    description = gguf.GGUFReader(gguf_path).get_field("general.description").contents()
    assert description.partition("## Training")[2] == model_card.text.partition("## Training")[2]
    for path in [gguf_path, *directory.iterdir()]:
        assert b"private-" not in path.read_bytes()
        assert tmp_path.name.encode() not in path.read_bytes()


def test_model_card_omits_records_of_other_run(trained, tmp_path, run_export):
    run_directory = shutil.copytree(trained, tmp_path / "run")
    save_model(build_random_model(positions="rope"), run_directory / "best.pt")
    text = (run_export(run_directory, tmp_path / "hf") / "README.md").read_text("utf-8")
    assert "## Scores\n\nNot recorded." in text
    assert "`seed`" not in text


@pytest.mark.parametrize(
    "text", ["<img src=x> [a](b) *c*", "a|b `c` ``d", "x\n---\nlicense: mit\n# Title\x1b[2J"]
)
def test_model_card_keeps_user_text_literal(text):
    metadata = ModelMetadata(published=True)
    checkpoint = Checkpoint(build_random_model(), Tokenizer(VOCABULARY), metadata=metadata)

    def build_and_parse(value):
        corpus = {"dataset": value, "subset": value}
        provenance = Provenance(base_model=value, corpus=corpus, training_config={"note": value})
        model_card = ModelCard(build_model_card(checkpoint, provenance, "hf", is_llama=True))
        nodes = []
        for block in MarkdownIt("commonmark").enable("table").parse(model_card.text):
            nodes += [block, *(block.children or [])]
        return model_card.data, nodes

    front_matter, nodes = build_and_parse(text)
    reference_front_matter, reference_nodes = build_and_parse("word")
    assert (front_matter.datasets, front_matter.base_model) == ([text], text)
    assert front_matter.to_dict().keys() == reference_front_matter.to_dict().keys()
    assert [node.type for node in nodes] == [node.type for node in reference_nodes]
    for node, reference_node in zip(nodes, reference_nodes, strict=True):
        if reference_node.type == "code_inline" and reference_node.content == "word":
            assert node.content in (text, repr(text))
    assert "\\u001b" not in json.dumps([node.content for node in nodes])
