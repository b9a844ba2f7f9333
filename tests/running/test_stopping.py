"""Budgets, stopping early and adding trials."""

import json
import random
from pathlib import Path

import pytest
from scripted_model import Reply, ScriptedModel
from support.model_clients import HELLO, gpt

from replaybox import SandboxError, Suite, Task, graders
from replaybox._runs.folders import find_run

pytestmark = pytest.mark.usefixtures("project")
SUITE = """
    from replaybox import Suite, Task

    def agent(trial):
        return not (trial.params["prompt"] == "new" and trial.prompt == "b")

    tasks = [Task(id, id, [lambda outcome: outcome.output], state={}) for id in "abcd"]
    suite = Suite("s", agent, tasks, params={"prompt": "old"})
"""


def suite_of(agent, ids="abc", grader=lambda outcome: outcome.output, kinds=None, **options):
    tasks = [Task(id, id, [grader], state={}, kind=(kinds or {}).get(id, "regression")) for id in ids]
    suite = Suite("s", agent, tasks, **options)
    suite.root = Path.cwd()
    return suite


def noting(order, failing=()):
    def agent(trial):
        order.append(f"{trial.prompt}{trial.index}")
        return order[-1] not in failing

    return agent


def test_each_task_runs_once_before_any_twice_and_the_rest_is_left_for_resume():
    order = []
    suite = suite_of(noting(order, ["b1"]))

    stopped = suite.run(trials=4, jobs=1, stop_early=True)

    assert order == ["a0", "b0", "c0", "a1", "b1"]
    assert (stopped.gate, stopped.n, stopped.unresolved) == ("failed", 12, 7)
    assert (stopped.pass_rate.low, stopped.pass_rate.high) == pytest.approx((4 / 12, 11 / 12))
    assert "stopped early" in stopped.gate_reason
    finished = suite.run(resume="last")
    assert (finished.passed, finished.failed, len(order)) == (11, 1, 12)


def test_the_task_that_failed_last_time_goes_first_also_after_a_run_that_left_it_out():
    suite_of(noting([], ["c2"])).run(trials=3)
    suite_of(noting([])).run(trials=1, tasks="a")
    order = []

    suite_of(noting(order, ["c0"])).run(trials=3, jobs=1, stop_early=True)

    assert order == ["c0"]


def test_a_pass_waits_for_every_trial_that_gates_and_for_no_other():
    order = []

    result = suite_of(noting(order), "ab", kinds={"a": "capability"}).run(trials=3, jobs=1, stop_early=True)

    assert (order, result.gate) == (["b0", "a0", "b1", "b2"], "passed")


@pytest.mark.parametrize("gate", [{}, {"min_pass_k": 0.5, "k": 2}, {"baseline": "old"}], ids=str)
def test_the_verdict_is_always_the_full_runs(gate):
    suite_of(lambda trial: True, "abcd").run(out="old")
    saved, verdicts = 0, set()
    for seed, rate in enumerate([1, 0.97, 0.9, 0.8, 0.6, 0.3] * 2):

        def agent(trial, seed=seed, rate=rate):
            return random.Random(f"{seed} {trial.seed}").random() < rate

        stopped, full = (suite_of(agent, "abcd").run(stop_early=each, **gate) for each in (True, False))
        assert stopped.gate == full.gate
        assert stopped.pass_rate.low <= full.pass_rate.low <= stopped.pass_rate.high
        saved, verdicts = saved + stopped.unresolved, verdicts | {full.gate}

    assert saved > 32 and verdicts == {"passed", "failed"}


def test_workers_stop_at_the_worst_variant_and_trials_can_be_added_to_all(project):
    project.write("suite.py", SUITE)
    variants = ["--param", "prompt=old", "--param", "prompt=new", "--json", "s.json"]

    def counts():
        return [(each["n"], each["unresolved"]) for each in json.loads(Path("s.json").read_text())["variants"]]

    output = project.sandbox("eval", "suite.py", "--stop-early", "--workers", 1, *variants, code=1).stdout

    assert counts() == [(32, 30), (32, 30)]
    assert "--resume last" in output
    assert (
        "second look"
        in project.sandbox("eval", "suite.py", "--resume", "last", "-n", "10", "--json", "s.json", code=1).stdout
    )
    assert counts() == [(40, 0), (40, 0)]


