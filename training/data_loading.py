"""Opens a run's token directory, and checks it against the checkpoint that the run starts from."""

from pathlib import Path
from typing import Any

from cli import quote_path
from data.dataset import Corpus
from data.token_format import DEFAULT_DIRECTORY
from model import UserError
from training.context import TrainingData
from training.output_directory import LAST_CHECKPOINT


def load_data(directory: Path | None) -> TrainingData:
    corpus = Corpus.open(directory or DEFAULT_DIRECTORY)
    if len(corpus.validation) < 2:
        raise UserError(f"{corpus.validation.path} has no tokens to predict. Add text.")
    token_counts, checksums = corpus.compute_statistics()
    return TrainingData(corpus, token_counts, checksums)


def load_resumed_data(
    directory: Path | None, saved_training: dict[str, Any], output_directory: Path
) -> TrainingData:
    """Load the data that the run started with, from `directory` if it has moved."""
    if directory is None:
        saved_directory = Path(saved_training["data"])
        directory = saved_directory if saved_directory.exists() else DEFAULT_DIRECTORY
    fix = "Pass a copy of the original as --data"
    if command := saved_training.get("command"):
        new_directory = quote_path(output_directory / "tokens")
        fix = f"Recreate it with `{command} --out {new_directory}` and add --data {new_directory}"
    if not directory.exists():
        raise UserError(f"{directory} is missing, and the run needs its tokens. {fix}.")
    data = load_data(directory)
    for name, checksum in data.checksums.items():
        if checksum != saved_training["checksums"].get(name):
            raise UserError(
                f"{directory / name} is not the data that this run started with. {fix}, or "
                f"fine-tune with --init-from {quote_path(output_directory / LAST_CHECKPOINT)} and "
                "another --out."
            )
    return data


def check_vocabulary(
    corpus: Corpus, vocabulary: str, checkpoint_path: Path | str, output_directory: Path
) -> None:
    """Reject a corpus that was not tokenized with the checkpoint's `vocabulary`."""
    if vocabulary == corpus.vocabulary:
        return
    command = corpus.command or "python data/data_preprocessing.py --input TEXT"
    tokenizer_options = ("vocab-size ", "tokenizer-from ")
    parts = [part for part in command.split(" --") if not part.startswith(tokenizer_options)]
    checkpoint, new_directory = quote_path(checkpoint_path), quote_path(output_directory / "tokens")
    raise UserError(
        f"{checkpoint} has another vocabulary than {corpus.directory}. Tokenize the text with "
        f"`{' --'.join(parts)} --tokenizer-from {checkpoint} --out {new_directory}` and use "
        f"--data {new_directory}."
    )
