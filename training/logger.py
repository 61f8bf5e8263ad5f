"""A run's output during training: the progress line, samples, metrics.jsonl and loss.png."""

import math
import statistics
import textwrap
from collections import deque
from typing import Any, Self

from tqdm import tqdm

from cli import create_progress_bar, escape_control_codes, log_message
from data.token_format import LOSS_MASK_BIT
from evaluation.metrics_file import METRICS_FILE
from evaluation.plots import plot_runs
from model.factory import Model
from model.runtime.device import measure_flops
from model.settings import Sampling
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from training.checkpoint_manager import CheckpointManager
from training.context import TrainingContext
from training.cost import estimate_training_flops
from training.fast_paths import FastPaths
from training.metrics import MetricsLog
from training.optimizer import get_peak_learning_rates
from training.output_directory import PLOT_FILE
from training.schedule import Schedule
from training.validation import ValidationResult

SAMPLE_TOKENS = 40
SAMPLE_LINE_WIDTH = 76
PROMPT_CHARACTERS = 18
MAX_PROMPT_TOKENS = 512
PROGRESS_BAR_TICKS = 1000
PROGRESS_LINE_SECONDS = 30  # the minimum between progress lines, if there is no progress bar
PROGRESS_LINE_FRACTION = 0.02  # of the elapsed time, so that a long run's log stays short
PLOT_INTERVAL_SECONDS = 180
TIMING_WINDOW_STEPS = 50
MIN_STEP_SECONDS = 1e-4  # the clock is rounded, so a step can measure 0
SLOW_RUN_WARNING_HOURS = {"cpu": 2, "mps": 2, "cuda": 24}
WARNING_STEP = 10  # by then, the step time is stable
SLOW_STEP_SECONDS, SLOW_WARNING_STEP = 20, 2  # with slower steps, warn sooner


def select_sample_prompt(tokenizer: Tokenizer, context: TrainingContext) -> str | list[int]:
    """Return --sample-prompt, or else the start of the validation text or of its first chat."""
    corpus, prompt = context.data.corpus, context.runtime_config.sample_prompt
    if prompt is not None and corpus.has_chats:
        messages = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    if prompt is not None:
        return prompt
    tokens = corpus.validation[:MAX_PROMPT_TOKENS].tolist()
    if corpus.validation_mask is not None:
        is_reply = corpus.validation_mask[:MAX_PROMPT_TOKENS] & LOSS_MASK_BIT != 0
        return tokens[: max(1, int(is_reply.argmax()))]
    text = tokenizer.decode(tokens[:PROMPT_CHARACTERS]).strip()[:PROMPT_CHARACTERS]
    return text.rsplit(" ", 1)[0].rstrip()  # without a partial last word


def generate_sample(model: Model, tokenizer: Tokenizer, context: TrainingContext) -> str:
    generator = Storyteller(model, tokenizer, has_endings=context.metadata.has_endings)
    prompt: Any = select_sample_prompt(tokenizer, context)
    (result,) = generator.stories([prompt], Sampling(max_tokens=SAMPLE_TOKENS), seed=0)
    return result.prompt + result.text


