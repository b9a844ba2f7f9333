"""The commands, their options and the pytest plugin as whole processes, at a usual size and at ten times that."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from workloads import SANDBOX, Row, process

SUITE = """
import os
from replaybox import Suite, Task, tool

TASKS, STATE, ANSWER, DEPTH = (int(os.environ[name]) for name in ("TASKS", "STATE", "ANSWER", "DEPTH"))
cart = []

def rows(size):
    return [{"id": number, "name": f"item {number}", "tags": ["a", "b"]} for number in range(size // 50)]

@tool(read_only=True, simulate=lambda state, page: rows(ANSWER))
def search(page):
    return rows(ANSWER)

@tool(ignore="note")
def add(item, note):
    cart.append(item)
    return {"size": len(cart), "note": note}

def agent(trial):
    if trial.params["model"] == "reader":
        return search(trial.index % 4)
    search(0)
    for item in range(DEPTH):
        add(item, f"wording {trial.index} of {item}")
    search(trial.index % 4)

def filled(outcome):
    return outcome["size"] == DEPTH

suite = Suite("shop", agent, [Task(f"t{number}", "", filled, kind="capability") for number in range(TASKS)],
              setup=lambda task: cart.clear(), snapshot=lambda task: {"size": len(cart), "stock": rows(STATE)},
              params={"model": "small"}, max_calls=None)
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
    "`init`": "init new",
    "`record`": "record .",
    "`check`": "check .",
    "`eval`, with simulated reads": "eval . --out simulated",
    "`eval --no-simulators`, with misses": "eval . --no-simulators --out run",
    "`eval --stop-early`": "eval . --stop-early --min-pass-k 0.5",
    "`eval --max-cost`": "eval . --max-cost 5",
    "`eval --param`, two values, `-n 4`": "eval . -n 4 --param model=small --param model=large --out variants",
    "`eval --fault timeout -n 4`": "eval . -n 4 --fault timeout",
    "`eval --resume -n 16`": "eval . --resume simulated -n 16",
    "`eval --record-reads`": "eval . --record-reads --param model=reader --cassettes reads",
    "`confirm --sample 50`": "confirm simulated --sample 50",
    "`eval --resume --record`": "eval . --resume run --record",
    "`confirm`": "confirm run",
    "`show`": "show run",
    "`report` in all five formats": "report run --html r.html --json r.json --markdown r.md --junit r.xml --csv r.csv",
    "`report` of two variants": "report variants",
    "`compare`": "compare run simulated",
    "`regrade`": "regrade run --out regraded",
    "`verify`": "verify .",
    "`prune`": "prune . --run run --write",
}
"""In this order, each finds the runs and cassettes that it needs."""


def timed(steps, sizes):
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "suite.py").write_text(SUITE)
        for step in steps:
            # Misses and faults leave trials unresolved, which is exit code 3 under a gate.
            seconds[step] = process(SANDBOX, *STEPS[step].split(), cwd=folder, exit_codes=(0, 3), **USUAL | sizes)[0]
    return seconds


def at_two_sizes(name, size, large, steps=STEPS, **others):
    """Both sizes pay for start-up, so a step that takes ten times as long is well past linear."""
    little, big = (timed(steps, others | {size: each}) for each in (large // 10, large))
    for step in steps:
        yield Row(f"{step}: {name}", big[step], "A tenth of that", little[step], 0.1)


many_tasks = partial(at_two_sizes, "200 tasks", "TASKS", 200)
long_trials = partial(at_two_sizes, "1,000 writes a trial", "DEPTH", 1000, TASKS=1)
large_states = partial(at_two_sizes, "a state of 2 MB", "STATE", 2_000_000, TASKS=1)
large_answers = partial(
    at_two_sizes,
    "answers of 20 MB around writes with an ignored argument",
    "ANSWER",
    20_000_000,
    ["`record`", "`eval --no-simulators`, with misses"],
    TASKS=1,
)


def plugin():
    def replaying(tests):
        command = sys.executable, "-m", "pytest", "-q", "-p", "replaybox"
        env = {"TASKS": tests, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        process(*command, "--sandbox-mode=record", **env)
        return process(*command, **env)[0]

    Path("test_double.py").write_text(TESTS)
    few = replaying(20)
    yield Row("pytest: 200 tests of 8 trials", replaying(200), "20 tests", few, 0.1)
