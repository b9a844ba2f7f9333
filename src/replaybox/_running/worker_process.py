"""The worker process: import the suite, then play one trial at a time on the main thread.

A second thread reports progress and concludes a trial that will not end. Killing is up to `handle`.
"""

import contextvars
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from replaybox._errors import SandboxError, UserCodeError
from replaybox._integrations.hooks import opened
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, is_async, run_blocking
from replaybox._redaction.secrets import Secrets
from replaybox._running import evaluation
from replaybox._running.attempt import Attempt, Job
from replaybox._running.grading import user_traceback
from replaybox._running.loading import load_suite
from replaybox._running.pool import SHORTEST_GRADING
from replaybox._running.selection import select_tasks
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.workers.messages import LOST, Briefing, Channel, Done, Progress, WantsTurn
from replaybox._runs.records import TrialRecord, parse_record
from replaybox._trial.dispatch import stray_listeners

_TICK = 0.05
_GRACE = 2
"""Seconds for a stopped trial to unwind, and for the process to exit, by itself."""
_PATIENCE_WITH_A_WRITE = 30
_CHECKPOINT_SHARE = 0.02
"""Of a trial's time, however long its transcript grows."""


class _Parent:
    """Also stands in for the run's `Limiter`."""

    def __init__(self) -> None:
        # The standard streams carry the messages, so the user's code gets others.
        self._channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.send = self._channel.send
        self.orders: SimpleQueue[Any] = SimpleQueue()
        self.is_waiting = False
        """Whether it has asked for a trial that is not over."""
        self._delays: SimpleQueue[float] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def delay(self) -> float:
        self.send(WantsTurn())
        return self._delays.get()

    def fail(self, error: SandboxError) -> None:
        cause = f"{user_traceback(error.__cause__)}\n\n" if isinstance(error, UserCodeError) and error.__cause__ else ""
        self.send(SandboxError(Secrets().conceal(f"{error}\n\n{cause}".rstrip())))

    def _listen(self) -> None:
        for message in self._channel.messages():
            if isinstance(message, float):
                self._delays.put(message)
            else:
                self.orders.put(message)
        if not self.is_waiting:
            self.orders.put(None)
            time.sleep(_GRACE)
        os._exit(1)


class _Trial:
    def __init__(self, parent: _Parent, contexts: TaskContexts, job: Job) -> None:
        self._parent = parent
        self._contexts = contexts
        self._job = job
        earlier = parse_record(job.earlier) if job.earlier else None
        self._reported = (len(earlier.transcript), _answered(earlier.exchanges)) if earlier else (0, 0)
        self._next_checkpoint = 0.0
        self._stopped_at: float | None = None
        self._reporting = threading.Lock()
        self._attempt = Attempt(contexts.suite.agent, contexts.get(job.task), job.index, earlier)
        self._is_playing = True
        self._report(self._line() if contexts.mode == "live" and not earlier else None)

    async def play(self, wait: Waiter) -> None:
        with chdir(Path.cwd()):  # The agent may change it.
            await self._attempt.play(wait)
        if not self._attempt.claim():
            threading.Event().wait()  # The watchdog is concluding it, and then this process is killed.
        await self._conclude(wait, is_stuck=False)

    def watch(self) -> None:
        trial = self._attempt.trial
        if trial.fault:
            raise trial.fault
        with self._reporting:
            if not self._is_playing:
                return
            self._report(self._checkpoint() if now() > self._next_checkpoint else None)
        if trial.stopped and self._stopped_at is None:
            self._stopped_at = now()
        is_over = trial.check_time() or (self._stopped_at is not None and now() - self._stopped_at > _GRACE)
        if is_over and self._attempt.claim():
            run_blocking(self._conclude(BLOCKING, is_stuck=True))

    async def _conclude(self, wait: Waiter, *, is_stuck: bool) -> None:
        trial = self._attempt.trial
        limit = trial.settings.timeout
        with self._reporting:
            self._is_playing = False
            self._parent.send(Progress("grading", limit and max(limit, SHORTEST_GRADING), self._checkpoint()))
        record = await self._attempt.conclude(wait)
        if is_stuck and trial.mode == "record" and any(call.write for call in record.calls):
            # Dying frees the backend, and a write that landed after the next trial's `setup` would falsify that one.
            give_up_at = now() + _PATIENCE_WITH_A_WRITE
            while trial.answering.is_backend_busy and now() < give_up_at:
                time.sleep(_TICK)
        self._parent.is_waiting = False
        self._parent.send(Done(record.line(self._contexts.secrets), record.verdict, is_stuck))

    def _report(self, checkpoint: bytes | None) -> None:
        watch = self._attempt.trial.stopwatch
        self._parent.send(Progress("playing", watch.limit and watch.limit - watch.elapsed(), checkpoint))

    def _checkpoint(self) -> bytes | None:
        trial, began = self._attempt.trial, now()
        length = (len(trial.transcript), _answered(MODEL_TRAFFIC.of(trial).exchanges))
        if length <= self._reported or length[1] < self._reported[1]:
            return None
        self._reported, line = length, self._line()
        self._next_checkpoint = began + (now() - began) / _CHECKPOINT_SHARE
        return line

    def _line(self) -> bytes:
        trial = self._attempt.trial
        record = TrialRecord(self._job.task, self._job.index, "unresolved", "outage", LOST, detail=LOST)
        record.clock = trial.task_context.clock
        with trial.lock:
            record.transcript = list(trial.transcript)
            record.exchanges = [
                each if _answered([each]) else {**each, "unsettled": True} for each in MODEL_TRAFFIC.of(trial).exchanges
            ]
            return record.line(self._contexts.secrets)


