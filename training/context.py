"""The immutable description of a run, which training/setup.py resolves before training starts."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from data.dataset import ChatDataset, Corpus, TokenDataset
from model.config import ModelConfig
from model.metadata import ModelMetadata
from training.config import RuntimeConfig, TrainingConfig


@dataclass(frozen=True)
class TrainingData:
    corpus: Corpus  # its files stay open, so preprocessing again cannot change a running job
    token_counts: np.ndarray  # (V,): the occurrences of each token ID in the training split
    checksums: dict[str, str]  # of the token files, by file name
    datasets: dict[int, TokenDataset | ChatDataset] = field(default_factory=dict)  # a cache

    def get_dataset(self, context_length: int) -> TokenDataset | ChatDataset:
        if context_length not in self.datasets:
            self.datasets[context_length] = self.corpus.build_dataset(context_length)
        return self.datasets[context_length]

    def get_mean_sequence_length(self, context_length: int) -> int:
        if self.corpus.has_chats:
            return self.get_dataset(context_length).mean_length
        return context_length

    def count_unique_head_rows(self, model_config: ModelConfig, has_zero_head: bool) -> int:
        """In an untied head that starts at zero, the rows of all unused token IDs stay equal."""
        if has_zero_head and not model_config.tied_head:
            return min(model_config.vocab_size, int(np.count_nonzero(self.token_counts)) + 1)
        return model_config.vocab_size


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype  # of matmuls; weights and optimizer state are always float32
    memory_budget_bytes: float
    world_size: int = 1

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)


@dataclass(frozen=True)
class TrainingContext:
    model_config: ModelConfig
    training_config: TrainingConfig
    runtime_config: RuntimeConfig
    user_overrides: dict[str, object]  # the settings that the user gave at the start
    data: TrainingData
    hardware: Hardware
    metadata: ModelMetadata
    total_tokens: float  # in the whole run; an estimate if its length is in minutes
    init_from: str | None = None
    # (V,): the token counts that a fine-tune's base model predicts for the training split
    base_model_token_counts: torch.Tensor | None = None

    @property
    def dataset(self) -> TokenDataset | ChatDataset:
        return self.data.get_dataset(self.model_config.context_length)

    @property
    def batch_size(self) -> int:
        """Sequences per optimizer step, over all processes."""
        return max(1, self.training_config.tokens_per_step // self.dataset.mean_length)

    @property
    def local_batch_size(self) -> int:
        """Sequences per optimizer step on rank 0. No other rank has more."""
        return math.ceil(self.batch_size / self.hardware.world_size)

    @property
    def epochs_per_step(self) -> float:
        return self.batch_size / len(self.dataset)

    @property
    def total_epochs(self) -> float:
        return self.training_config.epochs or self.total_tokens / len(self.data.corpus.train)

    @property
    def max_steps(self) -> int:
        """The run's length in steps, or 0 if its length is in minutes."""
        config = self.training_config
        if config.tokens:
            return math.ceil(config.tokens / config.tokens_per_step)
        return config.steps or math.ceil(config.epochs * len(self.dataset) / self.batch_size)

    @property
    def unique_head_row_count(self) -> int:
        has_zero_head = not self.init_from and self.training_config.init != "normal"
        return self.data.count_unique_head_rows(self.model_config, has_zero_head)
