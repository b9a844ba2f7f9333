"""Grade a stored run's outcomes with today's graders, as a new run. No agent and no tool runs."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from replaybox._cassette.entry import Entry
from replaybox._cassette.lines import from_json, to_json
from replaybox._data.outcome import Outcome, ReferenceCalls
from replaybox._data.task import Task
from replaybox._errors import SandboxError
from replaybox._integrations.hooks import opened
from replaybox._integrations.llm.prices import BilledRequest
from replaybox._isolation.clock import real_now
from replaybox._isolation.waiting import AWAITING
from replaybox._redaction.placeholders import MARK, PLACEHOLDER
from replaybox._regrading.consistency import Consistency
from replaybox._regrading.labels import add_labels, load_labels
from replaybox._running.grading import apply_grades, grade, price
from replaybox._running.loading import cassettes_of, settings_of
from replaybox._running.provenance import graders_digest
from replaybox._running.reference_calls import run_reference
from replaybox._running.suite import Suite
from replaybox._running.task_contexts import TaskContexts
from replaybox._runs.folders import start_run
from replaybox._runs.records import Grade, TrialRecord, parse_record
from replaybox._runs.store import Run
from replaybox._scores.result import Result
from replaybox._scores.scoring import choose_k
from replaybox._trial.database import TaskDatabase

_SEES_PLACEHOLDERS = "it now says otherwise, but sees placeholders where it saw secrets. Run the suite again."


class Changed(NamedTuple):
    """A trial whose verdict is not what it was."""

    task: str
    trial: int
    before: str
    after: str
    reason: str


class Regraded(NamedTuple):
    """The new run, and how it differs from the old."""

    run: Run
    result: Result
    changed: list[Changed]
    consistency: Consistency
    redacted: int
    """Trials in which the graders saw a placeholder where the first grading saw a secret."""


def regrade(
    old: Run,
    suite: Suite,
    *,
    times: int = 1,
    jobs: int = 8,
    k: int | None = None,
    min_pass_k: float | None = None,
    baseline: Result | None = None,
    label: str | None = None,
    out: Path | None = None,
) -> Regraded:
    """Each outcome is graded `times` times. The first counts: a vote would hide the noise that every real run has."""
    tasks = {task.id: task for task in suite.tasks}
    if gone := [task.id for task in old.info.tasks if task.id not in tasks]:
        raise SandboxError(f"The suite no longer has the run's task {gone[0]!r}, so nothing can grade it. Put it back.")
    if out and out.resolve() == old.folder.resolve():
        raise SandboxError("--out is the folder of the run being graded. A regrade is a new run: pass another folder.")
    k = choose_k({task.id: task.trials for task in old.info.tasks}, k or old.info.k)
    labels = [load_labels(part) for part in old.parts]

    contexts = TaskContexts(suite, settings_of(old, suite), "replay", cassettes_of(old, suite), {})
    changes = {
        "k": k,
        "min_pass_k": old.info.min_pass_k if min_pass_k is None and baseline is None else min_pass_k,
        "label": contexts.secrets.conceal(label) or old.info.label,
        "fresh": False,
        "started": real_now(),
        "provenance": old.info.provenance | {"graders": graders_digest(suite.tasks)},
        "tasks": tuple(
            task.model_copy(update={"kind": tasks[task.id].kind, "tags": tasks[task.id].tags})
            for task in old.info.tasks
        ),
    }
    info = old.info.model_copy(update=changes)
    info.check_gates(baseline)
    new = start_run(info, out)
    with opened(suite.settings), closing(contexts):
        regrader = _Regrader(old, tasks, contexts, times)
        for before, after, own_labels in zip(old.parts, new.parts, labels, strict=True):
            with after.appending() as add:
                asyncio.run(regrader.run(before, jobs, add))
            if own_labels:
                add_labels(after, own_labels)
    return Regraded(new, new.conclude(baseline), sorted(regrader.changed), regrader.consistency, regrader.redacted)


class _Regrader:
    """Grades a run's trials again, several at a time, and notes what changes."""

    def __init__(self, old: Run, tasks: dict[str, Task], contexts: TaskContexts, times: int) -> None:
        self.changed: list[Changed] = []
        self.consistency = Consistency(times)
        self.redacted = 0
        self._old = old
        self._contexts = contexts
        self._tasks = {planned.id: self._as_asked(tasks[planned.id], planned.prompt) for planned in old.info.tasks}

    def _as_asked(self, task: Task, prompt: str) -> Task:
        """A judge must see the prompt that the agent was given, even if it has been reworded since."""
        reworded = isinstance(task.prompt, str) and self._contexts.secrets.conceal(task.prompt) != prompt
        return task.model_copy(update={"prompt": prompt}) if reworded else task

    async def run(self, part: Run, jobs: int, add: Callable[[bytes], None]) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(jobs))
        trials = part.trials()
        variant = f" with {part.info.variant_name}" if self._old.info.variants else ""
        await asyncio.gather(*(self._work(trials, add, variant) for _ in range(jobs)))

    async def _work(self, trials: Iterator[TrialRecord], add: Callable[[bytes], None], variant: str) -> None:
        for stored in trials:
            task = self._tasks[stored.task]
            seen, used = self._revealed(stored), set[Entry]()
            bill: list[BilledRequest] = []
            # The outcome is new each time, so that a grader which changes what it reads cannot sway its next grade.
            gradings = [
                await grade(self._outcome(seen, task, used), AWAITING, bill) for _ in range(self.consistency.times)
            ]
            self.consistency.add(stored.task, stored.index, gradings)
            grades = gradings[0]
            if self._hides_secrets(seen):
                self.redacted += 1
                grades = _doubting(grades, stored.grades)
            record = _regraded(stored, grades)
            record.judge_cost, record.judge_unpriced = await price(bill, AWAITING)
            record.used = sorted({*stored.used, *(entry.fingerprint() for entry in used)})
            add(record.line(self._contexts.secrets))
            if record.verdict != stored.verdict:
                reason = self._contexts.secrets.conceal(record.reason)
                self.changed.append(
                    Changed(stored.task + variant, stored.index, stored.verdict, record.verdict, reason)
                )

    def _revealed(self, stored: TrialRecord) -> TrialRecord:
        """The trial with its secrets put back, if this machine knows them."""
        if MARK.encode() in (text := to_json(stored)):
            with suppress(SandboxError):
                return parse_record(to_json(self._contexts.secrets.reveal(from_json(text))))
        return stored

    def _hides_secrets(self, trial: TrialRecord) -> bool:
        """Whether a placeholder stands where the first grading saw a secret."""
        if MARK.encode() not in to_json(trial):
            return False
        if self._old.info.mode == "live":
            return bool(_placeholders([trial.output, trial.transcript, trial.final]))
        # What came from a cassette was a placeholder from the start.
        given: set[str] = set()
        for call in trial.calls:
            if _placeholders(call.encoded_args) - given:
                return True
            if call.source in ("cassette", "live", "simulator"):
                given |= _placeholders(call.answer)
        final = trial.final
        return bool(_placeholders([trial.output, trial.transcript, final.local, final.files, final.database]) - given)

    def _outcome(self, record: TrialRecord, task: Task, used: set[Entry]) -> Outcome:
        def state_after(calls: ReferenceCalls) -> Outcome:
            if self._old.info.mode == "live":
                raise SandboxError("a live run has no cassette to give the state after reference calls.")
            return run_reference(self._contexts.get(task.id), calls, used)

        stored = record.final.database
        database = TaskDatabase.of(task, self._contexts.settings) if stored else None
        seed_rows = database.seed_rows if stored and database and database.is_seed_of(stored) else None
        return record.outcome(task, self._contexts.settings, state_after, seed_rows)


