"""What a tool did when it ran: its result or its error, and all that a generator yielded."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from replaybox._cassette.lines import Answer, to_json
from replaybox._data.transcript import Source
from replaybox._errors import SandboxError
from replaybox._trial.tool_call import Reply, stream
from replaybox._values import Json, decode, describe, encode
from replaybox._values.forms import MAX_SIZE

MAX_YIELDS = 1_000_000


class ToolResult(NamedTuple):
    """What a real tool did."""

    result: Any = None
    error: Exception | None = None
    yields: list[Any] | None = None
    awaited: bool = False
    excess: str = ""
    """The limit at which a generator was cut short."""

    def data(self, encode: Callable[[Any], Json]) -> dict[str, Json]:
        data = {} if self.yields is None else {"yields": encode(self.yields)}
        if self.error is not None:
            data["error"] = encode(self.error)
        elif self.yields is None or self.result is not None:
            data["result"] = encode(self.result)
        return data

    def reply(self, source: Source) -> Reply:
        """For a call that is not stored: the caller gets the tool's own objects."""
        answer = Answer.of(self.data(describe), awaited=self.awaited)
        if self.yields is None:
            return Reply(source, answer, self.result, self.error)
        return Reply(source, answer, stream(self.yields, self.result, self.error, self.awaited), None)


def drain(generator: Iterator[Any]) -> ToolResult:
    yielded = _Yields()
    try:
        while not yielded.excess:
            yielded.keep(next(generator))
    except StopIteration as end:
        return ToolResult(end.value, yields=yielded.items)
    except Exception as error:
        return ToolResult(error=error, yields=yielded.items)
    return ToolResult(yields=yielded.items, excess=yielded.excess)


async def drain_async(generator: AsyncIterator[Any]) -> ToolResult:
    yielded = _Yields()
    try:
        async for item in generator:
            yielded.keep(item)
            if yielded.excess:
                break
    except Exception as error:
        return ToolResult(error=error, yields=yielded.items, awaited=True)
    return ToolResult(yields=yielded.items, awaited=True, excess=yielded.excess)


class _Yields:
    """What a generator has yielded so far, and how large that is when stored."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._size = 0

    @property
    def excess(self) -> str:
        """The limit that it has passed, if it has."""
        if len(self.items) > MAX_YIELDS:
            return f"{MAX_YIELDS:,} items"
        return f"{MAX_SIZE // 1_000_000} MB" if self._size > MAX_SIZE else ""

    def keep(self, item: Any) -> None:
        """Add a copy, since a generator may yield one object again and again, changing it in between."""
        with suppress(SandboxError):
            self._size += len(to_json(data := encode(item)))
            item = decode(data)
        self.items.append(item)
