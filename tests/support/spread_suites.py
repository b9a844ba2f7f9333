"""Suites for the tests of workers, shards and Dask, and ways to read their runs."""

import json
import time

SHOP = """
    import json, os, random, re, signal, subprocess, sys, threading, time
    from pathlib import Path
    from replaybox import Suite, Task, tool

    def scratch(name):
        return Path(os.environ["SCRATCH"], name)

    def first_time(name):
        try:
            scratch(name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def reset(task):
        scratch("balance").write_text("0")

    def state(task):
        return {"balance": int(scratch("balance").read_text())}

    @tool(read_only=True)
    def balance():
        return state(None)["balance"]

    @tool
    def deposit(amount):
        total = balance() + amount
        time.sleep(0.002)
        scratch("balance").write_text(str(total))
        return total
"""
SEEDED = """
    def agent(trial):
        dice = random.Random(trial.seed)
        for _ in range(2):
            deposit(dice.randint(1, 3))
        return balance()

    def enough(outcome):
        return outcome["balance"] > 2, f"only {outcome['balance']}"

    tasks = [Task(f"save-{number}", "Save.", [enough]) for number in range(5)]
    suite = Suite("bank", agent, tasks, setup=reset, snapshot=state)
"""


def trials(folder):
    """Each stored line, in the order of task and index, without what differs from run to run."""
    lines = [json.loads(line) for line in (folder / "trials.jsonl").read_text().splitlines()]
    for line in lines:
        line.pop("seconds", None)
    return sorted(lines, key=lambda line: (line["task"], line["index"]))


def scores(folder):
    """Without what differs between any two runs."""

    def comparable(fields):
        return {name: value for name, value in fields.items() if name not in ("run", "seconds")}

    return json.loads((folder / "result.json").read_text(), object_hook=comparable)


def wait_until(condition, seconds=90):
    give_up_at = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up_at
        time.sleep(0.02)
    return found


def is_alive(pid):
    import psutil

    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


ASKING = """
    import urllib.request

    def ask(text):
        body = json.dumps({"model": "scripted", "messages": [{"role": "user", "content": text}]}).encode()
        url = scratch("model").read_text() + "/chat/completions"
        with urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"})) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]
"""
