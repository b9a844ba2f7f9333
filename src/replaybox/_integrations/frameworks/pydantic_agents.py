"""Sandbox a Pydantic AI agent, toolset or tool."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from pydantic_ai import Agent, RunContext, Tool
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    ExternalToolset,
    FunctionToolset,
    PrefixedToolset,
    RenamedToolset,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_ai.toolsets.function import FunctionToolsetTool

from replaybox._integrations.frameworks.lineup import in_order_of_entry
from replaybox._integrations.frameworks.toolbox import HOSTED, NOT_RUN_HERE, Toolbox, unknown_target
from replaybox._trial import dispatch


def sandboxed(target: Any, box: Toolbox) -> Any:
    if isinstance(target, Agent):
        return _agent(target, box)
    if isinstance(target, AbstractToolset):
        _survey(target, box, "")
        return _Sandboxed(target, box)
    twin = copy.copy(target)
    if isinstance(target, WrapperAgent):
        twin.wrapped = sandboxed(target.wrapped, box)
    elif isinstance(target, Tool):
        twin.function_schema = _schema(target.function_schema, target.name, box)
        twin.function = twin.function_schema.function
    else:
        raise unknown_target(target)
    return twin


def _agent(original: Any, box: Toolbox) -> Any:
    for toolset in original.toolsets:
        _survey(toolset, box, original.name or "")
    for native in original._cap_native_tools:
        name = native.kind if isinstance(native, AbstractNativeTool) else native.__name__
        if name != "tool_search":  # It only looks through the other tools' definitions.
            box.refuse(name, HOSTED)

    twin = copy.copy(original)
    # What is later registered on the copy must not show in the original.
    twin._function_toolset = copy.copy(original._function_toolset)
    for holder in (twin, twin._function_toolset):
        vars(holder).update({key: value.copy() for key, value in vars(holder).items() if type(value) in (list, dict)})
    twin._replaybox_boxes = (*getattr(original, "_replaybox_boxes", ()), box)

    def cover(toolsets: Any) -> list[AbstractToolset[Any]]:
        for each in reversed(twin._replaybox_boxes):
            toolsets = [_Sandboxed(toolset, each) for toolset in toolsets]
        return list(toolsets)

    # Every run collects its toolsets through these two, also those given to `run` or `override`.
    def get_toolset(*args: Any, additional_toolsets: Any = None, **kwargs: Any) -> Any:
        return type(twin)._get_toolset(twin, *args, additional_toolsets=cover(additional_toolsets or ()), **kwargs)

    twin._get_toolset = get_toolset
    twin._build_toolset_list = lambda *args, **kwargs: cover(type(twin)._build_toolset_list(twin, *args, **kwargs))
    return twin


def _survey(toolset: AbstractToolset[Any], box: Toolbox, owner: str) -> None:
    for name, tool in _known_tools(toolset, box):
        if tool is None:
            box.refuse(name, NOT_RUN_HERE)
        else:
            box.keep(tool.function_schema, name, _schema(tool.function_schema, name, box, owner))


def _known_tools(toolset: AbstractToolset[Any], box: Toolbox) -> Iterator[tuple[str, Tool[Any] | None]]:
    """The tools that are known before a run, under the names that the model sees."""
    if isinstance(toolset, FunctionToolset):
        yield from toolset.tools.items()
    elif isinstance(toolset, ExternalToolset):
        yield from ((definition.name, None) for definition in toolset.tool_defs)
    elif isinstance(toolset, CombinedToolset):
        for part in toolset.toolsets:
            yield from _known_tools(part, box)
    elif isinstance(toolset, WrapperToolset):
        prefix = f"{toolset.prefix}_" if isinstance(toolset, PrefixedToolset) else ""
        renamed = {old: new for new, old in toolset.name_map.items()} if isinstance(toolset, RenamedToolset) else {}
        yield from ((prefix + renamed.get(name, name), tool) for name, tool in _known_tools(toolset.wrapped, box))
    else:
        box.lists_tools_later = True


def _schema(original: Any, name: str, box: Toolbox, owner: str = "") -> Any:
    twin = copy.copy(original)
    twin.function = box.function(original.function, box.claim(name, original.function, owner))
    return twin


@dataclasses.dataclass
class _Sandboxed(WrapperToolset[Any]):
    box: Toolbox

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
            return await self.wrapped.call_tool(name, tool_args, ctx, replacement)
        opaque = self.box.opaque(name)
        return await dispatch.acall(opaque, tool_args, lambda live: self.wrapped.call_tool(name, live, ctx, tool))

    def _replacement(self, name: str, tool: ToolsetTool[Any]) -> ToolsetTool[Any] | None:
        """`tool` as it is safe to call, or None if it belongs to a toolset of the user's own making."""
        if isinstance(tool, FunctionToolsetTool):
            schema = getattr(tool.call_func, "__self__", None)
            if not hasattr(schema, "function"):
                return None
            twin = self.box.kept(schema, name) or _schema(schema, name, self.box)
            return dataclasses.replace(tool, call_func=twin.call)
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
