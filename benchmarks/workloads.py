"""The inputs and the stopwatches that the speed benchmarks share. Inputs are drawn afresh for each run."""

import gc
import json
import os
import random
import string
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

SANDBOX = Path(sys.executable).with_name("sandbox")
SHAPES = ("flat", "nested")
LINEAR = 0.9
"""The target for a large input beside as many small ones as make it up. A tenth is left for noise."""


class Row(NamedTuple):
    """A figure of ours, and the one from the same run that it is set beside."""

    name: str
    ours: float
    beside: str
    theirs: float
    target: float | None = None
    """The least that their figure may be, as a multiple of ours."""
    unit: str = "s"


def word():
    return "".join(random.choices(string.ascii_lowercase, k=random.randint(3, 9)))


def answer(shape):
    """About 1 KB of JSON: one long text, or an order with many small fields."""
    if shape == "flat":
        return {"id": word(), "text": " ".join(word() for _ in range(200))[:1000]}
    order = {"id": word(), "customer": {"name": word(), "vip": random.random() < 0.5}, "items": []}
    while len(json.dumps(order)) < 1000:
        price = round(random.uniform(1, 99), 2)
        order["items"].append({"sku": word(), "count": random.randint(1, 9), "price": price, "tags": [word(), word()]})
    return order


def cpu_seconds(*functions, rounds=5):
    """The least CPU time of each function. They take turns, so that a busy spell slows all of them alike."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, taken in zip(functions, times, strict=True):
            gc.collect()
            start = time.process_time()
            function()
            taken.append(time.process_time() - start)
    return [min(taken) for taken in times]


def process(*command, cwd=None, exit_codes=(0,), **env):
    """Run a command to its end. Returns its CPU seconds, and its peak memory in MB."""
    environment = os.environ | {name: str(value) for name, value in env.items()}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    child = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in exit_codes:
        raise RuntimeError(f"{command} exited with {child.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def process_seconds(*commands, rounds):
    times = [[process(*command)[0] for command in commands] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]
