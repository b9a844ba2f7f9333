"""Make a trace of its spans: the prompt, and the tools' calls in the order in which they took effect."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from replaybox._integrations.traces import conventions
from replaybox._integrations.traces.content import content_of, is_cut_json, is_incomplete, parsed
from replaybox._integrations.traces.conversation import ABSENT, AskedCall, Conversation
from replaybox._integrations.traces.model import Content, Failure, Span, Trace, TracedCall
from replaybox._integrations.traces.spans import KIND, moment
from replaybox._trial.tool import registered_tools

_HIDDEN_ERROR = "Error details are redacted"
_NO_SPAN = "the model was given its result, but its span is absent. Export every span of the trace"
_UNSERIALIZED = re.compile(r"""(^|["'])<([A-Z]\w*|secret|not serializable [^<>]*)>(["']|$)""")
"""Langfuse writes the name of a type, such as `<Decimal>`, in the place of a value that it cannot spell."""
_OF_OPENAI_AGENTS = re.compile(r"""Error running tool.*?['"]error['"]: (['"])(.*)\1\}""", re.DOTALL)


class Assembly:
    """One trace's spans, with what the messages in them say."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans = sorted(spans, key=lambda span: span.start)
        self._by_id = {span.id: span for span in spans}
        self._tools = {span.id: name for span in self._spans if (name := conventions.tool_name(span))}
        self._limit = _length_limit(spans)
        self._is_from_langfuse = any(KIND in span.attributes for span in spans)
        self._conversation = Conversation()
        # The user's words come before what an agent says to a sub-agent.
        others = [span for span in self._spans if span.id not in self._tools]
        self._outer = [span for span in others if not any(self._enclosing_tools(span))]
        for span in sorted(others, key=lambda span: any(self._enclosing_tools(span))):
            self._conversation.read(conventions.messages_of(span), f"span {span.id}, ")
        self._unclaimed = list(self._conversation.calls)

    def trace(self, id: str, file: str) -> Trace:
        start = next((span.start for span in self._spans if span.start), None)
        # With only the model's client instrumented, the messages are all that tells of the tools.
        calls = self._calls() if self._tools else [each.traced() for each in self._conversation.calls]
        later = max(len(self._conversation.prompts) - 1, 0)
        return Trace(id, file, self._prompt(), moment(start) if start else None, calls, later_prompts=later)

    def _prompt(self) -> str | None:
        inputs = (parsed(each) if str(each)[:1] == '"' else each for each in map(conventions.input_of, self._outer))
        texts = (
            each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
            for each in inputs
            if each is not ABSENT
        )
        prompt = next(iter(self._conversation.prompts), None) or next(texts, None)
        return None if prompt is None or self._is_partial(prompt) else prompt

    def _enclosing_tools(self, span: Span) -> Iterator[str]:
        """The innermost first."""
        seen = {span.id}
        while (parent := self._by_id.get(span.parent)) and parent.id not in seen:
            seen.add((span := parent).id)
            if span.id in self._tools:
                yield span.id

    def _calls(self) -> list[TracedCall]:
        calls = {id: self._call(self._by_id[id], name) for id, name in self._tools.items()}
        outermost: list[TracedCall] = []
        for span in self._spans:
            enclosing = [calls[id] for id in self._enclosing_tools(span)]
            if span.id in calls:
                (enclosing[0].inner if enclosing else outermost).append(calls[span.id])
            elif conventions.is_model(span):
                for call in enclosing:
                    call.asks_model = True
        return outermost + list(self._without_spans(list(calls.values())))

    def _without_spans(self, calls: list[TracedCall]) -> Iterator[TracedCall]:
        """The calls whose spans were lost or never made. A handoff has none either, but it is no known tool."""
        unmatched = Counter(call.tool for call in calls if call.turn is None)
        for asked in self._unclaimed:
            if unmatched[asked.tool]:  # Its span may be one of those that could not be matched with a request.
                unmatched[asked.tool] -= 1
            elif asked.was_told and (asked.tool in self._tools.values() or registered_tools(asked.tool)):
                lost = TracedCall(asked.tool, asked.place, asked.traced().arguments, gap=_NO_SPAN, has_span=False)
                # It may have taken effect as soon as the calls of the earlier replies had ended.
                earlier = (call.end for call in calls if call.turn and call.turn[0] < asked.turn[0])
                lost.start = lost.end = max(earlier, default=0)
                yield lost

    def _call(self, span: Span, tool: str) -> TracedCall:
        call = TracedCall(tool, f"span {span.id}", start=span.start, end=span.end or span.start)
        given, result = conventions.arguments_of(span), conventions.result_of(span)
        message = _tool_message(result)
        id = message.get("tool_call_id") or span.attributes.get("gen_ai.tool.call.id") or span.attributes.get("tool.id")
        asked = self._claim(tool, id, given)
        call.turn = asked.turn if asked else None
        call.arguments = self._arguments(given, asked)
        if call.arguments == parsed(given) and (observed := conventions.observed_call(given)):
            call.positional, call.arguments = observed
        if message and not self._is_partial(result):
            result = message["content"]
        if asked and asked.was_told and (result is ABSENT or self._is_partial(result)):
            # OpenAI Agents leaves out a result of None, which the model is told of in a word or in none.
            is_none = result is ABSENT and asked.result in ("None", "", ABSENT) and conventions.shows_input(span)
            result = None if is_none else result if asked.result is ABSENT else asked.result

        has_failed = span.failed or message.get("status") == "error" or bool(asked and asked.is_error)
        if call.arguments is None:
            call.gap = self._gap("its arguments are", given, span)
        elif has_failed or (result is ABSENT and "error.type" in span.attributes):
            call.failure = _failure(span, result)
            if call.failure is None or self._is_partial(call.failure.message):
                call.failure, call.gap = None, self._gap("its error is", ABSENT, span)
        elif result is ABSENT or self._is_partial(result):
            call.gap = self._gap("its result is", result, span)
        else:
            call.result = _without_envelope(result) if conventions.is_from_adk(span) else content_of(result)
        return call

    def _claim(self, tool: str, id: Any, given: Any) -> AskedCall | None:
        """The model's request for a call: by its id, or else by its arguments."""
        named = [each for each in self._unclaimed if each.tool == tool]
        fitting = [each for each in named if id and each.id == id] or [
            each for each in named if _is_same(each.arguments, given) and not (id and each.id)
        ]
        if fitting:
            self._unclaimed.remove(fitting[0])
        return next(iter(fitting), None)

    def _arguments(self, given: Any, asked: AskedCall | None) -> dict[str, Any] | None:
        is_whole = given is not ABSENT and not self._is_partial(given)
        if asked and isinstance(asked.arguments, dict) and (not is_whole or _is_same(asked.arguments, given)):
            return None if is_incomplete(asked.arguments) else asked.arguments
        arguments = {} if given == "" else parsed(given)
        return arguments if is_whole and isinstance(arguments, dict) else None

    def _is_partial(self, value: Any) -> bool:
        if self._is_from_langfuse and _UNSERIALIZED.search(value if isinstance(value, str) else repr(value)):
            return True
        return is_incomplete(value) or (isinstance(value, str) and len(value) == self._limit)

    def _gap(self, subject: str, value: Any, span: Span) -> str:
        if isinstance(value, str) and (is_cut_json(value) or len(value) == self._limit or "truncated" in value.lower()):
            return f"{subject} cut short. {conventions.LENGTH_LIMIT}"
        if value is ABSENT or self._is_partial(value):
            return f"{subject} absent or hidden. {conventions.setting_for(span)}"
        return f"{subject} given without names. Export the model's spans too, which have them"


def in_order_of_effect(calls: list[TracedCall]) -> list[TracedCall]:
    """By their ends. Those that one reply asked for and that overlapped keep the model's order, as in replay."""
    ordered: list[TracedCall] = []
    for call in sorted(calls, key=lambda each: each.end):
        at = len(ordered)
        for earlier in reversed(range(len(ordered))):
            other = ordered[earlier]
            if not (call.turn and other.turn and call.turn[0] == other.turn[0] and call.start <= other.end):
                break
            at = earlier if call.turn < other.turn else at
        ordered.insert(at, call)
    return ordered


def _is_same(arguments: Any, given: Any) -> bool:
    """LangChain's instrumentation writes a lone argument without its name."""
    if not isinstance(arguments := arguments or {}, dict) or given is ABSENT:
        return False
    if observed := conventions.observed_call(given):
        positional, named = observed
        others = [value for name, value in arguments.items() if name not in named]
        return others == positional and named.items() <= arguments.items()
    return arguments == parsed(given) or (
        len(arguments) == 1 and next(iter(arguments.values())) in (given, parsed(given))
    )


def _length_limit(spans: list[Span]) -> int | None:
    """Plain text does not show that it was cut. JSON that was cut to the same length does."""
    texts = [value for span in spans for value in span.attributes.values() if isinstance(value, str)]
    longest = max(map(len, texts), default=0)
    return longest if any(len(text) == longest and is_cut_json(text) for text in texts) else None


def _tool_message(result: Any) -> dict[str, Any]:
    """LangChain reports the message that it made of a result."""
    data = parsed(result)
    inner = data.get("data") or data.get("kwargs") or data if isinstance(data, dict) else None
    is_message = isinstance(inner, dict) and inner.get("type") == "tool" and {"content", "tool_call_id"} <= inner.keys()
    return inner if is_message and inner else {}


def _without_envelope(result: Any) -> Content:
    """ADK puts any result but a mapping under `result`, and OpenInference reports the part that holds that."""
    data = parsed(result)
    if isinstance(data, dict) and {"name", "response"} <= data.keys() <= {"id", "name", "response"}:
        data = data["response"]
    if isinstance(data, dict) and data.keys() == {"result"} and not isinstance(data["result"], dict):
        return Content(data["result"], json.dumps(data))
    return Content(data)


def _failure(span: Span, result: Any) -> Failure | None:
    given = span.attributes
    kind = str(given.get("exception.type") or given.get("error.type") or "")
    quoted = _OF_OPENAI_AGENTS.match(span.status)
    said = (
        given.get("exception.message"),
        quoted and quoted[2],
        span.status or None,
        result if isinstance(result, str) else None,
    )
    message = next((str(each) for each in said if each is not None), None)
    return None if message is None or _HIDDEN_ERROR in message else Failure(kind, message)
