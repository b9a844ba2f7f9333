"""Stop an agent that reads an attribute which a recorded tool changed: in replay it would find the old value.

A tool's attributes are noted while it is recorded, and stored with its answer, as its files are.
"""

import ast
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import lru_cache, partial
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._errors import SandboxError, how_to
from replaybox._isolation import patches
from replaybox._isolation.assertions import is_asserting, statements_around
from replaybox._isolation.callers import LiveCall, caller
from replaybox._isolation.control import TrialControl
from replaybox._trial.inputs.held import ABSENT, USERS_PART, value_at
from replaybox._trial.inputs.identity import is_ignored, roots_of
from replaybox._trial.inputs.plain import is_plain
from replaybox._trial.inputs.reach import Reach, changed_by, is_logging, is_users_class, reach_of
from replaybox._trial.inputs.source import FUNCTIONS, is_users
from replaybox._trial.tool import Tool
from replaybox._trial.tool_call import ToolCall

_DEEPEST = 4
_MOST_COMPARED = 200
_COLLECTIONS = (list, dict, set, deque)

_changed: WeakKeyDictionary[TrialControl, dict[tuple[int, str], tuple[object, Tool, str]]] = WeakKeyDictionary()
"""For each trial, by an object's id and an attribute, that object, the tool that changed it and its path from there."""
_noted: WeakKeyDictionary[TrialControl, dict[Tool, list[str]]] = WeakKeyDictionary()
"""The paths that each tool's latest call changed, which need not be followed again."""


@contextmanager
def watching_attributes(call: ToolCall, reach: Reach, seen: LiveCall) -> Iterator[None]:
    """Around a real tool, whose code is `reach`."""
    roots = roots_of(call)
    # A change deep inside would be slow to find, so a write is taken to make those that its code has.
    deep = set() if seen.read_only else reach.changed_within
    names = [name for root in roots for name in _changeable(roots, root, reach.changed | deep, reach)]
    before = {name: ABSENT if name.rpartition(".")[2] in deep else _kept(value_at(roots, name)) for name in names}
    yield
    seen.attributes.update(name for name, then in before.items() if _differs(then, value_at(roots, name)))


def _changeable(roots: dict[str, Any], name: str, changed: set[str], reach: Reach) -> Iterator[str]:
    """The paths to the attributes of the user's own objects that the code may change."""
    owner = value_at(roots, name)
    if _is_users_object(kind := type(owner)):
        parts = {*getattr(owner, "__dict__", ()), *getattr(kind, "__slots__", ()), *vars(kind)}
        yield from (f"{name}.{part}" for part in parts & changed)
    else:
        parts = set() if "." in name else set(USERS_PART)
    for part in parts & reach.named if name.count(".") < _DEEPEST else ():
        yield from _changeable(roots, f"{name}.{part}", changed, reach)


_is_users_object: Callable[[type], bool] = lru_cache(maxsize=1024)(is_users_class)


def _kept(value: object) -> object:
    """Too large a collection is taken to change."""
    if isinstance(value, _COLLECTIONS):
        return copy(value) if len(value) <= _MOST_COMPARED else ABSENT
    return value


def _differs(then: Any, now: Any) -> bool:
    """A connection that is opened on first use is no data."""
    if now is then or not (is_plain(now) or isinstance(now, _COLLECTIONS) or _is_users_object(type(now))):
        return False
    with suppress(Exception):  # Arrays have no one answer.
        return bool(then != now)
    return True


def note_changed(trial: TrialControl, call: ToolCall, names: list[str]) -> None:
    noted, has_context = _noted.setdefault(trial, {}), len(call.arguments) != len(call.record.encoded_args)
    if noted.get(call.tool) == names and not has_context:
        return
    noted[call.tool] = names
    roots, changed = roots_of(call), _changed.setdefault(trial, {})
    for name in names:
        path, _, attribute = name.rpartition(".")
        owner = value_at(roots, path)
        if (id(owner), attribute) in changed or not _is_users_object(type(owner)) or is_ignored(name, call.tool):
            continue
        changed[id(owner), attribute] = owner, call.tool, name
        if type(vars(type(owner)).get(attribute)) is not _Watched:
            watched = _Watched(type(owner), attribute)
            patches.keep_while_held(partial(setattr, type(owner), attribute, watched), watched.remove)


class _Watched:
    """Stands in a class for one attribute of its objects, for as long as the patches do."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name
        self._own: Any = vars(kind).get(name, ABSENT)
        self._found: Any = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)
        self._holds_value = hasattr(self._found, "__set__")

    def remove(self) -> None:
        if vars(self._kind).get(self._name) is not self:
            return
        if self._own is ABSENT:
            delattr(self._kind, self._name)
        else:
            setattr(self._kind, self._name, self._own)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if owner is not None:
            if isinstance(trial := caller.get(), TrialControl):
                self._check(trial, owner)
            if not self._holds_value and self._name in (own := vars(owner)):
                return own[self._name]
        if self._found is ABSENT:
            raise self._not_set()
        return self._found.__get__(owner, kind) if hasattr(self._found, "__get__") else self._found

    def __set__(self, owner: object, value: object) -> None:
        if isinstance(trial := caller.get(), TrialControl):
            _changed.get(trial, {}).pop((id(owner), self._name), None)
            _noted.pop(trial, None)
        if self._holds_value:
            self._found.__set__(owner, value)
        else:
            vars(owner)[self._name] = value

    def __delete__(self, owner: object) -> None:
        if self._holds_value:
            self._found.__delete__(owner)
        elif vars(owner).pop(self._name, ABSENT) is ABSENT:
            raise self._not_set()

    def _not_set(self) -> AttributeError:
        return AttributeError(f"{self._kind.__name__!r} object has no attribute {self._name!r}")

    def _check(self, trial: TrialControl, owner: object) -> None:
        if not (trial.running and (found := _changed.get(trial, {}).get((id(owner), self._name)))):
            return
        frame, (_, tool, path) = sys._getframe(2), found
        # A helper that the tool runs too may keep a cache there.
        is_shared = frame.f_code.co_name in reach_of(*tool.functions).used
        if not (_is_harmless(frame.f_code, frame.f_lineno, self._name, is_shared) or is_asserting()):
            trial.fail(
                SandboxError(
                    f"The agent reads {self._kind.__name__}.{self._name}, which the tool {tool.name} changes. A "
                    "recorded tool does not run in replay, so the agent would find the old value. Have the tool return "
                    f"it, or change it in an always_run tool, and use {how_to.get().record_again}. If nothing depends "
                    f'on it, give {tool.name} ignore=["{path}"].'
                )
            )


@lru_cache(maxsize=256)
def _is_harmless(code: CodeType, line: int, attribute: str, as_a_whole: bool) -> bool:
    """Whether a line only adds to an attribute, or logs it.

    With `as_a_whole`, it is enough that the function around the line changes the attribute.
    """
    if not is_users(code.co_filename) or code.co_name in ("__repr__", "__eq__"):
        return True
    around = statements_around(code.co_filename, line)
    if not around:
        return False
    own = [each for each in around if each.lineno == around[-1].lineno]
    if any(map(is_logging, own)):
        return True
    functions = [each for each in around if isinstance(each, FUNCTIONS)] if as_a_whole else []
    return any(attribute in changed_by(part) for each in functions[-1:] or own for part in ast.walk(each))
