import json

import pytest
from support.scored_runs import scored

from replaybox import SandboxError, pass_at_k, pass_hat_k
from replaybox._scores.result_file import read_result

BARE = {
    "suite": "refunds",
    "mode": "replay",
    "k": 8,
    "gate": "failed",
    "pass_rate": {"low": 0.875, "high": 0.875},
    "pass_at_k": {"low": 1.0, "high": 1.0},
    "pass_hat_k": {"low": 0.0, "high": 0.0},
    "tasks": [
        {
            "id": "broken-order",
            "kind": "critical",
            "shape": "flaky",
            "n": 8,
            "passed": 7,
            "failed": 1,
            "unresolved": 0,
            "pass_at_k": {"low": 1.0, "high": 1.0},
            "pass_hat_k": {"low": 0.0, "high": 0.0},
        }
    ],
}


def ends(metric):
    return metric.low, metric.high


def test_two_agents_with_one_pass_rate_differ_in_pass_hat_k():
    flaky, steady = scored([7] * 16), scored([8] * 14 + [0] * 2)
    assert ends(flaky.pass_rate) == ends(steady.pass_rate) == (0.875, 0.875)
    assert (ends(flaky.pass_hat_k), ends(steady.pass_hat_k)) == ((0, 0), (0.875, 0.875))


def test_unresolved_trials_stay_in_n_and_widen_every_metric():
    result = scored([(2, 1)], k=2)
    assert (result.n, result.unresolved, ends(result.pass_rate)) == (8, 5, (2 / 8, 7 / 8))
    assert ends(result.pass_hat_k) == (pass_hat_k(8, 2, 2), pass_hat_k(8, 7, 2))
    assert ends(result.pass_at_k) == (pass_at_k(8, 2, 2), 1)
    worst, best = scored([2], k=2), scored([7], k=2)
    assert result.pass_hat_k_interval == (worst.pass_hat_k_interval[0], best.pass_hat_k_interval[1])


def test_tasks_weigh_the_same_however_many_trials_they_have():
    result = scored([(2, 0, 2), (0, 98, 98)])
    assert (result.k, result.pass_rate.low) == (2, 0.5)


def test_shapes():
    shapes = [task.shape for task in scored([8, 0, 7, (1, 1), (7, 0), (0, 7), (0, 0)]).tasks]
    assert shapes == ["solid", "broken", "flaky", "flaky", "unresolved", "unresolved", "unresolved"]


@pytest.mark.parametrize(
    ("counts", "n", "expected"),
    [([8] * 14 + [0] * 2, 8, [0.62, 0.98]), ([8] * 16, 8, [0.79, 1]), ([20] * 16, 20, [0.91, 1])],
)
def test_even_a_perfect_run_has_an_interval(counts, n, expected):
    assert [round(end, 2) for end in scored(counts, n=n, k=8).pass_hat_k_interval] == expected


def test_each_point_of_the_curve_is_the_score_at_that_k():
    tasks = [(5, 1), 8, 3, (9, 2, 12)]
    result = scored(tasks)
    assert [point.k for point in result.curve] == list(range(1, 9))
    for point in result.curve:
        at_k = scored(tasks, k=point.k)
        assert ends(point.pass_hat_k) == pytest.approx(ends(at_k.pass_hat_k))
        assert ends(point.pass_at_k) == pytest.approx(ends(at_k.pass_at_k))
        assert result.interval_at(point.k) == pytest.approx(at_k.pass_hat_k_interval)


def test_each_kind_has_its_own_totals():
    kinds = scored([8, 0], critical=[8]).kinds
    assert {kind: (totals.tasks, totals.pass_hat_k.low) for kind, totals in kinds.items()} == {
        "critical": (1, 1),
        "regression": (2, 0.5),
    }


def test_k_above_a_tasks_trials_names_the_task():
    with pytest.raises(SandboxError, match="k=8 is more than the n=3 trials of regression-1"):
        scored([8, (3, 0, 3)], k=8)


@pytest.mark.parametrize(
    ("tasks", "code"),
    [
        ({"regression": [8], "critical": [8], "capability": [0, (0, 0)]}, 0),
        ({"capability": [0]}, 0),
        ({"regression": [8, 7]}, 1),
        ({"critical": [7], "regression": [(0, 0)]}, 1),
        ({"regression": [8, (7, 0)]}, 3),
    ],
)
def test_the_default_gate_needs_every_critical_and_regression_trial_to_pass(tasks, code):
    assert scored(**tasks).exit_code == code


@pytest.mark.parametrize(
    ("tasks", "code"),
    [
        ({"regression": [8, 8, 8, 7], "capability": [0] * 9}, 0),
        ({"regression": [8] * 50, "critical": [8, 7]}, 1),
        ({"regression": [8, 7], "critical": [8] * 50}, 1),
        ({"regression": [8, (7, 0)]}, 3),
        ({"regression": [7, (7, 0)]}, 1),
        ({"regression": [8, 8, 8, (0, 0)]}, 0),
    ],
)
def test_a_minimum_judges_critical_and_regression_tasks_apart(tasks, code):
    assert scored(**tasks, min_pass_k=0.75).exit_code == code


@pytest.mark.parametrize("passes", range(1, 11))
@pytest.mark.parametrize("tasks", [3, 7, 10])
def test_a_minimum_that_is_met_exactly_passes(passes, tasks):
    assert scored([passes] * tasks, n=10, k=1, min_pass_k=passes / 10).gate == "passed"


def test_a_value_just_under_the_minimum_is_not_rounded_up_to_it():
    assert "is 0.899, below 0.9" in scored([899], n=1000, k=1, min_pass_k=0.9).gate_reason


@pytest.mark.parametrize("minimum", [90, -0.1, float("nan")])
def test_a_minimum_that_pass_hat_k_cannot_have_is_an_error(minimum):
    with pytest.raises(SandboxError, match="between 0 and 1"):
        scored([8], min_pass_k=minimum)


def test_a_result_reads_back_as_it_was_written(tmp_path):
    result = scored([8, (3, 2)], critical=[0], label="v2", provenance={"model": "m"}, baseline=scored([8, 8]))
    (tmp_path / "run.json").write_text(result.model_dump_json())
    assert read_result(tmp_path / "run.json") == result


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_only_the_documented_keys_loads(tmp_path, encoding):
    (tmp_path / "run.json").write_text(json.dumps(BARE), encoding=encoding)
    result = read_result(tmp_path / "run.json")
    assert (result.exit_code, result.tasks[0].pass_rate.low, len(result.curve)) == (1, 0.875, 8)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1 is not valid JSON"),
        (json.dumps(BARE, indent=1)[:60], "line 5 is not valid JSON"),
        ("[]", "expected a JSON object"),
        ("{}", "suite: Field required"),
        (json.dumps(BARE | {"tasks": []}), "tasks: List should have at least 1"),
        (json.dumps(BARE | {"tasks": BARE["tasks"] * 2}), "broken-order 2 times"),
        (json.dumps(BARE | {"k": 9}), "k=9 is more than the n=8"),
        (json.dumps(BARE).replace('"passed": 7', '"passed": 8'), "add up to 9"),
        (json.dumps(BARE).replace('"failed": 1', '"failed": -1'), "tasks.0.failed"),
        (json.dumps(BARE).replace("critical", "vital"), "tasks.0.kind"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SandboxError, match=rf"run\.json.*{cause}"):
        read_result(tmp_path / "run.json")
