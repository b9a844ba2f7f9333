"""Line up rows of text for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from replaybox._reports.terminal import one_line


def columns(rows: Sequence[Sequence[str]], alignment: str) -> Text:
    """A table under a bold first row. `alignment` has "<" or ">" for each column."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        parts = zip(row, gaps, alignment, strict=True)
        return "  ".join(cell + gap if side == "<" else gap + cell for cell, gap, side in parts).rstrip()

    return Text.assemble((line(cells[0]), "bold"), *(f"\n{line(row)}" for row in cells[1:]))
