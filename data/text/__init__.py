"""The stages of preprocessing. `pipeline.py` runs them in order.

After cleaning, a split is a temporary file of UTF-8 with DOCUMENT_SEPARATOR after each document.
A chat is a document made of turns. A turn is TURN_SEPARATOR, its role, a newline and its content;
TARGET_MARKER comes before the content if that content is a loss target.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

DOWNLOAD_DIRECTORY = Path("data/raw")
SAMPLE_DIRECTORY = Path("data/sample")

# These bytes never occur in UTF-8, so no input text can forge them.
DOCUMENT_SEPARATOR = b"\xff"
TURN_SEPARATOR = b"\xfe"
TARGET_MARKER = b"\xfd"

BLOCK_BYTES = 1_000_000  # the size of one read from a split's file
THREAD_COUNT = 2


def map_threaded(function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterator[Any]:
    """A lazy, ordered `map` on THREAD_COUNT threads. numpy and Arrow release the GIL."""
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        pending: deque[Future] = deque()
        for arguments in zip(*iterables, strict=False):
            pending.append(pool.submit(function, *arguments))
            if len(pending) > THREAD_COUNT:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
