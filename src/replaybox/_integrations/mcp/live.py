"""Get one client's live requests to its server, on a link for each trial or on the client's own transport.

A link runs on an event loop of its own, because catching up may need the server after the client has closed, or while
a sync tool blocks the client's loop.
"""

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types import METHOD_NOT_FOUND, PROTOCOL_VERSION_META_KEY

from replaybox._integrations.mcp.servers import Server, Transport
from replaybox._isolation.callers import Caller, Unintercepted, caller
from replaybox._isolation.waiting import AWAITING, Signal
from replaybox._trial.backend.refusals import Outage, http_outage, mcp_outage
from replaybox._trial.running_trial import RunningTrial, TrialLocal

Data = dict[str, Any]
Head = tuple[int, Mapping[str, str]]
Send = Callable[[str, Data, CallOptions], Awaitable[Data]]

_INITIALIZE_SECONDS = 60.0
_DISCOVERY_SECONDS = 30.0  # Longer than the SDK allows, since a slow start would be recorded as an old server.
_STOP_SECONDS = 10.0
_OTHER_LOOP_SECONDS = 60.0
_ROOTS_SECONDS = 0.5
_LIST_ROOTS = "roots/list"
ROOTS_CHANGED = "notifications/roots/list_changed"

_moments = itertools.count()
_reopened: TrialLocal[dict[Link, int]] = TrialLocal(lambda _: {})
"""The links that catching up opened for clients that had closed, each with the moment at which its client closed."""
http_heads: ContextVar[list[Head]] = ContextVar("replaybox_mcp_heads")
"""Collects the heads of one request's responses: the SDK reports a 503 as if it were the server's own answer."""


@dataclass
class Peer:
    """The client, as a server sees it. Its handlers run on the loop on which this was made."""

    on_request: Callable[[str, Mapping[str, Any] | None], Coroutine[Any, Any, Data]]
    on_notification: Callable[[str, Mapping[str, Any] | None], Coroutine[Any, Any, None]]
    has_roots: bool = False
    """Whether it is known to offer roots. A client may also say so in its handshake."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    async def ask(self, method: str, params: Mapping[str, Any] | None) -> Data:
        """The client's reply, under `result` or `error`."""
        try:
            return {"result": await run_on(self.loop, self.on_request(method, params))}
        except MCPError as error:
            return {"error": {"code": error.code, "message": error.message}}

    async def tell(self, method: str, params: Mapping[str, Any] | None) -> None:
        if not self.loop.is_closed():
            await run_on(self.loop, self.on_notification(method, params))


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
    heads: list[Head] = []
    try:
        with http_heads.set(heads):
            return await send(method, params, options)
    except MCPError as error:
        status, headers = heads[-1] if heads else (200, {})
        # With a 403 the transport has refused, so no tool has answered.
        if (refusal := http_outage(status, headers.items())) or status == 403:
            wait = refusal.retry_after if refusal else 0
            raise Outage(f"the MCP server answered {method} with HTTP {status}", wait) from error
        if isinstance(error, RequestTimeoutError) and method == "server/discover":
            raise MCPError(METHOD_NOT_FOUND, "Method not found") from error  # Some older servers just stay silent.
        if isinstance(error, ConnectionClosedError | RequestTimeoutError | SessionNotFoundError):
            raise Outage(f"the MCP server did not answer {method}: {error}") from error
        raise
    except Exception as error:
        raise Outage(f"the MCP server did not answer {method}: {_cause(error)}") from error


async def unless_throttled(sending: Awaitable[Data], trial: RunningTrial, *, is_recorded: bool) -> Data:
    """The server's reply, unless it says "not now" and would be stored. Otherwise the agent gets that too."""

    def judge(reply: Data) -> None:
        if refusal := mcp_outage(reply):
            outage = refusal.of("the MCP server")
            if is_recorded and trial.mode != "live":
                raise outage
            trial.answering.backend_failures.append(outage)

    try:
        result = await sending
    except MCPError as error:
        judge({"error": {"code": error.code, "message": error.message, "data": error.data}})
        raise
    judge(result)
    return result


