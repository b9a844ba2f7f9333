"""Notice when the backend's state changes though no write was made."""

import pickle
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.entry import SNAPSHOT
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.lines import Answer
from replaybox._errors import SandboxError, how_to
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._listing import some_of
from replaybox._trial.backend.session import BackendSession
from replaybox._values import Json, describe, encode
from replaybox._values.diff import dotted

_BUDGET = 1.0
"""Seconds that a trial may spend on looking. After that it looks only at each tool's first read, and at its end."""


class _Seen(NamedTuple):
    """The state at one moment."""

    digest: bytes | None
    data: Json


class StateWatch:
    """Remembers the latest snapshot, for as long as nothing has been done that is allowed to change it."""

    def __init__(self, session: BackendSession) -> None:
        self.reads: list[str] = []
        """The reads since that snapshot."""
        self._session = session
        self._latest: _Seen | None = None
        self._checked_tools: set[str] = set()
        self._seconds = 0.0

    @property
    def knows_state(self) -> bool:
        return self._latest is not None

    def remember(self, state: dict[str, Any]) -> Json:
        """Returns the state's encoded form."""
        self._latest, self.reads = _Seen(_digest(state), encode(state)), []
        return self._latest.data

    def forget(self) -> None:
        self._latest = None

    def can_afford(self, tool: str) -> bool:
        is_first = tool not in self._checked_tools
        self._checked_tools.add(tool)
        return is_first or self._seconds < _BUDGET

    async def changes(self, cassette: Cassette, wait: Waiter) -> list[Difference]:
        """Look again, and return what differs outside volatile fields. Nothing, if there is nothing to compare with."""
        started, before = now(), self._latest
        state = await self._session.snapshot(wait)
        digest, found = _digest(state), []
        if before is None or digest is None or digest != before.digest:
            self._latest = _Seen(digest, describe(state))
            if before is not None:
                old, new = (Answer.of({"snapshot": each.data}) for each in (before, self._latest))
                found = cassette.index.compare(SNAPSHOT, old, new, {}) if old != new else []
        self.reads = []
        self._seconds += now() - started
        return found


def fields_in(found: list[Difference]) -> str:
    return some_of(dict.fromkeys(dotted(path[1:]) or "its fields" for path, *_ in found))


def changed_by_read(calls: str, fields: str) -> SandboxError:
    return SandboxError(
        f"The snapshot changed ({fields}) across {calls}, which is recorded as a read, so replay would not change it. "
        "If the call changes it, make it a write: read_only=False. If the field changes by itself, name it in "
        "`volatile` or leave it out of the snapshot. If the agent changes it, do so in a @tool. "
        f"Then use {how_to.get().record_again}."
    )


def changed_without_call(when: str, fields: str) -> SandboxError:
    return SandboxError(
        f"The snapshot changed ({fields}) {when}, with no recorded write, so replay would not change it. Make what "
        "changes it a @tool that is not always_run. If it changes by itself, have the agent poll for it, or name the "
        f"field in `volatile`. Then use {how_to.get().record_again}."
    )


def _digest(state: dict[str, Any]) -> bytes | None:
    """Pickling is many times faster than encoding. Equal states may pickle differently, which only costs time."""
    with suppress(Exception):
        return blake2b(pickle.dumps(state)).digest()
    return None
