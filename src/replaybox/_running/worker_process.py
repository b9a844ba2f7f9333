"""The worker process: import the suite, then play one trial at a time on the main thread.

A second thread reports progress and concludes a trial that will not end.
Killing it is up to `workers.processes`.
"""

import contextvars
import os
import signal
import sys
import threading
import time
from contextlib import chdir, nullcontext
from pathlib import Path
from queue import SimpleQueue
from typing import Any
lazy import asyncio

from replaybox._errors import SandboxError, UserCodeError
from replaybox._integrations.hooks import opened
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, is_async, run_blocking
from replaybox._redaction.secrets import Secrets
from replaybox._running.attempt import Job
from replaybox._running.evaluation import importing_for_worker
from replaybox._running.grading import user_traceback
from replaybox._running.loading import load_suite
from replaybox._running.pool import GRACE, TICK, WatchedTrial
from replaybox._running.selection import select_tasks
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.workers.messages import LOST, Briefing, Channel, Done, Progress, WantsTurn
from replaybox._trial.dispatch import stray_listeners
from replaybox._trial.overlap import Overlap

_SECONDS_FOR_A_WRITE = 30
_CHECKPOINT_SHARE = 0.02
"""The share of a trial's time that checkpoints may take, however long its transcript grows."""


class _Parent:
    """The connection to the process that started this one. It also stands in for the run's `Limiter`."""

    def __init__(self) -> None:
        # The standard streams carry the messages, so the user's code gets others.
        self._channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.send = self._channel.send
        self.orders: SimpleQueue[Any] = SimpleQueue()
        self.is_waiting = False
        """Whether the parent has asked for a trial that is not over."""
        self._delays: SimpleQueue[float] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def delay(self) -> float:
        self.send(WantsTurn())
        return self._delays.get()

    def fail(self, error: SandboxError) -> None:
        message = str(error)
        if isinstance(error, UserCodeError) and error.__cause__:
            message += f"\n\n{user_traceback(error.__cause__)}"
        self.send(SandboxError(Secrets().conceal(message.rstrip())))

    def _listen(self) -> None:
        for message in self._channel.messages():
            if isinstance(message, float):
                self._delays.put(message)
            else:
                self.orders.put(message)
        if not self.is_waiting:
            self.orders.put(None)
            time.sleep(GRACE)
        os._exit(1)


class _ReportedTrial(WatchedTrial):
    """A trial that keeps the parent told of its progress, so that another process could continue it."""

    def __init__(self, parent: _Parent, contexts: TaskContexts, job: Job) -> None:
        super().__init__(contexts, job)
        self._parent = parent
        self._reported_events = len(self.earlier.transcript) if self.earlier else 0
        self._reported_answers = sum(map(_is_settled, self.earlier.exchanges)) if self.earlier else 0
        self._next_checkpoint = 0.0
        self._reporting = threading.Lock()
        self._is_playing = True
        self._report(self._line() if contexts.mode == "live" and not self.earlier else None)

    async def play(self, wait: Waiter) -> None:
        with chdir(Path.cwd()):  # The agent may change it.
            await self.attempt.play(wait)
        if not self.attempt.claim():
            threading.Event().wait()  # The watchdog is concluding it, and then this process is killed.
        await self._conclude(wait, is_stuck=False)

    def watch(self) -> None:
        if self.trial.fault:
            raise self.trial.fault
        with self._reporting:
            if not self._is_playing:
                return
            self._report(self._checkpoint() if now() > self._next_checkpoint else None)
        if self.has_had_its_time() and self.attempt.claim():
            run_blocking(self._conclude(BLOCKING, is_stuck=True))

    async def _conclude(self, wait: Waiter, *, is_stuck: bool) -> None:
        with self._reporting:
            self._is_playing = False
            self._parent.send(Progress("grading", self.grading_limit, self._checkpoint()))
        record = await self.attempt.conclude(wait)
        if is_stuck and self.trial.mode == "record" and any(call.write for call in record.calls):
            # Dying frees the backend, and a write that landed after the next trial's `setup` would falsify that one.
            give_up_at = now() + _SECONDS_FOR_A_WRITE
            while self.trial.answering.is_backend_busy and now() < give_up_at:
                time.sleep(TICK)
        self._parent.is_waiting = False
        self._parent.send(Done(record.line(self.trial.secrets), record.verdict, is_stuck))

    def _report(self, checkpoint: bytes | None) -> None:
        watch = self.trial.stopwatch
        self._parent.send(Progress("playing", watch.limit and watch.limit - watch.elapsed(), checkpoint))

    def _checkpoint(self) -> bytes | None:
        """The trial so far, if it has got further than what was reported or is being continued."""
        began, events = now(), len(self.trial.transcript)
        answers = sum(map(_is_settled, MODEL_TRAFFIC.of(self.trial).exchanges))
        if answers < self._reported_answers or (events, answers) <= (self._reported_events, self._reported_answers):
            return None
        self._reported_events, self._reported_answers, line = events, answers, self._line()
        self._next_checkpoint = began + (now() - began) / _CHECKPOINT_SHARE
        return line

    def _line(self) -> bytes:
        trial = self.trial
        with trial.lock:
            record = self.job.record("unresolved", "outage", LOST, list(trial.transcript))
            record.clock = trial.task_context.clock
            record.exchanges = [
                each if _is_settled(each) else {**each, "unsettled": True} for each in MODEL_TRAFFIC.of(trial).exchanges
            ]
            return record.line(self.trial.secrets)


def _is_settled(exchange: Any) -> bool:
    return "answer" in exchange or "failure" in exchange


def _load(parent: _Parent, briefing: Briefing) -> TaskContexts:
    sys.path[:] = dict.fromkeys([*briefing.import_path, *sys.path])
    with importing_for_worker.set(True):
        suite = load_suite(briefing.source, briefing.suite)
    select_tasks(suite.tasks, briefing.tasks, (), ())
    suite.root = Path(briefing.root)
    settings = suite.settings.model_copy(
        update={"model_limiter": parent if briefing.is_limited else None, "simulators": briefing.simulators}
    )
    drafts = Path(briefing.drafts) if briefing.drafts else None
    counts = dict.fromkeys(briefing.tasks, 0)
    contexts = TaskContexts(suite, settings, briefing.mode, Path(briefing.cassettes), counts, drafts)
    contexts.overlap = Overlap()
    return contexts


def _serve(parent: _Parent, contexts: TaskContexts) -> None:
    current: _ReportedTrial | None = None

    def watch() -> None:
        try:
            while True:
                time.sleep(TICK)
                if current:
                    current.watch()
        except SandboxError as error:
            parent.fail(error)

    stray_listeners.append(parent.fail)
    threading.Thread(target=watch, daemon=True).start()
    # All trials share one event loop, so that module-level async clients work, but each has its own context.
    with opened(contexts.settings), asyncio.Runner() if is_async(contexts.suite.agent) else nullcontext() as runner:
        while job := parent.orders.get():
            parent.is_waiting = True
            if current and job.task != current.job.task:
                contexts.close(sparing=job.task)
            current = _ReportedTrial(parent, contexts, job)
            if runner:
                runner.run(current.play(AWAITING), context=contextvars.copy_context())
            else:
                contextvars.copy_context().run(run_blocking, current.play(BLOCKING))


def main() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches every process. It must not fail a trial.
    parent = _Parent()
    try:
        if briefing := parent.orders.get():
            _serve(parent, _load(parent, briefing))
    except SandboxError as error:
        parent.fail(error)


if __name__ == "__main__":
    main()
