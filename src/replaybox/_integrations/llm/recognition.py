"""Tell model traffic from a tool's. Pure.

Both mistakes are costly: a model taken for a tool fakes a perfect pass^k, and a tool taken for a model runs live. So
away from a provider's own host, the path and the body must both be a model API's.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from replaybox._integrations.llm import replies
from replaybox._isolation.live_hosts import is_listed, is_provider

type Kind = Literal["model", "live host", "housekeeping", "tool"]
"""Housekeeping is what a model's SDK does on the side. It is neither recorded nor part of the trial."""

# What a provider keeps for its users is a backend like any other.
_PROVIDER_STORAGE = re.compile(
    r"/(files|uploads|vector_stores|batches|fine_tuning|organizations?|corpora|fileSearchStores|datasets|indexes)(/|$)"
)
_TOKENIZER_FILES = "openaipublic.blob.core.windows.net"
_OPTIONAL_MODEL = "/deployments/"
_SHAPES: list[tuple[re.Pattern[str], tuple[tuple[str, ...], ...]]] = [
    # The end of the path, and the sets of fields of which the body must have one.
    (re.compile(rf"{path}/?$"), bodies)
    for path, bodies in {
        r"/responses(/compact|/input_tokens)?": (
            ("model", "input"),
            ("model", "previous_response_id"),
            ("model", "conversation"),
        ),
        r"/v1/responses": (("prompt",),),
        r"/(completions?|complete)": (("model", "prompt"), ("prompt", "max_tokens"), ("prompt", "n_predict")),
        r"/chat/completions": (("model", "messages"),),
        r"/v1/messages": (("model", "previous_message_id"),),
        r"/api/generate": (("model", "prompt"),),
        r"/(embeddings|api/embed)": (("model", "input"), ("model", "prompt")),
        r"/v1\w*/interactions": (("model", "input"),),
        r":(generateContent|streamGenerateContent|countTokens)": (("contents",),),
        r":(embedContent|batchEmbedContents)": (("content",), ("requests",)),
        r":(rawPredict|streamRawPredict)": (("messages",),),
        r"/model/.+/(converse|converse-stream)": (("messages",),),
        r"/model/.+/invoke(-with-response-stream)?": (("messages",), ("prompt",), ("inputText",)),
    }.items()
]
# A survey has responses too, and a task can be completed.
_EVERYDAY_PATH = re.compile(r"(?<!/chat)/(responses|completions?|complete)/?$")
_MODEL_API_PATH = re.compile(r"/(messages/count_tokens|invocations)/?$")
_CHAT_PATH = re.compile(r"/(v1/messages|chat)/?$")
_ROW_IN_PATH = re.compile(r"/\d+/\w+/?$")
_STORED_RESPONSE = re.compile(r"/v1/responses/resp_\w+")
_SAMPLING = frozenset({"max_tokens", "max_completion_tokens", "temperature", "top_p", "stream", "tools"})
_CHAT_FIELDS = _SAMPLING | {
    *("model", "messages", "system", "stop", "stop_sequences", "seed", "n", "user", "metadata", "top_k", "thinking"),
    *("tool_choice", "parallel_tool_calls", "response_format", "stream_options", "reasoning_effort", "options"),
}
_OLLAMA_FIELDS = frozenset({"format", "keep_alive", "think"})
_MODEL_FIELDS = _CHAT_FIELDS | {
    *("input", "prompt", "instructions", "previous_response_id", "conversation", "include", "store", "text"),
    *("reasoning", "max_output_tokens", "max_tokens_to_sample", "n_predict", "truncation", "background", "logprobs"),
    *("service_tier", "prompt_cache_key", "safety_identifier", "suffix", "echo"),
}
_ROLES = ("system", "developer", "user", "assistant", "tool", "model")
_PROMPTS = frozenset({"messages", "contents", "prompt", "input", "inputs"})


def classify(method: str, host: str, port: int, path: str, body: Any, live_hosts: tuple[str, ...]) -> Kind:
    """`body` is the request's JSON, if it has any."""
    if method == "POST" and isinstance(body, dict):
        if _has_model_shape(path, body):
            return "model"
        if path.endswith("/v1/traces/ingest") and is_provider(host):
            return "housekeeping"
    if host == _TOKENIZER_FILES and method == "GET":
        return "housekeeping"
    if live_hosts and is_listed(host, port, live_hosts):
        return "live host"
    if is_provider(host):
        return "tool" if _PROVIDER_STORAGE.search(path) else "model"
    return "model" if method == "GET" and "resp_" in path and _STORED_RESPONSE.search(path) else "tool"


def is_model_reply(arguments: Mapping[str, Any], answer: Mapping[str, Any]) -> bool:
    """Whether a request that was taken for a tool's sent a prompt and got a model's reply."""
    body = arguments.get("json")
    return isinstance(body, dict) and not _PROMPTS.isdisjoint(body) and replies.is_from_model(answer)


def _is_conversation(messages: Any) -> bool:
    return isinstance(messages, list) and any(
        isinstance(each, dict) and each.get("role") in _ROLES for each in messages
    )


def _asks_for_a_turn(path: str, body: dict[str, Any]) -> bool:
    """A backend that saves chats is also sent a model's name and messages, often at a path that ends alike."""
    if _MODEL_API_PATH.search(path):
        return True
    if _ROW_IN_PATH.search(path):
        return False
    samples, has_only_chat_fields = not _SAMPLING.isdisjoint(body), body.keys() <= _CHAT_FIELDS | _OLLAMA_FIELDS
    if _CHAT_PATH.search(path):
        return samples or has_only_chat_fields
    return samples and (has_only_chat_fields or (path.rstrip("/").endswith("/messages") and "max_tokens" in body))


def _has_model_shape(path: str, body: dict[str, Any]) -> bool:
    if _is_conversation(body.get("messages")):
        if path.rstrip("/").endswith("/chat/completions") or (path.endswith("/v1/messages") and "max_tokens" in body):
            return True
        if isinstance(body.get("model"), str) and _asks_for_a_turn(path, body):
            return True
    present = {*body, "model"} if _OPTIONAL_MODEL in path else set(body)
    for ending, bodies in _SHAPES:
        if ending.search(path) and (needed := next(filter(present.issuperset, bodies), None)):
            others = present.difference(needed)
            return not others or not _EVERYDAY_PATH.search(path) or not _MODEL_FIELDS.isdisjoint(others)
    return False
