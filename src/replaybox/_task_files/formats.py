"""Find the tasks in a file of any supported format, each as a node."""

import re
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from pathlib import Path

from replaybox._errors import Problem, SandboxError
from replaybox._tables import read_table, read_text
from replaybox._task_files.nodes import MAX_ALIASED_VALUES, MAX_DEPTH, Node, parse_json, parse_yaml
from replaybox._validation import suggestion

TASK_KEYS = (
    "id",
    "prompt",
    "graders",
    "draft",
    "kind",
    "tags",
    "world",
    "trials",
    "clock",
    "state",
    "files",
    "metadata",
)
FILE_KEYS = ("tasks", "defaults", "$schema")
_STRUCTURED_CELLS = dict.fromkeys(("state", "metadata", "files"), r"^\{|:\s") | {
    "graders": r"^[\[{]|^- |:\s",
    "tags": r"^[\[{]|^- ",
}
"""For each CSV column that may hold YAML or JSON, what shows that a cell does."""
_NEAR_MISS = 0.75
"""One wrong letter in four is a slip, while `status` and `title` are not slips for `state` and `files`."""


def task_nodes(path: Path) -> Iterator[Node]:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise SandboxError(f"{path}: a task file's name ends in one of {', '.join(_READERS)}.")
    return reader(path)


def check_keys(node: Node, known: Collection[str]) -> None:
    for key, child in node.value.items():
        if key not in known:
            raise Problem(child.line, f"unknown key {key!r}. {suggestion(key.lower(), known)}")


def _yaml(path: Path) -> Iterator[Node]:
    for document in parse_yaml(read_text(path)):
        if document.value is not None:
            yield from _in_document(document)


def _json(path: Path) -> Iterator[Node]:
    yield from _in_document(parse_json(read_text(path)))


def _json_lines(path: Path) -> Iterator[Node]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.lstrip().startswith("["):
            raise Problem(number, "JSON Lines has one task a line, with no [ ]. Give a JSON array the ending .json.")
        if line.strip():
            yield parse_json(line, number)


def _in_document(document: Node) -> Iterator[Node]:
    if isinstance(document.value, list):
        yield from document.value
        return
    if not isinstance(document.value, dict):
        raise Problem(document.line, "expected a list of tasks, or a mapping with the key 'tasks'.")
    if "tasks" not in document.value and any(key in TASK_KEYS for key in document.value):
        yield document
        return
    check_keys(document, [*FILE_KEYS, *(key for key in document.value if key.startswith("x-"))])
    tasks = document.value.get("tasks", Node([], document.line))
    defaults = document.value.get("defaults", Node({}, document.line))
    if not isinstance(tasks.value, list):
        raise Problem(tasks.line, "'tasks' must be a list.")
    if not isinstance(defaults.value, dict):
        raise Problem(defaults.line, "'defaults' must be a mapping of task keys.")
    check_keys(defaults, TASK_KEYS)
    if defaults.size * len(tasks.value) > MAX_ALIASED_VALUES:
        raise Problem(defaults.line, f"copied into every task, 'defaults' is more than {MAX_ALIASED_VALUES:,} values.")
    for task in tasks.value:
        yield Node(defaults.value | task.value, task.line) if isinstance(task.value, dict) else task


def _csv(path: Path) -> Iterator[Node]:
    header_line, rows = read_table(path, ("id", "prompt"))
    columns = rows[0][1] if rows else {}
    places = {name: _place_of(name, header_line) for name in columns if name not in TASK_KEYS}
    for line, row in rows:
        task = {name: _cell(name, text, line) for name, text in row.items() if text and name not in places}
        for name, place in places.items():
            if row[name]:
                _put(task, place, name, Node(row[name], line, row[name]))
        yield Node(task, line)


def _place_of(column: str, line: int) -> list[str]:
    """The keys under which a column that is not itself a task's key goes."""
    if column.startswith(("state.", "metadata.")):
        return column.split(".", MAX_DEPTH)
    # A misspelt `graders` or `kind` that was kept as a note would weaken the gate unseen.
    if near := get_close_matches(column.partition(".")[0], TASK_KEYS, n=1, cutoff=_NEAR_MISS):
        advice = f"To keep the column as a note, name it 'metadata.{column}'."
        raise Problem(line, f"unknown key {column!r}. Did you mean {near[0]!r}? {advice}")
    return ["metadata", column]


def _cell(column: str, text: str, line: int) -> Node:
    if column not in _STRUCTURED_CELLS or not re.search(_STRUCTURED_CELLS[column], text):
        return Node(text, line, text)
    documents = parse_yaml(text, line)
    if len(documents) != 1:
        raise Problem(line, f"the {column} cell must hold one JSON or YAML value.")
    return documents[0]


def _put(fields: dict[str, Node], place: list[str], column: str, node: Node) -> None:
    *parents, last = place
    for parent in parents:
        fields = fields.setdefault(parent, Node({}, node.line)).value
        if not isinstance(fields, dict):
            break
    if not isinstance(fields, dict) or last in fields:
        raise Problem(node.line, f"the column {column!r} sets a value that another column sets too.")
    fields[last] = node


_READERS: dict[str, Callable[[Path], Iterator[Node]]] = {
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": _csv,
    ".tsv": _csv,
}
