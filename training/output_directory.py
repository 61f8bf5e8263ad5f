"""A run's output directory: a lock that allows one writer, and atomic checkpoint replacement."""

import time
from contextlib import suppress
from pathlib import Path

import filelock

from model import UserError
from model.checkpoint import Checkpoint
from training.config_file import CONFIG_FILE, GENERATED_HEADER

LAST_CHECKPOINT, BEST_CHECKPOINT = "last.pt", "best.pt"
CHECKPOINT_NAMES = (LAST_CHECKPOINT, BEST_CHECKPOINT)
PLOT_FILE = "loss.png"
REPLACE_ATTEMPTS, REPLACE_RETRY_SECONDS = 20, 0.1


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = filelock.FileLock(path / ".lock")  # the OS releases it when the process ends

    def acquire_lock(self) -> None:
        """Create and lock the directory, and commit any checkpoint that is still pending."""
        config_path = self.path / CONFIG_FILE
        try:
            header = GENERATED_HEADER.strip().encode()
            if config_path.exists() and not config_path.read_bytes().startswith(header):
                raise UserError(
                    f"The run would replace {config_path}, which train.py did not write. Rename "
                    "that file, or use another --out."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another run is writing to {self.path}. Wait for it, or use another --out."
            ) from None
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be written ({error.strerror}). Use another --out."
            ) from None
        for name in CHECKPOINT_NAMES:
            self.commit_pending(name)

    def check_resumable(self) -> None:
        if not (self.path / LAST_CHECKPOINT).exists():
            raise UserError(
                f"There is no run to resume: {self.path / LAST_CHECKPOINT} is missing. Pass the "
                "run's directory as --out, or remove --resume."
            )

    def check_replaceable(self, overwrite: bool) -> None:
        if not overwrite and any((self.path / name).exists() for name in CHECKPOINT_NAMES):
            raise UserError(
                f"{self.path} holds an earlier run. Resume it (--resume), replace it "
                "(--overwrite), or use another --out."
            )

    def would_replace(self, file: Path) -> bool:
        paths = [self.path / name for name in CHECKPOINT_NAMES]
        paths += [self.get_pending_path(name) for name in CHECKPOINT_NAMES]
        return file.exists() and any(path.exists() and path.samefile(file) for path in paths)

    def remove_previous_run(self) -> None:
        """Delete the files of an overwritten run that the new run does not replace at once."""
        patterns = [BEST_CHECKPOINT, self.get_pending_path(BEST_CHECKPOINT).name, PLOT_FILE]
        for pattern in [*patterns, "tensorboard/events.*", "code/**/*.py.txt"]:
            for path in list(self.path.glob(pattern)):
                path.unlink()

    def write_checkpoint(self, name: str, checkpoint: Checkpoint) -> None:
        checkpoint.write(self.get_pending_path(name))
        self.commit_pending(name)

    def get_pending_path(self, name: str) -> Path:
        return self.path / f"next.{name}"

    def commit_pending(self, name: str) -> None:
        """Rename the pending checkpoint to `name`. Windows cannot replace a file that another
        process has open; the checkpoint then stays pending until the next save or start."""
        for _ in range(REPLACE_ATTEMPTS):
            with suppress(PermissionError):
                if self.get_pending_path(name).exists():
                    self.get_pending_path(name).replace(self.path / name)
                return
            time.sleep(REPLACE_RETRY_SECONDS)

    def get_latest_path(self, name: str) -> Path:
        pending_path = self.get_pending_path(name)
        return pending_path if pending_path.exists() else self.path / name
