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

from replaybox._integrations.frameworks.call_order import in_order_of_entry
from replaybox._integrations.frameworks.inventory import (
    HOSTED,
    Function,
    Inventory,
    closed_over,
    rebound,
    unknown_target,
)
from replaybox._integrations.unrecorded.hosted_tools import accept_in_trial
from replaybox._isolation.patches import Patch, register
from replaybox._trial import dispatch
from replaybox._trial.tool import Tool

_ACCEPTED = "_replaybox_always_runs"


def sandboxed(target: Any, inventory: Inventory) -> Any:
    if isinstance(target, AgentBase):
        return _agent(target, inventory)
    if isinstance(target, Handoff):
        return _handoff(target, inventory)
    if any(base.__module__ == "agents.tool" for base in type(target).__mro__):
        return _tool(target, inventory, "")
    raise unknown_target(target)


def _agent(original: Any, inventory: Inventory) -> Any:
    if known := inventory.clone_of(original, original.name):
        return known
    clone = copy.copy(original)
    # Noted before its handoffs are followed, because they may lead back to it.
    inventory.note_clone(original, original.name, clone)
    vars(clone).update({field: list(value) for field, value in vars(original).items() if type(value) is list})
    clone.tools = [_tool(tool, inventory, original.name) for tool in original.tools]
    clone.handoffs = [sandboxed(handoff, inventory) for handoff in original.handoffs]
    if original.mcp_servers:
        inventory.lists_tools_later = True
        clone.__class__ = _with_mcp_options(type(original), inventory)
    for capability in getattr(original, "capabilities", ()):
        inventory.refuse(capability.type, f"a capability of {original.name}, which makes its tools during the run")
    return clone


def _with_mcp_options(base: Any, inventory: Inventory) -> type:
    """A subclass that passes options on to its MCP tools. Unlike a method set on the agent, it survives `clone`."""

    async def get_mcp_tools(agent: Any, *args: Any, **kwargs: Any) -> list[Any]:
        return [_tool(tool, inventory, agent.name) for tool in await base.get_mcp_tools(agent, *args, **kwargs)]

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (base,), {"get_mcp_tools": get_mcp_tools, **names}) if inventory.has_options else base


def _handoff(original: Handoff[Any, Any], inventory: Inventory) -> Handoff[Any, Any]:
    async def hand_off(context: Any, arguments: str) -> Any:
        return _agent(await original.on_invoke_handoff(context, arguments), inventory)

    clone = copy.copy(original)
    clone.on_invoke_handoff = hand_off
    if original._agent_ref and (destination := original._agent_ref()):
        clone._agent_ref = weakref.ref(_agent(destination, inventory))
    else:
        inventory.lists_tools_later = True
    return clone


def _tool(original: Any, inventory: Inventory, owner: str) -> Any:
    if isinstance(original, FunctionTool):
        return _function_tool(original, inventory, owner)
    clone = copy.copy(original)
    if isinstance(original, CustomTool):
        clone.on_invoke_tool = _text_handler(original.on_invoke_tool, _opaque(original, inventory, owner))
    elif isinstance(original, ShellTool) and original.executor:
        clone.executor = _shell_executor(original.executor, _opaque(original, inventory, owner))
    elif isinstance(original, ApplyPatchTool):
        clone.editor = _Editor(original.editor, _opaque(original, inventory, owner))
    elif hasattr(original, "computer") or getattr(original, "executor", None):
        inventory.refuse(original.name, "drives a live computer")
    # These two only find or call the agent's other tools.
    elif not isinstance(original, ToolSearchTool | ProgrammaticToolCallingTool):
        inventory.refuse(original.name, HOSTED)
    if original.name in inventory.accepted:
        register("agents", _agent_patches)
        vars(clone)[_ACCEPTED] = True
    return clone


def _agent_patches(module: Any) -> list[Patch]:
    return [Patch(module.AgentBase, "get_all_tools", _accept_tools)]


async def _accept_tools(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    tools = await original(*args, **kwargs)
    accept_in_trial(tool.name for tool in tools if hasattr(tool, _ACCEPTED))
    return tools


def _opaque(original: Any, inventory: Inventory, owner: str) -> Tool:
    return inventory.opaque(inventory.name_for(getattr(original, "qualified_name", original.name), original, owner))


def _function_tool(original: FunctionTool, inventory: Inventory, owner: str) -> FunctionTool:
    clone = copy.copy(original)
    # The SDK's own tools turn exceptions into text for the model. Intercept inside that, where they are exceptions.
    holder, attribute = clone.on_invoke_tool, "_invoke_tool_impl"
    if not hasattr(holder, attribute):
        holder, attribute = clone, "on_invoke_tool"  # type: ignore[assignment]
    invoke = getattr(holder, attribute)
    if original._tool_origin and original._tool_origin.type is ToolOriginType.MCP:
        setattr(holder, attribute, inventory.mcp_tool(original.name, invoke))
        return clone
    invoke = getattr(invoke, "without_ordering", invoke)

    if function := closed_over(invoke, "the_func"):
        name = inventory.name_for(original.qualified_name, getattr(original, "__wrapped__", function), owner)
        invoke = rebound(invoke, "the_func", inventory.function(function, name))
    elif (agent := _agent_run_by(invoke)) and inventory.agent_tool(original.qualified_name):
        clone._agent_instance = _agent(agent, inventory)
        invoke = _running(clone._agent_instance, invoke)
    else:
        invoke = _json_handler(invoke, _opaque(original, inventory, owner))
    setattr(holder, attribute, _in_order(invoke))
    return clone


def _agent_run_by(invoke: object) -> Any:
    """Releases 0.28 and 0.29 decorate the function of `as_tool` with a context manager, which keeps it as `func`."""
    candidates = (closed_over(each, "self") for each in (invoke, closed_over(invoke, "func")))
    return next((each for each in candidates if isinstance(each, AgentBase)), None)


def _running(agent: Any, invoke: Function) -> Function:
    if isinstance(closed_over(invoke, "self"), AgentBase):
        return rebound(invoke, "self", agent)
    return rebound(invoke, "func", _running(agent, closed_over(invoke, "func")))


def _in_order(invoke: Function) -> Function:
    @functools.wraps(invoke)  # The SDK keeps notes of its own on it.
    async def handle(context: Any, text: str) -> Any:
        return await in_order_of_entry(getattr(context, "tool_call_id", ""), lambda: invoke(context, text))

    vars(handle)["without_ordering"] = invoke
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
    """The editor of an `ApplyPatchTool`, with each operation as a call in the sandbox."""

    editor: Any
    tool: Tool

    async def _apply(self, operation: ApplyPatchOperation) -> Any:
        def invoke(live: dict[str, Any]) -> Any:
            return getattr(self.editor, live["type"])(dataclasses.replace(operation, **live))

        arguments = {field: getattr(operation, field) for field in ("type", "path", "diff", "move_to")}
        return await dispatch.acall(self.tool, arguments, invoke)

    create_file = update_file = delete_file = _apply
