"""Turn one client's requests into sandbox calls.

A client can outlive a trial and serve several at once, so what is known of its server, and the live link to it, are
kept for each trial apart.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER, mcp_param_headers, x_mcp_header_map
from mcp_types import INVALID_PARAMS, METHOD_NOT_FOUND

from replaybox._data.options import ToolOptions, parse_options
from replaybox._data.settings import EVERY_LOCAL_TOOL
from replaybox._errors import SandboxError
from replaybox._integrations.mcp import HANDSHAKES, TOOL_LIST, TOOL_LIST_AFTER_CHANGE, from_wrap, spelled_out
from replaybox._integrations.mcp.answers import method_fault_reply, stub_answer, to_answer, to_result, tool_fault_reply
from replaybox._integrations.mcp.catalog import SERVER, Catalog
from replaybox._integrations.mcp.live import Data, OpenTransport, Peer, Route, modern_version, unless_throttled
from replaybox._integrations.mcp.restarts import WRITES_SEEN, Writes
from replaybox._integrations.mcp.servers import Server
from replaybox._isolation.callers import caller
from replaybox._trial import dispatch
from replaybox._trial.running_trial import RunningTrial, TrialLocal
from replaybox._trial.tool import Tool
lazy from replaybox._integrations.mcp.traced import complete_line

_READS = {"completion/complete", "prompts/get", "prompts/list"} | {
    f"resources/{verb}" for verb in ("list", "read", "subscribe", "templates/list", "unsubscribe")
}
_FOLLOW_UP = "mcp_input"
_ROOTS = "mcp_roots"
ADDED = (SERVER, WRITES_SEEN, _FOLLOW_UP, _ROOTS)
"""The arguments of a call that no client gave."""
_ASKED = "asked"
_TOOLS_CHANGED = "toolsChanged"
_MAX_PAGES = 1000

_changed_servers: TrialLocal[set[str]] = TrialLocal(lambda _: set())
"""The servers whose list of tools one of the trial's writes has changed."""


