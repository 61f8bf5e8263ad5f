"""The rules that resolve the settings which the user leaves unset: the learning rates, the batch
size, the model size of --preset auto, and others. docs/recipe.md has the measurements."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from model.config import PRESETS, ModelConfig
from model.runtime.device import measure_flops
from training.config import TrainingConfig
from training.context import Hardware, TrainingData

# Learning rates. AdamW moves every weight by about the rate, so a matmul's output moves in
# proportion to its width, and the rate is divided by the width. Muon normalizes its own updates.
MUON_LR = 0.02
ADAMW_LR_TIMES_WIDTH = 0.3
HEAD_LR_TIMES_WIDTH = 3
MAX_HEAD_LR = 0.01  # narrow models gain nothing from more
PRETRAINED_LR_TIMES_WIDTH = 0.6
PRETRAINED_LR_SCALE = 0.1  # a pretrained model has seen far more tokens than any fine-tune adds
MAX_LENGTH_LR_SCALE = 0.7  # of a fine-tune that is much longer than its base model's training
MIN_BASE_STEPS = 500  # so that a short fine-tune of a barely trained model still gets low rates
NOVELTY_EXPONENT = 6  # keeps the rates low until the base model is nearly as poor as a unigram one
MIN_UNIGRAM_LOSS = 0.1  # avoids dividing by zero for a text of one repeated token
WARMUP_FRACTION = 0.02
MAX_WARMUP_STEPS = 200  # twice the time constant of AdamW's second moment

# Batch size in tokens. Small batches are the most sample-efficient, and the critical batch size
# grows with about the square root of the run's tokens.
CPU_BATCH_FACTOR = 1.8
GPU_BATCH_FACTOR = 2.5  # a GPU gains more throughput from a larger batch
MIN_BATCH_TOKENS = 2048  # below it, the optimizer step dominates the time
MIN_PRETRAINED_BATCH_TOKENS = 512  # a short fine-tune on a CPU needs steps more than throughput
SATURATING_BATCH_TOKENS = 16_384  # saturates a GPU
MAX_BATCH_TOKENS = 2**18  # bounds the extrapolation of the square-root rule
BATCH_RULE_MAX_EPOCHS = 3  # further repeats of the data do not justify a larger batch
MIN_STEPS_PER_EPOCH = 64  # for a small corpus, the minimum batch shrinks to allow this many,
SMALLEST_BATCH_TOKENS = 512  # but not below this

# Regularization against memorizing repeated data.
WEIGHT_DECAY = 0.08
MULTI_EPOCH_THRESHOLD = 1.5  # beyond it, the weight decay is set per epoch
WEIGHT_DECAY_PER_EPOCH = 60  # with Muon's rate, weights decay by e^-1.2 in each epoch
MAX_WEIGHT_DECAY = 0.3
EMA_MIN_EPOCHS = 2  # overfitting starts after about this many
MAX_EFFECTIVE_EPOCHS = 8  # further epochs barely lower the loss, so the rules ignore them

# Three techniques that speed up a new model's early training. They are measured only on a CPU.
LENGTH_WARMUP_FRACTION = 0.8
LOOKAHEAD_WEIGHT = 0.5
LOOKAHEAD_MIN_STEPS = 200  # a shorter run ends before it recovers from the second target
SOFT_TYING_STRENGTH = 0.5

# The sampled softmax's token IDs per step.
SAMPLED_IDS_FACTOR = 22  # times the square root of a batch's tokens: twice its distinct IDs
CUDA_SAMPLED_IDS = 8192  # measured to match the full softmax's loss at 190M
HEAD_COST_FRACTION = 0.25  # on a CPU, the sample grows until the head costs this much of the blocks
FINE_TUNING_SAMPLED_IDS = 4096  # covers IDs that the base model predicts and the new data lacks
SAMPLED_IDS_MULTIPLE = 256  # for efficient matmuls

# The throughput estimate, fitted to measured runs.
PEAK_EFFICIENCY = 0.75  # of a wide model, relative to one large matmul
HALF_EFFICIENCY_WIDTH = {4: 100, 2: 250}  # by bytes per element: fast matmuls expose the overhead
MAX_TOKENS_PER_SECOND = 1e6  # per process; beyond it, Python's overhead is the limit
MIN_COMPILED_SECONDS = {"cpu": 900.0, "cuda": 300.0, "mps": math.inf}  # amortizes compilation

# The candidates of --preset auto: (layers, width, heads, ffn_width).
MODEL_SIZES = [
    (2, 64, 2, 128), (2, 96, 3, 160), (3, 96, 3, 160), (3, 128, 4, 192), (3, 160, 5, 320),
    (4, 192, 3, 384), (5, 256, 4, 512), (6, 320, 5, 768), (6, 384, 6, 1024), (8, 512, 8, 1536),
    (10, 640, 10, 2048), (12, 768, 12, 3072),
]  # fmt: skip
TOKENS_PER_PARAMETER = 11  # of the blocks; with fewer, a smaller model reaches a lower loss
WIDE_MODEL_WIDTH = 192  # from here, a longer context and a larger GPU batch are worth their cost
WIDE_MODEL_CONTEXT_LENGTH = 512

# A pretrained model's context can be many thousands of tokens, too slow and large for a laptop.
MAX_FINE_TUNING_CONTEXT_LENGTH = 2048
TEXT_FINE_TUNING_CONTEXT_LENGTH = 512
CHAT_FINE_TUNING_CONTEXT_LENGTH = 1024  # if the longest chat leaves half of it for more turns

# Validation tokens that take about a second.
GPU_VALIDATION_TOKENS = 131_072
LARGE_MODEL_WIDTH, LARGE_MODEL_VALIDATION_TOKENS = 512, 2048
LARGE_VOCAB_SIZE, LARGE_VOCAB_VALIDATION_TOKENS = 8192, 8192
CPU_VALIDATION_TOKENS = 32_768


@dataclass(frozen=True)
class RunRequest:
    """The inputs of the rules."""

    overrides: dict[str, Any]  # the settings that are already fixed, including one length
    model_config: ModelConfig
    data: TrainingData
    hardware: Hardware
    is_fine_tuning: bool = False
    is_pretrained: bool = False  # the base model is, or began as, a Hugging Face model

    @property
    def corpus_tokens(self) -> int:
        return len(self.data.corpus.train)

    @property
    def mean_sequence_length(self) -> int:
        context_length = self.overrides.get("context_length", self.model_config.context_length)
        return self.data.get_mean_sequence_length(context_length)


def fill_defaults(request: RunRequest, lr_scale: float = 1.0) -> TrainingConfig:
    """Return the request's overrides, completed with the default of every other setting."""
    config = request.model_config
    batch_tokens = select_batch_tokens(request)
    total_tokens = estimate_effective_tokens(request)
    optimizer = select_optimizer(request)
    values: dict[str, Any] = {
        "tokens_per_step": batch_tokens,
        "optimizer": optimizer,
        **select_learning_rates(request, optimizer),
        "lr_scale": lr_scale,
        "warmup_steps": min(
            MAX_WARMUP_STEPS, 1 + int(WARMUP_FRACTION * total_tokens / batch_tokens)
        ),
        "weight_decay": select_weight_decay(request, batch_tokens, total_tokens),
        "ema": should_use_ema(request),
        "length_warmup": 0.0,
        "lookahead": 0.0,
        "validation_tokens": select_validation_tokens(request),
    }
    is_cpu = request.hardware.device.type == "cpu"
    if is_cpu and not request.is_fine_tuning and not request.data.corpus.has_chats:
        if config.positions == "rope":
            values["length_warmup"] = LENGTH_WARMUP_FRACTION
        has_context = config.layers > 0 and config.context_length > 1
        if has_context and total_tokens >= LOOKAHEAD_MIN_STEPS * batch_tokens:
            values["lookahead"] = LOOKAHEAD_WEIGHT
            # Soft tying speeds up the learning of rare tokens. That is no gain with a small
            # vocabulary, or where overfitting limits the loss.
            can_overfit = total_tokens > EMA_MIN_EPOCHS * request.corpus_tokens
            if config.vocab_size > LARGE_VOCAB_SIZE and not can_overfit:
                values["soft_tying"] = SOFT_TYING_STRENGTH

    for field in fields(TrainingConfig):
        if field.name in request.overrides:
            values[field.name] = request.overrides[field.name]
    values["softmax_rows"] = select_sampled_vocab_size(request, batch_tokens)
    return TrainingConfig(**values)


