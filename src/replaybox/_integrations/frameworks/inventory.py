"""What one call of `wrap` has found, and the options that the user gave for it. Knows no framework."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from replaybox._data.options import ToolOptions, parse_options
from replaybox._errors import SandboxError
from replaybox._integrations.functions.decorator import tool
from replaybox._integrations.mcp import spelled_out, with_options
from replaybox._integrations.unrecorded.hosted_tools import accepted_definitions
from replaybox._trial.known_tools import note_maker
from replaybox._trial.tool import Tool

Function = Callable[..., Any]

HOSTED = "runs at the model's provider"
NOT_RUN_HERE = "only a definition, which the provider or other code runs"


class Inventory:
    """Names each tool that an adapter finds, applies its options, and checks at the end that none was left live."""

    def __init__(self, tools: Mapping[str, Mapping[str, Any]] | None) -> None:
        tools = {} if tools is None else tools
        if not isinstance(tools, Mapping) or not all(isinstance(options, Mapping) for options in tools.values()):
            raise SandboxError(
                'wrap: `tools` maps the name of a tool to its options, as in {"get_order": {"read_only": True}}; '
                f"got {tools!r}."
            )
        self._options = {name: parse_options(options, f"wrap: tools[{name!r}]") for name, options in tools.items()}
        self.has_options = bool(tools)
        self._found: set[str] = set()
        self._refused: dict[str, str] = {}
        self._implementations: dict[str, dict[tuple[int, int], tuple[object, str]]] = {}
        self._qualified: dict[tuple[str, tuple[int, int]], str] = {}
        self._opaque: dict[str, Tool] = {}
        self._finished = False
        self._clones: dict[tuple[int, str], tuple[object, Any]] = {}
        self.mcp_options: dict[str, ToolOptions] = {}
        """The options that are, or may be, for tools of MCP servers."""
        self.accepted: set[str] = set()
        """The tools that cannot be intercepted and are `always_run`, in the trials that run this target."""
        self.lists_tools_later = False
        """Set for a target with MCP servers or dynamic tools, whose names are known only once it runs."""

    def name_for(self, name: str, implementation: object, owner: str = "") -> str:
        """The name in the cassette of the tool that the agent `owner` calls `name`."""
        identity = _identity(implementation)
        if not self._finished:
            self._found.add(name)
            if not is_sandboxed(implementation):
                self._implementations.setdefault(name, {}).setdefault(identity, (implementation, owner))
        return self._qualified.get((name, identity), name)

    def qualify_namesakes(self) -> bool:
        """Rename different tools that share a name to `owner.name`, so that none is given the other's answers."""
        for name, namesakes in self._implementations.items():
            if len(namesakes) == 1:
                continue
            owners = {owner for _, owner in namesakes.values()}
            if len(owners) < len(namesakes):
                raise SandboxError(
                    f"wrap found different tools named {name!r}, whose recordings could not be told apart. "
                    'Rename one, or put @tool(name="...") on its function.'
                )
            for identity, (_, owner) in namesakes.items():
                self._qualified[name, identity] = f"{owner}.{name}" if owner else name
        if self._qualified:
            self._clones.clear()
            self._found.update(self._qualified.values())
        return bool(self._qualified)

    def note_clone(self, original: object, name: str, clone: object) -> None:
        """Remember the sandboxed copy of an agent or tool."""
        self._clones[id(original), name] = original, clone  # Holding the original keeps its id from being reused.

    def clone_of(self, original: object, name: str) -> Any:
        _, clone = self._clones.get((id(original), name), (None, None))
        return clone

    def function(self, fn: Function, name: str) -> Function:
        """`fn` under `@tool`, with the same signature."""
        options = self._options_for(name)
        if not is_sandboxed(fn):
            return tool(fn, **{"name": name, **options})
        if not options:
            return fn
        if getattr(fn, "__replaybox_wrapper__", None) is not fn:  # It is a method, or under another decorator.
            raise SandboxError(f"wrap cannot change the options of {name!r}. Give them to its own @tool instead.")
        own: Tool = vars(fn)["__replaybox_tool__"]
        options = spelled_out(own.options) | {"name": own.name} | options
        merged: Function = tool(fn, **options)
        return merged

    def variants(self, functions: Mapping[str, Function], name: str) -> dict[str, Function]:
        """The sync and async functions of one tool, which a trial must not take for two tools of one name."""
        sandboxed: dict[str, Any] = {key: self.function(fn, name) for key, fn in functions.items()}
        made: list[Tool] = [fn.__replaybox_tool__ for key, fn in sandboxed.items() if fn is not functions[key]]
        for other in made[1:]:
            other.rules = replace(other.rules, source=made[0].rules.source)
            other.functions = made[0].functions = (*made[0].functions, *other.functions)
        return sandboxed

    def opaque(self, name: str) -> Tool:
        """The `Tool` for one that has no function of its own, only arguments as the model sent them."""
        if name not in self._opaque:
            options = parse_options(self._options_for(name), f"wrap: tools[{name!r}]")
            self._opaque[name] = Tool(options.name or name, options, source="wrap")
            note_maker(self._opaque[name])
        return self._opaque[name]

    def mcp_tool(self, name: str, call: Function) -> Function:
        """Note a tool that is intercepted further down, in the MCP client. Returns `call`, passing its options on."""
        self._found.add(name)
        if name in self._options:
            self.mcp_options[name] = self._options[name]
        return with_options(call, self.mcp_options) if self.has_options else call

    def agent_tool(self, name: str) -> bool:
        """Note a tool that runs another agent. Returns whether to look inside, or else to record it whole."""
        self._found.add(name)
        options = self._options_for(name)
        return not options or bool(options.get("always_run"))

    def definition(self, definition: Mapping[str, Any], *, is_bare: bool = True) -> Mapping[str, Any]:
        """Note a tool that is given as the JSON that the provider's API takes. A bare one is in no agent yet."""
        kind = str(definition.get("type", ""))
        named = definition["function"] if isinstance(definition.get("function"), Mapping) else definition
        if not kind.startswith("tool_search"):  # That one only looks through the other definitions.
            self.refuse(name := named.get("name") or kind or next(iter(definition), ""), NOT_RUN_HERE)
            if is_bare and name in self.accepted:
                accepted_definitions.add(name)
        return definition

    def refuse(self, name: str, reason: str) -> None:
        """Note a tool that cannot be intercepted."""
        self._found.add(name)
        if name in self._options and self._options[name].always_run:
            self.accepted.add(name)
            return
        if self._finished:
            raise _cannot_intercept({name: reason})
        self._refused[name] = reason

    def finish(self) -> None:
        if self._refused:
            raise _cannot_intercept(self._refused)
        unknown = [name for name in self._options if name not in self._found]
        if unknown and not self.lists_tools_later:
            raise SandboxError(
                f"wrap found no tool named {_listed(unknown)}. It found {_listed(sorted(self._found)) or 'no tools'}."
            )
        self.mcp_options.update({name: self._options[name] for name in unknown})
        self._finished = True

    def _options_for(self, name: str) -> dict[str, Any]:
        plain = next((plain for (plain, _), full in self._qualified.items() if full == name), name)
        return spelled_out(self._options.get(plain)) | spelled_out(self._options.get(name))


