"""Line up rows of text for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from replaybox._reports.terminal import one_line, table


def columns(rows: Sequence[Sequence[str]], alignment: str) -> Text:
    """A table under a bold first row. `alignment` has "<" or ">" for each column."""
    right = [at for at, side in enumerate(alignment) if side == ">"]
    heading, *lines = ("  ".join(row).rstrip() for row in table([list(map(one_line, row)) for row in rows], right))
    return Text.assemble((heading, "bold"), *(f"\n{line}" for line in lines))