def _placeholders(stored: object) -> set[str]:
    return set(PLACEHOLDER.findall(to_json(stored).decode()))


def _doubting(grades: list[Grade], earlier: list[Grade]) -> list[Grade]:
    """No verdict where redaction may be why a grader changed its mind: a leak would otherwise pass."""
    before = {each.grader: each for each in earlier}

    def has_changed(new: Grade) -> bool:
        old = before.get(new.grader, new)
        return {old.passed, new.passed} == {True, False} or old.reason.endswith(_SEES_PLACEHOLDERS)

    return [
        Grade(each.grader, None, f"{each.grader}: {_SEES_PLACEHOLDERS}", "grader-error") if has_changed(each) else each
        for each in grades
    ]


def _regraded(stored: TrialRecord, grades: list[Grade]) -> TrialRecord:
    """The trial with what its old grades said of it undone, and the new ones applied. Why it stopped stands."""
    if stored.stopped_by:
        headline = stored.detail.partition("\n")[0]
        record = replace(stored, cause=stored.stopped_by, stopped_by="", reason=f"{stored.stopped_by}: {headline}")
    elif not stored.finished:
        record = replace(stored)
    else:
        record = replace(stored, cause="", reason="", detail="", advice="", recordable=False)
    apply_grades(record, grades)
    return record
