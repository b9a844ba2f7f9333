"""Say whom the running code works for: a trial's agent, the backend, or nobody.

Threads and child processes are given their caller in `spawning`.
"""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from replaybox._cassette.rules import Query
from replaybox._data.transcript import Call
from replaybox._errors import SandboxError
from replaybox._isolation.control import TrialControl

_UNCHANGED = nullcontext()


class SentRequest(NamedTuple):
    """An HTTP request of a real tool, and its response or exception."""

    method: str
    url: object
    body: object
    ending: object


@dataclass(slots=True)
class Attempts:
    """How a real tool's latest attempt to reach its backend has gone."""

    endings: list[object] = field(default_factory=list)
    """The responses and exceptions since it began. Requests that run side by side leave several."""
    failed_at: set[tuple[CodeType, int | None]] = field(default_factory=set)
    """The lines that failed, and with None the functions. To run one again is another attempt."""
    overcome: deque[BaseException] = field(default_factory=lambda: deque(maxlen=32))
    """The exceptions of earlier attempts."""
    earlier_responses: deque[object] = field(default_factory=lambda: deque(maxlen=64))
    requests: deque[SentRequest] = field(default_factory=lambda: deque(maxlen=512))
    """Those of all its attempts, in the order in which they ended."""

    def begin(self) -> None:
        self.overcome += [each for each in self.endings if isinstance(each, BaseException)]
        self.earlier_responses += [each for each in self.endings if not isinstance(each, BaseException)]
        self.endings, self.failed_at = [], set()


@dataclass(slots=True)
class LiveCall:
    """A real tool at work, and what it has been seen to do."""

    tool: str
    read_only: bool
    may_ask_model: bool = True
    """False if its answer is to be stored, and the user has not said that a model's may be part of it."""
    read_folder: bool = False
    """Whether it asked for `trial.dir`."""
    stubs: list[Query] = field(default_factory=list)
    """The stubbed writes that it called."""
    files_read: set[str] = field(default_factory=set)
    variables_read: set[str] = field(default_factory=set)
    """Those of the environment."""
    changed_values: set[str] = field(default_factory=set)
    """The names of the values that tools hold, and that it changed."""
    writes: list[Call] = field(default_factory=list)
    """All the writes that it called."""
    is_watched: bool = False
    """Whether it is a function that is running for a cassette's sake. Only then are the fields below kept."""
    attempts: Attempts = field(default_factory=Attempts)
    files: set[str] = field(default_factory=set)
    """The files that it wrote."""
    attributes: set[str] = field(default_factory=set)
    """The paths to those that it changed, in the objects that it holds."""


@dataclass(frozen=True, slots=True)
class Unintercepted:
    """Code whose calls simply go through: `setup`, `snapshot`, a real tool, or something that one of them started."""

    trial: TrialControl | None = None
    live_call: LiveCall | None = None
    grading: bool = False
    """A grader's own traffic passes too, but it may not call recorded tools: in replay they would run live."""
    bill: list[Any] | None = None
    """Where a grader's model requests are noted on their way, to be priced."""


@dataclass(frozen=True, slots=True)
class BareThread:
    """A thread that a trial started without a pool. It may serve several trials, so its calls belong to none."""

    trial: TrialControl


class Simulating(TrialControl):
    """Stands for a trial while a simulator runs, so that the guards stop it from reaching anything but its state."""


type Caller = TrialControl | Unintercepted | BareThread | None

caller: ContextVar[Caller] = ContextVar("replaybox_caller", default=None)
"""The trial itself while its agent runs."""


def recording_call() -> LiveCall | None:
    """The watched tool that the running code is part of, if there is one."""
    here = caller.get()
    return here.live_call if type(here) is Unintercepted and here.live_call and here.live_call.is_watched else None


def agents_trial(here: Caller) -> TrialControl | None:
    """The trial whose agent this is, or whose agent started this thread."""
    if isinstance(here, BareThread):
        return here.trial
    return None if isinstance(here, Unintercepted) else here


class holding[T]:
    """Give a context variable a value for a block that may be left in another context, where a token would fail."""

    __slots__ = ("_outer", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._outer = self._variable.get()
        self._variable.set(self._value)

    def __exit__(self, *exc_info: object) -> None:
        # A coroutine that is collected unfinished leaves in whichever context the collector runs in.
        if self._variable.get() is self._value:
            self._variable.set(self._outer)


def resumed_for(maker: Caller, tool: str) -> AbstractContextManager[None]:
    """Resume a tool's coroutine or generator for the trial that made it, whoever is driving it now.

    What no agent made belongs to whoever drives it, so that a trial never runs it live.
    """
    here = caller.get()
    if here is maker or (trial := agents_trial(maker)) is None:
        return _UNCHANGED
    if not trial.running:
        raise SandboxError(
            f"{tool} was called in a sandbox that has since closed, so it was not run. Await it, or read it to its "
            "end, inside the block."
        )
    # A live tool of the same trial holds the backend, which the trial would wait for.
    return _UNCHANGED if isinstance(here, Unintercepted) and here.trial is trial else holding(caller, maker)
