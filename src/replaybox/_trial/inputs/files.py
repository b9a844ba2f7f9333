"""See which files a trial's agent writes, and which files and ports its real tools use."""

import os
import sys
from functools import cache
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._isolation.callers import BareThread, Unintercepted, caller
from replaybox._isolation.control import TrialControl

ANY_FILE = "*"
"""Stands for what a child process read, which cannot be seen."""
_EVENTS = frozenset(
    {"open", "os.rename", "os.remove", "sqlite3.connect", "subprocess.Popen", "os.system", "socket.connect"}
)
_LOWEST_CHOSEN_PORT = 1024

ports: set[int] = set()
"""Those that the backend's code has connected to. A test's server has another in each run."""

written: WeakKeyDictionary[TrialControl, dict[str, bool]] = WeakKeyDictionary()
"""For each trial that is watched, its agent's files, and whether it only appended to them as it would to a log."""


def watch(trial: TrialControl) -> dict[str, bool]:
    _install()
    return written.setdefault(trial, {})


@cache
def _install() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (here := caller.get()) is None:
        return
    if event == "socket.connect":
        if isinstance(here, Unintercepted) and isinstance(args[1], tuple):
            ports.update(port for port in args[1][1:2] if type(port) is int and port >= _LOWEST_CHOSEN_PORT)
        return
    if event in ("subprocess.Popen", "os.system"):
        if isinstance(here, Unintercepted) and here.live_call:
            here.live_call.files_read.add(ANY_FILE)
        return
    name, flags = args[event == "os.rename"], args[2] if event == "open" else os.O_RDWR
    if not isinstance(name, str | bytes | os.PathLike):
        return
    if not isinstance(here, Unintercepted) and (not flags & (os.O_WRONLY | os.O_RDWR) or _is_ours(sys._getframe(1))):
        return
    try:
        path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100
    except OSError:  # The working folder is gone.
        return
    if isinstance(here, Unintercepted):
        if here.live_call and not flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND) and event != "os.remove":
            here.live_call.files_read.add(path)
    elif event != "sqlite3.connect" and "__pycache__" not in path:
        files = written.get(here.trial if isinstance(here, BareThread) else here)
        if files is not None:
            files[path] = files.get(path, True) and bool(flags & os.O_APPEND)


def _is_ours(frame: FrameType | None) -> bool:
    """Whether this package is writing, to a cassette or a lock, while it works for the agent."""
    while frame:
        name: str = frame.f_globals.get("__name__", "")
        # The patches in `_isolation` only pass the agent's own calls on.
        if name.partition(".")[0] not in sys.stdlib_module_names and not name.startswith("replaybox._isolation"):
            return name.startswith(("replaybox.", "filelock"))
        frame = frame.f_back
    return False
