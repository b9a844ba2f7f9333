"""Find the module-level variables that select a tool's answer, such as the user who is signed in.

Most of a module's values are constants or the backend itself. One counts only if a function assigns to it.
"""

import ast
import re
import sys
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from types import ModuleType
from typing import Any

from replaybox._trial.inputs.plain import is_plain
from replaybox._trial.inputs.reach import Reach
from replaybox._trial.inputs.source import Source, is_users, source_of

_LOCATION = re.compile(r"/|[A-Za-z]:\\|[\w+]+://")
"""A path or a URL, which a fixture may set only when there is a backend to reach."""


@dataclass(frozen=True, eq=False, slots=True)
class ModuleVariable:
    """A global name, whose value is looked up each time."""

    namespace: dict[str, Any]
    name: str

    def get(self) -> Any:
        return self.namespace.get(self.name)

    def selects_answer(self, path: str, value: object) -> bool:
        """`path` leads from the variable to a plain value in it, as `session.user` does."""
        is_location = isinstance(value, PurePath) or (isinstance(value, str) and _LOCATION.match(value))
        return not (is_location or self.assigned().isdisjoint(path.split(".")))

    def assigned(self) -> Set[str]:
        """The names that functions assign to, in the variable's module and in those that import it."""
        return _assigned(self)


def variables_of(reach: Reach) -> dict[str, ModuleVariable]:
    """The data that some code names. Functions, classes and modules are left out."""
    return {
        name: ModuleVariable(namespace, name)
        for namespace, name in reach.globals
        if name in reach.used and name in namespace
        if not (callable(value := namespace[name]) or isinstance(value, ModuleType))
    }


def is_switch_or_amount(start: object) -> bool:
    """A value that starts as one of these is a setting of the backend's. A blank one waits for someone to sign in."""
    return type(start) is bool or (type(start) in (int, float) and bool(start))


@lru_cache(maxsize=1024)
def _assigned(variable: ModuleVariable) -> frozenset[str]:
    own = source_of(variable.namespace.get("__file__") or "")
    if own is None:
        return frozenset()
    names = own.assigned.union(*(source.assigned for source in _importers(variable)))
    return frozenset(names.difference(_preset(own, variable.name)))


def _importers(variable: ModuleVariable) -> Iterator[Source]:
    owner, value = sys.modules.get(variable.namespace.get("__name__", "")), variable.get()
    wanted = {id(each) for each in (owner, value) if not is_plain(each)}
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is ModuleType else {}
        file = namespace.get("__file__") or ""
        if is_users(file) and not wanted.isdisjoint(map(id, list(namespace.values()))) and (found := source_of(file)):
            yield found


def _preset(source: Source, name: str) -> Iterator[str]:
    """The variable or its keys, where the module starts them with the backend's own data."""
    for statement in source.definitions.get(name, ()):
        match getattr(statement, "value", None):
            case ast.Constant(value=start) if is_switch_or_amount(start):
                yield name
            case ast.Dict(keys=keys, values=values):
                for key, first in zip(keys, values, strict=True):
                    is_blank = isinstance(first, ast.Constant) and first.value in (None, "")
                    if isinstance(key, ast.Constant) and not is_blank:
                        yield str(key.value)
