"""Read the text files that people write by hand, and CSV as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from replaybox._errors import SandboxError

MAX_BYTES = 10_000_000
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50


class Table(NamedTuple):
    """The rows of a CSV file."""

    header_line: int
    rows: list[tuple[int, dict[str, str]]]
    """Each comes with the line that it starts on. Cells are stripped, and column names are in lower case."""


def read_text(path: Path) -> str:
    """The file's UTF-8 text, without a byte-order mark and with every line ending as a newline."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SandboxError(f"{path} is larger than {MAX_BYTES // 1_000_000} MB. Split it into several files.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SandboxError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SandboxError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if text.startswith("```"):
        raise SandboxError(f"{path}, line 1: remove the Markdown fence (```) at the start and the end of the file.")
    return text


def read_table(path: Path, required_columns: Sequence[str]) -> Table:
    """The header is the first row that holds all the required columns, which also settles the delimiter.

    Rows above it, empty rows and repeats of the header are skipped.
    """
    lines = io.StringIO(read_text(path)).readlines()
    header_line, delimiter = _find_header(path, lines, required_columns)
    rows = _rows(path, lines, header_line, delimiter)
    columns = [_column_name(cell) for cell in next(rows)[1]]
    seen: set[str] = set()
    for name in filter(None, columns):
        if name in seen:
            raise SandboxError(f"{path}, line {header_line}: two columns are named {name!r}. Rename or remove one.")
        seen.add(name)

    first_named = next(position for position, name in enumerate(columns, 1) if name)
    table = []
    for line, cells in rows:
        if not any(cells) or all(_column_name(cell) == name for cell, name in _pairs(cells, columns)):
            continue
        for position, (cell, name) in enumerate(_pairs(cells, columns), 1):
            # pandas and R write row numbers in a first column that has no name.
            if cell and not name and position > first_named:
                raise SandboxError(
                    f"{path}, line {line}: {cell[:40]!r} is in column {position}, which has no name. "
                    f"Name the column, or put double quotes around a cell that holds {delimiter!r}."
                )
        table.append((line, {name: cell for cell, name in _pairs(cells, columns) if name}))
    return Table(header_line, table)


def _column_name(cell: str) -> str:
    """`" Task ID "` becomes `task_id`. What follows a dot is the user's own key, so it keeps its spelling."""
    head, dot, rest = cell.strip().partition(".")
    return re.sub(r"[\s-]+", "_", head.lower()) + dot + rest


def _pairs(cells: list[str], columns: list[str]) -> Iterator[tuple[str, str]]:
    return zip_longest(cells, columns, fillvalue="")


def _find_header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str]:
    most_found, nearest_line, nearest_names = 0, 1, list[str]()
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " \n"))
    for number, line in islice(filled, _HEADER_SEARCH_ROWS):
        for delimiter in _DELIMITERS:
            names = [_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            found = sum(name in names for name in required)
            if found == len(required):
                return number, delimiter
            if found > most_found:
                most_found, nearest_line, nearest_names = found, number, names
    number, names = nearest_line, nearest_names
    missing = [name for name in required if name not in names]
    slips = [(close, name) for name in missing for close in get_close_matches(name, names, n=1)]
    hint = "".join(f" Is {close!r} meant to be {name!r}?" for close, name in slips)
    if names and not hint:
        hint = f" Found: {', '.join(filter(None, names)):.200}."
    raise SandboxError(
        f"{path}, line {number}: no column named {' or '.join(map(repr, missing))}.{hint} "
        f"The header row needs: {', '.join(required)}."
    )


def _rows(path: Path, lines: list[str], first: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader = csv.reader(lines[first - 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = first + reader.line_num
    except csv.Error as error:
        raise SandboxError(
            f"{path}, line {line}: cannot read this row ({error}). "
            'A quoted cell ends with a quote, and a quote inside it is doubled ("").'
        ) from None
