"""Write files so that a crash leaves them whole, and report the disk's refusals in our own words."""

from __future__ import annotations

import getpass
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from replaybox._errors import SandboxError

if TYPE_CHECKING:
    from filelock import BaseFileLock


@contextmanager
def disk_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Check the path, its permissions and the free space, then try again."
        raise SandboxError(f"Cannot {action} {shown(path)}: {error.strerror or error}. {fix}") from None


def replace_file(path: Path, content: bytes) -> None:
    """Give `path` its new content all at once or not at all."""
    with disk_errors("write", path):
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def process_lock(subject: Path, purpose: str) -> BaseFileLock:
    """A lock that this user's processes share. It lives in the temporary folder, to keep projects clean."""
    from filelock import FileLock

    name = hashlib.sha256(os.fsencode(subject.resolve())).hexdigest()[:24]
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"replaybox-{user}")
    with disk_errors("create", folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    return FileLock(folder / f"{name}.{purpose}.lock", thread_local=False)


def project_root(start: Path) -> Path:
    """The nearest folder at or above `start` that holds `pyproject.toml` or `.git`, else `start`."""
    for folder in (start, *start.parents):
        if (folder / "pyproject.toml").exists() or (folder / ".git").exists():
            return folder
    return start


def shown(path: Path) -> str:
    """A path as the user would type it from the working folder."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
