"""Readers for JSON and JSON Lines.

Python's parser reads JSON where it can, since it accepts NaN and lone surrogates, which files
written by Python hold. ijson streams a file that is too large for that.
"""

import json
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from .. import UserError, summarize_error
from .chat_records import is_chat
from .records import (
    RECORD_LIMIT,
    TOO_LONG,
    flatten_record,
    format_names,
    match_columns,
    select_fields,
)

Opener = Callable[[], TextIO]  # opens the file at its start, each time that it is called

WHOLE_JSON_LIMIT = 32_000_000  # a longer .json file is streamed
MAX_OUTLINE_KEYS = 1000
PLACEHOLDERS = {"string": "text", "start_map": {}, "start_array": []}
DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is accepted


def reject_binary(text: str) -> str:
    if "\0" in text:
        raise UserError(
            "it holds NUL bytes, so it is binary or UTF-16. Give a text file, unpacked, or name "
            "its --encoding."
        )
    return text


def iter_lines(reopen: Opener) -> Iterator[str]:
    """Yield the file's lines, without reading one of over RECORD_LIMIT characters into memory."""
    with reopen() as file:
        for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 2), ""), start=1):
            if len(line) > RECORD_LIMIT + 1:  # the newline is not part of the record
                raise UserError(f"line {number:,} {TOO_LONG}")
            yield reject_binary(line)


def read_json_lines(reopen: Opener) -> Iterator[Any]:
    for number, line in enumerate(iter_lines(reopen), start=1):
        try:
            yield None if line.isspace() else DECODER.decode(line)
        except (ValueError, RecursionError):
            raise UserError(
                f"line {number:,} is not one JSON value. Fix it, or name the file .json "
                "if its records span lines."
            ) from None


def is_record(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and bool(DECODER.decode(line))
    except (ValueError, RecursionError):
        return False


def read_json(reopen: Opener, column: str | None, notes: list[str]) -> Iterator[dict]:
    """Read a list of records, an object around such a list, or records one after another."""

    def open_as_utf8() -> Any:
        file = reopen()
        return SimpleNamespace(read=lambda size: file.read(size).encode())

    with reopen() as file:
        text = reject_binary(file.read(WHOLE_JSON_LIMIT)).strip()
        is_whole = not file.read(1)
    try:
        if is_whole:
            values = list(iter_values(text))
            if len(values) == 1 and isinstance(values[0], dict):
                flat = flatten_record(values[0])
                name, column = select_record_list(flat, column, notes)
                if name:
                    values = [flat[name]]
            records: Any = iter_list_items(values)
        elif "\n" in text and is_record(text[: text.index("\n")]):
            records = read_json_lines(reopen)
        elif text.startswith("["):
            records = ijson.items(open_as_utf8(), "item")
        else:
            name, column = select_record_list(read_outline(open_as_utf8()), column, notes)
            prefix = f"{name}.item" if name else ""
            records = ijson.items(open_as_utf8(), prefix, multiple_values=True)
        del text
        yield from select_fields(iter(records), column, notes)
    except (json.JSONDecodeError, ijson.JSONError, RecursionError) as error:
        raise UserError(
            f"the JSON is truncated or invalid ({summarize_error(error)}). Fix it, or export it "
            "again, best as JSON Lines."
        ) from None


def iter_values(text: str) -> Iterator[Any]:
    offset = 0
    while offset < len(text):
        value, offset = DECODER.raw_decode(text, offset)
        yield value
        while text[offset : offset + 1].isspace():
            offset += 1


def iter_list_items(values: list[Any]) -> Iterator[Any]:
    """Yield the items of each list among `values`, and each other value itself."""
    for value in values:
        if isinstance(value, list):
            yield from value
        else:
            yield value


def read_outline(file: Any) -> dict[str, Any]:
    """Return a large file's only object, flattened, with PLACEHOLDERS. If it has several, {}."""
    flat: dict[str, Any] = {}
    for prefix, event, _ in ijson.parse(file, multiple_values=True):
        name, item, nested_path = f"{prefix}.".partition(".item.")
        if (prefix, event) == ("", "start_map") and flat:
            return {}
        if item and not nested_path and event in PLACEHOLDERS:
            flat[name] = [PLACEHOLDERS[event]]
        elif not item and event == "string" and len(flat) < MAX_OUTLINE_KEYS:
            flat[prefix] = ""
    return flat


def select_record_list(
    flat: dict[str, Any], column: str | None, notes: list[str]
) -> tuple[str, str | None]:
    """Return the key of the list of records ("" if the object is the record), and their column."""
    matched_keys = next(iter(match_columns(tuple(flat), column)), [])
    if any(is_chat(flat[key]) for key in matched_keys):
        return "", column
    text_key = matched_keys[0] if matched_keys else ""
    lists = {key: value for key, value in flat.items() if isinstance(value, list) and value}
    for key in lists:
        if column and column.startswith(f"{key}."):
            return key, column.removeprefix(f"{key}.")
    if text_key in lists:  # {"text": ["One.", "Two."]}
        return text_key, None

    row_labels = [part for key in flat for part in key.split(".") if part.isdigit()]
    if not text_key and (len(row_labels) > 1 or {"columns", "data"} <= lists.keys()):
        raise UserError(
            f"it is a table by column or by index ({format_names(list(flat)[:3])}), not a list of "
            "records. With pandas, save it by to_json(PATH, orient='records', lines=True)."
        )

    # A list of strings that is shorter than the object's own text is only a list of tags.
    text_length = len(str(flat.get(text_key, "")))
    string_lists = [
        key
        for key, value in lists.items()
        if isinstance(value[0], str) and len(str(value)) > text_length
    ]
    object_lists = [key for key, value in lists.items() if isinstance(value[0], dict)]
    candidates = object_lists or string_lists
    if not candidates:
        return "", column
    names = format_names(candidates)
    option = f"--column {candidates[0]}{'.text' if object_lists else ''}"
    if text_key and column:
        notes.append(f"The list {names} was not read. To read it instead, pass {option}.")
        return "", column
    if text_key:
        raise UserError(
            f"it holds the key {text_key!r} and a list under {names}. Choose one, as in {option}."
        )
    if len(candidates) > 1:
        raise UserError(f"it holds a list under {names}. Choose one, as in {option}.")
    notes.append(f"Read the list {names}.")
    return candidates[0], column
