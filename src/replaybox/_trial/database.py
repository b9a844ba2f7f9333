"""A task's PostgreSQL database, and the copy of it that one trial gets when it first asks."""

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from importlib.util import find_spec

from msgspec import Raw

from replaybox._copies.postgres.tables import DatabaseState, StoredDatabase
from replaybox._data.settings import Settings
from replaybox._data.task import Task
from replaybox._errors import SandboxError
from replaybox._isolation.clock import ambient_now, frozen
from replaybox._isolation.control import OwnDatabase, TrialControl
lazy from replaybox._copies.postgres.pool import Loan, Pool, pool_for
lazy from replaybox._copies.postgres.seed import Seed, identify


def _outside_trials[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call with no trial's clock or guards, which the threads and servers that the call starts would keep."""
    return contextvars.Context().run(function, *args, **kwargs)


class TaskDatabase:
    """The seed that a task's trials start from."""

    def __init__(self, task: Task, settings: Settings) -> None:
        database = task.database or settings.database
        assert database
        # The suite's tasks share one load of its seed, so that cannot be under the clock of any one of them.
        pinned = (task.database and task.clock) or settings.clock
        clock = settings.aware(pinned) if pinned else ambient_now().replace(microsecond=0)
        self._seed = Seed(database, clock, bool(pinned), settings.timezone, partial(frozen, clock))
        self._identity = identify(self._seed)
        self._pool: Pool | None = None

    @staticmethod
    def of(task: Task, settings: Settings) -> TaskDatabase | None:
        return TaskDatabase(task, settings) if task.database or settings.database else None

    def load(self) -> Pool:
        if self._pool is None:
            if os.name != "posix":
                raise SandboxError("postgres() works on Linux and macOS. On Windows, run the suite under WSL.")
            if not find_spec("psycopg"):
                raise SandboxError("postgres() needs a driver. Install it with: pip install 'replaybox[postgres]'")
            # A thread of its own lets an async seed have an event loop, whatever this thread is running.
            loaded = Future[Pool]()
            _outside_trials(lambda: threading.Thread(target=self._load_into, args=[loaded], daemon=True).start())
            self._pool = loaded.result()
        return self._pool

    def _load_into(self, loaded: Future[Pool]) -> None:
        try:
            loaded.set_result(pool_for(self._seed, self._identity))
        except BaseException as error:
            loaded.set_exception(error)

    def seed_rows(self, table: str, key: str | None) -> Raw:
        return _outside_trials(self.load().seed_rows, table, key)

    def is_seed_of(self, stored: StoredDatabase) -> bool:
        return stored.seed == self._identity.key


class TrialDatabase:
    """One trial's copy. Waiting for it is not the agent's time, and failing to get it is no verdict."""

    def __init__(self, trial: TrialControl, database: TaskDatabase, clock: datetime | None) -> None:
        self._trial = trial
        self._database = database
        self._clock = clock
        self._loan: Loan | None = None
        self._final: StoredDatabase | None = None
        self._is_over = False
        self._lock = threading.Lock()
        trial.own_database = OwnDatabase()

    @property
    def url(self) -> str:
        with self._lock:  # Parallel tools may be the first to ask.
            if self._is_over:
                raise SandboxError("trial.database is gone, because the trial is over. Read outcome['table'] instead.")
            if self._loan is None:
                try:
                    with self._trial.waiting():
                        self._loan = loan = _outside_trials(self._database.load().lend, self._clock or ambient_now())
                except SandboxError as error:
                    self._trial.fail(error)
                self._trial.own_database = OwnDatabase(loan.name, loan.password, loan.address)
            return self._loan.url

    def state(self) -> DatabaseState:
        """The tables as they are now, or as they were when the trial ended."""
        with self._lock:
            stored = self._final or _outside_trials(self._loan.state if self._loan else self._database.load().untouched)
        return DatabaseState(stored, self._database.seed_rows)

    def close(self) -> None:
        with self._lock:
            loan, self._loan, self._is_over = self._loan, None, True
            if loan:
                self._final = _outside_trials(loan.end)
