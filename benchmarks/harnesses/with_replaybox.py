"""The harness benchmark's job as suites. Tools answer from answers.json in the working folder."""

import atexit
import json
import os
import time
from pathlib import Path

from replaybox import Suite, Task, tool

ANSWERS = json.loads(Path("answers.json").read_text())
TURN = float(os.environ.get("TURN", 0))
LOADED = time.monotonic()
if TURN:
    atexit.register(lambda: Path("wall").write_text(str(time.monotonic() - LOADED)))


@tool(read_only=True)
def get_order(order_id):
    return ANSWERS[order_id]


@tool
def update_order(order_id):
    return ANSWERS[order_id]


TOOLS = [get_order] * 4 + [update_order]


def agent(trial):
    return [use(f"{trial.prompt}-{call}") for call, use in enumerate(TOOLS)][-1]["id"]


def sync_agent(trial):
    for call, use in enumerate(TOOLS):
        time.sleep(TURN)
        order = use(f"{trial.prompt}-{call}")
    time.sleep(TURN)
    return order["id"]


async def async_agent(trial):
    import asyncio

    for call, use in enumerate(TOOLS):
        await asyncio.sleep(TURN)
        order = use(f"{trial.prompt}-{call}")
    await asyncio.sleep(TURN)
    return order["id"]


def correct(outcome):
    return outcome.output == ANSWERS[f"{outcome.task.prompt}-4"]["id"]


tasks = [Task(f"task-{number}", str(number), correct) for number in range(len(ANSWERS) // 5)]
instant = Suite("instant", agent, tasks)
slow_sync = Suite("slow-sync", sync_agent, tasks)
slow_async = Suite("slow-async", async_agent, tasks)
