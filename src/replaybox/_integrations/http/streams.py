"""Record and replay a body in the parts that the agent reads, so that a stream need not end.

The request's line holds only the head, and a name for its stream. Each part is then a quiet read of its own, known by
that name and by all that came before it. Like any read it sees the trial's writes, so an event that a write caused is
served only after that write, and reading further than any recording did is a miss.
"""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from functools import partial
from hashlib import blake2b
from math import inf
from typing import Any

from replaybox._data.options import ToolOptions
from replaybox._integrations.http import bodies
from replaybox._integrations.http.bodies import Fields
from replaybox._integrations.http.incoming import Feed
from replaybox._integrations.http.messages import Response, Stream, header
from replaybox._isolation.patches import Patch
from replaybox._isolation.waiting import BLOCKING, Waiter, run_blocking
from replaybox._trial.backend.refusals import Outage
from replaybox._trial.running_trial import RunningTrial
from replaybox._trial.tool import STREAM_PART, Tool

GRACE = 0.2
"""A body that ends within these seconds is stored whole."""
_PATIENCE = 5
"""The seconds for which a stream that is opened again may take to repeat a part."""
_LARGEST_PART = 1 << 20
_PART = Tool(STREAM_PART, ToolOptions(read_only=True), quiet=True, register=False)
_EVENTS = re.compile(r"text/event-stream", re.IGNORECASE)
_LINES = re.compile(r"application/(x-)?(ndjson|jsonl|json-seq|stream\+json)", re.IGNORECASE)
_MEDIA = re.compile(r"application/octet-stream|audio/|video/|multipart/x-mixed-replace", re.IGNORECASE)
_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")

is_asked_for: ContextVar[bool] = ContextVar("replaybox_asked_for_a_stream", default=False)
"""Whether the request under way was made with `stream=True`."""


