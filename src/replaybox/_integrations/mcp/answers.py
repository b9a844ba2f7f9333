"""Convert between an MCP result on the wire and the answer that a cassette stores.

A stored answer fits either protocol era, and JSON that the server sent as text is stored as JSON, so that it can be
read and edited, and so that `volatile` and redaction see its fields.
"""

import json
from collections.abc import Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, SERVER_INFO_META_KEY

from replaybox._data.faults import Fault
from replaybox._trial.faults import as_function, failure_text
from replaybox._trial.tool_call import Reply
from replaybox._trial.tool_result import ToolResult
from replaybox._values import describe
from replaybox._values.json_layout import named_styles, style_of

_NAMED = named_styles({"": {"ascii": False}, "-ascii": {}})
_STYLES = {"indent2": _NAMED["indent2"]} | _NAMED  # `[]` fits every style, and cassettes hold it under this one.
_BLOCKS = ("content", "contents")


def to_answer(method: str, result: Mapping[str, Any]) -> dict[str, Any]:
    answer = dict(result)
    if method == "tools/call":
        if answer.get("resultType") == "complete":
            del answer["resultType"]
        meta = {key: value for key, value in (answer.pop("_meta", None) or {}).items() if key != SERVER_INFO_META_KEY}
        if meta:
            answer["_meta"] = meta
    for key in _BLOCKS:
        if isinstance(answer.get(key), list):
            answer[key] = [_parsed(block) for block in answer[key]]
    return answer


def to_result(answer: Mapping[str, Any], *, modern: bool) -> dict[str, Any]:
    result = dict(answer)
    for key in _BLOCKS:
        if isinstance(result.get(key), list):
            result[key] = [_printed(block) for block in result[key]]
    if modern:
        result.setdefault("resultType", "complete")
    if "ttlMs" in result:
        result["ttlMs"] = 0  # The client's cache would serve one trial's answer to another, or one from before a write.
    return result


def stub_answer(value: object, listing: Mapping[str, Any]) -> dict[str, Any]:
    """A stub may give a whole result, or just the value."""
    if isinstance(value, dict) and isinstance(value.get("content"), list):
        return value
    plain = describe(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    answer: dict[str, Any] = {"content": [{"type": "text", "text": text}], "isError": False}
    if schema := listing.get("outputSchema"):
        wrapped = list(schema.get("properties", ())) == ["result"] or not isinstance(plain, dict)
        answer["structuredContent"] = {"result": plain} if wrapped else plain
    return answer


def error_answer(text: str) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}], "isError": True}


def _parsed(block: Any) -> Any:
    text = block.get("text") if isinstance(block, dict) else None
    if not isinstance(text, str) or not text.startswith(("{", "[")) or "json" in block or "layout" in block:
        return block
    try:
        value = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON.
        layout = style_of(text, value, _STYLES)
    except ValueError, RecursionError:
        return block
    if layout is None:  # The very same text must come back, since that is what the model reads.
        return block
    return {key: item for key, item in block.items() if key != "text"} | {"json": value, "layout": layout}


def _printed(block: Any) -> Any:
    if not isinstance(block, dict) or "json" not in block or block.get("layout") not in _STYLES:
        return block
    rest = {key: item for key, item in block.items() if key not in ("json", "layout")}
    return rest | {"text": _STYLES[block["layout"]].write(block["json"])}


def tool_fault_reply(listing: Mapping[str, Any], fault: Fault, tool: str) -> Reply:
    """A fault in the form that it would have from an MCP server: an error result."""
    done = as_function(fault, tool)
    if done.error is None:
        done = ToolResult(stub_answer(done.result, listing))
    elif not isinstance(done.error, MCPError):
        done = ToolResult(error_answer(failure_text(fault, tool)))
    return done.reply("fault")


def method_fault_reply(fault: Fault, method: str) -> Reply:
    """Only a tool's result can hold an error. Any other request fails with the protocol's own."""
    done = as_function(fault, method)
    if not (done.error is None or isinstance(done.error, MCPError)):
        done = ToolResult(error=MCPError(INTERNAL_ERROR, failure_text(fault, method)))
    return done.reply("fault")
