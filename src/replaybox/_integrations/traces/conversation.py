"""Read lists of messages: OpenAI's, Anthropic's, Gemini's, LangChain's and those of the GenAI conventions."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from replaybox._integrations.traces.content import content_of, is_incomplete, parsed
from replaybox._integrations.traces.model import Failure, TracedCall

_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_call_response", "function_call_output")
_TEXTS = ("text", "input_text", "output_text")
_LISTS = ("messages", "contents", "input")
ABSENT: Any = object()


@dataclass(eq=False)
class AskedCall:
    """A call that the model asked for, and what it was told in answer."""

    id: str
    tool: str
    arguments: Any
    turn: tuple[int, int]
    place: str
    result: Any = ABSENT
    is_error: bool = False
    was_told: bool = False
    """Whether a message answers it, even one with no content."""

    def traced(self) -> TracedCall:
        """For when nothing but the messages tells of it."""
        arguments = {} if self.arguments in (None, "") else self.arguments
        call = TracedCall(self.tool, self.place)
        if isinstance(arguments, dict) and not is_incomplete(arguments):
            call.arguments = arguments
        if call.arguments is None:
            call.gap = "its arguments are not a whole JSON object"
        elif self.result is ABSENT or is_incomplete(self.result):
            call.gap = f"its result is {'absent' if self.result is ABSENT else 'cut short or hidden'}"
            call.gap += ". Export the whole conversation"
        elif self.is_error:
            call.failure = Failure("", self.result if isinstance(self.result, str) else json.dumps(self.result))
        else:
            call.result = content_of(self.result)
        return call


@dataclass
class Conversation:
    """What some lists of messages say. They may repeat one another, as a model's requests do."""

    prompts: list[str] = field(default_factory=list)
    """The user's turns, in the first list that has any."""
    calls: list[AskedCall] = field(default_factory=list)
    _known: dict[tuple[str, str, str, int], AskedCall] = field(default_factory=dict)
    _replies: int = 0

    def read(self, messages: Any, where: str = "") -> None:
        prompts, met, waiting = [], Counter[tuple[str, str, str]](), list[AskedCall]()
        for number, message in enumerate(messages_in(messages), 1):
            role = _role(message)
            self._replies += message.get("type") != "function_call"  # The Responses API gives each call an item.
            parts = list(_parts(message, role))
            if role == "user" and (text := "\n".join(filter(None, map(_text, parts)))):
                prompts.append(text)
            for part in parts:
                if call := _call_in(part):
                    waiting.append(self._note_call(*call, met, f"{where}message {number}"))
                elif result := _result_in(part):
                    _note_result(*result, waiting if met else [each for each in self.calls if each.result is ABSENT])
        self.prompts = self.prompts or prompts

    def _note_call(self, id: str, tool: str, arguments: Any, met: Counter[Any], place: str) -> AskedCall:
        # Some providers give no ids, and some give the same one in every reply.
        met[identity := (id, tool, json.dumps(arguments or {}, sort_keys=True))] += 1
        key = (*identity, met[identity])
        if key not in self._known:
            self._known[key] = AskedCall(id, tool, arguments, (self._replies, len(self.calls)), place)
            self.calls.append(self._known[key])
        return self._known[key]


def is_message(record: Any) -> bool:
    return isinstance(record, dict) and ("role" in record or record.get("type") in (*_CALLS, *_RESULTS, "reasoning"))


def messages_in(value: Any) -> Iterator[dict[str, Any]]:
    """The messages of a list, or of a request that holds one."""
    if isinstance(value, list):
        for item in value:
            yield from messages_in(item)
    elif isinstance(value, dict):
        # LangChain serialises a message in two ways.
        inner = value.get("kwargs") if "lc" in value else value.get("data") if "type" in value else None
        if isinstance(inner, dict):
            yield inner
        elif is_message(value) or ("type" in value and "content" in value):
            yield value
        else:
            held = next((value[name] for name in _LISTS if name in value), None)
            for item in held if isinstance(held, list) else [held]:
                yield from [{"role": "user", "content": item}] if isinstance(item, str) else messages_in(item)


def _role(message: dict[str, Any]) -> str:
    role = str(message.get("role") or message.get("type")).lower()
    return "user" if role == "human" else role


def _parts(message: dict[str, Any], role: str) -> Iterator[Any]:
    content = message.get("parts", message.get("content"))
    parts = content if isinstance(content, list) else [content]
    if role in (*_CALLS, *_RESULTS):
        yield message
    elif role in ("tool", "function") and not any(map(_result_in, parts)):
        is_error = message.get("status") == "error"
        yield {**message, "type": "tool_result", "id": None, "is_error": is_error}
    else:
        calls = [each for each in _as_list(message.get("tool_calls") or message.get("function_call")) if each]
        yield from (part for part in parts if not (calls and _call_in(part)))
        yield from ({**call, "type": "tool_call"} for call in calls if isinstance(call, dict))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _first(part: dict[str, Any], *names: str, default: Any = None) -> Any:
    return next((part[name] for name in names if part.get(name) is not None), default)


def _text(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type", "text") in _TEXTS:
        part = _first(part, "text", "content")
    return part if isinstance(part, str) else None


def _call_in(part: Any) -> tuple[str, str, Any] | None:
    if not isinstance(part, dict):
        return None
    inner = _first(part, "function", "functionCall", "function_call")
    if not (isinstance(inner, dict) or part.get("type") in _CALLS):
        return None
    call = part | inner if isinstance(inner, dict) else part
    arguments = parsed(_first(call, "arguments", "input", "args"))
    return str(_first(call, "call_id", "id", default="")), str(call.get("name") or ""), arguments


def _result_in(part: Any) -> tuple[str, str, Any, bool] | None:
    if not isinstance(part, dict):
        return None
    if isinstance(inner := _first(part, "functionResponse", "function_response"), dict):
        part = inner
    elif part.get("type") not in _RESULTS:
        return None
    id = str(_first(part, "tool_call_id", "tool_use_id", "call_id", "id", default=""))
    result = next((part[name] for name in ("result", "response", "output", "content") if name in part), ABSENT)
    if isinstance(result, list) and result and all(isinstance(each, dict) and "type" in each for each in result):
        texts = [_text(each) for each in result]
        result = result if None in texts else "\n".join(map(str, texts))
    return id, str(part.get("name") or ""), result, bool(part.get("is_error"))


def _note_result(id: str, tool: str, result: Any, is_error: bool, waiting: list[AskedCall]) -> None:
    """A result belongs to the latest reply that it fits: an earlier call with that id may never have been answered."""
    if fitting := [each for each in waiting if (each.id == id if id else tool in ("", each.tool))]:
        call = next(each for each in fitting if each.turn[0] == fitting[-1].turn[0])
        waiting.remove(call)
        if call.result is ABSENT:
            call.result, call.is_error, call.was_told = result, is_error, True
