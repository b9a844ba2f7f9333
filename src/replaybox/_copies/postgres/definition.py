"""`postgres(seed)`: what the user says about the database. Nothing here starts a server or needs the driver."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaybox._errors import SandboxError
from replaybox._validation import takes_one_argument


@dataclass(frozen=True)
class Postgres:
    """The checked arguments of `postgres`."""

    seed: Path | Callable[[str], Any]
    url: str | None = field(repr=False)
    real_clock: bool


def postgres(
    seed: str | os.PathLike[str] | Callable[[str], Any], *, url: str | None = None, real_clock: bool = False
) -> Postgres:
    """A PostgreSQL database of which each trial gets its own copy, at the URL `trial.database`.

    Args:
        seed: A .sql file, an archive of `pg_dump`, or a function that is given the URL of an empty database to fill.
        url: A superuser's URL of a server to make the copies on. Without it, a private server is started.
        real_clock: Accept that `now()` and `current_date` tell the real time, and not the trial's.
    """
    if url is not None:
        if not isinstance(url, str) or not url.startswith(("postgresql://", "postgres://")):
            raise SandboxError("postgres(): `url` must look like postgresql://user:password@host:5432/postgres.")
        if not real_clock:
            raise SandboxError(
                "postgres(): the clock of the server at `url` cannot be set, so now() and current_date would not be "
                "the trial's. Accept that with real_clock=True, or leave out `url` to get a private server."
            )
    if isinstance(seed, str | os.PathLike):
        path = Path(os.path.abspath(seed))  # noqa: PTH100  # Unlike a path, a text of any length can be looked for.
        if not (os.path.isfile(path) or os.path.isfile(path / "toc.dat")):  # noqa: PTH113
            raise SandboxError(
                f"postgres(): there is no seed at {str(path)!r:.300}. Give the path of a .sql file or of an archive "
                "of pg_dump, or a function that takes a URL."
            )
        return Postgres(path, url, real_clock)
    if not (callable(seed) and takes_one_argument(seed)):
        raise SandboxError("postgres(): the seed must be a path, or a function that takes one argument, a URL.")
    return Postgres(seed, url, real_clock)


def check_database(database: Any) -> Any:
    if database is not None and not isinstance(database, Postgres):
        raise ValueError("must be made by postgres(), as in database=postgres('seed.sql')")
    return database
