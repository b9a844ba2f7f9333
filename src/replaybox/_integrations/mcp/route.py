"""Get one client's live requests to its server, on a link for each trial or on the client's own transport."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import anyio
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError
from mcp_types import PROTOCOL_VERSION_META_KEY

from replaybox._integrations.mcp.link import Data, Link, Peer, Send, run_on, send_or_outage
from replaybox._integrations.mcp.servers import Server
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._trial.backend.outage import Outage
from replaybox._trial.running_trial import RunningTrial, TrialLocal

_STOP_SECONDS = 10.0
_OTHER_LOOP_SECONDS = 60.0

_moments = itertools.count()
_reopened: TrialLocal[dict[Link, int]] = TrialLocal(lambda _: {})
"""The links that catching up opened for clients that had closed, each with the moment at which its client closed."""


@dataclass
class Borrowed:
    """A transport that the client opened for real: before the trial, in process, or of a kind of its own."""

    send: Send
    loop: asyncio.AbstractEventLoop
    closed: bool = False


@contextmanager
def unintercepted(here: object) -> Iterator[None]:
    token = caller.set(
        here if isinstance(here, Unintercepted) else Unintercepted(here if isinstance(here, RunningTrial) else None)
    )
    try:
        yield
    finally:
        caller.reset(token)


def modern_version(params: Mapping[str, Any]) -> str | None:
    """The protocol version, if it is one that every request carries instead of an `initialize` handshake."""
    version: str | None = (params.get("_meta") or {}).get(PROTOCOL_VERSION_META_KEY)
    return version


async def reply_of(peer: Peer, method: str, params: Mapping[str, Any] | None) -> Data:
    try:
        return {"result": await peer.ask(method, params)}
    except MCPError as error:
        return {"error": {"code": error.code, "message": error.message}}


class _Witness:
    """Passes the server's questions on to the client, and notes them for the calls in flight."""

    def __init__(self, peer: Peer) -> None:
        self.tell = peer.tell
        self.notebooks: dict[object, list[Data]] = {}
        self._peer = peer

    async def ask(self, method: str, params: Mapping[str, Any] | None) -> Data:
        reply = await reply_of(self._peer, method, params)
        if method not in ("ping", "roots/list"):
            question = {key: value for key, value in (params or {}).items() if key != "_meta"}
            for notebook in list(self.notebooks.values()):
                notebook.append({"method": method, "params": question, "reply": reply})
        if "error" in reply:
            raise MCPError(**reply["error"])
        result: Data = reply["result"]
        return result


class Route:
    def __init__(self, server: Server, peer: Peer, borrowed: Borrowed | None) -> None:
        self.borrowed = borrowed
        self.greeting: Data | None = None
        self._server = server
        self._peer = peer
        self._links: dict[RunningTrial | None, Link] = {}
        self._witnesses: dict[RunningTrial | None, _Witness] = {}
        self._opened_at = next(_moments)
        self._closed_at: int | None = None

    async def send(
        self,
        trial: RunningTrial | None,
        method: str,
        params: Data,
        options: CallOptions,
        listing: Data | None = None,
        *,
        write: bool = False,
    ) -> Data:
        options = _with_headers(method, params, options, listing or {})
        if (borrowed := self.borrowed) is not None and not borrowed.closed:
            if borrowed.loop is asyncio.get_running_loop():
                return await send_or_outage(borrowed.send, method, params, options)
            with anyio.move_on_after(_OTHER_LOOP_SECONDS):
                return await run_on(borrowed.loop, send_or_outage(borrowed.send, method, params, options))
            raise Outage("the MCP client's event loop is blocked. Make the tools that run beside it async")
        if trial and (reopened := _reopened.of(trial)):
            # They were gone before this client came, and may hold a lock or have something left to save.
            earlier = [link for link, closed_at in list(reopened.items()) if closed_at < self._opened_at]
            await _stop(earlier)
            for link in earlier:
                reopened.pop(link, None)
        link = self._link(trial)
        link.has_written |= write
        return await link.send(method, params, options, None if modern_version(params) else self.greeting)

    @contextmanager
    def questions(self, trial: RunningTrial) -> Iterator[list[Data]]:
        """Collects what the server asks the client, such as a confirmation, while the block runs."""
        notebooks, mine = self._witness(trial).notebooks, object()
        notebooks[mine] = []
        try:
            yield notebooks[mine]
        finally:
            del notebooks[mine]

    async def close(self) -> None:
        """Stop the servers, as closing the client would have. Catching up later starts them again."""
        if self.borrowed is not None:
            self.borrowed.closed = True
        self._closed_at = next(_moments)
        links, self._links = self._links, {}
        await _stop(links.values())

    def _witness(self, trial: RunningTrial | None) -> _Witness:
        if trial not in self._witnesses:
            self._witnesses[trial] = _Witness(self._peer)
            if trial is not None:
                trial.on_close(lambda: self._leave(trial))
        return self._witnesses[trial]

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
            link = self._links[trial] = Link(self._server.open(), self._witness(trial))
        if trial and self._closed_at is not None:
            _reopened.of(trial)[link] = self._closed_at
        return link

    def _leave(self, trial: RunningTrial) -> None:
        self._witnesses.pop(trial, None)
        if link := self._links.pop(trial, None):
            link.close()


async def _stop(links: Iterable[Link]) -> None:
    with anyio.move_on_after(_STOP_SECONDS, shield=True):
        for stopped in [link.close() for link in links]:
            await asyncio.wrap_future(stopped)


def _with_headers(method: str, params: Data, options: CallOptions, listing: Data) -> CallOptions:
    """Modern HTTP requests repeat parts of the body as headers, and the body may have changed since the client's."""
    version = modern_version(params)
    if version is None:
        return options
    headers = options.get("headers", {}) | {inbound.MCP_PROTOCOL_VERSION_HEADER: version}
    headers[inbound.MCP_METHOD_HEADER] = method
    if isinstance(name := params.get(inbound.NAME_BEARING_METHODS.get(method, "")), str):
        headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
    if schema := listing.get("inputSchema"):
        headers |= inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), params.get("arguments") or {})
    return {**options, "headers": headers}
