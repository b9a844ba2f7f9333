"""What an agent and its tools know of the trial that they are in."""

from __future__ import annotations

import threading
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replaybox._errors import SandboxError
from replaybox._sandbox.context import Backstage, place
from replaybox._sandbox.folder import TrialFolder
from replaybox._sandbox.local_state import LocalState
from replaybox._sandbox.transcript import Event, Note

if TYPE_CHECKING:
    from replaybox._sandbox.task import Task


class Trial:
    """One attempt at a task."""

    __slots__ = ("_copying", "_folder", "_start", "_state", "_transcript", "index", "task")

    def __init__(self, task: Task, index: int, start: LocalState, folder: TrialFolder, transcript: list[Event]) -> None:
        self.task = task
        self.index = index
        """Counts from 0."""
        self._start = start
        self._folder = folder
        self._transcript = transcript
        self._state: dict[str, Any] | None = None
        self._copying = threading.Lock()

    def __repr__(self) -> str:
        return f"<Trial {self.index} of {self.task.id!r}>"

    @property
    def prompt(self) -> Any:
        return self.task.prompt

    @property
    def seed(self) -> int:
        """Differs from trial to trial, and is the same in every run."""
        return zlib.crc32(f"{self.task.id}:{self.index}".encode())

    @property
    def state(self) -> dict[str, Any]:
        """This trial's own copy of `Task.state`. Graders see it, merged over the snapshot."""
        here = place.get()
        if isinstance(here, Backstage) and here.request and here.world:
            here.world.fail(local_world_error(here.request.tool.name, "uses trial.state"))
        with self._copying:
            if self._state is None:
                try:
                    self._state = self._start.copy()
                except Exception as error:
                    problem = f"The task's `state` cannot be copied for each trial ({error}). Use plain data."
                    raise SandboxError(problem) from None
            return self._state

    @property
    def dir(self) -> Path:
        """A folder of this trial's own, which starts as a copy of `Task.files`."""
        here = place.get()
        if isinstance(here, Backstage) and here.request:
            here.request.read_folder = True
        return self._folder.path

    def note(self, text: str) -> None:
        """Add a line to the transcript."""
        self._transcript.append(Note(str(text)))


def current_trial() -> Trial:
    """The trial that the calling code is working for."""
    here = place.get()
    world = here.world if isinstance(here, Backstage) else here
    trial: Trial | None = getattr(world, "trial", None)
    if trial is None:
        raise SandboxError("There is no trial here. Call current_trial() from an agent or its tools, in a sandbox.")
    return trial


def local_world_error(tool: str, offence: str) -> SandboxError:
    return SandboxError(
        f"The recorded tool {tool} {offence}, which replay could not repeat. Mark it @tool(always_run=True)."
    )
