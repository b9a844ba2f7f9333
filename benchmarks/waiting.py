"""Measure how long recording and `--live` take beside replay, when the model is slow and the backend is shared.

`speed.py` runs these. Each figure is wall time, unless its row says otherwise. Run it on an idle machine.
"""

import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

from workloads import LINEAR, Row

from replaybox import Suite, Task, tool

THINKING = 0.3
WITHIN_HALF_AGAIN = 1 / 1.5


class Shop:
    """A backend that takes the given seconds to reset and to read."""

    def __init__(self, setup_seconds, read_seconds):
        self.refunds = []

        @tool(read_only=True)
        def search(words):
            time.sleep(read_seconds)
            return {"words": words, "refunds": list(self.refunds)}

        @tool
        def refund(order):
            self.refunds.append(order)
            return {"refunds": list(self.refunds)}

        def setup(task):
            time.sleep(setup_seconds)
            self.refunds.clear()

        self.search, self.refund = search, refund
        self.hooks = {"setup": setup, "snapshot": lambda task: {"refunds": list(self.refunds)}}


@contextmanager
def own_project():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield Path(folder)


def seconds(suite, mode, trials, jobs, clock=time.perf_counter):
    started = clock()
    result = suite.run(mode, trials=trials, jobs=jobs)
    assert result.passed == trials * len(suite.tasks), [task.reason for task in result.tasks]
    return clock() - started


def four_turns(folder, shop, *, new_write):
    """Each trial makes a read of its own, and then a write. The first trial is recorded already."""

    def agent(trial):
        order = trial.index if new_write else 0
        time.sleep(THINKING)
        before = shop.search(f"words {trial.index}")["refunds"]
        time.sleep(THINKING)
        after = shop.refund(order)["refunds"]
        time.sleep(2 * THINKING)
        return (before, after) == ([], [order])

    suite = Suite("s", agent, [Task("t", "", lambda outcome: outcome.output)], cassettes=folder, **shop.hooks)
    suite.root = folder  # Suites of one project take turns on its backend, and parts of this file run side by side.
    suite.run("record", trials=1)
    return suite


def turns():
    for name, shop, new_write in [
        ("a new read and a known write", (0, 0), False),
        ("the same, with reads of 100 ms", (0, 0.1), False),
        ("a new write, and a `setup` of 20 ms", (0.02, 0), True),
    ]:
        for trials in (4, 16):
            with own_project() as folder:
                suite = four_turns(folder, Shop(*shop), new_write=new_write)
                recording, replay = (seconds(suite, mode, trials, trials) for mode in ("record", "replay"))
                yield Row(f"`--record`, {trials} trials: {name}", recording, "Replay", replay, WITHIN_HALF_AGAIN)
                if trials == 16 and not any(shop):
                    live = seconds(suite, "live", trials, trials)
                    yield Row(f"`--live`, {trials} trials: {name}", live, "Replay", replay)


def slow():
    """With one job, each trial holds the backend from its `setup` to its end."""
    times = {}
    for jobs in (4, 1):
        with own_project() as folder:
            suite = four_turns(folder, Shop(5, 0), new_write=True)
            times[jobs] = [seconds(suite, mode, 4, jobs) for mode in ("record", "live")]
    for mode, together, alone in zip(("record", "live"), times[4], times[1], strict=True):
        yield Row(f"`--{mode}`, 4 trials: a new write, and a `setup` of 5 s", together, "`-j 1`", alone, 0.95)


def tasks():
    def each_of(count):
        shop = Shop(0, 0)
        save = tool(lambda order: order, name="save")
        with own_project() as folder:
            many = [Task(f"task-{number}", "", lambda outcome: True) for number in range(count)]
            suite = Suite("s", lambda trial: (shop.search("all"), save(trial.task.id)), many, cassettes=folder)
            return seconds(suite, "record", 1, 8, time.process_time) / count * 1000

    each_of(20)
    small = each_of(200)
    yield Row("CPU time to record 1,000 tasks with no `setup`", each_of(1000), "5 times 200 tasks", small, LINEAR)
