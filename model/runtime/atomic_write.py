"""Atomic output: a file or directory is replaced completely or not at all."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .. import UserError

WORK_DIRECTORY = ".microlm-partial"


@contextmanager
def atomic_write(
    output_path: Path, index: str | None = None, stale_patterns: Sequence[str] = ()
) -> Iterator[Path]:
    """Yield a temporary path that replaces `output_path` if the block exits without an exception.

    With `index`, both paths are directories, and the files are moved one by one. `index` names the
    file that marks the directory as complete: it is removed first and added last, so after a power
    failure it never stands beside a mixture of old and new files. Existing entries that match
    a glob in `stale_patterns` are removed in the same swap.
    """
    output_existed = output_path.exists()
    # The work directory is on the output's file system, because a rename cannot cross one.
    if index:
        work_directory = output_path / WORK_DIRECTORY
    else:
        work_directory = output_path.with_name(f"{WORK_DIRECTORY}-{output_path.name}")
    work_directory.mkdir(parents=True, exist_ok=True)
    lock_path = work_directory / "lock"
    lock = FileLock(lock_path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"another command is writing {output_path}. Wait, or change --out."
        ) from None
    staging_directory = work_directory / "new"
    backup_directory = work_directory / "old"
    try:
        for directory in (staging_directory, backup_directory):
            shutil.rmtree(directory, ignore_errors=True)  # a killed process may have left files
            directory.mkdir()
        temporary_path = staging_directory if index else staging_directory / output_path.name
        yield temporary_path
        for path in staging_directory.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if index:
            swap_files(staging_directory, output_path, backup_directory, index, stale_patterns)
        else:
            temporary_path.replace(output_path)
    finally:
        for directory in (staging_directory, backup_directory):
            shutil.rmtree(directory, ignore_errors=True)
        lock.release()
        with suppress(OSError):  # rmdir fails on a directory that has output or a new writer
            lock_path.unlink(missing_ok=True)
            work_directory.rmdir()
            if index and not output_existed:
                output_path.rmdir()


def swap_files(
    staging_directory: Path,
    output_directory: Path,
    backup_directory: Path,
    index: str,
    stale_patterns: Sequence[str],
) -> None:
    """Move the staged files into `output_directory`, and roll back if a move fails.

    Files are renamed, not overwritten, so a process that has the old ones open keeps their bytes.
    """
    names = [path.name for path in staging_directory.iterdir()]
    names.sort(key=lambda name: name == index)  # the index file is last
    moves = []
    for name in reversed(names):
        if (output_directory / name).is_file():
            moves.append((output_directory / name, backup_directory / name))
    stale_paths = {path for pattern in stale_patterns for path in output_directory.glob(pattern)}
    for path in sorted(stale_paths):
        if path.name not in names:
            moves.append((path, backup_directory / path.name))
    for name in names:
        moves.append((staging_directory / name, output_directory / name))

    completed_moves = []
    try:
        for source, target in moves:
            source.replace(target)
            completed_moves.append((source, target))
    except BaseException as error:
        for source, target in reversed(completed_moves):
            target.replace(source)
        if isinstance(error, PermissionError):  # Windows cannot rename an open file
            raise UserError(
                f"the files in {output_directory} are in use or read-only. Stop the process that "
                "reads them, or change --out."
            ) from None
        raise
