"""Add to a cassette: a trial's answers with the history that led to them, and which tasks share its start."""

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.entry import Entry
from replaybox._cassette.history import Key
from replaybox._cassette.lines import Line, step_id
from replaybox._data.stops import Stop
from replaybox._data.task import Task
from replaybox._errors import SandboxError, how_to
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool_call import Step, ToolCall


def note_write(cassette: Cassette, call: ToolCall) -> str:
    """Note a write on disk before it is sent, so that a crash cannot hide it. Returns the id for its line."""
    query = call.query
    with cassette.writing():
        lines = _lines_for_history(cassette, call.after)
        after = call.after.id if call.after else ""
        id = step_id(after, query.tool, query.args)
        cassette.append([*lines, Line(tool=query.tool, args=query.args, id=id, after=after, started=True)])
    return id


def store(cassette: Cassette, key: Key, after: Step | None, line: Line) -> Entry:
    """Add an answer unless one is there by now, and return the one that holds the key."""
    with cassette.writing():
        if key not in cassette.index.answers:
            lines = _lines_for_history(cassette, after)
            line.after = after.id if after else ""
            cassette.append([*lines, line])
        return cassette.index.answers[key]


def store_sample(cassette: Cassette, entry: Entry, line: Line) -> Entry:
    """Add a second sample of a line. Returns that line as the index now holds it."""
    with cassette.writing():
        cassette.append([line])
        return cassette.index.answers[entry.key]


def _lines_for_history(cassette: Cassette, step: Step | None) -> list[Line]:
    """Name the steps up to `step`, and return lines for those that the cassette has not seen in this order."""
    unnamed = []
    while step is not None and not step.id:
        unnamed.append(step)
        step = step.parent
    lines = []
    for step in reversed(unnamed):
        call, after = step.call, step.parent.id if step.parent else ""
        assert call.entry
        query, answered = call.query, call.entry.line
        if not call.record.write:
            line = Line(tool=query.tool, args=query.args, after=after, changed=True, repeat=step.repeat)
        elif (answered.after, answered.args) != (after, query.args):
            line = Line(tool=query.tool, args=query.args, after=after, same_as=answered.id)
        else:
            step.id = answered.id
            continue
        step.id = line.id = step_id(after, query.tool, query.args, line.same_as or f"changed at {line.repeat}")
        if line.id not in cassette.index.steps:
            lines.append(line)
    return lines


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
