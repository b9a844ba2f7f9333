"""Event loops that last as long as the process, because a module-level async client stays bound to its first."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context

from replaybox._errors import TrialStopped

_THREADS = 1024

_loops: dict[str, BackgroundLoop] = {}
_starting = threading.Lock()


class BackgroundLoop:
    """An event loop, and the daemon thread that runs it."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        # Frameworks send sync tools to this executor, whose default size would cap `-j` at a handful.
        self.loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        self.thread = threading.Thread(target=self._run, daemon=True)
        Context().run(self.thread.start)  # The thread belongs to no trial, whichever one first needs it.

    def _run(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt, TrialStopped):  # A task that raises these stops the loop.
                self.loop.run_forever()


def background_loop(purpose: str) -> BackgroundLoop:
    """Agents, graders and the backend each have their own, so that one may wait for another."""
    with _starting:
        if purpose not in _loops or not _loops[purpose].thread.is_alive():
            _loops[purpose] = BackgroundLoop()
        return _loops[purpose]


def abandon_loop(purpose: str) -> None:
    """Leave behind a loop that is blocked for good."""
    _loops.pop(purpose, None)
