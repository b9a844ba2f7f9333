"""One trial's stay on the live backend: take it, run the user's code on it, and give it back."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from replaybox._cassette.codec import Json, decode, encode
from replaybox._errors import SandboxError, UserCodeError
from replaybox._sandbox.backend import Turn, Unavailable
from replaybox._sandbox.context import Backstage, place
from replaybox._sandbox.outage import causes, outage_in
from replaybox._sandbox.request import Request, stream
from replaybox._sandbox.stopwatch import now
from replaybox._sandbox.tool import Arguments
from replaybox._sandbox.waiting import Waiter

if TYPE_CHECKING:
    from replaybox._sandbox.world import World

MAX_YIELDS = 1_000_000


class Reply(NamedTuple):
    """What a real tool did."""

    result: Any = None
    error: Exception | None = None
    yields: list[Any] | None = None
    awaited: bool = False

    def data(self, encode: Callable[[Any], Json]) -> dict[str, Json]:
        data = {} if self.yields is None else {"yields": encode(self.yields)}
        if self.error is not None:
            data["error"] = encode(self.error)
        elif self.yields is None or self.result is not None:
            data["result"] = encode(self.result)
        return data

    def opened(self) -> tuple[Any, BaseException | None]:
        if self.yields is None:
            return self.result, self.error
        return stream(self.yields, self.result, self.error, self.awaited), None


class Visit:
    def __init__(self, world: World) -> None:
        self._world = world
        self._backend = world.stage.backend
        self._turn: Turn | None = None
        self._running = 0
        self._latest_start = 0.0
        self._leaving = False
        self._mutex = threading.Lock()

    @property
    def holds_backend(self) -> bool:
        return self._turn is not None

    @property
    def is_busy(self) -> bool:
        return self._running > 0

    def seconds_unanswered(self) -> float:
        """How long the backend has been working on the latest call."""
        return now() - self._latest_start if self._running else 0

    async def take(self, wait: Waiter) -> None:
        if self._turn is not None:
            return
        world, turn = self._world, Turn(self._world.thread)
        if self._backend is not None:
            try:
                with world.waiting():
                    await self._backend.take(turn, wait, world.check)
            except Unavailable as why:
                world.stop("outage", f"the backend cannot be had: {why}")
        with self._mutex:
            self._turn = turn
        if self._leaving:
            self.leave()
            world.check()

    def give_back(self) -> None:
        with self._mutex:
            turn, self._turn = self._turn, None
        if turn is not None and self._backend is not None:
            self._backend.release(turn)

    def leave(self) -> None:
        """Give the backend back for good, once no call is left that could change it under the next trial."""
        with self._mutex:
            self._leaving = True
            if self._running and self._turn:
                self._turn.abandoned_at = now()
                return
        self.give_back()

    async def setup(self, wait: Waiter) -> None:
        if self._world.stage.setup:
            await self._run_hook("setup", self._world.stage.setup, wait)

    async def snapshot(self, wait: Waiter) -> dict[str, Any]:
        assert self._world.stage.snapshot
        state = await self._run_hook("snapshot", self._world.stage.snapshot, wait)
        if not isinstance(state, Mapping):
            self._world.fail(SandboxError(f"`snapshot` must return a mapping, not {type(state).__name__}."))
        return dict(state)

    async def perform(self, request: Request, arguments: Arguments, wait: Waiter) -> Reply:
        """Run the real tool. A generator is run to its end, since its effects belong to this call."""
        handled = sys.exception()
        with self._backstage(request):
            try:
                result = request.invoke(arguments)
                if request.awaited:
                    result = await wait.settle(result, request.loop)
                if inspect.isasyncgen(result):
                    reply: Reply = await wait.settle(_drain_async(result), request.loop)
                else:
                    reply = _drain(result) if inspect.isgenerator(result) else Reply(result)
            except Exception as error:
                reply = Reply(error=error)
        if reply.error:
            _detach(reply.error, handled)
        elif type(reply.result) is str:
            self._world.secrets.note_bare_answer(request.tool.name, reply.result)
        if reply.yields is not None and len(reply.yields) > MAX_YIELDS:
            problem = f"yields more than {MAX_YIELDS:,} items, and a recorded generator is run to its end"
            self._world.fail(SandboxError(f"Tool {request.tool.name} {problem}. Return a page at a time."))
        if inspect.iscoroutine(reply.result):
            reply.result.close()
            fix = "Put `tool` on an `async def` that awaits it, below any other decorator."
            self._world.fail(SandboxError(f"Tool {request.tool.name} is sync, but returns a coroutine. {fix}"))
        return reply

    async def _run_hook(self, name: str, hook: Callable[[], Any | Awaitable[Any]], wait: Waiter) -> Any:
        world, handled = self._world, sys.exception()
        try:
            with self._backstage(None):
                return await wait.settle(hook(), world.loop or "backend")
        except (Exception, SystemExit) as error:
            _detach(error, handled)
            if outage := outage_in(error):
                world.stop("outage", f"`{name}` could not reach the backend ({outage})")
            fault = UserCodeError(f"`{name}` raised {type(error).__name__}: {error}")
            fault.__cause__ = error
            world.fail(fault)

    @contextmanager
    def _backstage(self, request: Request | None) -> Iterator[None]:
        with self._mutex:
            self._running += 1
            self._latest_start = now()
        token = place.set(Backstage(self._world, request))
        try:
            self._world.check()
            yield
        finally:
            place.reset(token)
            with self._mutex:
                self._running -= 1
            if self._leaving:
                self.leave()


def _detach(error: BaseException, handled: BaseException | None) -> None:
    """An agent may call a tool while it handles a timeout of its own. That is no cause of the tool's error."""
    for cause in list(causes(error)) if handled else ():
        if cause.__context__ is handled:
            cause.__context__ = None


def _drain(generator: Iterator[Any]) -> Reply:
    items: list[Any] = []
    try:
        while len(items) <= MAX_YIELDS:
            items.append(_copy(next(generator)))
    except StopIteration as end:
        return Reply(end.value, yields=items)
    except Exception as error:
        return Reply(error=error, yields=items)
    return Reply(yields=items)


async def _drain_async(generator: AsyncIterator[Any]) -> Reply:
    items: list[Any] = []
    try:
        async for item in generator:
            items.append(_copy(item))
            if len(items) > MAX_YIELDS:
                break
    except Exception as error:
        return Reply(error=error, yields=items, awaited=True)
    return Reply(yields=items, awaited=True)


def _copy(item: Any) -> Any:
    """A generator may yield one object again and again, changing it in between."""
    try:
        return decode(encode(item))
    except SandboxError:
        return item
