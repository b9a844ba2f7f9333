"""Let an MCP tool's simulator return a plain value, and wrap it as the recordings show that the server does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jsonschema.validators import validator_for  # type: ignore[import-untyped]
from mcp.shared.exceptions import MCPError
from pydantic_core import to_jsonable_python
from referencing import Registry
from referencing.exceptions import Unresolvable

from replaybox._cassette.rules import Query
from replaybox._data.options import ToolOptions
from replaybox._integrations.mcp.answers import stub_answer, to_answer, to_result
from replaybox._integrations.mcp.catalog import SERVER
from replaybox._integrations.mcp.connection import ADDED
from replaybox._integrations.mcp.restarts import WRITES_SEEN
from replaybox._trial.simulation.simulator import Simulator
from replaybox._trial.tool import Arguments
from replaybox._trial.tool_result import ToolResult

type Result = dict[str, Any]


class McpSimulator(Simulator):
    """It may also return a whole result, with `content`. An argument that the call leaves out is None."""

    def __init__(self, name: str, options: ToolOptions, listing: Mapping[str, Any] = frozendict()) -> None:
        """`listing` is what the server says of the tool, which is known only in a trial."""
        super().__init__(name, options)
        self._listing = listing

    def arguments(self, given: Arguments) -> Arguments:
        own = {name: value for name, value in given.items() if name not in (SERVER, WRITES_SEEN)}
        return super().arguments(dict.fromkeys(self._parameters.required) | own)

    def misfit(self, query: Query) -> str | None:
        # Each server words its complaint in its own way, and some convert the value instead.
        schema = self._listing.get("inputSchema", {})
        given = {name: value for name, value in query.args.items() if name not in ADDED}
        # An empty registry keeps a `$ref` from being fetched.
        validator = validator_for(schema)(schema, registry=Registry())
        with suppress(Unresolvable):
            for error in validator.iter_errors(given):
                return f"its arguments do not fit the tool's schema: {error.message}"
        return None

    def answer(self, done: ToolResult) -> ToolResult:
        if isinstance(done.error, MCPError):
            return done
        recorded = [data["result"] for each in self.examples if "result" in (data := each.data())]
        if done.error:
            failures = [each for each in recorded if each.get("isError")]
            return ToolResult(self._failure(done.error, failures)) if failures or self.never_runs else done
        value = to_jsonable_python(done.result, fallback=str)
        if isinstance(value, dict) and isinstance(value.get("content"), list):
            result = value
        elif successes := [each for each in recorded if not each.get("isError")]:
            result = _wrapped(value, successes)
        else:
            # The client refuses a result that lacks the structured form which the listing promises.
            result = stub_answer(value, self._listing) | _wrapped(value, [])
        says_no_error = any(each.get("isError") is False for each in recorded) or not recorded
        flag = {"isError": False} if says_no_error and "isError" not in result else {}
        return ToolResult(to_answer("tools/call", result | flag))

    def _failure(self, error: Exception, failures: list[Result]) -> Result:
        """The official SDK names the tool, and gives the error's own text only for a `ToolError`."""
        prefix, text = f"Error executing tool {self.name}", str(error)
        texts = [block.get("text", "") for each in failures for block in each["content"]]
        if any(each.startswith(prefix) for each in texts):
            is_hidden = prefix in texts and type(error).__name__ != "ToolError"
            text = prefix if is_hidden else f"{prefix}: {text}"
        return {"content": [{"type": "text", "text": text}], "isError": True}


def _wrapped(value: Any, recorded: list[Result]) -> Result:
    blocks = [block for each in recorded for block in each.get("content", ())]
    layout = next((block["layout"] for block in blocks if block.get("json")), "indent2")
    # Some servers send a list as one block, and others a block for each item.
    keeps_lists = any(
        isinstance(block.get("json"), list) and len(each["content"]) == 1
        for each in recorded
        for block in each["content"]
    )
    items = [] if value is None else value if isinstance(value, list) and not keeps_lists else [value]
    content = [
        {"type": "text"} | ({"text": item} if isinstance(item, str) else {"json": item, "layout": layout})
        for item in items
    ]
    result = to_result({"content": content}, modern=False)
    if structured := [each["structuredContent"] for each in recorded if "structuredContent" in each]:
        is_wrapped = all(list(each) == ["result"] for each in structured) or not isinstance(value, dict)
        result["structuredContent"] = {"result": value} if is_wrapped else value
    return result
