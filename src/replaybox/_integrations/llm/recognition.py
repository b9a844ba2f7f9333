"""Tell model traffic from a tool's, by the table in `_isolation.providers`. Pure.

Both mistakes are costly: a model taken for a tool fakes a perfect pass^k, and a tool taken for a model runs live. So
unless the host or the SDK is a provider's own, the path and the body must both be a model API's.
"""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, Literal

from replaybox._integrations.llm import replies
from replaybox._isolation.providers import PROVIDERS, Route, is_listed, provider_at, provider_of_sdk

type Kind = Literal["model", "live host", "housekeeping", "tool"]
"""Housekeeping is what a model's SDK or a trace exporter does on the side. It is neither recorded nor kept."""

_ROUTES = tuple(dict.fromkeys(route for provider in PROVIDERS for route in provider.routes))
# OTLP, Zipkin, LangSmith, Langfuse and Sentry.
_TRACE_EXPORT = re.compile(
    r"/(v1/(traces|metrics|logs)|api/v2/spans|runs/(multipart|batch)|api/public/ingestion|api/\d+/envelope)/?$"
)
_OPTIONAL_MODEL = "/deployments/"
# A survey has responses too, and a task can be completed.
_EVERYDAY_PATH = re.compile(r"(?<!/chat)(?<!/agents)/(responses|completions?|complete|show)/?$")
_CHAT_PATH = re.compile(r"((^|/v\d\w*|/api)/(messages(/count_tokens)?|chat)|/invocations(-response-stream)?)/?$")
_ROW_IN_PATH = re.compile(r"/\d+/\w+/?$")
_NOT_A_TURN = re.compile(
    r"embed|count[-_]?tokens|input_tokens|moderations|tokenize|rerank|/guardrail/|/(images|audio|videos|ocr)\b"
    r"|/classif|:predict|/model/[^/]*(image|canvas|stability)",
    re.IGNORECASE,
)
_SAMPLING = frozenset({"max_tokens", "max_completion_tokens", "temperature", "top_p", "stream", "tools"})
_CHAT_FIELDS = _SAMPLING | {
    *("model", "messages", "system", "stop", "stop_sequences", "seed", "n", "user", "metadata", "top_k", "thinking"),
    *("tool_choice", "parallel_tool_calls", "response_format", "stream_options", "reasoning_effort", "options"),
}
_MODEL_FIELDS = _CHAT_FIELDS | {
    *("input", "prompt", "instructions", "previous_response_id", "conversation", "include", "store", "text"),
    *("reasoning", "max_output_tokens", "max_tokens_to_sample", "n_predict", "truncation", "background", "logprobs"),
    *("service_tier", "prompt_cache_key", "safety_identifier", "suffix", "echo", "format", "think", "keep_alive"),
    "verbose",
}
_ROLES = ("system", "developer", "user", "assistant", "tool", "model")
_PROMPTS = frozenset({"messages", "message", "contents", "prompt", "input", "inputs", "inputText"})
_CONVERSATION_FIELDS = ("conversation", "conversation_id", "sessionId")


def classify(
    method: str, host: str, port: int, path: str, body: Any, live_hosts: tuple[str, ...], user_agent: str = ""
) -> Kind:
    """`body` is the request's JSON, if it has any."""
    fields = body if isinstance(body, dict) else {}
    if method == "POST" and _is_chat(path, fields):
        return "model"
    own = [provider for provider in (provider_at(host), provider_of_sdk(user_agent)) if provider]
    # Most requests of tools have neither a provider nor a body, and need not be tried against the routes.
    if own or fields or "resp_" in path:
        for route in _routes_to(method, path):
            if any(route in provider.routes for provider in own) or _has_body_of(route, path, fields):
                return "housekeeping" if route.is_aside else "model"
    if live_hosts and is_listed(host, port, live_hosts):
        return "housekeeping" if method == "POST" and _TRACE_EXPORT.search(path) else "live host"
    return "tool"


def is_turn(path: str) -> bool:
    """Whether a model's endpoint writes an answer, rather than measuring a text or making a picture."""
    return not _NOT_A_TURN.search(path)


def asks_for_a_turn(path: str, body: Any) -> bool:
    """Whether a request to a model gives it a prompt to answer."""
    return is_turn(path) and isinstance(body, dict) and not _PROMPTS.isdisjoint(body)


def conversation_of(method: str, path: str, body: Any) -> str | None:
    """The id of the conversation, kept by the server, to which a model request adds."""
    if method != "POST":
        return None
    for route in _routes_to(method, path):
        if (found := _ending(route).search(path)) and found.groupdict().get("conversation") not in (None, "runs"):
            return found["conversation"]
    named = next(filter(None, map(body.get, _CONVERSATION_FIELDS)), None) if isinstance(body, dict) else None
    named = named.get("id") if isinstance(named, dict) else named
    return named if isinstance(named, str) else None


def is_model_reply(arguments: Mapping[str, Any], answer: Mapping[str, Any]) -> bool:
    """Whether a request that was taken for a tool's sent a prompt and got a model's reply, or opened a conversation."""
    body, reply = arguments.get("json"), answer.get("json")
    if isinstance(reply, dict) and reply.get("object") == "conversation" and str(reply.get("id")).startswith("conv_"):
        return True
    return isinstance(body, dict) and not _PROMPTS.isdisjoint(body) and replies.is_from_model(answer)


@cache
def _ending(route: Route) -> re.Pattern[str]:
    return re.compile(rf"(?:{route.path})/?$")


@lru_cache(maxsize=1024)
def _routes_to(method: str, path: str) -> tuple[Route, ...]:
    return tuple(route for route in _ROUTES if method in route.methods.split() and _ending(route).search(path))


def _has_body_of(route: Route, path: str, body: dict[str, Any]) -> bool:
    present = {*body, "model"} if _OPTIONAL_MODEL in path else set(body)
    for needed in map(str.split, route.bodies):
        if present.issuperset(needed):
            others = present.difference(needed)
            return not others or not _EVERYDAY_PATH.search(path) or not _MODEL_FIELDS.isdisjoint(others)
    return False


def _is_chat(path: str, body: dict[str, Any]) -> bool:
    """A backend may be sent a conversation to keep, so under any other path it takes a model's settings to tell."""
    turns = body.get("messages")
    if not (isinstance(turns, list) and any(isinstance(each, dict) and each.get("role") in _ROLES for each in turns)):
        return False
    if path.rstrip("/").endswith("/chat/completions"):
        return True
    if not isinstance(body.get("model"), str):
        return False
    has_settings = not _SAMPLING.isdisjoint(body)
    if _CHAT_PATH.search(path):
        return has_settings or body.keys() <= _MODEL_FIELDS
    return has_settings and body.keys() <= _CHAT_FIELDS and not _ROW_IN_PATH.search(path)
