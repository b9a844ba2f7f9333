"""Decide what becomes of a request: a tool call, model traffic, or nothing of ours."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from replaybox._errors import SandboxError
from replaybox._sandbox import spawning
from replaybox._sandbox.context import Backstage, Stray, place
from replaybox._sandbox.http import answers, credentials, open_settings, signing
from replaybox._sandbox.http.arguments import amend, describe_request
from replaybox._sandbox.http.bodies import Fields
from replaybox._sandbox.http.endpoints import Endpoints
from replaybox._sandbox.http.messages import Request, Response, with_readable_encodings
from replaybox._sandbox.model import keys, recognition
from replaybox._sandbox.model.exchange import Exchange
from replaybox._sandbox.model.fragments import rejoin_secrets
from replaybox._sandbox.network import backstage, check_connection
from replaybox._sandbox.options import ToolOptions
from replaybox._sandbox.outage import Outage, is_outage_status
from replaybox._sandbox.tool import Tool

if TYPE_CHECKING:
    from replaybox._sandbox.world import World

PLAYED_FAILURE = "the connection failed here in the trial that is being played back"
_STORED_MODEL = Tool(
    keys.MODEL_TOOL,
    ToolOptions(read_only=True, scope=()),
    incidental=("headers", keys.PROVIDERS),
    quiet=True,
    register=False,
)


class Line(Protocol):
    """One request's way to the network and back, through the client that made it. Async clients' lines are awaited."""

    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """What the client raises when the connection fails."""

    def send(self, request: Request, late: bool, on_chunk: Callable[[], None]) -> Any:
        """Fetch a whole `Response`. It is `late` if the client has moved on, and may be closed."""

    def forward(self, request: Request, exchange: Exchange | None) -> Any:
        """Fetch the client's own streaming response, and show the exchange its bytes as they pass."""

    def build(self, response: Response) -> Any:
        """Make the client's own response."""

    def failure(self, kind: str) -> Exception:
        """Make the client's own error for a "timeout" or a failed "connection"."""


def is_intercepting() -> bool:
    here = place.get()
    if here is None:
        return spawning.is_guarded()
    return type(here) is not Backstage


def answer(request: Request, line: Line) -> Any:
    """The client's response to a request made while `is_intercepting`."""
    step = _route(request, line)
    if isinstance(step, Call):
        try:
            return step.deliver(step.tool.call(step.arguments, step.invoke))
        finally:
            step.late = True
    with closing(step.pauses()) as pauses:
        for seconds in pauses:
            time.sleep(seconds)
    if step.is_played:
        return _play(step, line)
    with step.watching(), backstage():
        return line.forward(_outgoing(request), step if step.is_kept else None)


async def answer_async(request: Request, line: Line) -> Any:
    step = _route(request, line)
    if isinstance(step, Call):
        try:
            return step.deliver(await step.tool.acall(step.arguments, step.invoke_async))
        finally:
            step.late = True
    with closing(step.pauses()) as pauses:
        for seconds in pauses:
            import asyncio

            await asyncio.sleep(seconds)
    if step.is_played:
        return _play(step, line)
    with step.watching(), backstage():
        return await line.forward(_outgoing(request), step if step.is_kept else None)


def _route(request: Request, line: Line) -> Call | Exchange:
    here = place.get()
    assert not isinstance(here, Backstage)
    world = here.world if isinstance(here, Stray) else here
    if world is not None:
        request = credentials.without_earlier_session(request, world)
    arguments = describe_request(request)
    if "headers" in arguments and arguments["headers"].get("upgrade", "").lower() == "websocket":
        check_connection(request.origin.host, request.origin.port)
        return Exchange(None)
    if world is None or isinstance(here, Stray):
        return _route_without_trial(request, line, world, arguments)
    credentials.note_unnamed_keys(arguments, world)
    endpoints: Endpoints = world.settings.http
    kind = recognition.classify(request, arguments, world.settings.live_hosts)
    if kind == "tool" or endpoints.declares(request.method, arguments["url"]):
        return Call(request, line, world, endpoints, arguments)
    if kind == "housekeeping":
        return Exchange(None)
    stores_model = world.settings.record_model and world.mode != "live"
    exchange = Exchange.of(world, request, arguments, kind)
    return _StoredModelCall(request, line, world, exchange) if stores_model and not exchange.is_played else exchange


def _route_without_trial(request: Request, line: Line, starter: World | None, arguments: Fields) -> Call | Exchange:
    """A bare thread may reach the model and `live_hosts`. Anything else becomes a call, which is refused."""
    settings = [starter.settings] if starter else open_settings[:]
    kind = recognition.classify(request, arguments, tuple(host for each in settings for host in each.live_hosts))
    is_offline = any(each.record_model for each in settings) or (starter and starter.running and starter.script)
    is_declared = any(each.http.declares(request.method, arguments["url"]) for each in settings)
    if kind == "tool" or is_declared or (kind == "model" and is_offline):
        return Call(request, line, starter, Endpoints(), arguments)
    return Exchange(starter if kind == "model" else None)


