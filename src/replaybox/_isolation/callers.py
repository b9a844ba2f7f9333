"""Say whom the running code works for: a trial's agent, the backend, or nobody.

Threads and child processes are given their caller in `spawning`.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field

from replaybox._cassette.rules import Query
from replaybox._isolation.control import TrialControl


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


@dataclass(frozen=True, slots=True)
class Unintercepted:
    """Code whose calls simply go through: `setup`, `snapshot`, a real tool, or something that one of them started."""

    trial: TrialControl | None = None
    live_call: LiveCall | None = None
    grading: bool = False
    """A grader's own traffic passes too, but it may not call recorded tools: in replay they would run live."""


@dataclass(frozen=True, slots=True)
class BareThread:
    """A thread that a trial started without a pool. It may serve several trials, so its calls belong to none."""

    trial: TrialControl


type Caller = TrialControl | Unintercepted | BareThread | None

caller: ContextVar[Caller] = ContextVar("replaybox_caller", default=None)
"""The trial itself while its agent runs."""
