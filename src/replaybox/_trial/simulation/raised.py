"""Tell an error that a simulator raises as its answer from one that is a mistake in it."""

from collections.abc import Iterable
from opcode import opmap
from types import CodeType, TracebackType

from replaybox._trial.inputs.held import file_of
from replaybox._trial.inputs.source import is_users

type Place = tuple[tuple[CodeType, int], ...]


def is_raised_on_purpose(error: Exception, functions: Iterable[object]) -> bool:
    """Whether it comes from a `raise` statement in the user's code, or in the file of one of these functions.

    Any other library's `raise` is a complaint about how it was called, as when a table has no such column.
    """
    steps = _steps(error)
    if not steps or isinstance(error, AssertionError | NotImplementedError):
        return False
    code = steps[-1].tb_frame.f_code
    is_own = is_users(code.co_filename) or code.co_filename in map(file_of, filter(callable, functions))
    return is_own and code.co_code[steps[-1].tb_lasti] == opmap["RAISE_VARARGS"]


def place_of(error: Exception) -> Place:
    """The instructions of the user's code that led to it."""
    steps = ((step.tb_frame.f_code, step.tb_lasti) for step in _steps(error))
    return tuple((code, at) for code, at in steps if is_users(code.co_filename))


def _steps(error: Exception) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    return steps