class Link:
    """A connection to a server, opened at once. Create it unintercepted: its thread keeps the creator's context."""

    def __init__(self, transport: Transport, on_request: Callable[..., Awaitable[Data]], peer: Peer) -> None:
        self.broken = False
        self.has_written = False
        self._on_request = on_request
        self._peer = peer
        self._initialized: Data | None = None
        self._loop = asyncio.new_event_loop()
        self._dispatcher: asyncio.Future[JSONRPCDispatcher[Any] | str] = self._loop.create_future()
        self._initializing = asyncio.Lock()
        self._closing = asyncio.Event()
        self._closed: Future[None] = Future()
        self._closed.set_running_or_notify_cancel()  # A cancelled waiter must not cancel it.
        threading.Thread(target=copy_context().run, args=(self._run, transport), name="mcp", daemon=True).start()

    async def send(self, method: str, params: Data, options: CallOptions, handshake: Data | None) -> Data:
        """`handshake` is the client's `initialize`, which the server has not seen if the cassette answered it."""
        if self._closing.is_set():
            raise Outage("the MCP client was closed")
        return await run_on(self._loop, self._send(method, params, options, handshake))

    async def notify(self, method: str) -> None:
        async def send() -> None:
            if self._initialized is not None and not isinstance(dispatcher := self._dispatcher.result(), str):
                await dispatcher.notify(method, None)

        if not (self.broken or self._closing.is_set()):
            await run_on(self._loop, send())

    def close(self) -> Future[None]:
        """Begin to stop the server. The future is done when it has stopped."""
        with suppress(RuntimeError):  # The loop has already ended.
            self._loop.call_soon_threadsafe(self._closing.set)
        return self._closed

    def _run(self, transport: Transport) -> None:
        try:
            asyncio.run(self._hold(transport), loop_factory=lambda: self._loop)
        finally:
            self._closed.set_result(None)

    async def _hold(self, transport: Transport) -> None:
        try:
            async with transport as streams, anyio.create_task_group() as group:
                dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(*streams)
                await group.start(
                    dispatcher.run,
                    lambda _, method, params: self._on_request(method, params),
                    lambda _, method, params: self._peer.tell(method, params),
                )
                self._dispatcher.set_result(dispatcher)
                await self._closing.wait()
                group.cancel_scope.cancel()
        except Exception as error:
            if not self._dispatcher.done():
                self._dispatcher.set_result(_cause(error))
        await self._closing.wait()

    async def _send(self, method: str, params: Data, options: CallOptions, handshake: Data | None) -> Data:
        try:
            dispatcher = await asyncio.shield(self._dispatcher)
            if isinstance(dispatcher, str):
                raise Outage(f"the MCP server could not be started or reached: {dispatcher}")
            if method == "initialize":
                return await self._initialize(dispatcher, params)
            if method == "server/discover":
                options = {**options, "timeout": _DISCOVERY_SECONDS}
            elif handshake is not None:
                await self._initialize(dispatcher, handshake)
            return await send_or_outage(dispatcher.send_raw_request, method, params, options)
        except Outage as outage:
            self.broken = not isinstance(outage.__cause__, RequestTimeoutError)
            raise

    async def _initialize(self, dispatcher: JSONRPCDispatcher[Any], params: Data) -> Data:
        async with self._initializing:
            if self._initialized is None:
                options: CallOptions = {"timeout": _INITIALIZE_SECONDS, "cancel_on_abandon": False}
                result = await send_or_outage(dispatcher.send_raw_request, "initialize", params, options)
                headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: str(result.get("protocolVersion"))}
                await dispatcher.notify("notifications/initialized", None, {"headers": headers})
                self._initialized = result
            return self._initialized


def _cause(error: BaseException) -> str:
    """Name a failure without its text, which can quote a command or a URL that holds a secret."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__


@dataclass
class OpenTransport:
    """A transport that the client opened for real: before the trial, in process, or of a kind of its own."""

    send: Send
    loop: asyncio.AbstractEventLoop
    closed: bool = False


def unintercepted(here: Caller) -> Token[Caller]:
    """Use with `with`: let the enclosed traffic through, on behalf of the trial that `here` is."""
    if isinstance(here, Unintercepted):
        return caller.set(here)
    return caller.set(Unintercepted(here if isinstance(here, RunningTrial) else None))


def modern_version(params: Mapping[str, Any]) -> str | None:
    """The protocol version, if it is one that every request carries instead of an `initialize` handshake."""
    version: str | None = (params.get("_meta") or {}).get(PROTOCOL_VERSION_META_KEY)
    return version


@dataclass
class _Roots:
    """The roots that a trial's server is shown, and whether it has asked for them."""

    listed: list[Data]
    asked_for: Signal = field(default_factory=Signal)


