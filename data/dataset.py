"""From token files to batches."""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from . import UserError, token_format
from .chat_truncation import SequenceSpan, plan_sequences

Batch = tuple[Tensor, Tensor]  # inputs and targets, (B, T) each
IGNORE_INDEX = -100  # a target that is excluded from the loss: F.cross_entropy's default
READ_BLOCK_TOKENS = 1 << 20
PREPROCESS_ADVICE = "Make it with: python data/data_preprocessing.py"


class TokenFile:
    """A memory-mapped file with one number for each token: its ID or its mask flags.

    The file is opened once, so a reader keeps its tokens even if preprocessing replaces the file.
    It is mapped again for each read, so that pages do not accumulate in this process's memory.
    """

    def __init__(self, path: str | Path, dtype: str = token_format.TOKEN_DTYPE) -> None:
        self.path, self.dtype = Path(path), dtype
        self.file = self.path.open("rb")
        self.length = os.fstat(self.file.fileno()).st_size // np.dtype(dtype).itemsize

    def __len__(self) -> int:
        return self.length

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenFile, (self.path, self.dtype)  # a worker process gets the path, not the tokens

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        return np.array(np.memmap(self.file, self.dtype, "r", shape=self.length)[index])

    def compute_statistics(self, vocab_size: int) -> tuple[np.ndarray, str]:
        """Read the whole file. Return the count of each token ID (V,), and a checksum."""
        counts, checksum = np.zeros(vocab_size, dtype=np.int64), 0
        for start in range(0, self.length, READ_BLOCK_TOKENS):
            block = self[start : start + READ_BLOCK_TOKENS]
            if block.max() >= vocab_size:
                raise UserError(
                    f"{self.path} holds token ID {block.max()}, which is not in the vocabulary "
                    f"(vocab_size={vocab_size}). {PREPROCESS_ADVICE}"
                )
            counts += np.bincount(block, minlength=vocab_size)
            checksum = zlib.crc32(block.data, checksum)
        return counts, f"{self.length}:{checksum:08x}"


def open_token_file(path: Path, dtype: str, expected_length: int) -> TokenFile:
    file = TokenFile(path, dtype)
    if len(file) != expected_length:
        raise UserError(
            f"{path} holds {len(file):,} tokens, but {token_format.META_FILE} "
            f"says {expected_length}. Copy it again, or preprocess again."
        )
    return file


@dataclass(frozen=True)
class Corpus:
    """A token directory, as data_preprocessing.py writes it."""

    directory: Path
    train: TokenFile
    validation: TokenFile
    vocabulary: str
    vocab_size: int
    synthetic: bool
    command: str | None  # the command that reproduces these tokens, if meta.json records it
    is_single_document: bool  # such as a book
    # Only for chats: each token's flags, which token_format.py defines.
    train_mask: TokenFile | None = None
    validation_mask: TokenFile | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus.open, (self.directory,)  # another process opens its own machine's copy

    @classmethod
    def open(cls, directory: str | Path = token_format.DEFAULT_DIRECTORY) -> Self:
        try:
            return cls.read_directory(Path(directory))
        except UserError:
            raise
        except (FileNotFoundError, NotADirectoryError) as error:
            raise UserError(
                f"There are no tokens in {directory} ({Path(error.filename).name} is missing). "
                "Run python data/data_preprocessing.py, or name their directory with --data."
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"A JSON file in {directory} is damaged. {PREPROCESS_ADVICE}"
            ) from error

    @classmethod
    def read_directory(cls, directory: Path) -> Self:
        metadata = json.loads((directory / token_format.META_FILE).read_bytes())
        if metadata["format"] not in token_format.FORMATS:
            raise UserError(
                f"{directory} has token format {metadata['format']}, and this MicroLM reads up to "
                f"format {max(token_format.FORMATS)}. Update MicroLM."
            )

        def open_file(name: str, split: str, dtype: str = token_format.TOKEN_DTYPE) -> TokenFile:
            return open_token_file(directory / name, dtype, metadata[split]["tokens"])

        train = open_file(token_format.TRAIN_FILE, "train")
        validation = open_file(token_format.VALIDATION_FILE, "validation")
        train_mask = validation_mask = None
        if metadata.get("chats"):
            dtype = token_format.MASK_DTYPE
            train_mask = open_file(token_format.TRAIN_MASK_FILE, "train", dtype)
            validation_mask = open_file(token_format.VALIDATION_MASK_FILE, "validation", dtype)

        vocabulary = (directory / token_format.VOCABULARY_FILE).read_text(encoding="utf-8")
        stored = json.loads(vocabulary)
        vocab_size = len(stored["tokens"])
        if "end_of_text" not in stored:
            vocab_size += 1  # the EOS token is not listed, and has the last ID
        return cls(
            directory=directory,
            train=train,
            validation=validation,
            vocabulary=vocabulary,
            vocab_size=vocab_size,
            synthetic=metadata["synthetic"],
            command=metadata.get("command"),
            is_single_document=metadata["train"].get("stories") in (0, 1),
            train_mask=train_mask,
            validation_mask=validation_mask,
        )

    @property
    def has_chats(self) -> bool:
        return self.train_mask is not None

    def compute_statistics(self) -> tuple[np.ndarray, dict[str, str]]:
        """Return each token ID's count in the training split (V,), and each file's checksum."""
        counts, checksum = self.train.compute_statistics(self.vocab_size)
        checksums = {self.train.path.name: checksum}
        for file in (self.validation, self.train_mask, self.validation_mask):
            if file is not None:
                _, checksums[file.path.name] = file.compute_statistics(self.vocab_size)
        return counts, checksums

    def build_dataset(self, context_length: int) -> "TokenDataset | ChatDataset":
        """Return the training split, as sequences of at most `context_length` inputs."""
        if self.train_mask is None:
            return TokenDataset(self.train, context_length)
        return ChatDataset(self.train, self.train_mask, context_length)

    def get_longest_chat_length(self) -> int:
        """Return the number of inputs in the longest training document, before truncation."""
        assert self.train_mask is not None
        starts = np.flatnonzero(self.train_mask[:] & token_format.DOCUMENT_START_BIT)
        return int(np.diff(starts, append=len(self.train)).max()) - 1

    def describe_truncation(
        self, context_length: int, splits: Sequence[str] = ("training", "validation")
    ) -> list[str]:
        """Return a line for each split with chats that exceed `context_length`."""
        files = {
            "training": (self.train, self.train_mask),
            "validation": (self.validation, self.validation_mask),
        }
        lines = []
        for split in splits:
            tokens, mask = files[split]
            if mask is not None:
                truncation = ChatDataset(tokens, mask, context_length).truncation
                lines.append(truncation.describe(split, context_length))
        return [line for line in lines if line]


