"""Time the check of 10,000 recorded calls over a 5 MB state, and trials whose simulators read and write that state.

    python benchmarks/simulator_scale.py

Exits 1 if the check takes more than ten seconds, or if a trial that only reads takes as long as one copy of the state.
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from replaybox import Suite, Task, tool

ORDERS, READS, WRITES, TRIALS = 27_000, 9_990, 10, 20
backend = {}


def setup(task):
    details = {"status": "paid", "note": "x" * 100, "items": [{"sku": "K1", "count": 2}]}
    backend["orders"] = {f"A{number}": {"id": f"A{number}", "total": number, **details} for number in range(ORDERS)}


def mark_refunded(state, order_id):
    state["orders"][order_id]["status"] = "refunded"


@tool(read_only=True, simulate=lambda state, order_id: state["orders"][order_id])
def get_order(order_id):
    return backend["orders"][order_id]


@tool(simulate=mark_refunded)
def refund(order_id):
    mark_refunded(backend, order_id)


def recorded(trial):
    for number in range(READS):
        get_order(f"A{number}")
        if number % (READS // WRITES) == 0:
            refund(f"A{number}")


def run(agent, mode, trials):
    """The processor seconds that the run took, and the median of those that its agent did."""
    suite = Suite(
        "scale",
        agent,
        [Task("t", "Go.", lambda outcome: True)],
        setup=setup,
        snapshot=lambda task: backend,
        max_calls=None,
    )
    suite.root, start = Path.cwd(), time.process_time()
    result = suite.run(mode, trials=trials, jobs=1)
    seconds = time.process_time() - start
    assert result.passed == trials, result.tasks
    with Path(result.run, "trials.jsonl").open() as lines:
        return seconds, median(json.loads(line).get("seconds", 0) for line in lines)


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run(recorded, "record", 1)
        text, start = json.dumps(backend), time.perf_counter()
        json.loads(text)
        copying = time.perf_counter() - start
        print(f"The state is {len(text) / 1e6:.1f} MB, and one copy of it takes {copying * 1000:.0f} ms.")
        checking, _ = run(lambda trial: None, "replay", 1)
        print(f"Loading and checking {READS:,} reads and {WRITES} writes: {checking:.1f} s of processor time")
        _, reading = run(lambda trial: get_order(f"A{READS + trial.index}"), "replay", TRIALS)
        print(f"A trial with one simulated read: {reading * 1000:.1f} ms")
        _, writing = run(lambda trial: refund(f"A{READS + trial.index}"), "replay", 3)
        print(f"A trial with one simulated write: {writing * 1000:.0f} ms")
    sys.exit(checking > 10 or reading >= copying)


if __name__ == "__main__":
    main()
