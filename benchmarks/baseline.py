"""The baseline: a `transformers` Llama of the same shape, in a tuned standard training loop."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import TrainingResult
from cli import log_message
from data.dataset import IGNORE_INDEX, Batch, Batches, Corpus, iter_validation_batches
from model.config import ModelConfig
from model.runtime.device import get_memory_budget, select_device, select_dtype

PADDED_VOCAB_SIZE = 50_304  # a multiple of 64, for faster matmuls
WARMUP_FRACTION = 0.05


def build_llama(config: ModelConfig) -> Any:
    settings = {
        "vocab_size": PADDED_VOCAB_SIZE,
        "hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "max_position_embeddings": config.context_length,
        "tie_word_embeddings": False,
    }
    return LlamaForCausalLM(LlamaConfig.from_dict(settings))


@dataclass(frozen=True)
class BaselineConfig:
    lr: float
    tokens_per_step: int
    max_micro_batch_size: int = 128  # halved until it fits in memory


class BaselineTrainer:
    """One model and its compiled code, reused by any number of runs.

    It gets the dtype and the memory budget that train.py selects on the same machine. With
    `pretrained`, it fine-tunes that model.
    """

    def __init__(
        self,
        config: ModelConfig,
        compiled: bool = True,
        max_memory: float | None = None,
        pretrained: str = "",
    ) -> None:
        self.config = config
        self.device = select_device()
        self.dtype = select_dtype(self.device)
        if self.device.type == "cuda":  # Windows would otherwise spill into system memory
            total_bytes = torch.cuda.get_device_properties(self.device).total_memory
            budget_bytes = get_memory_budget(self.device, max_memory)
            torch.cuda.set_per_process_memory_fraction(budget_bytes / total_bytes)
        torch.manual_seed(0)
        model: Any
        model = LlamaForCausalLM.from_pretrained(pretrained) if pretrained else build_llama(config)
        self.initial_weights = {name: w.clone() for name, w in model.state_dict().items()}
        self.model = model.to(self.device, torch.float32).train()
        self.compiled = compiled
        self.loss_fn: Callable[[Tensor, Tensor], Tensor] = self.compute_loss
        if compiled:
            self.loss_fn = torch.compile(self.compute_loss, dynamic=False)
        self.compile_seconds: dict[int, float] = {}  # by batch size

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
            return self.model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss

    def reset_state(self) -> None:
        self.model.zero_grad()
        self.model.load_state_dict(self.initial_weights)
        weights = list(self.model.parameters())
        groups = [
            {"params": [w for w in weights if w.ndim == 2], "weight_decay": 0.1},
            {"params": [w for w in weights if w.ndim != 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def accumulate_gradients(self, batch: Batch) -> None:
        inputs, targets = (tensor.to(self.device, non_blocking=True) for tensor in batch)
        is_target = batch[1] != IGNORE_INDEX
        for start in range(0, len(inputs), self.micro_batch_size):
            rows = slice(start, start + self.micro_batch_size)
            loss_weight = int(is_target[rows].sum()) / int(is_target.sum())
            length = int(is_target[rows].nonzero()[:, 1].max()) + 1  # the rest is padding
            loss = self.loss_fn(inputs[rows, :length], targets[rows, :length].contiguous())
            self.scaler.scale(loss * loss_weight).backward()

    def update_weights(self) -> None:
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def select_micro_batch_size(self, batch: Batch, max_size: int) -> None:
        """Compile for the largest size that fits. Failed attempts do not count as compile time."""
        batch_size = len(batch[0])
        self.micro_batch_size = min(max_size, batch_size)
        while True:
            self.reset_state()
            try:
                start_time = self.read_clock()
                self.accumulate_gradients(batch)
                self.compile_seconds.setdefault(batch_size, self.read_clock() - start_time)
                if self.device.type == "cuda":  # memory peaks once AdamW has allocated its state
                    self.update_weights()
                    self.accumulate_gradients(batch)
                return
            except torch.OutOfMemoryError:
                if self.micro_batch_size == 1:
                    raise
                self.micro_batch_size //= 2
            except Exception as error:
                if not self.compiled:
                    raise
                log_message(f"torch.compile failed, so the baseline runs uncompiled: {error}")
                self.loss_fn = self.compute_loss
                self.compiled = False
            self.compile_seconds.pop(batch_size, None)
            gc.collect()
            torch.cuda.empty_cache()

    def read_clock(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def train(
        self, corpus: Corpus, config: BaselineConfig, steps: int = 0, seconds: float = 0
    ) -> float:
        """Train from the initial weights for `steps` or `seconds`. Returns the seconds in steps."""
        dataset = corpus.build_dataset(self.config.context_length)
        self.batch_size = max(1, config.tokens_per_step // dataset.mean_length)
        batches = Batches(dataset, self.batch_size, seed=0)
        self.select_micro_batch_size(batches.for_step(0), config.max_micro_batch_size)
        self.reset_state()

        start_time = self.read_clock()
        self.step_count = 0
        progress = 0.0
        while progress < 1:
            self.accumulate_gradients(batches.for_step(self.step_count))
            self.step_count += 1
            if steps:
                progress = self.step_count / steps
            else:
                progress = (self.read_clock() - start_time) / seconds
            for group in self.optimizer.param_groups:
                group["lr"] = config.lr * get_lr_multiplier(progress)
            self.update_weights()
        return self.read_clock() - start_time

    @torch.no_grad()
    def evaluate_run(self, corpus: Corpus, step_seconds: float) -> TrainingResult:
        """The result of the latest call of `train`, which returned `step_seconds`."""
        loss_sum = 0.0
        target_count = 0
        batches = iter_validation_batches(
            corpus.validation,
            corpus.validation_mask,
            self.config.context_length,
            min(4, self.micro_batch_size),
        )
        for inputs, targets in batches:
            loss = self.compute_loss(inputs.to(self.device), targets.to(self.device).contiguous())
            count = int((targets != IGNORE_INDEX).sum())
            loss_sum += loss.item() * count
            target_count += count
        seconds = step_seconds + self.compile_seconds[self.batch_size]
        return TrainingResult(loss_sum / target_count, seconds, step_seconds)


def get_lr_multiplier(progress: float) -> float:
    """Linear warmup, then cosine decay to zero."""
    warmup = min(1.0, progress / WARMUP_FRACTION)
    decay = max(0.0, min(1.0, (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION)))
    return warmup * (1 + math.cos(math.pi * decay)) / 2
