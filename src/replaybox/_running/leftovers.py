"""Give what an agent has left running a moment to make its calls, so that guards see them."""

from concurrent import futures
lazy import asyncio

from replaybox._isolation.callers import caller
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._trial.dispatch import trial_of
from replaybox._trial.running_trial import RunningTrial

_TICK = 0.005
_TICKS = 200
"""A second, counted in ticks so that a pause of the whole process, which stops the work too, is no part of it."""
_LONGEST_IN_QUEUE = 10


async def wait_for_leftovers(trial: RunningTrial, wait: Waiter) -> None:
    if not trial.has_guards:
        return
    ticks, started = 0, now()
    with trial.waiting():
        while ticks < _TICKS and not (trial.stopped or trial.fault) and _has_leftovers(trial, wait):
            await wait.sleep(_TICK)
            # A job that waits behind those of other trials has not had its moment yet.
            is_queued = any(not (job.running() or job.done()) for job in list(trial.pool_jobs))
            ticks += not is_queued or now() - started > _LONGEST_IN_QUEUE


def _has_leftovers(trial: RunningTrial, wait: Waiter) -> bool:
    if not all(map(futures.Future.done, list(trial.pool_jobs))):
        return True
    if wait.blocks:
        return False
    own = asyncio.current_task()
    with caller.set(None):  # A trial is shown only its agent's tasks, and those of its tools count too.
        return any(
            task is not own and trial_of(task.get_context().get(caller)) is trial for task in asyncio.all_tasks()
        )