def _answered(exchanges: list[Any]) -> int:
    return sum("answer" in each or "failure" in each for each in exchanges)


class _Worker:
    def __init__(self, parent: _Parent, briefing: Briefing) -> None:
        self._parent = parent
        self._trial: _Trial | None = None
        sys.path[:] = dict.fromkeys([*briefing.import_path, *sys.path])
        token = evaluation.importing_for_worker.set(True)
        suite = load_suite(briefing.source, briefing.suite)
        evaluation.importing_for_worker.reset(token)
        select_tasks(suite.tasks, briefing.tasks, (), ())
        suite.root = Path(briefing.root)
        settings = suite.settings.model_copy(update={"model_limiter": parent if briefing.is_limited else None})
        drafts = Path(briefing.drafts) if briefing.drafts else None
        counts = dict.fromkeys(briefing.tasks, 0)
        self._contexts = TaskContexts(suite, settings, briefing.mode, Path(briefing.cassettes), counts, drafts)

    def serve(self) -> None:
        contexts, task = self._contexts, None
        stray_listeners.append(self._parent.fail)
        threading.Thread(target=self._watch, daemon=True).start()
        with opened(contexts.settings), _driver(contexts.suite.agent) as (drive, wait):
            while job := self._parent.orders.get():
                self._parent.is_waiting = True
                if job.task != task:
                    contexts.close()
                task = job.task
                self._trial = _Trial(self._parent, contexts, job)
                drive(self._trial.play(wait))

    def _watch(self) -> None:
        try:
            while True:
                time.sleep(_TICK)
                if self._trial:
                    self._trial.watch()
        except SandboxError as error:
            self._parent.fail(error)


@contextmanager
def _driver(agent: object) -> Iterator[tuple[Callable[[Coroutine[Any, Any, None]], None], Waiter]]:
    """Each trial gets a context of its own, and all get one event loop, so that module-level async clients work."""
    if not is_async(agent):
        yield lambda trial: contextvars.copy_context().run(run_blocking, trial), BLOCKING
        return
    import asyncio

    with asyncio.Runner() as runner:
        yield lambda trial: runner.run(trial, context=contextvars.copy_context()), AWAITING


def main() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches every process. It must not fail a trial.
    parent = _Parent()
    try:
        if briefing := parent.orders.get():
            _Worker(parent, briefing).serve()
    except SandboxError as error:
        parent.fail(error)


if __name__ == "__main__":
    main()