def test_shards_stop_and_grow_by_themselves_and_merge(project):
    project.write("suite.py", SUITE)
    suite = suite_of(lambda trial: trial.prompt != "b", "abcd")
    shards = [suite.run(shard=(at, 2), out=f"s{at}", stop_early=True, jobs=1) for at in (1, 2)]
    assert [(each.gate, each.unresolved) for each in shards] == [("passed", 0), ("failed", 15)]

    for at in (1, 2):
        suite.run(resume=f"s{at}", trials=9)

    assert "second look" in project.sandbox("merge", "s1", "s2", "--json", "m.json", code=1).stdout
    assert [json.loads(Path("m.json").read_text())[name] for name in ("n", "passed", "unresolved")] == [36, 27, 0]


def test_a_fault_must_have_struck_before_the_run_stops():
    with pytest.raises(SandboxError, match="struck in none of 6 trials"):
        suite_of(lambda trial: False).run(trials=2, jobs=1, faults="timeout", stop_early=True)


@pytest.fixture
def model():
    reply = Reply("<verdict>pass</verdict>", input_tokens=0, output_tokens=100_000)  # $1 from gpt-4o.
    with ScriptedModel(lambda chat: reply) as model:
        yield model


def paying(model, name="gpt-4o"):
    client = gpt(model)
    return lambda trial: bool(client.chat.completions.create(model=name, messages=HELLO))


def test_no_trial_starts_once_the_agent_and_the_judges_have_spent_the_budget(model):
    judge = graders.judge("It greets.", graders.openai_model(gpt(model), "gpt-4o"))
    suite = suite_of(paying(model), grader=judge, params={"prompt": "a"})

    result = suite.run(trials=2, jobs=1, max_cost=5, params={"prompt": ["a", "b"]})

    assert (result.usage.cost, result.usage.judge_cost, len(model.requests)) == (3, 3, 6)
    assert (result.exit_code, [each.passed for each in result.variants]) == (3, [2, 1])
    assert "--max-cost of $5 was reached" in result.gate_reason
    assert suite.run(resume="last", jobs=1, max_cost=2).usage.trials == 4
    assert "stopped" not in suite.run(resume="last", jobs=1, max_cost=16).gate_reason


def test_a_model_with_no_price_does_not_spend_without_limit(model):
    result = suite_of(paying(model, "our-own")).run(jobs=1, max_cost=5)

    assert (len(model.requests), result.exit_code) == (1, 3)
    assert "no price for our-own" in result.gate_reason


@pytest.mark.parametrize("budget", [0, -1, float("nan")])
def test_a_budget_is_more_than_nothing(budget):
    with pytest.raises(SandboxError, match="max_cost"):
        suite_of(noting([])).run(max_cost=budget)


def test_added_trials_keep_the_first_ones_and_are_marked_as_a_second_look():
    order = []
    suite = suite_of(noting(order), "ab")
    baseline = suite.run(trials=8)
    suite.run(trials=8)
    order.clear()

    result = suite.run(resume="last", trials=10, baseline=baseline)

    assert sorted(order) == ["a8", "a9", "b8", "b9"]
    assert (result.n, result.passed, result.k, result.provenance["looks"]) == (20, 20, 8, "2")
    assert "a second look" in result.gate_reason and "false alarms may reach 10%" in result.gate_reason
    assert suite.run(resume="last", trials=10).provenance["looks"] == "2"
    with pytest.raises(SandboxError, match="-n 4 is fewer than the 10 trials"):
        suite.run(resume="last", trials=4)
    assert find_run("last").score().n == 20


def test_workers_keep_to_the_budget_and_a_regrade_prices_its_own_judges(project, model):
    project.write(
        "suite.py",
        f"""
        import json, os, urllib.request
        from replaybox import Suite, Task

        def ask(_):
            body = json.dumps({{"model": os.environ["MODEL"], "messages": {HELLO}}}).encode()
            return bool(urllib.request.urlopen("{model.openai_url}/chat/completions", body).read())

        suite = Suite("s", ask, [Task("t", "Hi", [ask], state={{}})])
        """,
    )

    project.sandbox("eval", "suite.py", "--workers", 1, "--max-cost", 3, env={"MODEL": "gpt-4o"}, code=3)

    assert len(model.requests) == 4
    output = project.sandbox("regrade", "last", "--html", "r.html", env={"MODEL": "gpt-4o-mini"}, code=3).stdout
    for report in (output, Path("r.html").read_text()):
        assert "agent $2.00 ($1.00 a trial), judges $0.120" in report
    assert "agent $1.00, judges $0.0600" in project.sandbox("show", "last", "t", 0, code=0).stdout
