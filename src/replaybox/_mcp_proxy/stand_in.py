"""Answer an MCP client in a real server's place, from the current trial."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import anyio
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types import INTERNAL_ERROR

from replaybox._errors import SandboxError, TrialStopped
from replaybox._integrations.mcp.connection import HANDSHAKES, Connection
from replaybox._integrations.mcp.link import Data, run_on
from replaybox._integrations.mcp.servers import Server

MAX_MESSAGE_BYTES = 1 << 28
_FAREWELL_SECONDS = 30.0


async def stand_in(server: Server, reader: asyncio.StreamReader, write: Callable[[bytes], object]) -> None:
    """Serve one client, who speaks as on stdio, until it hangs up. Call this in the trial's context."""
    lines: Any = _Lines(reader, write)
    async with stdio_server(lines, lines) as streams:
        await _StandIn(server, *streams, busy=lines.busy).run()


class _Lines:
    """The pair of text files that the SDK's stdio transport takes."""

    def __init__(self, reader: asyncio.StreamReader, write: Callable[[bytes], object]) -> None:
        self.busy: set[object] = set()
        self._reader = reader
        self._write = write

    async def __aiter__(self) -> AsyncIterator[str]:
        async for line in self._reader:
            if line.strip():
                yield line.decode(errors="replace")
        # The end of the input cancels every request in flight, and a write that is cut off spoils a recording.
        with anyio.move_on_after(_FAREWELL_SECONDS):
            was_busy = True
            while was_busy or self.busy:
                was_busy = bool(self.busy)
                await asyncio.sleep(0.01)

    async def write(self, text: str) -> None:
        self._write(text.encode())

    async def flush(self) -> None:
        pass


class _StandIn:
    def __init__(self, server: Server, read: Any, write: Any, *, busy: set[object]) -> None:
        self._dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(read, write, inline_methods=frozenset(HANDSHAKES))
        self._connection = Connection(server, self)
        self._loop = asyncio.get_running_loop()
        self._headers: dict[str, str] = {}
        self._busy = busy

    async def run(self) -> None:
        try:
            await self._dispatcher.run(self._answer, self._ignore)
        finally:
            await self._connection.route.close()

    async def ask(self, method: str, params: Mapping[str, Any] | None) -> Data:
        return await run_on(self._loop, self._dispatcher.send_raw_request(method, params))

    async def tell(self, method: str, params: Mapping[str, Any] | None) -> None:
        if not self._loop.is_closed():
            await run_on(self._loop, self._dispatcher.notify(method, params))

    async def _answer(self, context: object, method: str, params: Mapping[str, Any] | None) -> Data:
        self._busy.add(id(context))
        try:
            result = await self._connection.request(method, dict(params or {}), {"headers": self._headers})
        except (TrialStopped, SandboxError) as stop:
            # The trial keeps the reason. The client only needs an answer, so that it does not wait forever.
            raise MCPError(INTERNAL_ERROR, f"replaybox: {stop}") from None
        finally:
            self._busy.discard(id(context))
        if method == "initialize":
            self._headers = {MCP_PROTOCOL_VERSION_HEADER: str(result.get("protocolVersion"))}
        return result

    async def _ignore(self, context: object, method: str, params: Mapping[str, Any] | None) -> None:
        """The dispatcher applies cancellations itself, and a live link sends its own `initialized`."""
