"""Give each trial its own frozen wall clock, and the process one time zone.

Monotonic time is never touched. How the freezing libraries are made to follow a context is in `freezing`.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
lazy import zoneinfo
lazy from difflib import get_close_matches
lazy from importlib.resources import files

from replaybox._errors import SandboxError
from replaybox._isolation import freezing
from replaybox._isolation.freezing import EPOCH, MICROSECOND, ClockSetting


@contextmanager
def real_time() -> Iterator[None]:
    """Use the real clock inside a trial, say to sign a request or mint a token. Other threads and tasks stay frozen."""
    freezing.install()
    with ClockSetting(None):
        yield


def real_now() -> datetime:
    """The true time in UTC, even under a freeze."""
    freezing.install()
    return EPOCH + freezing.true_nanoseconds() // 1000 * MICROSECOND


def ambient_now() -> datetime:
    """The instant, in UTC, of the user's surrounding freezegun or time-machine freeze; else the true time."""
    freezing.install()
    return EPOCH + freezing.ambient_nanoseconds() // 1000 * MICROSECOND


def frozen(instant: datetime) -> AbstractContextManager[None]:
    """Stop this context's wall clock at an aware `instant`. Takes effect only while a `zone` is held."""
    return ClockSetting((instant - EPOCH) // MICROSECOND * 1000)


class _ProcessZone:
    """The zone that the open sandboxes share, and what to put back after the last."""

    def __init__(self) -> None:
        self.name = ""
        self.holders = 0

    def acquire(self, name: str) -> None:
        variable = _tz_variable(name)
        if not self.holders:
            freezing.install()
            freezing.engage(True)
            self.name = name
            self.handover = freezing.ZoneHandover(os.environ.get("TZ"), variable)
            _set_tz(variable)
        elif name != self.name:
            raise SandboxError(
                f"Cannot open a sandbox with timezone={name!r} while one with timezone={self.name!r} is open: a "
                "process has one time zone. Give both the same timezone, or run them one after the other."
            )
        self.holders += 1

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            _set_tz(self.handover.end(os.environ.get("TZ")))
            freezing.engage(False)


_zone = _ProcessZone()


@contextmanager
def zone(timezone: str) -> Iterator[None]:
    """Set the process's time zone and make `frozen` work, until the last holder leaves."""
    with freezing.lock:
        _zone.acquire(timezone)
    try:
        yield
    finally:
        with freezing.lock:
            _zone.release()


@cache
def _tz_variable(name: str) -> str:
    """The value of TZ that selects this zone. The C library would silently take an unknown name for UTC."""
    if name == "UTC":
        return name
    try:
        zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError, ValueError, OSError:
        nearest = get_close_matches(name, zoneinfo.available_timezones(), n=1) or ["Europe/Paris"]
        raise SandboxError(f"Unknown timezone {name!r}. Use an IANA name, such as {nearest[0]!r}.") from None
    if any(Path(folder, name).is_file() for folder in zoneinfo.TZPATH):
        return name
    return f":{files('tzdata') / 'zoneinfo' / name}"  # Slim containers have no zone files of their own.


def _set_tz(variable: str | None) -> None:
    if not hasattr(time, "tzset"):  # Windows cannot change a running process's zone.
        return
    if variable is None:
        os.environ.pop("TZ", None)
    else:
        os.environ["TZ"] = variable
    time.tzset()


def _leave_trial_after_fork() -> None:
    freezing.lock = threading.RLock()  # The thread that held it may not exist here.
    freezing.setting.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_trial_after_fork)
