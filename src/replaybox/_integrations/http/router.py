"""Decide what becomes of a request: a tool call, model traffic, or nothing of ours."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from replaybox._integrations.http import credentials, signing
from replaybox._integrations.http.arguments import describe_request
from replaybox._integrations.http.bodies import Fields
from replaybox._integrations.http.calls import Adapter, HttpCall, StoredModelCall
from replaybox._integrations.http.endpoints import Endpoints, endpoints_of
from replaybox._integrations.http.frozen_models import kind_of
from replaybox._integrations.http.messages import Request, with_readable_encodings
from replaybox._integrations.http.model_exchange import ModelExchange
from replaybox._integrations.http.observed_exchange import GraderExchange
from replaybox._integrations.http.sign_in import with_known_tokens, with_real_credentials
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._integrations.unrecorded.hosted_tools import check_model_request
from replaybox._isolation import spawning, stopwatch
from replaybox._isolation.callers import BareThread, Unintercepted, caller
from replaybox._isolation.hook_errors import own_work
from replaybox._isolation.network import check_connection, unintercepted
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, run_blocking
from replaybox._trial import dispatch
from replaybox._trial.running_trial import RunningTrial

_TICK = 0.05


class _NotACall(NamedTuple):
    """A request that no cassette answers: it is sent on, or played back from a stored trial."""

    exchange: ModelExchange | None = None
    """Follows it, if it is part of a trial's conversation."""
    trial: RunningTrial | None = None
    """The trial whose limit on model requests it obeys."""
    of_grader: GraderExchange | None = None


def is_intercepting() -> bool:
    here = caller.get()
    if here is None:
        return spawning.is_guarded()
    return type(here) is not Unintercepted or here.bill is not None


def answer(request: Request, adapter: Adapter) -> Any:
    """The client's response to a request made while `is_intercepting`."""
    route = _route(request, adapter)
    if not isinstance(route, HttpCall):
        return run_blocking(_pass_on(request, adapter, route, BLOCKING))
    try:
        return route.deliver(dispatch.call(route.tool, route.arguments, route.invoke))
    finally:
        route.is_late = True


async def answer_async(request: Request, adapter: Adapter) -> Any:
    route = _route(request, adapter)
    if not isinstance(route, HttpCall):
        return await _pass_on(request, adapter, route, AWAITING)
    try:
        return route.deliver(await dispatch.acall(route.tool, route.arguments, route.invoke_async))
    finally:
        route.is_late = True


def _route(request: Request, adapter: Adapter) -> HttpCall | _NotACall:
    here = caller.get()
    if type(here) is Unintercepted and here.bill is not None:
        return _route_of_grader(request, here.bill)
    trial = dispatch.trial_of(here)
    if trial is not None:
        request = credentials.without_earlier_session(request, trial)
    arguments = describe_request(request)
    if "headers" in arguments and arguments["headers"].get("upgrade", "").lower() == "websocket":
        check_connection(request.origin.host, request.origin.port)
        return _NotACall()
    if trial is None or isinstance(here, BareThread):
        return _route_without_trial(request, adapter, trial, arguments)
    credentials.note_unnamed_keys(arguments, trial)
    endpoints = endpoints_of(trial.settings)
    kind = kind_of(request, arguments, trial.settings.live_hosts)
    if kind == "tool" or endpoints.declares(request.method, arguments["url"]):
        return HttpCall(request, adapter, trial, *endpoints.call_for(arguments))
    if kind == "housekeeping":
        return _NotACall()
    if kind == "model" and not trial.settings.record_model:
        check_model_request(request.path, arguments.get("json"))
    exchange = ModelExchange(trial, request, arguments, kind)
    if trial.settings.record_model and trial.mode != "live" and exchange.stored is None:
        return StoredModelCall(request, adapter, trial, exchange)
    return _NotACall(exchange, trial)


def _route_of_grader(request: Request, bill: list[Any]) -> _NotACall:
    """Whatever a grader asks for is sent on."""
    arguments = describe_request(request)
    kind = kind_of(request, arguments, tuple(host for each in spawning.open_settings() for host in each.live_hosts))
    is_model = kind not in ("tool", "housekeeping")
    return _NotACall(of_grader=GraderExchange(request, arguments.get("json"), bill) if is_model else None)


def _route_without_trial(
    request: Request, adapter: Adapter, starter: RunningTrial | None, arguments: Fields
) -> HttpCall | _NotACall:
    """A bare thread may reach the model and `live_hosts`. Anything else becomes a call, which is refused."""
    settings = [starter.settings] if starter else spawning.open_settings()
    kind = kind_of(request, arguments, tuple(host for each in settings for host in each.live_hosts))
    is_played_back = starter and starter.running and MODEL_TRAFFIC.of(starter).script
    is_offline = is_played_back or any(each.record_model for each in settings)
    is_declared = any(endpoints_of(each).declares(request.method, arguments["url"]) for each in settings)
    if kind == "tool" or is_declared or (kind == "model" and is_offline):
        return HttpCall(request, adapter, starter, *Endpoints().call_for(arguments))
    if kind == "model":
        check_model_request(request.path, arguments.get("json"))
    return _NotACall(trial=starter if kind == "model" else None)


async def _pass_on(request: Request, adapter: Adapter, route: _NotACall, wait: Waiter) -> Any:
    exchange, trial, of_grader = route
    with exchange.watching() if exchange else nullcontext():
        if exchange and exchange.stored is not None:
            await _sleep(exchange.playback_delay, route, wait)
        else:
            if trial and (limiter := trial.settings.model_limiter) and (delay := limiter.delay()) > 0:
                with trial.waiting():
                    await _sleep(delay, route, wait)
            request = await with_real_credentials(request, trial, wait) if trial else request
            request = with_known_tokens(request) if of_grader else request
            outgoing = signing.renew(replace(request, headers=with_readable_encodings(request.headers)))
            with unintercepted():
                return await wait.settle(adapter.forward(outgoing, exchange or of_grader))
    played = exchange.play()
    if isinstance(played, str):
        raise adapter.failure(played)
    return own_work(adapter.build, played)


async def _sleep(seconds: float, route: _NotACall, wait: Waiter) -> None:
    """Sleep in short steps, so that a trial that has been stopped does not sit the whole time out."""
    end = stopwatch.now() + seconds
    while (left := end - stopwatch.now()) > 0:
        await wait.sleep(min(left, _TICK))
        if route.exchange and route.trial:
            route.trial.check()
