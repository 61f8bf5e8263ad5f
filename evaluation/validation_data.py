"""The validation data of a checkpoint: finding its token directory, and matching its vocabulary."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from data.dataset import Corpus
from data.token_format import DEFAULT_DIRECTORY
from model import UserError
from model.checkpoint import Checkpoint, read_checkpoint_file, resolve_checkpoint_path
from model.tokenizer import Tokenizer


def find_training_corpus(path: Path, checkpoint: Checkpoint) -> Corpus:
    """Return the corpus whose checksums match: the run's --data, or else the default directory."""
    directories, expected_checksums = [DEFAULT_DIRECTORY], checkpoint.data_checksums
    checkpoint_file, training_state = resolve_checkpoint_path(path), checkpoint.training
    if not training_state:  # best.pt stores no data path, but its run's last.pt does
        with suppress(UserError):
            training_state = read_checkpoint_file(checkpoint_file.parent / "last.pt")[0]["training"]
    if training_state:
        directories.insert(0, Path(training_state["data"]))
        if checkpoint_file.name == "best.pt" and checkpoint.step:  # format 1 has no checksums
            expected_checksums = expected_checksums or training_state["checksums"]
    if expected_checksums is None:
        raise UserError(f"{path} does not record its training data. Name some tokens with --data.")
    for directory in directories:
        with suppress(ValueError):
            corpus = Corpus.open(directory)
            if corpus.compute_statistics()[1] == expected_checksums:
                return corpus
    raise UserError(
        f"The training data of {path} is not in {' or '.join(map(str, directories))}. "
        "Name its token directory, or another to evaluate on, with --data."
    )


def read_validation_tokens(corpus: Corpus, tokenizer: Tokenizer) -> np.ndarray:
    """Return the validation split in the vocabulary of `tokenizer`, re-encoded if need be."""
    tokens = corpus.validation[:]
    if corpus.vocabulary != tokenizer.vocabulary:
        if corpus.has_chats:
            raise UserError(
                f"The chats in {corpus.directory} have another vocabulary or chat template than "
                "the model. Preprocess them again, with --tokenizer-from and that checkpoint."
            )
        tokens = retokenize_documents(tokens, Tokenizer(corpus.vocabulary), tokenizer)
    if len(tokens) < 2:  # the first token is never a target
        raise UserError(
            f"{corpus.validation.path} has no tokens to predict: its length is {len(tokens)}, and "
            "the minimum is 2. Add validation text."
        )
    return tokens


def retokenize_documents(tokens: np.ndarray, source: Tokenizer, target: Tokenizer) -> np.ndarray:
    """Decode each document with `source` and encode it with `target`, keeping its EOS token."""
    target_tokens = []
    for document in np.split(tokens, np.flatnonzero(tokens == source.end_of_text) + 1):
        target_tokens += target.encode_ordinary(source.decode(document.tolist()))
        if source.end_of_text in document[-1:]:
            target_tokens.append(target.end_of_text)
    return np.array(target_tokens)
