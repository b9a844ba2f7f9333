"""Keep replaybox's own errors from counting against the agent. They end the run, even if the agent catches them."""

import dis
from collections.abc import Callable
from traceback import walk_tb
from types import TracebackType
from typing import Any

from replaybox._errors import SandboxError
from replaybox._isolation.callers import agents_trial, caller
from replaybox._isolation.control import TrialControl
from replaybox._isolation.versions import TestedRange, untested_in_use
from replaybox._values.forms import when_unusable

MISFITS = (AttributeError, ImportError, LookupError, NameError, TypeError)
"""What code raises when a library is not as it expects."""

# The other modules read the agent's own arguments, and fail on bad ones as the function that they wrap would.
_OWN_WORK = (
    *(f"replaybox._integrations.{name}" for name in ("frameworks", "http", "llm", "mcp")),
    *(f"replaybox._trial.{name}" for name in ("answering", "backend", "cursor", "misses", "running_trial")),
    "replaybox._cassette",
    "replaybox._redaction",
)
_READS_ARGUMENTS = "replaybox._integrations.http.clients.vcr_stubs"
# An error that is raised on purpose is a replayed or imitated one. A call with `*args` hands on the agent's own.
_ON_PURPOSE = {dis.opmap[name] for name in ("RAISE_VARARGS", "RERAISE", "CALL_FUNCTION_EX")}


def is_ours(error: BaseException) -> bool:
    """Whether the error began, by accident, in a hook."""
    last: TracebackType | None = error.__traceback__
    if last is None or not isinstance(error, MISFITS):
        return False
    while last.tb_next:
        last = last.tb_next
    module = str(last.tb_frame.f_globals.get("__name__"))
    is_on_purpose = last.tb_frame.f_code.co_code[last.tb_lasti] in _ON_PURPOSE
    return module.startswith(_OWN_WORK) and module != _READS_ARGUMENTS and not is_on_purpose


def stop_if_ours(error: BaseException) -> None:
    if is_ours(error):
        _stop(explained(error))


def own_work[Result](work: Callable[..., Result], /, *args: Any) -> Result:
    """Call something that runs no code of the user's, so that a library's error inside it is also ours."""
    try:
        return work(*args)
    except MISFITS as error:
        _stop(explained(error))
        raise


def explained(error: BaseException) -> SandboxError:
    frame, line = list(walk_tb(error.__traceback__))[-1]
    where = f"{frame.f_globals.get('__name__')}, line {line}"
    fix = "\n".join(tested.advice() for tested in untested_in_use()) or "Please report it as a bug in replaybox."
    failure = SandboxError(
        f"replaybox failed in its own code, which is no verdict on the agent: {type(error).__name__}: {error} "
        f"({where}).\n{fix}"
    )
    failure.__cause__ = error
    return failure


def cannot_sandbox(tested: TestedRange, error: BaseException) -> SandboxError:
    problem = f"This release of {tested.distribution} cannot be sandboxed ({type(error).__name__}: {error})."
    return SandboxError(f"{problem} {tested.advice()}")


def refuse(tested: TestedRange, error: BaseException, original: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Stands before each function of a library that could not be patched. A real tool may still use the library."""
    if _running_trial():
        _stop(cannot_sandbox(tested, error))
    return original(*args, **named)


def _running_trial() -> TrialControl | None:
    trial = agents_trial(caller.get())
    return trial if trial and trial.running else None


def _stop(failure: SandboxError) -> None:
    if trial := _running_trial():
        trial.fail(failure)


when_unusable.append(_stop)