def is_sandboxed(fn: object) -> bool:
    if isinstance(fn, functools.partial):
        return is_sandboxed(fn.func)
    return hasattr(fn, "__replaybox_tool__") or hasattr(type(fn).__call__, "__replaybox_tool__")


def unknown_target(target: object) -> SandboxError:
    cls = target if isinstance(target, type) else type(target)
    kind = "the class" if cls is target else "an object of type"
    return SandboxError(
        f"wrap cannot find the tools of {kind} {cls.__module__}.{cls.__qualname__}. It takes an OpenAI Agents SDK "
        "agent, a Pydantic AI agent, a compiled LangGraph graph, or a list or dict of functions, LangChain tools or "
        "Anthropic tool-runner tools. Otherwise, put @tool on each tool's function."
    )


def closed_over(fn: object, variable: str) -> Any:
    """The value of a variable that the function `fn` closes over, or None."""
    if not isinstance(fn, types.FunctionType) or variable not in fn.__code__.co_freevars or not fn.__closure__:
        return None
    return fn.__closure__[fn.__code__.co_freevars.index(variable)].cell_contents


def rebound(fn: Any, variable: str, value: object) -> Function:
    """A copy of the closure `fn` in which `variable` is `value`.

    Some tools keep the user's function or agent only in a closure, beside settings that could not be read back to
    build the tool again.
    """
    cells = list(fn.__closure__)
    cells[fn.__code__.co_freevars.index(variable)] = types.CellType(value)
    clone = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, tuple(cells))
    clone.__kwdefaults__ = fn.__kwdefaults__
    functools.update_wrapper(clone, fn)
    del clone.__dict__["__wrapped__"]
    return clone


def _identity(implementation: object) -> tuple[int, int]:
    # A bound method is a new object each time it is looked up.
    if inspect.ismethod(implementation):
        return id(implementation.__self__), id(implementation.__func__)
    return 0, id(implementation)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _cannot_intercept(reasons: Mapping[str, str]) -> SandboxError:
    lines = "".join(f"  {name}: {reason}\n" for name, reason in reasons.items())
    allow = {name: {"always_run": True} for name in reasons}
    return SandboxError(
        f"wrap cannot intercept these tools, so they would be live in replay:\n{lines}"
        f"Replace each with a function tool, or let it run live in every mode with tools={allow!r}."
    )
