"""The reader of metrics.jsonl, which training/metrics.py writes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from model import UserError

METRICS_FILE = "metrics.jsonl"


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each complete line's object. A running or killed run may end in a partial line."""
    with path.open("rb") as file:
        for line_number, line in enumerate(file, start=1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError):
                raise UserError(
                    f"{path} has a damaged line: line {line_number} is not a JSON object. "
                    "Delete that line."
                ) from None