@dataclass
class _TrialState:
    """What one trial knows of the server."""

    trial: RunningTrial
    catalog: Catalog
    name: str
    writes: Writes
    is_on_trial_dir: bool
    is_new: bool = True
    listings: dict[str, Data] | None = None
    tools: dict[str, tuple[ToolOptions | None, Tool]] = field(default_factory=dict)
    """Each tool that has been called, with the options from `wrap` that it was made with."""
    arrival_order: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Calls that have to wait for something first keep the order they arrived in."""


class Connection:
    """One client's connection to one server, which is really opened only when a call has to go live."""

    def __init__(self, server: Server, peer: Peer, transport: OpenTransport | None = None) -> None:
        self.server = server
        self.route = Route(server, peer, transport)
        self._peer = peer
        self._handshakes: dict[str, tuple[Data, CallOptions]] = {}
        self._tools_may_change = True
        self._states = TrialLocal(self._new_state)

    async def request(self, method: str, params: Data, options: CallOptions) -> Data:
        here = caller.get()
        if method == "initialize":
            self.route.handshake = params
        if method in ("ping", "logging/setLevel"):
            return {}
        if not isinstance(here, RunningTrial):
            # `dispatch` lets the backend's own traffic through, and refuses a call that belongs to no trial.
            send = partial(self.route.send, dispatch.trial_of(here), method, params, options)
            tool = Tool(method, ToolOptions(), quiet=True, register=False)
            return dict(await dispatch.acall(tool, {}, lambda _: send()))
        if method == "subscriptions/listen":
            raise MCPError(METHOD_NOT_FOUND, "A sandboxed MCP server sends no events, so there is nothing to listen to")
        state = self._states.of(here)
        if state.is_new:
            state.is_new = False
            if method not in HANDSHAKES and here.mode == "record" and self.route.transport is None:
                await self._record_handshakes(state)
        if method == "tools/call":
            answer = await self._call_tool(state, params, options)
        else:
            answer = await self._call_method(state, method, params, options)
        return to_result(answer, modern=modern_version(params) is not None)

    def _new_state(self, trial: RunningTrial) -> _TrialState:
        for name, value in self.server.secrets.items():
            trial.secrets.add(name, value)
        catalog = Catalog.of(trial)
        name = catalog.name_for(trial, self.server)
        return _TrialState(trial, catalog, name, Writes(trial, name), self.server.is_on_trial_dir)

    async def _record_handshakes(self, state: _TrialState) -> None:
        """An earlier trial opened this client. A later run may open it in this one, whose cassette then needs them."""
        for method, request in list(self._handshakes.items()):
            with suppress(MCPError):
                await self._call_method(state, method, *request)

    async def _call_method(self, state: _TrialState, method: str, params: Data, options: CallOptions) -> Data:
        name = method
        arguments = {SERVER: state.name}
        if method in HANDSHAKES:
            self._handshakes[method] = (params, options)
        if method == "initialize":
            # Which client asks is left out, so that a cassette outlives an upgrade of the agent's framework.
            arguments["protocolVersion"] = params.get("protocolVersion", "")
        else:
            arguments |= {key: value for key, value in params.items() if key != "_meta" and value is not None}
            if version := modern_version(params):
                arguments["protocolVersion"] = version
        if method == TOOL_LIST and state.name in _changed_servers.of(state.trial):
            name = TOOL_LIST_AFTER_CHANGE

        async def invoke(given: Data) -> Data:
            own = {key: value for key, value in given.items() if key in params}
            await self.route.show_roots(state.trial, given.get(_ROOTS))
            sending = self.route.send(state.trial, method, params | own, options)
            return to_answer(method, await unless_throttled(sending, state.trial, is_recorded=tool.recorded))

        tool = _method_tool(state, name)
        if not tool.quiet:
            async with state.arrival_order:
                arguments |= await state.writes.note(tool, arguments) | await self._roots()
        answer: Data = await dispatch.acall(tool, arguments, invoke)
        if method in HANDSHAKES:
            tools = answer.get("capabilities", {}).get("tools") or {}
            self._tools_may_change = bool(tools.get("listChanged"))
        return answer

    async def _call_tool(self, state: _TrialState, params: Data, options: CallOptions) -> Data:
        name, given = params.get("name"), params.get("arguments") or {}
        if not isinstance(name, str) or not name or not isinstance(given, dict):
            raise MCPError(INVALID_PARAMS, "tools/call needs a name, and an object of arguments")
        listings = await self._listings(state, params, options)
        listing = listings.get(name, {})
        tool = _tool(state, name, listing)
        defaults = {key: value for key, value in _defaults(listing).items() if key not in given}
        is_write = tool.is_write(given | defaults)
        added: Data = {}
        if follow_up := {key: params[key] for key in ("inputResponses", "requestState") if key in params}:
            added[_FOLLOW_UP] = follow_up
        if not state.catalog.owns(state.name, name):
            added[SERVER] = state.name
        async with state.arrival_order:
            added |= await state.writes.note(tool, given | defaults) | await self._roots()
        went_live = False

        async def invoke(arguments: Data) -> Data:
            nonlocal went_live
            went_live = True
            own = {key: value for key, value in arguments.items() if key not in defaults and key not in added}
            request = params | {"arguments": own} | arguments.get(_FOLLOW_UP, {})
            await self.route.show_roots(state.trial, arguments.get(_ROOTS))
            with self.route.questions(state.trial) as asked:
                with_headers = _with_argument_headers(options, request, listing)
                sending = self.route.send(state.trial, "tools/call", request, with_headers, write=is_write)
                result = await unless_throttled(sending, state.trial, is_recorded=tool.recorded)
            answer = to_answer("tools/call", result)
            if asked:
                answer[_ASKED] = asked
            if self._tools_may_change and is_write:
                now = await _all_pages(partial(self.route.send, state.trial, TOOL_LIST), params, options)
                if now != listings:
                    answer[_TOOLS_CHANGED] = True
            return answer

        answer = await dispatch.acall(tool, given | defaults | added, invoke)
        if tool.is_stub or not isinstance(answer, dict):
            return stub_answer(answer, listing)
        answer = dict(answer)
        for question in answer.pop(_ASKED, ()):
            if not went_live:
                await self._ask_again(state.trial, name, question)
        if answer.pop(_TOOLS_CHANGED, False):
            _changed_servers.of(state.trial).add(state.name)
            state.listings, state.tools = None, {}
            if modern_version(params) is None:
                await self._peer.tell("notifications/tools/list_changed", None)
        return answer

    async def _roots(self) -> Data:
        roots = await self.route.client_roots()
        return {} if roots is None else {_ROOTS: roots}

    async def _listings(self, state: _TrialState, params: Data, options: CallOptions) -> dict[str, Data]:
        """The server's tools by name. They hold the hints, so they are listed even if the client does not ask."""
        async with state.arrival_order:
            if state.listings is None:
                state.listings = await _all_pages(partial(self._call_method, state, TOOL_LIST), params, options)
                Catalog.of(state.trial).note_tools(state.name, state.listings.values())
                _complete_imported_lines(state, state.listings)
            return state.listings

    async def _ask_again(self, trial: RunningTrial, tool: str, question: Data) -> None:
        """The recorded answer followed the client's reply, so it is only true if the client replies the same way."""
        reply = await self._peer.ask(question["method"], question["params"])
        if reply != question["reply"]:
            trial.stop(
                "miss",
                f"during {tool} the MCP server sent {question['method']}. The recording follows the reply "
                f"{question['reply']!r}, but this client replied {reply!r}.\n\n"
                "The real tool was not called. A cassette holds one reply for each call: use a task for each reply.",
            )


