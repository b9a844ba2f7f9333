"""Print what `sandbox prune` found or deleted."""

from rich.console import Console

from replaybox._cassette.entry import Entry
from replaybox._files import shown
from replaybox._listing import some_of
from replaybox._reports.numbers import count
from replaybox._reports.terminal import say
from replaybox._reports.verify import lines_text, subject_of
from replaybox._upkeep.prune import Pruning

_MOST_CALLS = 25


def print_pruning(console: Console, found: Pruning, *, had_runs: bool, written: bool) -> None:
    lines = [f"{shown(path)}: no task has this cassette" for path in found.orphans]
    for path, entries in found.unused.items():
        lines.append(f"{shown(path)}: {count(len(entries), 'unused line')}")
        alike: dict[str, list[Entry]] = {}
        for entry in entries:
            alike.setdefault(subject_of(entry), []).append(entry)
        groups = list(alike.values())
        lines += [f"  {lines_text(group)}" for group in groups[:_MOST_CALLS]]
        if rest := groups[_MOST_CALLS:]:
            lines.append(f"  and {sum(map(len, rest)):,} more")
    lines += [f"Spared {count(len(tasks), 'task')} ({why}): {some_of(tasks)}" for why, tasks in found.spared.items()]
    total = f"{count(len(found.orphans), 'cassette')} and {count(sum(map(len, found.unused.values())), 'line')}"
    if lines:
        lines.append("")
    if not (found.orphans or found.unused):
        lines.append("Nothing to prune.")
    else:
        lines.append(f"Deleted {total}." if written else f"Found {total}. Nothing was changed: add --write to delete.")
    if not had_runs:
        lines.append("To find unused calls too, name the runs that matter after the suite, such as `last`.")
    say(console, "\n".join(lines))
