"""Readers for CSV, TSV and parquet tables. Each yields the text or chat cells of every row.

CSV goes through Python's parser rather than pyarrow's, because only Python's can be strict:
after a stray quote, pyarrow joins rows or drops the quote marks, with no error.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .. import UserError, summarize_error
from . import BLOCK_BYTES
from .json_files import Opener, iter_lines
from .records import RECORD_LIMIT, TOO_LONG, find_columns, match_columns

HEADER_SEARCH_LINES = 11  # the header is one of these
DELIMITERS = ",;\t|"
MAX_BATCH_ROWS = 256
NO_DELIMITER = "\x1f"  # the parser needs one, and text has no use for this control character


def read_csv(reopen: Opener, column: str | None, notes: list[str]) -> Iterator[dict]:
    skipped, delimiter = find_header(islice(iter_lines(reopen), HEADER_SEARCH_LINES), column)
    if skipped:
        notes.append(f"Lines skipped above the table's header: {skipped}.")
    previous_limit = csv.field_size_limit(RECORD_LIMIT)
    try:
        quoting: Any = csv.QUOTE_MINIMAL
        if delimiter == "\t" and not is_well_quoted(islice(iter_lines(reopen), skipped, None)):
            notes.append(
                "The table does not quote its cells, so its quote marks were read as text."
            )
            quoting = csv.QUOTE_NONE
        lines = islice(iter_lines(reopen), skipped, None)
        rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
        header = next((row for row in rows if "".join(row).strip()), None)
        if header is None:
            return
        column_indices = {name: header.index(name) for name in find_columns(header, column, notes)}
        last_index = max(column_indices.values())
        for row in rows:
            has_all_columns = last_index < len(row)
            # An unquoted delimiter overflows past the last column. An unquoted line break
            # overflows into a row too short to have the selected columns.
            overflow = row[len(header) :] if has_all_columns else row
            if overflow and "".join(overflow).strip():
                raise UserError(
                    f"line {skipped + rows.line_num:,} does not have the header's {len(header)} "
                    f"cells. Put quotes around text that holds {delimiter!r} or a line break."
                )
            if has_all_columns:
                yield {name: row[index] for name, index in column_indices.items()}
            else:
                yield {}
    except csv.Error as error:
        line = f"line {skipped + rows.line_num:,}"
        if is_over_limit(error):
            raise UserError(f"the quoted cell that reaches {line} {TOO_LONG}") from None
        raise UserError(
            f"a quote is misplaced at or before {line}. "
            "Put quotes around the whole cell, and double those inside it."
        ) from None
    finally:
        csv.field_size_limit(previous_limit)


def find_header(lines: Iterable[str], column: str | None) -> tuple[int, str]:
    """Return the number of title or comment lines above the header, and the header's delimiter.

    Only the header can tell the delimiter: documents are full of commas and semicolons.
    """
    fallback = None  # the first line that is not blank
    for line_index, line in enumerate(lines):
        line_start = [line[: csv.field_size_limit()]]
        cells_by_delimiter = {
            delimiter: next(csv.reader(line_start, delimiter=delimiter))
            for delimiter in NO_DELIMITER + DELIMITERS
        }
        for delimiter, cells in cells_by_delimiter.items():
            if match_columns(tuple(cells), column):
                return line_index, delimiter
        delimiter, cells = max(cells_by_delimiter.items(), key=lambda item: len(item[1]))
        filled_count = sum(bool(cell.strip()) for cell in cells)
        if fallback is None and filled_count:
            fallback = line_index, delimiter
        if filled_count > 1 and not line.startswith("#"):
            break  # not a title: the table has begun, and later rows must not match as a header
    return fallback or (0, NO_DELIMITER)


def has_header(lines: list[str], column: str | None) -> bool:
    """Return whether a text file is a table. Prose has a space after a comma; a header does not."""
    skipped, _ = find_header(lines, column)
    names = tuple(re.split(r"\t|[,;|](?! )", lines[skipped].replace('"', "").strip()))
    if column and match_columns(names, column):
        return True
    return len(names) > 1 and bool(match_columns(names, None))


def is_well_quoted(lines: Iterable[str]) -> bool:
    """Spreadsheets quote a TSV's cells. Other tools do not, and a text may start with a quote."""
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error as error:
        return is_over_limit(error)
    return True


def is_over_limit(error: csv.Error) -> bool:
    return "field limit" in str(error)  # csv has one class for all its errors


def read_parquet(path: Path, column: str | None, notes: list[str]) -> Iterator[dict]:
    with path.open("rb") as file:
        try:
            # With a buffer, a row group is read incrementally.
            table = pq.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)
            all_names = flatten_structs(table.schema_arrow.empty_table()).column_names
            names = find_columns(all_names, column, notes)
            batch_size = select_batch_size(table)
            for batch in table.iter_batches(batch_size, columns=names, use_threads=False):
                yield from flatten_structs(pa.table(batch)).select(names).to_pylist()
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"it is not a complete parquet file ({summarize_error(error)}). "
                "Download or export it again."
            ) from None


def flatten_structs(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def select_batch_size(table: pq.ParquetFile) -> int:
    """Return the number of rows in about BLOCK_BYTES: many short documents, or a few books."""
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    return min(1 + BLOCK_BYTES // (row_bytes or 1), MAX_BATCH_ROWS)
