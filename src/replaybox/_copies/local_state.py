"""`Task.state`, or what a trial has made of it: copied for whoever uses it, and serialised once."""

import marshal
import re
from collections.abc import Mapping, MutableMapping
from copy import deepcopy
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from msgspec import Raw

from replaybox._cassette.lines import NOTHING, to_json
from replaybox._errors import SandboxError
from replaybox._values import describe
from replaybox._values.diff import attributes_of, fields_of

_TAG = re.compile(rb'"\$\w+":')
_WHOLE = "state"
"""The key under which graders find a state that has no named parts, such as a list."""


class LocalState:
    """A state that is never changed here, so its stored text and the way to copy it are worked out once."""

    def __init__(self, state: Any, tables: Mapping[str, Any] | None = None) -> None:
        is_frozen = isinstance(state, Mapping) and not isinstance(state, MutableMapping)
        self.object = None if is_frozen or type(state) is dict else state
        """The state, unless a dictionary can stand for it."""
        self.values = {**(tables or {}), **_parts_of(state)}
        """What graders find by key."""
        self.has_parts = self.object is not None and self.values.get(_WHOLE) is not self.object
        """Whether it is an object whose parts are the values."""

    def text(self) -> Raw:
        return Raw(self._text) if self.values else NOTHING

    def copy(self) -> dict[str, Any]:
        """A deep copy of the values. Raises whatever an object in them does when it is copied."""
        if not self.values:
            return {}
        copy: dict[str, Any] = marshal.loads(self._if_plain) if self._if_plain else deepcopy(self.values)
        return copy

    def copy_of_whole(self) -> Any:
        try:
            return self.copy() if self.object is None else deepcopy(self.object)
        except Exception as error:
            problem = f"The task's `state` cannot be copied for each trial ({error})."
            raise SandboxError(f"{problem} Keep clients and locks out of it, or give it a `__deepcopy__`.") from None

    def as_kind_of(self, original: Any) -> Any:
        """A copy of the state. A stored trial holds only an object's parts, so those go into a copy of `original`."""
        if self.object is not None or LocalState(original).object is None:
            return self.copy_of_whole()
        whole, values = deepcopy(original), self.copy()
        if isinstance(whole, MutableMapping):
            whole.clear()
            whole.update(values)
        elif (parts := _named_parts(whole)) is None:
            return values[_WHOLE]
        else:
            for name in values if hasattr(whole, "__dict__") else parts.keys() & values.keys():
                object.__setattr__(whole, name, values[name])
        return whole

    @cached_property
    def _text(self) -> bytes:
        text = to_json(describe(self.values))
        if b'"$repr"' not in text:
            return text
        done = {id(self.object): "<the state>"} if self.has_parts else {}
        return to_json(describe(_opened(self.values, done)))

    @cached_property
    def _if_plain(self) -> bytes | None:
        """marshal copies plain data ten times as fast as deepcopy, and also keeps a part that is shared as one."""
        return None if _TAG.search(self._text) else marshal.dumps(self.values)


def _named_parts(state: Any) -> dict[str, Any] | None:
    fields = fields_of(state)
    return attributes_of(state, despite_equality=True) if fields is None else fields


def _parts_of(state: Any) -> Mapping[str, Any]:
    if state is None or isinstance(state, Mapping):
        return state or {}
    parts = _named_parts(state)
    return {_WHOLE: state} if parts is None else parts


def _opened(value: Any, done: dict[int, Any]) -> Any:
    """A copy in which plain objects are namespaces, since only their repr could be stored otherwise."""
    if id(value) in done:
        return done[id(value)]
    done[id(value)] = f"<the enclosing {type(value).__name__}>"
    if type(value) is dict:
        opened: Any = {key: _opened(item, done) for key, item in value.items()}
    elif type(value) in (list, tuple):
        opened = type(value)(_opened(item, done) for item in value)
    elif (parts := _named_parts(value)) and b'"$repr"' in to_json(describe(value)):
        opened = SimpleNamespace(**{name: _opened(item, done) for name, item in parts.items()})
    else:
        opened = value
    done[id(value)] = opened
    return opened
