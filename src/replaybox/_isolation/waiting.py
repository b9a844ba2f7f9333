"""Let one piece of logic serve both sync and async callers.

The logic is a coroutine that waits only through a `Waiter`. `Blocking` never suspends, so `run_blocking` can drive it
with no event loop.
"""

import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from contextlib import suppress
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
        if signal.done():
            return
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: Signal) -> None:
            # `wrap_future` would go through the loop's socket even from its own thread, as parallel calls mostly are.
            if running_loop() is loop:
                woken.set()
            else:
                with suppress(RuntimeError):  # The wait has timed out, and its loop has closed since.
                    loop.call_soon_threadsafe(woken.set)

        signal.add_done_callback(wake)
        timer = None if timeout is None else loop.call_later(timeout, woken.set)
        try:
            await woken.wait()
        finally:
            if timer:
                timer.cancel()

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
