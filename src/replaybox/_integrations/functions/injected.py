"""Keep the contexts that agent frameworks pass to a tool out of a call's key and out of its stored answer.

A context holds call ids and the conversation, which differ in every trial. It is recognised by its class, never by a
parameter's name, and no framework is imported. Plain data that is merely hidden from the model (LangChain's
`InjectedToolArg`, one field of `InjectedState`) can change the answer, so it stays an argument.

A LangGraph tool may answer with a `ToolMessage` or a `Command` that quotes the id of its call. The cassette then holds
a placeholder, and each trial gets its own id back.
"""

import builtins
import dataclasses
import functools
import inspect
from annotationlib import Format, call_evaluate_function
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Set
from typing import Annotated, Any, ForwardRef, TypeAliasType, Union, get_args, get_origin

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
_THIS_CALL = "<this call>"
_PAUSES = {("langgraph", "GraphInterrupt"), ("pydantic_ai", "ApprovalRequired")}


def injected_parameters(fn: Callable[..., Any], signature: inspect.Signature) -> frozenset[str]:
    """The parameters of `fn` whose annotation says that a framework fills them with its context."""
    namespace = _namespace(fn)
    return frozenset(
        name for name, parameter in signature.parameters.items() if _names_context(parameter.annotation, namespace)
    )


def is_injected(value: object) -> bool:
    """Whether `value` is a framework's context, for parameters whose annotation does not say."""
    # A RunnableConfig is a plain dict at run time.
    return is_a(type(value.get("callbacks") if isinstance(value, dict) else value), _CONTEXTS)


def is_a(cls: type, classes: Set[tuple[str, str]]) -> bool:
    """`issubclass` for classes given by top-level package and name, which need not be imported."""
    return not _lineage(cls).isdisjoint(classes)


@functools.lru_cache(maxsize=256)
def _lineage(cls: type) -> frozenset[tuple[str, str]]:
    return frozenset((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)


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
    elif origin is Union:
        inner = list(get_args(annotation))
    elif origin is not None:
        inner = [origin]
    elif isinstance(annotation, TypeAliasType):
        inner = [call_evaluate_function(annotation.evaluate_value, Format.FORWARDREF)]
    else:
        return isinstance(annotation, type) and is_a(annotation, _CONTEXTS)
    return any(_names_context(part, namespace, depth - 1) for part in inner)


def _marks_context(marker: object) -> bool:
    cls = marker if isinstance(marker, type) else type(marker)
    return is_a(cls, _CONTEXTS) and getattr(marker, "field", None) in (None, "messages")


def _evaluate(annotation: str, namespace: dict[str, Any]) -> object:
    # Unknown names become `object`, so that `RunContext[Deps]` is recognised where `Deps` is local or defined later.
    names = ChainMap(namespace, vars(builtins), defaultdict(lambda: object))
    try:
        return eval(annotation, {}, names)
    except Exception:
        return None


def detach(answer: Any, contexts: Iterable[object]) -> Any:
    """`answer` as it is stored, without the id of the call that these injected `contexts` belong to."""
    return _readdress(answer, _call_id(contexts), _THIS_CALL)


def attach(answer: Any, contexts: Iterable[object]) -> Any:
    """A stored `answer`, addressed to the call that these injected `contexts` belong to."""
    return _readdress(answer, _THIS_CALL, _call_id(contexts))


def why_unrecordable(name: str, result: object) -> str | None:
    """Why this answer or exception of a tool holds only for the current run, if it does."""
    if is_a(type(result), _PAUSES):
        cause = "paused the run to ask a person, so its answer depends on more than its arguments"
    elif _quotes_conversation(result):
        cause = "returned messages of this conversation, which another trial must not be given"
    else:
        return None
    return (
        f"The tool {name} {cause}. Set always_run=True on it, and move whatever it does to the backend into a "
        "function under @tool."
    )


def _call_id(contexts: Iterable[object]) -> str | None:
    ids = (context if isinstance(context, str) else getattr(context, "tool_call_id", None) for context in contexts)
    return next(filter(None, ids), None)


def _readdress(answer: Any, old: str | None, new: str | None) -> Any:
    def swap(message: Any) -> Any:
        if dict(message).get("tool_call_id") != old:
            return message
        update = {"tool_call_id": new}
        return message | update if isinstance(message, dict) else message.model_copy(update=update)

    return _map_messages(answer, swap) if old and new else answer


def _quotes_conversation(answer: object) -> bool:
    # A message is given its id when it enters the graph's state.
    messages: list[Any] = []
    _map_messages(answer, messages.append)
    return any(dict(message).get("id") and dict(message).get("type") in ("human", "ai") for message in messages)


def _map_messages(value: Any, change: Callable[[Any], Any], in_command: bool = False) -> Any:
    cls = type(value)
    if cls in (list, tuple):
        # Outside a command, only a list of messages and commands means anything to the framework.
        if not in_command and not (value and is_a(type(value[0]), {("langchain_core", "ToolOutputMixin")})):
            return value
        return cls(_map_messages(item, change, in_command) for item in value)
    if cls is dict and in_command:
        if "tool_call_id" in value:
            return change(value)
        return {key: _map_messages(item, change, True) for key, item in value.items()}
    if is_a(cls, {("langchain_core", "BaseMessage" if in_command else "ToolMessage")}):
        return change(value)
    if is_a(cls, {("langgraph", "Command")}):
        return dataclasses.replace(value, update=_map_messages(value.update, change, True))
    return value
