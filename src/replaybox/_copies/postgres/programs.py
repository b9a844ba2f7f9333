"""Find the installed PostgreSQL and libfaketime, and say how to install what is missing."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaybox._errors import SandboxError

OLDEST_VERSION = 15
_PACKAGED = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
)
"""Where packages put the programs without adding them to PATH."""
_PREFIXES = ("/usr", "/usr/local", "/opt/homebrew", "/home/linuxbrew/.linuxbrew")


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("REPLAYBOX_POSTGRES_BIN"):
        yield Path(chosen).absolute()
        return
    if found := shutil.which("initdb"):
        yield Path(found).resolve().parent
    yield Path(sys.prefix, "bin")
    packaged = [folder for pattern in _PACKAGED for folder in Path("/").glob(pattern)]
    yield from sorted(packaged, key=lambda folder: [*map(int, re.findall(r"\d+", str(folder)))], reverse=True)
    if found := shutil.which("psql"):
        yield Path(found).parent


def program(name: str) -> Path:
    for folder in _folders():
        if (folder / name).is_file():
            return folder / name
    raise SandboxError(
        f"PostgreSQL's `{name}` was not found. Install it with `apt install postgresql libfaketime`, `brew install "
        "postgresql libfaketime` or `conda install -c conda-forge postgresql`, or set REPLAYBOX_POSTGRES_BIN to the "
        "folder that holds it."
    )


def faketime_library() -> Path:
    patterns = ("lib*/faketime/libfaketime.so.1", "lib/*/faketime/libfaketime.so.1", "lib/faketime/libfaketime.1.dylib")
    for prefix in (*map(Path, _PREFIXES), program("postgres").parents[1]):
        for pattern in patterns:
            for library in prefix.glob(pattern):
                return library
    raise no_clock("libfaketime was not found")


def no_clock(why: str) -> SandboxError:
    return SandboxError(
        f"PostgreSQL cannot be given the trial's clock: {why}. Install libfaketime 0.9.10 or later (`apt install "
        "libfaketime`, `brew install libfaketime`), or accept the real clock with postgres(..., real_clock=True)."
    )


def clean_environment() -> dict[str, str]:
    """Without the variables that would point a PostgreSQL program at the user's own server, or at another clock."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("PG", "FAKETIME"))}


def run(*command: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
    options = {"env": clean_environment(), "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **options}
    try:
        return subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace", **options)
    except OSError as error:
        as_user = f" as the user {options['user']} (PostgreSQL refuses to run as root)" if "user" in options else ""
        raise SandboxError(
            f"Cannot run {command[0]}{as_user}: {error.strerror}. Install PostgreSQL where every user may run it."
        ) from None
