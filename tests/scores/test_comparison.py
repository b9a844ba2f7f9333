import random
import time
from fractions import Fraction
from itertools import product
from math import comb, prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import fisher_exact, hypergeom
from support.scored_runs import scored

from replaybox import SandboxError
from replaybox._scores.exact_tests import Pair, find_drops, fisher_p, permutation_p
from replaybox._scores.metrics import Tally
from replaybox._scores.scoring import score

SOLID = [8] * 16
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@st.composite
def pairs(draw, most=30):
    old_n, new_n = draw(st.integers(2, most)), draw(st.integers(2, most))
    return Pair(old_n, draw(st.integers(0, old_n)), new_n, draw(st.integers(0, new_n)))


def deals(tasks):
    """Every way that chance could share each task's passes between the runs, with its probability."""
    options = [
        [
            (Pair(a, old, b, x + y - old), Fraction(comb(a, old) * comb(b, x + y - old), comb(a + b, x + y)))
            for old in range(max(0, x + y - b), min(a, x + y) + 1)
        ]
        for a, x, b, y in tasks
    ]
    for deal in product(*options):
        yield [pair for pair, _ in deal], prod(chance for _, chance in deal)


@seeded
@given(pairs())
def test_fishers_test_is_scipys(pair):
    table = [[pair.old_passed, pair.old_n - pair.old_passed], [pair.new_passed, pair.new_n - pair.new_passed]]
    assert fisher_p(pair) == pytest.approx(fisher_exact(table, alternative="greater").pvalue)


@seeded
@given(st.lists(pairs(most=5), min_size=1, max_size=4), st.integers(1, 2))
def test_the_permutation_test_agrees_with_listing_every_deal(tasks, k):
    def fall(deal):
        return sum(Fraction(comb(x, k), comb(a, k)) - Fraction(comb(y, k), comb(b, k)) for a, x, b, y in deal)

    expected = sum(chance for deal, chance in deals(tasks) if fall(deal) >= fall(tasks))
    assert permutation_p(tasks, k) == pytest.approx(float(expected))


def test_the_permutation_test_of_a_large_suite_agrees_with_sampling():
    dice = random.Random(1)
    tasks = [Pair(20, dice.randint(12, 20), 20, dice.randint(12, 20)) for _ in range(300)]
    hat = [comb(c, 8) / comb(20, 8) for c in range(21)]
    totals = [0.0] * 4000
    for seed, (_, x, _, y) in enumerate(tasks):
        olds = hypergeom.rvs(40, x + y, 20, size=4000, random_state=seed).tolist()
        totals = [total + hat[old] - hat[x + y - old] for total, old in zip(totals, olds, strict=True)]
    observed = sum(hat[x] - hat[y] for _, x, _, y in tasks)
    assert permutation_p(tasks, 8) == pytest.approx(sum(total >= observed for total in totals) / 4000, abs=0.025)


@pytest.mark.parametrize("passes", [(8, 8, 8, 8), (11, 12, 13, 11), (5, 11, 16, 16), (11, 15, 11, 15)])
def test_false_alarms_over_both_kinds_and_both_tests_stay_within_five_percent(passes):
    tasks = [Pair(8, total // 2, 8, total - total // 2) for total in passes]
    alarms = sum(
        chance
        for deal, chance in deals(tasks)
        if any(finding.alarm for finding in find_drops({"critical": deal[:2], "regression": deal[2:]}, 2).values())
    )
    assert 0 < alarms <= 0.05


def test_turning_flaky_fails_although_the_mean_is_unchanged():
    result = scored([7] * 16, baseline=scored([8] * 14 + [0] * 2))
    assert result.comparison.old_pass_rate == result.comparison.new_pass_rate
    assert (result.exit_code, result.comparison.kinds[0].p.high) == (1, pytest.approx(6.1e-5, rel=0.01))


@pytest.mark.parametrize(("passes", "code"), [(0, 1), (3, 1), (4, 0), (7, 0), (8, 0)])
def test_one_task_must_fall_far_to_fail_the_gate(passes, code):
    assert scored([passes, *SOLID[1:]], baseline=scored(SOLID)).exit_code == code


def test_a_dead_task_is_seen_among_noisy_ones():
    result = scored([0] + [7, 8] * 8, baseline=scored([8] + [8, 7] * 8))
    assert result.comparison.kinds[0].p.high > 0.025
    assert result.gate_reason == "a drop in regression-0 (8/8 to 0/8)"


def test_a_drop_in_the_critical_tasks_fails_although_the_mean_rises():
    old = scored([0] * 20, critical=[8] * 7)
    new = scored([8] * 20, critical=[7] * 7, baseline=old)
    assert new.pass_hat_k.low > old.pass_hat_k.low
    assert new.exit_code == 1
    assert "critical tasks dropped" in new.gate_reason


@pytest.mark.parametrize("each", [4, 5, 6, 7])
def test_splitting_the_tasks_into_two_kinds_does_not_hide_a_drop_in_both(each):
    assert scored([7] * each, critical=[7] * each, baseline=scored([8] * each, critical=[8] * each)).exit_code == 1


def test_capability_tasks_and_improvements_never_fail_the_gate():
    assert scored(SOLID, capability=[0] * 9, baseline=scored([0] * 16, capability=[8] * 9)).exit_code == 0


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        (8, (0, 7), 1),
        ((7, 0), 0, 1),
        (8, (0, 0), 3),
        ((0, 0), 0, 3),
        ((0, 0), (0, 0), 3),
        (8, (7, 0), 0),
        ((0, 0), 8, 0),
    ],
)
def test_unresolved_trials_in_either_run_decide_only_when_they_could(old, new, code):
    assert scored([new, *SOLID], baseline=scored([old, *SOLID])).exit_code == code


