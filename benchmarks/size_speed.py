"""Disk and memory for a growing state, beside what whole copies would take, and the cost of many secrets."""

import os
import sys
import time
from pathlib import Path

from workloads import LINEAR, SANDBOX, Row, process, word

from replaybox import Sandbox, tool

GROWING = """
import os, sys
from replaybox import Sandbox, tool

cart = []

@tool
def add(item):
    cart.append(f"item {item}")

with Sandbox("c.jsonl", mode=sys.argv[1], setup=cart.clear, snapshot=lambda: {"cart": cart}) as sandbox:
    for item in range(int(os.environ["WRITES"])):
        add(item)
assert len(sandbox.outcome["cart"]) == int(os.environ["WRITES"])
"""
SUITE = """
from replaybox import Suite, Task, tool

STOCK = {f"sku-{number}": {"name": f"item {number}", "left": 5} for number in range(1500)}
stock = {}

@tool
def sell(sku):
    stock[sku] = stock[sku] | {"left": 4}

tasks = [Task(f"t{number}", f"sku-{number}", lambda outcome: bool(outcome.changes)) for number in range(97)]
suite = Suite("shop", lambda trial: sell(trial.prompt), tasks, setup=lambda task: stock.update(STOCK),
              snapshot=lambda task: stock)
"""


def megabytes(*paths):
    return sum(path.stat().st_size for path in paths) / 1e6


def growing(writes, python=sys.executable):
    """The peak memory of each mode."""
    Path("growing.py").write_text(GROWING)
    Path("c.jsonl").unlink(missing_ok=True)
    return {mode: process(python, "-B", "growing.py", mode, WRITES=writes)[1] for mode in ("record", "replay")}


def growing_state():
    for writes in (500, 5000):
        peaks = growing(writes)
        size, whole = megabytes(Path("c.jsonl")), sum(len(f'"item {n}",') * (writes - n) for n in range(writes)) / 1e6
        target = 10 if writes == 5000 else None
        yield Row(f"The cassette of {writes:,} writes to a growing state", size, "Whole snapshots", whole, target, "MB")
    others = [("One write", growing(1), None)]
    if released := os.environ.get("RELEASED_PYTHON"):
        others.append(("The first release", growing(5000, released), 10))
    for other, theirs, target in others:
        for mode, peak in peaks.items():
            yield Row(f"Peak memory to {mode} 5,000 writes", peak, other, theirs[mode], target, "MB")


def large_state():
    from replaybox._runs.store import Run

    Path("suite.py").write_text(SUITE)
    process(SANDBOX, "record", ".", "--out", "run")
    size, whole = megabytes(*Path("run").glob("*.jsonl")), sum(map(len, Run.open(Path("run")).lines())) / 1e6
    yield Row("A run of 97 trials over a state of 60 KB", size, "Whole states", whole, 10, "MB")


def passwords():
    """The digests are slow on purpose, so cores are all that can shorten the wait."""

    def recording(count):
        users = tool(lambda: [{"password": f"{word()}-{n}"} for n in range(count)], name="users", read_only=True)
        cpu, wall = time.process_time(), time.perf_counter()
        with Sandbox(f"{count}.jsonl", mode="record"):
            users()
        return time.process_time() - cpu, time.perf_counter() - wall

    recording(1)
    (few, _), (many, waited) = recording(100), recording(1000)
    yield Row("Record 1,000 password fields", many, "10 times 100", 10 * few, LINEAR)
    yield Row(f"The wall time of that, on {os.process_cpu_count()} cores", waited, "Its CPU time", many)
