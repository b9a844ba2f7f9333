"""A snapshot as simulators get it: shared by those that read it, and copied for those that write."""

import marshal
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from msgspec import Raw

from replaybox._cassette.lines import from_json, to_json, value_in
from replaybox._values import Json, encode
from replaybox._values.diff import differences
from replaybox._values.read_only import Changeable, read_only


class BackendState:
    """The backend at one moment. It never changes: a write leads to another."""

    def __init__(self, text: bytes) -> None:
        self.text = text

    @classmethod
    def of(cls, value: dict[str, Any]) -> BackendState:
        """Raises `Unstorable`."""
        # Most states are plain JSON, which C code can tell and write several times as fast as `encode` walks it.
        with suppress(ValueError, TypeError, RecursionError):
            marshal.dumps(value)  # It refuses subclasses, which would equal their plain form.
            if b'"$' not in (text := to_json(value)) and from_json(text) == value:
                return cls(text)
        return cls(to_json(encode(value)))

    def copy(self) -> dict[str, Any]:
        state: dict[str, Any] = value_in(Raw(self.text))
        return state

    @cached_property
    def shared(self) -> dict[str, Any] | None:
        """One value for all readers. None if it holds objects that a reader could change unnoticed."""
        try:
            state: dict[str, Any] = read_only(self.copy())
        except Changeable:
            return None
        return state

    def data(self) -> dict[str, Json]:
        return {"snapshot": from_json(self.text)}

    def equals(self, other: BackendState) -> bool:
        return self.text == other.text or next(differences(self.data(), other.data()), None) is None


_latest = [(Raw(), BackendState(b""))]


def recorded_state(snapshot: Raw) -> BackendState:
    """Trials and tasks that are in one state get one object, so that it is decoded once."""
    latest, state = _latest[0]
    if snapshot is not latest:  # Even to compare a large snapshot would cost each trial more than its reads do.
        _latest[0] = latest, state = snapshot, _recorded(bytes(snapshot))
    return state


@lru_cache(maxsize=8)
def _recorded(text: bytes) -> BackendState:
    return BackendState(text)
