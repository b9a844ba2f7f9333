"""Print what `sandbox prune` found or deleted."""

from __future__ import annotations

from rich.console import Console

from replaybox._evaluation.listing import some_of
from replaybox._evaluation.upkeep.prune import Pruning
from replaybox._files import shown
from replaybox._reports.numbers import count
from replaybox._reports.terminal import safe
from replaybox._reports.verify import line_text

_MOST_LINES = 50


def print_pruning(console: Console, found: Pruning, *, had_runs: bool, written: bool) -> None:
    lines = [f"{shown(path)}: no task has this cassette" for path in found.orphans]
    for path, entries in found.unused.items():
        lines.append(f"{shown(path)}: {count(len(entries), 'unused line')}")
        lines += [f"  {line_text(entry)}" for entry in entries[:_MOST_LINES]]
        lines += [f"  and {len(entries) - _MOST_LINES:,} more"] * (len(entries) > _MOST_LINES)
    lines += [f"Spared {count(len(tasks), 'task')} ({why}): {some_of(tasks)}" for why, tasks in found.spared.items()]
    total = f"{count(len(found.orphans), 'cassette')} and {count(sum(map(len, found.unused.values())), 'line')}"
    lines += [""] * bool(lines)
    if not (found.orphans or found.unused):
        lines.append("Nothing to prune.")
    else:
        lines.append(f"Deleted {total}." if written else f"Found {total}. Nothing was changed: add --write to delete.")
    if not had_runs:
        lines.append("To find unused calls too, pass the runs that matter: --run last")
    console.print(safe("\n".join(lines)))
