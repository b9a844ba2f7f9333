import subprocess
import sys
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import beta

from replaybox import SandboxError, pass_at_k, pass_hat_k
from replaybox._scores.statistics import interval


@pytest.mark.parametrize(("c", "at", "hat"), [(16, 1.00, 0.49), (14, 0.98, 0.32)])
def test_twenty_trials_give_the_textbook_values(c, at, hat):
    assert (round(pass_at_k(20, c, 3), 2), round(pass_hat_k(20, c, 3), 2)) == (at, hat)


def test_the_metrics_are_the_shares_of_all_ways_to_pick_k_trials():
    for c in range(8):
        for k in range(1, 8):
            picks = list(combinations([True] * c + [False] * (7 - c), k))
            assert pass_at_k(7, c, k) == sum(map(any, picks)) / len(picks)
            assert pass_hat_k(7, c, k) == sum(map(all, picks)) / len(picks)


def test_many_trials_do_not_overflow():
    assert pass_hat_k(5000, 4999, 2500) == pass_at_k(5000, 1, 2500) == 0.5


@pytest.mark.parametrize("metric", [pass_at_k, pass_hat_k])
@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ((3, 2, 4), "k=4 is more than the n=3"),
        ((3, 4, 1), "c=4"),
        ((3, -1, 1), "c=-1"),
        ((3, 2, 0), "at least 1"),
        ((0, 0, 1), "k=1 is more"),
        ((8, 0.5, 1), "integers"),
    ],
)
def test_impossible_counts_are_both_a_sandbox_error_and_a_value_error(metric, counts, cause):
    with pytest.raises(SandboxError, match=cause) as raised:
        metric(*counts)
    assert isinstance(raised.value, ValueError)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    estimate=st.sampled_from([0.0, 1.0, 1e-9, 1 - 1e-9]) | st.floats(0.001, 0.999),
    trials=st.lists(st.integers(8, 2000), min_size=1, max_size=5),
    copies=st.sampled_from([1, 1, 16, 2000]),
    k=st.integers(1, 8),
)
def test_the_interval_is_scipys_clopper_pearson_at_the_effective_size(estimate, trials, copies, k):
    trials = trials * copies
    size = len(trials) ** 2 / sum(k / n for n in trials)
    x = estimate * size
    low = beta.ppf(0.025, x, size - x + 1) if estimate > 0 else 0
    high = beta.ppf(0.975, x + 1, size - x) if estimate < 1 else 1
    assert interval(estimate, estimate, trials, k) == pytest.approx((low, high), abs=1e-8)


def test_scoring_a_run_loads_neither_numpy_nor_scipy():
    code = (
        "import sys; from replaybox._scores.scoring import Tally, score;"
        "score('s', 'replay', [Tally('a', 'critical', 8, 7, 1)]);"
        "print({'numpy', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
