"""What the trials of one task share: settings, cassette, clock and backend."""

import functools
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from replaybox._cassette.cassette import Cassette, create_cassette
from replaybox._cassette.file import CassetteFile
from replaybox._cassette.history import Identity
from replaybox._cassette.rules import Query, Rules
from replaybox._copies.local_state import LocalState
from replaybox._data.settings import Mode, Settings
from replaybox._data.task import Task
from replaybox._errors import SandboxError, how_to
from replaybox._files import shown
from replaybox._isolation.clock import ambient_now, real_now
from replaybox._isolation.freezing import EPOCH
from replaybox._redaction.secrets import Secrets
from replaybox._trial.database import TaskDatabase
from replaybox._trial.inputs.fingerprints import Fingerprints
from replaybox._trial.known_tools import known_tools
from replaybox._trial.overlap import Overlap
from replaybox._trial.simulation.checks import Checks
from replaybox._trial.simulation.simulator import Simulator
from replaybox._trial.tool import Invoke, Tool
from replaybox._values import Json


class RecordedTools(Protocol):
    """Finds today's tool for a stored call. The integrations provide it, since only they know their own calls."""

    def rules(self, settings: Settings, name: str, recorded: Rules | None) -> Rules | None:
        """Today's rules for the tool of this name, if they are known before it is called."""

    def reread(self, settings: Settings, name: str, args: dict[str, Json]) -> Query | None:
        """Read a stored call whose tool depends on its arguments, as an HTTP request's does. None for any other."""

    def simulator(self, settings: Settings, name: str, recorded: Rules | None) -> Simulator | None:
        """The simulator of a recorded tool, if it is known before it is called. With no rules, of a server's."""

    def simulator_of(self, settings: Settings, tool: Tool) -> Simulator | None: ...

    def callable(self, settings: Settings, query: Query, recorded: Rules | None) -> tuple[Tool, Invoke]:
        """The tool, and a way to call it with no agent. Raises `CannotCall` if there is none."""


class CannotCall(Exception):
    """A stored call cannot be made again. The message says why."""


def is_finished(path: Path) -> bool:
    """Whether there is a cassette whose first recording ended well."""
    return path.exists() and CassetteFile(path).read_header().finished


def load_cassette(path: Path, settings: Settings, secrets: Secrets, tools: RecordedTools, root: Path) -> Cassette:
    """Open a cassette under today's options."""
    rules, reread = functools.partial(tools.rules, settings), functools.partial(tools.reread, settings)
    suite_rules = Rules(volatile=settings.volatile, unordered=settings.unordered)
    return Cassette(CassetteFile(path, root), rules, reread, suite_rules, secrets)