async def _all_pages(
    send: Callable[[Data, CallOptions], Awaitable[Data]], like: Data, options: CallOptions
) -> dict[str, Data]:
    """List tools, speaking the same protocol version as the request `like`."""
    meta = {key: value for key, value in like.get("_meta", {}).items() if key.startswith("io.modelcontextprotocol/")}
    params: Data = {"_meta": meta}
    headers = {name: value for name, value in options.get("headers", {}).items() if name == MCP_PROTOCOL_VERSION_HEADER}
    listings: dict[str, Data] = {}
    for _ in range(_MAX_PAGES):
        try:
            page = await send(params, {"timeout": 60.0, "headers": headers})
        except MCPError:
            break  # A server need not list its tools; then each is taken for a write.
        listings |= {listing["name"]: listing for listing in page.get("tools", ())}
        if not page.get("nextCursor"):
            break
        params = params | {"cursor": page["nextCursor"]}
    return listings


def _with_argument_headers(options: CallOptions, request: Data, listing: Data) -> CallOptions:
    """Modern HTTP requests repeat some arguments as headers, and the arguments may have changed since the client's."""
    if modern_version(request) is None or not (schema := listing.get("inputSchema")):
        return options
    headers = mcp_param_headers(x_mcp_header_map(schema), request.get("arguments") or {})
    return {**options, "headers": options.get("headers", {}) | headers}


def _tool(state: _TrialState, name: str, listing: Data) -> Tool:
    """The server's hint yields to the options given to `wrap`, and those to the suite's."""
    trial, wrapped = state.trial, from_wrap.get().get(name)
    if name in state.tools and state.tools[name][0] is wrapped:
        return state.tools[name][1]
    given = _for_every_tool(state) | spelled_out(wrapped) | spelled_out(trial.settings.mcp.get(name))
    options = {"read_only": state.catalog.is_read_only(name)} | given
    parameters = list(listing.get("inputSchema", {}).get("properties") or ()) or None
    try:
        tool = Tool(name, parse_options(options, f"MCP tool {name}"), parameters=parameters, register=False)
    except SandboxError as error:
        trial.fail(error)
    in_use = trial.cassette.in_use.get(name) if trial.cassette and tool.recorded else None
    if in_use and not in_use.source and in_use != tool.rules:
        fix = "Those given to `wrap` hold for that agent alone: give them once, in the sandbox's or suite's `mcp=`."
        trial.fail(SandboxError(f"The MCP tool {name} is called with different options in one cassette. {fix}"))
    tool.fault_reply, tool.listing = partial(tool_fault_reply, listing), listing
    state.tools[name] = wrapped, tool
    return tool


def _complete_imported_lines(state: _TrialState, listings: dict[str, Data]) -> None:
    """A trace lacks hints and schemas. All tools get theirs now, or a read that is skipped would count as a write."""
    cassette = state.trial.cassette
    if cassette is None or not cassette.file.header.imported:
        return
    for name in listings.keys() & {entry.line.tool for entry in cassette.index.entries if entry.line.span}:
        if state.catalog.owns(state.name, name) and (tool := _tool(state, name, listings[name])).recorded:
            try:
                cassette.retype(name, partial(complete_line, listings[name], _defaults(listings[name])))
                cassette.use(name, tool.rules)
            except SandboxError as error:
                state.trial.fail(error)


def _for_every_tool(state: _TrialState) -> Data:
    return spelled_out(state.trial.settings.mcp.get(EVERY_LOCAL_TOOL)) if state.is_on_trial_dir else {}


def _method_tool(state: _TrialState, name: str) -> Tool:
    trial = state.trial
    # A server on the trial's own folder is started for its `always_run` tools anyway, and then needs no cassette.
    is_started = state.is_on_trial_dir and any(each.always_run for each in trial.settings.mcp.values())
    if name in (*HANDSHAKES, TOOL_LIST) or (is_started and name == TOOL_LIST_AFTER_CHANGE):
        return Tool(name, ToolOptions(read_only=True, scope=(), always_run=is_started), register=False, quiet=True)
    quiet = name == TOOL_LIST_AFTER_CHANGE
    options = (
        {"read_only": quiet or name in _READS} | _for_every_tool(state) | spelled_out(trial.settings.mcp.get(name))
    )
    tool = Tool(name, ToolOptions.model_validate(options), register=False, quiet=quiet)
    tool.fault_reply = method_fault_reply
    return tool


def _defaults(listing: Data) -> Data:
    # Not null: many servers that advertise it as a default reject it as a value.
    properties = listing.get("inputSchema", {}).get("properties") or {}
    described = ((name, schema) for name, schema in properties.items() if isinstance(schema, dict))
    return {name: schema["default"] for name, schema in described if schema.get("default") is not None}
