"""MCP servers underneath agent frameworks. Only the model is scripted."""

import asyncio
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from scripted_model import Call, ScriptedModel, steps
from support.mcp_shop import Shop, events, over_stdio
from support.releases import needs

from replaybox import CassetteMiss, Sandbox, Suite, Task, graders
from replaybox._cli.group import sandbox

REFUND = steps(Call("get_order", order_id="A100"), Call("refund", order_id="A100"), Call("get_order", order_id="A100"))


def openai_agents(server, model):
    import agents
    from agents.mcp import MCPServerStdio, MCPServerStreamableHttp
    from openai import AsyncOpenAI

    async def run():
        if isinstance(server, str):
            shop = MCPServerStreamableHttp({"url": server})
        else:
            shop = MCPServerStdio(server.model_dump(include={"command", "args", "env"}))
        async with shop, AsyncOpenAI(base_url=model.openai_url, api_key="dummy") as client:
            agent = agents.Agent("a", model=agents.OpenAIChatCompletionsModel("m", client), mcp_servers=[shop])
            config = agents.RunConfig(tracing_disabled=True)
            return (await agents.Runner.run(agent, "Refund A100.", run_config=config)).final_output

    return run


def pydantic_ai(server, model):
    needs("pydantic-ai-slim", "2.30", "mcp 2")
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    transport = server if isinstance(server, str) else StdioTransport(server.command, server.args, server.env)
    provider = OpenAIProvider(base_url=model.openai_url, api_key="dummy")
    agent = Agent(OpenAIChatModel("m", provider=provider), toolsets=[MCPToolset(transport)])

    async def run():
        return (await agent.run("Refund A100.")).output

    return run


async def trial(tape, mode, agent):
    async with Sandbox(tape, mode=mode) as box, asyncio.timeout(60):
        answer = await agent()
    return answer, [call.tool for call in box.outcome.calls]


@pytest.mark.parametrize("framework", [openai_agents, pydantic_ai])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_model_sees_the_same_in_replay_and_a_miss_ends_the_trial(tmp_path, framework, transport):
    log, tape = tmp_path / "log", tmp_path / "tape.jsonl"
    with ScriptedModel(REFUND) as model, Shop(log).over_http() as url:
        server = url if transport == "http" else over_stdio(log)
        recorded = asyncio.run(trial(tape, "record", framework(server, model)))
        assert "refund" in events(log)
        replayed = asyncio.run(trial(tape, "replay", framework(server, model)))
        assert model.requests[:4] == model.requests[4:]

        model.script = steps(Call("refund", order_id="B200"))
        with pytest.raises(CassetteMiss, match="B200"):
            asyncio.run(trial(tape, "replay", framework(server, model)))
        unknown = url + "2" if transport == "http" else over_stdio(log, "us")
        with pytest.raises(CassetteMiss, match="mcp_server"):
            asyncio.run(trial(tape, "replay", framework(unknown, model)))

    assert replayed == recorded
    assert "refunded" in replayed[0] and replayed[1] == ["get_order", "refund", "get_order"]
    assert events(log) == []


def test_a_client_that_is_kept_alive_gives_each_trial_a_server_and_a_whole_cassette(tmp_path):
    log = tmp_path / "log"

    async def record_two_tasks(agent):
        return [await trial(tmp_path / name, "record", agent) for name in ("first.jsonl", "second.jsonl")]

    with ScriptedModel(REFUND) as model:
        first, second = asyncio.run(record_two_tasks(pydantic_ai(over_stdio(log), model)))
        assert events(log).count("start") == 2
        alone = asyncio.run(trial(tmp_path / "second.jsonl", "replay", pydantic_ai(over_stdio(log), model)))

    assert first == second == alone


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_one_agent_object_serves_many_trials_at_once(tmp_path, transport):
    shop = Shop(tmp_path / "log")
    tasks = [Task(name, "Refund A100.", [graders.answer_matches("paid.*done.*refunded")]) for name in "ab"]

    def passed(mode):
        shared = pydantic_ai(url if transport == "http" else over_stdio(shop.log), model)

        async def agent(trial):
            return await shared()

        suite = Suite("shared", agent, tasks, cassettes=tmp_path, setup=shop.reset, timeout=60)
        return [task.passed for task in suite.run(mode=mode, trials=3, out=tmp_path / mode).tasks]

    with ScriptedModel(REFUND) as model, shop.over_http() as url:
        assert passed("record") == [3, 3]
        events(shop.log)
        assert passed("replay") == [3, 3]
    assert events(shop.log) == []


def test_the_example_records_and_then_replays_without_its_server(tmp_path, monkeypatch):
    example = shutil.copytree(Path(__file__).parents[3] / "examples" / "mcp_agent", tmp_path / "example")
    monkeypatch.chdir(example)
    assert CliRunner().invoke(sandbox, ["record", "suite.py"]).exit_code == 0
    (example / "shop_server.py").unlink()

    result = CliRunner().invoke(sandbox, ["eval", "suite.py"])
    assert (result.exit_code, "8/8" in result.output) == (0, True)
