"""Sandbox a LangChain tool or a compiled LangGraph graph. LangChain can be installed without LangGraph.

A graph's tools hide in subgraphs, middleware and hand-written nodes, where no copy could replace them all. So the
copy's nodes mark the context they run in, and any LangChain tool that is run in a marked context is swapped for its
sandboxed clone. `langgraph_search` finds the tools beforehand, to check names and options.
"""

import copy
import functools
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar, Token
from typing import Any

from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool, StructuredTool, Tool

from replaybox._integrations.frameworks.call_order import after_call
from replaybox._integrations.frameworks.inventory import Inventory, closed_over, rebound, unknown_target
from replaybox._integrations.functions.injected import is_a
from replaybox._integrations.unrecorded.hosted_tools import accept_in_trial
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._isolation.patches import Patch, register
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, run_blocking
lazy from replaybox._integrations.frameworks.langgraph_search import tools_in

_MCP_MODULES = ("langchain.mcp", "langchain_mcp_adapters")
_GRAPH = {("langgraph", "Pregel")}
_TOOL_NODE = {("langgraph", "ToolNode")}

# Innermost first, for a wrapped graph inside a wrapped graph.
_inventories: ContextVar[tuple[Inventory, ...]] = ContextVar("replaybox_graphs", default=())


def sandboxed(target: Any, inventory: Inventory) -> Any:
    if isinstance(target, BaseTool):
        return _tool(target, inventory)
    if isinstance(target, RunnableBindingBase):  # What `with_config` and `with_retry` return.
        return target.model_copy(update={"bound": sandboxed(target.bound, inventory)})
    if is_a(type(target), _GRAPH | _TOOL_NODE):
        return _graph(target, inventory)
    raise unknown_target(target)


def _tool(original: BaseTool, inventory: Inventory, owner: str = "") -> BaseTool:
    register("langgraph.prebuilt.tool_node", _tool_node_patches)
    functions = _functions(original)
    first = next(iter(functions.values()))
    module = str(getattr(first, "__module__", ""))
    graph = closed_over(first, "runnable") if module == "langchain_core.tools.convert" else None
    clone = original.model_copy()
    if module.startswith(_MCP_MODULES):
        vars(clone).update({field: inventory.mcp_tool(original.name, fn) for field, fn in functions.items()})
    elif is_a(type(graph), _GRAPH) and inventory.agent_tool(original.name):
        graph = _graph(graph, inventory)
        vars(clone).update({field: rebound(fn, "runnable", graph) for field, fn in functions.items()})
    else:
        vars(clone).update(inventory.variants(functions, inventory.name_for(original.name, first, owner)))
    return clone


def _functions(tool: BaseTool) -> dict[str, Any]:
    """The attributes that hold the user's code."""
    cls = type(tool)
    if (cls._run, cls._arun) in ((StructuredTool._run, StructuredTool._arun), (Tool._run, Tool._arun)):
        fields = ["func", "coroutine"]
    else:
        # The inherited `_arun` hands `_run` to a thread.
        fields = ["_run"] if cls._arun is BaseTool._arun else ["_run", "_arun"]
    return {field: fn for field in fields if (fn := getattr(tool, field))}


def _graph(target: Any, inventory: Inventory) -> Any:
    register("langchain_core.tools", _tool_patches)
    for tool, owner in tools_in(target):
        if isinstance(tool, BaseTool):
            inventory.note_clone(tool, tool.name, _tool(tool, inventory, owner))
        else:
            inventory.definition(tool, is_bare=False)
    if is_a(type(target), _TOOL_NODE):
        return _marking(target, inventory)

    graph = copy.copy(target)
    graph.nodes = {name: copy.copy(node) for name, node in target.nodes.items()}
    for node in graph.nodes.values():
        if node.node is not None:
            node.node = _marking(node.node, inventory)
    return graph


def _inside(inventory: Inventory) -> Token[tuple[Inventory, ...]]:
    accept_in_trial(inventory.accepted)
    return _inventories.set((inventory, *_inventories.get()))


def _marking(runnable: Any, inventory: Inventory) -> Any:
    def invoke(*args: Any, **kwargs: Any) -> Any:
        with _inside(inventory):
            return runnable.invoke(*args, **kwargs)

    async def ainvoke(*args: Any, **kwargs: Any) -> Any:
        with _inside(inventory):
            return await runnable.ainvoke(*args, **kwargs)

    async def astream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        chunks = runnable.astream(*args, **kwargs)
        while True:
            # The mark must not be left on the consumer's context between chunks.
            with _inside(inventory):
                try:
                    chunk = await anext(chunks)
                except StopAsyncIteration:
                    return
            yield chunk

    clone = copy.copy(runnable)
    vars(clone).update(invoke=invoke, ainvoke=ainvoke, astream=astream)
    return clone


def _tool_patches(module: Any) -> list[Patch]:
    return [Patch(module.BaseTool, method, _run_clone) for method in ("run", "arun")]


def _run_clone(run: Any, tool: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
    for inventory in _inventories.get():
        if clone := inventory.clone_of(tool, tool.name):
            tool = clone
        # A helper that a live tool calls is part of that call, and has no options that say whether it writes.
        elif not isinstance(caller.get(), Unintercepted):
            tool = _tool(tool, inventory)
    return run(tool, *args, **kwargs)


def _tool_node_patches(module: Any) -> Iterator[Patch]:
    """Make the parallel calls of a `ToolNode` reach the sandbox in the order that the model made them."""
    yield Patch(module.ToolNode, "_run_one", lambda *call: run_blocking(_in_order(BLOCKING, *call)))
    yield Patch(module.ToolNode, "_arun_one", functools.partial(_in_order, AWAITING))


async def _in_order(wait: Waiter, run_one: Any, node: Any, call: Any, input_type: Any, runtime: Any) -> Any:
    run = functools.partial(run_one, node, call, input_type, runtime)
    reply, pending = _pending_calls(runtime.state, node._messages_key)
    if len(pending) < 2 or call["id"] not in pending:
        return await wait.settle(run())
    position = pending.index(call["id"])
    ahead = (reply, pending[position - 1]) if position else None
    return await after_call(ahead, (reply, call["id"]), wait, run)


def _pending_calls(state: Any, key: str) -> tuple[str | None, list[str]]:
    """The id of the model's latest reply, and those of its calls that have no answer yet."""
    if isinstance(state, dict):
        messages = state.get(key)
    else:
        messages = state if isinstance(state, list) else getattr(state, key, None)
    answered = set()
    for message in reversed(messages or ()):
        if calls := getattr(message, "tool_calls", None):
            return message.id, [call["id"] for call in calls if call["id"] not in answered]
        answered.add(getattr(message, "tool_call_id", None))
    return None, []
