"""The other commands and the pytest plugin as whole processes, at a usual size and at ten times that."""

import sys
import tempfile
from pathlib import Path

from workloads import SANDBOX, process

SUITE = """
import os
from replaybox import Suite, Task, tool

TASKS, STATE, ANSWER, DEPTH = (int(os.environ[name]) for name in ("TASKS", "STATE", "ANSWER", "DEPTH"))
cart = []

def rows(size):
    return [{"id": number, "name": f"item {number}", "tags": ["a", "b"]} for number in range(size // 50)]

@tool(read_only=True)
def search(page):
    return rows(ANSWER)

@tool(ignore="note")
def add(item, note):
    cart.append(item)
    return {"size": len(cart), "note": note}

def agent(trial):
    search(0)
    for item in range(DEPTH):
        add(item, f"wording {trial.index} of {item}")
    search(trial.index % 4)

def filled(outcome):
    return outcome["size"] == DEPTH

suite = Suite("shop", agent, [Task(f"t{number}", "", filled, kind="capability") for number in range(TASKS)],
              setup=lambda task: cart.clear(), snapshot=lambda task: {"size": len(cart), "stock": rows(STATE)})
"""
TESTS = """
import os, pytest
from replaybox import tool

double = tool(lambda number: number * 2, name="double", read_only=True)

@pytest.mark.parametrize("number", range(int(os.environ["TASKS"])))
@pytest.mark.trials(8)
def test_double(sandbox, number):
    assert double(number) == number * 2
"""
USUAL = {"TASKS": 20, "STATE": 1000, "ANSWER": 1000, "DEPTH": 3}
STEPS = {
    "record": ["record", "."],
    "eval, with misses": ["eval", ".", "--out", "run"],
    "resume, catching up": ["eval", ".", "--resume", "run", "--record"],
    "regrade": ["regrade", "run", "--out", "regraded"],
    "verify": ["verify", "."],
    "prune": ["prune", ".", "--run", "run", "--write"],
}


def timed(steps, **sizes):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "suite.py").write_text(SUITE)
        return {step: process(SANDBOX, *STEPS[step], cwd=folder, **USUAL | sizes)[0] for step in steps}


def plugin(tests):
    command = sys.executable, "-m", "pytest", "-q", "-p", "replaybox"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_double.py").write_text(TESTS)
        env = {"TASKS": tests, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        process(*command, "--sandbox-mode=record", cwd=folder, **env)
        return process(*command, cwd=folder, **env)[0]


def measure():
    few = list(STEPS)[:3]
    for large, small, steps, sizes, tenth in [
        ("200 tasks", "20 tasks", STEPS, {"TASKS": 200}, {}),
        ("2,000 writes a trial", "200", [*few, "verify"], {"TASKS": 1, "DEPTH": 2000}, {"DEPTH": 200}),
        ("a state of 5,000 KB", "500 KB", few, {"TASKS": 1, "STATE": 5_000_000}, {"STATE": 500_000}),
        ("answers of 20,000 KB", "2,000 KB", few, {"TASKS": 1, "ANSWER": 20_000_000}, {"ANSWER": 2_000_000}),
    ]:
        big, little = timed(steps, **sizes), timed(steps, **(sizes | tenth if tenth else {}))
        yield from ((f"{step}: {large}", big[step], small, little[step]) for step in steps)
    yield "pytest: 200 tests of 8 trials", plugin(200), "20 tests", plugin(20)
