"""Let a loop in the backend's code that waits for the wall clock come to its end, though the clock is frozen.

Time passes only at a place that keeps reading the clock and compares what it reads. Everywhere else it stands, so
the timestamps in a tool's answer are the same whenever the tool runs.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any
lazy import dis

from replaybox._isolation import freezing, patches
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._isolation.control import TrialControl
from replaybox._isolation.patches import Patch
from replaybox._isolation.stopwatch import now

_PATIENCE = 0.5
"""Seconds for which a place must have been reading the clock before it is taken to be waiting."""
_FEWEST_READINGS = 3
_DEPTH = 3
"""The frames that tell one place from another, since the clock may be read through a function or two."""

type _Place = tuple[tuple[CodeType, int], ...]


def install() -> None:
    patches.register("time", lambda time: [Patch(time, "sleep", _sleep)])


def letting_deadlines_pass(trial: TrialControl) -> AbstractContextManager[object]:
    """Around `setup`, `snapshot` or a real tool."""
    readings: dict[_Place, tuple[float, int]] = {}

    def nanoseconds_waited() -> int:
        place = _place_of(sys._getframe())
        first, count = readings.get(place) or (now(), 0)
        readings[place] = first, count + 1
        waited = now() - first
        if count < _FEWEST_READINGS or waited < _PATIENCE or not any(_compares(code) for code, _ in place):
            return 0
        _stop_if_overdue(trial)
        return int(waited * 1e9)

    return freezing.time_waited.set(nanoseconds_waited)


def _sleep(sleep: Callable[..., None], /, *args: Any) -> None:
    here = caller.get()
    if isinstance(here, Unintercepted) and here.live_call and here.trial:
        _stop_if_overdue(here.trial)
    sleep(*args)


def _stop_if_overdue(trial: TrialControl) -> None:
    """A tool that waits past the end of its trial's time would hold a `Sandbox`, and the backend, for ever."""
    if trial.running:
        trial.stop_if_overdue()


def _place_of(frame: FrameType | None) -> _Place:
    def package(frame: FrameType) -> str:
        return str(frame.f_globals.get("__name__")).partition(".")[0]

    while frame and package(frame) in ("replaybox", "time_machine", "freezegun"):
        frame = frame.f_back
    place: list[tuple[CodeType, int]] = []
    while frame and len(place) < _DEPTH and package(frame) not in ("replaybox", "asyncio", "logging"):
        place.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(place)


@lru_cache(maxsize=256)
def _compares(code: CodeType) -> bool:
    """Whether a function asks which of two values is the greater. One that only stamps rows need not."""
    return any(each.opname == "COMPARE_OP" and each.argval[0] in "<>" for each in dis.get_instructions(code))
