"""Keep copies of one template ready on one server, and read what a trial has made of its own."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import psycopg
from psycopg import sql

from replaybox._copies.postgres import capture
from replaybox._copies.postgres.cluster import ServerProcess
from replaybox._copies.postgres.server import Server

_MOST_SPARE = 4
_LOOKS_A_SECOND = 4


class Copy:
    """A database and the role that owns it, with a superuser's connection that the role cannot disturb."""

    def __init__(self, server: Server, template: str, timezone: str) -> None:
        self._server = server
        self.name = server.clone(template, timezone)
        self.connection = server.connect(self.name)
        self.connection.execute("SET lock_timeout = '10s'")
        self.connection.execute(
            sql.SQL("REASSIGN OWNED BY {} TO {}").format(*map(sql.Identifier, (template, self.name)))
        )
        self.connection.execute("SELECT pg_stat_force_next_flush()")
        self._counts = capture.write_counts(self.connection)
        self._uncounted = self._uncounted_state()
        self.password = server.new_password(self.name)

    def _uncounted_state(self) -> object:
        return capture.sequence_values(self.connection), self._server.settings_of(self.name)

    def shut_out(self) -> None:
        """End the trial's sessions. A connection pool that outlives the trial cannot come back with its password."""
        self.password = self._server.new_password(self.name)
        self._server.disconnect(self.name)

    def extent_of_change(self) -> Literal["nothing", "data", "definitions"]:
        """How far the trial's changes may go. The answer is true only after `shut_out`."""
        before, after = self._counts, capture.write_counts(self.connection)
        if before is None or after is None or before.to_definitions != after.to_definitions:
            return "definitions"
        return "nothing" if before == after and self._uncounted_state() == self._uncounted else "data"


class CopySupply:
    """The copies on one server. Threads make them ahead of need, and drop the used ones."""

    def __init__(self, server: Server, process: ServerProcess | None, key: str, timezone: str) -> None:
        self.server = server
        self.process = process
        self.template = server.template_name(key)
        self.users = 0
        """How many trials and readers are at this server. The pool counts them."""
        self._timezone = timezone
        self._ready: deque[Copy] = deque()
        self._used: deque[Copy] = deque()
        self._waiting = 0
        self._spare = 0
        self._being_made = 0
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._threads = list[threading.Thread]()

    def start(self, *, moves_clock: bool) -> None:
        # One thread serves waiting trials first, so that none waits for a long line of used copies to be dropped.
        jobs: list[Callable[[], None]] = [partial(self._supply, drops_first=False)]
        jobs += [partial(self._supply, drops_first=True)] * min(os.process_cpu_count() or 1, _MOST_SPARE)
        if moves_clock:
            jobs.append(self._move_clock)
        self._threads = [threading.Thread(target=job, name="replaybox-postgres", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def take(self) -> Copy:
        with self._changed:
            self._waiting += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ready or self._failure)
            self._waiting -= 1
            if self._failure:
                raise self._failure
            self._changed.notify_all()
            return self._ready.pop()

    def give_back(self, copy: Copy, *, is_unchanged: bool) -> None:
        with self._changed:
            if is_unchanged:
                self._ready.append(copy)
            else:
                self._used.append(copy)
                self._spare = min(self._spare + 1, _MOST_SPARE)  # Trials that only read need no spare copies.
            self._changed.notify_all()

    def _is_short(self) -> bool:
        return len(self._ready) + self._being_made < self._waiting + self._spare

    def _supply(self, *, drops_first: bool) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed.is_set() or self._used or self._is_short())
                    if self._closed.is_set():
                        return
                    is_urgent = not drops_first and len(self._ready) + self._being_made < self._waiting
                    used = self._used.popleft() if self._used and not is_urgent else None
                    self._being_made += used is None
                if used:
                    used.connection.close()
                    self.server.drop_copy(used.name)
                    continue
                copy = Copy(self.server, self.template, self._timezone)
                with self._changed:
                    self._being_made -= 1
                    self.give_back(copy, is_unchanged=True)
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _move_clock(self) -> None:
        """Move the clock on by a second for each second that a statement lasts.

        Under a clock that always stood still, `pg_sleep` would never end, and no timeout or deadlock would be noticed.
        """
        assert self.process
        looks = Counter[object]()
        with suppress(psycopg.Error, OSError):  # Whoever uses the server next reports that it is gone.
            while not self._closed.wait(1 / _LOOKS_A_SECOND):
                under_way = self.server.statements_under_way() if self.users else ()
                looks = Counter({statement: looks[statement] + 1 for statement in under_way})
                if max(looks.values(), default=0) > _LOOKS_A_SECOND:
                    self.process.set_time(self.process.time + 1)
                    looks = Counter(under_way)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._failure = self._failure or psycopg.OperationalError("the server has been stopped")
            self._changed.notify_all()
        if self.process:
            self.process.close()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        for copy in (*self._ready, *self._used):
            copy.connection.close()
        self.server.close()