def select_optimizer(request: RunRequest) -> str:
    return request.overrides.get("optimizer", "adamw" if request.is_pretrained else "muon")


def select_learning_rates(request: RunRequest, optimizer: str) -> dict[str, float]:
    """Return the peak learning rate of each parameter group, before `lr_scale`."""
    width = request.model_config.width
    rates = {
        "matrix_lr": ADAMW_LR_TIMES_WIDTH / width,
        "embedding_lr": TrainingConfig.embedding_lr,
        "head_lr": min(MAX_HEAD_LR, HEAD_LR_TIMES_WIDTH / width),
        "gain_lr": TrainingConfig.gain_lr,
    }
    if request.is_pretrained:
        for name in ("matrix_lr", "embedding_lr", "head_lr"):
            rates[name] = PRETRAINED_LR_TIMES_WIDTH / width
    if optimizer == "muon":
        rates["matrix_lr"] = MUON_LR
    return rates


def select_fine_tuning_lr_scale(request: RunRequest, base_steps: int, base_loss: float) -> float:
    """High rates cause catastrophic forgetting, so the scale is low unless the run is long
    relative to `base_steps`, or `base_loss` on the new data is near a unigram model's."""
    if request.is_pretrained:
        return PRETRAINED_LR_SCALE
    steps = estimate_effective_tokens(request) / select_batch_tokens(request)
    length_scale = MAX_LENGTH_LR_SCALE * steps / (steps + max(MIN_BASE_STEPS, base_steps))
    counts = request.data.token_counts
    probabilities = counts[counts > 0] / counts.sum()
    unigram_loss = max(MIN_UNIGRAM_LOSS, -(probabilities * np.log(probabilities)).sum())
    novelty_scale = min(1, base_loss / unigram_loss) ** NOVELTY_EXPONENT
    return float(f"{max(length_scale, novelty_scale):.2g}")


