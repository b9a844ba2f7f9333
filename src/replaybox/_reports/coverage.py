"""Say how much of a suite its cassettes decide, and which tools stand in the way of the rest."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from replaybox._reports.numbers import count
from replaybox._runs.records import TrialSummary
from replaybox._runs.store import Run

_MOST_TOOLS = 5


class _Recorded(NamedTuple):
    """What one trial of a recording took from its cassette, and what it put there."""

    cassette: str
    used: list[str]
    added: list[str]
    is_whole: bool
    has_reused: bool


def estimate(run: Run) -> str:
    """Leave each trial out in turn: it would have been decided if all that it used is there without it."""
    cassettes = {task.id: task.world or task.id for task in run.info.tasks}
    trials = [
        _Recorded(
            cassettes[each.task],
            each.used,
            each.added,
            each.cause != "miss" and each.stopped_by != "miss",
            each.reused_calls > 0,
        )
        for each in run.trials()
        if each.cause not in ("drift", "outage")
    ]
    users = Counter((trial.cassette, line) for trial in trials for line in trial.used)
    # The only trial of a new cassette has nothing to be compared with.
    sizes = Counter(trial.cassette for trial in trials)
    is_older = {trial.cassette for trial in trials if trial.has_reused}
    telling = [trial for trial in trials if sizes[trial.cassette] > 1 or trial.cassette in is_older or not trial.used]
    if not any(trial.used for trial in trials):
        return ""
    if len(telling) < len(trials) / 2:
        return "One trial of a task is too few to estimate how many new trials would be decided. Record with -n 3."
    decided = sum(trial.is_whole and all(users[trial.cassette, line] > 1 for line in trial.added) for trial in telling)
    return (
        f"Estimate: these cassettes would decide about {decided / len(telling):.0%} of new trials, "
        f"since {decided:,} of these {len(telling):,} needed nothing that only they recorded."
    )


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
