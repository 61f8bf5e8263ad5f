"""From a table's row or a JSON object to a document or a chat: which keys hold it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from .. import UserError
from .chat_records import (
    CONTENT_KEYS,
    PROMPT_SUFFIX_KEYS,
    RECORD_MARK_KEYS,
    SYSTEM_KEYS,
    TURN_LIST_KEYS,
    ChatParser,
    Turn,
    is_chat,
    is_missing,
    normalize_key,
)

RECORD_LIMIT = 16_000_000  # characters in one row or JSON value: five times War and Peace
TOO_LONG = (
    f"is over the limit of {RECORD_LIMIT:,} characters. "
    "Split it, or save it as a .txt file, which may be of any length."
)
SAMPLE_RECORD_COUNT = 20  # the records of a JSON file from which its keys are chosen
MAX_LISTED_NAMES, MAX_NAME_CHARACTERS = 12, 40

TEXT_KEYS = ("text", "story")
# The sets of keys that make a document or a chat, in order of preference. A pair is a prompt and
# its reply. The usual pairs precede "text", which beside them holds the same chat, rendered.
LAYOUTS: list[tuple[str, ...]] = [
    ("instruction", "output"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "response"),
    *((key,) for key in TEXT_KEYS + TURN_LIST_KEYS),
    ("prompt", "output"),
    ("prompt", "answer"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("problem", "solution"),
    ("user", "assistant"),
    ("input", "output"),
]
OPTIONAL_CHAT_KEYS = (*SYSTEM_KEYS, *RECORD_MARK_KEYS, "history")
PREFERENCE_KEYS = [
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
]
# JSON, or the repr that pandas writes to a CSV file.
SERIALIZED_TURNS = re.compile(r"""\[\s*\{\s*["'](role|content|from|parts)["']""")


def format_names(names: Sequence[str]) -> str:
    """Format names for a one-line message, however many and however long they are."""
    quoted_names = [repr(name[:MAX_NAME_CHARACTERS]) for name in names[:MAX_LISTED_NAMES]]
    if len(names) > MAX_LISTED_NAMES:
        quoted_names.append("...")
    return ", ".join(quoted_names)


@lru_cache(maxsize=1000)
def match_columns(names: tuple[str, ...], column: str | None) -> list[list[str]]:
    """Return the names that each matching layout reads, best first. Letter case is ignored.

    `column` is the value of --column. Each list starts with the layout's own keys.
    """
    names_by_key = {normalize_key(name): name for name in reversed(names)}
    layouts = LAYOUTS
    if column is not None:
        layouts = [(normalize_key(column),)]
        if column in names:  # an exact match wins over one in another case
            names_by_key[normalize_key(column)] = column

    matches = []
    for layout in layouts:
        if not all(key in names_by_key for key in layout):
            continue
        keys = dict.fromkeys(layout)
        if column is None:  # a list of turns is read in preference to any other layout
            keys |= dict.fromkeys(key for key in TURN_LIST_KEYS if key in names_by_key)
        if any(key not in TEXT_KEYS for key in keys):
            keys |= dict.fromkeys(OPTIONAL_CHAT_KEYS)
        if len(layout) == 2:
            keys |= dict.fromkeys(PROMPT_SUFFIX_KEYS)
        matches.append([names_by_key[key] for key in keys if key in names_by_key])
    return matches


def is_prompt_and_reply(names: Sequence[str]) -> bool:
    return len(names) > 1 and (normalize_key(names[0]), normalize_key(names[1])) in LAYOUTS


def is_chat_layout(names: Sequence[str]) -> bool:
    return is_prompt_and_reply(names) or any(normalize_key(n) in TURN_LIST_KEYS for n in names)


def find_columns(names: Sequence[str], column: str | None, notes: list[str]) -> list[str]:
    """Return the columns of a table to read. For chats, add a note that lists the others."""
    selected_names = select_columns(names, column, notes)
    if is_chat_layout(selected_names):
        add_ignored_keys_note([name for name in names if name not in selected_names], notes)
    return selected_names


def select_columns(names: Sequence[str], column: str | None, notes: list[str]) -> list[str]:
    matches = match_columns(tuple(names), column)
    keys = [normalize_key(name) for name in names]
    if column is None and not any(key in keys for key in TEXT_KEYS):
        reject_preference_pairs(tuple(names))
    if matches:
        best = matches[0]
        if column not in names and keys.count(normalize_key(best[0])) > 1:
            raise UserError(
                f"several of the columns {format_names(names)} are called "
                f"{normalize_key(best[0])!r}. Rename one, or give its exact name with --column."
            )
        other_names = [match[0] for match in matches[1:] if match[0] not in best]
        pairs = [match[:2] for match in matches if is_prompt_and_reply(match)]
        if other_names and is_chat_layout(best):
            notes.append(
                f"Read {format_names(best)}. For {other_names[0]!r}, name it with --column."
            )
        elif pairs and not is_chat_layout(best):
            notes.append(
                f"Read {best[0]!r} as plain text. To read {format_names(pairs[0])} as chats, "
                "rename them 'prompt' and 'completion'."
            )
        return best

    nonblank_names = [name for name in names if normalize_key(name)]
    if column is None and len(nonblank_names) == 1:
        # The note matters if the table has no header: this "name" is then the first document.
        notes.append(f"Read the only column, whose name is {format_names(nonblank_names)}.")
        return nonblank_names
    if column is None and "role" in keys and any(key in keys for key in CONTENT_KEYS):
        raise UserError(
            f"each record is a single turn ({format_names(names)}), not a chat. Put the turns of "
            "each chat in a list under 'messages', or read plain text with --column."
        )
    expected = "'text', 'story' or 'messages'" if column is None else repr(column)
    raise UserError(
        f"no column is called {expected}; it has {format_names(names)}. Choose one with --column, "
        "or for chats name two columns 'prompt' and 'completion'."
    )


@lru_cache(maxsize=1000)
def reject_preference_pairs(names: tuple[str, ...]) -> None:
    top_level_keys = {normalize_key(name).partition(".")[0] for name in names}
    for chosen, rejected in PREFERENCE_KEYS:
        if {chosen, rejected} <= top_level_keys:
            raise UserError(
                f"its records are preference pairs ({chosen!r} and {rejected!r}), as for DPO, "
                "and MicroLM does supervised fine-tuning only. To train on the preferred "
                f"replies, save the prompt as 'prompt' and {chosen!r} as 'completion'."
            )


def add_ignored_keys_note(names: Sequence[str], notes: list[str]) -> None:
    if nonblank_names := [name for name in names if normalize_key(name)]:
        notes.append(f"Ignored these keys of the records: {format_names(nonblank_names)}.")


def flatten_record(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"post": {"body": x}} becomes {"post.body": x}."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= flatten_record(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def select_fields(values: Iterator[Any], column: str | None, notes: list[str]) -> Iterator[dict]:
    """Yield the fields to read from each JSON value.

    Each record is matched on its own, since a merged file has several layouts and spellings.
    """
    records = (flatten_record(value) if isinstance(value, dict) else value for value in values)
    sample = list(islice(records, SAMPLE_RECORD_COUNT))
    default_key = select_default_key(sample, column, notes)
    # The only column of a file may have any name. It is then required like a --column.
    required_key = column
    if column is None and not any(normalize_key(default_key) == layout[0] for layout in LAYOUTS):
        required_key = default_key

    record_count, unmatched_count = 0, 0
    unmatched_keys: dict[str, None] = {}
    ignored_keys: dict[str, None] = {}
    for record in chain(sample, records):
        if record is not None:  # None is a blank line
            record_count += 1
        if not isinstance(record, dict):  # a bare string, or a bare list of turns
            yield {"": record}
            continue
        matches = match_columns(tuple(record), required_key)
        if record and not matches:
            unmatched_count += 1
            if unmatched_count <= SAMPLE_RECORD_COUNT:
                unmatched_keys |= dict.fromkeys(record)
        names = next((names for names in matches if any(map(record.get, names[:2]))), [])
        fields = {name: record[name] for name in names}
        is_chat_record = is_prompt_and_reply(names) or any(map(is_chat, fields.values()))
        if is_chat_record and len(ignored_keys) <= MAX_LISTED_NAMES:
            ignored_keys |= {name: None for name in record if name not in fields}
        yield fields

    add_ignored_keys_note(list(ignored_keys), notes)
    if unmatched_count:
        problem = (
            f"{unmatched_count:,} of {record_count:,} records lack the key {default_key!r}, "
            f"and have {format_names(list(unmatched_keys))}."
        )
        if column is None and unmatched_count > record_count / 2:
            raise UserError(f"{problem} Give all one key, or choose one with --column.")
        notes.append(f"{problem} They count as empty.")


def select_default_key(sample: list[Any], column: str | None, notes: list[str]) -> str:
    """Return the main key of the sampled records, or raise an error if they have none."""
    names = list({name: None for record in sample if isinstance(record, dict) for name in record})
    if not names:
        return "text"
    if column is None:  # records may spell one key in several ways
        names = list({normalize_key(name): name for name in names}.values())
    return select_columns(names, column, notes)[0]


def extract_documents(
    records: Iterable[dict[str, Any]], notes: list[str]
) -> Iterator[str | list[Turn]]:
    """Yield each record's document or chat. A missing one is "", so that it is counted."""
    parser = ChatParser()
    for number, fields in enumerate(records, start=1):
        try:
            document = extract_document(fields, parser)
        except UserError as error:
            raise UserError(f"record {number:,} {error}") from None
        yield document
    for description, names in (
        ("Ignored these keys of the chats", parser.ignored_keys),
        ("Left out the turns with these roles, as tool calls", parser.tool_call_roles),
        ("Kept the turns with these roles as context, not loss targets", parser.context_roles),
    ):
        if names:
            notes.append(f"{description}: {format_names(list(names))}.")


def extract_document(fields: dict[str, Any], parser: ChatParser) -> str | list[Turn]:
    """`fields` is in the order that `match_columns` gives."""
    if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
        return check_text(text)  # the common case
    fields = {normalize_key(name): value for name, value in fields.items()}
    keys = list(fields)
    for value in fields.values():
        if isinstance(value, str):
            check_text(value)

    if all(map(is_missing, fields.values())):
        return ""
    for key in TURN_LIST_KEYS:
        if is_chat(fields.get(key)):
            return check_turns(parser.parse_record(fields, key))
    if is_prompt_and_reply(keys):
        return check_turns(parser.parse_record(fields, keys[0], reply_key=keys[1]))

    value = fields[keys[0]]
    if is_chat(value):  # a bare list of turns, or one under --column
        return check_turns(parser.parse_record(fields, keys[0]))
    if is_missing(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and keys[0] in TURN_LIST_KEYS:
        raise UserError(
            f"has a list under {keys[0]!r} whose items are not turns. "
            "Make each an object with a 'role' and a 'content'."
        )
    raise UserError(
        f"holds a value of type {type(value).__name__}, not text. "
        "Give each record one document, and name its column with --column."
    )


def check_text(text: str) -> str:
    if len(text) > RECORD_LIMIT:
        raise UserError(TOO_LONG)
    if SERIALIZED_TURNS.match(text):
        raise UserError("holds a list of turns that was saved as text. Save it as JSON Lines.")
    return text


def check_turns(turns: list[Turn]) -> list[Turn]:
    if any(len(turn.content) > RECORD_LIMIT for turn in turns):
        raise UserError(TOO_LONG)
    return turns
