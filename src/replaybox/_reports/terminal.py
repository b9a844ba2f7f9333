"""Write to the terminal. Text from agents, tools and tasks stays text: no markup is read, no escape code is sent."""

import os
import re
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Literal

from rich.cells import cell_len
from rich.console import Console

from replaybox._listing import clip

type Line = Sequence[tuple[str, str]]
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
_MARGIN = " │├└─"
# A command that ends a line counts as one word, so that it can be pasted.
_WORD = re.compile(r"( *)((?:(?<=: )|(?<=  ))sandbox [a-z]+ .*|[^ ]+|$)")


def make_console(*, stderr: bool = False) -> Console:
    # Under NO_COLOR, rich by itself would still send bold and dim.
    colours: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    return Console(stderr=stderr, color_system=colours, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_lines(console: Console, lines: Iterable[Line]) -> None:
    """Rich's layout costs more than all the rest of a long report, so only its styles are used."""
    styled, width = console.color_system and not console.legacy_windows, line_width(console)
    for line in lines:
        pieces = [(printable(text), style) for text, style in line]
        if console.is_terminal:
            pieces = list(_folded(pieces, width))
        texts = (console.get_style(style).render(text) if styled and style else text for text, style in pieces)
        console.file.write("".join(texts) + "\n")
    console.file.flush()


def say(console: Console, text: str = "", style: str = "") -> None:
    print_lines(console, [[(text, style)]])


def _folded(line: Line, width: int) -> Iterator[tuple[str, str]]:
    """The pieces, broken between words to fit. What runs over is indented under its line's start."""
    breaks: dict[int, str] = {}
    whole, start = "".join(text for text, _ in line), 0
    for row in whole.split("\n"):
        if cell_len(row) > width:
            margin = len(row) - len(row.lstrip(_MARGIN))
            indent, used = min(margin + 2, width // 2), margin
            for word in _WORD.finditer(row, margin):
                used += cell_len(word[0])
                if used > width and word[1] and word[2]:
                    breaks |= dict.fromkeys(range(start + word.start(), start + word.end(1)), "")
                    breaks[start + word.start()] = "\n" + " " * indent
                    used = indent + cell_len(word[2])
        start += len(row) + 1
    start = 0
    for text, style in line:
        yield "".join(breaks.get(at, letter) for at, letter in enumerate(text, start)) if breaks else text, style
        start += len(text)


def plain(lines: Iterable[Line]) -> str:
    return printable("\n".join("".join(text for text, _ in line) for line in lines))


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[list[str]]:
    """The cells, padded to their columns' widths. `right` holds the columns that align right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        padding = " " * (widths[at] - cell_len(cell))
        return padding + cell if at in right else cell + padding

    return [[padded(at, cell) for at, cell in enumerate(row)] for row in rows]


def print_table(console: Console, rows: Sequence[Sequence[str]], alignment: str) -> None:
    """A table under a bold first row. `alignment` has "<" or ">" for each column."""
    right = [at for at, side in enumerate(alignment) if side == ">"]
    heading, *lines = ("  ".join(row).rstrip() for row in table([list(map(one_line, row)) for row in rows], right))
    print_lines(console, [[(heading, "bold")], *([(line, "")] for line in lines)])


def line_width(console: Console) -> int:
    """How much fits on a line. In a pipe or a log everything does, so that one record stays one line."""
    return console.width if console.is_terminal else sys.maxsize


def printable(text: str) -> str:
    """Control characters spelled out, so that they can neither drive the terminal nor hide text."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, width: int | None = None) -> str:
    return clip(printable(" ".join(text.split())), width)
