"""Keep one run's call ids and conversation out of the answers of tools that talk to their framework.

A LangGraph tool may answer with a `ToolMessage` or a `Command` that quotes the id of its call. The model makes up new
ids in every trial, so the cassette holds a placeholder and each trial gets its own id back. No framework is imported.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from replaybox._integrations.functions.injected import is_a

_THIS_CALL = "<this call>"
_PAUSES = {("langgraph", "GraphInterrupt"), ("pydantic_ai", "ApprovalRequired")}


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
