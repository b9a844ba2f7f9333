"""Notice a model that would be replayed as a tool, which makes every trial the same and pass^k a fiction."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from replaybox._data.transcript import Call
from replaybox._errors import SandboxError
from replaybox._integrations.http.arguments import describe_request
from replaybox._integrations.http.bodies import BODY_FIELDS
from replaybox._integrations.http.endpoints import endpoints_of, is_request, whole_url
from replaybox._integrations.http.messages import Request, header, split_url
from replaybox._integrations.llm import recognition
from replaybox._integrations.llm.replies import read_conversation
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._trial.running_trial import RunningTrial

_SAMPLING = frozenset({"temperature", "top_p", "max_tokens", "max_new_tokens"})
_SHORTEST_QUOTED_PROMPT = 12
"""A shorter prompt counts only as a whole line, or after a label, since a text may hold its words by chance."""


def kind_of(request: Request, arguments: Mapping[str, Any], live_hosts: tuple[str, ...]) -> recognition.Kind:
    origin, sdk = request.origin, header(request.headers, "user-agent")
    body = arguments.get("json")
    return recognition.classify(request.method, origin.host, origin.port, request.path, body, live_hosts, sdk)


def is_watched() -> bool:
    """Whether the running code is a tool that is being recorded, and that has not been allowed a model."""
    here = caller.get()
    if not (isinstance(here, Unintercepted) and here.trial and here.live_call):
        return False
    return not (here.live_call.may_ask_model or here.trial.settings.record_model)


def refuse_inside_tool(method: str, read_request: Callable[[], Request]) -> None:
    """Stop a watched tool from asking a chat model."""
    if method.upper() != "POST" or not is_watched():
        return
    here = caller.get()
    assert isinstance(here, Unintercepted) and here.trial and here.live_call
    settings, tool = here.trial.settings, here.live_call.tool
    arguments = describe_request(request := read_request())
    if kind_of(request, arguments, settings.live_hosts) in ("tool", "housekeeping"):
        return
    is_declared = endpoints_of(settings).declares("POST", request.address)
    if recognition.asks_for_a_turn(request.path, arguments.get("json")) and not is_declared:
        here.trial.fail(
            SandboxError(
                f"Tool {tool} asks a model ({request.label}), and replaying its answer would make every trial the "
                "same. If that model is part of the agent, give the tool always_run=True, so that it stays live. If "
                "it is part of the backend, give the tool record_model=True."
            )
        )


def refuse_recorded_agent(trial: RunningTrial) -> None:
    """In a finished trial that asked no known model, an endpoint that was sent the task's prompt may be the model."""
    calls = [each for each in list(trial.transcript) if isinstance(each, Call) and "url" in each.encoded_args]
    if not calls:
        return
    prompt = trial.view.prompt
    if trial.mode == "live" or not isinstance(prompt, str) or not prompt.strip() or MODEL_TRAFFIC.of(trial).exchanges:
        return
    endpoints = endpoints_of(trial.settings)
    for call in calls:
        args = call.encoded_args
        if call.source not in ("cassette", "live") or not is_request(endpoints, call.tool, args):
            continue
        if _has_prompt(args, prompt.strip()) and not endpoints.declares(args["method"], whole_url(args)):
            origin, path = split_url(whole_url(args))
            sent_prompt = "was sent the task's prompt in a trial that asked no model"
            trial.fail(which_is_it(Request(args["method"], origin, path, [], b""), sent_prompt))


def which_is_it(request: Request, evidence: str) -> SandboxError:
    return SandboxError(
        f"{request.label} {evidence}, and replaying a model would make every trial the same. If it is the agent's "
        f"model, add {request.origin.authority!r} to live_hosts. If it is a tool, declare it: "
        f"http={{'{request.method} {request.path}': {{'read_only': True}}}}, without read_only if it writes."
    )


def _has_prompt(arguments: Mapping[str, Any], prompt: str) -> bool:
    """Anywhere in a request, it must be whole. A piece, or a rewording, counts only where a model would take it."""
    if any(_quotes(text, prompt) for text in _texts([arguments.get(part) for part in ("query", *BODY_FIELDS)])):
        return True
    body = arguments.get("json")
    if not isinstance(body, dict):
        return False
    if any(read_conversation(body)) and not _SAMPLING.isdisjoint({*body, *_nested_names(body)}):
        return True
    turns = read_conversation({name: body.get(name) for name in ("prompt", "messages")})
    return any(role == "user" and text in prompt for role, text in turns)


def _nested_names(body: Mapping[str, Any]) -> list[str]:
    return [name for value in body.values() if isinstance(value, dict) for name in value]


def _quotes(text: str, prompt: str) -> bool:
    if len(prompt) >= _SHORTEST_QUOTED_PROMPT:
        return prompt in text
    return re.search(rf"(^|[:>\]])\s*{re.escape(prompt)}\s*($|[<\[])", text, re.MULTILINE) is not None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
