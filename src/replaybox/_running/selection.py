"""Pick the tasks that `--task`, `--tag` and `--kind` ask for."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from replaybox._data.task import Task
from replaybox._errors import SandboxError
from replaybox._validation import suggestion


def select_tasks(tasks: Sequence[Task], ids: Sequence[str], tags: Sequence[str], kinds: Sequence[str]) -> list[Task]:
    """A filter that matches nothing is an error: a typo must not shrink the suite and pass the gate."""
    known_ids = dict.fromkeys(task.id for task in tasks)
    wanted = set() if ids else set(known_ids)
    for pattern in ids:
        if not (found := [pattern] if pattern in known_ids else [id for id in known_ids if fnmatchcase(id, pattern)]):
            raise SandboxError(f"The suite has no task {pattern!r}. {suggestion(pattern, known_ids)}")
        wanted.update(found)
    known_tags = sorted({tag for task in tasks for tag in task.tags})
    for tag in tags:
        if tag not in known_tags:
            raise SandboxError(f"No task has the tag {tag!r}. {suggestion(tag, known_tags)}")
    chosen = [
        task
        for task in tasks
        if task.id in wanted and (not tags or set(tags) & set(task.tags)) and (not kinds or task.kind in kinds)
    ]
    if not chosen:
        raise SandboxError("No task fits all of --task, --tag and --kind. Loosen one of them.")
    return chosen
