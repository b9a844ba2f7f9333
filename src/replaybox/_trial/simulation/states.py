"""A snapshot as simulators get it: shared by those that read it, and copied for those that write."""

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


def recorded_state(snapshot: Raw) -> BackendState:
    """Trials and tasks that are in one state get one object, so that it is decoded once."""
    return _recorded(bytes(snapshot))


@lru_cache(maxsize=8)
def _recorded(text: bytes) -> BackendState:
    return BackendState(text)
