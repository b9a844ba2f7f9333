"""Note in a world's cassette which tasks have been seen to start in its state."""

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.lines import Line
from replaybox._data.stops import Stop
from replaybox._data.task import Task
from replaybox._errors import SandboxError, how_to


def note_member(cassette: Cassette, task: Task) -> None:
    with cassette.writing():
        cassette.append([Line(member=task.id)])


def other_start(task: Task, member: str, drift: Stop) -> SandboxError:
    """For a task whose first snapshot is not the one that `member` had."""
    differences = "\n".join(drift.message.splitlines()[2:-1])
    return SandboxError(
        f"The tasks {member!r} and {task.id!r} share the world {task.world!r}, but their first snapshots differ.\n\n"
        f"{differences}\n"
        f"  Give {task.id!r} another world, or name what may differ in `volatile`. If the backend has changed for "
        f"all of them,\n  record again with {how_to.get().record_again}."
    )
