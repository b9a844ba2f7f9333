"""Decide what becomes of a request: a tool call, model traffic, or nothing of ours."""

from __future__ import annotations

import time
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from replaybox._sandbox import spawning
from replaybox._sandbox.context import Backstage, Stray, place
from replaybox._sandbox.http import credentials, open_settings, signing
from replaybox._sandbox.http.arguments import describe_request
from replaybox._sandbox.http.bodies import Fields
from replaybox._sandbox.http.calls import Call, Line, StoredModelCall
from replaybox._sandbox.http.endpoints import Endpoints
from replaybox._sandbox.http.messages import Request, with_readable_encodings
from replaybox._sandbox.model import recognition
from replaybox._sandbox.model.exchange import Exchange
from replaybox._sandbox.network import backstage, check_connection

if TYPE_CHECKING:
    from replaybox._sandbox.world import World

PLAYED_FAILURE = "the connection failed here in the trial that is being played back"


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
    return StoredModelCall(request, line, world, exchange) if stores_model and not exchange.is_played else exchange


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
