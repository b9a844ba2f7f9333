"""Sandbox an OpenAI Agents SDK agent: its tools, its handoffs and the agents that it uses as tools."""

import copy
import dataclasses
import functools
import json
import weakref
from typing import Any

from agents import AgentBase, ApplyPatchTool, CustomTool, FunctionTool, Handoff, ShellTool, ToolSearchTool
from agents.editor import ApplyPatchOperation
from agents.tool import ProgrammaticToolCallingTool, ShellActionRequest, ShellCommandRequest, ToolOriginType

from replaybox._integrations.frameworks.lineup import in_order_of_entry
from replaybox._integrations.frameworks.toolbox import HOSTED, Function, Toolbox, closed_over, rebound, unknown_target
from replaybox._trial import dispatch
from replaybox._trial.tool import Tool


def sandboxed(target: Any, box: Toolbox) -> Any:
    if isinstance(target, AgentBase):
        return _agent(target, box)
    if isinstance(target, Handoff):
        return _handoff(target, box)
    if any(base.__module__ == "agents.tool" for base in type(target).__mro__):
        return _tool(target, box, "")
    raise unknown_target(target)


def _agent(original: Any, box: Toolbox) -> Any:
    if known := box.kept(original, original.name):
        return known
    twin = copy.copy(original)
    # Noted before its handoffs are followed, because they may lead back to it.
    box.keep(original, original.name, twin)
    vars(twin).update({field: list(value) for field, value in vars(original).items() if type(value) is list})
    twin.tools = [_tool(tool, box, original.name) for tool in original.tools]
    twin.handoffs = [sandboxed(handoff, box) for handoff in original.handoffs]
    box.lists_tools_later |= bool(original.mcp_servers)
    for capability in getattr(original, "capabilities", ()):
        box.refuse(capability.type, f"a capability of {original.name}, which makes its tools during the run")
    return twin


def _handoff(original: Handoff[Any, Any], box: Toolbox) -> Handoff[Any, Any]:
    async def hand_off(context: Any, arguments: str) -> Any:
        return _agent(await original.on_invoke_handoff(context, arguments), box)

    twin = copy.copy(original)
    twin.on_invoke_handoff = hand_off
    if original._agent_ref and (destination := original._agent_ref()):
        twin._agent_ref = weakref.ref(_agent(destination, box))
    else:
        box.lists_tools_later = True
    return twin


def _tool(original: Any, box: Toolbox, owner: str) -> Any:
    if isinstance(original, FunctionTool):
        return _function_tool(original, box, owner)
    twin = copy.copy(original)
    if isinstance(original, CustomTool):
        twin.on_invoke_tool = _text_handler(original.on_invoke_tool, _opaque(original, box, owner))
    elif isinstance(original, ShellTool) and original.executor:
        twin.executor = _shell_executor(original.executor, _opaque(original, box, owner))
    elif isinstance(original, ApplyPatchTool):
        twin.editor = _Editor(original.editor, _opaque(original, box, owner))
    elif hasattr(original, "computer") or getattr(original, "executor", None):
        box.refuse(original.name, "drives a live computer")
    # These two only find or call the agent's other tools.
    elif not isinstance(original, ToolSearchTool | ProgrammaticToolCallingTool):
        box.refuse(original.name, HOSTED)
    return twin


def _opaque(original: Any, box: Toolbox, owner: str) -> Tool:
    return box.opaque(box.claim(getattr(original, "qualified_name", original.name), original, owner))


def _function_tool(original: FunctionTool, box: Toolbox, owner: str) -> FunctionTool:
    if original._tool_origin and original._tool_origin.type is ToolOriginType.MCP:
        box.mcp_tool(original.name)
        return original
    twin = copy.copy(original)
    # The SDK's own tools turn exceptions into text for the model. Intercept inside that, where they are exceptions.
    holder, attribute = twin.on_invoke_tool, "_invoke_tool_impl"
    if not hasattr(holder, attribute):
        holder, attribute = twin, "on_invoke_tool"  # type: ignore[assignment]
    invoke = getattr(holder, attribute)
    invoke = getattr(invoke, "out_of_line", invoke)

    if function := closed_over(invoke, "the_func"):
        name = box.claim(original.qualified_name, getattr(original, "__wrapped__", function), owner)
        invoke = rebound(invoke, "the_func", box.function(function, name))
    elif isinstance(agent := closed_over(invoke, "self"), AgentBase) and box.agent_tool(original.qualified_name):
        twin._agent_instance = _agent(agent, box)
        invoke = rebound(invoke, "self", twin._agent_instance)
    else:
        invoke = _json_handler(invoke, _opaque(original, box, owner))
    setattr(holder, attribute, _in_line(invoke))
    return twin


def _in_line(invoke: Function) -> Function:
    @functools.wraps(invoke)  # The SDK keeps notes of its own on it.
    async def handle(context: Any, text: str) -> Any:
        return await in_order_of_entry(getattr(context, "tool_call_id", ""), lambda: invoke(context, text))

    vars(handle)["out_of_line"] = invoke
    return handle


def _json_handler(handler: Function, tool: Tool) -> Function:
    as_text = _text_handler(handler, tool)

    async def handle(context: Any, text: str) -> Any:
        try:
            arguments = json.loads(text or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            return await as_text(context, text)
        return await dispatch.acall(tool, arguments, lambda live: handler(context, json.dumps(live)))

    return handle


def _text_handler(handler: Function, tool: Tool) -> Function:
    async def handle(context: Any, text: str) -> Any:
        return await dispatch.acall(tool, {"input": text}, lambda live: handler(context, live["input"]))

    return handle


def _shell_executor(executor: Function, tool: Tool) -> Function:
    async def execute(request: ShellCommandRequest) -> Any:
        def invoke(live: dict[str, Any]) -> Any:
            data = dataclasses.replace(request.data, action=ShellActionRequest(**live))
            return executor(dataclasses.replace(request, data=data))

        return await dispatch.acall(tool, dataclasses.asdict(request.data.action), invoke)

    return execute


@dataclasses.dataclass
class _Editor:
    editor: Any
    tool: Tool

    async def _apply(self, operation: ApplyPatchOperation) -> Any:
        def invoke(live: dict[str, Any]) -> Any:
            return getattr(self.editor, live["type"])(dataclasses.replace(operation, **live))

        arguments = {field: getattr(operation, field) for field in ("type", "path", "diff", "move_to")}
        return await dispatch.acall(self.tool, arguments, invoke)

    create_file = update_file = delete_file = _apply
