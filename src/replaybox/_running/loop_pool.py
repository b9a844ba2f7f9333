"""Run async agents on one event loop, which outlives the run so that module-level async clients keep working."""

import asyncio
import sys
import threading
from collections.abc import Iterable
from concurrent import futures
from contextlib import ExitStack

from replaybox._errors import TrialStopped
from replaybox._isolation.background_loop import BackgroundLoop, abandon_loop, background_loop
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import AWAITING
from replaybox._running.attempt import Job
from replaybox._running.own_tasks import keep_tasks_apart
from replaybox._running.pool import Deliver, Pool, Running
from replaybox._running.task_contexts import TaskContexts

_STALLED_AFTER = 0.2
_LOST_AFTER = 5
"""Seconds that a trial may go on blocking the loop after it was stopped."""


class LoopPool(Pool):
    def __init__(self, contexts: TaskContexts, jobs: Iterable[Job], deliver: Deliver) -> None:
        super().__init__(contexts, jobs, deliver)
        self._host = _agents_loop()
        self._tasks: dict[Running, asyncio.Task[None]] = {}
        self._worker_tasks: set[asyncio.Task[None]] = set()
        self._pinged_at: float | None = None
        self._held_up: dict[Running, ExitStack] = {}
        self._blocked_since_stop: float | None = None

    def run(self, concurrency: int) -> None:
        try:
            super().run(concurrency)
        finally:
            tidied = asyncio.run_coroutine_threadsafe(_cancel_leftovers(), self._host.loop)
            if not futures.wait([tidied], timeout=_LOST_AFTER).done:
                abandon_loop("agents")

    def _wait_until_more_would_help(self) -> None:
        """Tasks cost nothing while they wait their turn."""

    def _start_worker(self, first: Running | None) -> None:
        def start() -> None:
            task = asyncio.create_task(self._work(first, AWAITING))
            self._worker_tasks.add(task)
            task.add_done_callback(self._worker_tasks.discard)

        self._host.loop.call_soon_threadsafe(start, context=self._context.copy())

    async def _play(self, running: Running) -> None:
        task = self._tasks[running] = asyncio.create_task(running.attempt.play(AWAITING))
        try:
            await asyncio.wait([task])
        finally:
            del self._tasks[running]
        if not task.cancelled():
            task.result()

    def _take(self) -> Running | None:
        # A loop that was given up may wake later. Its workers have been replaced.
        if threading.current_thread() is not self._host.thread:
            raise TrialStopped
        return super()._take()

    def _interrupt(self, running: Running) -> None:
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
        blocker = _world_on(self._host)
        with self._mutex:
            in_flight = list(self._running)
        culprit = next((each for each in in_flight if each.attempt.trial is blocker), None)
        for running in in_flight:
            if running is culprit:
                self._held_up.pop(running, ExitStack()).close()
            elif running not in self._held_up:
                self._held_up[running] = ExitStack()
                self._held_up[running].enter_context(running.attempt.trial.waiting())
        is_over = self._has_had_its_time(culprit) if culprit else not getattr(blocker, "running", True)
        if not is_over:
            self._blocked_since_stop = None
        elif self._blocked_since_stop is None:
            self._blocked_since_stop = now()
            if culprit:
                super()._interrupt(culprit)
        elif now() - self._blocked_since_stop > _LOST_AFTER:
            self._replace_loop(culprit, in_flight)

    def _replace_loop(self, culprit: Running | None, in_flight: list[Running]) -> None:
        """The other trials on a lost loop never finished, so they start over, as they would after a crash."""
        abandon_loop("agents")
        self._host = _agents_loop()
        self._pinged_at = None
        for running in in_flight:
            running.attempt.claim()
            if running is not culprit:
                with self._mutex:
                    del self._running[running]
                running.attempt.trial.close()
                self._again.append(running.job)
        for number in range(self._workers):
            self._start_worker(None if number else culprit)


def _agents_loop() -> BackgroundLoop:
    host = background_loop("agents")
    keep_tasks_apart(host.loop)
    return host


async def _cancel_leftovers() -> None:
    if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=1)


def _world_on(host: BackgroundLoop) -> object:
    """The world of the trial whose code the loop is running right now."""
    frame = sys._current_frames().get(host.thread.ident or 0)
    while frame and frame.f_code is not asyncio.Handle._run.__code__:
        frame = frame.f_back
    here = frame.f_locals["self"]._context.get(caller) if frame else None
    return here.trial if isinstance(here, Unintercepted) else here
