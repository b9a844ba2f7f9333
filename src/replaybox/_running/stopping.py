"""Stop starting trials once the budget is spent or the gate's verdict is certain. Those under way finish."""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from replaybox._errors import SandboxError
from replaybox._isolation.stopwatch import now
from replaybox._listing import some_of
from replaybox._running.attempt import Job
from replaybox._running.run_options import RunOptions
from replaybox._running.variants import Due, DueTrial
from replaybox._runs.folders import find_result, known_runs
from replaybox._runs.records import TrialSummary, parse_summary
from replaybox._runs.store import RESULT, PlannedTask, Run, RunInfo
from replaybox._scores.metrics import Tally
from replaybox._scores.prospects import OpenTally, Prospect, all_of, prospect
from replaybox._scores.result import GATING_KINDS, Result
from replaybox._scores.variants import conditions, counterpart

_RUNS_LOOKED_AT = 10
_FREE_SECONDS = 0.5
_SHARE_OF_TIME = 0.1
"""Looking at the gate takes longer the more tasks there are, so among quick trials it is not done before each one."""


def failed_last_time(info: RunInfo, baseline: Result | None) -> set[str]:
    """The tasks that failed in the latest run that decided a trial of theirs; with no such run, in the baseline."""
    failed: dict[str, bool] = {}
    for result in _latest_first(baseline):
        if result.suite == info.suite:
            tasks = [task for each in result.variants or [result] for task in each.tasks]
            found = {task.id: False for task in tasks if task.passed} | {task.id: True for task in tasks if task.failed}
            failed = found | failed
        if all(task.id in failed for task in info.tasks):
            break
    return {id for id, has_failed in failed.items() if has_failed}


def _latest_first(baseline: Result | None) -> Iterator[Result]:
    for folder in known_runs()[:_RUNS_LOOKED_AT]:
        with suppress(SandboxError):  # Only the order of trials depends on it.
            yield find_result(folder / RESULT)
    if baseline:
        yield baseline


def breadth_first(due: Due, tasks: Iterable[PlannedTask], suspects: Collection[str]) -> list[tuple[str, DueTrial]]:
    """Each task once before any twice, `suspects` first. After that, tasks that never gate wait for the others."""
    gating = {task.id for task in tasks if task.kind in GATING_KINDS}

    def place(entry: tuple[str, DueTrial]) -> tuple[bool, int, bool, bool]:
        id, (index, _) = entry
        return index > 0 and id not in gating, index, id not in gating, id not in suspects

    return sorted(((id, trial) for id, trials in due.items() for trial in trials), key=place)


class _Variant:
    """The counts of one variant's trials, as they come in."""

    def __init__(self, part: Run, to_come: Mapping[str, int], baseline: Result | None) -> None:
        self._info = info = part.info
        self._baseline = baseline and counterpart(baseline, conditions(info.params, info.fault))
        self._to_come = Counter(to_come)
        self._verdicts = Counter((each.task, each.verdict) for each in part.summaries())
        self.awaits_fault = bool(info.fault) and not any(
            each.struck and each.verdict != "unresolved" for each in part.summaries()
        )
        self._prospect: Prospect | None = None

    def add(self, trial: TrialSummary) -> None:
        self._to_come[trial.task] -= 1
        self._verdicts[trial.task, trial.verdict] += 1
        self.awaits_fault = self.awaits_fault and not trial.struck
        self._prospect = None

    def prospect(self) -> Prospect:
        if self._prospect is None:
            tasks = [OpenTally(self._tally(task), self._to_come[task.id]) for task in self._info.tasks]
            self._prospect = prospect(tasks, self._info.k, self._info.min_pass_k, self._baseline)
        return self._prospect

    def _tally(self, task: PlannedTask) -> Tally:
        passed, failed = self._verdicts[task.id, "passed"], self._verdicts[task.id, "failed"]
        return Tally(task.id, task.kind, task.trials, passed, failed)


class Stopping:
    """Sees each finished trial, and decides whether the next may start."""

    def __init__(self, run: Run, due: Due, options: RunOptions, baseline: Result | None) -> None:
        self.reason: str | None = None
        """Why trials were left out, if any were."""
        self._budget = options.max_cost
        self._spent = 0.0
        self._unpriced: set[str] = set()
        self._paid_before = {(each.variant, each.task, each.index): each.cost or 0 for each in run.summaries()}
        self._variants = [
            _Variant(part, Counter(id for id, trials in due.items() for each in trials if each.variant == at), baseline)
            for at, part in enumerate(run.parts if options.stop_early else ())
        ]
        self._began, self._spent_looking = now(), 0.0
        self._mutex = threading.Lock()

    def note(self, line: bytes) -> None:
        if self._budget is None and not self._variants:
            return
        trial = parse_summary(line)
        with self._mutex:
            # A resumed trial's model is played back as far as it got, which costs nothing again.
            paid = self._paid_before.get((trial.variant, trial.task, trial.index), 0)
            self._spent += max((trial.cost or 0) - paid, 0) + (trial.judge_cost or 0)
            self._unpriced.update(trial.unpriced, trial.judge_unpriced)
            if self._variants:
                self._variants[max(trial.variant - 1, 0)].add(trial)

    def admit(self, jobs: Iterable[Job]) -> Iterator[Job]:
        for job in jobs:
            with self._mutex:
                self.reason = self.reason or self._over_budget() or self._settled()
            if self.reason:
                return
            yield job

    def _over_budget(self) -> str | None:
        if self._budget is None:
            return None
        if self._unpriced:
            return f"--max-cost cannot be kept to, since there is no price for {some_of(sorted(self._unpriced))}"
        return f"--max-cost of ${self._budget:g} was reached" if round(self._spent, 10) >= self._budget else None

    def _settled(self) -> str | None:
        start = now()
        is_affordable = self._spent_looking <= _FREE_SECONDS + _SHARE_OF_TIME * (start - self._began)
        # A fault that never strikes is an error, whatever the trials' verdicts.
        if not (self._variants and is_affordable) or any(each.awaits_fault for each in self._variants):
            return None
        is_settled = all_of(each.prospect() for each in self._variants).is_settled
        self._spent_looking += now() - start
        return "no further trial could change the gate's verdict" if is_settled else None
