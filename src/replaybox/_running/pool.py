"""Run the trials of a sync agent side by side, in threads of this process, and decide when one has had its time.

The calling thread is the watchdog. A trial that will not end is concluded without it and left behind.
"""

import contextvars
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
lazy import ctypes

from replaybox._errors import SandboxError, TrialStopped
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import BLOCKING, Waiter, run_blocking
from replaybox._running.attempt import Attempt, Job
from replaybox._running.task_contexts import TaskContexts
from replaybox._runs.records import TrialRecord, Verdict, parse_record
from replaybox._trial.dispatch import stray_listeners

TICK = 0.05
"""Seconds from one look at the trials to the next."""
GRACE = 2
"""Seconds for a stopped trial to unwind, or for a process to exit, by itself."""
_SHORTEST_GRADING = 30
Deliver = Callable[[bytes, Verdict], None]
"""Takes a finished trial's line. Called once for each job, never from two threads at once."""
Executor = Callable[[Iterable[Job], Deliver], None]
"""Runs the jobs somewhere, and returns when each has been delivered once."""

_FIRST_LOOKS = 0.01
"""Seconds between the looks that decide whether to start more than one thread."""


class WatchedTrial:
    """A job's trial while it is in flight, with the limits that a watchdog holds it to."""

    def __init__(self, contexts: TaskContexts, job: Job) -> None:
        self.job = job
        self.earlier = parse_record(job.earlier) if job.earlier else None
        self.attempt = Attempt(contexts.suite.agent, contexts.get(job.task), job.index, self.earlier)
        self.attempt.vary(job.conditions, contexts.suite)
        self.trial = self.attempt.trial
        timeout = self.trial.settings.timeout
        self.grading_limit = max(timeout, _SHORTEST_GRADING) if timeout else None
        """Graders get as long as the agent, but a model judge needs some time however quick the agent is."""
        self._stopped_at: float | None = None

    def has_had_its_time(self) -> bool:
        """Whether the agent has run out of time, or was stopped and has not unwound since."""
        if self.trial.stopped and self._stopped_at is None:
            self._stopped_at = now()
        return self.trial.check_time() or (self._stopped_at is not None and now() - self._stopped_at > GRACE)


class Pool:
    """Workers that each play one trial after another. `LoopPool` replaces how they are started and interrupted."""

    def __init__(self, contexts: TaskContexts, jobs: Iterable[Job], deliver: Deliver) -> None:
        self._contexts = contexts
        self._jobs = iter(jobs)
        self._again: deque[Job] = deque()
        self._deliver = deliver
        self._context = contextvars.copy_context()
        self._running: dict[WatchedTrial, None] = {}
        self._workers = 0
        self._folder = os.getcwd()  # noqa: PTH109  # This is compared after every trial, and pathlib is slow.
        self._taking = threading.Lock()
        self._mutex = threading.Lock()
        self._over = threading.Event()
        self._has_returned = False
        self._failure: BaseException | None = None

    def run(self, concurrency: int) -> None:
        """Returns when every job has been delivered. Raises at the first mistake in the suite."""
        stray_listeners.append(self._fail)
        streams = sys.stdout, sys.stderr
        try:
            self._add_workers(1)
            self._wait_until_more_would_help()
            self._add_workers(concurrency - 1)
            while not self._over.wait(TICK):
                self._watch()
        finally:
            stray_listeners.remove(self._fail)
            # When overlapping trials redirect the streams, the last to end restores another trial's replacement.
            sys.stdout, sys.stderr = streams
            with self._mutex:
                self._over.set()
                left, self._running = self._running, {}
            for running in left:
                if running.attempt.claim():
                    with suppress(SandboxError):
                        running.trial.close()
            self._restore_working_folder()
            self._has_returned = True
        if self._failure:
            raise self._failure

    def _add_workers(self, count: int) -> None:
        with self._mutex:
            self._workers += count
        for _ in range(count):
            self._start_worker(None)

    def _wait_until_more_would_help(self) -> None:
        """Trials that never wait run faster on one thread than on several that fight over the interpreter."""
        before: set[WatchedTrial] = set()
        while not self._over.wait(_FIRST_LOOKS):
            in_flight = set(self._in_flight())
            if in_flight & before:
                return
            before = in_flight

    def _start_worker(self, first: WatchedTrial | None) -> None:
        work = self._work(first, BLOCKING)
        threading.Thread(target=self._context.copy().run, args=(run_blocking, work), daemon=True).start()

    async def _play(self, running: WatchedTrial) -> None:
        # Each trial gets its own context, so that what one agent sets is not there for the next.
        self._context.copy().run(run_blocking, running.attempt.play(BLOCKING))

    def _interrupt(self, running: WatchedTrial) -> None:
        """A thread cannot be killed, but one that spins in Python can be made to raise."""
        trial = running.trial
        if not trial.answering.is_backend_busy:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(trial.thread), ctypes.py_object(TrialStopped))

    async def _work(self, first: WatchedTrial | None, wait: Waiter) -> None:
        """Conclude `first`, whose own worker is stuck, and then take jobs until none is left."""
        try:
            self._restore_working_folder()
            if first and not self._finish(first, await first.attempt.conclude(wait)):
                return
            while running := self._take():
                await self._play(running)
                self._restore_working_folder()
                # Losing either race means that the watchdog has started another worker in this one's place.
                if not (running.attempt.claim() and self._finish(running, await running.attempt.conclude(wait))):
                    return
        except TrialStopped:
            return  # The watchdog's interruption has arrived late.
        except BaseException as error:
            self._fail(error)
        with self._mutex:
            self._workers -= 1
            if not self._workers:
                self._over.set()

    def _restore_working_folder(self) -> None:
        """An agent may have changed it, or even deleted the one that it changed to."""
        with suppress(FileNotFoundError):
            # A trial that was left behind may end long after its run, when the folder is someone else's business.
            if self._has_returned or os.getcwd() == self._folder:  # noqa: PTH109
                return
        os.chdir(self._folder)

    def _take(self) -> WatchedTrial | None:
        with self._taking:
            if self._over.is_set():
                return None
            job = self._again.popleft() if self._again else next(self._jobs, None)
        if job is None:
            return None
        running = WatchedTrial(self._contexts, job)
        running.trial.on_defiance = _hold_for_ever
        with self._mutex:
            self._running[running] = None
        return running

    def _finish(self, running: WatchedTrial, record: TrialRecord) -> bool:
        line = record.line(self._contexts.secrets)
        with self._mutex:
            if running not in self._running or self._over.is_set():
                return False
            del self._running[running]
            self._deliver(line, record.verdict)
        self._contexts.trial_done(running.job.task)
        return True

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._over.set()

    def _in_flight(self) -> list[WatchedTrial]:
        with self._mutex:
            return list(self._running)

    def _watch(self) -> None:
        for running in self._in_flight():
            attempt, limit = running.attempt, running.grading_limit
            if running.trial.fault:
                self._fail(running.trial.fault)
            elif attempt.grading_since is not None:
                is_overdue = limit and now() - attempt.grading_since > limit
                if is_overdue and self._finish(running, attempt.without_grades()):
                    self._start_worker(None)
            elif running.has_had_its_time() and attempt.claim():
                attempt.grading_since = now()
                self._interrupt(running)
                self._start_worker(running)


def _hold_for_ever() -> None:
    """Block a thread whose agent catches every stop."""
    while True:
        with suppress(TrialStopped):
            threading.Event().wait()