class Route:
    """The ways from one client to its real server. Each trial gets a link of its own when it first goes live."""

    def __init__(self, server: Server, peer: Peer, transport: OpenTransport | None) -> None:
        self.transport = transport
        self.handshake: Data | None = None
        """The parameters of the client's `initialize`."""
        self._server = server
        self._peer = peer
        self._links: dict[RunningTrial | None, Link] = {}
        self._in_flight: dict[object, tuple[RunningTrial, list[Data]]] = {}
        self._roots: dict[RunningTrial | None, _Roots] = {}
        self._opened_at = next(_moments)
        self._closed_at: int | None = None

    async def send(
        self, trial: RunningTrial | None, method: str, params: Data, options: CallOptions, *, write: bool = False
    ) -> Data:
        options = _with_headers(method, params, options)
        if (transport := self.transport) and not transport.closed:
            if transport.loop is asyncio.get_running_loop():
                return await send_or_outage(transport.send, method, params, options)
            with anyio.move_on_after(_OTHER_LOOP_SECONDS):
                return await run_on(transport.loop, send_or_outage(transport.send, method, params, options))
            raise Outage("the MCP client's event loop is blocked. Make the tools that run beside it async")
        if trial and (reopened := _reopened.of(trial)):
            # Their clients closed before this one opened. Those servers may hold a lock or have something left to save.
            earlier = [link for link, closed_at in list(reopened.items()) if closed_at < self._opened_at]
            await _stop(earlier)
            for link in earlier:
                reopened.pop(link, None)
        link = self._link(trial)
        link.has_written |= write
        return await link.send(method, params, options, None if modern_version(params) else self.handshake)

    async def client_roots(self) -> list[Data] | None:
        """The folders that the client offers. A server may have asked for them at any time, and answer by them."""
        if not (self._peer.has_roots or "roots" in (self.handshake or {}).get("capabilities", {})):
            return None
        listed = (await self._peer.ask(_LIST_ROOTS, None)).get("result", {}).get("roots", ())
        return [{key: root[key] for key in ("uri", "name") if root.get(key)} for root in listed]

    async def show_roots(self, trial: RunningTrial, roots: list[Data] | None) -> None:
        """Have the server see the roots that a call was made under, which the client may have changed since."""
        before = self._roots.get(trial)
        if roots is None or (before and before.listed == roots):
            return
        if before is None:
            trial.on_close(partial(self._roots.pop, trial, None))
        self._roots[trial] = shown = _Roots(roots)
        if before and (link := self._links.get(trial)):
            await link.notify(ROOTS_CHANGED)
            await AWAITING.until(shown.asked_for, _ROOTS_SECONDS)
            await asyncio.sleep(_ROOTS_SECONDS / 10)  # Nothing says when the server has taken the reply in.

    @contextmanager
    def questions(self, trial: RunningTrial) -> Iterator[list[Data]]:
        """Collect what the server asks the client, such as a confirmation, while the block runs."""
        call = object()
        self._in_flight[call] = trial, []
        try:
            yield self._in_flight[call][1]
        finally:
            del self._in_flight[call]

    def note_question(
        self, method: str, params: Mapping[str, Any] | None, reply: Data, concerns: Callable[[RunningTrial], bool]
    ) -> None:
        question = {key: value for key, value in (params or {}).items() if key != "_meta"}
        for asked_in, questions in list(self._in_flight.values()):
            if concerns(asked_in) and method not in ("ping", _LIST_ROOTS):
                questions.append({"method": method, "params": question, "reply": reply})

    async def close(self) -> None:
        """Stop the servers, as closing the client would have. Catching up later starts them again."""
        if self.transport is not None:
            self.transport.closed = True
        self._closed_at = next(_moments)
        links, self._links = self._links, {}
        await _stop(links.values())

    async def _ask(self, trial: RunningTrial | None, method: str, params: Mapping[str, Any] | None) -> Data:
        """Pass the server's question on to the client, and note it for the trial's calls in flight."""
        if method == _LIST_ROOTS and (shown := self._roots.get(trial)):
            if not shown.asked_for.done():
                shown.asked_for.set_result(None)
            return {"roots": shown.listed}
        reply = await self._peer.ask(method, params)
        self.note_question(method, params, reply, lambda asked_in: asked_in is trial)
        if "error" in reply:
            raise MCPError(**reply["error"])
        return dict(reply["result"])

    def _link(self, trial: RunningTrial | None) -> Link:
        link = self._links.get(trial)
        # A server that has taken a write is never replaced: the new one might not remember it, and answer wrongly.
        if link is not None and (link.has_written or not link.broken):
            return link
        if link is not None:
            link.close()
        if self._server.open is None:
            raise Outage(
                f"catching up needs the MCP server {self._server.program}, whose client has closed. "
                "Keep that client open until the trial ends"
            )
        with unintercepted(trial):
            link = self._links[trial] = Link(self._server.open(), partial(self._ask, trial), self._peer)
        if trial is not None:
            trial.on_close(partial(self._leave, trial))
            if self._closed_at is not None:
                _reopened.of(trial)[link] = self._closed_at
        return link

    def _leave(self, trial: RunningTrial) -> None:
        if link := self._links.pop(trial, None):
            link.close()


async def _stop(links: Iterable[Link]) -> None:
    with anyio.move_on_after(_STOP_SECONDS, shield=True):
        for stopped in [link.close() for link in links]:
            await asyncio.wrap_future(stopped)


def _with_headers(method: str, params: Data, options: CallOptions) -> CallOptions:
    """Modern HTTP requests repeat parts of the body as headers, and the body may have changed since the client's."""
    version = modern_version(params)
    if version is None:
        return options
    headers = options.get("headers", {}) | {inbound.MCP_PROTOCOL_VERSION_HEADER: version}
    headers[inbound.MCP_METHOD_HEADER] = method
    if isinstance(name := params.get(inbound.NAME_BEARING_METHODS.get(method, "")), str):
        headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
    return {**options, "headers": headers}
