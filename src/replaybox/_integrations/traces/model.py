"""What every format is read into."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from replaybox._integrations.http.messages import Request, Response


class Span(msgspec.Struct):
    """A span, or a Langfuse observation under OpenTelemetry's names. Times are nanoseconds since 1970."""

    trace: str
    id: str
    parent: str
    name: str
    start: int
    end: int
    """0 if it never ended."""
    attributes: dict[str, Any]
    failed: bool = False
    status: str = ""


class Content(NamedTuple):
    """What a tool returned."""

    value: Any
    """The likeliest reading."""
    text: str = ""
    """As the trace has it, if that is text. `42` may have been a number or a string."""


class Failure(NamedTuple):
    """What a tool raised."""

    type: str
    """Empty if the trace does not say."""
    message: str


@dataclass
class TracedCall:
    """One call of a tool. It has a `result`, a `failure`, or a `gap` that says why it has neither."""

    tool: str
    place: str
    """Names it in its file, such as `span 51b2c3`."""
    arguments: dict[str, Any] | None = None
    positional: list[Any] = field(default_factory=list)
    """Those that come before `arguments`, and whose names only the tool's signature can give."""
    result: Content | None = None
    failure: Failure | None = None
    gap: str = ""
    inner: list[TracedCall] = field(default_factory=list)
    asks_model: bool = False
    has_span: bool = True
    """False if only the model's messages tell of it, though other calls have spans. It may have been refused."""
    start: int = 0
    end: int = 0
    turn: tuple[int, int] | None = None
    """Which of the model's replies asked for it, and its position in that reply."""


class TracedRequest(NamedTuple):
    """One HTTP request that is no model's."""

    place: str
    request: Request
    response: Response | None


@dataclass
class Trace:
    """One run of an agent."""

    id: str
    file: str
    prompt: str | None
    time: datetime | None
    calls: list[TracedCall] = field(default_factory=list)
    requests: list[TracedRequest] = field(default_factory=list)
    later_prompts: int = 0
    """How many more times the user spoke."""
