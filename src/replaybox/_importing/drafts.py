"""Write a trace as a task in YAML, and keep the tasks that a file already has."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from replaybox._cassette.lines import storable_text
from replaybox._cassette.rules import Query, Rules
from replaybox._errors import Problem, SandboxError
from replaybox._files import digest, shown
from replaybox._importing.calls import ImportedCall
from replaybox._redaction.secrets import MARK
from replaybox._tables import read_text
from replaybox._task_files.formats import task_nodes
from replaybox._task_files.nodes import MAX_DEPTH

_HEADING = """\
# Tasks made from traces. Their graders say what happened there, which may have been wrong.
# A task gates once you have checked them and deleted its `draft` line.
"""
_DRAFTED = re.compile(r"^# as imported: (\w+)\n(- id: (.*)\n(?:  .*\n)*)", re.MULTILINE)
_NOT_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_DEEPEST_ARGUMENT = MAX_DEPTH - 10


def task_text(
    id: str, prompt: str, clock: datetime | None, calls: list[ImportedCall], *, failed: bool, own_world: bool
) -> str:
    writes = [call for call in calls if not call.rules.read_only]
    graders = _forbidding(writes) if failed else _expecting(writes)
    fields = [f"id: {_flow(id)}", "draft: true", f"prompt: {_flow(prompt)}"]
    fields += [f"clock: {_flow(clock.isoformat())}"] if clock else []
    fields += [f"world: {_flow(id)}"] if own_world else []
    fields += [f"metadata: {{trace: {_flow(id)}}}", "graders:" + "".join(f"\n    - {grader}" for grader in graders)]
    text = "- " + "\n  ".join(fields) + "\n"
    return f"# as imported: {digest(text)}\n{text}"


def _forbidding(writes: list[ImportedCall]) -> list[str]:
    made = dict.fromkeys(_pattern(call) for call in writes if not call.has_failed)
    return [f"never: {write}" for write in made] or ["not: {expected_writes: []}"]


def _expecting(writes: list[ImportedCall]) -> list[str]:
    """A write that the backend refused is allowed, since the trace made it, but is not asked for."""
    made = [_pattern(call) for call in writes if call.has_succeeded]
    tried = dict.fromkeys(_pattern(call) for call in writes if call.has_succeeded or call.answer)
    if tried.keys() <= set(made):
        return [f"expected_writes:{_items(made) or ' []'}"]
    expected = [f"expected_writes:\n        others: true\n        expected:{_items(made)}"] if made else []
    return [*expected, f"only_writes:{_items(tried)}"]


def _items(texts: Iterable[str]) -> str:
    return "".join(f"\n        - {text}" for text in texts)


class TaskFile:
    """The tasks.yaml that is imported into. Its text is kept as it is, comments and all."""

    def __init__(self, path: Path) -> None:
        self._text = read_text(path) if path.exists() else ""
        drafts = list(_DRAFTED.finditer(self._text))
        self.unedited = {json.loads(each[3]): each[0] for each in drafts if digest(each[2]) == each[1]}
        """By id, the text of each task that is as it was imported."""
        self.replacements: dict[str, str] = {}
        self._ends_in_draft = bool(drafts) and drafts[-1].end() == len(self._text)
        rest = _DRAFTED.sub(lambda found: "" if digest(found[2]) == found[1] else found[0], self._text)
        self.others = set(_ids_in(path)) - self.unedited.keys() if rest not in ("", _HEADING) else set[str]()
        """The ids of the other tasks, and of the traces that they came from."""

    def start(self, *, has_additions: bool) -> str:
        """The file's text, up to where new tasks go."""
        text = _DRAFTED.sub(lambda found: self.replacements.get(found[0], found[0]), self._text)
        if not text or not has_additions or self._ends_in_draft:
            return text or _HEADING
        # Whatever shape the file has, a list can follow it as a document of its own.
        return text.removesuffix("\n") + "\n---\n"


def _ids_in(path: Path) -> Iterator[str]:
    try:
        for task in task_nodes(path):
            fields = task.value if isinstance(task.value, dict) else {}
            about = fields["metadata"].value if "metadata" in fields else None
            nodes = fields.get("id"), about.get("trace") if isinstance(about, dict) else None
            yield from (node.text.strip() for node in nodes if node and node.text)
    except Problem as problem:
        raise SandboxError(f"{shown(path)}, line {problem.line}: {problem}") from None


def _pattern(call: ImportedCall) -> str:
    """It leaves out the arguments that may differ in another trial: those that are ignored, or secret."""
    arguments = Query(call.name, call.plain_args or {}, Rules(ignore=call.rules.ignore)).matched
    kept = {name: value for name, value in arguments.items() if MARK not in str(value) and _is_writable(value)}
    return f"{{tool: {_flow(call.name)}, args: {_flow(kept)}}}"


def _is_writable(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return depth < _DEEPEST_ARGUMENT and all(_is_writable(each, depth + 1) for each in inner)
    return not isinstance(value, float) or value == 0 or 1e-99 < abs(value) < 1e99


def _flow(value: Any) -> str:
    """JSON, spelled so that a task file's YAML reads it back as the same value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(str(name))}: {_flow(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, str):
        text = json.dumps(storable_text(value), ensure_ascii=False)
        return _NOT_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return re.sub(r"^(-?\d+)e", r"\1.0e", json.dumps(value))
