"""Defers Ctrl-C, SIGTERM and SIGHUP to the end of the step, so that the run can be saved."""

import os
import signal
from contextlib import suppress
from types import FrameType
from typing import Self

from cli import exit_immediately, install_signal_handler

STDERR_FILENO = 2


class InterruptHandler:
    def __init__(self) -> None:
        self.signal_number = 0  # the signal that this process has received, if any

    def __enter__(self) -> Self:
        self.previous_handlers = install_signal_handler(self.handle_signal)
        return self

    def __exit__(self, *_exception: object) -> None:
        for signal_number, handler in self.previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self.signal_number and signal_number == signal.SIGINT:
            exit_immediately(signal_number, frame)  # safe at any time, because saves are atomic
        self.signal_number = signal_number
        with suppress(OSError):  # print() is not reentrant, so a signal handler must not call it
            message = b"\nFinishing the step, then saving. A second Ctrl-C exits immediately.\n"
            os.write(STDERR_FILENO, message)
