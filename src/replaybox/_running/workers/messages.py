"""What a worker process and the process that started it say to each other."""

import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple

from replaybox._data.settings import Mode
from replaybox._errors import SandboxError
from replaybox._running.suite_definition import SuiteDefinition
from replaybox._running.task_contexts import TaskContexts
from replaybox._runs.records import Verdict

LOST = "outage: the trial's worker was killed"


class Briefing(NamedTuple):
    """All that a worker needs to know of the run. It imports the suite itself, so nothing of the user's is pickled."""

    source: str
    suite: str
    root: str
    working_folder: str
    import_path: list[str]
    mode: Mode
    cassettes: str
    drafts: str | None
    tasks: list[str]
    simulators: bool
    is_limited: bool
    """Whether model requests must wait for a turn."""
    may_repeat: bool
    """Whether a trial that was cut off can start again without making a live write twice."""


class Progress(NamedTuple):
    """A worker's sign of life, which says how long to wait for the next."""

    phase: Literal["starting", "playing", "grading"]
    seconds_left: float | None
    checkpoint: bytes | None
    """The trial so far, as the line of an unresolved one, if that has grown."""


class Done(NamedTuple):
    """A finished trial's line."""

    line: bytes
    verdict: Verdict
    is_stuck: bool = False
    """The agent is still running, so the process has to be killed."""


class WantsTurn:
    """A worker's question, which is answered with the seconds to wait before a model request."""


class Channel:
    """Pickled messages over a pair of pipes."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Errors are ignored, because `messages` ends when the other side is gone."""
        with self._sending, suppress(OSError, ValueError):
            self._outgoing.write(pickle.dumps(message))
            self._outgoing.flush()

    def messages(self) -> Iterator[object]:
        with self._incoming, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                yield pickle.load(self._incoming)

    def hang_up(self) -> None:
        with self._sending, suppress(OSError):
            self._outgoing.close()


def brief(contexts: TaskContexts, tasks: list[str]) -> Briefing:
    suite = contexts.suite
    return Briefing(
        source=importable(suite),
        suite=suite.name,
        root=str(suite.root),
        working_folder=str(Path.cwd()),
        import_path=[str(Path(entry).resolve()) for entry in sys.path],
        mode=contexts.mode,
        cassettes=str(contexts.folder),
        drafts=str(contexts.drafts) if contexts.drafts else None,
        tasks=tasks,
        simulators=contexts.settings.simulators,
        is_limited=contexts.settings.model_limiter is not None,
        may_repeat=contexts.mode != "live" or suite.settings.setup is not None,
    )


def home_of(suite: SuiteDefinition) -> tuple[Path, str]:
    """The file and the variable that hold this very suite."""
    homes = []
    for module in list(sys.modules.values()):
        names = dict(getattr(module, "__dict__", {}))
        if names.get("__file__"):
            homes += [(Path(names["__file__"]).resolve(), name) for name, value in names.items() if value is suite]
    if not homes:
        raise SandboxError(
            f"Workers import the suite {suite.name!r} for themselves, so it must be a variable at the top level of a "
            "Python file. Move it there, or run it in this process."
        )
    return next(((file, name) for file, name in homes if suite.source.startswith(str(file))), homes[0])


def importable(suite: SuiteDefinition) -> str:
    """The suite argument that gives a worker this suite."""
    is_module = bool(suite.source) and not Path(suite.source).is_absolute()
    return suite.source if is_module else "{}:{}".format(*home_of(suite))
