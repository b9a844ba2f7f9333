"""Print a list of stored runs."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._reports.numbers import span
from replaybox._reports.stored import stored_result
from replaybox._reports.terminal import STYLES, Line, line_width, one_line, print_lines, table
from replaybox._runs.store import Run

_HEADER = ("started", "suite", "mode", "passed", "pass^k", "k", "gate", "run", "label")


def print_runs(console: Console, folders: Sequence[Path]) -> None:
    rows: list[Sequence[str]] = [_HEADER]
    problems: list[Line] = []
    for folder in folders:
        try:
            rows.append(_row(Run.open(folder)))
        except SandboxError as error:  # One damaged run should not hide the others.
            problems.append([(f"Left out: {error}", "")])
    cells = table(rows, right=(3, 4, 5))
    fits = max(len("  ".join(row).rstrip()) for row in cells) <= line_width(console)
    lines: list[Line] = []
    for *scores, padded, name, label in cells:
        gate, base = padded.rstrip(), "" if lines else "bold"
        gap = padded.removeprefix(gate) if fits else "\n"
        rest = f"{gap}  {name}  {label}".rstrip()
        lines.append([("  ".join([*scores, ""]), base), (gate, STYLES.get(gate, base)), (rest, base)])
    print_lines(console, lines + problems)


def _row(run: Run) -> Sequence[str]:
    result = stored_result(run)
    return (
        f"{run.info.started.astimezone():%Y-%m-%d %H:%M}",
        one_line(result.suite),
        result.mode,
        f"{result.passed}/{result.n}",
        span(result.pass_hat_k, 3),
        str(result.k),
        result.gate,
        shown(run.folder),
        one_line(result.label or "", 60),
    )
