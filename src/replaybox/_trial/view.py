"""What an agent and its tools know of the trial that they are in."""

import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replaybox._copies.folder import TrialFolder
from replaybox._copies.local_state import LocalState
from replaybox._data.task import Task, own_copy
from replaybox._data.transcript import Event, Note
from replaybox._errors import SandboxError
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._trial.database import TrialDatabase


class Trial:
    """One attempt at a task."""

    __slots__ = (
        "_copying",
        "_database",
        "_folder",
        "_params",
        "_start",
        "_state",
        "_task",
        "_task_copy",
        "_task_for",
        "_transcript",
        "index",
    )

    def __init__(self, task: Task, index: int, start: LocalState, folder: TrialFolder, transcript: list[Event]) -> None:
        self._task = task
        self._task_copy: Task | None = None
        self._task_for: Callable[[str], Task] | None = None
        """Gives a recorded tool a task that notes what is read of it."""
        self.index = index
        """Counts from 0."""
        self._params: dict[str, Any] = {}
        self._start = start
        self._folder = folder
        self._transcript = transcript
        self._state: Any = None
        self._copying = threading.Lock()
        self._database: TrialDatabase | None = None

    def __repr__(self) -> str:
        return f"<Trial {self.index} of {self._task.id!r}>"

    @property
    def task(self) -> Task:
        """The task, with this trial's own copy of its prompt and metadata."""
        here = caller.get()
        if isinstance(here, Unintercepted) and here.live_call and self._task_for:
            return self._task_for(here.live_call.tool)
        with self._copying:
            if self._task_copy is None:
                self._task_copy = own_copy(self._task)
            return self._task_copy

    @property
    def prompt(self) -> Any:
        # Text needs no copy, and only what a live tool reads of the task is watched.
        if type(self._task.prompt) is str and self._task_copy is None and not isinstance(caller.get(), Unintercepted):
            return self._task.prompt
        return self.task.prompt

    @property
    def seed(self) -> int:
        """Differs from trial to trial, and is the same in every run."""
        return seed_of(self._task.id, self.index)

    @property
    def params(self) -> dict[str, Any]:
        """The suite's parameters, with the values of this trial's variant."""
        here = caller.get()
        if isinstance(here, Unintercepted) and here.live_call and here.trial and here.trial.mode != "live":
            problem = f"The recorded tool {here.live_call.tool} uses trial.params, but all variants share its answers"
            here.trial.fail(SandboxError(f"{problem}. Pass it the value as an argument."))
        return self._params

    @property
    def state(self) -> Any:
        """This trial's own copy of `Task.state`. Graders see its keys or attributes, merged over the snapshot."""
        _refuse_in_recorded_tool("uses trial.state")
        with self._copying:
            if self._state is None:
                self._state = self._start.copy_of_whole()
            return self._state

    @property
    def dir(self) -> Path:
        """A folder of this trial's own, which starts as a copy of `Task.files`."""
        here = caller.get()
        if isinstance(here, Unintercepted) and here.live_call:
            here.live_call.read_folder = True
        return self._folder.path

    @property
    def database(self) -> str:
        """The URL of this trial's own copy of the PostgreSQL database."""
        _refuse_in_recorded_tool("uses trial.database")
        if self._database is None:
            raise SandboxError("This trial has no database. Give its suite, task or sandbox database=postgres(seed).")
        return self._database.url

    def note(self, text: str) -> None:
        """Add a line to the transcript."""
        self._transcript.append(Note(str(text)))


def seed_of(task_id: str, index: int) -> int:
    return zlib.crc32(f"{task_id}:{index}".encode())


def _refuse_in_recorded_tool(offence: str) -> None:
    here = caller.get()
    if isinstance(here, Unintercepted) and here.live_call and here.trial:
        here.trial.fail(local_world_error(here.live_call.tool, offence))


def local_world_error(tool: str, offence: str) -> SandboxError:
    return SandboxError(
        f"The recorded tool {tool} {offence}, which replay could not repeat. Mark it @tool(always_run=True)."
    )
