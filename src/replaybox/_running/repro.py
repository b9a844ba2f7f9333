"""Run a stored trial again, with its model replayed as well as its tools."""

from typing import NamedTuple
lazy import asyncio

from replaybox._errors import SandboxError
from replaybox._integrations.hooks import opened
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, is_async, run_blocking
from replaybox._running.attempt import Attempt
from replaybox._running.loading import cassettes_of, settings_of
from replaybox._running.selection import select_tasks
from replaybox._running.suite import Suite
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.variants import stored_conditions
from replaybox._runs.records import TrialRecord, parse_record
from replaybox._runs.store import Run


class Reproduction(NamedTuple):
    """A stored trial, played again."""

    attempt: Attempt
    record: TrialRecord
    difference: str | None
    """How it differs from the stored trial."""


def reproduce(run: Run, suite: Suite, task_id: str, index: int) -> Reproduction:
    """The trial runs on the calling thread, so that a debugger works."""
    stored = run.trial(task_id, index)
    if run.info.mode == "live":
        raise SandboxError("A live run has no cassette to replay its tools from. Read the trial with `sandbox show`.")
    select_tasks(suite.tasks, [task_id], (), ())
    contexts = TaskContexts(suite, settings_of(run, suite), "replay", cassettes_of(run, suite), {task_id: 1})

    async def play(wait: Waiter) -> tuple[Attempt, TrialRecord]:
        context = contexts.get(task_id)
        if context.cassette is None:  # Nothing else remembers the time at which a local world ran.
            context.clock = stored.clock
        attempt = Attempt(suite.agent, context, index, stored, then_live=False)
        attempt.vary(stored_conditions(run, suite, task_id, index), suite)
        await attempt.play(wait)
        return attempt, await attempt.conclude(wait)

    with opened(suite.settings):
        if is_async(suite.agent):
            attempt, record = asyncio.run(play(AWAITING))
        else:
            attempt, record = run_blocking(play(BLOCKING))
    record = parse_record(record.line(contexts.secrets))
    return Reproduction(attempt, record, _difference(attempt, record, stored))


def _difference(attempt: Attempt, record: TrialRecord, stored: TrialRecord) -> str | None:
    if record.cause == "drift" and record.reason != stored.reason:
        return record.detail
    if call := attempt.unretraced():
        return f"it did not call {call}"
    if len(record.calls) > len(stored.calls):
        return f"it went on to call {record.calls[len(stored.calls)]}"
    if (record.verdict, record.cause) != (stored.verdict, stored.cause):
        return f"the stored trial is {stored.verdict}" + (f" ({stored.reason})" if stored.reason else "")
    return None
