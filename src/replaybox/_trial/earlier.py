"""The answers that a stored trial was given, for a new trial that retraces it on the backend.

Pure. Asking the backend is in `answering/confirming`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw

from replaybox._cassette.lines import Answer
from replaybox._cassette.rules import Query
from replaybox._data.transcript import Call

_NEVER_SENT = ("stub", "always_run", "fault")


class EarlierTrial(NamedTuple):
    """What a stored trial saw. A snapshot is empty if it had none."""

    calls: Sequence[Call]
    initial: Raw
    final: Raw
    then_live: bool
    """Whether the new trial may go further than this one did."""


class Difference(NamedTuple):
    """Something that a trial saw, and that the backend does not bear out."""

    message: str
    call: int | None = None
    """Its position among the stored trial's calls, if it is the answer to one."""


class EarlierCalls:
    """Pairs the new trial's calls with the stored ones, which parallel calls may have put in another order."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self._untaken = {at: call for at, call in enumerate(calls) if call.source not in _NEVER_SENT}
        self._unconfirmed = {at: call for at, call in self._untaken.items() if call.answer}

    def take(self, query: Query, *, by_tool_alone: bool) -> int | None:
        """The position of the first such call that has no partner yet."""
        namesakes = [at for at, call in self._untaken.items() if call.tool == query.tool]
        same = (at for at in namesakes if self._is_same(self._calls[at], query))
        position = next(same, namesakes[0] if namesakes and by_tool_alone else None)
        if position is not None:
            del self._untaken[position]
        return position

    def note_confirmed(self, position: int | None) -> None:
        if position is not None:
            self._unconfirmed.pop(position, None)

    def first_unconfirmed(self) -> Call | None:
        return next(iter(self._unconfirmed.values()), None)

    def poll(self, position: int, query: Query) -> tuple[list[Answer], bool]:
        """The distinct answers to a read between the writes around it, and whether this is the last time of asking."""
        asked = [position]
        for side in (range(position - 1, -1, -1), range(position + 1, len(self._calls))):
            for at in side:
                if self._calls[at].source == "fault":
                    continue
                if self._calls[at].write:
                    break
                if self._is_same(self._calls[at], query):
                    asked.append(at)
        answers = {answer.text(): answer for at in asked if (answer := self._calls[at].answer)}
        return list(answers.values()), not any(at > position and self._calls[at].answer for at in asked)

    @staticmethod
    def _is_same(call: Call, query: Query) -> bool:
        return call.tool == query.tool and Query(call.tool, call.encoded_args, query.rules).identity == query.identity
