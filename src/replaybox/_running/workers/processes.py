"""Have worker processes play trials, and decide what the silence or the death of one means for its trial."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from contextlib import suppress
from queue import Empty, SimpleQueue

lazy import psutil

from replaybox._cassette.lines import to_json
from replaybox._copies.postgres.seed import SHARED_WITH_WORKERS
from replaybox._data.settings import RECORDING
from replaybox._errors import SandboxError
from replaybox._isolation.spawning import child_environment
from replaybox._running.attempt import Job
from replaybox._running.pool import GRACE, TICK, Deliver
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.workers.messages import LOST, Briefing, Channel, Done, Progress, WantsTurn, brief
from replaybox._runs.records import Cause, Verdict, parse_record

_MOST_LOSSES = 3
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT")
NO_SETUP = "and with no `setup` it would make its live writes again"


class Dismissed(Exception):
    """The run is over, and this trial's result is not wanted."""


class _Process:
    """A running `worker_process`, and the messages that it has sent."""

    def __init__(self, briefing: Briefing) -> None:
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "replaybox._running.worker_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=briefing.working_folder,
            env={**child_environment(os.environ), **SHARED_WITH_WORKERS},
        )
        assert self._popen.stdin and self._popen.stdout
        self.channel = Channel(self._popen.stdout, self._popen.stdin)
        self._inbox: SimpleQueue[object] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self, patience: float | None) -> object:
        """The next message; the exit code if it has died; None if it has been silent for too long."""
        # Ticks are counted, so that time for which this machine was suspended is not held against the trial.
        while patience is None or patience > 0:
            code = self._popen.poll()
            with suppress(Empty):
                return self._inbox.get(timeout=TICK)
            if code is not None:
                return code
            if patience is not None:
                patience -= TICK
        return None

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(GRACE)
        self.kill()

    def kill(self) -> None:
        """Kill the process and all that it has started."""
        if self._popen.poll() is None:
            children = []
            with suppress(psutil.Error):
                children = psutil.Process(self._popen.pid).children(recursive=True)
            self._popen.kill()
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            self._popen.wait()
        self.channel.hang_up()

    def _listen(self) -> None:
        for message in self.channel.messages():
            self._inbox.put(message)


class Worker:
    """Plays one trial at a time, in a process that is replaced whenever it is lost."""

    def __init__(self, briefing: Briefing, take_turn: Callable[[], float]) -> None:
        self._briefing = briefing
        self._take_turn = take_turn
        self._process: _Process | None = None
        self._is_busy = False
        self._is_dismissed = False
        self._mutex = threading.Lock()

    def play(self, job: Job, keep: Callable[[bytes], None] = lambda checkpoint: None) -> Done:
        """`keep` is given each checkpoint, for a caller that may itself be lost."""
        self._is_busy = True
        try:
            for _ in range(_MOST_LOSSES):
                job, last, end = self._follow(job, keep)
                if done := _conclusion(job, last, end):
                    return done
                if last.phase != "starting" and not self._briefing.may_repeat:
                    return lost(job, NO_SETUP)
        finally:
            self._is_busy = False
        if last.phase == "starting":
            raise SandboxError(
                f"A worker process ended ({_ending(end)}) before it could start a trial, {_MOST_LOSSES} times. Look "
                "above for what it printed, or run the suite in this process."
            )
        return lost(job, f"{_MOST_LOSSES} times; is the machine out of memory?")

    def dismiss(self) -> _Process | None:
        """Tell the process to go, from any thread, and return it to be waited for."""
        with self._mutex:
            self._is_dismissed, process = True, self._process
        if process and self._is_busy:
            process.kill()
        elif process:
            process.channel.hang_up()
        return process

    def _follow(self, job: Job, keep: Callable[[bytes], None]) -> tuple[Job, Progress, object]:
        """The job as it would continue from its latest checkpoint, the latest progress, and how it ended."""
        process, last = self._started(), Progress("starting", None, None)
        process.channel.send(job)
        while True:
            message = process.receive(None if last.seconds_left is None else max(last.seconds_left, 0) + GRACE)
            if self._is_dismissed:
                raise Dismissed
            if isinstance(message, WantsTurn):
                process.channel.send(float(self._take_turn()))
            elif isinstance(message, Progress):
                last = message
                if message.checkpoint:
                    job = job._replace(earlier=message.checkpoint)
                    keep(message.checkpoint)
            else:
                if not isinstance(message, Done) or message.is_stuck:
                    process.kill()
                    self._process = None
                return job, last, message

    def _started(self) -> _Process:
        with self._mutex:
            if self._is_dismissed:
                raise Dismissed
            if process := self._process:
                return process
            process = self._process = _Process(self._briefing)
        process.channel.send(self._briefing)
        return process


def dismiss_all(workers: Collection[Worker]) -> None:
    """Tell every process to go before waiting for any, so that they exit side by side."""
    for process in filter(None, [worker.dismiss() for worker in workers]):
        process.wait()


def lost(job: Job, why: str) -> Done:
    return _ended(job, "unresolved", "outage", f"{LOST}, {why}")


def _conclusion(job: Job, last: Progress, end: object) -> Done | None:
    """None if the trial was cut off through no fault of its own, and may continue."""
    if isinstance(end, SandboxError):
        raise end
    if isinstance(end, Done):
        return end
    if last.phase == "starting" or _ending(end) in _FROM_OUTSIDE:
        return None
    # A trial that takes its process down has had its chance: a second one would hide a crash that comes and goes.
    if last.phase == "grading":
        problem = "did not finish in time" if end is None else f"crashed its process ({_ending(end)})"
        return _ended(job, "unresolved", "grader-error", f"grader-error: a grader {problem}")
    if end is None:
        return _ended(job, "failed", "timeout", "timed out, and its process was killed")
    return _ended(job, "failed", "agent-error", f"the agent crashed its process ({_ending(end)})")


def _ending(code: object) -> str:
    names = {-each.value: each.name for each in signal.Signals}
    return names.get(code, f"exit code {code}") if isinstance(code, int) else "silence"


def _ended(job: Job, verdict: Verdict, cause: Cause, reason: str) -> Done:
    earlier = parse_record(job.earlier) if job.earlier else None
    record = job.record(verdict, cause, reason, earlier.transcript if earlier else [])
    if earlier:
        record.exchanges, record.clock = earlier.exchanges, earlier.clock
    return Done(to_json(record) + b"\n", verdict)


def run_in_workers(
    contexts: TaskContexts, tasks: list[str], concurrency: int, jobs: Iterable[Job], deliver: Deliver
) -> None:
    """Run the jobs of these tasks on this machine, with a process for each trial in flight."""
    briefing, limiter = brief(contexts, tasks), contexts.settings.model_limiter
    workers = [Worker(briefing, lambda: limiter.delay()) for _ in range(concurrency)]
    waiting, mutex = iter(jobs), threading.Lock()

    def take() -> Job | None:
        with mutex:
            job = next(waiting, None)
            if job and contexts.mode in RECORDING:
                contexts.get(job.task)  # Only this process knows when the task is over, and so finishes its cassette.
            return job

    def serve(worker: Worker) -> None:
        while job := take():
            done = worker.play(job)
            with mutex:
                deliver(done.line, done.verdict)
                contexts.trial_done(job.task)

    with futures.ThreadPoolExecutor(concurrency) as threads:
        try:
            for served in futures.as_completed([threads.submit(serve, worker) for worker in workers]):
                served.result()
        finally:
            dismiss_all(workers)