class TrainingLogger:
    """Only outputs: it changes no training state. On ranks other than 0, it does nothing."""

    def __init__(
        self, checkpoints: CheckpointManager, schedule: Schedule, fast_paths: FastPaths
    ) -> None:
        self.context, self.state = checkpoints.context, checkpoints.state
        self.directory, self.tokenizer = checkpoints.directory.path, checkpoints.tokenizer
        self.is_main_process = checkpoints.is_main_process
        self.schedule, self.fast_paths = schedule, fast_paths
        peak_rates = get_peak_learning_rates(checkpoints.model, checkpoints.optimizers)
        self.peak_lr = next(iter(peak_rates.values()), math.nan)  # the matrices', if there are any
        self.step_durations: deque[float] = deque(maxlen=TIMING_WINDOW_STEPS)
        self.pending_metrics: dict[str, Any] = {}
        if self.state.step == 0:
            self.pending_metrics = {"loss": None, "gradient_norm": None}
            self.pending_metrics |= {"rate": 0.0, "learning_rate": 0.0}

    def __enter__(self) -> Self:
        if self.is_main_process:
            tensorboard = self.context.runtime_config.tensorboard
            self.log = MetricsLog(self.directory / METRICS_FILE, self.state.step, tensorboard)
            bar_format = "{percentage:3.0f}%|{bar}| {desc}"
            self.bar = create_progress_bar(
                total=PROGRESS_BAR_TICKS, miniters=0, bar_format=bar_format
            )
        now = self.schedule.get_elapsed_seconds()
        self.step_start_seconds = self.last_line_seconds = self.last_plot_seconds = now
        return self

    def __exit__(self, *_exception: object) -> None:
        if self.is_main_process:
            self.bar.close()
            self.log.close()

    def log_step(self, metrics: dict[str, float], lr_multiplier: float) -> None:
        if not self.is_main_process:
            return
        state, now = self.state, self.schedule.get_elapsed_seconds()
        self.pending_metrics = metrics | {"rate": lr_multiplier}
        self.pending_metrics["learning_rate"] = lr_multiplier * self.peak_lr
        self.step_durations.append(now - self.step_start_seconds)
        step_seconds = max(MIN_STEP_SECONDS, statistics.median(self.step_durations))
        remaining_seconds = max(0, self.schedule.end_seconds - now)
        if state.last_step:
            remaining_seconds = (state.last_step - state.step) * step_seconds
            self.warn_if_slow(step_seconds, remaining_seconds)

        line_interval = max(PROGRESS_LINE_SECONDS, PROGRESS_LINE_FRACTION * now)
        if self.bar.disable and now - self.last_line_seconds <= line_interval:
            return
        tokens_per_second = self.context.training_config.tokens_per_step / step_seconds
        line = (
            f"step {state.step:,}, loss {metrics['loss']:.3f}, {tokens_per_second:,.0f} tokens/s, "
            f"MFU {self.estimate_mfu(tokens_per_second):.0%}, "
            f"{tqdm.format_interval(remaining_seconds)} left"
        )
        if self.bar.disable:
            log_message(line)
            self.last_line_seconds = now
        else:
            self.bar.set_description_str(line, refresh=False)
            self.bar.update(int(PROGRESS_BAR_TICKS * state.progress) - self.bar.n)

    def estimate_mfu(self, tokens_per_second: float) -> float:
        """Return the model FLOPs utilization, relative to a timed large matmul on each device."""
        hardware, head_row_count = self.context.hardware, self.fast_paths.head_row_count
        flops_per_token = estimate_training_flops(self.context.model_config, head_row_count)
        peak_flops = hardware.world_size * measure_flops(hardware.device, hardware.dtype)
        return flops_per_token * tokens_per_second / peak_flops

    def warn_if_slow(self, step_seconds: float, remaining_seconds: float) -> None:
        warning_step = SLOW_WARNING_STEP if step_seconds > SLOW_STEP_SECONDS else WARNING_STEP
        hours = remaining_seconds / 3600
        max_hours = SLOW_RUN_WARNING_HOURS[self.context.hardware.device.type]
        if len(self.step_durations) == warning_step and hours > max_hours:
            duration = f"{hours / 24:,.1f} days" if hours > 48 else f"{hours:.0f} hours"
            log_message(f"This would take roughly {duration} here. Try --preset auto --minutes 10.")

    def log_validation(self, model: Model, result: ValidationResult, show_sample: bool) -> None:
        """Log the validation loss, and a sample that `model` generates."""
        if not self.is_main_process:
            return
        state, sample = self.state, generate_sample(model, self.tokenizer, self.context)
        self.pending_metrics |= {
            "validation_loss": result.loss,
            "validation_margin": result.confidence_interval,
            "samples": [sample],
        }
        line = f"step {state.step:,}: validation loss {result.loss:.3f}"
        if state.skipped:
            line += f", {state.skipped} steps skipped"
        log_message(line)
        if show_sample:
            paragraphs = escape_control_codes(sample).strip().split("\n")
            text = "\n".join(
                textwrap.fill(paragraph, SAMPLE_LINE_WIDTH) for paragraph in paragraphs
            )
            log_message(textwrap.indent(text, "    "))

    def flush_metrics(self) -> None:
        """Append the latest step to metrics.jsonl, and periodically redraw the plot."""
        if not self.is_main_process or not self.pending_metrics:
            return
        state = self.state
        record = {
            "step": state.step,
            "tokens": state.step * self.context.training_config.tokens_per_step,
            **self.pending_metrics,
            "skipped": state.skipped,
            "seconds": state.seconds,
            "step_seconds": round(self.step_durations[-1], 5) if self.step_durations else 0,
        }
        self.log.append(record)
        self.pending_metrics = {}
        if state.seconds - self.last_plot_seconds > PLOT_INTERVAL_SECONDS:
            self.save_plot()
        self.step_start_seconds = self.schedule.get_elapsed_seconds()

    def save_plot(self) -> None:
        if not self.is_main_process:
            return
        self.last_plot_seconds = self.state.seconds
        try:
            plot_runs([self.directory], self.directory / PLOT_FILE)
        except Exception as error:  # no plotting error should end a run
            log_message(f"{self.directory / PLOT_FILE} could not be drawn: {error}")
