"""Run trials in worker processes on this machine."""

import threading
from collections.abc import Iterable
from concurrent import futures

from replaybox._running.attempt import Job
from replaybox._running.pool import Deliver
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.workers.handle import Worker
from replaybox._running.workers.messages import brief


def run_in_workers(
    contexts: TaskContexts, tasks: list[str], concurrency: int, jobs: Iterable[Job], deliver: Deliver
) -> None:
    """As `run_in_process`, with a process for each trial in flight. `tasks` are those of the jobs."""
    briefing, limiter = brief(contexts, tasks), contexts.settings.model_limiter
    workers = [Worker(briefing, lambda: limiter.delay()) for _ in range(concurrency)]
    waiting, mutex = iter(jobs), threading.Lock()

    def take() -> Job | None:
        with mutex:
            job = next(waiting, None)
            if job and contexts.mode == "record":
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
            for worker in workers:
                worker.dismiss()
            for worker in workers:
                worker.wait()
