"""The run's progress, and what depends on it: the learning-rate schedule, the sequence-length
warmup, the multi-token loss weight, when to validate, and early stopping."""

import math
import threading
import time
from dataclasses import dataclass

from training.config import TrainingConfig

DECAY_RATIO = 0.6  # the linear schedule decays over this final fraction of the run
CURRICULUM_MAX_EPOCHS = 4  # a longer run may stop early, so the curriculum ends by then
WARMUP_SEQUENCE_LENGTH = 128
FULL_LENGTH_INTERVAL = 8  # steps; keeps the model working at its full context during the warmup
LOOKAHEAD_RATIO = 0.5  # the multi-token loss decays to zero over this fraction of the run

VALIDATION_MILESTONES = (0.1, 0.3, 0.6)  # fractions of the run
VALIDATION_INTERVAL = 1000  # steps
MIN_VALIDATION_STEP = 4  # before it, a tiny corpus would be validated after every step
VALIDATION_GROWTH = 4 / 3  # once the data repeats, validate when the steps grow by this factor
MIN_TOKEN_RATIO = 20  # training tokens per validation token at a milestone: about 2% of the time

# Early stopping requires repeated data, and a validation loss that has not improved for long.
EARLY_STOPPING_MIN_EPOCHS = 2
EARLY_STOPPING_STEP_RATIO = 1.5  # of the steps so far to the steps at the lowest loss
EARLY_STOPPING_MIN_STEPS = 10  # since the lowest loss

SUSPENSION_SECONDS = 2.0  # a longer gap between clock readings means that the process was suspended
MIN_TRAINING_TIME_FRACTION = 0.5  # of --minutes, however slow the start-up was


@dataclass
class TrainState:
    """The mutable state of a run, stored as "position". The field names are stored keys."""

    step: int = 0  # completed optimizer steps
    progress: float = 0.0  # through the schedule, from 0 to 1
    first_step: int = 0  # the schedule's start; extending a finished run starts a new schedule
    last_step: int = 0  # the schedule's end, or 0 if the length is in minutes
    seconds: float = 0.0  # elapsed, over all resumes
    skipped: int = 0  # steps whose loss or gradient was not finite
    start_loss: float = math.inf  # the validation loss at step 0
    low_loss: float = math.inf  # the lowest validation loss after `first_step`
    low_step: int = 0  # the step of `low_loss`
    stopped_early: bool = False

    @property
    def finished(self) -> bool:
        return self.progress >= 1 or self.stopped_early

    def record_validation_loss(self, loss: float) -> None:
        if loss < self.low_loss:
            self.low_loss, self.low_step = loss, self.step


class Clock:
    """Counts the seconds in which this process was not suspended, as by Ctrl-Z or system sleep.

    A thread reads the clock continually, and a long gap between two readings is not counted.
    """

    def __init__(self) -> None:
        self.total_seconds, self.last_reading = 0.0, time.monotonic()
        self.lock = threading.Lock()
        threading.Thread(target=self.poll_forever, daemon=True).start()

    def poll_forever(self) -> None:
        while True:
            time.sleep(SUSPENSION_SECONDS / 8)
            self.read_seconds()

    def read_seconds(self) -> float:
        with self.lock:
            now = time.monotonic()
            if now - self.last_reading < SUSPENSION_SECONDS:
                self.total_seconds += now - self.last_reading
            self.last_reading = now
            return self.total_seconds


