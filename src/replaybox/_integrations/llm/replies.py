"""Read what was said, by which model and at what cost, from the providers' wire formats. Pure.

Nothing here raises on a format that it does not know: it just finds less.
"""

import re
from base64 import b64decode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from replaybox._integrations.llm.failures import is_transient
from replaybox._integrations.llm.frames import Frame, parse, read_frames

UNFINISHED = "unfinished"
EVENT = re.compile(r"^(?:data:)? ?(\{.*)", re.MULTILINE)
_INPUT = (
    *("prompt_tokens", "input_tokens", "promptTokenCount", "inputTokens", "prompt_eval_count", "total_input_tokens"),
    *("prompt_token_count", "inputTokenCount", "inputTextTokenCount"),
)
# Anthropic and Bedrock count cached input apart; the others include it.
_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens", "cacheReadInputTokens", "cacheWriteInputTokens")
_OUTPUT = (
    *("completion_tokens", "output_tokens", "candidatesTokenCount", "outputTokens", "eval_count"),
    *("total_output_tokens", "generation_token_count", "outputTokenCount"),
)
_THINKING = ("thoughtsTokenCount", "total_thought_tokens")
# Cohere gives what it bills, and then what the model read and wrote.
_USAGE_PATHS = (
    *((name, part) for name in ("usage", "meta") for part in ("billed_units", "tokens")),
    *((name,) for name in ("usage", "usageMetadata", "amazon-bedrock-invocationMetrics")),
)
_COUNTED_HEADERS = {
    "x-amzn-bedrock-input-token-count": "inputTokenCount",
    "x-amzn-bedrock-output-token-count": "outputTokenCount",
}
_REPLY_FIELDS = frozenset({"stop_reason", "eval_count", "tokens_predicted", "generated_text", "finish_reason"})
_STREAM_BEGINS = re.compile(r'"(choices|message_start|response\.created)"')
_STREAM_ENDS = re.compile(
    r'''\[DONE\]|"(finish_reason|stop_reason)": ?"|"(message_stop|error|response\.(completed|failed|incomplete))"'''
)
_TEXT_PATHS: tuple[tuple[str | int, ...], ...] = (
    *(("choices", 0, name) for name in ("message", "delta", "text")),
    ("candidates", 0, "content"),
    ("output", "message"),
    ("delta", "message"),
    ("results", 0, "outputText"),
    *((name,) for name in ("content", "content_block", "delta", "output", "message", "response", "step", "steps")),
    *((name,) for name in ("outputs", "generation", "generations", "outputText", "completion", "text")),
)
"""Where an event may hold its text. The first that is not empty counts."""
_TEXT_TYPES = (
    *("text", "input_text", "output_text", "text_delta", "message"),
    *("model_output", "user_input", "message.input", "message.output"),
)
_ROLES = {"model": "assistant", "developer": "system", "chatbot": "assistant"}
_ROLE_OF_STEP = {"user_input": "user", "model_output": "assistant"}


@dataclass(slots=True)
class Reply:
    """What could be read from one response of a model."""

    text: str = ""
    model: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    usage: dict[str, Any] = field(default_factory=dict)
    """The counts as the provider gave them, which tell cached tokens apart."""
    service_tier: str | None = None
    failure: str | None = None
    """A provider's failure that was reported inside a successful response."""


def read_reply(answer: Mapping[str, Any]) -> Reply:
    reply, pieces = Reply(), []
    headers = {name.lower(): str(value) for name, value in answer.get("headers", {}).items()}
    counts = {
        count: int(headers[name]) for name, count in _COUNTED_HEADERS.items() if headers.get(name, "").isdecimal()
    }
    for event in events_in(answer):
        pieces.append(_text_of_event(event))
        for holder in (event, *map(event.get, ("message", "response", "interaction", "delta"))):
            if not isinstance(holder, dict):
                continue
            if isinstance(model := holder.get("model") or holder.get("modelVersion"), str):
                reply.model = model
            for name in ("usage", "usageMetadata"):
                if isinstance(given := holder.get(name), dict):
                    reply.usage |= {
                        key: n for key, n in given.items() if n is not None and not (key in reply.usage and n == 0)
                    }
            if isinstance(tier := holder.get("service_tier") or reply.usage.get("service_tier"), str):
                reply.service_tier = tier
            if (error := holder.get("error")) and is_transient(error):
                reply.failure = str(_at(error, "message") or error)
            for usage in (holder, *(_at(holder, *path) for path in _USAGE_PATHS if path[0] in holder)):
                if isinstance(usage, dict):  # A stream's counts are running totals.
                    counts.update((name, int(n)) for name, n in usage.items() if type(n) in (int, float) and n)
        if event.get("type") == "error" and is_transient(event.get("code")):
            reply.failure = str(event.get("message"))
    if answer.get(UNFINISHED):
        reply.failure = "the connection closed before the stream's last event"
    reply.text = "".join(pieces)
    cached = 0 if "prompt_tokens" in counts else sum(counts.get(name, 0) for name in _CACHED)
    reply.input_tokens = max(counts.get(name, 0) for name in _INPUT) + cached
    reply.output_tokens = max(counts.get(name, 0) for name in _OUTPUT) + sum(counts.get(name, 0) for name in _THINKING)
    return reply


