"""The exceptions that every layer shares, and the words that their advice is built from."""

from contextvars import ContextVar
from typing import NamedTuple


class HowTo(NamedTuple):
    """The options that a message advises, as the user would type them. pytest has its own."""

    record: str = 'mode="record"'
    record_first: str = '`sandbox record SUITE`, or with mode="record"'
    record_again: str = "--fresh"


how_to: ContextVar[HowTo] = ContextVar("replaybox_how_to", default=HowTo())  # noqa: B039


class SandboxError(Exception):
    """The base of replaybox's errors. The message names the cause and the fix."""

    __module__ = "replaybox"


class CassetteMiss(SandboxError):
    """The cassette had no true answer for a call, so the trial was stopped."""

    __module__ = "replaybox"

    def __init__(self, message: str, cause: str = "miss") -> None:
        super().__init__(message)
        self.cause = cause
        """`miss`, or while recording also `drift` or `outage`."""


class TrialStopped(BaseException):
    """Unwinds the agent of a stopped trial.

    Not an `Exception`, because frameworks hand those to the model and carry on. The reason stays on the trial,
    so catching this changes nothing.
    """


class UserCodeError(SandboxError):
    """The user's own code raised. It is the `__cause__`, and the only kind of traceback that the command prints."""


class Problem(Exception):
    """Something wrong at a line of the file that is being read."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line
