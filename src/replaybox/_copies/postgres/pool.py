"""Hand out copies of a seed, each on a server whose clock is the trial's. Pools last until the process ends.

A server has one clock, so trials that run at once under different clocks get different private servers.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime

import psycopg
from msgspec import Raw

from replaybox._cassette.lines import value_in
from replaybox._copies.postgres import capture
from replaybox._copies.postgres.capture import Table
from replaybox._copies.postgres.cluster import LoadedCluster, whole_seconds
from replaybox._copies.postgres.copies import CopySupply
from replaybox._copies.postgres.programs import no_clock
from replaybox._copies.postgres.seed import Identity, Seed
from replaybox._copies.postgres.server import Server
from replaybox._copies.postgres.tables import Delta, Keys, StoredDatabase, delta_between, rows_text
from replaybox._errors import SandboxError

_MOST_IDLE_SERVERS = 4

_pools: dict[tuple[str | None, str], Pool] = {}
_mutex = threading.RLock()
"""Guards the pools, and their lists of servers."""


def pool_for(seed: Seed, identity: Identity) -> Pool:
    """Loads the seed if this process has not used it before."""
    with _mutex, _server_errors():
        name = seed.database.url, identity.key
        _pools[name] = _pools.pop(name) if name in _pools else Pool(seed, identity)  # The newest in use goes last.
        return _pools[name]


@atexit.register
def _close_pools() -> None:
    with ExitStack() as stack:
        while _pools:
            stack.callback(_pools.popitem()[1].close)


os.register_at_fork(after_in_child=_pools.clear)  # The servers are the parent's to stop.


@contextmanager
def _server_errors() -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, OSError) as error:
        fix = "Check that the server is running and that the disk has room."
        raise SandboxError(f"Cannot make or read a copy of the PostgreSQL database: {error}\n{fix}") from None


def _keys(tables: dict[str, Table]) -> Keys:
    return {name: table.key for name, table in tables.items()}


class Pool:
    """One loaded seed, and the servers that hold copies of it."""

    def __init__(self, seed: Seed, identity: Identity) -> None:
        self._seed = seed
        self._identity = identity
        self._supplies: list[CopySupply] = []
        self._tables: dict[str, Table] | None = None
        self._rows: dict[tuple[str, str | None], Raw] = {}
        self._cluster: LoadedCluster | None = None
        if (url := seed.database.url) is None:
            self._cluster = LoadedCluster(seed, identity)
            return
        with ExitStack() as on_failure:
            server = on_failure.enter_context(closing(Server(url, is_private=False)))
            server.clear_unused()
            server.load_template(seed, identity.key)
            on_failure.pop_all()
        self._supplies.append(CopySupply(server, None, identity.key, seed.timezone))
        self._supplies[0].start(moves_clock=False)

    def _enter(self, clock: datetime | None) -> CopySupply:
        """A server whose clock says this, or any server for None. The caller must `_leave` it."""
        time = None if clock is None or self._seed.database.real_clock else whole_seconds(clock)
        with _mutex:
            fitting = (each for each in self._supplies if time is None or (each.process and each.process.time == time))
            supply = next(fitting, None) or next((each for each in self._supplies if not each.users), None)
            supply = supply or self._start(clock or self._seed.clock)
            if time is not None and supply.process and not supply.users:
                supply.process.set_time(time)
                if supply.server.value("SELECT extract(epoch FROM now())") != time:
                    raise no_clock("the server does not follow libfaketime")
            supply.users += 1
            return supply

    def _start(self, clock: datetime) -> CopySupply:
        assert self._cluster
        idle = [(pool, each) for pool in _pools.values() for each in pool._supplies if each.process and not each.users]
        for pool, each in idle[:-_MOST_IDLE_SERVERS]:
            pool._supplies.remove(each)
            each.close()
        with ExitStack() as on_failure:
            process = on_failure.enter_context(closing(self._cluster.start(clock)))
            supply = CopySupply(Server(process.url, is_private=True), process, self._identity.key, self._seed.timezone)
            on_failure.pop_all()
        supply.start(moves_clock=not self._seed.database.real_clock)
        self._supplies.append(supply)
        return supply

    @staticmethod
    def _leave(supply: CopySupply) -> None:
        with _mutex:
            supply.users -= 1

    @contextmanager
    def _template(self) -> Iterator[capture.Connection]:
        with _server_errors():
            supply = self._enter(None)
            try:
                with supply.server.reading(supply.template) as connection:
                    yield connection
            finally:
                self._leave(supply)

    def tables(self) -> dict[str, Table]:
        if self._tables is None:
            with self._template() as connection:
                self._tables = capture.tables_in(connection)
        return self._tables

    def seed_rows(self, name: str, key: str | None = None) -> Raw:
        """One of the seed's tables, or one row of it. Each is read once, for all trials."""
        table = self.tables()[name]
        if (name, key) not in self._rows:
            with self._template() as connection:
                if (name, key) not in self._rows:  # Another trial may have read it while this one waited its turn.
                    self._rows[name, key] = rows_text(capture.read_rows(connection, table, key))
        return self._rows[name, key]

    def untouched(self) -> StoredDatabase:
        return StoredDatabase(_keys(self.tables()), self._identity.key if self._identity.outlasts_run else "")

    def lend(self, clock: datetime) -> Loan:
        with _server_errors():
            supply = self._enter(clock)
            try:
                return Loan(self, supply)
            except BaseException:
                self._leave(supply)
                raise

    def close(self) -> None:
        while self._supplies:
            self._supplies.pop().close()
        if self._cluster:
            self._cluster.close()


class Loan:
    """A copy, for as long as one trial has it."""

    def __init__(self, pool: Pool, supply: CopySupply) -> None:
        self._pool = pool
        self._supply = supply
        self._copy = supply.take()
        self.name, self.password, self.address = self._copy.name, self._copy.password, supply.server.address
        self.url = supply.server.url_of(self.name, self.password)

    def state(self, *, has_same_tables: bool = False) -> StoredDatabase:
        """What has been committed so far."""
        stored, seed_tables, connection = self._pool.untouched(), self._pool.tables(), self._copy.connection
        with _server_errors():
            tables = seed_tables if has_same_tables else capture.tables_in(connection)
            logged = capture.logged_relations(connection)
            if _keys(tables) != stored.tables:
                stored.final_tables = _keys(tables)
            for name in {**seed_tables, **tables}:
                if delta := self._delta(name, seed_tables.get(name), tables.get(name), logged):
                    stored.changes[name] = delta
        return stored

    def _delta(self, name: str, before: Table | None, after: Table | None, logged: set[str]) -> Delta | None:
        connection = self._copy.connection
        if after and before == after:
            parts = [part for part in after.parts if part in logged]
            removed, added = (
                [row for part in parts for row in capture.logged_rows(connection, part, sign)] for sign in (-1, 1)
            )
            return delta_between(removed, added)
        rows = value_in(rows_text(capture.read_rows(connection, after)), lenient=True) if after else []
        return delta_between(value_in(self._pool.seed_rows(name), lenient=True) if before else [], rows)

    def end(self) -> StoredDatabase:
        """Take the copy from its trial, and return what the trial has committed."""
        is_unchanged = False
        try:
            with _server_errors():
                self._copy.shut_out()
                changed = self._copy.extent_of_change()
            is_unchanged = changed == "nothing"
            return self._pool.untouched() if is_unchanged else self.state(has_same_tables=changed == "data")
        finally:
            self._supply.give_back(self._copy, is_unchanged=is_unchanged)
            self._pool._leave(self._supply)
