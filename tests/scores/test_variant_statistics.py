"""What a comparison of variants claims, held to simulations whose truth is known."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from replaybox._scores.metrics import Tally
from replaybox._scores.scoring import score
from replaybox._scores.variants import as_variant, combine

simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/variance_simulation.py"))
SUITES = simulation["suites"]()


def compared(*counts, n=8):
    """Each variant is a list of its tasks' (passed, failed)."""
    tallies = [[Tally(f"t{at}", "regression", n, *task) for at, task in enumerate(each)] for each in counts]
    scores = [score("s", "replay", each) for each in tallies]
    return combine([as_variant(each, str(at), {"model": at}, None, None) for at, each in enumerate(scores)], None)


def findings(result):
    return {(each.better, each.worse, each.metric) for each in result.differences if each.significant}


@pytest.mark.parametrize("name", SUITES)
def test_the_estimated_shares_are_near_the_true_ones_and_findings_are_true(name):
    errors, found = simulation["measure"](SUITES[name], 8, 40)

    assert np.abs(errors.mean(axis=0)).max() < 0.025
    if name in ("nothing matters", "only the task", "the prompt helps half of the tasks"):
        assert found <= 5 / 40  # A true rate of 5% stays within this 98 times in 100.
    elif name == "only the model":
        assert found == 1


def test_two_prompts_with_one_pass_rate_can_differ_in_reliability():
    result = compared([(7, 1)] * 16, [(8, 0)] * 14 + [(0, 8)] * 2)
    assert findings(result) == {(1, 0, "pass_hat_k")}


def test_a_difference_that_stands_alone_may_not_among_many_comparisons():
    better, worse, between = [(8, 0)] * 2, [(5, 3)] * 2, [(7, 1), (6, 2)]
    assert findings(compared(better, worse))
    assert not findings(compared(better, worse, *[between] * 4))


def test_unresolved_trials_never_make_a_difference():
    assert not findings(compared([(8, 0)] * 8, [(2, 0)] * 8))
    assert findings(compared([(8, 0)] * 8, [(2, 6)] * 8))


def test_there_are_no_shares_without_variance_or_without_repeats():
    assert compared([(8, 0)], [(8, 0)]).variance is None
    assert compared([(1, 0)], [(0, 1)], n=1).variance is None
    assert compared([(8, 0)], [(0, 8)]).variance.params == {"model": 1}
