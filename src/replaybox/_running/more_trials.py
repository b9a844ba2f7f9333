"""Add trials to a stored run, for `--resume` with `-n`."""

from collections.abc import Collection

from replaybox._errors import SandboxError
from replaybox._runs.shards import shard_of
from replaybox._runs.store import PlannedTask, RunInfo
from replaybox._scores.scoring import LOOKS, looks_of


def with_trials(info: RunInfo, trials: int, exempt: Collection[str]) -> RunInfo:
    """The run with `trials` trials of each task, but for the `exempt` ones, which set their own number."""
    planned = info.whole or info.tasks
    growing = [task for task in planned if task.id not in exempt]
    if larger := next((task for task in growing if task.trials > trials), None):
        raise SandboxError(
            f"-n {trials} is fewer than the {larger.trials} trials that the run has of {larger.id}. With --resume, -n "
            "is the new total: pass a larger one, or leave it out."
        )
    if all(task.trials == trials for task in growing):
        return info

    def grown(tasks: tuple[PlannedTask, ...]) -> tuple[PlannedTask, ...]:
        return tuple(task if task.id in exempt else task.model_copy(update={"trials": trials}) for task in tasks)

    provenance = info.provenance | {LOOKS: str(looks_of(info.provenance) + 1)}
    more = info.model_copy(update={"tasks": grown(info.tasks), "whole": grown(info.whole), "provenance": provenance})
    if more.shard:
        dealt_again = shard_of(more.model_copy(update={"tasks": more.whole}), *more.shard)
        if {task.id for task in dealt_again.tasks} != {task.id for task in more.tasks}:
            raise SandboxError(
                f"With -n {trials} this shard would hold other tasks. Merge the shards, and add trials to that run."
            )
    return more
