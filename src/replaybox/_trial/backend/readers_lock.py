"""Let trials that only read hold the backend together, in any number of processes, while none that writes can."""

import os
from collections.abc import Callable
from pathlib import Path
lazy import fcntl

from replaybox._files import disk_errors, lock_path
from replaybox._isolation.waiting import Waiter


class ReadersLock:
    """A shared lock on the file that `BackendLock` locks exclusively. Windows has no such lock, and goes without."""

    def __init__(self, subject: Path, purpose: str) -> None:
        self._path = lock_path(subject, purpose)
        self._descriptors: list[int] = []

    async def take(self, wait: Waiter, check: Callable[[], None]) -> None:
        """`check` raises when there is no longer any point in waiting."""
        while os.name == "posix" and not (self._descriptors or self._try()):
            await wait.sleep(0.005)
            check()

    def release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _try(self) -> bool:
        with disk_errors("create", self._path):
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self._descriptors.append(descriptor)
        return True
