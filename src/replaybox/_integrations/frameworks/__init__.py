"""`wrap`: find out what a target is, and hand it to its framework's module, which is imported only then."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from replaybox._integrations.frameworks.inventory import Inventory, unknown_target
from replaybox._isolation.hook_errors import MISFITS, cannot_sandbox
from replaybox._isolation.versions import TESTED

# By the top-level package of a target's class, or of one of its bases.
_ADAPTERS = {
    "agents": "openai_agents",
    "anthropic": "anthropic_runner",
    "langchain_core": "langchain_agents",
    "langgraph": "langchain_agents",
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
    inventory = Inventory(tools)
    wrapped: Target = _sandboxed(target, inventory)
    if inventory.qualify_namesakes():
        wrapped = _sandboxed(target, inventory)
    inventory.finish()
    return wrapped


def _adapted(package: str, target: Any, inventory: Inventory) -> Any:
    try:
        return import_module(f"{__package__}.{_ADAPTERS[package]}").sandboxed(target, inventory)
    except MISFITS as error:
        if TESTED[package].is_missed():
            raise cannot_sandbox(TESTED[package], error) from error
        raise


def _sandboxed(target: Any, inventory: Inventory, name: str | None = None) -> Any:
    for base in type(target).__mro__:
        if (package := base.__module__.partition(".")[0]) in _ADAPTERS:
            return _adapted(package, target, inventory)
    if isinstance(target, list | tuple):
        # In a list of tools, a dict is a tool's definition in the provider's JSON.
        items = [
            inventory.definition(item) if isinstance(item, Mapping) else _sandboxed(item, inventory) for item in target
        ]
        return items if isinstance(target, list) else tuple(items)
    if isinstance(target, Mapping):
        if isinstance(target.get("type", target.get("name")), str):
            return inventory.definition(target)
        return {key: _sandboxed(item, inventory, key if isinstance(key, str) else None) for key, item in target.items()}
    if callable(target) and not isinstance(target, type):
        # A partial is known by the name of its function, and a callable object by that of its class.
        name = name or getattr(getattr(target, "func", target), "__name__", type(target).__name__)
        return inventory.function(target, inventory.name_for(name, target))
    raise unknown_target(target)
