"""A run holds each large state and answer once, and every command sees whole trials."""

import json

import pytest

SUITE = """
from replaybox import Suite, Task, tool

STOCK = {f"sku-{number}": {"name": f"item {number}", "left": 5} for number in range(300)}
stock = {}

@tool(read_only=True)
def manual():
    return "Descale monthly, and sign in with plum-Tree-4471. " * 100

@tool
def sell(sku, password=None):
    stock[sku] = stock[sku] | {"left": 4}

def agent(trial):
    manual()
    sell(trial.prompt, "plum-Tree-4471" if trial.prompt == "sku-9" else None)

def sold(outcome):
    return [sku for sku, item in outcome.items() if item["left"] == 4] == [outcome.task.prompt] and len(outcome) == 300

tasks = [Task(f"t{number}", f"sku-{number}", sold) for number in range(10)]
suite = Suite("shop", agent, tasks, setup=lambda task: stock.update(STOCK), snapshot=lambda task: stock)
"""


@pytest.fixture
def run(project):
    project.write("suite.py", SUITE)
    project.sandbox("record", ".", "--out", "run", "-j", 1, code=0)
    return project.root / "run"


def stored(run):
    return "".join(path.read_text() for path in run.glob("*.jsonl"))


def test_each_large_value_is_stored_once_with_no_late_secret_and_grades_as_before(project, run):
    assert (stored(run).count("item 299"), stored(run).count("Descale")) == (1, 100)
    assert "plum-Tree" not in stored(run)
    project.sandbox("regrade", "run", "--out", "again", "--json", "scores.json", code=0)
    assert json.loads((project.root / "scores.json").read_text())["passed"] == 10
    assert stored(project.root / "again").count("item 299") == 1


def test_a_value_that_a_crash_cut_short_is_stored_again_and_one_that_is_gone_is_named(project, run):
    trials, values = run / "trials.jsonl", run / "values.jsonl"
    trials.write_text("".join(trials.read_text().splitlines(keepends=True)[:-1]))
    values.write_bytes(values.read_bytes()[:-20])
    project.sandbox("eval", ".", "--resume", "run", code=0)
    project.sandbox("regrade", "run", code=0)
    values.unlink()
    assert "Cannot read run/values.jsonl" in project.sandbox("regrade", "run", code=2).stderr
