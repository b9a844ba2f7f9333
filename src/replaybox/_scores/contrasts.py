"""Say which variants of a run differ by more than chance.

Every pair is tested both ways, on its pass rate and on its pass^k, with the permutation test that baselines use.
Holm's method then allows for the number of tests.
"""

from collections.abc import Sequence
from itertools import combinations

from replaybox._scores.exact_tests import Pair, permutation_p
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
    tasks = zip(better.tasks, worse.tasks, strict=True)
    return permutation_p([Pair(high.n, high.passed, low.n, low.n - low.failed) for high, low in tasks], k)
