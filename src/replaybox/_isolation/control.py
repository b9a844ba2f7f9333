"""How a trial is stopped, and stays stopped whatever its agent catches."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from replaybox._data.settings import Mode, Settings
from replaybox._data.stops import Cause, Stop
from replaybox._errors import SandboxError, TrialStopped
from replaybox._isolation.stopwatch import Stopwatch
from replaybox._isolation.waiting import running_loop
from replaybox._redaction.secrets import Secrets

_REFUSALS_BEFORE_PARKING = 1000


class OwnDatabase(NamedTuple):
    """How to recognise a connection to a trial's own copy of its database. Empty until the trial asks for the copy."""

    name: str = ""
    password: str = ""
    address: tuple[str, int] | None = None


class TrialControl:
    """The part of a running trial that everything else is handed: its settings, its limits and the means to stop it."""

    def __init__(self, mode: Mode, settings: Settings, secrets: Secrets) -> None:
        self.mode = mode
        self.is_guarded = mode == "replay"
        """Whether work that no tool stands for is stopped, since it might write."""
        self.settings = settings
        self.thread = threading.get_ident()
        self.loop = running_loop()
        self.secrets = secrets
        self.stopwatch = Stopwatch(settings.timeout)
        self.lock = threading.RLock()
        self.running = True
        self.stopped: Stop | None = None
        self.fault: SandboxError | None = None
        """A mistake in the suite. It is no verdict: it ends the run."""
        self.on_defiance: Callable[[], None] | None = None
        """Called on the agent's thread when it keeps catching the stop and calling again."""
        self.own_database: OwnDatabase | None = None
        self.has_guards = False
        self.pool_jobs: set[Future[Any]] = set()
        """If it has guards, the jobs that it has given to thread pools and that have not ended."""
        self.files_of_tools: dict[str, str] = {}
        """The files that its recorded calls wrote, each with the tool's name."""
        self._refusals = 0

    @property
    def is_defiant(self) -> bool:
        return self._refusals >= _REFUSALS_BEFORE_PARKING and self.on_defiance is not None

    def check(self) -> None:
        """Raise if the trial is stopped or over."""
        if self.stopped or self.fault or not self.running:
            if self.on_defiance and self.is_defiant:
                self.on_defiance()
            self._refusals += 1
            reason = self.fault or (self.stopped and self.stopped.message) or "this trial is over"
            raise TrialStopped(str(reason))

    def stop(self, cause: Cause, message: str) -> NoReturn:
        self.stop_with(Stop(cause, message))

    def stop_with(self, stop: Stop) -> NoReturn:
        self.note_stop(stop)
        raise TrialStopped(self.secrets.conceal(stop.message))

    def note_stop(self, stop: Stop) -> None:
        """The first reason stands: later ones follow from it."""
        with self.lock:
            if self.running and self.stopped is None:
                self.stopped = replace(stop, message=self.secrets.conceal(stop.message))

    def fail(self, error: SandboxError) -> NoReturn:
        self.note_fault(error)
        raise TrialStopped(str(error))

    def note_fault(self, error: SandboxError) -> None:
        error.args = (self.secrets.conceal(str(error)),)
        self.fault = self.fault or error

    def waiting(self) -> AbstractContextManager[None]:
        """Time spent inside does not count toward the timeout."""
        return self.stopwatch.paused()

    def check_time(self) -> bool:
        """Stop the trial if it has run out of time, and say whether it has."""
        if self.stopwatch.overdue():
            self.note_stop(self._at_limit("timeout", f"timed out after {self.stopwatch.limit:g} s"))
        elif self.stopwatch.preparation_overdue():
            self.note_stop(Stop("outage", "`setup`, `snapshot` or catching up did not finish in time"))
        else:
            return False
        return True

    def stop_if_overdue(self) -> None:
        """Like `check_time`, and raise the stop."""
        if self.stopwatch.overdue():
            self.check_time()
            self.check()

    def _at_limit(self, cause: Cause, message: str) -> Stop:
        return Stop(cause, message)
