"""Tell a trial's own copy of its database from every other address, for the guards in `network`.

A trial that has a database is held to it even in `always_run` tools. Its SQL tools are all of that kind, and one that
still pointed at the real database would otherwise run the model's statements there.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from replaybox._errors import SandboxError
from replaybox._isolation.callers import BareThread, caller
from replaybox._isolation.control import TrialControl

_COPY = re.compile(r"replaybox_\d+_copy_\w+")


class PostgresAddress(NamedTuple):
    """Where a PostgreSQL driver is going, which says more than a socket's address does."""

    host: str
    port: Any
    database: str | None
    password: str | None


def trial_with_database() -> TrialControl | None:
    here = caller.get()
    trial = here.trial if isinstance(here, BareThread) else here
    return trial if isinstance(trial, TrialControl) and trial.own_database else None


def is_own_database(trial: TrialControl, address: Any, other_names: Iterable[str]) -> bool:
    """`other_names` are those of the address's host. Ends the run if the address is another trial's copy."""
    own = trial.own_database
    if own is None:
        return False
    if isinstance(address, PostgresAddress):
        if own.name and (address.database, address.password) == (own.name, own.password):
            return True
        if _COPY.fullmatch(address.database or ""):
            trial.check()
            trial.fail(
                SandboxError(
                    "A trial used another trial's copy of the database, through a connection or URL that was kept. "
                    "Read current_trial().database for each connection, and keep none: give a SQLAlchemy engine "
                    "poolclass=NullPool, or use psycopg's NullConnectionPool."
                )
            )
        return False
    if own.address is None:
        return False
    host, port = own.address
    if isinstance(address, tuple):
        return str(address[1]) == str(port) and host in (address[0], *other_names)
    return bool(address == f"{host}/.s.PGSQL.{port}")