def note_if_asked_for(send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("stream"):
        return send(*args, **kwargs)
    with is_asked_for.set(True):
        return send(*args, **kwargs)


def note_if_asked_for_async(send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    async def noting() -> Any:
        with is_asked_for.set(True):
            return await send(*args, **kwargs)

    return noting() if kwargs.get("stream") else send(*args, **kwargs)


def requests_patches(adapters: Any) -> Iterator[Patch]:
    yield Patch(adapters.HTTPAdapter, "send", note_if_asked_for)


def looks_endless(head: Response) -> bool:
    """For clients that do not say whether they will read the body as it comes."""
    kind = header(head.headers, "content-type")
    is_open_ended = _MEDIA.match(kind) and not header(head.headers, "content-length")
    return bool(_EVENTS.match(kind) or _LINES.match(kind) or is_open_ended)


class LiveBody:
    """Cuts a live body into parts: an event or a line each where it has them, and otherwise what has arrived."""

    def __init__(self, feed: Feed, check: Callable[[], None]) -> None:
        self.feed = feed
        self.head = feed.head_for_parts()
        self.parts: list[bytes] = []
        """What has been taken, if it is being recorded."""
        self._check = check
        kind = header(self.head.headers, "content-type")
        self._separator = _EVENT_END if _EVENTS.match(kind) else re.compile(rb"\n") if _LINES.match(kind) else None

    async def wait_for_part(self, wait: Waiter, seconds: float = inf) -> None:
        feed = self.feed
        await feed.until(lambda: feed.received, seconds, wait, self._check)
        # A secret that is cut in two would not be found, so the rest of its line gets a moment to come.
        await feed.until(lambda: self._whole_lines(feed.received), GRACE, wait, self._check)

    async def next_part(self, wait: Waiter) -> bytes:
        """Empty at the end."""
        await self.wait_for_part(wait)
        return self._take(lambda data: self._whole_lines(data) or _LARGEST_PART)

    async def part_like(self, earlier: bytes, wait: Waiter) -> bytes:
        """As much as an earlier part had. Text is counted in lines, since a placeholder has another length."""
        lines = earlier.count(b"\n") if earlier.endswith(b"\n") else 0
        shape = re.compile(rb"(?:[^\n]*+\n){%d}" % lines if lines else rb"(?s).{%d}" % (len(earlier) or 1))
        await self.feed.until(lambda: shape.match(self.feed.received), _PATIENCE, wait, self._check)
        return self._take(lambda data: found.end() if (found := shape.match(data)) else len(data))

    def _whole_lines(self, data: bytearray) -> int:
        if self._separator:
            return found.end() if (found := self._separator.search(data)) else 0
        return data.rfind(b"\n", 0, _LARGEST_PART) + 1 or (_LARGEST_PART if len(data) >= _LARGEST_PART else 0)

    def _take(self, size_of: Callable[[bytearray], int]) -> bytes:
        if not (part := self.feed.take(size_of)) and self.feed.error:
            raise self.feed.error
        return part


class UnrecordedStream:
    """The body that the agent reads where nothing is stored."""

    def __init__(self, live: LiveBody) -> None:
        self._live = live

    async def read(self, wait: Waiter) -> bytes:
        return await self._live.next_part(wait)

    def close(self) -> None:
        self._live.feed.close()


class RecordedStream:
    """The body that the agent reads from the cassette, and from the server where the cassette ends."""

    def __init__(
        self,
        trial: RunningTrial,
        label: str,
        name: str,
        reopen: Callable[[Waiter], Awaitable[object]],
        on_part: Callable[[Fields], None],
    ) -> None:
        self.live: LiveBody | None = None
        """Set whenever the request is really sent."""
        self._trial = trial
        self._label = label
        self._name = name
        self._reopen = reopen
        self._on_part = on_part
        self._served: list[bytes] = []
        self._digest = blake2b(digest_size=8)

    async def read(self, wait: Waiter) -> bytes:
        """The next part, which is empty at the end."""
        if self._served and not self._served[-1]:
            return b""
        number = len(self._served)
        if self.live and len(self.live.parts) == number:
            # Not inside the call, where it would hold up the very write that causes the next event.
            await self.live.wait_for_part(wait)
        arguments = {"stream": self._name, "part": number + 1, "after": self._digest.hexdigest()}
        fetch = partial(self._fetch, number, wait)
        if wait.blocks:
            answer = self._trial.call(_PART, arguments, lambda _: run_blocking(fetch()))
        else:
            answer = await self._trial.acall(_PART, arguments, lambda _: fetch())
        self._on_part(answer)
        self._served.append(part := bodies.write_body(answer))
        self._digest.update(part)
        return part

    def close(self) -> None:
        if self.live:
            self.live.feed.close()

    async def _fetch(self, number: int, wait: Waiter) -> Fields:
        """A part from the server. A stream that was opened again must first repeat what the agent has read."""
        if self.live is None or (self.live.feed.is_closed and len(self.live.parts) <= number):
            await self._reopen(wait)
        assert self.live
        parts, served = self.live.parts, self._served
        try:
            while (count := len(parts)) <= number:
                is_repeat = count < len(served)
                parts.append(
                    await (self.live.part_like(served[count], wait) if is_repeat else self.live.next_part(wait))
                )
        except Exception as error:
            if error is not self.live.feed.error:
                raise
            raise Outage(f"{self._label} broke off: {type(error).__name__}: {error}") from error
        if number == len(served):
            self._require_same_start(parts)
        return _described(parts[number])

    def _require_same_start(self, parts: list[bytes]) -> None:
        conceal = self._trial.secrets.conceal
        for number, served in enumerate(self._served):
            if parts[number] != served and bodies.write_body(conceal(_described(parts[number]))) != served:
                problem = f"differs from its recording in part {number + 1}, so it cannot be continued"
                self._trial.stop("drift", f"the stream of {self._label} {problem}. Record the task again.")
            parts[number] = served


def _described(part: bytes) -> Fields:
    return bodies.read_bytes(part) if part else {"end": True}


def read_blocking(stream: Stream) -> Iterator[bytes]:
    while part := run_blocking(stream.read(BLOCKING)):
        yield part
