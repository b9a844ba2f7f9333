"""Tell a suite's function tools from the others in the process.

Tools are registered by name, and a process may hold several suites. What an agent can reach, and what its own trials
have made, is evidence of whose a tool is. A `Sandbox` has no agent, and so only the second kind.
"""

import gc
import weakref
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from types import FrameType, FunctionType, ModuleType

from replaybox._cassette.rules import Rules
from replaybox._data.settings import Settings
from replaybox._isolation.callers import caller
from replaybox._isolation.control import TrialControl
from replaybox._trial.inputs.reach import cells_of, is_users_class
from replaybox._trial.inputs.source import is_users, names_in
from replaybox._trial.tool import LOCALS, Tool, registered_tools

_MOST_OBJECTS = 100_000
_by_settings: dict[int, KnownTools] = {}


class KnownTools:
    """The function tools, as one run of a suite or one sandbox sees them."""

    def __init__(self, agent: object = None) -> None:
        self._agent = agent
        self._made = weakref.WeakValueDictionary[tuple[str, str], Tool]()

    def certain(self, name: str, recorded: Rules | None = None) -> Tool | None:
        """The tool that trials will call by this name. In doubt it is None, and the first call settles it."""
        if recorded and not recorded.source:
            return None  # What was recorded is a server's tool.
        defined = registered_tools(name)
        own = self._own(name) if any(tool.has_namesake or tool.is_made_by_trial for tool in defined) else []
        others = [tool for tool in defined if not tool.is_made_by_trial]
        if recorded and (same := _from(recorded, own or others)):
            return same[0]
        if recorded and LOCALS in recorded.source:
            # The agent may be about to make it, so another function of that name is not known to have replaced it.
            return next(iter(self._own(name)), None) if defined else None
        return next(iter(own or others), None)

    def likeliest(self, name: str, recorded: Rules | None = None) -> Tool | None:
        """The tool to call when no agent does."""
        defined = registered_tools(name)
        return self.certain(name, recorded) or next(iter((recorded and _from(recorded, defined)) or defined), None)

    def all(self) -> list[Tool]:
        """Those that the agent reaches or has made, and their modules' others. With no such evidence, every one."""
        own = [*self._made.values(), *self._reached]
        files, names = {tool.file for tool in own}, {tool.name for tool in own}
        others = (tool for tool in registered_tools() if not tool.is_made_by_trial and tool.name not in names)
        if self._reached:
            others = (tool for tool in others if tool.file in files and LOCALS not in tool.rules.source)
        return [*own, *others]

    def names(self) -> list[str]:
        return list(dict.fromkeys(tool.name for tool in self.all()))

    def reaches(self, tool: Tool) -> bool:
        return tool in self._reached

    def _own(self, name: str) -> list[Tool]:
        return [tool for tool in (*self._made.values(), *self._reached) if tool.name == name]

    @cached_property
    def _reached(self) -> list[Tool]:
        """Nearest first."""
        found, seen, pending = [], {id(self._agent)}, deque([self._agent])
        while pending and len(seen) < _MOST_OBJECTS:
            if type(value := pending.popleft()) is Tool:
                found += [value] if value.rules.source else []
                continue
            new = {id(each): each for each in _held_by(value) if id(each) not in seen and _may_hold(each)}
            seen.update(new)
            pending.extend(new.values())
        return found


def known_tools(settings: Settings | None) -> KnownTools:
    if settings is None:
        return KnownTools()
    return _by_settings.get(id(settings)) or look_for_tools(settings, None)


def look_for_tools(settings: Settings, agent: object) -> KnownTools:
    """Start afresh, as a run does: the agent may have been given other tools since the last one."""
    if id(settings) not in _by_settings:
        weakref.finalize(settings, _by_settings.pop, id(settings), None)
    known = _by_settings[id(settings)] = KnownTools(agent)
    return known


def note_maker(tool: Tool) -> None:
    """A tool that an agent makes says nothing of the one that another suite's agent will make."""
    if isinstance(trial := caller.get(), TrialControl):
        tool.is_made_by_trial = True
        known_tools(trial.settings)._made[tool.name, tool.rules.source] = tool


def _from(recorded: Rules, tools: list[Tool]) -> list[Tool]:
    return [tool for tool in tools if tool.rules.source == recorded.source]


def _may_hold(value: object) -> bool:
    return gc.is_tracked(value) and type(value) is not FrameType


def _held_by(value: object) -> Iterable[object]:
    """Runs none of the user's code, and follows only the globals that a function names."""
    if type(value) is FunctionType:
        names = names_in(value.__code__) if is_users(value.__code__.co_filename) else ()
        defaults = value.__defaults__, value.__kwdefaults__
        return [*vars(value).values(), *cells_of(value).values(), *defaults, *map(value.__globals__.get, names)]
    if type(value) is ModuleType:
        return list(vars(value).values()) if is_users(vars(value).get("__file__") or "") else ()
    if issubclass(type(value), type):
        return [*vars(value).values(), *value.__bases__] if is_users_class(value) else ()  # type: ignore[attr-defined, arg-type]
    return gc.get_referents(value)
