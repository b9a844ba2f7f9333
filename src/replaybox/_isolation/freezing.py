"""Make time-machine and freezegun, which freeze the whole process, tell each context its own time.

Everything that leans on their internals is here. What a trial sees is decided in `clock`.
"""

import datetime as dt
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

from replaybox._isolation import patches
from replaybox._isolation.patches import Patch
from replaybox._isolation.quick_imports import import_time_machine

# If freezegun is running, `dt.datetime` is its subclass, which must not leak into cassettes.
EPOCH: dt.datetime = next(c for c in dt.datetime.__mro__ if c.__module__ == "datetime")(1970, 1, 1, tzinfo=dt.UTC)
MICROSECOND = dt.timedelta(microseconds=1)

# The libraries' own stacks of freezes, once they are imported.
_travellers: list[Any] = []
_freezes: list[Any] = []

lock = threading.RLock()
_wanted = False


class ClockSetting:
    """What the wall clock reads in one context, and in the tasks that it starts, until the block ends."""

    __slots__ = ("active", "hold", "nanoseconds", "outer", "surrounding")

    def __init__(self, nanoseconds: int | None) -> None:
        self.nanoseconds = nanoseconds  # None is the true time.

    def __enter__(self) -> None:
        self.hold = patches.Hold()  # `real_time` also works outside a sandbox.
        self.outer = _active_setting()
        self.surrounding = [_state_of(freeze) for freeze in _travellers + _freezes if freeze is not _TRAVELLER]
        self.active = True
        setting.set(self)

    def __exit__(self, *exc_info: object) -> None:
        # A flag rather than a token: it reaches tasks that copied the context, and works from any other context.
        self.active = False
        if setting.get() is self:
            setting.set(self.outer)


setting: ContextVar[ClockSetting | None] = ContextVar("replaybox_clock", default=None)
time_waited: ContextVar[Callable[[], int] | None] = ContextVar("replaybox_time_waited", default=None)
"""Gives the nanoseconds to add to a reading of the frozen clock, where `deadlines` lets time pass."""


def _reading(nanoseconds: int) -> int:
    waited = time_waited.get()
    return nanoseconds if waited is None else nanoseconds + waited()


def _active_setting() -> ClockSetting | None:
    found = setting.get()
    while found is not None and not found.active:
        found = found.outer
    return found


def at_this_time(run: Callable[[], None]) -> Callable[[], None]:
    """`run`, which reads this context's frozen clock in another thread too, for as long as that clock is set."""
    found, waited = _active_setting(), time_waited.get()
    if found is None or found.nanoseconds is None:
        return run

    def run_frozen() -> None:
        with setting.set(found), time_waited.set(waited):
            run()

    return run_frozen


def _state_of(freeze: Any) -> tuple[Any, object]:
    if hasattr(freeze, "step_width"):  # freezegun's auto-tick moves at every reading.
        return freeze, None
    return freeze, getattr(freeze, "time_to_freeze", None) or getattr(freeze, "_destination_timestamp_ns", None)


def _overruling_time(freeze: Any) -> int | None:
    """This context's time, unless the user's freeze decides: one that was started or moved inside the trial does."""
    found = _active_setting()
    if found is None:
        return None
    if found.nanoseconds is None:
        return true_nanoseconds()
    return _reading(found.nanoseconds) if _state_of(freeze) in found.surrounding else None


def true_nanoseconds() -> int:
    """The time since the epoch, whatever is frozen."""
    if _travellers:
        try:
            return sys.modules["_time_machine"].original_time_ns()  # type: ignore[no-any-return]
        except ValueError:  # Another thread has just put the real functions back.
            pass
    return sys.modules["freezegun.api"].real_time_ns() if _freezes else time.time_ns()


def ambient_nanoseconds() -> int:
    """The time since the epoch as the user's own freeze has it, if there is one."""
    with setting.set(None):
        if _freezes:
            naive: dt.datetime = _freezes[-1]()
            return (naive.replace(tzinfo=dt.UTC) - EPOCH) // MICROSECOND * 1000
        return time.time_ns()


class _Traveller:
    """Sits at the bottom of time-machine's stack, so that the user's travels start and stop above it in any order."""

    def time_ns(self) -> int:
        found = _active_setting()
        if found is None or found.nanoseconds is None:
            return true_nanoseconds()
        return _reading(found.nanoseconds)


