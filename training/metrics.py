"""metrics.jsonl, with one JSON object for step 0 and one for each step, and TensorBoard."""

import json
import math
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from evaluation.metrics_file import read_metrics
from model.runtime.atomic_write import atomic_write

TENSORBOARD_FLUSH_SECONDS = 10


def encode_record(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


class MetricsLog:
    def __init__(self, path: Path, step: int, tensorboard: bool = False) -> None:
        """Open the log of a run that is at `step`. Later steps will be repeated, so drop them."""
        self.path, self.pending_bytes = path, b""
        kept_records = []
        if step and path.exists():
            kept_records = [record for record in read_metrics(path) if record["step"] <= step]
        with atomic_write(path) as temporary_path:
            self.file_size = temporary_path.write_bytes(b"".join(map(encode_record, kept_records)))
        self.writer: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter  # needs an optional package

            self.writer = SummaryWriter(
                path.parent / "tensorboard",
                purge_step=step + 1 if step else 0,
                flush_secs=TENSORBOARD_FLUSH_SECONDS,
            )

    def append(self, record: dict[str, Any]) -> None:
        record = dict(record)
        for name, value in record.items():
            if isinstance(value, float) and not math.isfinite(value):
                record[name] = None  # JSON has no NaN
        self.pending_bytes += encode_record(record)
        with suppress(OSError):  # on a full disk, the lines stay pending
            with self.path.open("ab") as file:
                file.truncate(self.file_size)  # a failed write may have left a partial line
                file.write(self.pending_bytes)
            self.file_size += len(self.pending_bytes)
            self.pending_bytes = b""
            if self.writer:
                self.write_tensorboard(record)

    def write_tensorboard(self, record: dict[str, Any]) -> None:
        for name, value in record.items():
            if isinstance(value, float) and "seconds" not in name:
                self.writer.add_scalar(name, value, record["step"])
            elif name == "samples":  # indented, so that it is not rendered as Markdown
                self.writer.add_text("sample", textwrap.indent(value[0], "    "), record["step"])

    def close(self) -> None:
        if self.writer:
            self.writer.close()
