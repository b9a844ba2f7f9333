"""Decide what becomes of a request: a tool call, model traffic, or nothing of ours."""

import time
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from replaybox._integrations.http import credentials, open_settings, signing
from replaybox._integrations.http.arguments import describe_request
from replaybox._integrations.http.bodies import Fields
from replaybox._integrations.http.calls import Call, Line, StoredModelCall
from replaybox._integrations.http.endpoints import Endpoints, endpoints_of
from replaybox._integrations.http.messages import Request, with_readable_encodings
from replaybox._integrations.llm import recognition
from replaybox._integrations.llm.exchange import Exchange
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._isolation import spawning
from replaybox._isolation.callers import BareThread, Unintercepted, caller
from replaybox._isolation.network import check_connection, unintercepted
from replaybox._trial import dispatch

if TYPE_CHECKING:
    from replaybox._trial.running_trial import RunningTrial

PLAYED_FAILURE = "the connection failed here in the trial that is being played back"


def is_intercepting() -> bool:
    here = caller.get()
    if here is None:
        return spawning.is_guarded()
    return type(here) is not Unintercepted


def answer(request: Request, line: Line) -> Any:
    """The client's response to a request made while `is_intercepting`."""
    step = _route(request, line)
    if isinstance(step, Call):
        try:
            return step.deliver(dispatch.call(step.tool, step.arguments, step.invoke))
        finally:
            step.late = True
    with closing(step.pauses()) as pauses:
        for seconds in pauses:
            time.sleep(seconds)
    if step.is_played:
        return _play(step, line)
    with step.watching(), unintercepted():
        return line.forward(_outgoing(request), step if step.is_kept else None)


async def answer_async(request: Request, line: Line) -> Any:
    step = _route(request, line)
    if isinstance(step, Call):
        try:
            return step.deliver(await dispatch.acall(step.tool, step.arguments, step.invoke_async))
        finally:
            step.late = True
    with closing(step.pauses()) as pauses:
        for seconds in pauses:
            import asyncio

            await asyncio.sleep(seconds)
    if step.is_played:
        return _play(step, line)
    with step.watching(), unintercepted():
        return await line.forward(_outgoing(request), step if step.is_kept else None)


def _route(request: Request, line: Line) -> Call | Exchange:
    here = caller.get()
    assert not isinstance(here, Unintercepted)
    trial = dispatch.trial_of(here)
    if trial is not None:
        request = credentials.without_earlier_session(request, trial)
    arguments = describe_request(request)
    if "headers" in arguments and arguments["headers"].get("upgrade", "").lower() == "websocket":
        check_connection(request.origin.host, request.origin.port)
        return Exchange(None)
    if trial is None or isinstance(here, BareThread):
        return _route_without_trial(request, line, trial, arguments)
    credentials.note_unnamed_keys(arguments, trial)
    endpoints = endpoints_of(trial.settings)
    kind = recognition.classify(request, arguments, trial.settings.live_hosts)
    if kind == "tool" or endpoints.declares(request.method, arguments["url"]):
        return Call(request, line, trial, endpoints, arguments)
    if kind == "housekeeping":
        return Exchange(None)
    stores_model = trial.settings.record_model and trial.mode != "live"
    exchange = Exchange.of(trial, request, arguments, kind)
    return StoredModelCall(request, line, trial, exchange) if stores_model and not exchange.is_played else exchange


def _route_without_trial(
    request: Request, line: Line, starter: RunningTrial | None, arguments: Fields
) -> Call | Exchange:
    """A bare thread may reach the model and `live_hosts`. Anything else becomes a call, which is refused."""
    settings = [starter.settings] if starter else open_settings[:]
    kind = recognition.classify(request, arguments, tuple(host for each in settings for host in each.live_hosts))
    is_offline = any(each.record_model for each in settings) or (
        starter and starter.running and MODEL_TRAFFIC.of(starter).script
    )
    is_declared = any(endpoints_of(each).declares(request.method, arguments["url"]) for each in settings)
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
