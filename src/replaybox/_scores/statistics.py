"""Estimate pass@k and pass^k from counts of trials, and say how sure the estimate is.

Pure arithmetic. The tests that compare two runs are in `exact_tests`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from math import comb, exp, lgamma, log, log1p
from operator import index

from replaybox._errors import SandboxError

_TAIL = 0.025  # Each side of a 95% interval.


class BadCount(SandboxError, ValueError):
    """Counts that no run can have."""


def pass_at_k(n: int, c: int, k: int) -> float:
    """The chance that at least one of `k` trials passes, estimated without bias from `c` passes in `n` trials."""
    n, c, k = _checked(n, c, k)
    return float(1 - all_pass(n, n - c, k))


def pass_hat_k(n: int, c: int, k: int) -> float:
    """The chance that all of `k` trials pass, estimated without bias from `c` passes in `n` trials."""
    return float(all_pass(*_checked(n, c, k)))


def _checked(n: int, c: int, k: int) -> tuple[int, int, int]:
    try:
        n, c, k = index(n), index(c), index(k)
    except TypeError:
        raise BadCount(f"n, c and k count trials, so they must be integers; got {n!r}, {c!r} and {k!r}.") from None
    if not 0 <= c <= n:
        raise BadCount(f"c={c} passes cannot come from n={n} trials: c must be between 0 and n.")
    if k < 1:
        raise BadCount(f"k must be at least 1, not {k}.")
    if k > n:
        raise BadCount(f"k={k} is more than the n={n} trials. Run more trials or lower k.")
    return n, c, k


def all_pass(n: int, c: int, k: int) -> Fraction:
    """pass^k as an exact fraction."""
    return Fraction(comb(c, k), comb(n, k))


def mean_all_pass(counts: Iterable[tuple[int, int]], k: int) -> Fraction:
    """The mean pass^k of tasks given as (n, c).

    Exact, because a sum of floats can land just under a threshold that the tasks meet.
    """
    tasks = Counter(counts)
    return sum((all_pass(n, c, k) * times for (n, c), times in tasks.items()), Fraction()) / tasks.total()


def mean_all_pass_curve(counts: Iterable[tuple[int, int]]) -> Iterator[float]:
    """The mean pass^k of tasks given as (n, c), for k from 1 to the smallest n."""
    tasks = Counter(counts)
    weights = [float(times) for times in tasks.values()]
    total = tasks.total()
    for drawn in range(min(n for n, _ in tasks)):
        weights = [weight * max(c - drawn, 0) / (n - drawn) for weight, (n, c) in zip(weights, tasks, strict=True)]
        yield sum(weights) / total


def interval(low: float, high: float, trials: Iterable[int], k: int) -> tuple[float, float]:
    """A 95% interval for the mean pass^k of a fixed set of tasks, whose estimate lies between `low` and `high`.

    Clopper-Pearson at the effective sample size: a task with n trials holds n/k independent groups of k.
    """
    shares = [k / n for n in trials]
    size = len(shares) ** 2 / sum(shares)
    return _lower_bound(low, size), 1 - _lower_bound(1 - high, size)


def _lower_bound(estimate: float, size: float) -> float:
    """The bound is found by bisection, which is sure to end and errs on the wide side."""
    successes = estimate * size
    below, above = 0.0, estimate
    while above - below > 1e-12:
        middle = (below + above) / 2
        if _beta_cdf(middle, successes, size - successes + 1) < _TAIL:
            below = middle
        else:
            above = middle
    return below


def _beta_cdf(x: float, a: float, b: float) -> float:
    """The regularised incomplete beta function, for 0 < x < 1.

    Importing SciPy's would take longer than a whole replayed run.
    """
    # The continued fraction converges quickly only left of this point; the function's symmetry covers the right.
    scale = exp(lgamma(a + b) - lgamma(a) - lgamma(b) + a * log(x) + b * log1p(-x))
    if x < (a + 1) / (a + b + 2):
        return scale / (a * _beta_fraction(x, a, b))
    return 1 - scale / (b * _beta_fraction(1 - x, b, a))


def _beta_fraction(x: float, a: float, b: float) -> float:
    """The continued fraction 1 + d1/(1 + d2/(1 + ...)) of the incomplete beta function, by Lentz's method."""
    value, upper, lower, m = 1.0, 1.0, 0.0, 0
    while True:
        before = value
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        m += 1
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        for term in (odd, even):
            upper = (1 + term / upper) or 1e-300
            lower = 1 / ((1 + term * lower) or 1e-300)
            value *= upper * lower
        if abs(value - before) <= 1e-14 * abs(value):
            return value
