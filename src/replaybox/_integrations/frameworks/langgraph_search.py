"""List the tools that a compiled graph refers to, without running it."""

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from replaybox._integrations.frameworks.inventory import closed_over
from replaybox._trial.inputs.reach import cells_of
from replaybox._trial.inputs.source import names_in

_FRAMEWORKS = ("langchain", "langgraph", "langsmith")
_CONTAINERS = (list, tuple, dict)


def tools_in(graph: Runnable[Any, Any]) -> Iterator[tuple[BaseTool | dict[str, Any], str]]:
    """Each tool, or definition of a provider's tool, with the path of the node that holds it."""
    seen: dict[int, object] = {}
    pending: list[tuple[Any, str]] = [(graph, "")]
    for value, owner in pending:
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, BaseTool):
            yield value, owner
        elif isinstance(value, Pregel):
            for name, node in value.nodes.items():
                path = owner if owner and not node.subgraphs else f"{owner}.{name}".lstrip(".")
                pending += [(part, path) for part in (node.bound, *node.subgraphs)]
        else:
            yield from ((definition, owner) for definition in _given_to_model(value) if _is_hosted(definition))
            pending += [(part, owner) for part in _parts(value)]


def _given_to_model(value: object) -> Iterable[Any]:
    if isinstance(value, RunnableBindingBase):
        return value.kwargs.get("tools") or ()
    # `create_agent` binds its tools anew for each request.
    return closed_over(value, "default_tools") or ()


def _is_hosted(definition: object) -> bool:
    return (
        isinstance(definition, dict)
        and definition.get("type") not in ("function", "custom")
        and not definition.keys() & {"input_schema", "parameters", "properties", "function_declarations", "toolSpec"}
    )


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if callable(item) or isinstance(item, Runnable)]
    if isinstance(value, types.FunctionType):
        return _referred_to(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__, *getattr(value.__self__, "__dict__", {}).values()]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, ToolNode):
        return [*value.tools_by_name.values(), value._wrap_tool_call]
    if isinstance(value, Runnable):
        return list(vars(value).values())
    if callable(value) and not isinstance(value, type):
        return [type(value).__call__, *getattr(value, "__dict__", {}).values()]
    return ()


def _referred_to(fn: types.FunctionType) -> Iterator[object]:
    yield from cells_of(fn).values()
    if not str(fn.__globals__.get("__name__")).startswith(_FRAMEWORKS):
        yield from (fn.__globals__[name] for name in names_in(fn.__code__) if name in fn.__globals__)
