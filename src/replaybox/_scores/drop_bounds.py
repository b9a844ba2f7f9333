"""Bound the tests of `exact_tests` over every way in which the undecided trials could end.

The best and the worst ending are not enough: one task's failures change the level at which another is tested, and the
spread that chance is allowed. So each test is held to the least or the most favourable level that it can be given.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from replaybox._scores.exact_tests import LEVEL, Distribution, OpenPair, Pair, add, fall_in_steps, fisher_p, steps_for

type Groups = Sequence[Sequence[OpenPair]]

_ROUNDING = 1e-9


def must_alarm(groups: Groups, k: int) -> bool:
    level = LEVEL / len(groups) - _ROUNDING
    return any(
        any(fisher_p(pair.best) <= level / len(group) for pair in group) or _permutation_bound(group, k, True) <= level
        for group in groups
    )


def cannot_alarm(groups: Groups, k: int) -> bool:
    """Also, the trials are enough to have shown a dead task."""
    for group in groups:
        for pair in group:
            if_dead = fisher_p(Pair(pair.old_n, pair.old_n, pair.new_n, 0))
            if fisher_p(pair.worst) <= LEVEL or if_dead > LEVEL / len(groups) / len(group):
                return False
    return all(_permutation_bound(group, k, False) > LEVEL + _ROUNDING for group in (*groups, [*chain(*groups)]))


def _permutation_bound(pairs: Sequence[OpenPair], k: int, upper: bool) -> float:
    """The p-value is the chance that the tasks' excesses add up to 0 or more, so bounding each of them bounds it."""
    steps = steps_for([pair.best for pair in pairs], k)
    total = Distribution(0, np.ones(1))
    for pair in pairs:
        total = add(total, _excess_bound(pair, k, steps, upper))
    return 1 - float(total.chances[: max(0, -total.start)].sum())


@lru_cache(maxsize=1 << 12)
def _excess_bound(pair: OpenPair, k: int, steps: int, upper: bool) -> Distribution:
    """By how much the fall that chance deals exceeds the observed one: a bound that holds for every ending."""
    tails = []
    for old in {pair.old_fewest} if upper else {pair.old_fewest, pair.old_most}:
        for new in range(pair.new_fewest, pair.new_most + 1):
            observed, dealt = fall_in_steps(Pair(pair.old_n, old, pair.new_n, new), k, steps)
            chances = np.zeros(4 * steps + 2)
            chances[(first := 2 * steps + dealt.start - observed) : first + len(dealt.chances)] = dealt.chances
            tails.append(np.cumsum(chances[::-1])[::-1])
    bound = np.max(tails, axis=0) if upper else np.min(tails, axis=0)
    return Distribution(-2 * steps, -np.diff(bound))
