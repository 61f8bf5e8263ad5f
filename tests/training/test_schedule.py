import time
from unittest.mock import Mock

import pytest
import torch

from training.config import TrainingConfig
from training.schedule import Clock, Schedule, TrainState


def build_schedule(config, state, epochs_per_step=1e-9, clock=int):
    return Schedule(config, state, epochs_per_step, Mock(read_seconds=clock))


def iter_lr_multipliers(config, steps):
    schedule = build_schedule(config, state := TrainState(last_step=steps))
    while not state.finished:
        yield schedule.get_lr_multiplier()
        state.step += 1
        state.progress = schedule.get_progress()


def test_cosine_schedule_matches_torch_after_warmup():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    reference, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50), []
    for step in range(50):
        expected.append(reference.get_last_lr()[0] * min(1, (step + 1) / 4))
        optimizer.step()
        reference.step()
    assert list(
        iter_lr_multipliers(TrainingConfig(schedule="cosine", warmup_steps=4), 50)
    ) == pytest.approx(expected)


def test_linear_schedule_has_plateau_then_decays():
    expected = [0.5, 1, 1, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]
    assert list(
        iter_lr_multipliers(TrainingConfig(schedule="linear", warmup_steps=2), 10)
    ) == pytest.approx(expected)


def test_timed_schedule_resumes_with_remaining_time():
    now = 10.0  # of this process, after 60 seconds of 120 were used
    state = TrainState(progress=0.5, seconds=60)
    schedule = build_schedule(TrainingConfig(minutes=2), state, clock=lambda: now)
    now = 35.0
    assert schedule.get_progress() == pytest.approx(0.75)
    now = 60.0
    assert schedule.get_progress() == 1


def test_clock_excludes_suspension(monkeypatch):
    now = 0.0
    monkeypatch.setattr(Clock, "poll_forever", lambda _: None)
    monkeypatch.setattr("training.schedule.time", Mock(wraps=time, monotonic=lambda: now))
    clock = Clock()
    for now in (0.5, 1.0, 61.0, 61.5):  # noqa: B007
        seconds = clock.read_seconds()
    assert seconds == 1.5


def test_timed_schedule_keeps_half_of_minutes_after_slow_start():
    now = 100.0
    schedule = build_schedule(TrainingConfig(minutes=1), TrainState(), clock=lambda: now)
    now = 115.0
    assert schedule.get_progress() == pytest.approx(0.5)


@pytest.mark.parametrize(("steps", "epochs_per_step"), [(100, 0.001), (5000, 0.04)])
def test_curriculum_ends_within_run_or_four_epochs(steps, epochs_per_step):
    def build_schedule_at(step):
        config = TrainingConfig(length_warmup=0.8, lookahead=0.5)
        return build_schedule(config, TrainState(step, step / steps), epochs_per_step)

    lengths = [build_schedule_at(step).get_sequence_length() for step in (1, 7, 8, 79, 81)]
    assert lengths == [128, 128, None, 128, None]
    assert [
        build_schedule_at(step).get_lookahead_weight() for step in (0, 25, 50, 99)
    ] == pytest.approx([0.5, 0.25, 0, 0])


def test_early_stopping_restarts_with_extended_run():
    state = TrainState(first_step=100, last_step=1000)
    schedule, decisions = build_schedule(TrainingConfig(), state, epochs_per_step=0.1), []
    for state.step, loss in ((200, 2.2), (300, 2.1), (350, 2.15), (400, 2.2)):
        state.record_validation_loss(loss)
        decisions.append(schedule.should_stop_early())
    assert decisions == [False, False, False, True]


@pytest.mark.parametrize(
    ("tokens_per_step", "expected_steps"),
    [(4096, [10, 30, 60, 100]), (1024, [60, 100]), (512, [100])],
)
def test_should_validate_skips_costly_milestones(tokens_per_step, expected_steps):
    config = TrainingConfig(tokens_per_step=tokens_per_step, validation_tokens=2048)
    state = TrainState()
    schedule, steps = build_schedule(config, state, epochs_per_step=0.001), []
    for state.step in range(1, 101):
        previous_progress, state.progress = state.progress, state.step / 100
        if schedule.should_validate(previous_progress, interval=None):
            steps.append(state.step)
    assert steps == expected_steps


def test_constant_schedule_without_warmup_stays_at_peak():
    config = TrainingConfig(schedule="constant", warmup_steps=0)
    assert list(iter_lr_multipliers(config, 3)) == [1, 1, 1]
