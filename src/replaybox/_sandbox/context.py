"""Say whom the running code works for: a trial's agent, the backend, or nobody.

Threads and child processes are given their place in `spawning`.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replaybox._sandbox.request import Request
    from replaybox._sandbox.world import World


@dataclass(frozen=True, slots=True)
class Backstage:
    """Inside `setup`, `snapshot` or a live tool, or something that one of them started: nothing is intercepted."""

    world: World | None = None
    request: Request | None = None
    """The call that a live tool is answering."""
    grading: bool = False
    """A grader's own traffic passes too, but it may not call recorded tools: in replay they would run live."""


@dataclass(frozen=True, slots=True)
class Stray:
    """A bare thread that a trial started. It may serve several trials, so its calls belong to none."""

    world: World


place: ContextVar[World | Backstage | Stray | None] = ContextVar("replaybox_place", default=None)
