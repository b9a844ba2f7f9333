"""Hold a live connection to a real MCP server.

It runs on an event loop of its own, because catching up may need the server after the client has closed, or while a
sync tool blocks the client's loop.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any, Protocol

import anyio
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types import METHOD_NOT_FOUND

from replaybox._integrations.mcp.servers import Transport
from replaybox._trial.backend.outage import Outage

Data = dict[str, Any]
Send = Callable[[str, Data, CallOptions], Awaitable[Data]]

_GREETING_SECONDS = 60.0
_DISCOVERY_SECONDS = 30.0  # Longer than the SDK allows, since a slow start would be recorded as an old server.

http_statuses: ContextVar[list[int]] = ContextVar("replaybox_mcp_statuses")
"""Collects the statuses of one request's responses: the SDK reports a 503 as if it were the server's own answer."""


class Peer(Protocol):
    """The client, as a server sees it."""

    async def ask(self, method: str, params: Mapping[str, Any] | None) -> Data: ...

    async def tell(self, method: str, params: Mapping[str, Any] | None) -> None: ...


async def run_on[T](loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await work that has to run on a given loop."""
    if loop is asyncio.get_running_loop():
        return await work
    if loop.is_closed():
        work.close()
        raise ConnectionClosedError(-32000, "Connection closed")
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


async def send_or_outage(send: Send, method: str, params: Data, options: CallOptions) -> Data:
    """Send a request. An `MCPError` that comes out is the server's own answer; any other failure is an `Outage`."""
    statuses: list[int] = []
    token = http_statuses.set(statuses)
    try:
        return await send(method, params, options)
    except MCPError as error:
        status = statuses[-1] if statuses else 200
        if status in (401, 403, 408, 429) or status >= 500:
            raise Outage(f"the MCP server answered {method} with HTTP {status}") from error
        if isinstance(error, RequestTimeoutError) and method == "server/discover":
            raise MCPError(METHOD_NOT_FOUND, "Method not found") from error  # Some older servers just stay silent.
        if isinstance(error, ConnectionClosedError | RequestTimeoutError | SessionNotFoundError):
            raise Outage(f"the MCP server did not answer {method}: {error}") from error
        raise
    except Exception as error:
        raise Outage(f"the MCP server did not answer {method}: {_cause(error)}") from error
    finally:
        http_statuses.reset(token)


class Link:
    """Starts or contacts the server at once. Create it backstage: its thread keeps the creator's context."""

    def __init__(self, transport: Transport, peer: Peer) -> None:
        self.broken = False
        self.has_written = False
        self._peer = peer
        self._greeted: Data | None = None
        self._loop = asyncio.new_event_loop()
        self._dispatcher: asyncio.Future[JSONRPCDispatcher[Any] | str] = self._loop.create_future()
        self._greeting = asyncio.Lock()
        self._closing = asyncio.Event()
        self._closed: Future[None] = Future()
        self._closed.set_running_or_notify_cancel()  # A cancelled waiter must not cancel it.
        threading.Thread(target=copy_context().run, args=(self._run, transport), name="mcp", daemon=True).start()

    async def send(self, method: str, params: Data, options: CallOptions, greeting: Data | None) -> Data:
        """`greeting` is the client's `initialize`, which the server has not seen if the cassette answered it."""
        if self._closing.is_set():
            raise Outage("the MCP client was closed")
        return await run_on(self._loop, self._send(method, params, options, greeting))

    def close(self) -> Future[None]:
        """Begin to stop the server. The future is done when it has stopped."""
        with suppress(RuntimeError):  # The loop has already ended.
            self._loop.call_soon_threadsafe(self._closing.set)
        return self._closed

    def _run(self, transport: Transport) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._hold(transport))
        finally:
            self._closed.set_result(None)

    async def _hold(self, transport: Transport) -> None:
        try:
            async with transport as streams, anyio.create_task_group() as group:
                dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(*streams)
                await group.start(
                    dispatcher.run,
                    lambda _, method, params: self._peer.ask(method, params),
                    lambda _, method, params: self._peer.tell(method, params),
                )
                self._dispatcher.set_result(dispatcher)
                await self._closing.wait()
                group.cancel_scope.cancel()
        except Exception as error:
            if not self._dispatcher.done():
                self._dispatcher.set_result(_cause(error))
        await self._closing.wait()

    async def _send(self, method: str, params: Data, options: CallOptions, greeting: Data | None) -> Data:
        try:
            dispatcher = await asyncio.shield(self._dispatcher)
            if isinstance(dispatcher, str):
                raise Outage(f"the MCP server could not be started or reached: {dispatcher}")
            if method == "initialize":
                return await self._greet(dispatcher, params)
            if method == "server/discover":
                options = {**options, "timeout": _DISCOVERY_SECONDS}
            elif greeting is not None:
                await self._greet(dispatcher, greeting)
            return await send_or_outage(dispatcher.send_raw_request, method, params, options)
        except Outage as outage:
            self.broken = not isinstance(outage.__cause__, RequestTimeoutError)
            raise

    async def _greet(self, dispatcher: JSONRPCDispatcher[Any], params: Data) -> Data:
        async with self._greeting:
            if self._greeted is None:
                options: CallOptions = {"timeout": _GREETING_SECONDS, "cancel_on_abandon": False}
                greeted = await send_or_outage(dispatcher.send_raw_request, "initialize", params, options)
                headers = {MCP_PROTOCOL_VERSION_HEADER: str(greeted.get("protocolVersion"))}
                await dispatcher.notify("notifications/initialized", None, {"headers": headers})
                self._greeted = greeted
            return self._greeted


def _cause(error: BaseException) -> str:
    """Names a failure without its text, which can quote a command or a URL that holds a secret."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
