"""Two exact one-sided tests of whether an agent got worse.

Both hold each task's total of passes fixed and ask how often chance alone would deal that many of them to the old
run. The permutation test sees many small falls; Fisher's test sees one large fall among noisy tasks. Pure: the
reading of runs and the wording of verdicts are in `comparison`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate, chain, count
from math import comb, lcm, prod, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaybox._scores.metrics import Counted
from replaybox._scores.statistics import pass_hat_k

LEVEL = 0.025
"""The false alarms allowed to each of the two tests, shared between the groups of tasks."""

TOGETHER = "critical and regression"

_FINEST_STEPS = 256
_NEGLIGIBLE = 1e-13
_cached = lru_cache(maxsize=1 << 14)
_pass_hat_k = _cached(pass_hat_k)


class Margins(NamedTuple):
    """What the tests hold fixed about a task."""

    old_n: int
    new_n: int
    passes: int


class Pair(NamedTuple):
    """One task's trials and passes in both runs."""

    old_n: int
    old_passed: int
    new_n: int
    new_passed: int

    @property
    def margins(self) -> Margins:
        return Margins(self.old_n, self.new_n, self.old_passed + self.new_passed)


class OpenPair(NamedTuple):
    """One task's trials in both runs, with the fewest and the most that may have passed."""

    old_n: int
    old_fewest: int
    old_most: int
    new_n: int
    new_fewest: int
    new_most: int

    @classmethod
    def of(cls, old: Counted, new: Counted) -> OpenPair:
        return cls(old.n, old.passed, old.n - old.failed, new.n, new.passed, new.n - new.failed)

    @property
    def best(self) -> Pair:
        """The counts that flatter the new run most: its unresolved trials passed, and the baseline's failed."""
        return Pair(self.old_n, self.old_fewest, self.new_n, self.new_most)

    @property
    def worst(self) -> Pair:
        return Pair(self.old_n, self.old_most, self.new_n, self.new_fewest)


class Finding(NamedTuple):
    """What the tests say of one group of tasks."""

    p: float
    """The permutation test's p-value."""
    level: float
    """The largest `p` that raises an alarm."""
    dropped: list[int]
    """The positions of the tasks on which Fisher's test raises one."""

    @property
    def alarm(self) -> bool:
        return self.p <= self.level or bool(self.dropped)


def find_drops(groups: Mapping[str, Sequence[Pair]], k: int) -> dict[str, Finding]:
    """Test each group on its own, with at most 5% false alarms over all of them.

    A group whose margins rule out an alarm cannot raise a false one, so it leaves its share to the others.

    Fisher's test can reach only a few p-values, so it uses less than its level. The rest goes to a permutation test of
    the groups `TOGETHER`, which sees a fall that is spread too thinly for either group to show alone.
    """
    findings, unused = {}, LEVEL
    for name, pairs in groups.items():
        others = [other for other_name, other in groups.items() if other_name != name]
        level = LEVEL / (1 + sum(_smallest_permutation_p(other, k) <= LEVEL for other in others))
        task_level = _tarone(_smallest_fisher_ps(pairs), _fisher_share(others))
        dropped = [position for position, pair in enumerate(pairs) if fisher_p(pair) <= task_level]
        findings[name] = Finding(permutation_p(pairs, k), level, dropped)
        unused -= sum(_fisher_false_alarms(pair.margins, task_level) for pair in pairs)
    if len(groups) > 1:
        findings[TOGETHER] = Finding(permutation_p([*chain(*groups.values())], k), max(unused, _NEGLIGIBLE / 2), [])
    return findings


@_cached
def _chances(margins: Margins) -> dict[int, float]:
    """The chance of each number of passes in the old run, if the runs are alike: a hypergeometric distribution."""
    old_n, new_n, passes = margins
    fewest = max(0, passes - new_n)
    ways, total = comb(old_n, fewest) * comb(new_n, passes - fewest), comb(old_n + new_n, passes)
    chances = {}
    for old in range(fewest, min(old_n, passes) + 1):
        chances[old] = ways / total
        ways = ways * (old_n - old) * (passes - old) // ((old + 1) * (new_n - passes + old + 1))
    return chances


# Fisher's test, task by task


@_cached
def fisher_p(pair: Pair) -> float:
    """The chance that the old run would get this many of the task's passes, or more, if the runs were alike."""
    return min(1.0, sum(chance for old, chance in _chances(pair.margins).items() if old >= pair.old_passed))


@_cached
def _fisher_false_alarms(margins: Margins, level: float) -> float:
    """The chance of an alarm on this task if the runs are alike: its largest possible p-value within `level`."""
    return max((p for p in accumulate(reversed(_chances(margins).values())) if p <= level * (1 + 1e-9)), default=0)


def _smallest_fisher_p(pair: Pair) -> float:
    return next(reversed(_chances(pair.margins).values()))


def _smallest_fisher_ps(pairs: Iterable[Pair]) -> list[float]:
    return sorted(map(_smallest_fisher_p, pairs))


def _fisher_share(others: Iterable[Sequence[Pair]]) -> float:
    return LEVEL / (1 + sum(any(_smallest_fisher_p(pair) <= LEVEL for pair in other) for other in others))


def _tarone(smallest_ps: Sequence[float], level: float) -> float:
    """Tarone's level for each task: Bonferroni's, but over only the tasks that could reach it. Takes a sorted list."""
    return next(level / tests for tests in count(1) if tests >= len(smallest_ps) or smallest_ps[tests] > level / tests)


