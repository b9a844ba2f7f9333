"""Decide when a trial has had its time. What is then done about it differs between a pool and a worker process."""

from replaybox._isolation.stopwatch import now
from replaybox._running.attempt import Attempt, Job
from replaybox._running.task_contexts import TaskContexts
from replaybox._runs.records import parse_record

TICK = 0.05
"""Seconds from one look at the trials to the next."""
GRACE = 2
"""Seconds for a stopped trial to unwind, or for a process to exit, by itself."""
_SHORTEST_GRADING = 30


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
