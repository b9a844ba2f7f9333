"""Write to the terminal. Text from agents, tools and tasks stays text: no markup is read, no escape code is sent."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Container, Iterable, Sequence
from typing import Literal

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

Line = Sequence[tuple[str, str]]
"""Pieces of text, each with its style."""

STYLES = {
    "passed": "green",
    "solid": "green",
    "failed": "red",
    "broken": "red",
    "flaky": "yellow",
    "unresolved": "magenta",
}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def make_console(*, stderr: bool = False) -> Console:
    # Under NO_COLOR, rich by itself would still send bold and dim.
    colours: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    return Console(stderr=stderr, color_system=colours, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_lines(console: Console, lines: Iterable[Line]) -> None:
    """Rich's layout costs more than all the rest of a long report, so only its styles are used."""
    styled = console.color_system and not console.legacy_windows
    for line in lines:
        pieces = (
            console.get_style(style).render(printable(text)) if styled and style else printable(text)
            for text, style in line
        )
        console.file.write("".join(pieces) + "\n")
    console.file.flush()


def plain(lines: Iterable[Line]) -> str:
    return printable("\n".join("".join(text for text, _ in line) for line in lines))


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[list[str]]:
    """The cells, padded to their columns' widths. `right` holds the columns that align right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        padding = " " * (widths[at] - cell_len(cell))
        return padding + cell if at in right else cell + padding

    return [[padded(at, cell) for at, cell in enumerate(row)] for row in rows]


def columns(rows: Sequence[Sequence[str]], alignment: str) -> Text:
    """A table under a bold first row. `alignment` has "<" or ">" for each column."""
    right = [at for at, side in enumerate(alignment) if side == ">"]
    heading, *lines = ("  ".join(row).rstrip() for row in table([list(map(one_line, row)) for row in rows], right))
    return Text.assemble((heading, "bold"), *(f"\n{line}" for line in lines))


def line_width(console: Console) -> int:
    """How much fits on a line. In a pipe or a log everything does, so that one record stays one line."""
    return console.width if console.is_terminal else sys.maxsize


def printable(text: str) -> str:
    """Control characters spelled out, so that they can neither drive the terminal nor hide text."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def safe(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def one_line(text: str, width: int | None = None) -> str:
    return clip(printable(" ".join(text.split())), width)


def clip(text: str, width: int | None) -> str:
    return text if width is None or len(text) <= width else f"{text[: width - 3]}..."
