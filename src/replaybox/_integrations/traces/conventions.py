"""Where each convention keeps things in a span's attributes, and the setting that makes its exporters keep them."""

import re
from typing import Any

from replaybox._integrations.traces import spans
from replaybox._integrations.traces.content import parsed
from replaybox._integrations.traces.conversation import ABSENT
from replaybox._integrations.traces.model import Span

_OPERATION, _OPENINFERENCE = "gen_ai.operation.name", "openinference.span.kind"
_ADK_ARGUMENTS, _ADK_RESULT = "gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.tool_response"
_ARGUMENTS = ("gen_ai.tool.call.arguments", "tool_arguments", "input.value", spans.INPUT, _ADK_ARGUMENTS)
_RESULTS = ("gen_ai.tool.call.result", "tool_response", "output.value", spans.OUTPUT, _ADK_RESULT)
_ASKED = ("gen_ai.input.messages", "pydantic_ai.all_messages", "gcp.vertex.agent.llm_request")
_FLATTENED = re.compile(r"(llm\.input_messages|gen_ai\.prompt|llm\.output_messages|gen_ai\.completion)\.(\d.*)")
_FLATTENED_NAMES = {"contents": "content"}
_REDUNDANT_STEPS = ("message", "message_content", "tool_call")
LENGTH_LIMIT = (
    "Raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT, and any backend's limit"
)


def tool_name(span: Span) -> str | None:
    """None unless the span is a call of a tool."""
    given = span.attributes
    name = given.get("gen_ai.tool.name") or given.get("tool.name")
    kind = str(given.get(_OPENINFERENCE) or given.get(spans.KIND)).lower()
    is_unmarked = "gen_ai.tool.name" in given and _OPERATION not in given  # As in older Pydantic AI.
    if not (kind == "tool" or given.get(_OPERATION) == "execute_tool" or is_unmarked):
        return None
    # OpenAI Agents shows a handoff as a tool, and ADK sums up parallel calls in one more span.
    if (not name and span.name.startswith("handoff")) or "(merged" in f"{name}{span.name}":
        return None
    return str(name or span.name.removeprefix("execute_tool ")) or None


def is_model(span: Span) -> bool:
    given = span.attributes
    return (
        given.get(_OPERATION) in ("chat", "generate_content", "text_completion")
        or given.get(_OPENINFERENCE) == "LLM"
        or given.get(spans.KIND) == "generation"
        or given.get("llm.request.type") == "chat"
        or given.get("gcp.vertex.agent.llm_request", "{}") != "{}"
    )


def arguments_of(span: Span) -> Any:
    found = _first(span, _ARGUMENTS)
    if found is ABSENT and _OPENINFERENCE in span.attributes and "output.value" in span.attributes:
        return {}  # OpenInference marks input that it hides, and leaves out input that is empty.
    if (observed := observed_call(found)) and not observed[0]:
        return observed[1]
    return ABSENT if _is_blanked_by_adk(span) else found


def observed_call(value: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments by position and by name, if the value is what Langfuse's `observe` writes of a call."""
    match parsed(value):
        case {"args": list(positional), "kwargs": dict(named), **rest} if not rest:
            return positional, named
    return None


def result_of(span: Span) -> Any:
    return ABSENT if _is_blanked_by_adk(span) else _first(span, _RESULTS)


def is_from_adk(span: Span) -> bool:
    return any(name.startswith("gcp.vertex.agent.") for name in span.attributes)


def shows_input(span: Span) -> bool:
    """Whether OpenInference was keeping content when it wrote the span."""
    return _OPENINFERENCE in span.attributes and "input.value" in span.attributes


def input_of(span: Span) -> Any:
    found = _first(span, ("input.value", spans.INPUT, "langfuse.trace.input"))
    positional, named = observed_call(found) or ([], {})
    return given[0] if len(given := [*positional, *named.values()]) == 1 else found


def messages_of(span: Span) -> list[Any]:
    """What a model or an agent was asked, and then what it said."""
    given, flattened = span.attributes, _unflattened(span)
    asked = [parsed(given.get(name)) for name in _ASKED]
    if (text := given.get("gen_ai.user.message")) is not None:
        asked.append({"role": "user", "content": parsed(text) if str(text).startswith("[") else text})
    asked += [flattened.get("llm.input_messages") or flattened.get("gen_ai.prompt") or parsed(input_of(span))]
    said = [
        parsed(given.get("gen_ai.output.messages")),
        *map(flattened.get, ("llm.output_messages", "gen_ai.completion")),
    ]
    said.append(parsed(given.get(spans.OUTPUT)) if is_model(span) else None)
    return [_first_structure(asked), _first_structure(said)]


def setting_for(span: Span) -> str:
    given = span.attributes
    if is_from_adk(span) and _OPENINFERENCE not in given:
        return "Set ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true"
    if _OPENINFERENCE in given:
        return (
            "Unset OPENINFERENCE_HIDE_INPUTS and OPENINFERENCE_HIDE_OUTPUTS; with OpenAI Agents, also set "
            "trace_include_sensitive_data=True, and give a tool a failure_error_function to keep its errors"
        )
    if "logfire.msg" in given:
        return "Use InstrumentationSettings(include_content=True), and check Logfire's scrubbing"
    if spans.KIND in given:
        return "Use capture_input=True, capture_output=True and no `mask`, return plain data, and export `io` fields"
    return (
        "Set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT, so that spans have gen_ai.tool.call.arguments and "
        "gen_ai.tool.call.result"
    )


def _first(span: Span, names: tuple[str, ...]) -> Any:
    return next((span.attributes[name] for name in names if span.attributes.get(name) is not None), ABSENT)


def _first_structure(values: list[Any]) -> Any:
    return next((each for each in values if each and isinstance(each, list | dict)), None)


def _is_blanked_by_adk(span: Span) -> bool:
    """With capture off, ADK writes `{}` for both. With it on, even an empty answer is wrapped in `result`."""
    return span.attributes.get(_ADK_RESULT) == "{}" and _first(span, _RESULTS) == "{}"


def _unflattened(span: Span) -> dict[str, Any]:
    """Messages that are spread over attributes such as `llm.input_messages.0.message.role`."""
    tree: dict[str, Any] = {}
    for name, value in span.attributes.items():
        if found := _FLATTENED.fullmatch(name):
            steps = [_FLATTENED_NAMES.get(step, step) for step in found[2].split(".") if step not in _REDUNDANT_STEPS]
            holder = tree
            for step in (found[1], *steps[:-1]):
                if not isinstance(holder.get(step), dict):
                    holder[step] = {}
                holder = holder[step]
            holder.setdefault(steps[-1], value)
    return {name: _with_lists(value) for name, value in tree.items()}


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if all(map(str.isdecimal, value)):
        return [_with_lists(value[index]) for index in sorted(value, key=int)]
    return {name: _with_lists(item) for name, item in value.items()}
