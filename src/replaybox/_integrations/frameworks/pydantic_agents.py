"""Sandbox a Pydantic AI agent, toolset or tool."""

import copy
import dataclasses
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_ai import Agent, RunContext, Tool, toolsets
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool

from replaybox._data.options import ToolOptions
from replaybox._integrations.frameworks.call_order import in_order_of_entry
from replaybox._integrations.frameworks.inventory import HOSTED, NOT_RUN_HERE, Inventory, unknown_target
from replaybox._integrations.mcp import with_options
from replaybox._integrations.unrecorded.hosted_tools import accept_in_trial
from replaybox._trial import dispatch


def sandboxed(target: Any, inventory: Inventory) -> Any:
    if isinstance(target, Agent):
        return _agent(target, inventory)
    if isinstance(target, AbstractToolset):
        _note_tools(target, inventory, "")
        return _Sandboxed(target, inventory, inventory.mcp_options)
    clone = copy.copy(target)
    if isinstance(target, WrapperAgent):
        clone.wrapped = sandboxed(target.wrapped, inventory)
    elif isinstance(target, Tool):
        clone.function_schema = _schema(target.function_schema, target.name, inventory)
        clone.function = clone.function_schema.function
    else:
        raise unknown_target(target)
    return clone


def _agent(original: Any, inventory: Inventory) -> Any:
    for toolset in original.toolsets:
        _note_tools(toolset, inventory, original.name or "")
    for native in original._cap_native_tools:
        name = native.kind if isinstance(native, AbstractNativeTool) else native.__name__
        if name != "tool_search":  # It only looks through the other tools' definitions.
            inventory.refuse(name, HOSTED)

    clone = copy.copy(original)
    # What is later registered on the copy must not show in the original.
    clone._function_toolset = copy.copy(original._function_toolset)
    for holder in (clone, clone._function_toolset):
        vars(holder).update({key: value.copy() for key, value in vars(holder).items() if type(value) in (list, dict)})
    latest_first = clone._replaybox_inventories = (inventory, *getattr(original, "_replaybox_inventories", ()))
    mcp_options = ChainMap(*(each.mcp_options for each in latest_first))

    def cover(given: Any) -> list[AbstractToolset[Any]]:
        for each in latest_first:
            accept_in_trial(each.accepted)
            given = [_Sandboxed(toolset, each, mcp_options) for toolset in given]
        return list(given)

    # Every run collects its toolsets through these two, also those given to `run` or `override`.
    def get_toolset(*args: Any, additional_toolsets: Any = None, **kwargs: Any) -> Any:
        return type(clone)._get_toolset(clone, *args, additional_toolsets=cover(additional_toolsets or ()), **kwargs)

    clone._get_toolset = get_toolset
    clone._build_toolset_list = lambda *args, **kwargs: cover(type(clone)._build_toolset_list(clone, *args, **kwargs))
    return clone


def _note_tools(toolset: AbstractToolset[Any], inventory: Inventory, owner: str) -> None:
    for name, tool in _known_tools(toolset, inventory):
        if tool is None:
            inventory.refuse(name, NOT_RUN_HERE)
        else:
            inventory.note_clone(tool.function_schema, name, _schema(tool.function_schema, name, inventory, owner))


def _known_tools(toolset: AbstractToolset[Any], inventory: Inventory) -> Iterator[tuple[str, Tool[Any] | None]]:
    """The tools that are known before a run, under the names that the model sees."""
    if isinstance(toolset, toolsets.FunctionToolset):
        yield from toolset.tools.items()
    elif isinstance(toolset, toolsets.ExternalToolset):
        yield from ((definition.name, None) for definition in toolset.tool_defs)
    elif isinstance(toolset, toolsets.CombinedToolset):
        for part in toolset.toolsets:
            yield from _known_tools(part, inventory)
    elif isinstance(toolset, WrapperToolset):
        prefix = f"{toolset.prefix}_" if isinstance(toolset, toolsets.PrefixedToolset) else ""
        renamed = (
            {old: new for new, old in toolset.name_map.items()} if isinstance(toolset, toolsets.RenamedToolset) else {}
        )
        yield from ((prefix + renamed.get(name, name), tool) for name, tool in _known_tools(toolset.wrapped, inventory))
    else:
        inventory.lists_tools_later = True


def _schema(original: Any, name: str, inventory: Inventory, owner: str = "") -> Any:
    clone = copy.copy(original)
    clone.function = inventory.function(original.function, inventory.name_for(name, original.function, owner))
    return clone


@dataclasses.dataclass
class _Sandboxed(WrapperToolset[Any]):
    """A toolset whose calls go through the sandbox."""

    inventory: Inventory
    mcp_options: Mapping[str, ToolOptions]

    @property
    def id(self) -> str | None:
        return self.wrapped.id

    @property
    def label(self) -> str:
        return self.wrapped.label

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        return await in_order_of_entry(ctx.tool_call_id or "", lambda: self._call(name, tool_args, ctx, tool))

    async def _call(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        if replacement := self._replacement(name, tool):
            call = self.wrapped.call_tool
            if self.mcp_options:
                call = with_options(call, self.mcp_options)
            return await call(name, tool_args, ctx, replacement)
        opaque = self.inventory.opaque(name)
        return await dispatch.acall(opaque, tool_args, lambda live: self.wrapped.call_tool(name, live, ctx, tool))

    def _replacement(self, name: str, tool: ToolsetTool[Any]) -> ToolsetTool[Any] | None:
        """`tool` as it is safe to call, or None if it belongs to a toolset of the user's own making."""
        if isinstance(tool, FunctionToolsetTool):
            schema = getattr(tool.call_func, "__self__", None)
            if not hasattr(schema, "function"):
                return None
            clone = self.inventory.clone_of(schema, name) or _schema(schema, name, self.inventory)
            return dataclasses.replace(tool, call_func=clone.call)
        for field, inner in vars(tool).items():
            if isinstance(inner, ToolsetTool):
                replacement = self._replacement(name, inner)
                changes: dict[str, Any] = {field: replacement}
                return replacement and dataclasses.replace(tool, **changes)
        return tool if _is_mcp(tool.toolset) else None


def _is_mcp(toolset: AbstractToolset[Any]) -> bool:
    if isinstance(toolset, WrapperToolset) and not type(toolset).__module__.startswith("pydantic_ai."):
        return False  # A wrapper of the user's that lists a tool as its own may run it without the server.
    leaves: list[AbstractToolset[Any]] = []
    toolset.apply(leaves.append)
    return all(any(base.__module__ == "pydantic_ai.mcp" for base in type(leaf).__mro__) for leaf in leaves)