class TokenDataset(Dataset[Batch]):
    """A token file cut into consecutive windows. The targets are the inputs, shifted by one."""

    def __init__(self, tokens: TokenFile | str | Path, context_length: int) -> None:
        if not isinstance(tokens, TokenFile):
            tokens = TokenFile(tokens)
        if len(tokens) <= context_length:
            advice = "Add text"
            if len(tokens) > 1:
                # A power of two, because it divides the usual numbers of tokens per step.
                advice += f", or pass --context-length {2 ** ((len(tokens) - 1).bit_length() - 1)}"
            raise UserError(
                f"{tokens.path} holds {len(tokens):,} tokens; one window needs "
                f"{context_length + 1:,} at context_length={context_length}. {advice}."
            )
        self.tokens, self.context_length = tokens, context_length
        self.mean_length = self.max_length = context_length

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.context_length

    def __getitem__(self, index: int) -> Batch:
        index = range(len(self))[index]  # resolves a negative index, or raises IndexError
        inputs, targets = self.get_batch(np.array([index]))
        return inputs[0], targets[0]

    def get_batch(self, indices: np.ndarray, shifts: np.ndarray | int = 0) -> Batch:
        """Return the inputs and targets (B, T) of these windows, each moved by `shifts` tokens."""
        starts = indices.astype(np.int64) * self.context_length + shifts
        offsets = starts[:, None] + np.arange(self.context_length)
        offsets %= len(self) * self.context_length  # a shifted last window wraps around
        pairs = torch.from_numpy(self.tokens[np.stack([offsets, offsets + 1])].astype(np.int64))
        return pairs[0], pairs[1]


