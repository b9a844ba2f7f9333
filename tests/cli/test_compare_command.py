import json
import re
from pathlib import Path

import pytest
from support.scored_runs import scored

from replaybox._reports.comparison import kind_rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "refunds"


@pytest.fixture
def example(project):
    """A copy, so that the live backend's lock and the runs are this test's own."""
    for file in EXAMPLE.glob("*.py"):
        project.write(file.name, file.read_text(encoding="utf-8"))
    return "suite.py", "--cassettes", EXAMPLE.parents[1] / "cassettes"


def test_going_from_the_examples_version_b_to_a_fails_although_the_mean_is_unchanged(project, example):
    project.sandbox("eval", *example, "--json", "b.json", "--label", "B", code=0)
    gated = project.sandbox("eval", *example, "--baseline", "b.json", env={"REFUNDS_PROMPT": "A"}, code=1).stdout
    compared = project.sandbox("compare", "b.json", "last", code=1).stdout
    for output in (gated, compared):
        assert "Pass rate 0.875 -> 0.875" in output
        assert "Changed label: B -> (none)" in output
        assert "Gate failed: pass^8 of the critical tasks dropped from 1 to 0" in output
    back = project.sandbox("compare", "b.json", "b.json", code=0).stdout
    assert "Could go unseen in the critical tasks" in back
    assert "Gate passed: no drop detected." in back


def test_a_kind_that_rose_is_not_said_to_have_dropped_when_one_of_its_tasks_did():
    result = scored([0, 8, 8, 8], baseline=scored([8, 7, 7, 7]))

    [_, (_, _, old, new, _, verdict)] = kind_rows(result.comparison)

    assert (old, new, verdict) == ("0.250", "0.750", "1 task DROPPED")


def test_a_backend_that_fails_at_random_is_named_as_the_environment(project, example):
    only = ("--task", "broken-order", "--task", "final-sale", "-n", 40)
    project.sandbox("eval", "suite.py", "--live", *only, "--out", "live", env={"REFUNDS_FAILURE_RATE": "0.5"}, code=1)
    project.sandbox("eval", *example, *only, code=0)
    output = project.sandbox("compare", "live", "last", code=0).stdout
    assert re.findall(r"(\S+) +the environment .* \d+/40 +40/40\n", output) == ["broken-order"]
    project.sandbox("eval", *example, *only, env={"REFUNDS_PROMPT": "A"}, code=1)
    assert project.sandbox("compare", "live", "last").stdout.count("the model and prompt") == 2


def test_the_exit_code_tells_too_few_trials_from_an_unfit_baseline(project):
    for name, result in {"three": scored([3], n=3), "eight": scored([8]), "other": scored([8], suite="x")}.items():
        project.write(f"{name}.json", result.model_dump_json())
    assert "too small to detect" in project.sandbox("compare", "three.json", "three.json", code=3).stdout
    assert "another suite" in project.sandbox("compare", "other.json", "eight.json", code=2).stderr
    assert "pass -k 3" in project.sandbox("compare", "three.json", "eight.json", code=2).stderr
    project.sandbox("compare", "three.json", "eight.json", "-k", 3, "--json", "out.json", code=0)
    assert json.loads((project.root / "out.json").read_text())["comparison"]["k"] == 3


def test_the_command_that_finishes_a_run_keeps_its_baseline(project, example):
    project.sandbox("eval", "suite.py", "--record", "--json", "b.json", code=0)
    env = {"REFUNDS_PROMPT": "A"}
    output = project.sandbox("eval", "suite.py", "--baseline", "b.json", "--no-simulators", env=env).stdout
    offered = re.search(r"sandbox (eval .*--resume.*)", output)[1]
    assert offered == "eval suite.py --resume last --record --baseline b.json"
    assert "critical tasks dropped" in project.sandbox(*offered.split(), env=env, code=1).stdout


def test_a_pass_says_how_many_tasks_it_could_not_compare():
    result = scored([8, 8], critical=[0], baseline=scored([8, 8, 8]))
    assert result.gate_reason == "no drop detected (tasks not compared: 1 added and 1 removed)"


def test_json_that_is_nested_too_deeply_is_no_run(project):
    assert "does not hold" in project.sandbox("compare", project.write("deep.json", "[" * 99_999), "x", code=2).stderr
