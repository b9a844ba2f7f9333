"""Recognise the contexts that agent frameworks pass to a tool, so that they stay out of a call's key.

A context holds call ids and the conversation, which differ in every trial. It is recognised by its class, never by a
parameter's name, and no framework is imported. Plain data that is merely hidden from the model (LangChain's
`InjectedToolArg`, one field of `InjectedState`) can change the answer, so it stays an argument.
"""

import builtins
import functools
import inspect
import types
from collections import ChainMap, defaultdict
from collections.abc import Callable, Set
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin

# Top-level package and class name. Subclasses count.
_CONTEXTS = {
    ("agents", "RunContextWrapper"),
    ("fastmcp", "Context"),
    ("langchain_core", "BaseCallbackManager"),
    ("langchain_core", "BaseRunManager"),
    ("langchain_core", "InjectedToolCallId"),
    ("langchain_core", "RunnableConfig"),
    ("langchain_core", "_DirectlyInjectedToolArg"),
    ("langgraph", "BaseStore"),
    ("langgraph", "InjectedState"),
    ("langgraph", "InjectedStore"),
    ("langgraph", "Runtime"),
    ("mcp", "Context"),
    ("mcp", "ServerRequestContext"),
    ("pydantic_ai", "RunContext"),
}


def injected_parameters(fn: Callable[..., Any], signature: inspect.Signature) -> frozenset[str]:
    """The parameters of `fn` whose annotation says that a framework fills them with its context."""
    namespace = _namespace(fn)
    return frozenset(
        name for name, parameter in signature.parameters.items() if _names_context(parameter.annotation, namespace)
    )


def is_injected(value: object) -> bool:
    """Whether `value` is a framework's context, for parameters whose annotation does not say."""
    if isinstance(value, dict):
        # A RunnableConfig is a plain dict at run time.
        return _is_context(type(value.get("callbacks")))
    return _is_context(type(value))


def is_a(cls: type, classes: Set[tuple[str, str]]) -> bool:
    """`issubclass` for classes given by top-level package and name, which need not be imported."""
    return not _lineage(cls).isdisjoint(classes)


@functools.lru_cache(maxsize=256)
def _lineage(cls: type) -> frozenset[tuple[str, str]]:
    return frozenset((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)


def _is_context(cls: type) -> bool:
    return is_a(cls, _CONTEXTS)


def _namespace(fn: Callable[..., Any]) -> dict[str, Any]:
    """The globals in which the annotations of `fn` were written."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return _namespace(fn.func)
    return getattr(fn if inspect.isroutine(fn) else type(fn).__call__, "__globals__", {})


def _names_context(annotation: Any, namespace: dict[str, Any], depth: int = 8) -> bool:
    if depth == 0:  # A recursive alias.
        return False
    origin = get_origin(annotation)
    if isinstance(annotation, str):
        inner = [_evaluate(annotation, namespace)]
    elif isinstance(annotation, ForwardRef):
        inner = [annotation.__forward_arg__]
    elif origin is Annotated:
        if any(map(_marks_context, annotation.__metadata__)):
            return True
        inner = [annotation.__origin__]
    elif origin in (Union, types.UnionType):
        inner = list(get_args(annotation))
    elif origin is not None:
        inner = [origin]
    elif type(annotation).__name__ == "TypeAliasType":
        inner = [_evaluate("alias.__value__", {"alias": annotation})]
    else:
        return isinstance(annotation, type) and _is_context(annotation)
    return any(_names_context(part, namespace, depth - 1) for part in inner)


def _marks_context(marker: object) -> bool:
    cls = marker if isinstance(marker, type) else type(marker)
    return _is_context(cls) and getattr(marker, "field", None) in (None, "messages")


def _evaluate(annotation: str, namespace: dict[str, Any]) -> object:
    # Unknown names become `object`, so that `RunContext[Deps]` is recognised where `Deps` is local or defined later.
    names = ChainMap(namespace, vars(builtins), defaultdict(lambda: object))
    try:
        return eval(annotation, {}, names)
    except Exception:
        return None
