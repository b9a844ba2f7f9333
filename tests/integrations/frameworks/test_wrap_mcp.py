"""`wrap` leaves MCP tools to the MCP client's interception, and passes their options on."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from agents.mcp import MCPServerStreamableHttp
from anthropic.lib.tools.mcp import async_mcp_tool
from mcp import Client
from pydantic_ai.mcp import MCPToolset
from scripted_model import Call, ScriptedModel, steps
from support.framework_drivers import AnthropicRunner, LangChain, OpenAIAgents, PydanticAI
from support.mcp_shop import Shop, events
from support.releases import needs

from replaybox import Sandbox, SandboxError, wrap


@asynccontextmanager
async def on_openai_agents(framework, url):
    async with MCPServerStreamableHttp({"url": url}) as server:
        yield framework.build([], mcp_servers=[server])


@asynccontextmanager
async def on_pydantic_ai(framework, url):
    needs("pydantic-ai-slim", "2.30", "mcp 2")
    yield framework.build([], toolsets=[MCPToolset(url).filtered(lambda ctx, definition: True)])


@asynccontextmanager
async def on_langchain(framework, url):
    needs("langchain", "1.5.3", "langchain.mcp")
    from langchain.mcp import MCPAdapter  # It warns on import, and only a test can filter that.

    async with MCPAdapter(url) as adapter:
        yield framework.build(await adapter.list_tools())


@asynccontextmanager
async def on_anthropic(framework, url):
    async with Client(url) as client:
        yield [async_mcp_tool(each, client.session) for each in (await client.list_tools()).tools]


pytestmark = pytest.mark.filterwarnings("ignore:.*is in beta")
on_every_framework = pytest.mark.parametrize(
    ("driver", "connect"),
    [
        (OpenAIAgents, on_openai_agents),
        (PydanticAI, on_pydantic_ai),
        (LangChain, on_langchain),
        (AnthropicRunner, on_anthropic),
    ],
)


@on_every_framework
def test_an_mcp_tool_keeps_its_hint_and_takes_options_from_wrap(driver, connect, tmp_path):
    async def trial(mode, url):
        model.script = steps(Call("get_order", order_id="A100"), Call("refund", order_id="A100", reason=mode), "Done.")
        async with Sandbox(tmp_path / "cassette.jsonl", mode=mode) as box, connect(framework, url) as agent:
            await framework.asynchronous(wrap(agent, tools={"refund": {"ignore": ["reason"]}}))
        return [(call.tool, call.write) for call in box.outcome.calls]

    log = tmp_path / "log"
    with ScriptedModel(steps()) as model:
        framework = driver(model)
        with Shop(log).over_http() as url:
            recorded = asyncio.run(trial("record", url))
        assert events(log).count("refund") == 1

        assert asyncio.run(trial("replay", url)) == recorded == [("get_order", False), ("refund", True)]


STUBBED = {"refund": {"stub": "not really", "scope": ()}}


@on_every_framework
def test_options_given_to_one_wrap_reach_no_other_agent(driver, connect, tmp_path):
    async def real_refunds_of_each_run(url):
        counts = []
        async with Sandbox(tmp_path / "cassette.jsonl", mode="record"), connect(framework, url) as agent:
            stubbed = wrap(agent, tools=STUBBED)
            rewrapped = wrap(stubbed, tools={"refund": {"always_run": True}})
            for each in (stubbed, wrap(agent), agent, stubbed, rewrapped):
                await framework.asynchronous(each)
                counts.append(events(log).count("refund"))
        return counts

    log = tmp_path / "log"
    with ScriptedModel(steps(Call("refund", order_id="A100"), "Done.")) as model, Shop(log).over_http() as url:
        framework = driver(model)
        assert asyncio.run(real_refunds_of_each_run(url)) == [0, 1, 1, 0, 1]


def test_a_clone_of_a_wrapped_agent_keeps_its_mcp_options(tmp_path):
    async def trial(url):
        async with (
            Sandbox(tmp_path / "cassette.jsonl", mode="record") as box,
            on_openai_agents(framework, url) as agent,
        ):
            await framework.asynchronous(wrap(agent, tools=STUBBED).clone(instructions="Be brief."))
        return [call.tool for call in box.outcome.calls]

    log = tmp_path / "log"
    with ScriptedModel(steps(Call("refund", order_id="A100"), "Done.")) as model, Shop(log).over_http() as url:
        framework = OpenAIAgents(model)
        assert asyncio.run(trial(url)) == ["refund"]
    assert "refund" not in events(log)


def test_one_cassette_refuses_two_sets_of_options_for_an_mcp_tool_and_names_the_fix(tmp_path):
    async def trial(url):
        async with Sandbox(tmp_path / "cassette.jsonl", mode="record"), on_anthropic(None, url) as tools:
            for each in (wrap(tools, tools={"refund": {"ignore": "reason"}}), tools):
                await next(tool for tool in each if tool.name == "refund").call({"order_id": "A100"})

    log = tmp_path / "log"
    with Shop(log).over_http() as url, pytest.raises(SandboxError, match=r"refund is called with different.*`mcp=`"):
        asyncio.run(trial(url))
    assert events(log).count("refund") == 1
