"""Give a fault the form that it would have from an MCP server: an error result."""

from collections.abc import Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR

from replaybox._data.faults import Fault
from replaybox._integrations.mcp.answers import stub_answer
from replaybox._trial.faults import as_function, failure_text
from replaybox._trial.tool_call import Reply
from replaybox._trial.tool_result import ToolResult


def tool_fault_reply(listing: Mapping[str, Any], fault: Fault, tool: str) -> Reply:
    done = as_function(fault, tool)
    if done.error is None:
        done = ToolResult(stub_answer(done.result, listing))
    elif not isinstance(done.error, MCPError):
        done = ToolResult({"content": [{"type": "text", "text": failure_text(fault, tool)}], "isError": True})
    return done.reply("fault")


def method_fault_reply(fault: Fault, method: str) -> Reply:
    """Only a tool's result can hold an error. Any other request fails with the protocol's own."""
    done = as_function(fault, method)
    if not (done.error is None or isinstance(done.error, MCPError)):
        done = ToolResult(error=MCPError(INTERNAL_ERROR, failure_text(fault, method)))
    return done.reply("fault")
