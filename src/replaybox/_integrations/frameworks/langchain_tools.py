"""Sandbox a LangChain tool."""

from typing import Any

from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool, StructuredTool, Tool

from replaybox._integrations.frameworks.langgraph_order import keep_order
from replaybox._integrations.frameworks.toolbox import Toolbox, closed_over, rebound, unknown_target
from replaybox._integrations.functions.injected import is_a

_MCP_MODULES = ("langchain.mcp", "langchain_mcp_adapters")
_GRAPH = {("langgraph", "Pregel")}


def sandboxed(target: Any, box: Toolbox) -> Any:
    if isinstance(target, BaseTool):
        return sandboxed_tool(target, box)
    if isinstance(target, RunnableBindingBase):  # What `with_config` and `with_retry` return.
        bound = _graph(target.bound, box) if is_a(type(target.bound), _GRAPH) else sandboxed(target.bound, box)
        return target.model_copy(update={"bound": bound})
    raise unknown_target(target)


def sandboxed_tool(original: BaseTool, box: Toolbox, owner: str = "") -> BaseTool:
    keep_order()
    functions = _functions(original)
    first = next(iter(functions.values()))
    if str(getattr(first, "__module__", "")).startswith(_MCP_MODULES):
        box.mcp_tool(original.name)
        return original

    twin = original.model_copy()
    graph = (
        closed_over(first, "runnable") if getattr(first, "__module__", "") == "langchain_core.tools.convert" else None
    )
    if is_a(type(graph), _GRAPH) and box.agent_tool(original.name):
        graph = _graph(graph, box)
        vars(twin).update({field: rebound(fn, "runnable", graph) for field, fn in functions.items()})
    else:
        vars(twin).update(box.variants(functions, box.claim(original.name, first, owner)))
    return twin


def _functions(tool: BaseTool) -> dict[str, Any]:
    """The attributes that hold the user's code."""
    cls = type(tool)
    if (cls._run, cls._arun) in ((StructuredTool._run, StructuredTool._arun), (Tool._run, Tool._arun)):
        fields = ["func", "coroutine"]
    else:
        # The inherited `_arun` hands `_run` to a thread.
        fields = ["_run"] if cls._arun is BaseTool._arun else ["_run", "_arun"]
    return {field: fn for field in fields if (fn := getattr(tool, field))}


def _graph(graph: Any, box: Toolbox) -> Any:
    # LangChain can be installed without LangGraph.
    from replaybox._integrations.frameworks import langgraph_graphs

    return langgraph_graphs.sandboxed(graph, box)