class TaskContext:
    """One task, made ready for its trials. Hold `opened` from the integrations around its use."""

    def __init__(
        self,
        task: Task,
        settings: Settings,
        secrets: Secrets,
        mode: Mode,
        path: Path,
        tools: RecordedTools,
        *,
        root: Path,
        neighbourhood: Path,
        hooks_take_task: bool = False,
        neighbours: Callable[[], Iterable[Cassette]] = tuple,
        checks: Checks | None = None,
        cassette: Cassette | None = None,
    ) -> None:
        """`cassette` is the one at `path`, if another task of the world has loaded it."""
        self.task = task
        self.start = LocalState(task.state)
        if self.start.object is not None:
            self.start.copy_of_whole()  # If that cannot be done, it is the suite's mistake and no agent's failure.
        self.settings = settings
        self.secrets = secrets
        self.only_reads = mode == "record-reads"
        """Whether it records with no `setup`, and keeps every write from the backend."""
        self.mode: Mode = "record" if self.only_reads else mode
        self.is_confirming = False
        """Whether its trials retrace stored ones on the backend, and go no further."""
        self.overlap: Overlap | None = None
        self.claim_write: Callable[[Identity], Cassette | None] = lambda write: None
        """Gives the cassette of another task that has sent this write, and otherwise notes that this one will."""
        self.path = path
        self.tools = tools
        self.fingerprints = Fingerprints(task, settings, secrets, known_tools(settings).all)
        self.setup, self.snapshot = None if self.only_reads else settings.setup, settings.snapshot
        if hooks_take_task:
            self.setup = self.setup and self._with_task("setup", self.setup)
            self.snapshot = self.snapshot and self._with_task("snapshot", self.snapshot)
        self.is_in_suite = hooks_take_task
        self._root = root
        self._neighbourhood = neighbourhood
        pinned = task.clock or settings.clock
        # Adding to the epoch gives a time in UTC, and of the real class even under freezegun.
        self.clock: datetime | None = EPOCH + (settings.aware(pinned) - EPOCH) if pinned else None
        self.database = TaskDatabase.of(task, settings)
        if self.database:
            self.database.load()
        self.cassette = None if mode == "live" else self._open_cassette(cassette)
        if opened := self.cassette:
            opened.neighbours = neighbours
            self.fingerprints.members = lambda: opened.index.members
        own, find = [self.cassette] if self.cassette else [], functools.partial(tools.simulator, settings)
        self.checks = checks or Checks(lambda: own, find, settings, secrets)

    @property
    def shared_backend(self) -> tuple[Path, str] | None:
        """Names the backend at which trials take turns. None where each has its own."""
        setup = self.settings.setup if self.only_reads else self.setup
        if self.settings.isolated and (setup or self.mode == "live"):
            return None
        # Any `setup` in the project may reset what another suite is using. With none, only neighbours interfere.
        return (self._root, "backend") if setup else (self._neighbourhood, "unreset")

    def writes_left(self) -> list[Query]:
        """What recordings have sent to the backend, where nothing undoes it before this task's trials."""
        if self.setup or self.cassette is None:
            return []
        # With no `setup`, a task starts wherever the others left off. With one, their writes are no part of its start.
        cassettes = [self.cassette, *(self.cassette.neighbours() if self.settings.setup else ())]
        return [write for each in cassettes for write in [*each.index.writes.values()]]

    def no_cassette(self) -> SandboxError:
        message = (
            f"There is no cassette at {shown(self.path)} to replay. Record it with {how_to.get().record_first} "
            "(when CI is set, a Sandbox only replays), and commit it."
        )
        if self.is_in_suite and not self.settings.setup:
            message += (
                "\nRecording sends real writes, and nothing would undo them. If the backend can be reset, first give "
                "the suite `setup=lambda task: ...`, and a `snapshot` for graders. If not, use "
                "`sandbox eval SUITE --record-reads`, which sends none."
            )
        return SandboxError(message)

    def has_local_world(self) -> bool:
        return any(each is not None for each in (self.task.state, self.task.files, self.database))

    def _now(self) -> datetime:
        # A database server's clock counts in seconds, and tasks that agree on the time can share one server.
        return ambient_now().replace(microsecond=0) if self.database else ambient_now()

    def _with_task(self, name: str, hook: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: hook(self.task if self.mode == "live" else self.fingerprints.task_for(name))

    def _open_cassette(self, loaded: Cassette | None) -> Cassette | None:
        if not self.path.exists():
            if self.mode == "record":
                create_cassette(self.path, self.clock or self._now(), real_now())
            elif self.has_local_world() and not (self.setup or self.snapshot):
                # A local world may have nothing to record. If it has, its first recorded call says so.
                self.clock = self.clock or self._now()
                return None
            else:
                raise self.no_cassette()
        cassette = loaded or load_cassette(self.path, self.settings, self.secrets, self.tools, self._root)
        recorded = cassette.file.header.clock
        if self.clock not in (None, recorded):
            raise SandboxError(
                f"{shown(self.path)} line 1: it was recorded at {recorded.isoformat()}, but the clock is pinned to "
                f"{self.clock}. Pin the recorded time, or record again with {how_to.get().record_again}."
            )
        if self.mode == "replay" and not cassette.file.header.finished:
            _refuse_hidden_write(cassette)
        self.clock = recorded
        return cassette


def _refuse_hidden_write(cassette: Cassette) -> None:
    """A recording that was refused has left lines that follow the read's change, under keys that do not show it."""
    index = cassette.index
    moved = next((entry for entry in index.entries if entry.line.moved), None)
    if moved and not any(step.line.changed for step in index.steps.values()):
        raise SandboxError(
            f"{shown(cassette.file.path)} line {moved.number}: the snapshot changed ({moved.line.moved}) across the "
            f"read {moved.line.tool}. Make it a write, and record again with {how_to.get().record_again}."
        )
