"""Note what produced a run, so that a comparison can say what else changed."""

from __future__ import annotations

import functools
import hashlib
import inspect
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType

from replaybox._evaluation.grading import grader_name
from replaybox._sandbox.task import Grader, Task


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update((part.encode(errors="replace") if isinstance(part, str) else part) + b"\0")
    return hasher.hexdigest()[:12]


def provenance(root: Path, tasks: Sequence[Task]) -> dict[str, str]:
    found = {"graders": graders_digest(tasks), "prompt": digest(*(str(task.prompt) for task in tasks))}
    return found | ({"commit": commit} if (commit := _commit(root)) else {})


def graders_digest(tasks: Sequence[Task]) -> str:
    return digest(*(f"{grader_name(grader)} {_source(grader)}" for task in tasks for grader in task.graders))


def cassettes_digest(paths: Iterable[Path]) -> str:
    return digest(*(digest(path.read_bytes().replace(b"\r\n", b"\n")) for path in paths if path.is_file()))


def _source(grader: Grader) -> str:
    code = getattr(getattr(grader, "func", grader), "__code__", None)
    return _source_of(code) if code else ""


@functools.cache
def _source_of(code: CodeType) -> str:
    # Text rather than bytecode, which differs from one Python to the next.
    try:
        return inspect.getsource(code)
    except OSError:
        return ""


def _commit(root: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        if any((folder / ".git").exists() for folder in (root, *root.parents)):
            command = ["git", "rev-parse", "--short=12", "HEAD"]
            return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    return None
