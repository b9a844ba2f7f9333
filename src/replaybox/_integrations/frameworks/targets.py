"""`wrap`: find out what a target is, and hand it to the adapter of its framework."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, TypeVar

from replaybox._integrations.frameworks.toolbox import Toolbox, unknown_target

Target = TypeVar("Target")

# By the top-level package of a target's class, or of one of its bases.
_ADAPTERS = {
    "agents": "openai_agents",
    "anthropic": "anthropic_runner",
    "langchain_core": "langchain_tools",
    "langgraph": "langgraph_graphs",
    "pydantic_ai": "pydantic_agents",
}


def wrap[Target](target: Target, tools: Mapping[str, Mapping[str, Any]] | None = None) -> Target:
    """A copy of `target` in which every tool is sandboxed. The original is untouched.

    `target` is an OpenAI Agents SDK or Pydantic AI agent, a compiled LangGraph graph, a function, a tool of one of
    those frameworks or of the Anthropic tool runner, or a list, tuple or dict of these. `tools` maps a tool's name to
    the options that `@tool` takes.

    Raises `SandboxError` for an unknown target, tool name or option, and for a tool that cannot be intercepted,
    unless `always_run` allows it to stay live.
    """
    box = Toolbox(tools)
    wrapped: Target = _sandboxed(target, box)
    if box.qualify_namesakes():
        wrapped = _sandboxed(target, box)
    box.finish()
    return wrapped


def _sandboxed(target: Any, box: Toolbox, name: str | None = None) -> Any:
    for base in type(target).__mro__:
        if adapter := _ADAPTERS.get(base.__module__.partition(".")[0]):
            return import_module(f"{__package__}.{adapter}").sandboxed(target, box)
    if isinstance(target, list | tuple):
        # Among tools, a dict is one written as the provider's JSON.
        items = [box.definition(item) if isinstance(item, Mapping) else _sandboxed(item, box) for item in target]
        return items if isinstance(target, list) else tuple(items)
    if isinstance(target, Mapping):
        if isinstance(target.get("type", target.get("name")), str):
            return box.definition(target)
        return {key: _sandboxed(item, box, key if isinstance(key, str) else None) for key, item in target.items()}
    if callable(target) and not isinstance(target, type):
        # A partial is known by the name of its function, and a callable object by that of its class.
        name = name or getattr(getattr(target, "func", target), "__name__", type(target).__name__)
        return box.function(target, box.claim(name, target))
    raise unknown_target(target)
