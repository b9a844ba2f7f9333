"""A tool of any kind: a function, an HTTP endpoint or an MCP server's. Every call enters here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from replaybox._cassette.codec import Json, describe
from replaybox._cassette.rules import Query, Rules
from replaybox._errors import SandboxError
from replaybox._sandbox import spawning
from replaybox._sandbox.context import Backstage, Stray, place
from replaybox._sandbox.options import ToolOptions
from replaybox._sandbox.waiting import AWAITING, BLOCKING, run_blocking

if TYPE_CHECKING:
    from replaybox._sandbox.world import World

Arguments = dict[str, Any]
Invoke = Callable[[Arguments], Any]
"""Does the real thing. It may be called never, at once, or later and again with other arguments."""

_registry: dict[str, dict[str, Tool]] = {}
stray_listeners: list[Callable[[SandboxError], None]] = []
"""Told of calls that belong to no trial, since whoever made one may swallow the error."""


class Tool:
    def __init__(
        self,
        name: str,
        options: ToolOptions,
        *,
        parameters: Sequence[str] | None = None,
        source: str = "",
        incidental: Sequence[str] = (),
        hidden: Collection[str] = (),
        quiet: bool = False,
        register: bool = True,
    ) -> None:
        if parameters is not None:
            options.check_arguments(parameters, f"Tool {name}")
        self.name = name
        self.options = options
        self.hidden = frozenset(hidden)
        """Arguments that are neither matched nor stored."""
        self.quiet = quiet
        """Protocol chatter: recorded, but outside the transcript and the budget, and never polling."""
        self.rules = Rules(
            read_only=options.read_only,
            scope=options.scope,
            ignore=options.ignore,
            volatile=options.volatile,
            incidental=tuple(incidental),
            parameters=tuple(each for each in parameters if each not in hidden) if source and parameters else None,
            source=source,
        )
        self.is_stub = options.is_stub
        self.recorded = not (options.always_run or self.is_stub)
        self.blocks = False
        """Whether it is a sync function, which cannot wait for the backend on an event loop."""
        self.owner = ""
        """The class that it is a method of, unless the user has named it."""
        self.bound_to: dict[str, object] | None = None
        """For a bound method, its object's public text attributes: two objects that differ in them are two backends."""
        self.may_omit: Callable[[str, Any], bool] = lambda name, value: False
        """Whether an argument that cannot be stored is left out rather than refused."""
        self.bind: Callable[[Arguments], Arguments] = dict
        """Fills in defaults, for arguments that are given by name."""
        self.rebuild: Callable[[Arguments], Invoke] | None = None
        """Makes a call possible with no agent, from its arguments alone."""
        if register:
            namesakes = _registry.setdefault(name, {})
            namesakes.pop(source, None)
            namesakes[source] = self

    def call(self, arguments: Arguments, invoke: Invoke) -> Any:
        if (world := self._world()) is not None:
            return world.call(self, arguments, invoke)
        if self.is_stub and place.get() is not None:
            return run_blocking(BLOCKING.settle(self.stub_answer(arguments)))
        return invoke(arguments)

    async def acall(self, arguments: Arguments, invoke: Invoke) -> Any:
        if (world := self._world()) is not None:
            return await world.acall(self, arguments, invoke)
        stubbed = self.is_stub and place.get() is not None
        return await AWAITING.settle(self.stub_answer(arguments) if stubbed else invoke(arguments))

    def stubbed_write(self, arguments: Arguments) -> Query | None:
        """The call, if it is a stubbed write that other tools could see, had it really happened."""
        if self.is_stub and self.rules.scope and not self.rules.read_only:
            return Query(self.name, self.described(arguments), self.rules)
        return None

    def described(self, arguments: Arguments) -> dict[str, Json]:
        args: dict[str, Json] = describe({name: value for name, value in arguments.items() if name not in self.hidden})
        return args

    def stub_answer(self, arguments: Arguments) -> Any:
        here = place.get()
        if isinstance(here, Backstage) and here.request and (write := self.stubbed_write(arguments)):
            here.request.stubs += (write,)
        stub = self.options.stub
        if not callable(stub):
            return deepcopy(stub)
        wanted = inspect.signature(stub).parameters.values()
        named = [each for each in wanted if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        if any(each.default is each.empty and each.name not in arguments for each in named):
            return stub(*arguments.values())
        if any(each.kind is each.VAR_KEYWORD for each in wanted):
            return stub(**arguments)
        if any(each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY) for each in wanted):
            return stub(*arguments.values())
        return stub(**{each.name: arguments[each.name] for each in named if each.name in arguments})

    def _world(self) -> World | None:
        """The world that decides this call, or None if it is simply to be made."""
        here = place.get()
        if here is None:
            if spawning.is_guarded():
                raise self._stray(None)
            return None
        if isinstance(here, Backstage):
            if here.grading and self.recorded:
                raise SandboxError(f"A grader called the tool {self.name}. Grade the outcome; `snapshot` fills it.")
            is_write = not (self.rules.read_only or self.options.always_run or self.quiet)
            if is_write and here.request and here.request.tool.rules.read_only and here.world:
                outer = here.request.tool.name
                message = f"{outer} is read_only, but calls the write {self.name}. Remove read_only from {outer}."
                here.world.fail(SandboxError(message))
            return None
        if isinstance(here, Stray):
            raise self._stray(here.world)
        return here

    def _stray(self, world: World | None) -> SandboxError:
        error = SandboxError(
            f"{self.name} was called outside any running trial while a sandbox is open, so it was not run. From a "
            "trial, start threads with a ThreadPoolExecutor, asyncio.to_thread or contextvars.copy_context().run; "
            "a child process cannot call tools."
        )
        if world is None:
            for listener in stray_listeners:
                listener(error)
        elif world.running:
            world.note_fault(error)
        return error


def find_tool(name: str, recorded: Rules | None = None) -> Tool | None:
    """The tool of this name: the one that was recorded if several share it, else the latest."""
    namesakes = _registry.get(name, {})
    return namesakes.get(recorded.source if recorded else "") or next(reversed(namesakes.values()), None)


def tool_names() -> list[str]:
    return list(_registry)


def any_tool_blocks() -> bool:
    return any(tool.blocks and tool.recorded for named in list(_registry.values()) for tool in list(named.values()))
