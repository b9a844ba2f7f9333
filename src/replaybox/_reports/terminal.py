"""Write to the terminal. Text from agents, tools and tasks stays text: no markup is read, no escape code is sent."""

from __future__ import annotations

import re

from rich.console import Console
from rich.text import Text

STYLES = {
    "passed": "green",
    "solid": "green",
    "failed": "red",
    "broken": "red",
    "flaky": "yellow",
    "unresolved": "magenta",
}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def make_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Control characters spelled out, so that they can neither drive the terminal nor hide text."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def safe(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def one_line(text: str, width: int | None = None) -> str:
    line = printable(" ".join(text.split()))
    return line if width is None or len(line) <= width else f"{line[: width - 3]}..."
