"""Find the plain values that a function holds or is handed, and that its code reads.

Each has a dotted name that leads from the function to it, such as `user`, `self.tenant` or `context.deps.user`.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Set
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import partial
from inspect import unwrap
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from replaybox._redaction.names import words_of
from replaybox._trial.inputs.clients import GROUPS, NAMES, Defaults, defaults_of, of_mapping
from replaybox._trial.inputs.module_variables import ModuleVariable, is_switch_or_amount
from replaybox._trial.inputs.plain import is_plain
from replaybox._trial.inputs.reach import Reach, cells_of, is_users_class, reach_of
from replaybox._trial.inputs.source import is_users, starting_values
from replaybox._trial.tool import Tool

ABSENT = sentinel("ABSENT")
_DEEPEST = 5
_PLAIN_HOLDERS = (SimpleNamespace, threading.local)
USERS_PART = ("deps", "context", "config", "state")
"""Where the frameworks' contexts keep what the user gave them. The rest describes the run."""


def holdings(function: object) -> dict[str, Any]:
    """What a callable holds, by the names that its code uses."""
    if isinstance(function, partial):
        inner = function.func
        code = getattr(inner, "__code__", None)
        names = code.co_varnames[isinstance(inner, MethodType) : code.co_argcount] if code else ()
        given = {names[at] if at < len(names) else f"argument{at}": each for at, each in enumerate(function.args)}
        return holdings(inner) | given | function.keywords
    if isinstance(function, MethodType):
        return holdings(function.__func__) | {"self": function.__self__}
    wrapped = getattr(function, "__dict__", {}).get("__wrapped__")
    found = {} if wrapped is None else holdings(wrapped)
    if isinstance(function, FunctionType):
        return cells_of(function) | found if is_users(function.__code__.co_filename) else found
    return found | {"self": function} if is_users_class(type(function)) else found


def file_of(function: object) -> str:
    """Where a callable's own code is, below any partial or decorator."""
    while isinstance(function := unwrap(function), partial):  # type: ignore[arg-type]
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code.co_filename if code else ""


def value_at(roots: Mapping[str, Any], name: str, clients: dict[int, Defaults] | None = None) -> Any:
    """`clients` keeps the settings of each HTTP client, which take time to read, for the next name."""
    first, *steps = name.split(".")
    clients = {} if clients is None else clients
    value = _opened(roots.get(first, ABSENT))
    for step in steps:
        if (
            step in GROUPS
            and type(value) is not Defaults
            and (defaults := clients.get(id(value)) or defaults_of(value))
        ):
            clients[id(value)], value = defaults, defaults
        elif step == NAMES and type(value) is dict:
            value = of_mapping(value)
        value = value.get(step, ABSENT) if type(value) is Defaults else _opened(_part(value, step))
    return value


def lacks_client(roots: Mapping[str, Any], name: str) -> bool:
    """Whether this is the setting of a client that is not there today: replay needs none."""
    steps = name.split(".")
    at = next((at for at, step in enumerate(steps) if at and step in GROUPS), 0)
    return bool(at) and value_at(roots, ".".join(steps[: at + 1])) is ABSENT


def _opened(value: Any) -> Any:
    if type(value) is ModuleVariable:
        value = value.get()
    return value.get(None) if type(value) is ContextVar else value


def _part(value: Any, name: str) -> Any:
    """Runs none of the user's code: a property could reach the backend."""
    if isinstance(value, dict | frozendict):
        return value.get(name, ABSENT)
    if isinstance(value, FunctionType | MethodType | partial):
        return holdings(value).get(name, ABSENT)
    if name in (own := getattr(value, "__dict__", {})):
        return own[name]
    shared = getattr(type(value), name, ABSENT)
    if isinstance(shared, MemberDescriptorType) or (isinstance(value, tuple) and name in getattr(value, "_fields", ())):
        return getattr(value, name, ABSENT)
    return ABSENT if hasattr(shared, "__get__") else shared


def _may_get_at(tool: Tool, ids: tuple[int, ...]) -> bool:
    """Whether a tool's code names one of these objects or namespaces, holds one, or may be handed one."""
    named = reach_of(*tool.functions).globals
    near = [namespace.get(name) for namespace, name in named]
    near += [each for function in tool.functions for each in holdings(function).values()]
    owners = (each for each in near if type(each) is ModuleType or is_users_class(type(each)))
    attributes = [getattr(each, "__dict__", {}) for each in owners]
    near += [*attributes, *(value for each in attributes for value in list(each.values()))]
    return bool(tool.hidden) or not {*map(id, near), *(id(namespace) for namespace, _ in named)}.isdisjoint(ids)


