"""What a suite consists of. The public `Suite` adds `run`, and so depends on everything that depends on this."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, Unpack

from replaybox._data.faults import Fault, check_faults
from replaybox._data.params import check_params
from replaybox._data.settings import Settings, SharedOptions, parse_settings
from replaybox._data.task import Task, by_cassette, check_name
from replaybox._errors import SandboxError
from replaybox._files import file_name, project_root
from replaybox._trial.view import Trial
from replaybox._validation import takes_one_argument
from replaybox._values.diff import differences


class SuiteDefinition:
    """An agent, its tasks and the settings of its backend, checked. `Suite` documents the arguments."""

    def __init__(
        self,
        name: str,
        agent: Callable[[Trial], Any],
        tasks: Iterable[Task],
        *,
        cassettes: str | os.PathLike[str] = "cassettes",
        world: str | None = None,
        params: Mapping[str, Any] | None = None,
        faults: Mapping[str, Fault] | None = None,
        setup: Callable[[Task], Any] | None = None,
        snapshot: Callable[[Task], Any] | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        label = f"Suite {name!r}"
        try:
            self.name = check_name(name if isinstance(name, str) else "")
        except ValueError as error:
            raise SandboxError(f"{label}: the name {error}.") from None
        if not (callable(agent) and takes_one_argument(agent)):
            raise SandboxError(f"{label}: `agent` must be a function that takes one argument, the trial.")
        for option, hook in (("setup", setup), ("snapshot", snapshot)):
            if callable(hook) and not takes_one_argument(hook):
                raise SandboxError(f"{label}: `{option}` must be a function that takes one argument, the task.")
        if "record_model" in options:
            raise SandboxError(
                f"{label}: `record_model` is for a Sandbox. A replayed model would fake a perfect pass^k."
            )
        self.agent = agent
        self.params = check_params({} if params is None else params, label)
        self.faults = check_faults({} if faults is None else faults, label)
        own = SuiteDefinition.__init__.__kwdefaults__ or ()
        self.settings = parse_settings({"setup": setup, "snapshot": snapshot, **options}, label, own)
        self.tasks = _placed(_checked(tasks, label), world, self.settings, label)
        self.cassettes = Path(cassettes)
        self.source, self.root = _origin()
        """The suite argument that loads it, and the root of its project."""

    def __repr__(self) -> str:
        return f"<Suite {self.name!r} of {len(self.tasks)} tasks>"

    def with_tasks(self, name: str, tasks: Iterable[Task], *, cassettes: str | os.PathLike[str] = "cassettes") -> Self:
        """A suite with this one's agent and options, and with tasks and cassettes of its own.

        A task that has no `state`, `files` or `database` gets the one that all of this suite's tasks have.
        """
        other = type(self)(name, self.agent, tasks, cassettes=cassettes, params=self.params, faults=self.faults)
        other.settings = self.settings
        shared = _shared_start(self.tasks)
        started = (
            task.model_copy(update={option: value for option, value in shared.items() if getattr(task, option) is None})
            for task in other.tasks
        )
        other.tasks = _placed(tuple(started), None, self.settings, f"Suite {name!r}")
        other.source, other.root = _origin()
        return other

    def cassette_folder(self, cassettes: Path | None = None) -> Path:
        """The folder that holds a cassette for each world, and for each task that has none."""
        return (cassettes.absolute() if cassettes else self.root / self.cassettes) / file_name(self.name)


def _origin() -> tuple[str, Path]:
    """The file whose code is making a suite, and its project's root."""
    file = sys._getframe(2).f_globals.get("__file__")
    return str(Path(file).resolve()) if file else "", project_root(Path(file).resolve().parent if file else Path.cwd())


def _checked(tasks: Iterable[Task], label: str) -> tuple[Task, ...]:
    given = tuple(tasks) if isinstance(tasks, Iterable) and not isinstance(tasks, Task | str) else ()
    if not given or not all(isinstance(task, Task) for task in given):
        raise SandboxError(f"{label}: `tasks` must be a list of at least one Task.")
    [(id, count)] = Counter(task.id for task in given).most_common(1)
    if count > 1:
        raise SandboxError(f"{label}: the task id {id!r} is a duplicate ({count} tasks have it). Give each its own.")
    return given


def _shared_start(tasks: tuple[Task, ...]) -> dict[str, Any]:
    shared = {}
    for option in ("state", "files", "database"):
        first, *others = (getattr(task, option) for task in tasks)
        with suppress(ValueError):  # Arrays refuse to say whether they are equal.
            if all(each is first or not any(differences(first, each)) for each in others):
                shared[option] = first
    return shared


def _placed(tasks: tuple[Task, ...], world: str | None, settings: Settings, label: str) -> tuple[Task, ...]:
    """The tasks, with the suite's `world` for those that have none. Raises if some cannot share their cassette."""
    if world is not None:
        try:
            check_name(world if isinstance(world, str) else "")
        except ValueError as error:
            raise SandboxError(f"{label}: `world` {error}.") from None
        tasks = tuple(task if task.world else task.model_copy(update={"world": world}) for task in tasks)
    for name, group in by_cassette(tasks).items():
        if len(group) > 1 and not all(task.world for task in group):
            raise SandboxError(
                f"{label}: {name!r} names both a task and a world, so they would have one cassette. "
                f"Rename one, or give the task world={name!r}."
            )
        clocks = {(clock := task.clock or settings.clock) and settings.aware(clock): task.id for task in group}
        if len(clocks) > 1:
            first, second, *_ = clocks.values()
            raise SandboxError(
                f"{label}: the tasks {first!r} and {second!r} share the world {name!r}, but not its `clock`. "
                "A cassette has one time: pin both to it, or give one of them another world."
            )
    return tasks
