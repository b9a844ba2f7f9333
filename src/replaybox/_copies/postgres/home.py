"""The folder in which private servers and loaded seeds live, and the clearing of what no process uses any more.

A process that uses a folder holds a shared lock on it, which the system releases however the process ends.
"""

import fcntl
import json
import os
import pwd
import shutil
import signal
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from replaybox._copies.postgres.seed import signature
from replaybox._errors import SandboxError
from replaybox._files import disk_errors

_MOST_KEPT = 4
_LONGEST_BASE = 40
"""The whole path of a socket may have about 100 bytes."""
_SOURCE = "source.json"


def server_account() -> dict[str, Any]:
    """The options with which `subprocess` starts a server's programs. PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return {"user": name, "group": pwd.getpwnam(name).pw_gid, "extra_groups": []}
    raise SandboxError("PostgreSQL refuses to run as root, and there is no user `postgres` or `nobody`. Add one.")


def give_to_server(path: Path) -> None:
    if account := server_account():
        shutil.chown(path, account["user"], account["group"])


def _home() -> Path:
    base = Path(tempfile.gettempdir()).resolve()
    is_reachable = os.geteuid() or all(each.stat().st_mode & stat.S_IXOTH for each in (base, *base.parents))
    if len(bytes(base)) > _LONGEST_BASE or not is_reachable or "," in str(base):
        base = Path("/tmp").resolve()
    home = base / f"replaybox-postgres-{os.geteuid()}"
    with disk_errors("create", home):
        home.mkdir(mode=0o700, exist_ok=True)
        if home.lstat().st_uid != os.geteuid():
            raise SandboxError(f"{home} belongs to another user. Remove it, or set TMPDIR to another folder.")
        home.chmod(0o711 if server_account() else 0o700)
    return home


@contextmanager
def locked(path: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


class HeldFolder:
    """A folder in the home, made if need be, that no process clears until this one releases it or ends."""

    def __init__(self, name: str) -> None:
        home = _home()
        self.path = home / name
        with disk_errors("create", self.path), locked(home, fcntl.LOCK_SH):
            self.path.mkdir(mode=0o700, exist_ok=True)
            give_to_server(self.path)
            self._descriptor = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def keep_while_unchanged(self, source: Path) -> None:
        """Leave the folder for later runs."""
        (self.path / _SOURCE).write_text(json.dumps([str(source), signature(source)]))

    def release(self) -> None:
        os.close(self._descriptor)


def clear_unused() -> None:
    home = _home()
    with locked(home):
        folders = {folder: _last_kept(folder) for folder in home.iterdir()}
        kept = sorted(filter(folders.__getitem__, folders), key=folders.__getitem__)[-_MOST_KEPT:]
        for folder in folders.keys() - kept:
            with suppress(OSError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                _stop_server_in(folder / "data")
                shutil.rmtree(folder, ignore_errors=True)


def _last_kept(folder: Path) -> float:
    """When a run last asked to keep the folder. 0 if none did, or if its seed has changed since."""
    with suppress(OSError, ValueError):
        source, was = json.loads((folder / _SOURCE).read_text())
        if signature(Path(source)) == was:
            return (folder / _SOURCE).stat().st_mtime
    return 0


def _stop_server_in(data: Path) -> None:
    with suppress(OSError, ValueError, psutil.Error):
        server = psutil.Process(int((data / "postmaster.pid").read_text().partition("\n")[0]))
        if Path(server.cwd()) == data:  # The number may have gone to another process since.
            server.send_signal(signal.SIGQUIT)
            while server.status() != psutil.STATUS_ZOMBIE:
                with suppress(psutil.TimeoutExpired):
                    server.wait(0.02)
