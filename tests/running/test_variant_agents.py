"""Variants with shared worlds, async agents and a real SDK's model."""

import asyncio
import re

import pytest
from openai import OpenAI
from scripted_model import ScriptedModel
from support.reported_runs import command

from replaybox import Suite, Task, tool


@pytest.mark.parametrize("mode", ["record", "live"])
def test_an_async_agents_tasks_meet_a_fault_in_the_world_that_they_share(project, mode):
    paid = []

    @tool
    async def charge(name):
        await asyncio.sleep(0.002)
        paid.append(name)

    async def agent(trial):
        try:
            await charge(trial.task.id)
        except TimeoutError:
            await charge(trial.task.id)

    tasks = [Task(id, "", lambda outcome: len(outcome["paid"]) == 1) for id in "ab"]
    hooks = {"setup": lambda task: paid.clear(), "snapshot": lambda task: {"paid": paid}}
    suite = Suite("s", agent, tasks, world="shop", cassettes=project.root / "cassettes", **hooks)

    for each in (mode, "replay") if mode == "record" else (mode,):
        result = suite.run(each, trials=3, faults=["timeout", "lost-reply:charge"])
        assert [(variant.passed, variant.failed) for variant in result.variants] == [(6, 0), (6, 0), (0, 6)]


def test_each_model_has_its_own_cost_and_no_fault_strikes_the_model(project):
    ping = tool(lambda: "pong", name="ping_once", always_run=True)

    with ScriptedModel(lambda chat: "hello") as model, OpenAI(base_url=model.openai_url, api_key="none") as client:

        def agent(trial):
            client.chat.completions.create(model=trial.params["model"], messages=[{"role": "user", "content": "hi"}])
            ping()

        suite = Suite("s", agent, [Task("t", "", lambda outcome: True, state={})], params={"model": "gpt-4o"})
        result = suite.run(trials=2, params={"model": ["gpt-4o", "gpt-4o-mini"]}, faults="timeout")

    assert len(model.requests) == 8
    assert [each.failed for each in result.variants] == [0, 2, 0, 2]
    costs = [each.usage.cost for each in result.variants]
    assert costs[0] == costs[1] > costs[2] == costs[3] > 0
    assert result.usage.cost == pytest.approx(sum(costs))
    assert re.search(r"model=gpt-4o-mini +2/2 .* \$0\.0+\d+ .* m?s  passed", command("show", "last"))
