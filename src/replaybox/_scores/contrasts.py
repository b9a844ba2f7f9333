"""Say which variants of a run differ by more than chance.

Every pair is tested both ways, on its pass rate and on its pass^k, with the permutation test that baselines use.
Holm's method then allows for the number of tests.
"""

from collections.abc import Sequence
from itertools import combinations
from math import sqrt
from statistics import NormalDist

from replaybox._scores.exact_tests import OpenPair, Pair, permutation_p
from replaybox._scores.result import Difference, Metric, Result

LEVEL = 0.05
"""The chance of any false finding in the whole table."""


def differences(variants: Sequence[Result], k: int) -> tuple[Difference, ...]:
    """A test for each pair and metric. Unresolved trials count against whichever difference is being tested."""
    tests = []
    for first, second in combinations(range(len(variants)), 2):
        for at in dict.fromkeys((1, k)):
            ways = ((first, second), (second, first))
            p, better, worse = min((_p(variants[one], variants[other], at), one, other) for one, other in ways)
            tests.append((min(2 * p, 1), better, worse, at))
    found, adjusted = [], 0.0
    for rank, (p, better, worse, at) in enumerate(sorted(tests)):
        adjusted = max(adjusted, min(p * (len(tests) - rank), 1))
        metric: Metric = "pass_rate" if at == 1 else "pass_hat_k"
        found.append(Difference(better=better, worse=worse, metric=metric, p=adjusted, significant=adjusted <= LEVEL))
    return tuple(found)


def _p(better: Result, worse: Result, k: int) -> float:
    pairs = [OpenPair.of(high, low).best for high, low in zip(better.tasks, worse.tasks, strict=True)]
    p = permutation_p(pairs, k)
    return p if k == 1 else max(p, _p_of_means(better.pass_hat_k.low, worse.pass_hat_k.high, pairs, k))


def _p_of_means(high: float, low: float, pairs: Sequence[Pair], k: int) -> float:
    """Compare two means of pass^k as proportions, at the effective sample size that their intervals have.

    The permutation test alone shows only that the variants differ somewhere. Where each is better at half of the tasks,
    it would often crown one.
    """
    size, mean = len(pairs) ** 2 / sum(k / pair.old_n for pair in pairs), (high + low) / 2
    gap = high - low - 1 / size  # This is the continuity correction.
    return NormalDist().cdf(-gap / sqrt(2 * mean * (1 - mean) / size)) if gap > 0 else 1
