"""Let one piece of logic serve both sync and async callers.

The logic is a coroutine that waits only through a `Waiter`. `Blocking` never suspends, so `run_blocking` can drive it
with no event loop.
"""

import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from typing import Any, Protocol
lazy import asyncio

lazy from replaybox._isolation.background_loop import background_loop

Signal = futures.Future[None]
type Home = asyncio.AbstractEventLoop | str | None
"""Where a sync caller has things awaited: a loop, the purpose of a background loop, or None for a new loop."""


class Waiter(Protocol):
    """The ways in which shared logic may wait."""

    blocks: bool

    async def settle(self, value: Any, home: Home = None) -> Any:
        """`value`, awaited if it needs to be."""

    async def until(self, signal: Signal, timeout: float | None = None) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    async def in_thread[T](self, function: Callable[..., T], *args: Any) -> T:
        """Call something slow without holding up other trials."""


class Blocking:
    """Waits by blocking the thread, for a sync caller."""

    blocks = True

    async def settle(self, value: Any, home: Home = None) -> Any:
        if not inspect.isawaitable(value):
            return value
        if isinstance(home, str):
            home = background_loop(home).loop
        elif home is not None and not home.is_running():
            home = None
        if home is not None and home is not running_loop():
            return asyncio.run_coroutine_threadsafe(_awaited(value), home).result()
        if running_loop() is not None:
            # This thread's own loop is the caller, and cannot run until this returns.
            with futures.ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, _awaited(value)).result()
        return asyncio.run(_awaited(value))

    async def until(self, signal: Signal, timeout: float | None = None) -> None:
        futures.wait([signal], timeout)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def in_thread[T](self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)


class Awaiting:
    """Waits by suspending, for an async caller."""

    blocks = False

    async def settle(self, value: Any, home: Home = None) -> Any:
        return await value if inspect.isawaitable(value) else value

    async def until(self, signal: Signal, timeout: float | None = None) -> None:
        if not signal.done():
            await asyncio.wait([asyncio.wrap_future(signal)], timeout=timeout)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def in_thread[T](self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.to_thread(function, *args)


BLOCKING: Waiter = Blocking()
AWAITING: Waiter = Awaiting()


def run_blocking[T](logic: Coroutine[Any, Any, T]) -> T:
    try:
        logic.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("logic that waits through `Blocking` never suspends")


def running_loop() -> asyncio.AbstractEventLoop | None:
    # Importing asyncio takes longer than a whole run of a small sync suite.
    return asyncio._get_running_loop() if "asyncio" in sys.modules else None


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def _awaited[T](value: Awaitable[T]) -> T:
    return await value
