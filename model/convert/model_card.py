"""The model card of an export: its data, settings, scores and credits, as Markdown.

A model card is published, so it names only public sources: never a path or a command line.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import yaml

from ..checkpoint import Checkpoint
from .hf_tokenizer import GPT2_PATTERN

DATASET_CREDITS = {
    "roneneldan/TinyStories": "TinyStories is by Ronen Eldan and Yuanzhi Li (CDLA-Sharing-1.0).",
}
GPT2_VOCAB_SIZE = 50_257


@dataclass(frozen=True)
class Provenance:
    """What a run's directory records about a checkpoint. A field is empty if it is unknown."""

    base_model: str | None = None  # the hub repository that the weights started from
    is_fine_tuned: bool = False
    corpus: Mapping[str, Any] = field(default_factory=dict)  # the token directory's meta.json
    training_config: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, Any] = field(default_factory=dict)  # logged at the checkpoint's step


def build_model_card(
    checkpoint: Checkpoint, provenance: Provenance, export_format: str, is_llama: bool
) -> str:
    model = checkpoint.model
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    kind = "chat model" if checkpoint.metadata.chats else "language model"
    summary = f"A {kind} with {parameter_count:,} parameters, exported from MicroLM."
    sections = {
        "Usage": describe_usage(checkpoint, export_format, is_llama),
        "Training data": describe_data(checkpoint, provenance),
        "Scores": describe_scores(checkpoint, provenance.metrics),
        "Model settings": format_table(asdict(model.config)),
        "Training settings": format_table(provenance.training_config),
        "Credits": describe_credits(checkpoint, provenance),
    }
    parts = [f"---\n{build_front_matter(checkpoint, provenance)}---", "# MicroLM", summary]
    for title, text in sections.items():
        parts += [f"## {title}", text or "Not recorded."]
    return "\n\n".join(parts) + "\n"


def build_front_matter(checkpoint: Checkpoint, provenance: Provenance) -> str:
    """Return the YAML that the hub indexes. The license is the author's to choose."""
    entries: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["microlm"],
    }
    if checkpoint.metadata.synthetic:
        entries["tags"].append("synthetic")
    if dataset := provenance.corpus.get("dataset"):
        entries["datasets"] = [dataset]
    if provenance.base_model:
        entries["base_model"] = provenance.base_model
    return yaml.safe_dump(entries, sort_keys=False)


def describe_usage(checkpoint: Checkpoint, export_format: str, is_llama: bool) -> str:
    if export_format == "gguf":
        return "```sh\nllama-server -m MODEL.gguf --host 127.0.0.1\n```"
    prompt = '"Once upon a time"'
    if checkpoint.metadata.chats:
        prompt = '[{"role": "user", "content": "Hello!"}]'
    if is_llama:
        introduction = "This is a standard Llama."
        arguments = '"text-generation", "MODEL"'
    else:
        introduction = "This is not a Llama: loading it runs the Python files beside this one."
        arguments = '"text-generation", "MODEL", trust_remote_code=True'
    return (
        f"{introduction} Replace MODEL with this directory or repository.\n\n"
        "```python\nfrom transformers import pipeline\n\n"
        f"generator = pipeline({arguments})\n"
        f'print(generator({prompt})[0]["generated_text"])\n```'
    )


def describe_data(checkpoint: Checkpoint, provenance: Provenance) -> str:
    corpus = provenance.corpus
    lines = []
    if provenance.base_model:
        lines.append(f"- Base model: {format_code(provenance.base_model)}")
    elif checkpoint.metadata.published:
        lines.append("- Base model: a pretrained model, whose name is not recorded")
    elif provenance.is_fine_tuned:
        lines.append("- Base model: a local checkpoint, whose data is not listed here")
    if corpus.get("dataset"):
        lines.append(f"- Data set: {format_code(corpus['dataset'])}")
        if corpus.get("subset"):
            lines.append(f"- Subset: {format_code(corpus['subset'])}")
    elif corpus and not corpus["synthetic"]:
        lines.append("- Data set: local files")
    if checkpoint.metadata.synthetic:
        lines.append("- Synthetic stories, generated from templates by MicroLM")
    for split in ("train", "validation"):
        if split in corpus:
            lines.append(f"- Size of the {split} split: {corpus[split]['tokens']:,} tokens")
    return "\n".join(lines)


def describe_scores(checkpoint: Checkpoint, metrics: Mapping[str, Any]) -> str:
    loss = metrics.get("validation_loss")
    if loss is None:
        return ""
    loss_text = f"{loss:.3f}"
    if metrics.get("validation_margin"):
        loss_text += f" ± {metrics['validation_margin']:.3f}"
    targets = "the assistant's tokens" if checkpoint.metadata.chats else "every token"
    return (
        f"Measured during training at step {checkpoint.step:,}, after {metrics['tokens']:,} "
        f"tokens, on {targets} of a sample of the validation split.\n\n"
        "| Metric | Value |\n| --- | --- |\n"
        f"| Validation loss (nats per token) | {loss_text} |\n"
        f"| Perplexity | {math.exp(min(loss, 700)):.2f} |"  # exp overflows above 709
    )


def describe_credits(checkpoint: Checkpoint, provenance: Provenance) -> str:
    lines = ["- Exported with MicroLM, whose code is under the MIT license."]
    dataset = provenance.corpus.get("dataset")
    if dataset in DATASET_CREDITS:
        lines.append(f"- {DATASET_CREDITS[dataset]}")
    elif dataset:
        lines.append(f"- The hub page of {format_code(dataset)} gives its authors and license.")
    if checkpoint.metadata.published:
        name = format_code(provenance.base_model) if provenance.base_model else "the base model"
        lines.append(f"- The weights and tokenizer derive from {name}, whose license applies.")
    elif (
        checkpoint.tokenizer.pattern == GPT2_PATTERN
        and len(checkpoint.tokenizer.pieces) == GPT2_VOCAB_SIZE
    ):
        lines.append("- The tokenizer is GPT-2's, by OpenAI (MIT license).")
    return "\n".join(lines)


def format_table(settings: Mapping[str, Any]) -> str:
    """Return a Markdown table of the settings that are not None."""
    rows = []
    for name, value in settings.items():
        if value is not None:
            cells = [format_code(cell).replace("|", r"\|") for cell in (name, value)]
            rows.append(f"| {cells[0]} | {cells[1]} |")
    return "\n".join(["| Setting | Value |", "| --- | --- |", *rows]) if rows else ""


def format_code(value: object) -> str:
    """Return `value` as a one-line code span, in which Markdown and HTML are literal text."""
    text = str(value) if str(value).isprintable() else repr(str(value))
    if "`" not in text:
        return f"`{text}`"
    delimiter = max(re.findall("`+", text), key=len) + "`"
    return f"{delimiter} {text} {delimiter}"
