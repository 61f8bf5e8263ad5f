"""The lines that data_preprocessing.py prints, computed from the content of meta.json."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from .deduplication import MAX_OVERLAP
from .split_statistics import REPORTED_COUNTS

SPLIT_METHOD_DESCRIPTIONS = {
    "given": "",
    "stories": ", held out whole",
    "position": ", from all over it",
}


def format_fraction(numerator: int, denominator: int) -> str:
    if numerator < denominator / 1000:
        return "under 0.1%"
    return f"{numerator / denominator:.1%}"


def format_size(byte_count: int) -> str:
    if byte_count < 1e6:
        return f"{byte_count:,} bytes"
    return f"{byte_count / 1e6:,.1f} MB"


def format_summary(metadata: dict[str, Any]) -> Iterator[str]:
    """Yield what was read, the size of each split, and each change that was made to the text."""
    totals = Counter(metadata["train"]) + Counter(metadata["validation"])
    total_bytes = totals["bytes"] + totals["shared_bytes_removed"]
    record_count = totals["records_read"] - totals["empty_dropped"]
    if totals["chats_read"] == 0:
        noun = "documents"
    elif totals["chats_read"] == record_count:
        noun = "chats"
    else:
        noun = "chats and documents"

    # A count of documents says nothing about one long text, such as a book.
    counts_documents = metadata["split"] != "position" and metadata["train"]["stories"] > 1
    if counts_documents:
        yield f"Read {record_count:,} {noun} ({format_size(total_bytes)}) from {metadata['source']}"
    else:
        yield f"Read {format_size(total_bytes)} of text from {metadata['source']}"

    def format_split(title: str, statistics: dict[str, int], method: str = "") -> Iterator[str]:
        size = f"{statistics['tokens']:,} tokens"
        if counts_documents:
            size += f" in {statistics['stories']:,} of the {noun}"
        fraction = format_fraction(statistics["bytes"], total_bytes)
        yield f"{title}: {size} ({fraction} of the text{method})"
        if removed_bytes := statistics["shared_bytes_removed"]:
            fraction = format_fraction(removed_bytes, removed_bytes + statistics["bytes"])
            yield f"  {fraction} of it was left out by deduplication against the other split"

    yield from format_split("Training", metadata["train"])
    method = SPLIT_METHOD_DESCRIPTIONS[metadata["split"]]
    yield from format_split("Validation", metadata["validation"], method)
    overlap = metadata["validation_overlap"]
    if overlap is None:
        yield "Overlap: not measured, because of --verbatim"
    else:
        yield f"Overlap: {overlap:.1%} of the validation text also occurs in training"
        if overlap > MAX_OVERLAP:
            yield "  The text is repetitive: the validation loss will understate that of new text"

    for key, (description, total_key) in REPORTED_COUNTS.items():
        count = totals[key]
        if count and total_key:
            yield f"{description}: {count:,} ({format_fraction(count, totals[total_key])})"
        elif count:
            yield f"{description}: {count:,}"