@pytest.mark.parametrize(("n", "code"), [(1, 3), (3, 3), (4, 0)])
def test_too_few_trials_to_see_a_dead_task_is_no_pass(n, code):
    result = scored([n] * 16, n=n, baseline=scored([n] * 16, n=n))
    assert (result.exit_code, "too small to detect even a dead task" in result.gate_reason) == (code, code == 3)


def test_a_drop_seen_in_spite_of_few_trials_still_fails():
    assert scored([0] * 16, n=1, baseline=scored([1] * 16, n=1)).exit_code == 1


def test_the_drop_said_to_go_unseen_does_and_a_larger_one_does_not():
    old = scored(SOLID)
    [kind] = scored(SOLID, baseline=old).comparison.kinds
    assert (kind.unseen_drop, kind.unseen_task_drop) == (5 / 16, 4 / 8)
    assert [scored([7] * fallen + SOLID[fallen:], baseline=old).exit_code for fallen in (5, 6)] == [0, 1]


def test_a_minimum_and_a_baseline_must_both_be_met():
    assert scored([7] * 16, baseline=scored([7] * 16), min_pass_k=0.5).exit_code == 1
    assert scored([0, *SOLID[1:]], baseline=scored(SOLID), min_pass_k=0.5).exit_code == 1


def test_the_comparison_lists_what_moved_came_went_and_changed():
    old = scored([8, 2, 8, 8], capability=[1], label="v1", provenance={"model": "small", "commit": "abc"})
    new = scored([6, 5, 8, 0, 8], label="v2", provenance={"model": "large", "commit": "abc"}, baseline=old).comparison
    assert [(task.id, task.dropped) for task in new.moved] == [
        ("regression-3", True),
        ("regression-0", False),
        ("regression-1", False),
    ]
    assert (new.added, new.removed) == (("regression-4",), ("capability-0",))
    assert new.changed == {"label": ("v1", "v2"), "model": ("small", "large")}


def test_a_task_that_stops_gating_is_shown():
    new = score("shop", "replay", [Tally("critical-0", "capability", 8, 0, 8)], baseline=scored(critical=[8]))
    assert new.comparison.changed == {"kind of critical-0": ("critical", "capability")}


def test_a_baseline_that_shares_only_capability_tasks_cannot_pass_the_others():
    assert scored([0], capability=[8], baseline=scored(capability=[8])).exit_code == 3


@pytest.mark.parametrize(
    ("baseline", "cause"),
    [
        (scored([8], suite="other"), "another suite: 'other'"),
        (scored(critical=[8]), "no task in common"),
        (scored([4], n=4), "fewer than k=8 trials: regression-0 has 4"),
    ],
)
def test_an_unfit_baseline_is_an_error(baseline, cause):
    with pytest.raises(SandboxError, match=cause):
        scored([8], baseline=baseline)


def test_flakiness_that_vanishes_under_replay_is_the_environments():
    live, replayed = [3, 7, 5, 8, 5], [8, 8, 6, 8, (7, 0)]
    one_way = scored(replayed, baseline=scored(live, mode="live")).comparison.variance
    assert one_way == scored(live, mode="live", baseline=scored(replayed)).comparison.variance
    assert [(task.id[-1], task.source, task.could_be_chance) for task in one_way] == [
        ("0", "environment", False),
        ("1", "environment", True),
        ("2", "model and prompt", False),
        ("4", "unknown", False),
    ]


def test_two_thousand_tasks_of_twenty_trials_compare_in_about_a_second():
    dice = random.Random(2)
    rates = [dice.uniform(0.4, 1) for _ in range(2000)]
    old, new = ([sum(dice.random() < rate for _ in range(20)) for rate in rates] for _ in range(2))
    baseline = scored(old, n=20)
    started = time.thread_time()
    assert scored(new, n=20, k=8, baseline=baseline).gate == "passed"
    assert time.thread_time() - started < 2
