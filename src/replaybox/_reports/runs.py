"""Print a list of stored runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from replaybox._errors import SandboxError
from replaybox._evaluation.store import Run
from replaybox._files import shown
from replaybox._reports.numbers import span
from replaybox._reports.stored import stored_result
from replaybox._reports.terminal import STYLES, Line, one_line, print_lines, table

_HEADER = ("started", "suite", "mode", "label", "passed", "pass rate", "pass^k", "k", "gate", "run")


def print_runs(console: Console, folders: Sequence[Path]) -> None:
    rows: list[Sequence[str]] = [_HEADER]
    problems: list[Line] = []
    for folder in folders:
        try:
            rows.append(_row(Run.open(folder)))
        except SandboxError as error:  # One damaged run should not hide the others.
            problems.append([(f"Left out: {error}", "")])
    header, *body = table(rows, right=(4, 5, 6, 7))
    lines: list[Line] = [[("  ".join(header).rstrip(), "bold")]]
    for *cells, gate, name in body:
        lines.append([("  ".join([*cells, ""]), ""), (gate, STYLES[gate.rstrip()]), (f"  {name.rstrip()}", "")])
    print_lines(console, lines + problems)


def _row(run: Run) -> Sequence[str]:
    result = stored_result(run)
    return (
        f"{run.info.started.astimezone():%Y-%m-%d %H:%M}",
        one_line(result.suite),
        result.mode,
        one_line(result.label or "-", 60),
        f"{result.passed}/{result.n}",
        span(result.pass_rate, 3),
        span(result.pass_hat_k, 3),
        str(result.k),
        result.gate,
        shown(run.folder),
    )