_TRAVELLER = _Traveller()


def engage(wanted: bool) -> None:
    """Start or stop routing the process's clock functions through `setting`."""
    global _wanted
    with lock:
        _wanted = wanted
        # time-machine rewrites built-in functions in place, and would crash on freezegun's stand-ins for them.
        if _freezes or wanted == (_TRAVELLER in _travellers):
            return
        if wanted:
            import_time_machine()
            _travellers.insert(0, _TRAVELLER)
            if len(_travellers) == 1:
                import_module("_time_machine").patch()
        else:
            if len(_travellers) == 1:
                import_module("_time_machine").unpatch()
            _travellers.remove(_TRAVELLER)


class ZoneHandover:
    """Keeps TZ right when a user's travel, which puts back the zone that it found, overlaps only part of a sandbox."""

    def __init__(self, previous: str | None, ours: str) -> None:
        self._previous = previous
        self._earlier = {traveller: traveller._orig_tz for traveller in _zone_changers()}
        for traveller in self._earlier:
            traveller._orig_tz = ours

    def end(self, current: str | None) -> str | None:
        """What TZ should be now that the sandbox is over."""
        running = _zone_changers()
        previous = next((tz for traveller, tz in self._earlier.items() if traveller not in running), self._previous)
        for traveller in running:
            if traveller not in self._earlier:
                traveller._orig_tz = previous
                return current
            traveller._orig_tz = self._earlier[traveller]
        return previous


def _zone_changers() -> list[Any]:
    return [traveller for traveller in _travellers if getattr(traveller, "_destination_tzname", None)]


@cache
def install() -> None:
    """Patch both libraries as soon as anybody imports them. They behave as ever where there is no `setting`."""
    patches.register("time", _time_patches)
    patches.register("time_machine", _time_machine_patches)
    patches.register("freezegun.api", _freezegun_patches)


def _time_patches(_: Any) -> Iterator[Patch]:
    """time-machine leaves these two to the C library's clock."""
    yield Patch(time, "ctime", lambda ctime, *given: ctime(*given or [time.time()]))
    yield Patch(time, "asctime", lambda asctime, *given: asctime(*given or [time.localtime()]))


def _time_machine_patches(module: Any) -> Iterator[Patch]:
    global _travellers
    _travellers = module.traveller_stack

    def time_ns(users_time: Callable[..., int], traveller: Any) -> int:
        ours = _overruling_time(traveller)
        return users_time(traveller) if ours is None else ours

    yield Patch(module.Traveller, "time_ns", time_ns)


def _freezegun_patches(api: Any) -> Iterator[Patch]:
    global _freezes
    _freezes = api.freeze_factories

    def ours() -> dt.datetime | None:
        nanoseconds = _overruling_time(_freezes[-1]) if _freezes else None
        return None if nanoseconds is None else EPOCH + nanoseconds // 1000 * MICROSECOND

    def get_current_time(users_time: Any) -> Any:
        return instant.replace(tzinfo=None) if (instant := ours()) else users_time()

    def tz_offset(users_offset: Any, cls: type) -> Any:
        return instant.astimezone().utcoffset() if (instant := ours()) else users_offset(cls)

    def now(users_now: Any, cls: type, tz: dt.tzinfo | None = None) -> Any:
        # freezegun adds the local offset even to a time that is asked for in another zone.
        if tz and (instant := ours()):
            return api.datetime_to_fakedatetime(instant.astimezone(tz))
        return users_now(cls, tz)

    def stop(users_stop: Any, freeze: Any) -> None:
        users_stop(freeze)
        engage(_wanted)

    yield Patch(api, "get_current_time", get_current_time)
    yield Patch(api.FakeDate, "_tz_offset", tz_offset)
    yield Patch(api.FakeDatetime, "_tz_offset", tz_offset)
    yield Patch(api.FakeDatetime, "now", now)
    yield Patch(api._freeze_time, "stop", stop, "time-machine can only be stopped once the user's freeze has ended")
    # freezegun also stops the monotonic clock, and with it every timeout and `asyncio.sleep`.
    yield Patch(api, "_get_fake_monotonic", lambda frozen: api.real_monotonic() if _wanted else frozen())
    yield Patch(api, "_get_fake_monotonic_ns", lambda frozen: api.real_monotonic_ns() if _wanted else frozen())
