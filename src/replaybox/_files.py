"""Name, lock and write files so that a crash leaves them whole, and report the disk's refusals in our own words."""

import getpass
import hashlib
import os
import re
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

lazy import filelock

from replaybox._errors import SandboxError

_PORTABLE_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[a-z0-9_]([a-z0-9_.-]{0,98}[a-z0-9_-])?")


class disk_errors:
    """Turns an `OSError` in its block into an error that names the file and the fix."""

    def __init__(self, action: str, path: Path) -> None:
        self._action, self._path = action, path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            fix = "Check the path, its permissions and the free space, then try again."
            raise SandboxError(f"Cannot {self._action} {shown(self._path)}: {error.strerror or error}. {fix}") from None


def read_if_present(path: Path) -> bytes:
    """Nothing if there is no such file. `Path.exists` would say that too of a file that may not be looked at."""
    with disk_errors("read", path), suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes()
    return b""


def replace_file(path: Path, content: bytes, *, syncs: bool = True) -> None:
    """Give `path` its new content all at once or not at all. With `syncs`, that outlasts a power cut too."""
    with disk_errors("write", path):
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                if syncs:
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def lock_path(subject: Path, purpose: str) -> Path:
    """A file for this user's processes to lock. It lives outside the project, to keep that clean."""
    name = hashlib.sha256(os.fsencode(subject.resolve())).hexdigest()[:24]
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    # Each process may have a TMPDIR of its own, so it is only the last resort.
    places = ("/tmp", "/var/tmp") if os.name == "posix" else (Path.home() / "AppData/Local",)
    place = next((each for each in places if os.access(each, os.W_OK)), None) or tempfile.gettempdir()
    folder = Path(place, f"replaybox-{user}")
    with disk_errors("create", folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder / f"{name}.{purpose}.lock"


class BriefLock:
    """A lock across processes that is taken once a call. `FileLock` would cost more than the rest of recording."""

    def __init__(self, path: Path) -> None:
        with disk_errors("create", path):
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self._descriptor)

    def __enter__(self) -> None:
        filelock.lock_descriptor(self._descriptor, poll_interval=0.001)

    def __exit__(self, *error: object) -> None:
        filelock.unlock_descriptor(self._descriptor)


def project_root(start: Path) -> Path:
    """The nearest folder at or above `start` that holds `pyproject.toml` or `.git`, else `start`."""
    folder = start
    while not (os.access(f"{folder}/pyproject.toml", os.F_OK) or os.access(f"{folder}/.git", os.F_OK)):
        if (parent := folder.parent) == folder:
            return start
        folder = parent
    return folder


def shown(path: Path) -> str:
    """A path as the user would type it from the working folder."""
    try:
        return str(path.relative_to(Path.cwd()))
    except ValueError, FileNotFoundError:  # It is elsewhere, or an agent has deleted the working folder.
        return str(path)


def file_name(name: str) -> str:
    """A name that is safe and distinct on every file system, including those that ignore letter case."""
    if _PORTABLE_NAME.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:60] or "task"
    return f"{readable}~{hashlib.sha256(name.encode()).hexdigest()[:10]}"


def cassette_path(folder: Path, task_id: str) -> Path:
    return folder / f"{file_name(task_id)}.jsonl"


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update((part.encode(errors="replace") if isinstance(part, str) else part) + b"\0")
    return hasher.hexdigest()[:12]
