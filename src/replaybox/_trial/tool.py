"""A tool of any kind: a function, an HTTP endpoint or an MCP server's."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

from replaybox._cassette.rules import Query, Rules
from replaybox._data.faults import Fault
from replaybox._data.options import ToolOptions
from replaybox._data.simulator_parameters import SimulatorParameters
from replaybox._errors import SandboxError
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._values import Json, describe
from replaybox._values.diff import differences

Arguments = dict[str, Any]
Invoke = Callable[[Arguments], Any]
"""Does the real thing. It may be called never, at once, or later and again with other arguments."""

STREAM = "stream"
"""The incidental field that marks an answer whose body is in lines of its own."""
STREAM_PART = "http-stream"
"""The tool of those lines."""
LOCALS = "<locals>"
"""Part of the source of a tool that is defined inside a function."""

_registry: dict[str, dict[str, Tool]] = {}


class Tool:
    """A tool's name and options, and what is known of the code behind it."""

    def __init__(
        self,
        name: str,
        options: ToolOptions,
        *,
        parameters: Sequence[str] | None = None,
        source: str = "",
        incidental: Sequence[str] = (),
        parts: Sequence[str] = (),
        hidden: Collection[str] = (),
        quiet: bool = False,
        register: bool = True,
        functions: tuple[Callable[..., Any], ...] = (),
        can_ignore: Callable[[str], bool] = lambda name: False,
    ) -> None:
        if parameters is not None:
            options.check_arguments(parameters, f"Tool {name}", can_ignore)
            if options.simulate:
                arguments = [each for each in parameters if each not in hidden]
                optional = (*options.ignore, "self", "cls")
                SimulatorParameters.of(options.simulate).check(arguments, optional, f"Tool {name}")
        if options.reports_outages and not source:
            raise SandboxError(f"{name}: reports_outages is for functions. Make the request inside a @tool.")
        self.name = name
        self.options = options
        self.functions = functions
        """The user's code behind it: one function, or a sync and an async one."""
        self.file = ""
        """Where that code is defined."""
        self.variables: dict[str, Any] | None = None
        """The context variables that the code names, once they have been looked for."""
        self.hidden = frozenset(hidden)
        """Arguments that are neither matched nor stored."""
        self.quiet = quiet
        """Protocol chatter: recorded, but outside the transcript and the budget, and never polling."""
        computed = options.computed(name, parameters and [each for each in parameters if each not in hidden], parts)
        self.rules = Rules(
            read_only=options.read_only is True,
            scope=options.scope_paths,
            computed=computed.names if computed else (),
            functions=computed,
            ignore=options.ignore,
            volatile=options.volatile,
            unordered=options.unordered,
            ids=tuple(options.ids.items()),
            incidental=tuple(incidental),
            parameters=tuple(each for each in parameters if each not in hidden) if source and parameters else None,
            source=source,
        )
        self.is_stub = options.is_stub
        self.recorded = not (options.always_run or self.is_stub)
        self.asks_backend = True
        """False for a note that an integration keeps in the cassette, which no backend could confirm."""
        self.blocks = False
        """Whether it is a sync function, which cannot wait for the backend on an event loop."""
        self.owner = ""
        """The class that it is a method of, unless the user has named it."""
        self.bound_to: dict[str, object] | None = None
        """For a bound method, its object's public text attributes: two objects that differ in them are two backends."""
        self.receiver: object = None
        """For a bound method, its object."""
        self.may_omit: Callable[[str, Any], bool] = lambda name, value: False
        """Whether an argument that cannot be stored is left out rather than refused."""
        self.why_unrecordable: Callable[[str, object], str | None] = lambda name, answer: None
        """Says, from its name and an answer or exception, why that holds only for the current run."""
        self.fault_reply: Callable[[Fault, str], Any] | None = None
        """Makes the `Reply` for a fault, given its name, if that differs from a function's."""
        self.listing: Mapping[str, Any] = {}
        """What an MCP server says of it."""
        self.bind: Callable[[Arguments], Arguments] = dict
        """Fills in defaults, for arguments that are given by name."""
        self.call_by_name: Invoke | None = None
        """Calls the real tool with no agent, if its arguments are all that it needs."""
        self.is_made_by_trial = False
        self.has_namesake = name in _registry
        """Whether another function was defined under its name before it."""
        if register:
            namesakes = _registry.setdefault(name, {})
            namesakes.pop(source, None)
            namesakes[source] = self

    def stubbed_write(self, arguments: Arguments) -> Query | None:
        """The call, if it is a stubbed write that other tools could see, had it really happened."""
        if not self.is_stub or self.rules.read_only or self.rules.scope == ():
            return None
        query = Query(self.name, self.described(arguments), self.rules)
        return None if query.rules.read_only or query.rules.scope == () else query

    def is_write(self, arguments: Arguments) -> bool:
        rules = self.rules
        if "read_only" in rules.computed:
            rules = Query(self.name, self.described(arguments), rules).rules
        return not rules.read_only

    def described(self, arguments: Arguments) -> dict[str, Json]:
        args: dict[str, Json] = describe({name: value for name, value in arguments.items() if name not in self.hidden})
        return args

    def stub_answer(self, arguments: Arguments) -> Any:
        here = caller.get()
        if isinstance(here, Unintercepted) and here.live_call and (write := self.stubbed_write(arguments)):
            here.live_call.stubs.append(write)
        stub = self.options.stub
        if not callable(stub):
            return deepcopy(stub)
        wanted = inspect.signature(stub, annotation_format=Format.FORWARDREF).parameters.values()
        named = [each for each in wanted if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        if any(each.default is each.empty and each.name not in arguments for each in named):
            return stub(*arguments.values())
        if any(each.kind is each.VAR_KEYWORD for each in wanted):
            return stub(**arguments)
        if any(each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY) for each in wanted):
            return stub(*arguments.values())
        return stub(**{each.name: arguments[each.name] for each in named if each.name in arguments})


def registered_tools(name: str | None = None) -> list[Tool]:
    """The latest tool from each place, newest first. They may be any suite's: `known_tools` tells them apart."""
    groups = list(_registry.values()) if name is None else [_registry.get(name, {})]
    return [tool for namesakes in groups for tool in reversed(list(namesakes.values()))]


def tools_beside(tool: Tool) -> list[Tool]:
    """The recorded tools that were defined in the same module, class or function, and so may share its state."""
    place = (tool.file, tool.rules.source.rpartition(".")[0])
    tools = (each for each in registered_tools() if each.recorded)
    return [each for each in tools if (each.file, each.rules.source.rpartition(".")[0]) == place]


def any_tool_blocks() -> bool:
    return any(tool.blocks and tool.recorded for tool in registered_tools())


def refuse_namesakes(first: Tool, second: Tool) -> None:
    """Raise if two tools of one name could answer differently."""
    problem = f"Two tools are named {second.name!r}"
    if first.rules.source != second.rules.source:
        sources = " and ".join(each.rules.source or "a server's" for each in (first, second))
        raise SandboxError(f"{problem}: {sources}. Give one of them a `name=`.")
    for (attribute, *_), _, _ in differences(first.bound_to or {}, second.bound_to or {}):
        raise SandboxError(
            f"{problem}: methods of two objects with different `{attribute}`. Give one of them a `name=`."
        )
