"""One call on its way through a trial, and the answerers' side of it."""

from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import msgspec

from replaybox._cassette.echoes.retelling import Unproven
from replaybox._cassette.entry import Entry
from replaybox._cassette.history import Key
from replaybox._cassette.lines import Answer, Given, value_in
from replaybox._cassette.rules import Query
from replaybox._data.transcript import Call, Source
from replaybox._errors import SandboxError
from replaybox._isolation.waiting import Waiter
from replaybox._trial.tool import Arguments, Invoke, Tool
from replaybox._values import Json, Unstorable, encode

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Reply(msgspec.Struct, gc=False):
    """An answerer's answer: where it came from, its stored form, and what the caller gets."""

    source: Source
    answer: Answer
    value: Any
    error: BaseException | None


type Deferred = Callable[[Waiter], Coroutine[Any, Any, Reply]]
"""Produces a reply that takes time, after the trial's lock has been released."""


class Answerer(Protocol):
    """A link in the chain that a mode builds."""

    def offer(self, call: ToolCall) -> Reply | Deferred | None:
        """Answer the call, stop the trial, or pass with None. It runs under the trial's lock, as calls arrive."""


class Held(NamedTuple):
    """What a call's tool could read besides its arguments, when the call arrived."""

    digests: dict[str, str]
    variables: dict[ContextVar[Any], Any]
    files: dict[str, tuple[Path, str, bytes | None]]
    """The path, digest and content of each file that the agent had written."""
    environment: dict[str, str | None]
    """The variables that the agent had set."""


class ToolCall:
    """A call of a function, an endpoint or an MCP tool. It alone writes its `record`."""

    __slots__ = (
        "after",
        "arguments",
        "awaited",
        "differing",
        "entry",
        "held",
        "invoke",
        "key",
        "loop",
        "matched",
        "not_simulated",
        "query",
        "record",
        "step",
        "tool",
        "unproven",
    )

    query: Query
    key: Key
    after: Step | None
    """The trial's latest step when the call arrived."""
    loop: AbstractEventLoop | None

    def __init__(self, tool: Tool, arguments: Arguments, encoded: dict[str, Json], invoke: Invoke, awaited: bool):
        self.tool = tool
        self.arguments = arguments
        self.invoke = invoke
        self.awaited = awaited
        is_write = tool.is_write(arguments) if tool.rules.computed else not tool.rules.read_only
        self.record = Call(tool.name, encoded, "miss", is_write)
        """What the transcript holds of it."""
        self.entry: Entry | None = None
        """The cassette line that answered it, if one did."""
        self.unproven: tuple[Entry, Unproven] | None = None
        """The line that would answer it, had the recordings shown what its ignored values change."""
        self.not_simulated = ""
        """Why its tool's simulator did not answer it."""
        self.held: Held | None = None
        """Kept only while recording."""
        self.matched: Given | None = None
        """The values of the recorded variant that it is."""
        self.differing: Given | None = None
        """The values that tell it from the recorded calls with the same arguments."""
        self.step: Step | None = None
        """Set for a write, and for a read whose answer changed."""

    def begin(self, source: Source) -> None:
        """Note who is at work on it, in case the trial ends first."""
        self.record.source = source

    def finish(self, reply: Reply) -> Any:
        """Note the reply, and return or raise it."""
        self.record.source, self.record.answer = reply.source, reply.answer
        if reply.error is not None:
            raise reply.error
        return reply.value


class Step(msgspec.Struct, eq=False):
    """A link in a trial's history: a write, or a read whose answer changed."""

    parent: Step | None
    call: ToolCall
    snapshot_key: Key
    repeat: int = 0
    id: str = ""
    """Its name in the cassette, once something has been recorded after it."""


def encode_arguments(tool: Tool, arguments: Arguments) -> dict[str, Json]:
    if tool.hidden:
        arguments = {name: value for name, value in arguments.items() if name not in tool.hidden}
    try:
        encoded: dict[str, Json] = encode(arguments)
    except Unstorable:
        encoded = {}
        for name, value in arguments.items():
            try:
                encoded |= encode({name: value})
            except Unstorable as error:
                if name not in tool.rules.ignore and not tool.may_omit(name, value):
                    raise SandboxError(
                        f"Tool {tool.name}: the argument `{name}` cannot be stored. If the answer does not depend on "
                        f'it, add ignore=["{name}"]. {error}'
                    ) from None
    return encoded


def open_answer(answer: Answer) -> tuple[Any, BaseException | None]:
    """A new copy of the value that the caller gets, or of the exception."""
    result = value_in(answer.result) if answer.result else None
    error = value_in(answer.error) if answer.error else None
    if not (error is None or isinstance(error, BaseException)):
        raise SandboxError(f"its `error` is {error!r}, which is not an exception")
    if not answer.yields:
        return result, error
    return stream(value_in(answer.yields), result, error, answer.awaited), None


def stream(items: list[Any], result: Any, error: BaseException | None, awaited: bool) -> Any:
    """A generator that gives again what another one gave."""

    def generate() -> Generator[Any, None, Any]:
        yield from items
        if error is not None:
            raise error
        return result

    async def agenerate() -> AsyncIterator[Any]:
        for item in generate():
            yield item

    return agenerate() if awaited else generate()