def unseen_failures(pairs: Sequence[Pair], others: Sequence[Sequence[Pair]]) -> dict[tuple[int, int], int]:
    """For each (old n, new n), how many trials a solid task could fail without Fisher's test raising an alarm."""
    share, everyone = _fisher_share(others), _smallest_fisher_ps(pairs)
    # The task that falls is taken to be the steadiest of its size, which leaves the most rivals for the level.
    steadiest = {(pair.old_n, pair.new_n): pair for pair in sorted(pairs, key=_smallest_fisher_p)}
    unseen = {}
    for (old_n, new_n), replaced in steadiest.items():
        rivals = everyone.copy()
        rivals.remove(_smallest_fisher_p(replaced))
        falls = (fisher_p(Pair(old_n, old_n, new_n, new_n - failures)) for failures in range(1, new_n + 1))
        seen = (survived for survived, p in enumerate(falls) if p <= _tarone(sorted([*rivals, p]), share))
        unseen[old_n, new_n] = next(seen, new_n)
    return unseen


# The permutation test of the whole group


@_cached
def _falls(margins: Margins, k: int) -> dict[int, float]:
    """The task's fall in pass^k for each number of passes in the old run."""
    old_n, new_n, passes = margins
    return {old: _pass_hat_k(old_n, old, k) - _pass_hat_k(new_n, passes - old, k) for old in _chances(margins)}


def _fall(pair: Pair, k: int) -> float:
    return _falls(pair.margins, k)[pair.old_passed]


def _smallest_permutation_p(pairs: Iterable[Pair], k: int) -> float:
    def chance_of_largest_fall(margins: Margins) -> float:
        falls = _falls(margins, k)
        largest = max(falls.values())
        return sum(chance for old, chance in _chances(margins).items() if falls[old] == largest)

    return prod(chance_of_largest_fall(m) ** times for m, times in Counter(pair.margins for pair in pairs).items())


class Distribution(NamedTuple):
    """The chances of consecutive integers from `start` on."""

    start: int
    chances: NDArray[np.float64]


def permutation_p(pairs: Sequence[Pair], k: int) -> float:
    """The chance of so large a fall in mean pass^k, if each task's trials were dealt to the two runs at random."""
    # Falls are counted in whole steps so that they can be convolved. The observed fall is rounded task by task in the
    # same way as those that chance would deal, so the test stays exact even where the steps are not.
    steps = steps_for(pairs, k)

    @cache  # Sorted tasks split into equal halves again and again.
    def total_fall(tasks: tuple[Margins, ...]) -> Distribution:
        if half := len(tasks) // 2:
            return add(total_fall(tasks[:half]), total_fall(tasks[half:]))
        return _dealt_fall(tasks[0], k, steps)

    start, chances = total_fall(tuple(sorted(pair.margins for pair in pairs)))
    observed = sum(round(_fall(pair, k) * steps) for pair in pairs)
    # By the complement, so that any chance trimmed from the tails counts against an alarm.
    return max(_NEGLIGIBLE, 1 - float(chances[: max(0, observed - start)].sum()))


def steps_for(pairs: Sequence[Pair], k: int) -> int:
    """Into how many steps a fall of 1 is divided."""
    return min(_FINEST_STEPS, lcm(*{comb(n, k) for pair in set(pairs) for n in (pair.old_n, pair.new_n)}))


def fall_in_steps(pair: Pair, k: int, steps: int) -> tuple[int, Distribution]:
    """A task's observed fall, and the one that chance would deal."""
    return round(_fall(pair, k) * steps), _dealt_fall(pair.margins, k, steps)


def _dealt_fall(margins: Margins, k: int, steps: int) -> Distribution:
    falls = [round(fall * steps) for fall in _falls(margins, k).values()]
    chances = np.bincount(np.subtract(falls, min(falls)), weights=list(_chances(margins).values()))
    return Distribution(min(falls), chances.astype(np.float64))


def add(a: Distribution, b: Distribution) -> Distribution:
    """The distribution of a sum, without the tails that hold next to nothing."""
    size = len(a.chances) + len(b.chances) - 1
    if min(len(a.chances), len(b.chances)) <= 300:
        chances = np.convolve(a.chances, b.chances)
    else:
        padded = 1 << size.bit_length()
        chances = np.fft.irfft(np.fft.rfft(a.chances, padded) * np.fft.rfft(b.chances, padded))[:size]
    kept = np.flatnonzero(chances > _NEGLIGIBLE / 1000)
    return Distribution(a.start + b.start + int(kept[0]), chances[kept[0] : kept[-1] + 1].astype(np.float64))


@_cached
def _variance(margins: Margins, k: int) -> float:
    falls = _falls(margins, k)
    return sum(chance * falls[old] ** 2 for old, chance in _chances(margins).items())


def unseen_fall(pairs: Sequence[Pair], k: int, level: float) -> float:
    """About how far mean pass^k could lie below the old run's before the permutation test raised an alarm.

    Takes passes from the new run one at a time, from its best tasks first, until the test's normal approximation fires.
    """
    z = NormalDist().inv_cdf(1 - level)
    fall = sum(_fall(pair, k) for pair in pairs)
    variance = sum(_variance(pair.margins, k) for pair in pairs)
    remaining = sorted(pairs, key=lambda pair: -pair.new_passed / pair.new_n)
    while remaining := [pair for pair in remaining if pair.new_passed >= k]:
        for position, pair in enumerate(remaining):
            worse = remaining[position] = pair._replace(new_passed=pair.new_passed - 1)
            variance += _variance(worse.margins, k) - _variance(pair.margins, k)
            # Leaving the step itself out of the comparison is the continuity correction.
            if fall > z * sqrt(max(variance, 0)):
                return fall / len(pairs)
            fall += _fall(worse, k) - _fall(pair, k)
    return max(0.0, fall / len(pairs))