def select_weight_decay(request: RunRequest, batch_tokens: int, total_tokens: float) -> float:
    if request.is_pretrained:
        return 0.0
    if total_tokens <= MULTI_EPOCH_THRESHOLD * request.corpus_tokens:
        return WEIGHT_DECAY
    weight_decay = WEIGHT_DECAY_PER_EPOCH * batch_tokens / request.corpus_tokens
    return round(min(MAX_WEIGHT_DECAY, max(WEIGHT_DECAY, weight_decay)), 2)


def should_use_ema(request: RunRequest) -> bool:
    repeats_data = estimate_total_tokens(request) > EMA_MIN_EPOCHS * request.corpus_tokens
    return repeats_data and not request.overrides.get("overfit")


def select_batch_tokens(request: RunRequest) -> int:
    """Return the batch size in tokens: a power of two, rounded down to whole sequences."""
    overrides, config = request.overrides, request.model_config
    if "tokens_per_step" in overrides:
        return overrides["tokens_per_step"]
    if "batch_size" in overrides:
        return overrides["batch_size"] * request.mean_sequence_length

    factor, min_tokens = CPU_BATCH_FACTOR, MIN_BATCH_TOKENS
    if request.hardware.device.type != "cpu":
        width_ratio = max(1, config.width // WIDE_MODEL_WIDTH)
        factor = GPU_BATCH_FACTOR
        min_tokens = min(SATURATING_BATCH_TOKENS, MIN_BATCH_TOKENS * width_ratio**2)
    elif request.is_pretrained:
        min_tokens = MIN_PRETRAINED_BATCH_TOKENS
    if overrides.get("steps"):  # then the run's tokens depend on the batch size
        total_tokens = overrides["steps"] * min_tokens
    else:
        total_tokens = estimate_total_tokens(request)
    total_tokens = min(total_tokens, BATCH_RULE_MAX_EPOCHS * request.corpus_tokens)
    corpus_limit = max(SMALLEST_BATCH_TOKENS, request.corpus_tokens // MIN_STEPS_PER_EPOCH)
    target_tokens = max(min(min_tokens, corpus_limit), factor * math.sqrt(total_tokens))

    power_of_two = 2 ** round(math.log2(min(target_tokens, MAX_BATCH_TOKENS)))
    batch_tokens = max(1, power_of_two // config.context_length) * config.context_length
    if request.data.corpus.has_chats:
        batch_tokens -= batch_tokens % request.mean_sequence_length
    return max(1, batch_tokens)


def select_sampled_vocab_size(request: RunRequest, batch_tokens: int) -> int:
    """Return the sampled softmax's token IDs per step, or 0 for the plain full softmax."""
    overrides, config = request.overrides, request.model_config
    is_cuda = request.hardware.device.type == "cuda"
    if overrides.get("plain"):
        return 0
    if overrides.get("all_rows"):  # on CUDA, the unused IDs still share one row, which is exact
        return config.vocab_size if is_cuda else 0
    if overrides.get("softmax_rows"):
        return overrides["softmax_rows"]
    size: float = CUDA_SAMPLED_IDS
    if not is_cuda:
        size = min(size, HEAD_COST_FRACTION * config.block_parameter_count / config.width)
    size = max(size, SAMPLED_IDS_FACTOR * math.sqrt(batch_tokens))
    if request.is_fine_tuning:
        size = max(size, FINE_TUNING_SAMPLED_IDS)
    return SAMPLED_IDS_MULTIPLE * math.ceil(size / SAMPLED_IDS_MULTIPLE)


def select_validation_tokens(request: RunRequest) -> int:
    if request.hardware.device.type != "cpu":
        return GPU_VALIDATION_TOKENS
    if request.model_config.width >= LARGE_MODEL_WIDTH:
        return LARGE_MODEL_VALIDATION_TOKENS
    if request.model_config.vocab_size > LARGE_VOCAB_SIZE:
        return LARGE_VOCAB_VALIDATION_TOKENS
    return CPU_VALIDATION_TOKENS


def select_model_size(request: RunRequest) -> ModelConfig:
    """Return the largest of MODEL_SIZES that the run trains on TOKENS_PER_PARAMETER."""
    base_config = replace(PRESETS["tiny"], vocab_size=request.data.corpus.vocab_size)
    for layers, width, heads, ffn_width in reversed(MODEL_SIZES):
        config = replace(base_config, layers=layers, width=width, heads=heads, ffn_width=ffn_width)
        if width >= WIDE_MODEL_WIDTH:
            config = replace(config, context_length=WIDE_MODEL_CONTEXT_LENGTH)
        total_tokens = estimate_effective_tokens(replace(request, model_config=config))
        if total_tokens >= TOKENS_PER_PARAMETER * config.block_parameter_count:
            break
    return config


def select_fine_tuning_context_length(request: RunRequest) -> int:
    """`request.model_config` is the base model's."""
    context_length, corpus = request.model_config.context_length, request.data.corpus
    if not request.is_pretrained or context_length <= MAX_FINE_TUNING_CONTEXT_LENGTH:
        return context_length
    if not corpus.has_chats:
        return TEXT_FINE_TUNING_CONTEXT_LENGTH
    if 2 * corpus.get_longest_chat_length() <= CHAT_FINE_TUNING_CONTEXT_LENGTH:
        return CHAT_FINE_TUNING_CONTEXT_LENGTH
    return MAX_FINE_TUNING_CONTEXT_LENGTH


def should_compile(request: RunRequest) -> bool:
    if request.overrides.get("plain"):
        return False
    seconds = estimate_total_tokens(request) / estimate_throughput(request)
    return seconds > MIN_COMPILED_SECONDS[request.hardware.device.type]


def estimate_total_tokens(request: RunRequest) -> float:
    overrides = request.overrides
    if overrides.get("steps"):
        return overrides["steps"] * select_batch_tokens(request)
    if overrides.get("epochs"):
        return overrides["epochs"] * request.corpus_tokens
    if overrides.get("tokens"):
        return overrides["tokens"]
    return overrides["minutes"] * 60 * estimate_throughput(request)


def estimate_effective_tokens(request: RunRequest) -> float:
    return min(estimate_total_tokens(request), MAX_EFFECTIVE_EPOCHS * request.corpus_tokens)


def estimate_throughput(request: RunRequest) -> float:
    """Return the expected training tokens per second, from a timed matmul on the device."""
    config, hardware = request.model_config, request.hardware
    head_rows = config.vocab_size
    if sampled_vocab_size := select_sampled_vocab_size(request, MIN_BATCH_TOKENS):
        has_zero_head = not request.is_fine_tuning and request.overrides.get("init") != "normal"
        unique_row_count = request.data.count_unique_head_rows(config, has_zero_head)
        head_rows = min(sampled_vocab_size, unique_row_count)
    attention_weights = config.layers * config.context_length * config.width / 2
    # Each weight costs a multiplication and an addition forward, and twice that backward.
    flops = 6 * (config.block_parameter_count + head_rows * config.width + attention_weights)
    overhead_width = HALF_EFFICIENCY_WIDTH[hardware.dtype.itemsize]
    efficiency = PEAK_EFFICIENCY * config.width / (config.width + overhead_width)
    tokens_per_second = efficiency * measure_flops(hardware.device, hardware.dtype) / flops
    return hardware.world_size * min(tokens_per_second, MAX_TOKENS_PER_SECOND)
