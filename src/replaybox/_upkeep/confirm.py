"""Play a run's trials again on the live backend, with the model played back, and take back what was not true."""

import random
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from hashlib import blake2b

from replaybox._cassette.lines import to_json
from replaybox._data.transcript import Call
from replaybox._errors import SandboxError
from replaybox._integrations.hooks import opened
from replaybox._isolation.waiting import is_async
from replaybox._running.attempt import Job
from replaybox._running.loading import cassettes_of
from replaybox._running.loop_pool import LoopPool
from replaybox._running.pool import Pool
from replaybox._running.retracing import refute_like
from replaybox._running.selection import select_tasks
from replaybox._running.suite import Suite
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.variants import stored_conditions
from replaybox._runs.folders import find_result, local_path
from replaybox._runs.records import TrialId, TrialRecord, TrialSummary, Verdict, parse_record
from replaybox._runs.store import RESULT, Run
from replaybox._scores.result import Result
from replaybox._trial.task_context import TaskContext

_ISOLATED_AT_ONCE = 8


@dataclass
class Confirmation:
    """What the backend said of the chosen trials."""

    agreeing: int = 0
    differing: dict[TrialId, str] = field(default_factory=dict)
    """Each with its difference."""
    unchecked: dict[TrialId, str] = field(default_factory=dict)
    """Each with the reason."""
    played: int = 0
    new_calls: int = 0

    @property
    def exit_code(self) -> int:
        return 1 if self.differing else 3 if self.unchecked else 0


class _ConfirmingContexts(TaskContexts):
    """Contexts whose trials retrace stored ones."""

    def get(self, task_id: str) -> TaskContext:
        with self._mutex:
            # Record mode would start a cassette, and a local world has none.
            self.mode = "record" if self.path(task_id).exists() else "replay"
            try:
                context = super().get(task_id)
            finally:
                self.mode = "record"
        context.is_confirming = True
        return context


def confirm(run: Run, suite: Suite, tasks: Sequence[str], sample: int | None) -> Confirmation:
    if run.info.mode == "live":
        raise SandboxError("A live run has had every answer from the backend, so there is nothing to confirm.")
    found = Confirmation()
    groups = _identical(run, _chosen(run, suite, tasks, sample, found))
    jobs = [Job(*each, run.line(*each), stored_conditions(run, suite, *each)) for each in groups]
    counts = Counter(job.task for job in jobs)
    contexts = _ConfirmingContexts(suite, suite.settings, "record", cassettes_of(run, suite), counts)
    try:
        with opened(suite.settings), closing(contexts), run.appending() as add:

            def deliver(line: bytes, verdict: Verdict) -> None:
                for record in _take(found, run, parse_record(line), groups):
                    add(record.line(contexts.secrets))

            contexts.check()
            if jobs:
                pool = LoopPool if is_async(suite.agent) else Pool
                pool(contexts, jobs, deliver).run(min(_ISOLATED_AT_ONCE, len(jobs)) if suite.settings.isolated else 1)
    finally:
        if found.differing:
            run.whole.conclude(_baseline_of(run.whole))
    return found


def _chosen(
    run: Run, suite: Suite, patterns: Sequence[str], sample: int | None, found: Confirmation
) -> list[TrialSummary]:
    """The decided trials to play. Those that are not decided are noted in `found`."""
    planned = {task.id: task.trials for task in run.info.tasks}
    if not patterns and (gone := planned.keys() - {task.id for task in suite.tasks}):
        raise SandboxError(f"The suite no longer has the run's task {min(gone)!r}. Choose the others with --task.")
    ids = [task.id for task in select_tasks(suite.tasks, patterns, (), ()) if task.id in planned]
    if not ids:
        raise SandboxError(f"The run has none of the tasks that --task names. It has {', '.join(list(planned)[:5])}.")
    trials = [each for id in ids for each in run.summaries(id)]
    decided = [each for each in trials if each.verdict != "unresolved"]
    found.differing = {
        (each.task, each.index): run.trial(each.task, each.index).detail for each in trials if each.refuted
    }
    if sample is None or not decided:
        known = {(each.task, each.index) for each in decided} | found.differing.keys()
        everything = ((id, index) for id in ids for index in range(planned[id]))
        found.unchecked = {trial: "it has no verdict to confirm" for trial in everything if trial not in known}
    if sample is None or sample >= len(decided):
        return decided
    # The same run gives the same sample, so that a failure in CI can be seen again.
    positions = random.Random(run.info.started.isoformat()).sample(range(len(decided)), sample)
    return [decided[at] for at in sorted(positions)]


def _identical(run: Run, trials: list[TrialSummary]) -> dict[TrialId, list[int]]:
    """The indexes of the trials that took the same steps to the same grades, under the first of each group."""
    groups: dict[bytes, TrialId] = {}
    members: dict[TrialId, list[int]] = {}
    for each in trials:
        record = run.trial(each.task, each.index)
        # What the model said makes no difference to the backend. Where it spoke does, to a trial that is cut short.
        steps = [
            [e.tool, e.encoded_args, e.answer, e.effect] if isinstance(e, Call) else None for e in record.transcript
        ]
        grades = [grade.passed for grade in record.grades]
        key = to_json([record.task, steps, len(record.exchanges), record.initial, record.final, record.cause, grades])
        first = groups.setdefault(blake2b(key).digest(), (each.task, each.index))
        members.setdefault(first, []).append(each.index)
    return members


def _take(found: Confirmation, run: Run, again: TrialRecord, groups: dict[TrialId, list[int]]) -> list[TrialRecord]:
    """Note the finding for all the trials that one stood for, and return the records that replace theirs."""
    task, indexes = again.task, groups[again.task, again.index]
    found.played += 1
    found.new_calls += again.new_calls
    if again.refuted:
        found.differing |= {(task, index): again.detail for index in indexes}
        return [refute_like(run.trial(task, index), again) for index in indexes]
    if again.verdict == "unresolved":
        found.unchecked |= {(task, index): again.reason for index in indexes}
    else:
        found.agreeing += len(indexes)
    return []


def _baseline_of(run: Run) -> Result | None:
    """The baseline that the run's scores were last judged against, if it is still there."""
    try:
        path = find_result(str(run.folder / RESULT)).baseline_path
        return find_result(str(local_path(path))) if path else None
    except SandboxError:
        return None
