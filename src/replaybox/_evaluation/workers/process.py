"""The worker process: import the suite, then play one trial at a time on the main thread.

A second thread reports progress and concludes a trial that will not end. Killing is up to `handle`.
"""

from __future__ import annotations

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

from replaybox._cassette.secrets import Secrets
from replaybox._errors import SandboxError, UserCodeError
from replaybox._evaluation import evaluation
from replaybox._evaluation.attempt import Attempt, Job
from replaybox._evaluation.grading import user_traceback
from replaybox._evaluation.loading import load_suite
from replaybox._evaluation.pool import SHORTEST_GRADING
from replaybox._evaluation.records import TrialRecord, parse_record
from replaybox._evaluation.selection import select_tasks
from replaybox._evaluation.stages import Stages
from replaybox._evaluation.workers.messages import LOST, Briefing, Channel, Done, Progress, WantsTurn
from replaybox._sandbox.stage import opened
from replaybox._sandbox.stopwatch import now
from replaybox._sandbox.tool import stray_listeners
from replaybox._sandbox.waiting import AWAITING, BLOCKING, Waiter, is_async, run_blocking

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
    def __init__(self, parent: _Parent, stages: Stages, job: Job) -> None:
        self._parent = parent
        self._stages = stages
        self._job = job
        earlier = parse_record(job.earlier) if job.earlier else None
        self._reported = (len(earlier.transcript), _answered(earlier.exchanges)) if earlier else (0, 0)
        self._next_checkpoint = 0.0
        self._stopped_at: float | None = None
        self._reporting = threading.Lock()
        self._attempt = Attempt(stages.suite.agent, stages.get(job.task), job.index, earlier)
        self._is_playing = True
        self._report(self._line() if stages.mode == "live" and not earlier else None)

    async def play(self, wait: Waiter) -> None:
        with chdir(Path.cwd()):  # The agent may change it.
            await self._attempt.play(wait)
        if not self._attempt.claim():
            threading.Event().wait()  # The watchdog is concluding it, and then this process is killed.
        await self._conclude(wait, is_stuck=False)

    def watch(self) -> None:
        world = self._attempt.world
        if world.fault:
            raise world.fault
        with self._reporting:
            if not self._is_playing:
                return
            self._report(self._checkpoint() if now() > self._next_checkpoint else None)
        if world.stopped and self._stopped_at is None:
            self._stopped_at = now()
        is_over = world.check_time() or (self._stopped_at is not None and now() - self._stopped_at > _GRACE)
        if is_over and self._attempt.claim():
            run_blocking(self._conclude(BLOCKING, is_stuck=True))

    async def _conclude(self, wait: Waiter, *, is_stuck: bool) -> None:
        world = self._attempt.world
        limit = world.settings.timeout
        with self._reporting:
            self._is_playing = False
            self._parent.send(Progress("grading", limit and max(limit, SHORTEST_GRADING), self._checkpoint()))
        record = await self._attempt.conclude(wait)
        if is_stuck and world.mode == "record" and any(call.write for call in record.calls):
            # Dying frees the backend, and a write that landed after the next trial's `setup` would falsify that one.
            give_up_at = now() + _PATIENCE_WITH_A_WRITE
            while world.is_backstage and now() < give_up_at:
                time.sleep(_TICK)
        self._parent.is_waiting = False
        self._parent.send(Done(record.line(self._stages.secrets), record.verdict, is_stuck))

    def _report(self, checkpoint: bytes | None) -> None:
        watch = self._attempt.world.stopwatch
        self._parent.send(Progress("playing", watch.limit and watch.limit - watch.elapsed(), checkpoint))

    def _checkpoint(self) -> bytes | None:
        world, began = self._attempt.world, now()
        length = (len(world.transcript), _answered(world.exchanges))
        if length <= self._reported or length[1] < self._reported[1]:
            return None
        self._reported, line = length, self._line()
        self._next_checkpoint = began + (now() - began) / _CHECKPOINT_SHARE
        return line

    def _line(self) -> bytes:
        world = self._attempt.world
        record = TrialRecord(self._job.task, self._job.index, "unresolved", "outage", LOST, detail=LOST)
        record.clock = world.stage.clock
        with world.lock:
            record.transcript = list(world.transcript)
            record.exchanges = [each if _answered([each]) else {**each, "unsettled": True} for each in world.exchanges]
            return record.line(self._stages.secrets)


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
        self._stages = Stages(suite, settings, briefing.mode, Path(briefing.cassettes), counts, drafts)

    def serve(self) -> None:
        stages, task = self._stages, None
        stray_listeners.append(self._parent.fail)
        threading.Thread(target=self._watch, daemon=True).start()
        with opened(stages.settings), _driver(stages.suite.agent) as (drive, wait):
            while job := self._parent.orders.get():
                self._parent.is_waiting = True
                if job.task != task:
                    stages.close()
                task = job.task
                self._trial = _Trial(self._parent, stages, job)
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