class ChatDataset:
    """Chats as sequences in which only the replies are targets. There is no packing, so no reply
    attends to another chat. chat_truncation.py splits a chat that exceeds `context_length`."""

    def __init__(
        self, tokens: TokenFile | np.ndarray, mask: TokenFile | np.ndarray, context_length: int
    ) -> None:
        self.tokens, self.mask, self.context_length = tokens, mask, context_length
        sequences, self.truncation = plan_sequences(mask[:], context_length)
        if self.truncation.dropped_chat_count and not sequences:
            location = f" in {tokens.path}" if isinstance(tokens, TokenFile) else ""
            raise UserError(
                f"All {self.truncation.dropped_chat_count:,} chats{location} would be left out: "
                f"no reply fits context_length={context_length} with its prompt. Pass "
                f"--context-length {self.truncation.required_context_length}, or use shorter chats."
            )
        spans = np.array(sequences, dtype=np.int64).reshape(-1, len(SequenceSpan._fields))
        self.chat_starts, self.preamble_lengths, self.starts, ends = spans.T
        self.lengths = self.preamble_lengths + ends - self.starts - 1  # in inputs
        self.mean_length = max(1, int(self.lengths.sum()) // max(1, len(self)))
        self.max_length = int(self.lengths.max(initial=1))

    def __len__(self) -> int:
        return len(self.starts)

    def get_batch(self, indices: np.ndarray, shifts: np.ndarray | int = 0) -> Batch:
        """Return these sequences (B, T), longest first and right-padded. `shifts` is ignored."""
        indices = indices[np.argsort(-self.lengths[indices], kind="stable")]
        lengths = self.lengths[indices, None]
        columns = np.arange(lengths.max())
        positions = np.minimum(columns, lengths - 1)  # padding repeats the last input
        positions = np.stack([positions, positions + 1])  # of the inputs, and of the targets

        preamble_lengths = self.preamble_lengths[indices, None]
        offsets = np.where(
            positions < preamble_lengths,
            self.chat_starts[indices, None] + positions,
            self.starts[indices, None] + positions - preamble_lengths,
        )
        inputs, targets = self.tokens[offsets].astype(np.int64)
        is_target = self.mask[offsets[1]] & token_format.LOSS_MASK_BIT != 0
        targets[~is_target | (columns >= lengths)] = IGNORE_INDEX
        return torch.from_numpy(inputs), torch.from_numpy(targets)


class Batches:
    """The data loader: each step's batch. An epoch visits every window once, in shuffled order.

    Later epochs shift the window boundaries, which reduces memorization. A batch depends only on
    the seed and the step, so a resumed run continues exactly.
    """

    def __init__(
        self, dataset: TokenDataset | ChatDataset, sequences_per_step: int, seed: int
    ) -> None:
        self.dataset, self.sequences_per_step, self.seed = dataset, sequences_per_step, seed
        self.epoch, self.order, self.shift = -1, np.empty(0, dtype=np.int64), 0

    def select_window(self, sample_index: int) -> tuple[int, int]:
        """Return the dataset index and the shift of the run's `sample_index`-th sequence."""
        epoch, index = divmod(sample_index, len(self.dataset))
        if epoch != self.epoch:
            # RandomState, because numpy guarantees that its stream never changes.
            rng = np.random.RandomState([self.seed, epoch])
            self.epoch, self.order = epoch, rng.permutation(len(self.dataset))
            self.shift = rng.randint(self.dataset.context_length) if epoch else 0
        return int(self.order[index]), self.shift

    def for_step(self, step: int) -> Batch:
        """Return the batch of optimizer step `step`, counted from 0."""
        first = step * self.sequences_per_step
        windows = [self.select_window(first + i) for i in range(self.sequences_per_step)]
        indices, shifts = np.array(windows).T
        return self.dataset.get_batch(indices, shifts)


def iter_validation_batches(
    tokens: TokenFile | np.ndarray,
    mask: TokenFile | np.ndarray | None,
    context_length: int,
    batch_size: int = 1,
    max_tokens: int = 0,
) -> Iterator[Batch]:
    """Yield batches in which each token but the first is a target once; with a `mask`, each token
    of a reply. `max_tokens` above 0 selects a fixed, evenly spaced sample of about that size."""
    if mask is None:
        yield from iter_windows(tokens, context_length, batch_size, max_tokens)
        return
    chats = ChatDataset(tokens, mask, context_length)
    for indices in select_even_indices(len(chats), chats.mean_length, batch_size, max_tokens):
        yield chats.get_batch(indices)


def iter_windows(
    tokens: TokenFile | np.ndarray, context_length: int, batch_size: int = 1, max_tokens: int = 0
) -> Iterator[Batch]:
    def read_windows(indices: np.ndarray, length: int) -> Batch:
        offsets = indices[:, None] * context_length + np.arange(length + 1)
        windows = torch.from_numpy(tokens[offsets].astype(np.int64))
        return windows[:, :-1], windows[:, 1:]

    window_count, remainder = divmod(len(tokens) - 1, context_length)
    for indices in select_even_indices(window_count, context_length, batch_size, max_tokens):
        yield read_windows(indices, context_length)
    is_sampled = 0 < max_tokens < window_count * context_length
    if remainder and not is_sampled:
        yield read_windows(np.array([window_count]), remainder)


def select_even_indices(
    sequence_count: int, sequence_length: int, batch_size: int, max_tokens: int
) -> list[np.ndarray]:
    """Return batches of evenly spaced indices: enough for `max_tokens`, or all if that is 0."""
    count = sequence_count
    if max_tokens:
        count = min(sequence_count, max(1, max_tokens // sequence_length))
    indices = np.arange(count) * sequence_count // max(1, count)
    return [indices[start : start + batch_size] for start in range(0, count, batch_size)]
