"""A real MCP server for the tests. It notes each start and call in the file named by SHOP_LOG."""

import os
import socket
import sys
import threading
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from mcp import MCPError, StdioServerParameters
from mcp.server.mcpserver import Context, MCPServer
from mcp_types import ToolAnnotations
from pydantic import BaseModel

lazy from support.interpreters import mcp_python

READ = ToolAnnotations(read_only_hint=True)


class Confirmation(BaseModel):
    sure: bool


class Shop:
    def __init__(self, log: Path, region: str = "eu"):
        self.log = log
        self.status_code = None
        self.headers = {}
        self.reset()
        self.server = server = MCPServer("shop", log_level="CRITICAL")

        @server.tool(annotations=READ)
        def get_order(order_id: str, verbose: bool = False) -> dict[str, Any]:
            self.note("get_order")
            if order_id not in self.orders:
                raise MCPError(-32602, f"no order {order_id}", {"known": sorted(self.orders)})
            return {"status": self.orders[order_id], "region": region}

        @server.tool()
        def refund(order_id: str, reason: str = "") -> str:
            self.note("refund")
            self.orders[order_id] = "refunded"
            return "done"

        @server.tool()
        def open_ticket() -> dict[str, Any]:
            self.tickets.append(uuid.uuid4().hex)
            return {"ticket_id": self.tickets[-1]}

        @server.tool(annotations=READ)
        def has_ticket(ticket_id: str) -> bool:
            return ticket_id in self.tickets

        @server.tool()
        def whoami() -> str:
            return " ".join([os.environ.get("SHOP_TOKEN", ""), *sys.argv[1:], self.headers.get("authorization", "")])

        @server.tool()
        def unlock() -> str:
            server.add_tool(lambda: "hello", name="greet")
            return "unlocked"

        @server.tool()
        async def wipe(ctx: Context) -> str:
            reply = await ctx.elicit("Sure?", Confirmation)
            return "wiped" if reply.action == "accept" else "kept"

        @server.tool()
        def crash() -> str:
            os._exit(1)

        @server.resource("shop://orders/{order_id}")
        def order(order_id: str) -> str:
            return self.orders[order_id]

        @server.prompt()
        def apology(name: str) -> str:
            return f"Say sorry to {name}."

    def reset(self, task=None):
        self.orders = {"A100": "paid", "B200": "paid"}
        self.tickets = []

    def note(self, event):
        with self.log.open("a") as log:
            log.write(event + "\n")

    @contextmanager
    def over_http(self, *, sse=False):
        """The server's URL on loopback, until the block ends."""
        app = self.server.sse_app() if sse else self.server.streamable_http_app()

        async def front(scope, receive, send):
            if scope["type"] == "http":
                self.note("request")
                self.headers = {name.decode(): value.decode() for name, value in scope["headers"]}
                if self.status_code:
                    await send({"type": "http.response.start", "status": self.status_code, "headers": []})
                    return await send({"type": "http.response.body"})
            await app(scope, receive, send)

        with socket.create_server(("127.0.0.1", 0)) as listening:
            http = uvicorn.Server(uvicorn.Config(front, log_level="critical", timeout_graceful_shutdown=1))
            thread = threading.Thread(target=http.run, args=([listening],), daemon=True)
            thread.start()
            while thread.is_alive() and not http.started:
                time.sleep(0.005)
            try:
                yield f"http://127.0.0.1:{listening.getsockname()[1]}/{'sse' if sse else 'mcp'}"
            finally:
                http.should_exit = True
                thread.join()


def python_server(*args: object, env: dict[str, str] | None = None) -> StdioServerParameters:
    command, *rest = mcp_python(*args)
    return StdioServerParameters(command=command, args=rest, env=env)


def over_stdio(log: Path, *args: str, **env: str) -> StdioServerParameters:
    return python_server(__file__, *args, env={"SHOP_LOG": str(log), **env})


def events(log: Path) -> list[str]:
    """What the server has done since this was last asked."""
    seen = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return seen


async def status(client, order_id="A100"):
    return (await client.call_tool("get_order", {"order_id": order_id})).structured_content["status"]


if __name__ == "__main__":
    shop = Shop(Path(os.environ["SHOP_LOG"]))
    shop.note("start")
    shop.server.run()
    if "--note-stop" in sys.argv:
        shop.note("stop")
