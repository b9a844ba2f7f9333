"""One call on its way through a trial."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING, Any

from replaybox._cassette.codec import Json, Unstorable, encode
from replaybox._cassette.lines import Answer, value_in
from replaybox._errors import SandboxError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from replaybox._cassette.history import Key
    from replaybox._cassette.index import Entry
    from replaybox._cassette.rules import Query
    from replaybox._sandbox.tool import Arguments, Invoke, Tool
    from replaybox._sandbox.transcript import Call


class Request:
    __slots__ = (
        "after",
        "arguments",
        "awaited",
        "call",
        "entry",
        "invoke",
        "key",
        "loop",
        "query",
        "read_folder",
        "step",
        "stubs",
        "tool",
    )

    call: Call
    query: Query
    key: Key
    after: Step | None
    """The trial's latest step when the call arrived."""
    loop: AbstractEventLoop | None

    def __init__(self, tool: Tool, arguments: Arguments, invoke: Invoke, awaited: bool) -> None:
        self.tool = tool
        self.arguments = arguments
        self.invoke = invoke
        self.awaited = awaited
        self.entry: Entry | None = None
        self.step: Step | None = None
        """Set for a write, and for a read whose answer changed."""
        self.read_folder = False
        """Whether the live tool asked for `trial.dir`."""
        self.stubs: tuple[Query, ...] = ()
        """The stubbed writes that the live tool called."""


class Step:
    """A link in a trial's history."""

    __slots__ = ("applied", "id", "parent", "repeat", "request", "snapshot_key")

    def __init__(self, parent: Step | None, request: Request, snapshot_key: Key, repeat: int = 0) -> None:
        self.snapshot_key = snapshot_key
        self.repeat = repeat
        self.parent = parent
        self.request = request
        self.id = ""
        """Its name in the cassette, once something has been recorded after it."""
        self.applied = False
        """Whether the backend has seen it."""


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