def is_unfinished(answer: Mapping[str, Any]) -> bool:
    """Whether this is the start of a stream whose format has a last event, without that event."""
    text = answer.get("text", "")
    return bool(_STREAM_BEGINS.search(text)) and not _STREAM_ENDS.search(text)


def is_from_model(answer: Mapping[str, Any]) -> bool:
    return any(
        _at(event, "choices", 0, "message")
        or _at(event, "choices", 0, "delta")
        or _at(event, "candidates", 0, "content")
        or not _REPLY_FIELDS.isdisjoint(event)
        or event.get("type") in ("message_start", "response.created")
        or event.get("object") in ("response", "text_completion", "conversation.response")
        for event in events_in(answer)
    )


def read_conversation(body: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The role and text of each turn in a request. Tool calls and their results are in the transcript as calls."""
    for name in ("system", "instructions", "systemInstruction", "system_instruction", "preamble"):
        if text := _text(body.get(name)):
            yield "system", text
    names = ("messages", "contents", "input", "inputs", "prompt", "message", "inputText")
    for turns in (body.get("chat_history"), next(filter(None, map(body.get, names)), None)):
        for turn in turns if isinstance(turns, list) else [turns]:
            if (role := _role(turn)) not in ("tool", "function") and (text := _text(turn)):
                yield _ROLES.get(role, role), text


def _role(turn: Any) -> str:
    if not isinstance(turn, dict) or ("role" not in turn and ("parts" in turn or "text" in turn)):
        return "user"
    return str(turn.get("role") or _ROLE_OF_STEP.get(str(turn.get("type")), "tool")).lower()


def _at(value: Any, *path: str | int) -> Any:
    for step in path:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and value else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(map(_text, content))
    if not isinstance(content, dict) or content.get("thought"):
        return ""
    if content.get("type", "text") not in _TEXT_TYPES:
        return ""
    return _text(content.get("text") or content.get("content") or content.get("parts") or content.get("message"))


def _text_of_event(event: dict[str, Any]) -> str:
    if str(event.get("type")).startswith("response."):  # Its other events say the same text again.
        return _text(event.get("delta")) if event["type"] == "response.output_text.delta" else ""
    if event.get("event_type") == "stream-end":  # So does Cohere's last.
        return ""
    found = next(filter(None, (_at(event, *path) for path in _TEXT_PATHS)), None)
    # Gemini's steps may begin with what the user said.
    parts = found if isinstance(found, list) else [found]
    return _text([part for part in parts if _at(part, "type") != "user_input"])


def events_in(answer: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The JSON objects in a body: one, an array, server-sent events, lines, or AWS event frames."""
    if "json" in answer:
        events = answer["json"] if isinstance(answer["json"], list) else [answer["json"]]
    elif "text" in answer:
        events = [parse(found[1]) for found in EVENT.finditer(answer["text"])]
    else:
        events = list(map(_event_of, read_frames(b64decode(answer.get("base64", "")))))
    return [event for event in events if isinstance(event, dict)]


def _event_of(frame: Frame) -> Any:
    if b":exception-type" in frame.headers:
        return {"error": {"type": frame.headers.decode("latin-1"), "message": _at(frame.event, "message")}}
    if frame.envelope and frame.event is None:  # A Bedrock agent sends plain text where a model sends an event.
        return {"text": b64decode(frame.envelope["bytes"]).decode(errors="replace")}
    return frame.event
