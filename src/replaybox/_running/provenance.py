"""Note what produced a run, so that a comparison can say what else changed."""

import functools
import linecache
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType

from replaybox._data.task import Task
from replaybox._files import digest
from replaybox._running.grading import OUR_CODE, grader_name

_DEEPEST = 5


def provenance(root: Path, tasks: Sequence[Task]) -> dict[str, str]:
    found = {"graders": graders_digest(tasks), "prompt": digest(*(str(task.prompt) for task in tasks))}
    return found | ({"commit": commit} if (commit := _commit(root)) else {})


def graders_digest(tasks: Sequence[Task]) -> str:
    return digest(*(f"{grader_name(grader)} {_definition(grader)}" for task in tasks for grader in task.graders))


def cassettes_digest(paths: Iterable[Path]) -> str:
    return digest(*(digest(path.read_bytes().replace(b"\r\n", b"\n")) for path in paths if path.is_file()))


def _definition(part: object, depth: int = 0) -> str:
    """A grader's source, with the constants and functions that it closes over: a rubric, an expected value."""
    if isinstance(part, str | int | float):
        return repr(part)
    if isinstance(part, functools.partial):
        source, held = "", [part.func, *part.args, *part.keywords.values()]
    elif isinstance(part, FunctionType):
        source, held = _source_of(part.__code__), list(part.__defaults__ or ())
        with suppress(ValueError):  # A cell raises if its variable is not yet assigned.
            held += [cell.cell_contents for cell in part.__closure__ or ()]
    elif isinstance(part, MethodType):
        source, held = "", [part.__func__]
    else:
        source, held = "", list(part) if isinstance(part, tuple) else []
    return source + "".join(_definition(each, depth + 1) for each in held if depth < _DEEPEST)


@functools.cache
def _source_of(code: CodeType) -> str:
    # The text is used because bytecode differs from one Python to the next.
    if code.co_filename.startswith(OUR_CODE):
        return ""
    last = max(end or 0 for _, end, _, _ in code.co_positions())
    return "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last])


def _commit(root: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        if any((folder / ".git").exists() for folder in (root, *root.parents)):
            command = ["git", "rev-parse", "--short=12", "HEAD"]
            return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    return None
