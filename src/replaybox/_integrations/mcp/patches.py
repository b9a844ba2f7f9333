"""Hook into the SDK: its transports open nothing in a trial, and its sessions hand their requests to a `Connection`.

Requests are taken in the caller's own task, so a miss unwinds the agent and never the SDK's background tasks.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import anyio
import httpx2
import wrapt
from mcp import Client, ClientSession
from mcp.client._memory import InMemoryTransport
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import Server as LowLevelServer
from mcp.server.mcpserver import MCPServer
from mcp.shared.dispatcher import CallOptions
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCRequest

from replaybox._errors import SandboxError
from replaybox._integrations.mcp import servers
from replaybox._integrations.mcp.connection import HANDSHAKES, Connection
from replaybox._integrations.mcp.link import Data, http_statuses, run_on
from replaybox._integrations.mcp.route import Borrowed, unintercepted
from replaybox._integrations.mcp.servers import Server
from replaybox._isolation import spawning
from replaybox._isolation.callers import BareThread, Unintercepted, caller
from replaybox._trial.dispatch import trial_of
from replaybox._trial.running_trial import RunningTrial, TrialLocal

_CONNECTION = "_replaybox_connection"
_OPENED_IN = "_replaybox_opened_in"
_REOPEN = "_replaybox_reopen"
_GREETING = "_replaybox_greeting"

_replacements: dict[Callable[..., Any], Callable[..., Any]] = {}
_opened_earlier: TrialLocal[dict[str, Connection]] = TrialLocal(lambda _: {})
"""The connections that a trial has used and did not open, by the name that their server gives itself."""


def apply() -> None:
    _defer(stdio_client, servers.stdio_server)
    _defer(streamable_http_client, servers.http_server)
    _defer(sse_client, servers.sse_server)
    wrapt.wrap_function_wrapper(Client, "_build_session", _build_session)
    wrapt.wrap_function_wrapper(ClientSession, "_run_middleware", _request)
    wrapt.wrap_function_wrapper(ClientSession, "_notify_raw", _notify)
    wrapt.wrap_function_wrapper(ClientSession, "__aexit__", _close)
    for module in ("mcp.shared._httpx_utils", "mcp.client.streamable_http"):
        wrapt.wrap_function_wrapper(module, "stream_within_origin", _http_exchange)


@asynccontextmanager
async def _http_exchange(exchange: Any, _: None, args: Any, kwargs: Any) -> AsyncIterator[httpx2.Response]:
    """A transport's HTTP is never an agent's own call, not even what it sends unasked: its event stream and goodbye."""
    async with AsyncExitStack() as stack:
        with unintercepted(caller.get()):
            response = await stack.enter_async_context(exchange(*args, **kwargs))
        if response.request.method == "POST":
            http_statuses.get([]).append(response.status_code)
        yield response


@dataclass
class _DeadEnd:
    """The write stream of a transport that was not opened."""

    server: Server
    opened_in: RunningTrial

    async def send(self, item: SessionMessage) -> None:
        """No server is there to hear a notification. A request that gets this far would wait forever."""
        if isinstance(item.message, JSONRPCRequest):
            advice = "In a trial, hand the streams of an MCP transport straight to ClientSession."
            self.opened_in.fail(SandboxError(f"{item.message.method} was sent past the MCP SDK's session. {advice}"))

    async def aclose(self) -> None:
        pass

    async def __aenter__(self) -> _DeadEnd:
        return self

    async def __aexit__(self, *exception: object) -> None:
        pass


def _defer(opener: Any, describe: Callable[..., Server]) -> None:
    """Replace the generator inside an `asynccontextmanager`, so that names imported earlier are covered too."""
    cell = opener.__closure__[opener.__code__.co_freevars.index("func")]
    original = cell.cell_contents
    open_for_real = asynccontextmanager(original)

    async def deferred(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        in_process = isinstance(getattr(kwargs.get("http_client"), "_transport", None), httpx2.ASGITransport)
        here = caller.get()
        trial = None if isinstance(here, Unintercepted) else trial_of(here)
        if trial is None or in_process:
            async with open_for_real(*args, **kwargs) as streams:
                yield streams
            return
        silence, read = anyio.create_memory_object_stream[Any]()
        with silence, read:
            yield read, _DeadEnd(describe(*args, **kwargs), trial)

    cell.cell_contents = _replacements[original] = deferred


async def _build_session(build: Any, client: Client, args: Any, kwargs: Any) -> Any:
    # A client that was constructed before the first sandbox holds a generator of the SDK's own.
    transport = inspect.getclosurevars(client._connect).nonlocals.get("transport")
    if transport is not None and (deferred := _replacements.get(getattr(transport, "func", None))):  # type: ignore[arg-type]
        transport.gen = deferred(*transport.args, **transport.kwds)
    session = await build(*args, **kwargs)
    if isinstance(client.server, LowLevelServer | MCPServer):
        setattr(session, _REOPEN, partial(InMemoryTransport, client.server))
    return session


class _SessionPeer:
    """Runs the client's callbacks on the client's own loop."""

    def __init__(self, session: ClientSession) -> None:
        self._session = session
        self.loop = asyncio.get_running_loop()

    async def ask(self, method: str, params: Mapping[str, Any] | None) -> Data:
        context = cast(Any, SimpleNamespace(request_id=0))
        return await run_on(self.loop, self._session._on_request(context, method, params))

    async def tell(self, method: str, params: Mapping[str, Any] | None) -> None:
        if not self.loop.is_closed():
            await run_on(self.loop, self._session._on_notify(cast(Any, None), method, params))


def _unopened_server(session: ClientSession) -> Server | None:
    stream = getattr(session._dispatcher, "_write_stream", None)
    return stream.server if isinstance(stream, _DeadEnd) else None


def _request(run: Any, session: ClientSession, args: Any, kwargs: Any) -> Any:
    method, params, options, write = args
    if _unopened_server(session) is None:
        if isinstance(caller.get(), Unintercepted) or (caller.get() is None and not spawning.is_guarded()):
            return run(*args, **kwargs)
        if method in HANDSHAKES:
            return run(method, params, options, partial(_shake_hands, session, write))
    return run(method, params, options, partial(_send, session))


async def _shake_hands(session: ClientSession, write: Any, method: str, params: Any, options: CallOptions) -> Any:
    """A server that is already running is known by the name it gives itself, so its handshake is real."""
    here = caller.get()
    setattr(session, _OPENED_IN, id(here))
    setattr(session, _GREETING, dict(params) if method == "initialize" else None)
    with unintercepted(here):
        return await write(method, params, options)


async def _send(session: ClientSession, method: str, params: Mapping[str, Any] | None, options: CallOptions) -> Data:
    connection: Connection = getattr(session, _CONNECTION, None) or _connect(session)
    trial = caller.get()
    if (
        connection.route.borrowed
        and isinstance(trial, RunningTrial)
        and getattr(session, _OPENED_IN, None) != id(trial)
    ):
        _refuse_namesakes(trial, connection)
    options = options.copy()
    options.pop("_span", None)
    if on_progress := options.get("on_progress"):
        loop = asyncio.get_running_loop()
        options["on_progress"] = lambda progress, total, message: run_on(loop, on_progress(progress, total, message))
    return await connection.request(method, dict(params or {}), options)


def _connect(session: ClientSession) -> Connection:
    peer = _SessionPeer(session)
    if server := _unopened_server(session):
        connection = Connection(server, peer)
    else:
        name = session.server_info.name if session.server_info else "server"
        borrowed = Borrowed(session._dispatcher.send_raw_request, peer.loop)
        connection = Connection(Server(name, open=getattr(session, _REOPEN, None)), peer, borrowed)
        connection.route.greeting = getattr(session, _GREETING, None)
    setattr(session, _CONNECTION, connection)
    return connection


def _refuse_namesakes(trial: RunningTrial, connection: Connection) -> None:
    name = connection.server.program
    if _opened_earlier.of(trial).setdefault(name, connection) is not connection:
        trial.fail(
            SandboxError(
                f"Two MCP clients that were opened before this trial lead to servers named {name!r}, so their "
                "answers cannot be told apart. Open the clients inside the trial, or rename one server."
            )
        )


async def _notify(notify: Any, session: ClientSession, args: Any, kwargs: Any) -> None:
    if not isinstance(caller.get(), RunningTrial | BareThread) or args[0]["method"] == "notifications/initialized":
        await notify(*args, **kwargs)


async def _close(close: Any, session: ClientSession, args: Any, kwargs: Any) -> Any:
    try:
        return await close(*args, **kwargs)
    finally:
        if connection := getattr(session, _CONNECTION, None):
            await connection.route.close()
