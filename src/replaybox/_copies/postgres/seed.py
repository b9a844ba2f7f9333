"""Load a seed into an empty database, and say when an earlier load of it is still good."""

import asyncio
import codecs
import gzip
import hashlib
import inspect
import marshal
import os
import re
import secrets
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

from replaybox._copies.postgres.definition import Postgres
from replaybox._copies.postgres.programs import clean_environment, program, run
from replaybox._copies.postgres.scripts import fitted
from replaybox._errors import Problem, SandboxError, UserCodeError
from replaybox._files import digest, disk_errors, shown

_RUN_VARIABLE = "REPLAYBOX_POSTGRES_RUN"
_RUN = os.environ.pop(_RUN_VARIABLE, None) or secrets.token_hex()
SHARED_WITH_WORKERS = {_RUN_VARIABLE: _RUN}
"""The environment in which a worker process uses the seeds that this process has loaded."""

# The first two are the ways in which SQL asks for the time. An archive refreshes its views when it is restored.
_ASKS_THE_TIME = re.compile(
    rb"(?:now|age|timeofday|_timestamp)\s*\(|current_(?:date|time)|localtime|'(?:now|today|tomorrow|yesterday)"
    rb"|materialized view"
)
_READS_OTHER_FILES = re.compile(rb"\\(?:i|ir|include|include_relative|copy|!|getenv|set)\s|from\s+(?:program\s+)?'")
_ADDED_TO_A_DUMP = re.compile(
    rb"\n(?:(?:insert|update|merge|with|do|call)\s|select (?!pg_catalog\.)|\\(?:ir?|include\w*|copy|!) )", re.IGNORECASE
)
"""Lines that work out rows or read files. pg_dump gives rows as they are, so its `DEFAULT now()` is never asked."""
_CHUNK = 1 << 22


class Seed(NamedTuple):
    """A seed, with all else that decides what loading it gives."""

    database: Postgres
    clock: datetime
    is_pinned: bool
    """Whether the user chose the clock. Otherwise it is just the time of the run."""
    timezone: str
    frozen: Callable[[], AbstractContextManager[object]]
    """Gives Python code the same clock."""


class Identity(NamedTuple):
    """Names what a seed loads."""

    key: str
    outlasts_run: bool
    """Whether a later run may trust the key. Nobody can tell what a function or an included file will load then."""


def identify(seed: Seed) -> Identity:
    source, clock = seed.database.seed, seed.clock.isoformat() if seed.is_pinned else ""
    circumstances = clock, seed.timezone, str(seed.database.real_clock)
    if not isinstance(source, Path):
        return Identity(digest(_RUN, _describe_function(source), *circumstances), False)
    with disk_errors("read", source):
        content = _inspect(source, signature(source))
    is_timeless = not content.asks_the_time or (seed.is_pinned and not seed.database.real_clock)
    outlasts_run = is_timeless and not content.reads_other_files
    place = "" if outlasts_run else f"{_RUN}{source}"
    return Identity(digest(place, content.digest, *circumstances), outlasts_run)


_functions: list[object] = []


def _describe_function(function: Any) -> str:
    """Text on which a run's processes agree for a function that can be imported, and that no other function shares."""
    if inspect.isfunction(function) and function is function.__globals__.get(function.__qualname__, object()):
        code = function.__code__
        # Later versions of marshal's format depend on which objects happen to be shared.
        return f"{function.__qualname__} {signature(Path(code.co_filename))} {marshal.dumps(code, 2).hex()}"
    if function not in _functions:
        _functions.append(function)
    return f"{os.getpid()} {_functions.index(function)}"


def _files_of(path: Path) -> list[Path]:
    return sorted(path.iterdir()) if path.is_dir() else [path] if path.exists() else []


def signature(path: Path) -> str:
    """Differs after the file, or a file of the folder, has been written."""
    return str([(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, _files_of(path))])


class _Content(NamedTuple):
    """What a seed's bytes say. Its guesses err only toward loading the seed again."""

    digest: str
    asks_the_time: bool
    reads_other_files: bool


