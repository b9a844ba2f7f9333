"""Measure how often graders disagree with themselves on the very same outcome."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from statistics import fmean
from typing import NamedTuple

from replaybox._runs.records import Grade
from replaybox._scores.result import Gate


class Flip(NamedTuple):
    """A trial that one grader graded in more than one way."""

    task: str
    trial: int
    passes: int
    failures: int
    errors: int


@dataclass
class GraderConsistency:
    """One grader's record over all the trials that it graded."""

    trials: int = 0
    grades: int = 0
    dissents: int = 0
    """Grades that differ from the commonest on their trial."""
    grades_of_good: int = 0
    """Grades of the trials that it passes at least half the time."""
    false_fails: int = 0
    """Those of them that are no pass."""
    ungraded: int = 0
    """Trials on which it never gave a verdict."""
    flips: list[Flip] = field(default_factory=list)

    @property
    def disagreement(self) -> float:
        return self.dissents / self.grades

    @property
    def false_fail_rate(self) -> float:
        """With no good trial to measure on, it is taken to err as often there as it does elsewhere."""
        return self.false_fails / self.grades_of_good if self.grades_of_good else self.disagreement

    def ceiling(self, k: int) -> float:
        """The pass^k that this grader would give a perfect agent."""
        return (1 - self.false_fail_rate) ** k


class Consistency:
    """How far each grader agrees with itself when it grades every trial several times."""

    def __init__(self, times: int) -> None:
        self.times = times
        self.graders: dict[str, GraderConsistency] = defaultdict(GraderConsistency)
        self._by_task: dict[str, set[str]] = defaultdict(set)

    def add(self, task: str, trial: int, gradings: Sequence[Sequence[Grade]]) -> None:
        """Note the repeated gradings of one trial."""
        for grades in zip(*gradings, strict=True):
            self._by_task[task].add(grades[0].grader)
            votes, record = Counter(grade.passed for grade in grades), self.graders[grades[0].grader]
            record.trials += 1
            record.grades += self.times
            record.dissents += self.times - max(votes.values())
            record.ungraded += votes[None] == self.times
            if 2 * votes[True] >= self.times:
                record.grades_of_good += self.times
                record.false_fails += self.times - votes[True]
            if len(votes) > 1:
                record.flips.append(Flip(task, trial, votes[True], votes[False], votes[None]))

    def ceiling(self, k: int) -> float:
        """The suite pass^k that these graders together would give a perfect agent."""
        return fmean(prod(self.graders[name].ceiling(k) for name in names) for names in self._by_task.values())

    @property
    def gate(self) -> Gate:
        """Failed if any grader flips; unresolved if there was nothing to grade, or one never gave a verdict."""
        if any(record.flips for record in self.graders.values()):
            return "failed"
        unchecked = not self.graders or any(record.ungraded == record.trials for record in self.graders.values())
        return "unresolved" if unchecked else "passed"
