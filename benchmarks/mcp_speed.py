"""Time one MCP tool call in replay, against the same call made by the SDK alone to a server on stdio."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mcp import Client, StdioServerParameters
from workloads import Row

from replaybox import Sandbox, mcp_config

CALLS = 300
ROUNDS = 3
SERVER = StdioServerParameters(command=sys.executable, args=[__file__, "serve"])


def serve() -> None:
    from mcp.server.mcpserver import MCPServer
    from mcp_types import ToolAnnotations

    server = MCPServer("benchmark", log_level="WARNING")

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def look_up(number: int) -> dict[str, str]:
        return {"number": str(number), "text": "x" * 1000}

    server.run()


async def seconds_per_call(server: StdioServerParameters) -> float:
    """Elapsed time, because part of the work is in other processes."""
    async with Client(server) as client:
        await client.call_tool("look_up", {"number": -1})
        started = time.perf_counter()
        for number in range(CALLS):
            await client.call_tool("look_up", {"number": number})
        return (time.perf_counter() - started) / CALLS


def in_process(cassette: Path, mode: str) -> float:
    with Sandbox(cassette, mode=mode):
        return asyncio.run(seconds_per_call(SERVER))


def stand_in(cassette: Path) -> float:
    program = "from replaybox._cli import main; main()"
    words = ["-c", program, "mcp", "--cassette", str(cassette)]
    return asyncio.run(seconds_per_call(StdioServerParameters(command=sys.executable, args=words)))


def other_process(cassette: Path, mode: str) -> float:
    with Sandbox(cassette, mode=mode):
        server = json.dumps(mcp_config({"benchmark": SERVER})["mcpServers"]["benchmark"])
        return float(
            subprocess.run(
                [sys.executable, __file__, "call"], input=server, text=True, check=True, stdout=subprocess.PIPE
            ).stdout
        )


def calls() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        near, far = Path(folder, "near.jsonl"), Path(folder, "far.jsonl")
        in_process(near, "record")
        other_process(far, "record")
        ways = {
            "SDK alone": lambda: asyncio.run(seconds_per_call(SERVER)),
            "MCP client in a trial": lambda: in_process(near, "replay"),
            "sandbox mcp": lambda: stand_in(near),
            "mcp_config": lambda: other_process(far, "replay"),
        }
        rounds = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in ways}
    alone = best.pop("SDK alone")
    return [Row(name, seconds, "SDK alone", alone) for name, seconds in best.items()]


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    elif sys.argv[1:] == ["call"]:
        print(asyncio.run(seconds_per_call(StdioServerParameters(**json.load(sys.stdin)))))
