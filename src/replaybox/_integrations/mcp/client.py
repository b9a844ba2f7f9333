"""Hook into the SDK: its transports open nothing in a trial, and its sessions hand their requests to a `Connection`.

Requests are taken in the caller's own task, so a miss unwinds the agent and never the SDK's background tasks.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import anyio
import httpx2
from mcp import Client, ClientSession
from mcp.client import streamable_http
from mcp.client._memory import InMemoryTransport
from mcp.client.session import _default_list_roots_callback
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import Server as LowLevelServer
from mcp.server.mcpserver import MCPServer
from mcp.shared import _httpx_utils
from mcp.shared.dispatcher import CallOptions
from mcp.shared.message import SessionMessage
from mcp_types import ErrorData, JSONRPCRequest

from replaybox._data.settings import Settings
from replaybox._errors import SandboxError
from replaybox._integrations.mcp import HANDSHAKES, servers
from replaybox._integrations.mcp.connection import Connection
from replaybox._integrations.mcp.live import ROOTS_CHANGED, Data, OpenTransport, Peer, http_heads, run_on, unintercepted
from replaybox._integrations.mcp.servers import Server, Transport
from replaybox._isolation import spawning
from replaybox._isolation.callers import BareThread, Unintercepted, caller
from replaybox._isolation.patches import Patch
from replaybox._trial.dispatch import refuse_inside_tool, trial_of
from replaybox._trial.running_trial import RunningTrial, TrialLocal

_OPENERS: dict[Any, Callable[..., Server]] = {
    stdio_client: servers.stdio_server,
    streamable_http_client: servers.http_server,
    sse_client: servers.sse_server,
}
_OUTLIVES = "a client that was opened in a trial has no transport of its own, and may be used or closed afterwards"

_opened_earlier: TrialLocal[dict[str, Connection]] = TrialLocal(lambda _: {})
"""The connections that a trial has used and did not open, by the name that their server gives itself."""


def client_patches() -> Iterator[Patch]:
    for opener, describe in _OPENERS.items():
        # The generator inside the `asynccontextmanager` is replaced, so that names imported earlier are covered too.
        early = "a transport may be made before the sandbox in which it is opened"
        yield Patch(_Closure(opener), "func", partial(_open_transport, describe), stays_because=early)
    yield Patch(Client, "_build_session", _build_session)
    yield Patch(ClientSession, "_notify_raw", _notify)
    yield Patch(ClientSession, "dispatch_input_request", _answer_question)
    yield Patch(ClientSession, "_run_middleware", _request, stays_because=_OUTLIVES)
    yield Patch(ClientSession, "__aexit__", _close, stays_because=_OUTLIVES)
    for module in (_httpx_utils, streamable_http):
        yield Patch(module, "stream_within_origin", _http_exchange, stays_because=_OUTLIVES)


class _Closure:
    """Shows the variables that a function closes over as attributes, which a `Patch` can replace."""

    def __init__(self, function: Any) -> None:
        vars(self).update(inspect.getclosurevars(function).nonlocals, function=function)

    def __setattr__(self, name: str, value: object) -> None:
        function = vars(self)["function"]
        function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = vars(self)[name] = value


@dataclass
class _SessionState:
    """What is known of one `ClientSession`. It is kept on the session."""

    connection: Connection | None = None
    opened_in: int | None = None
    """The id of the caller that made its handshake with a running server."""
    handshake: Data | None = None
    reopen: Callable[[], Transport] | None = None

    @staticmethod
    def of(session: ClientSession) -> _SessionState:
        return cast(_SessionState, vars(session).setdefault("_replaybox", _SessionState()))


@asynccontextmanager
async def _http_exchange(exchange: Any, *args: Any, **kwargs: Any) -> AsyncIterator[httpx2.Response]:
    """A transport's HTTP is never an agent's own call, not even what it sends unasked: its event stream and goodbye."""
    async with AsyncExitStack() as stack:
        with unintercepted(caller.get()):
            response = await stack.enter_async_context(exchange(*args, **kwargs))
        if response.request.method == "POST":
            http_heads.get([]).append((response.status_code, response.headers))
        yield response


@dataclass
class _UnopenedStream(AbstractAsyncContextManager[Any]):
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

    async def __aexit__(self, *exception: object) -> None:
        pass


async def _open_transport(
    describe: Callable[..., Server], opener: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    in_process = isinstance(getattr(kwargs.get("http_client"), "_transport", None), httpx2.ASGITransport)
    trial = None if isinstance(caller.get(), Unintercepted) else trial_of(caller.get())
    if trial is None or in_process:
        async with asynccontextmanager(opener)(*args, **kwargs) as streams:
            yield streams
        return
    unused, read = anyio.create_memory_object_stream[Any]()
    with unused, read:
        yield read, _UnopenedStream(describe(*args, **kwargs), trial)


async def _build_session(build: Any, client: Client, *args: Any, **kwargs: Any) -> Any:
    # A client that was constructed before the first sandbox holds a generator of the SDK's own.
    transport: Any = inspect.getclosurevars(client._connect).nonlocals.get("transport")
    for opener, describe in _OPENERS.items():
        if getattr(transport, "func", None) is opener.__wrapped__:
            transport.gen = _open_transport(describe, transport.func, *transport.args, **transport.kwds)
    session = await build(client, *args, **kwargs)
    if isinstance(client.server, LowLevelServer | MCPServer):
        _SessionState.of(session).reopen = partial(InMemoryTransport, client.server)
    return session


def _unopened_server(session: ClientSession) -> Server | None:
    stream = getattr(session._dispatcher, "_write_stream", None)
    return stream.server if isinstance(stream, _UnopenedStream) else None


def _request(run: Any, session: ClientSession, method: str, params: Any, options: CallOptions, write: Any) -> Any:
    if _unopened_server(session) is None:
        if isinstance(caller.get(), Unintercepted) or (caller.get() is None and not spawning.is_guarded()):
            if method == "tools/call":
                refuse_inside_tool(partial(_never_run_tool, params["name"]))
            return run(session, method, params, options, write)
        if method in HANDSHAKES:
            return run(session, method, params, options, partial(_shake_hands, session, write))
    return run(session, method, params, options, partial(_send, session))


def _never_run_tool(name: str, settings: Settings) -> str | None:
    return name if name in settings.mcp and settings.mcp[name].never_run else None


async def _shake_hands(session: ClientSession, write: Any, method: str, params: Any, options: CallOptions) -> Any:
    """A server that is already running is known by the name it gives itself, so its handshake is real."""
    state = _SessionState.of(session)
    state.opened_in = id(caller.get())
    state.handshake = dict(params) if method == "initialize" else None
    with unintercepted(caller.get()):
        return await write(method, params, options)


async def _send(session: ClientSession, method: str, params: Mapping[str, Any] | None, options: CallOptions) -> Data:
    state, trial = _SessionState.of(session), caller.get()
    connection = state.connection = state.connection or _connect(session, state)
    if connection.route.transport and isinstance(trial, RunningTrial) and state.opened_in != id(trial):
        _refuse_namesakes(trial, connection)
    options = options.copy()
    options.pop("_span", None)
    if on_progress := options.get("on_progress"):
        loop = asyncio.get_running_loop()
        options["on_progress"] = lambda progress, total, message: run_on(loop, on_progress(progress, total, message))
    return await connection.request(method, dict(params or {}), options)


def _connect(session: ClientSession, state: _SessionState) -> Connection:
    context: Any = SimpleNamespace(request_id=0)
    has_roots = session._list_roots_callback is not _default_list_roots_callback
    peer = Peer(partial(session._on_request, context), partial(session._on_notify, context), has_roots)
    if server := _unopened_server(session):
        return Connection(server, peer)
    name = session.server_info.name if session.server_info else "server"
    transport = OpenTransport(session._dispatcher.send_raw_request, peer.loop)
    connection = Connection(Server(name, open=state.reopen), peer, transport)
    connection.route.handshake = state.handshake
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


async def _notify(notify: Any, session: ClientSession, message: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(caller.get(), RunningTrial | BareThread) or message["method"] == "notifications/initialized":
        await notify(session, message, *args, **kwargs)
    elif message["method"] == ROOTS_CHANGED and _unopened_server(session) is None:
        with unintercepted(caller.get()):  # A running server must not go on answering by the old roots.
            await notify(session, message, *args, **kwargs)


async def _answer_question(answer: Any, session: ClientSession, context: Any, request: Any) -> Any:
    """After an `initialize` handshake, a server that is already running puts its questions straight to the client."""
    response = await answer(session, context, request)
    connection = _SessionState.of(session).connection
    if connection and connection.route.transport and session.initialize_result:
        asked, replied = (
            each.model_dump(by_alias=True, mode="json", exclude_none=True) for each in (request, response)
        )
        reply = {"error" if isinstance(response, ErrorData) else "result": replied}
        # Nothing says for which of its calls the server asks.
        connection.route.note_question(request.method, asked.get("params"), reply, lambda trial: True)
    return response


async def _close(close: Any, session: ClientSession, *args: Any, **kwargs: Any) -> Any:
    try:
        return await close(session, *args, **kwargs)
    finally:
        if connection := _SessionState.of(session).connection:
            await connection.route.close()
