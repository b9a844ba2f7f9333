"""Group a suite's tasks by the cassette that they share. A task with no `world` is a group of its own."""

from collections.abc import Iterable

from replaybox._data.settings import Settings
from replaybox._data.task import Task, cassette_name, check_name
from replaybox._errors import SandboxError


def by_cassette(tasks: Iterable[Task]) -> dict[str, list[Task]]:
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        groups.setdefault(cassette_name(task), []).append(task)
    return groups


def placed(tasks: tuple[Task, ...], world: str | None, settings: Settings, label: str) -> tuple[Task, ...]:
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
