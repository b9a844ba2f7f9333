"""An MCP server that passes on its backend's "not now" is judged by the same rule as an endpoint."""

import asyncio

import pytest
from mcp import Client, MCPError
from mcp.server.mcpserver import MCPServer
from mcp_types import CallToolResult, TextContent

from replaybox import CassetteMiss, Sandbox


def call(cassette, mode, said, *, as_result=True):
    server = MCPServer("search", log_level="CRITICAL")

    @server.tool()
    def search() -> CallToolResult:
        if not as_result:
            raise MCPError(-32000, said)
        return CallToolResult(content=[TextContent(type="text", text=said)], is_error=True)

    async def trial():
        async with Sandbox(cassette, mode=mode), Client(server) as client:
            try:
                return (await client.call_tool("search", {})).content[0].text
            except MCPError as error:
                return error.message

    return asyncio.run(trial())


@pytest.mark.parametrize("as_result", [True, False], ids=["result", "JSON-RPC error"])
@pytest.mark.parametrize("said", ["API rate limit exceeded", "Server error '503 Service Unavailable'", "HTTP 429"])
def test_throttling_is_not_stored_but_reaches_a_live_agent(cassette, said, as_result):
    with pytest.raises(CassetteMiss) as stop:
        call(cassette, "record", said, as_result=as_result)

    assert stop.value.cause == "outage"
    assert call(cassette, "live", said, as_result=as_result) == said


@pytest.mark.parametrize("said", ["No order 429", "No rate limit rule has that name"])
def test_any_other_error_is_an_answer(cassette, said):
    assert [call(cassette, mode, said) for mode in ("record", "replay")] == [said, said]
