"""Make a `Task` of each node in a task file."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any

from replaybox._data.task import Task
from replaybox._errors import Problem, SandboxError
from replaybox._scores.result import KINDS
from replaybox._task_files.dates import readings
from replaybox._task_files.formats import TASK_KEYS, check_keys, task_nodes
from replaybox._task_files.named_graders import GraderBuilder
from replaybox._task_files.nodes import Node
from replaybox._validation import suggestion

awaited_file: ContextVar[tuple[Path, list[Path]] | None] = ContextVar("replaybox_awaited_file", default=None)
"""The task file that `sandbox import` is about to write, and a list in which to note that a suite reads it."""


def load_tasks(path: str | os.PathLike[str], *, graders: Sequence[Callable[..., Any]] = ()) -> list[Task]:
    """The tasks in a `.yaml`, `.json`, `.jsonl` or `.csv` file, in order.

    Args:
        path: The file. A relative path that is not in the working folder is looked for beside the calling file.
        graders: Added to each task's own.
    """
    places = _places(Path(path))
    if (awaited := awaited_file.get()) and awaited[0] in (each.resolve() for each in places):
        awaited[1].append(awaited[0])
        return [Task("(to be imported)", "", [lambda outcome: False])]
    file = next(filter(Path.exists, places), places[0])
    builder = GraderBuilder(file.absolute().parent)
    tasks: list[Task] = []
    first_lines: dict[str, int] = {}
    try:
        for node in task_nodes(file):
            task = _task(node, file.absolute().parent, builder, graders)
            if task.id in first_lines:
                raise Problem(node.line, f"the id {task.id!r} is already used on line {first_lines[task.id]}.")
            first_lines[task.id] = node.line
            tasks.append(task)
    except Problem as problem:
        raise SandboxError(f"{file}, line {problem.line}: {problem}") from problem.__cause__
    if not tasks:
        raise SandboxError(f"{file} holds no tasks.")
    return tasks


def _places(path: Path) -> tuple[Path, ...]:
    caller = sys._getframe(2).f_globals.get("__file__")
    return (path, Path(caller).parent / path) if caller else (path,)


def _task(node: Node, folder: Path, builder: GraderBuilder, shared_graders: Sequence[Callable[..., Any]]) -> Task:
    if not isinstance(node.value, dict):
        raise Problem(node.line, "a task is a mapping with the keys id, prompt and graders.")
    check_keys(node, TASK_KEYS)
    given = {key: child for key, child in node.value.items() if child.value is not None}
    for key in ("id", "prompt"):
        if key not in given:
            raise Problem(node.line, f"this task has no {key}.")
    own_graders = builder.build(given.pop("graders")) if "graders" in given else []
    fields = {key: _READERS[key](key, child) for key, child in given.items()}
    if fields.pop("draft", False):
        fields["kind"] = "capability"
    if isinstance(fields.get("files"), str):
        fields["files"] = folder / fields["files"]
    try:
        return Task(graders=[*own_graders, *shared_graders], **fields)
    except (SandboxError, OSError, ValueError) as error:
        named = (child.line for key, child in given.items() if key != "id" and re.search(rf"\b{key}[`=\[]", str(error)))
        raise Problem(next(named, node.line), str(error)) from None


def _text(key: str, node: Node) -> str:
    if node.text is None:
        raise Problem(node.line, f"{key} must be text. Put quotes around text that holds ': ' or starts with [ or {{.")
    return node.text


def _name(key: str, node: Node) -> str:
    return _text(key, node).strip()


def _kind(key: str, node: Node) -> str:
    kind = _name(key, node).lower()
    if kind not in KINDS:
        raise Problem(node.line, f"unknown kind {node.text!r}. {suggestion(kind, KINDS)}")
    return kind


def _flag(key: str, node: Node) -> bool:
    if (word := _name(key, node).lower()) not in ("true", "false"):
        raise Problem(node.line, f"{key} must be true or false, not {node.text!r}.")
    return word == "true"


def _tags(key: str, node: Node) -> list[str]:
    if isinstance(node.value, list):
        return [_name("a tag", item) for item in node.value]
    return [tag.strip() for tag in re.split(r"[,;|\n]", _text(key, node)) if tag.strip()]


def _trials(key: str, node: Node) -> int:
    # Spreadsheets write 8 as 8.0 or 8,00. Three zeros could be a thousand.
    whole = re.fullmatch(r"\+?0*([1-9][0-9]{0,8})([.,]00?)?", _name(key, node))
    if not whole:
        raise Problem(node.line, f"trials must be a whole number from 1 up, not {node.text!r}.")
    return int(whole[1])


def _clock(key: str, node: Node) -> datetime:
    match readings(text := _name(key, node)):
        case [moment]:
            return moment
        case []:
            advice = "Write it as 2024-05-01 or 2024-05-01T09:00:00Z."
            raise Problem(node.line, f"the clock {text!r} is not a date with a day, a month and a full year. {advice}")
        case moments:
            days = " or ".join(each.date().isoformat() for each in moments)
            raise Problem(node.line, f"the clock {text!r} could be {days}. Write the one that you mean.")


def _mapping(key: str, node: Node) -> dict[str, Any]:
    if not isinstance(node.value, dict):
        raise Problem(node.line, f'{key} must be a mapping, such as {{"name": "value"}}.')
    mapping: dict[str, Any] = node.plain()
    return mapping


def _files(key: str, node: Node) -> str | dict[str, str]:
    if isinstance(node.value, dict):
        return {name: _text(f"the content of {name!r}", content) for name, content in node.value.items()}
    return _text(key, node)


_READERS: dict[str, Callable[[str, Node], Any]] = {
    "id": _name,
    "prompt": lambda key, node: node.as_typed(),
    "draft": _flag,
    "kind": _kind,
    "tags": _tags,
    "world": _name,
    "trials": _trials,
    "clock": _clock,
    "state": _mapping,
    "files": _files,
    "metadata": _mapping,
}
