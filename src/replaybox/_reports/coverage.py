"""Say how much of a suite its cassettes decide, and which tools stand in the way of the rest."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from replaybox._cassette.file import CassetteFile
from replaybox._files import cassette_path
from replaybox._reports.numbers import count
from replaybox._runs.records import TrialSummary
from replaybox._runs.store import Run

_MOST_TOOLS = 5


class _Recorded(NamedTuple):
    """What one trial of a recording put into its cassette."""

    task: str
    added: list[str]
    has_missed: bool


def estimate(run: Run, folder: Path) -> str:
    """Leave each trial out in turn: it would have been decided if other trials used all that it added."""
    cassettes = {task.id: cassette_path(folder, task.world or task.id) for task in run.info.tasks}
    trials, users = [], Counter[tuple[Path, str]]()
    for each in run.trials():
        if each.cause not in ("drift", "outage"):
            trials.append(_Recorded(each.task, each.added, "miss" in (each.cause, each.stopped_by)))
            users.update((cassettes[each.task], line) for line in each.used)
    if not users:
        return ""
    # The only trial of a task in a new cassette has nothing to be compared with.
    sizes = Counter(trial.task for trial in trials)
    telling = [trial for trial in trials if sizes[trial.task] > 1 or _is_older(cassettes[trial.task], run)]
    if len(telling) < len(trials) / 2:
        return "One trial of a task is too few to estimate how many new trials would be decided. Record with -n 3."
    decided = sum(
        not trial.has_missed and all(users[cassettes[trial.task], line] > 1 for line in trial.added)
        for trial in telling
    )
    return (
        f"Estimate: these cassettes would decide about {decided / len(telling):.0%} of new trials, "
        f"since {decided:,} of these {len(telling):,} needed nothing that only they recorded."
    )


def _is_older(cassette: Path, run: Run) -> bool:
    return cassette.exists() and CassetteFile(cassette).read_header().recorded < run.info.started


def ways_to_decide(unresolved: Iterable[TrialSummary]) -> list[str]:
    """A trial ends at its first miss and might have had others, so each count is an upper bound."""
    missed = [trial for trial in unresolved if trial.missed]
    copies = {trial.missed: trial.private_copy for trial in missed}
    ranked = Counter(trial.missed for trial in missed).most_common(_MOST_TOOLS)
    lines = [f"  up to {count(trials, 'trial')}: {tool}" for tool, trials in ranked]
    if not lines:
        return []
    for copy in dict.fromkeys(filter(None, (copies[tool] for tool, _ in ranked))):
        tools = ", ".join(tool for tool, _ in ranked if copies[tool] == copy)
        lines.append(f"A private copy cannot miss. For {tools}: {copy}.")
    return ["What a simulator (simulate=) would decide, by the tool that missed:", *lines, ""]
