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

from replaybox import Sandbox, wrap


@asynccontextmanager
async def on_openai_agents(framework, url):
    async with MCPServerStreamableHttp({"url": url}) as server:
        yield framework.build([], mcp_servers=[server])


@asynccontextmanager
async def on_pydantic_ai(framework, url):
    yield framework.build([], toolsets=[MCPToolset(url).filtered(lambda ctx, definition: True)])


@asynccontextmanager
async def on_langchain(framework, url):
    from langchain.mcp import MCPAdapter  # It warns on import, and only a test can filter that.

    async with MCPAdapter(url) as adapter:
        yield framework.build(await adapter.list_tools())


@asynccontextmanager
async def on_anthropic(framework, url):
    async with Client(url) as client:
        yield [async_mcp_tool(each, client.session) for each in (await client.list_tools()).tools]


@pytest.mark.filterwarnings("ignore:.*is in beta")
@pytest.mark.parametrize(
    ("driver", "connect"),
    [
        (OpenAIAgents, on_openai_agents),
        (PydanticAI, on_pydantic_ai),
        (LangChain, on_langchain),
        (AnthropicRunner, on_anthropic),
    ],
)
def test_an_mcp_tool_keeps_its_hint_and_takes_options_from_wrap(driver, connect, tmp_path, monkeypatch):
    monkeypatch.setattr("replaybox._integrations.mcp._overrides", {})  # They last for the process.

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
