"""Sandbox a compiled LangGraph graph.

A graph's tools hide in subgraphs, middleware and hand-written nodes, where no copy could replace them all. So the
copy's nodes mark the context they run in, and any LangChain tool that is run in a marked context is swapped for its
sandboxed twin. `langgraph_survey` finds the tools beforehand, to check names and options.
"""

import copy
import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import wrapt
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from replaybox._integrations.frameworks.langchain_tools import sandboxed_tool
from replaybox._integrations.frameworks.langgraph_survey import tools_in
from replaybox._integrations.frameworks.toolbox import Toolbox, unknown_target
from replaybox._isolation.callers import Unintercepted, caller

# Innermost first, for a wrapped graph inside a wrapped graph.
_boxes: ContextVar[tuple[Toolbox, ...]] = ContextVar("replaybox_graphs", default=())


def sandboxed(target: Any, box: Toolbox) -> Any:
    if not isinstance(target, Pregel | ToolNode):
        raise unknown_target(target)
    _intercept_tools()
    for tool, owner in tools_in(target):
        if isinstance(tool, BaseTool):
            box.keep(tool, tool.name, sandboxed_tool(tool, box, owner))
        else:
            box.definition(tool)
    if isinstance(target, ToolNode):
        return _marking(target, box)

    graph = copy.copy(target)
    graph.nodes = {name: copy.copy(node) for name, node in target.nodes.items()}
    for node in graph.nodes.values():
        if node.node is not None:
            node.node = _marking(node.node, box)
    return graph


@contextmanager
def _inside(box: Toolbox) -> Iterator[None]:
    token = _boxes.set((box, *_boxes.get()))
    try:
        yield
    finally:
        _boxes.reset(token)


def _marking(runnable: Any, box: Toolbox) -> Any:
    def invoke(*args: Any, **kwargs: Any) -> Any:
        with _inside(box):
            return runnable.invoke(*args, **kwargs)

    async def ainvoke(*args: Any, **kwargs: Any) -> Any:
        with _inside(box):
            return await runnable.ainvoke(*args, **kwargs)

    async def astream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        chunks = runnable.astream(*args, **kwargs)
        while True:
            # The mark must not be left on the consumer's context between chunks.
            with _inside(box):
                try:
                    chunk = await anext(chunks)
                except StopAsyncIteration:
                    return
            yield chunk

    twin = copy.copy(runnable)
    vars(twin).update(invoke=invoke, ainvoke=ainvoke, astream=astream)
    return twin


@functools.cache
def _intercept_tools() -> None:
    for method in ("run", "arun"):
        wrapt.wrap_function_wrapper(BaseTool, method, _run_twin)


def _run_twin(run: Any, tool: BaseTool, args: Any, kwargs: Any) -> Any:
    for box in _boxes.get():
        if twin := box.kept(tool, tool.name):
            tool = twin
        # A helper that a live tool calls is part of that call, and has no options that say whether it writes.
        elif not isinstance(caller.get(), Unintercepted):
            tool = sandboxed_tool(tool, box)
    return run.__func__(tool, *args, **kwargs)
