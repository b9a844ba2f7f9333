"""Answer an MCP client from the current trial, in the place of a server that the user has defined."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import anyio
from mcp import StdioServerParameters
from mcp.server import stdio
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types import INTERNAL_ERROR
from pydantic import BaseModel, ValidationError

from replaybox._errors import SandboxError, TrialStopped
from replaybox._integrations.mcp import HANDSHAKES
from replaybox._integrations.mcp.connection import Connection
from replaybox._integrations.mcp.live import Data, Peer
from replaybox._integrations.mcp.servers import Server, http_server, sse_server, stdio_server

MAX_MESSAGE_BYTES = 1 << 28
_DRAIN_SECONDS = 30.0


async def stand_in(server: Server, reader: asyncio.StreamReader, write: Callable[[bytes], object]) -> None:
    """Serve one client, who speaks as on stdio, until it hangs up. Call this in the trial's context."""
    lines: Any = _Lines(reader, write)
    headers: dict[str, str] = {}

    async def answer(context: object, method: str, params: Mapping[str, Any] | None) -> Data:
        lines.busy.add(id(context))
        try:
            result = await connection.request(method, dict(params or {}), {"headers": dict(headers)})
        except (TrialStopped, SandboxError) as stop:
            # The trial keeps the reason. The client only needs an answer, so that it does not wait forever.
            raise MCPError(INTERNAL_ERROR, f"replaybox: {stop}") from None
        finally:
            lines.busy.discard(id(context))
        if method == "initialize":
            headers[MCP_PROTOCOL_VERSION_HEADER] = str(result.get("protocolVersion"))
        return result

    async def ignore(*notification: object) -> None:
        """The dispatcher applies cancellations itself, and a live link sends its own `initialized`."""

    async with stdio.stdio_server(lines, lines) as streams:
        dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(*streams, inline_methods=frozenset(HANDSHAKES))
        connection = Connection(server, Peer(dispatcher.send_raw_request, dispatcher.notify))
        try:
            await dispatcher.run(answer, ignore)
        finally:
            await connection.route.close()


class _Lines:
    """The pair of text files that the SDK's stdio transport takes."""

    def __init__(self, reader: asyncio.StreamReader, write: Callable[[bytes], object]) -> None:
        self.busy: set[int] = set()
        """The requests in flight."""
        self._reader = reader
        self._write = write

    async def __aiter__(self) -> AsyncIterator[str]:
        async for line in self._reader:
            if line.strip():
                yield line.decode(errors="replace")
        # The end of the input cancels every request in flight, and a write that is cut off spoils a recording.
        with anyio.move_on_after(_DRAIN_SECONDS):
            was_busy = True
            while was_busy or self.busy:
                was_busy = bool(self.busy)
                await asyncio.sleep(0.01)

    async def write(self, text: str) -> None:
        self._write(text.encode())

    async def flush(self) -> None:
        pass


class _Remote(BaseModel):
    """A server at a URL. Other keys are ignored, since each client's configuration adds its own."""

    url: str
    headers: dict[str, str] = {}
    type: str = "http"


def define(name: str, definition: Any) -> Server:
    """Read a server's definition, in the forms that MCP configuration files use."""
    if isinstance(definition, str) and definition.startswith(("http://", "https://")):
        definition = {"url": definition}
    elif isinstance(definition, list | tuple) and definition:
        command, *args = (str(word) if isinstance(word, PurePath) else word for word in definition)
        definition = {"command": command, "args": args}
    if not isinstance(definition, Mapping | StdioServerParameters):
        raise SandboxError(
            f"MCP server {name!r}: give a URL, a command as a list, or a mapping with 'command' or 'url'."
        )
    try:
        if isinstance(definition, StdioServerParameters) or "url" not in definition:
            return stdio_server(StdioServerParameters.model_validate(definition))
        remote = _Remote.model_validate(definition)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SandboxError(f"MCP server {name!r}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    if remote.type == "sse":
        return sse_server(remote.url, remote.headers)
    return http_server(remote.url, headers=remote.headers)


def named(name: str, server: Server) -> Server:
    """The server under the user's own name for it, whatever its command or address."""
    return replace(server, program=name, arguments=(), settings=())
