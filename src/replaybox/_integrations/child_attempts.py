"""Note a child process of a real tool that could not reach its backend. `_trial/backend/attempts` judges the notes.

A program that fails has usually given its answer, as a test runner has. Only the system's own words for a failed
connection, or an exit code that is documented as one, make it an outage.
"""

import errno
import os
import re
from collections.abc import Callable
from pathlib import PurePath
from subprocess import Popen
from typing import Any

from replaybox._isolation import patches
from replaybox._isolation.callers import recording_call
from replaybox._isolation.patches import Patch
from replaybox._trial.backend.refusals import Outage

_ERRORS = (errno.ECONNREFUSED, errno.ECONNRESET, errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH)
_FAILED_CONNECTION = re.compile("|".join([*map(os.strerror, _ERRORS), "database is locked"]), re.IGNORECASE)
_EXIT_CODES = {"curl": (5, 6, 7, 28, 52, 55, 56), "wget": (4,)}
"""Of programs that are often told to print nothing."""
_LAST_LINES = 3


class ChildFailure(Outage):
    """A child process that failed to connect. It stands until a later child succeeds, or the tool tries otherwise."""


def install() -> None:
    patches.register("subprocess", lambda _: [Patch(Popen, "communicate", _communicate), Patch(Popen, "wait", _wait)])


def _communicate(original: Callable[..., Any], child: Popen[Any], /, *args: Any, **kwargs: Any) -> Any:
    output = original(child, *args, **kwargs)
    if child.returncode and (seen := recording_call()) and (errors := output[1]):
        text = errors if isinstance(errors, str) else errors.decode(errors="replace")
        if found := _FAILED_CONNECTION.search("\n".join(text.strip().splitlines()[-_LAST_LINES:])):
            seen.attempts.endings.append(ChildFailure(f"{_program(child)}: {found[0]}"))
    return output


def _wait(original: Callable[..., Any], child: Popen[Any], /, *args: Any, **kwargs: Any) -> Any:
    code = original(child, *args, **kwargs)
    if seen := recording_call():
        attempts = seen.attempts
        if code == 0:
            attempts.endings = [each for each in attempts.endings if not isinstance(each, ChildFailure)]
        elif code in _EXIT_CODES.get(program := _program(child), ()):
            attempts.endings.append(ChildFailure(f"{program} could not reach its server, and exited with {code}"))
    return code


def _program(child: Popen[Any]) -> str:
    args = child.args
    words = os.fsdecode(args).split() if isinstance(args, str | bytes | os.PathLike) else list(args)
    return PurePath(os.fsdecode(words[0])).stem if words else ""
