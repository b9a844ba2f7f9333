"""Disk and memory for a growing state, beside what whole copies would take, and the cost of many secrets."""

import sys
import tempfile
import time
from pathlib import Path

from workloads import SANDBOX, process, word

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


def growing(writes, folder):
    Path(folder, "growing.py").write_text(GROWING)
    Path(folder, "c.jsonl").unlink(missing_ok=True)
    return {
        mode: process(sys.executable, "growing.py", mode, cwd=folder, WRITES=writes) for mode in ("record", "replay")
    }


def with_a_growing_state(folder):
    idle = growing(1, folder)
    for writes in (500, 5000):
        found = growing(writes, folder)
        whole = sum(len(f'"item {item}",') * (writes - item) for item in range(writes)) / 1e6
        yield f"MB on disk, {writes:,} writes", megabytes(Path(folder, "c.jsonl")), "whole snapshots", whole
        for mode, (_, peak) in found.items():
            yield f"peak MB to {mode} {writes:,} writes", peak, "1 write", idle[mode][1]


def with_a_large_state(folder):
    from replaybox._runs.store import Run

    Path(folder, "suite.py").write_text(SUITE)
    process(SANDBOX, "record", ".", "--out", "run", cwd=folder)
    run = Path(folder, "run")
    whole = sum(map(len, Run.open(run).lines())) / 1e6
    yield "MB on disk, a run of 97 trials", megabytes(*run.glob("*.jsonl")), "whole states", whole


def passwords(count, folder):
    users = tool(lambda: [{"password": f"{word()}-{number}"} for number in range(count)], name="users", read_only=True)
    start = time.process_time()
    with Sandbox(Path(folder, f"{count}.jsonl"), mode="record"):
        users()
    return time.process_time() - start


def measure():
    with tempfile.TemporaryDirectory() as folder:
        yield from with_a_growing_state(folder)
        yield from with_a_large_state(folder)
        passwords(1, folder)
        yield "record 1,000 password fields", passwords(1000, folder), "100", passwords(100, folder)
