"""The roots that a client offers are part of each call."""

import asyncio

import pytest
from mcp import Client
from mcp_types import ListRootsResult, Root
from support.mcp_shop import python_server

from replaybox import CassetteMiss, Sandbox

pytestmark = pytest.mark.filterwarnings("ignore:.*roots")

SERVER = """
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("files", log_level="ERROR")

    @server.tool()
    async def where(context: Context) -> str:
        return str((await context.session.list_roots()).roots[0].uri)

    server.run()
"""


def test_each_answer_belongs_to_the_roots_that_it_was_given_under(project, cassette):
    server = python_server(project.write("s.py", SERVER))

    async def visit(*folders):
        async def list_roots(context):
            return ListRootsResult(roots=[Root(uri=f"file:///{folders[len(answers)]}")])

        answers = []
        async with Client(server, mode="legacy", list_roots_callback=list_roots) as client:
            for _ in folders:
                answers.append((await client.call_tool("where", {})).content[0].text.removeprefix("file:///"))
        return answers

    def run(mode, *folders):
        with Sandbox(cassette, mode=mode, setup=lambda: None):
            return asyncio.run(visit(*folders))

    assert run("record", "a") == run("replay", "a") == ["a"]
    with pytest.raises(CassetteMiss, match="mcp_roots"):
        run("replay", "b")
    # The first call is replayed, and then made again under the roots that it had.
    assert run("record", "a", "b") == run("replay", "a", "b") == ["a", "b"]
