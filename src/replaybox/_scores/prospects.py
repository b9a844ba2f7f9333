"""Say which verdicts a gate can still reach while trials are to come.

An answer may be wider than the truth, which costs trials, but never narrower, which would cost the verdict.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from replaybox._scores.gate import at_least, no_failures
from replaybox._scores.metrics import Tally
from replaybox._scores.result import GATING_KINDS, WORST_FIRST, Gate, Result
from replaybox._scores.scoring import score, task_results
lazy from replaybox._scores.drop_bounds import cannot_alarm, must_alarm  # These load NumPy.
lazy from replaybox._scores.exact_tests import OpenPair


class Prospect(NamedTuple):
    """The worst and the best verdict that are still possible."""

    worst: Gate
    best: Gate

    @property
    def is_settled(self) -> bool:
        return self.worst == self.best


OPEN = Prospect("failed", "passed")


class OpenTally(NamedTuple):
    """A task's counts so far, and how many of its unresolved trials are still to run."""

    tally: Tally
    to_come: int


def all_of(prospects: Iterable[Prospect]) -> Prospect:
    """For gates of which the worst decides."""
    worst, best = (min(gates, key=WORST_FIRST.index) for gates in zip(*prospects, strict=True))
    return Prospect(worst, best)


def prospect(tasks: Sequence[OpenTally], k: int, min_pass_k: float | None, baseline: Result | None) -> Prospect:
    gates = [_against_baseline(tasks, k, baseline)] if baseline else []
    if min_pass_k is not None or not baseline:
        # These gates can only gain from a pass, so the two extremes decide.
        failing = [replace(tally, failed=tally.failed + to_come) for tally, to_come in tasks]
        passing = [replace(tally, passed=tally.passed + to_come) for tally, to_come in tasks]
        cases = (task_results(case, k) for case in (failing, passing))
        decisions = (no_failures(case) if min_pass_k is None else at_least(case, k, min_pass_k) for case in cases)
        gates.append(Prospect(*(decision.gate for decision in decisions)))
    return all_of(gates)


def _against_baseline(tasks: Sequence[OpenTally], k: int, baseline: Result) -> Prospect:
    before = {task.id: task for task in baseline.tasks}
    judged = [each for each in tasks if each.tally.kind in GATING_KINDS and each.tally.id in before]
    if not any(each.to_come for each in judged):
        gate = score(baseline.suite, "", [each.tally for each in tasks], k=k, baseline=baseline).gate
        return Prospect(gate, gate)
    groups: dict[str, list[OpenPair]] = {}
    for new, _ in judged:
        groups.setdefault(new.kind, []).append(OpenPair.of(before[new.id], new))
    if must_alarm(list(groups.values()), k):
        return Prospect("failed", "failed")
    return Prospect("passed", "passed") if cannot_alarm(list(groups.values()), k) else OPEN