class Search:
    """Goes from a function's holdings along the attributes and keys that its code mentions."""

    def __init__(
        self,
        reach: Reach,
        changed: Set[str],
        is_backends: Callable[[object], bool],
        tools: Callable[[], list[Tool]],
    ) -> None:
        """`changed` are the names that the backend's code changes, and `is_backends` knows its own objects."""
        self._tools = tools
        self._of_tools: tuple[list[Tool], dict[tuple[int, ...], set[str]]] = [], {}
        self._is_backends = is_backends
        self.reach = reach
        self._changed = changed
        self.variables: set[ContextVar[Any]] = set()

    def is_changed(self, name: str) -> bool:
        """Whether the backend's code gives a value to something of this name."""
        return name in self._changed

    def values(self, roots: Mapping[str, Any], contexts: Set[str] = frozenset()) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in roots.items():
            if name in contexts and not isinstance(value, dict):
                for part in self.reach.named.intersection(USERS_PART):
                    found.update(self._below(f"{name}.{part}", _part(value, part), True, (id(value),)))
            elif type(value) is ModuleVariable and (defaults := self._defaults_of(name, value.get())):
                # A fixture may give it an address only when there is a backend to reach.
                parts = self._of_client(name, defaults, (id(value.namespace), id(value.get())))
                found.update(each for each in parts if each[0] != f"{name}.base_url")
            elif type(value) is ModuleVariable:
                below = self._below(name, value.get(), True, ()) if value.assigned() else ()
                selecting = (each for each in below if value.selects_answer(*each))
                way = (id(value.namespace),)
                found.update(each for each in selecting if self._set_by_tools(way).isdisjoint(each[0].split(".")))
            else:
                is_given = name in contexts or name in self.reach.parameters or isinstance(value, ContextVar)
                found.update(self._below(name, value, is_given, ()))
        return dict(sorted(found.items()))

    def _set_by_tools(self, way: tuple[int, ...]) -> set[str]:
        """Any tool that can get at one of these objects may be the one that signs in, and it does not run in replay."""
        if (tools := self._tools()) != self._of_tools[0]:
            self._of_tools = list(tools), {}
        if (found := (known := self._of_tools[1]).get(way)) is None:
            near = (tool for tool in tools if tool.recorded and _may_get_at(tool, way))
            found = known[way] = {name for tool in near for name in reach_of(*tool.functions).changed}
        return found

    def _below(self, name: str, value: Any, is_given: bool, way: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        """A list or a dict is taken for the backend's, unless `is_given`: it was passed in from outside."""
        last = name.rpartition(".")[2]
        if type(value) is ContextVar:
            self.variables.add(value)
            value, is_given = _opened(value), True
        if value is ABSENT or last in self._changed or id(value) in way or len(way) > _DEEPEST:
            return
        if last in self.reach.only_logged:
            return
        is_list = is_given and type(value) in (list, set) and value and all(map(is_plain, value))
        if is_list or (is_plain(value) and not hasattr(value, "_fields")):
            if words_of(last)[-1:] != ("port",):
                yield name, value
            return
        if defaults := self._defaults_of(last, value):
            yield from self._of_client(name, defaults, (*way, id(value)))
        is_function = isinstance(value, FunctionType | MethodType | partial)
        for part in self._parts(last, value, is_given):
            if "." not in part and not (defaults and part in defaults):
                is_passed = not is_function or part in self.reach.parameters
                yield from self._below(f"{name}.{part}", _part(value, part), is_passed, (*way, id(value)))

    def _defaults_of(self, name: str, value: Any) -> Defaults | None:
        return of_mapping(value) if type(value) is dict and name in self.reach.sent else defaults_of(value)

    def _of_client(self, name: str, defaults: Defaults, way: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        """A tool that signs in may set a header or a cookie, which is then the backend's state."""
        changed = self._set_by_tools(way) | self._changed
        if name.rpartition(".")[2] in changed:
            return
        if not changed.isdisjoint(("headers", "params", "cookies", *defaults[NAMES].split(", "))):
            changed.add(NAMES)
        for part in defaults.keys() - changed:
            if type(group := defaults[part]) is Defaults:
                yield from ((f"{name}.{part}.{key}", group[key]) for key in group.keys() - changed if "." not in key)
            elif "." not in part:
                yield f"{name}.{part}", group

    def _parts(self, name: str, value: Any, is_given: bool) -> Set[str]:
        named = self.reach.named
        if isinstance(value, FunctionType | MethodType | partial):
            # Another tool's holdings matter too, since it runs as part of this one.
            return holdings(value).keys()
        if isinstance(value, dict | frozendict):
            keys = {key for holder, key in self.reach.given_keys if holder == name} | (named if is_given else set())
            return {key for key in keys if key in value}
        if name == "__pregel_runtime":
            return named.intersection(USERS_PART)
        is_record = is_dataclass(value) or isinstance(value, BaseModel | SimpleNamespace | tuple)
        if isinstance(value, type) or not (is_users_class(type(value)) or isinstance(value, _PLAIN_HOLDERS)):
            return set()
        own = {*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ()), *getattr(value, "_fields", ())}
        if code := getattr(type(value).__init__, "__code__", None):
            for attribute, start in starting_values(code).items():
                if is_switch_or_amount(start) or (start not in (None, "") and self._is_backends(value)):
                    own.discard(attribute)
        # A record of which no field is mentioned is used whole.
        return own if is_record and own.isdisjoint(named) else own & named
