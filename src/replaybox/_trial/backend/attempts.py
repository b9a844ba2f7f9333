"""See whether a real tool's last attempt to reach its backend failed, though the tool may have caught the failure.

A failure stands until the tool begins another attempt: a request, a connection, or the call that failed, made again.
Attempts that run side by side therefore do not hide each other's failures. Exceptions are seen here, through
`sys.monitoring`, and requests in `_integrations/http/attempts`. What counts as a failure is in `outage`.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType

from replaybox._isolation import patches
from replaybox._isolation.callers import Attempts, LiveCall, recording_call
from replaybox._trial.backend.outage import causes, outage_of, outage_response
from replaybox._trial.backend.refusals import Outage
from replaybox._trial.inputs.source import is_users

_EVENTS = sys.monitoring.events
_TOOL_IDS = (4, 3, 5, 2, 1, 0)
"""The first two are set aside for no debugger or profiler."""
_OWN_FOLDER = str(Path(__file__).parents[2] / "_")
_SQLITE_ATTEMPTS = frozenset({"execute", "executemany", "executescript", "commit"})


@contextmanager
def watching_attempts(seen: LiveCall) -> Iterator[None]:
    # The agent may be handling a timeout of its own, which every exception in the tool then has as its context.
    if handled := sys.exception():
        seen.attempts.overcome.append(handled)
    # Each start and stop makes the interpreter throw away its optimised code, which would double a call's cost.
    patches.keep_while_held(_monitor.start, _monitor.stop)
    _monitor.start()
    try:
        yield
    finally:
        _monitor.stop()


def failed_attempt(seen: LiveCall) -> Outage | None:
    """The outage that the tool's last attempt met, if it met one."""
    for ending in seen.attempts.endings:
        if outage := _outage_from(ending, seen.attempts) if isinstance(ending, Exception) else outage_response(ending):
            return outage
    return None


def _outage_from(error: Exception, attempts: Attempts) -> Outage | None:
    """An exception in the handler of an earlier failure has that failure as its context, and is not another one."""
    earlier = {id(cause) for each in attempts.overcome for cause in causes(each)}
    own = (each for each in causes(error) if each is error or id(each) not in earlier)
    return next(filter(None, map(outage_of, own)), None)


class _Monitor:
    """Has the interpreter report exceptions, from when a tool is first recorded until the last sandbox closes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may release the patches at any moment.
        self._watchers = 0
        self._id: int | None = None

    def start(self) -> None:
        with self._lock:
            self._watchers += 1
            if self._watchers > 1:
                return
            self._id = next((each for each in _TOOL_IDS if sys.monitoring.get_tool(each) is None), None)
            if self._id is not None:
                sys.monitoring.use_tool_id(self._id, "replaybox")
                sys.monitoring.register_callback(self._id, _EVENTS.RAISE, _on_raise)
                sys.monitoring.register_callback(self._id, _EVENTS.CALL, _on_call)
                sys.monitoring.register_callback(self._id, _EVENTS.PY_START, _on_start)
                sys.monitoring.set_events(self._id, _EVENTS.RAISE)

    def stop(self) -> None:
        with self._lock:
            self._watchers -= 1
            if not self._watchers and self._id is not None:
                sys.monitoring.free_tool_id(self._id)
                self._id = None

    def follow(self, code: CodeType, events: int) -> None:
        with self._lock:
            if self._id is not None:
                sys.monitoring.set_local_events(
                    self._id, code, events | sys.monitoring.get_local_events(self._id, code)
                )


_monitor = _Monitor()


def _on_raise(code: CodeType, offset: int, error: BaseException) -> None:
    """Libraries meet and handle such errors in their ordinary work, so only one that reaches the user's code counts."""
    if (seen := recording_call()) is None or not isinstance(error, Exception) or not is_users(code.co_filename):
        return
    attempts = seen.attempts
    if not _outage_from(error, attempts):
        return
    attempts.endings.append(error)
    attempts.failed_at.add((code, _line_at(code, offset)))
    _monitor.follow(code, _EVENTS.CALL)
    below = error.__traceback__ and error.__traceback__.tb_next
    while below and below.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
        below = below.tb_next
    if below:
        attempts.failed_at.add((below.tb_frame.f_code, None))
        _monitor.follow(below.tb_frame.f_code, _EVENTS.PY_START)


def _on_start(code: CodeType, offset: int) -> None:
    if (seen := recording_call()) and (code, None) in seen.attempts.failed_at:
        seen.attempts.begin()


def _on_call(code: CodeType, offset: int, function: object, first: object) -> None:
    """A function written in C has no start to see, so the line that called it stands for it."""
    if (seen := recording_call()) is None or not seen.attempts.failed_at:
        return
    if _is_sqlite_attempt(function, first) or (
        (code, _line_at(code, offset)) in seen.attempts.failed_at and not _is_exit(function)
    ):
        seen.attempts.begin()


def _is_sqlite_attempt(function: object, first: object) -> bool:
    owner = getattr(function, "__self__", first)
    return getattr(function, "__name__", "") in _SQLITE_ATTEMPTS and any(
        kind.__module__ == "sqlite3" for kind in type(owner).__mro__
    )


def _is_exit(function: object) -> bool:
    """The calls that end a `with` block are numbered as its first line."""
    return getattr(function, "__name__", "") in ("__exit__", "__aexit__")


def _line_at(code: CodeType, offset: int) -> int:
    return next((line for start, end, line in code.co_lines() if start <= offset < end and line), 0)