class Schedule:
    """Functions of `state` and the clock. No method changes anything."""

    def __init__(
        self, config: TrainingConfig, state: TrainState, epochs_per_step: float, clock: Clock
    ) -> None:
        self.config, self.state, self.epochs_per_step = config, state, epochs_per_step
        self.clock, self.previous_seconds = clock, state.seconds
        self.start_seconds, self.start_progress = self.get_elapsed_seconds(), state.progress
        remaining_seconds = config.minutes * 60 - state.seconds
        training_seconds = max(
            remaining_seconds - clock.read_seconds(), MIN_TRAINING_TIME_FRACTION * remaining_seconds
        )
        self.end_seconds = self.start_seconds + training_seconds  # if the length is in minutes

    def get_lr_multiplier(self) -> float:
        """Return the next step's learning rates, as a fraction of their peaks.

        The warmup covers the steps in which the optimizer's moments are still noisy. The decay to
        zero lets the weights converge instead of oscillating around the minimum.
        """
        state = self.state
        warmup = min(1.0, (state.step - state.first_step + 1) / max(1, self.config.warmup_steps))
        if self.config.schedule == "constant":
            return warmup
        if self.config.schedule == "cosine":
            return warmup * (1 + math.cos(math.pi * state.progress)) / 2
        return warmup * min(1.0, (1 - state.progress) / DECAY_RATIO)

    def get_elapsed_seconds(self) -> float:
        return round(self.previous_seconds + self.clock.read_seconds(), 3)

    def get_progress(self) -> float:
        """Return the completed fraction of the schedule's steps, or of its time."""
        state, now = self.state, self.get_elapsed_seconds()
        if state.last_step:
            return (state.step - state.first_step) / (state.last_step - state.first_step)
        if now >= self.end_seconds:
            return 1.0
        remaining_fraction = (self.end_seconds - now) / (self.end_seconds - self.start_seconds)
        return 1 - (1 - self.start_progress) * remaining_fraction

    def get_curriculum_progress(self) -> float:
        """Return the progress that the length warmup and the multi-token loss follow."""
        state = self.state
        if state.first_step:  # an extended run does not repeat the curriculum
            return 1.0
        return max(state.progress, state.step * self.epochs_per_step / CURRICULUM_MAX_EPOCHS)

    def get_sequence_length(self) -> int | None:
        """Sequence-length warmup: attention is cheaper on short sequences, and early training gains
        little from long ones. None means the full context length."""
        is_warmup = self.get_curriculum_progress() < (self.config.length_warmup or 0)
        if is_warmup and self.state.step % FULL_LENGTH_INTERVAL:
            return WARMUP_SEQUENCE_LENGTH
        return None

    def get_lookahead_weight(self) -> float:
        """Return the weight of the multi-token prediction loss."""
        decay = max(0.0, 1 - self.get_curriculum_progress() / LOOKAHEAD_RATIO)
        return (self.config.lookahead or 0) * decay

    def should_validate(self, previous_progress: float, interval: int | None) -> bool:
        """Return whether the latest step, which started at `previous_progress`, is followed by a
        validation that counts for best.pt and early stopping. `interval` is --eval-every."""
        state, config = self.state, self.config
        if state.finished or state.step % (interval or VALIDATION_INTERVAL) == 0:
            return True
        if interval or state.step < MIN_VALIDATION_STEP:
            return False
        growth_count = self.count_growth_intervals(state.step)
        if growth_count > 0:  # the data repeats, so the loss can start to rise at any time
            return growth_count > self.count_growth_intervals(state.step - 1)
        if state.step * config.tokens_per_step < MIN_TOKEN_RATIO * config.validation_tokens:
            return False
        return any(previous_progress < point <= state.progress for point in VALIDATION_MILESTONES)

    def count_growth_intervals(self, step: int) -> int:
        return math.floor(math.log(step * self.epochs_per_step, VALIDATION_GROWTH))

    def should_add_curve_point(self, previous_progress: float, point_count: int) -> bool:
        """Return whether the latest step passed one of `point_count` evenly spaced points."""
        points = (index / point_count for index in range(1, point_count))
        return any(previous_progress < point <= self.state.progress for point in points)

    def should_stop_early(self) -> bool:
        """Early stopping. Steps are counted from the start of the current schedule."""
        state = self.state
        if self.config.overfit or state.finished:
            return False
        steps, best_steps = state.step - state.first_step, state.low_step - state.first_step
        return (
            steps * self.epochs_per_step > EARLY_STOPPING_MIN_EPOCHS
            and steps >= EARLY_STOPPING_STEP_RATIO * best_steps
            and steps >= best_steps + EARLY_STOPPING_MIN_STEPS
        )
