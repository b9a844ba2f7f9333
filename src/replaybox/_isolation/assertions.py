"""Tell a test's look at the backend from an agent's use of it."""

import ast
import linecache
import traceback
from contextlib import suppress
from functools import lru_cache

_DEEPEST = 2
"""An assertion may call one helper. One that is further out is about the agent's whole work."""


def is_asserting() -> bool:
    """Whether the running code serves an `assert`, which fails by itself if replay has left the backend otherwise."""
    frames_left = _DEEPEST + 1
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("replaybox."):
            continue
        if not (frames_left := frames_left - 1):
            break
        if any(isinstance(each, ast.Assert) for each in statements_around(frame.f_code.co_filename, line)):
            return True
    return False


@lru_cache(maxsize=1024)
def statements_around(file: str, line: int) -> list[ast.stmt]:
    """Those that include a line, outermost first."""
    with suppress(SyntaxError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        return [each for each in nodes if isinstance(each, ast.stmt) and each.lineno <= line <= (each.end_lineno or 0)]
    return []
