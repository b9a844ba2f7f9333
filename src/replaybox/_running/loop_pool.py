"""Run async agents on one event loop, which outlives the run so that module-level async clients keep working."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._errors import TrialStopped
from replaybox._isolation.background_loop import BackgroundLoop, abandon_loop, background_loop
from replaybox._isolation.callers import Caller, Unintercepted, caller
from replaybox._isolation.control import TrialControl
from replaybox._isolation.patches import Hold, Patch, register
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import AWAITING
from replaybox._running.attempt import Job
from replaybox._running.pool import Deliver, Pool, WatchedTrial
from replaybox._running.task_contexts import TaskContexts

_STALLED_AFTER = 0.2
_LOST_AFTER = 5
"""Seconds that a trial may go on blocking the loop after it was stopped."""

_owners: WeakKeyDictionary[asyncio.Task[Any], int] = WeakKeyDictionary()
"""The `id` of the trial that created each task. The trial itself would keep its tasks alive."""


class LoopPool(Pool):
    """A pool whose workers are tasks. It also watches for a trial that blocks the loop under the others."""

    def __init__(self, contexts: TaskContexts, jobs: Iterable[Job], deliver: Deliver) -> None:
        super().__init__(contexts, jobs, deliver)
        self._host = _agents_loop()
        self._tasks: dict[WatchedTrial, asyncio.Task[None]] = {}
        self._worker_tasks: set[asyncio.Task[None]] = set()
        self._pinged_at: float | None = None
        self._held_up: dict[WatchedTrial, ExitStack] = {}
        self._blocked_since_stop: float | None = None

    def run(self, concurrency: int) -> None:
        try:
            with Hold():
                super().run(concurrency)
        finally:
            tidied = asyncio.run_coroutine_threadsafe(_cancel_leftovers(), self._host.loop)
            if not futures.wait([tidied], timeout=_LOST_AFTER).done:
                abandon_loop("agents")

    def _wait_until_more_would_help(self) -> None:
        """Tasks cost nothing while they wait their turn."""

    def _start_worker(self, first: WatchedTrial | None) -> None:
        def start() -> None:
            task = asyncio.create_task(self._work(first, AWAITING))
            self._worker_tasks.add(task)
            task.add_done_callback(self._worker_tasks.discard)

        self._host.loop.call_soon_threadsafe(start, context=self._context.copy())

    async def _play(self, running: WatchedTrial) -> None:
        task = self._tasks[running] = asyncio.create_task(running.attempt.play(AWAITING))
        try:
            await asyncio.wait([task])
        finally:
            del self._tasks[running]
        if not task.cancelled():
            task.result()

    def _take(self) -> WatchedTrial | None:
        # A loop that was given up may wake later. Its workers have been replaced.
        if threading.current_thread() is not self._host.thread:
            raise TrialStopped
        return super()._take()

    def _interrupt(self, running: WatchedTrial) -> None:
        if task := self._tasks.get(running):
            task.get_loop().call_soon_threadsafe(task.cancel)

    def _watch(self) -> None:
        if self._pinged_at is None:
            self._pinged_at = now()
            self._host.loop.call_soon_threadsafe(self._pong, self._host)
        elif now() - self._pinged_at > _STALLED_AFTER:
            self._watch_stalled_loop()
            return
        self._blocked_since_stop = None
        while self._held_up:
            self._held_up.popitem()[1].close()
        super()._watch()

    def _pong(self, host: BackgroundLoop) -> None:
        if host is self._host:
            self._pinged_at = None

    def _watch_stalled_loop(self) -> None:
        """One trial is blocking all of them. Only its own time runs."""
        blocker, in_flight = _caller_on(self._host), self._in_flight()
        culprit = next((each for each in in_flight if each.trial is blocker), None)
        for running in in_flight:
            if running is culprit:
                self._held_up.pop(running, ExitStack()).close()
            elif running not in self._held_up:
                self._held_up[running] = ExitStack()
                self._held_up[running].enter_context(running.trial.waiting())
        # A blocker that is not in flight may be something that a finished trial left running.
        is_over = culprit.has_had_its_time() if culprit else isinstance(blocker, TrialControl) and not blocker.running
        if not is_over:
            self._blocked_since_stop = None
        elif self._blocked_since_stop is None:
            self._blocked_since_stop = now()
            if culprit:
                super()._interrupt(culprit)
        elif now() - self._blocked_since_stop > _LOST_AFTER:
            self._replace_loop(culprit, in_flight)

    def _replace_loop(self, culprit: WatchedTrial | None, in_flight: list[WatchedTrial]) -> None:
        """The other trials on a lost loop never finished, so they start over, as they would after a crash."""
        abandon_loop("agents")
        self._host = _agents_loop()
        self._pinged_at = None
        for running in in_flight:
            running.attempt.claim()
            if running is not culprit:
                with self._mutex:
                    del self._running[running]
                running.trial.close()
                self._again.append(running.job)
        for number in range(self._workers):
            self._start_worker(None if number else culprit)


def _agents_loop() -> BackgroundLoop:
    host = background_loop("agents")
    host.loop.set_task_factory(_create_task)
    return host


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(coroutine, loop=loop, **options)
    if isinstance(trial := caller.get(), TrialControl):
        _owners[task] = id(trial)
    return task


def _own_tasks(all_tasks: Callable[..., set[asyncio.Task[Any]]], loop: Any = None) -> set[asyncio.Task[Any]]:
    """Show a trial on the shared loop only its own tasks, because an agent that tidies up may cancel all it sees."""
    loop, trial = loop or asyncio.get_running_loop(), caller.get()
    if not isinstance(trial, TrialControl) or loop.get_task_factory() is not _create_task:
        return all_tasks(loop)
    return {task for task in all_tasks(loop) if _owners.get(task) == id(trial) or task is asyncio.current_task(loop)}


register("asyncio", lambda module: [Patch(module, "all_tasks", _own_tasks)])


async def _cancel_leftovers() -> None:
    if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=1)


def _caller_on(host: BackgroundLoop) -> Caller:
    """Whose code the loop is running right now. `asyncio.current_task` would miss a callback that blocks it."""
    frame = sys._current_frames().get(host.thread.ident or 0)
    while frame and frame.f_code is not asyncio.Handle._run.__code__:
        frame = frame.f_back
    here = frame.f_locals["self"].get_context().get(caller) if frame else None
    return here.trial if isinstance(here, Unintercepted) else here
