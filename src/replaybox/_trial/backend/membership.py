"""Note in a world's cassette which tasks have been seen to start in its state."""

from replaybox._cassette.lines import Line
from replaybox._data.stops import Stop
from replaybox._data.task import Task
from replaybox._errors import SandboxError, how_to
from replaybox._trial.task_context import TaskContext


def is_member(context: TaskContext) -> bool:
    """Whether the task has been checked, and still gives `setup` what it gave then."""
    note = context.fingerprints.members().get(context.task.id)
    return note is not None and not context.fingerprints.unlike(note)


def note_member(context: TaskContext) -> None:
    assert context.cassette
    with context.cassette.writing():
        context.cassette.append([Line(member=context.task.id, code=context.fingerprints.stamp_of_start() or None)])


def other_start(task: Task, member: str, drift: Stop) -> SandboxError:
    """For a task whose first snapshot is not the one that `member` had."""
    differences = "\n".join(drift.message.splitlines()[2:-1])
    return SandboxError(
        f"The tasks {member!r} and {task.id!r} share the world {task.world!r}, but their first snapshots differ.\n\n"
        f"{differences}\n"
        f"  Give {task.id!r} another world, or name what may differ in `volatile`. If the backend has changed for "
        f"all of them,\n  record again with {how_to.get().record_again}."
    )
