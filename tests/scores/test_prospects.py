"""A verdict that is called settled is the one that every ending of the remaining trials gives."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from replaybox._scores.metrics import Tally
from replaybox._scores.prospects import OpenTally, prospect
from replaybox._scores.scoring import score

KINDS = ("critical", "regression", "regression", "capability")


def tallies(kinds, n, outcomes):
    return [
        Tally(f"t{at}", kind, n, own.count("passed"), own.count("failed"))
        for at, (kind, own) in enumerate(zip(kinds, outcomes, strict=True))
    ]


def draw(dice, tasks, n, rates, doubt):
    weights = [(rate, 1 - rate, doubt) for rate in dice.choices(rates, k=tasks)]
    return [dice.choices(("passed", "failed", "unresolved"), each, k=n) for each in weights]


def ended(dice, task):
    passed = dice.choice([0, task.to_come, dice.randint(0, task.to_come)])
    failed = dice.choice([task.to_come - passed, dice.randint(0, task.to_come - passed)])
    return replace(task.tally, passed=task.tally.passed + passed, failed=task.tally.failed + failed)


@pytest.mark.parametrize("gate", ["default", "minimum", "baseline", "both"])
def test_a_settled_verdict_is_the_full_runs_whatever_the_remaining_trials_do(gate):
    dice, stops = random.Random(gate), Counter()
    for _ in range(50):
        count, n = dice.randint(1, 8), dice.choice([3, 6, 8, 10])
        kinds, k = dice.choices(KINDS, k=count), dice.choice([1, 2, n])
        minimum = dice.choice([0.1, 0.5, 0.9]) if gate in ("minimum", "both") else None
        old = score("s", "replay", tallies(kinds, n, draw(dice, count, n, [1, 1, 0.8], dice.choice([0, 0.02]))), k=k)
        baseline = old if gate in ("baseline", "both") else None
        outcomes = draw(dice, count, n, dice.choice([[1], [1, 0.9], [0.6], [1, 1, 0]]), dice.choice([0, 0, 0.1]))

        scored = partial(score, "s", "replay", k=k, min_pass_k=minimum, baseline=baseline)
        for done in range(count * n):
            seen = [own[: (done + count - 1 - at) // count] for at, own in enumerate(outcomes)]
            tasks = [OpenTally(tally, n - len(own)) for tally, own in zip(tallies(kinds, n, seen), seen, strict=True)]
            if (found := prospect(tasks, k, minimum, baseline)).is_settled:
                endings = [[ended(dice, task) for task in tasks] for _ in range(4)]
                as_stopped = [task.tally for task in tasks]
                assert {scored(each).gate for each in (as_stopped, tallies(kinds, n, outcomes), *endings)} == {
                    found.best
                }
                stops[found.best] += 1
                break

    assert stops["failed"] >= 5 and stops["passed"] >= 2


def test_a_collapse_against_a_baseline_is_seen_before_each_task_has_run_once():
    baseline = score("s", "replay", tallies(["regression"] * 16, 8, [["passed"] * 8] * 16))

    def after(failures):
        counts = tallies(["regression"] * 16, 8, [["failed"] * (at < failures) for at in range(16)])
        return prospect([OpenTally(each, 8 - each.failed) for each in counts], 8, None, baseline)

    assert [after(5), after(6)] == [("failed", "passed"), ("failed", "failed")]