def _outgoing(request: Request) -> Request:
    return signing.renew(replace(request, headers=with_readable_encodings(request.headers)))


def _play(exchange: Exchange, line: Line) -> Any:
    played = exchange.play()
    if isinstance(played, str):
        raise line.failure(played)
    return line.build(played)


class Call:
    """A request as a tool call."""

    late = False

    def __init__(
        self, request: Request, line: Line, world: World | None, endpoints: Endpoints, arguments: Fields
    ) -> None:
        self.request, self.line, self.world = request, line, world
        self.endpoints = endpoints
        name, self.arguments = endpoints.place(arguments)
        tool = endpoints.tool(name)
        if tool is None:
            raise SandboxError(
                f"{request.method!r} to {request.origin.host!r} is not an HTTP request that can be recorded."
            )
        self.tool = tool
        self._sent: Response | None = None

    @property
    def _is_stored(self) -> bool:
        return self.tool.recorded and (self.world is None or self.world.mode != "live")

    def invoke(self, arguments: Fields) -> Fields:
        try:
            with backstage():  # An `always_run` tool is invoked in the agent's own place.
                return self._describe(self.line.send(self._amend(arguments), self.late, self._check_time))
        except self.line.failures as error:
            self._raise_outage(error)
            raise

    async def invoke_async(self, arguments: Fields) -> Fields:
        try:
            with backstage():
                return self._describe(await self.line.send(self._amend(arguments), self.late, self._check_time))
        except self.line.failures as error:
            self._raise_outage(error)
            raise

    def _amend(self, arguments: Fields) -> Request:
        return amend(self.request, self.arguments, arguments)

    def _check_time(self) -> None:
        """A stream that never ends would hold the trial, and the backend, for ever."""
        if self.world and self.world.stopwatch.overdue():
            self.world.check_time()
            self.world.check()

    def _raise_outage(self, error: Exception) -> None:
        """Where nothing is stored, the agent gets its client's own error instead."""
        if self._is_stored:
            raise Outage(f"{self.request.label} failed: {type(error).__name__}: {error}") from error

    def _describe(self, response: Response) -> Fields:
        if is_outage_status(response.status):
            outage = Outage(f"{self.request.label} answered {response.status} {response.reason}".rstrip())
            if self._is_stored:
                raise outage
            if self.world:
                self.world.unrecorded.backend_failures.append(outage)
        if not self._is_stored:
            self._sent = response
        return answers.describe_response(response)

    def deliver(self, answer: Any) -> Any:
        if self._sent is not None:  # Nothing is stored, so the agent gets the server's own bytes.
            return self.line.build(self._sent.unframed())
        try:
            response = answers.make_response(answers.from_stub(answer) if self.tool.is_stub else answer, self.request)
            if self.request.method == "POST" and self.tool.recorded:
                self._refuse_hidden_model(answer)
        except SandboxError as error:
            assert self.world
            self.world.fail(error)
        return self.line.build(response)

    def _refuse_hidden_model(self, answer: Fields) -> None:
        """A model that is replayed as a tool would make every trial the same, and pass^k a fiction."""
        request = self.request
        if recognition.is_model_reply(self.arguments, answer) and not self.endpoints.declares("POST", request.address):
            raise SandboxError(
                f"{request.label} answers like a model, but was not recognised as one, and replaying it would make "
                f"every trial the same. If it is the agent's model, add {request.origin.authority!r} to live_hosts. "
                f"If it is a tool, declare it: http={{'POST {request.path}': {{'read_only': True}}}}."
            )


class _StoredModelCall(Call):
    """A model request under `record_model`: a read that only the same request, asked as often before, can answer."""

    def __init__(self, request: Request, line: Line, world: World, exchange: Exchange) -> None:
        self.request, self.line, self.world = request, line, world
        self.exchange = exchange
        self.tool = _STORED_MODEL
        self.arguments = exchange.stored_arguments()
        self._sent = None

    def _amend(self, arguments: Fields) -> Request:
        # The model sees what the agent saw, placeholders and recorded ids included.
        unchanged = {"method": self.request.method}
        return amend(self.request, unchanged, unchanged)

    def _describe(self, response: Response) -> Fields:
        assert self.world
        answer = rejoin_secrets(self.exchange.trimmed(super()._describe(response)), self.world.secrets)
        return answer | {keys.PROVIDERS: keys.providers_with_keys()}

    def deliver(self, answer: Any) -> Any:
        return self.line.build(self.exchange.answered(answer))
