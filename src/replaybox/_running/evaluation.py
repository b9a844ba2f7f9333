"""One evaluation from start to end: plan the trials, run those that are due, store them and score the run."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from replaybox._cassette.cassette import replace_cassette
from replaybox._cassette.lines import storable_text
from replaybox._data.faults import find_fault
from replaybox._data.settings import RECORDING
from replaybox._data.task import by_cassette
from replaybox._errors import SandboxError
from replaybox._files import cassette_path
from replaybox._integrations.hooks import opened
from replaybox._integrations.llm.limiter import Limiter
from replaybox._isolation.clock import real_now
from replaybox._isolation.waiting import is_async
from replaybox._listing import some_of
from replaybox._redaction.secrets import Secrets
from replaybox._running.attempt import Job
from replaybox._running.late_secrets import hide_late_secrets
from replaybox._running.pool import Executor, Pool
from replaybox._running.provenance import cassettes_digest, provenance
from replaybox._running.run_options import RunOptions
from replaybox._running.selection import select_tasks
from replaybox._running.stopping import Stopping, breadth_first, failed_last_time
from replaybox._running.suite_definition import SuiteDefinition
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.variants import (
    Conditions,
    Due,
    DueTrial,
    VariantTrials,
    as_stored,
    plan_variants,
    position_of,
    resumed_variants,
    split_off_first_clean,
)
from replaybox._runs.folders import find_result, find_run, local_path, note_run, portable_path, start_run
from replaybox._runs.records import TrialSummary, Verdict, parse_record, parse_summary
from replaybox._runs.store import DRAFTS, PlannedTask, PlannedVariant, Run, RunInfo
from replaybox._scores.result import Result
from replaybox._scores.scoring import choose_k
from replaybox._trial.backend.hold import BEHIND_OTHERS, CROWDED_OUT
from replaybox._trial.overlap import Overlap
from replaybox._trial.simulation.checks import refuse
lazy from replaybox._running.fault_tools import refuse_misspelt, refuse_unseen, unknown_tools
lazy from replaybox._running.loop_pool import LoopPool
lazy from replaybox._running.more_trials import with_trials
lazy from replaybox._running.verifying.verify_update import check_stale_lines
lazy from replaybox._running.workers.messages import importable
lazy from replaybox._running.workers.processes import run_in_workers
lazy from replaybox._runs.shards import shard_of

NOT_RECORDED = ("miss", "stale", "drift", "outage")
_ENDED_BADLY = (*NOT_RECORDED, "agent-error", "timeout", "max-calls")
_DEFAULT_TRIALS = 8
_DEFAULT_JOBS = 8

importing_for_worker = ContextVar("replaybox_importing_for_worker", default=False)


class Evaluation:
    """A run of a suite. It checks what it can on construction, before a trial runs or a file is written."""

    def __init__(self, suite: SuiteDefinition, options: RunOptions) -> None:
        if importing_for_worker.get():
            raise SandboxError(
                "Each worker imports the suite's file, and this one starts a run when it is imported. Put that under "
                '`if __name__ == "__main__":`.'
            )
        self.suite = suite
        self.options = options
        self._conceal = Secrets(suite.settings.redact).conceal
        self._label = options.label and self._conceal(storable_text(options.label))
        self.stored: Run | None = find_run(options.resume).whole if options.resume else None
        self._variants = resumed_variants(self.stored, suite) if self.stored else plan_variants(suite, options)
        self.info = self._replan(self.stored.info) if self.stored else self._plan()
        self.mode = options.mode or self.info.mode
        self.due = {task.id: trials for task in self.info.tasks if (trials := self._due(task))}
        """The trials to run, by task. Variants take turns, so that a provider's bad hour hits them all alike."""
        self.kept_cassettes: list[str] = []
        """Tasks whose old cassette stays, because the fresh recording did not succeed."""
        self.folder = suite.cassette_folder(local_path(self.info.cassettes) if self.info.cassettes else None)
        self._check_workers()
        self._check_fresh()
        self.baseline = find_result(options.baseline) if options.baseline else None
        self.info.check_gates(self.baseline)
        self._suspects = failed_last_time(self.info, self.baseline) if options.stop_early else set[str]()
        self.stopped: str | None = None
        """Why some trials were not started, if that is so."""
        limiter = None if options.requests_per_minute is None else Limiter(options.requests_per_minute)
        self._settings = suite.settings.model_copy(
            update={"model_limiter": limiter, "simulators": self.info.simulators}
        )

    def run(self, on_trial: Callable[[Verdict], None] = lambda verdict: None) -> Result:
        counts = {id: len(trials) for id, trials in self.due.items()}
        contexts = TaskContexts(self.suite, self._settings, self.mode, self.folder, counts)
        with ExitStack() as last, closing(contexts), self._executor(contexts, sum(counts.values())) as execute:
            faults = [find_fault(each.fault, self.suite.faults) for each in self._variants if each.fault]
            unknown = unknown_tools(faults, contexts)
            refuse_misspelt(unknown)
            run = self._start()
            last.callback(self._hide_late_secrets, run, contexts)
            contexts.drafts = run.folder / DRAFTS if self.info.fresh else None
            if not self.options.resume:
                contexts.exempt_first_recordings()
            due = self.due
            self._stopping = Stopping(run, due, self.options, self.baseline)
            if unknown or any(fault.is_placed_by_seed for fault in faults):
                first, due = split_off_first_clean(due, self._variants)
                self._play(run, contexts, first, execute, on_trial)
                if not self._stopping.reason:
                    refuse_unseen(unknown, run, contexts)
            self._play(run, contexts, due, execute, on_trial)
            self.stopped = self._stopping.reason
        if self.info.fresh:
            self._adopt_drafts(run, contexts)
        return self._finish(run)

    def _play(
        self, run: Run, contexts: TaskContexts, due: Due, execute: Executor, on_trial: Callable[[Verdict], None]
    ) -> None:
        with ExitStack() as files:
            adders = [files.enter_context(part.appending()) for part in run.parts]
            again: list[Job] = []

            def add(line: bytes) -> None:
                adders[position_of(parse_summary(line), self._variants) if run.info.variants else 0](line)

            def deliver(line: bytes, verdict: Verdict) -> None:
                add(line)
                self._stopping.note(line)
                on_trial(verdict)

            def deliver_or_put_off(line: bytes, verdict: Verdict) -> None:
                if verdict == "unresolved" and (job := _second_attempt(line, self._variants)):
                    add(line)
                    again.append(job)
                    contexts.expect_again(job.task)
                else:
                    deliver(line, verdict)

            if due and not self._stopping.reason:
                jobs = self._stopping.admit(self._jobs(run, due))
                execute(jobs, deliver if self.mode == "replay" else deliver_or_put_off)
            for job in again:
                execute([job], deliver)

    @contextmanager
    def _executor(self, contexts: TaskContexts, trials: int) -> Iterator[Executor]:
        options = self.options
        concurrency = min(options.jobs or _DEFAULT_JOBS, trials)
        contexts.overlap = Overlap() if concurrency > 1 else None
        with opened(self._settings):
            if not self.info.fresh:
                outages: Counter[str] = Counter()
                contexts.check(partial(check_stale_lines, outages=outages) if self.mode == "record" else None)
            if self.mode == "replay" and contexts.may_simulate:
                refuse(contexts.check_simulators())
            if not (options.workers or options.dask):
                pool = LoopPool if is_async(self.suite.agent) else Pool
                yield lambda jobs, deliver: pool(contexts, jobs, deliver).run(concurrency)
                return
        if options.workers:
            count = min(options.workers, options.jobs or trials, trials)
            yield partial(run_in_workers, contexts, list(self.due), count)
        elif options.dask:
            from replaybox._running.workers.cluster import connected  # Dask is optional.

            with connected(options.dask, contexts, list(self.due), options.jobs) as execute:
                yield execute

    def _check_workers(self) -> None:
        options = self.options
        if options.dask:
            if self.mode in RECORDING:
                raise SandboxError(
                    "Recording on --dask is refused: machines that share no disk cannot take turns on the backend or "
                    "agree on a cassette's first answers. Record here (--workers is safe), then replay on the cluster."
                )
            if self.mode == "live" and not self.suite.settings.isolated:
                raise SandboxError(
                    "--live on --dask is refused: machines that share no disk cannot take turns on the backend. If "
                    "each trial has a backend of its own, say so with isolated=True; otherwise use --workers."
                )
            if not find_spec("distributed"):
                raise SandboxError("--dask needs Dask. Install it with: pip install 'replaybox[dask]'")
        if options.workers or options.dask:
            importable(self.suite)

    def _check_fresh(self) -> None:
        chosen = {task.id for task in self.info.tasks}
        for name, group in by_cassette(self.suite.tasks).items() if self.info.fresh else ():
            left_out = [task.id for task in group if task.id not in chosen]
            if 0 < len(left_out) < len(group) and cassette_path(self.folder, name).exists():
                raise SandboxError(
                    f"--fresh would replace the cassette of the world {name!r}, and lose what {some_of(left_out)} "
                    "recorded in it. Select all of its tasks, or leave out --fresh."
                )

    def _plan(self) -> RunInfo:
        suite, options = self.suite, self.options
        tasks = select_tasks(suite.tasks, options.tasks, options.tags, options.kinds)
        usual = options.trials or _DEFAULT_TRIALS
        trials = {task.id: usual if options.same_trials else task.trials or usual for task in tasks}
        prompts = self._conceal([storable_text(str(task.prompt)) for task in tasks])
        whole = RunInfo(
            suite=suite.name,
            source=portable_path(Path(suite.source)) if Path(suite.source).is_absolute() else suite.source,
            cassettes=portable_path(options.cassettes.absolute()) if options.cassettes else None,
            mode=options.mode or "replay",
            fresh=options.fresh,
            simulators=options.simulators,
            k=choose_k(trials, options.k),
            min_pass_k=options.min_pass_k,
            label=self._label,
            started=real_now(),
            **as_stored(self._variants, Secrets(suite.settings.redact)),
            provenance=provenance(suite.root, suite.tasks),
            tasks=tuple(
                PlannedTask(
                    id=task.id, kind=task.kind, tags=task.tags, world=task.world, prompt=prompt, trials=trials[task.id]
                )
                for task, prompt in zip(tasks, prompts, strict=True)
            ),
        )
        return shard_of(whole, *options.shard) if options.shard else whole

    def _replan(self, info: RunInfo) -> RunInfo:
        options = self.options
        if info.suite != self.suite.name:
            raise SandboxError(f"That run is of the suite {info.suite!r}, not {self.suite.name!r}. Pass its suite.")
        if gone := {task.id for task in info.tasks} - {task.id for task in self.suite.tasks}:
            raise SandboxError(f"The suite no longer has the run's task {min(gone)!r}. Start a new run.")
        if options.mode and (options.mode == "live") != (info.mode == "live"):
            raise SandboxError(f"A run in {info.mode} mode cannot be finished in {options.mode} mode.")
        if options.trials:
            exempt = {task.id for task in self.suite.tasks if task.trials and not options.same_trials}
            info = with_trials(info, options.trials, exempt)
        changes = {
            "k": choose_k({task.id: task.trials for task in info.whole or info.tasks}, options.k or info.k),
            "min_pass_k": options.min_pass_k,
            "label": self._label,
            "simulators": options.simulators and info.simulators,
            "cassettes": options.cassettes and portable_path(options.cassettes.absolute()),
        }
        return info.model_copy(update={name: value for name, value in changes.items() if value is not None})

    def _due(self, task: PlannedTask) -> list[DueTrial]:
        decided = {
            (each.index, at)
            for at, part in enumerate(self.stored.parts if self.stored else ())
            for each in part.summaries(task.id)
            # Unless the backend is asked, the cassette would give a refuted trial the same false answer again.
            if each.verdict != "unresolved" or (each.refuted and self.mode != "record")
        }
        planned = product(range(task.trials), range(len(self._variants)))
        return [DueTrial(*each) for each in planned if each not in decided]

    def _start(self) -> Run:
        if self.stored is None:
            self.stored = start_run(self.info, self.options.out)
        else:
            self.stored.save_info(self.info)
            note_run(self.stored)
        return self.stored

    def _jobs(self, run: Run, due: Due) -> Iterator[Job]:
        pairs = zip(run.parts, self._variants, strict=True)
        variants = [VariantTrials(part, variant.params, self.suite) for part, variant in pairs]
        order: Iterable[tuple[str, DueTrial]] = ((id, each) for id, trials in due.items() for each in trials)
        if self.options.stop_early or self.options.max_cost is not None:
            order = breadth_first(due, self.info.tasks, self._suspects)
        for id, (index, at) in order:
            yield Job(id, index, *variants[at].start(id, index))

    def _hide_late_secrets(self, run: Run, contexts: TaskContexts) -> None:
        with opened(self._settings):
            self.info = hide_late_secrets(run, contexts)

    def _finish(self, run: Run) -> Result:
        if self.mode != "live":
            cassettes = cassettes_digest(cassette_path(self.folder, name) for name in by_cassette(self.suite.tasks))
            run.save_info(self.info.model_copy(update={"provenance": self.info.provenance | {"cassettes": cassettes}}))
        result = run.conclude(self.baseline)
        if self.stopped:
            return result.model_copy(update={"gate_reason": f"{result.gate_reason} (stopped early: {self.stopped})"})
        return result

    def _adopt_drafts(self, run: Run, contexts: TaskContexts) -> None:
        chosen = {task.id for task in self.info.tasks}
        for group in by_cassette(task for task in self.suite.tasks if task.id in chosen).values():
            ids = [task.id for task in group]
            draft, cassette = contexts.draft(ids[0]), contexts.lasting_path(ids[0])
            if draft is None:
                continue
            ended_badly = any(_ended_badly(each) for id in ids for each in run.summaries(id))
            if (ended_badly or self.stopped) and cassette.exists():
                self.kept_cassettes += ids
            elif draft.exists():
                replace_cassette(cassette, draft)
        if not self.kept_cassettes:
            run.save_info(self.info.model_copy(update={"fresh": False}))
            self.info = run.info
            shutil.rmtree(run.folder / DRAFTS, ignore_errors=True)


def _ended_badly(trial: TrialSummary) -> bool:
    """An agent that died of a fault has still recorded all that it needs."""
    return trial.cause in (NOT_RECORDED if trial.struck else _ENDED_BADLY) or bool(trial.stopped_by)


def _second_attempt(line: bytes, variants: Sequence[PlannedVariant]) -> Job | None:
    """For an unresolved trial that others kept from the backend, to be played when they have ended.

    What the model has said is played back, so it is not asked twice.
    """
    record = parse_record(line)
    # Playing the model back takes no time, and would hand a trial that timed out more of it than the others had.
    if CROWDED_OUT.message in record.detail or (BEHIND_OTHERS in record.detail and not record.exchanges):
        variant = variants[position_of(record, variants)]
        conditions = Conditions(record.variant, variant.params, variant.fault, record.calls_spared)
        return Job(record.task, record.index, line if record.exchanges else None, conditions)
    return None
