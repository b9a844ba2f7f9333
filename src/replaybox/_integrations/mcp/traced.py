"""Make a tool's result out of what a trace kept of it, which is what the agent's framework showed the model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
from jsonschema.validators import validator_for  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable

from replaybox._cassette.lines import NOTHING, Line, to_json, value_in
from replaybox._integrations.mcp.answers import error_answer, to_answer
from replaybox._trial.declared_types import Misfit
from replaybox._values import encode


def complete_line(listing: Mapping[str, Any], defaults: Mapping[str, Any], line: Line) -> None:
    """Make an imported line what a recording of the same call would be."""
    line.args = encode(defaults) | (line.args or {})
    if line.error:
        answer = error_answer(str(value_in(line.error, lenient=True)))
        line.result, line.error = type(line.result)(to_json(encode(answer))), NOTHING
    elif line.result:
        answer = _result(listing.get("outputSchema"), value_in(line.result), line.traced or "")
        line.result = type(line.result)(to_json(encode(to_answer("tools/call", answer))))
    line.traced = None


def _result(schema: Mapping[str, Any] | None, value: Any, text: str) -> dict[str, Any]:
    if isinstance(value, dict) and isinstance(value.get("content"), list) and _texts(value["content"]):
        if schema is None or value.get("isError") or "structuredContent" in value:
            return value
        value = value["content"]
    if any(isinstance(each, dict) and each.get("type") in ("image", "audio") for each in _as_list(value)):
        raise Misfit("a trace does not hold an MCP server's media as they were sent")
    if not (texts := _texts(value)) and value != []:
        texts = [value if isinstance(value, str) else text or json.dumps(value, ensure_ascii=False)]
    result = {"content": [{"type": "text", "text": each} for each in texts], "isError": False}
    if schema is None:
        return result
    # The empty registry keeps a server's schema from making the validator fetch a URL.
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    is_wrapped = list(schema.get("properties", ())) == ["result"]
    for reading in _readings(texts):
        for structured in ({"result": reading}, reading) if is_wrapped else (reading,):
            with suppress(Unresolvable):
                if validator.is_valid(structured):
                    return result | {"structuredContent": structured}
    raise Misfit("the trace lacks the `structuredContent` that the server's output schema asks for")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(value: Any) -> list[str]:
    """The texts, if the value is one or more text blocks."""
    blocks = _as_list(value)
    is_text = all(isinstance(each, dict) and each.get("type") == "text" and "text" in each for each in blocks)
    return [str(each["text"]) for each in blocks] if is_text else []


def _readings(texts: list[str]) -> Iterator[Any]:
    """A server writes its structured content as one block of JSON, or a list as one block for each item."""
    parsed = list(map(_parsed, texts))
    if len(texts) == 1:
        yield from (parsed[0], texts[0])
    yield from (parsed, texts)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return text if isinstance(value := json.loads(text), str) else value
    return text