@lru_cache
def _inspect(path: Path, signature: str) -> _Content:
    hasher, asks_the_time, reads_other_files = hashlib.sha256(), False, False
    is_dump = _is_archive(path) or (
        _is_plain_dump(path) and not any(_ADDED_TO_A_DUMP.search(b"\n" + chunk) for chunk in _chunks(path))
    )
    for chunk in _chunks(path):
        hasher.update(chunk)
        if is_dump:
            asks_the_time |= b"MATERIALIZED VIEW" in chunk
        else:
            chunk = chunk.lower()
            asks_the_time = asks_the_time or bool(_ASKS_THE_TIME.search(chunk))
            reads_other_files = reads_other_files or bool(_READS_OTHER_FILES.search(chunk))
    return _Content(hasher.hexdigest(), asks_the_time, reads_other_files)


def _chunks(path: Path) -> Iterator[bytes]:
    for name in _files_of(path) or [path]:
        with _opened(name) as file:
            while chunk := file.read(_CHUNK) + file.readline():
                yield chunk


def _is_gzipped(path: Path) -> bool:
    return path.name.endswith(".sql.gz")


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    try:
        with gzip.open(path) if _is_gzipped(path) else path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SandboxError(f"The seed {shown(path)} cannot be unpacked: {error}. Dump it again.") from None


def _start_of(path: Path) -> bytes:
    with _opened(path) as file:
        return file.read(512).removeprefix(codecs.BOM_UTF8)


def _is_archive(path: Path) -> bool:
    return path.is_dir() or _start_of(path).startswith((b"PGDMP", b"toc.dat\0"))


def _is_plain_dump(path: Path) -> bool:
    return _start_of(path).split()[:5] == b"-- -- PostgreSQL database dump".split()


def load(seed: Seed, url: str) -> None:
    source = seed.database.seed
    if not isinstance(source, Path):
        _call(source, seed, url)
        return
    # Other users can read a command's arguments, so the password goes in the environment.
    password = urlsplit(url).password or ""
    environment = clean_environment() | {"PGPASSWORD": password, "PGCLIENTENCODING": "UTF8"}
    database = f"--dbname={url.replace(f':{password}@', '@', 1)}"
    start = partial(run, env=environment, cwd=source.parent, stdout=subprocess.DEVNULL)
    with tempfile.TemporaryDirectory(prefix="replaybox-") as scratch:
        script = _script_of(source, Path(scratch))
        done = start(program("psql"), "--no-psqlrc", "--quiet", "-v", "ON_ERROR_STOP=1", database, "-f", script)
    if done.returncode:
        raise SandboxError(f"The seed {shown(source)} did not load. {_failure(done.stderr, script, source)}")


def _script_of(source: Path, scratch: Path) -> Path:
    """The SQL to run. A file that was written by hand is run in place, since it may include others beside it."""
    plain, copy = source, scratch / "seed.sql"
    if _is_archive(source):
        plain = scratch / "restored.sql"
        done = run(program("pg_restore"), "--no-owner", "--no-privileges", f"--file={plain}", source)
        if done.returncode:
            raise SandboxError(f"The seed {shown(source)} did not load. PostgreSQL says:\n{done.stderr.strip()}")
    is_dump = _is_plain_dump(plain)
    needs_copy = is_dump or _is_gzipped(plain)
    target = copy if needs_copy else Path(os.devnull)
    try:
        with _opened(plain) as lines, disk_errors("write", copy), target.open("wb") as out:
            out.writelines(fitted(lines, is_dump=is_dump))
    except Problem as problem:
        raise SandboxError(f"{shown(source)} line {problem.line}: {problem}. Remove that statement.") from None
    return copy if needs_copy else source


def _failure(output: str, script: Path, source: Path) -> str:
    """The error without the notices that came before it, and with its place as the user would name it."""
    if found := re.search(r"^psql:(.*):(\d+): (?=ERROR|FATAL|error)", output, re.MULTILINE):
        path = source if found[1] == str(script) else source.parent / found[1]
        place = f"`pg_restore -Ox -f - {shown(path)}`" if _is_archive(path) else shown(path)
        return f"Mend the statement that ends at {place} line {found[2]}:\n{output[found.end() :].strip()}"
    return f"PostgreSQL says:\n{output.strip()}"


def _call(function: Callable[[str], Any], seed: Seed, url: str) -> None:
    try:
        with seed.frozen():
            if inspect.iscoroutine(result := function(url)):
                asyncio.run(result)
    except Exception as error:
        name = getattr(function, "__name__", "function")
        raise UserCodeError(f"The seed {name} raised {type(error).__name__}: {error}") from error
