"""Play one trial, from opening its world to the line that is stored. Where and when it runs is up to `pool`."""

import hashlib
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple
lazy import asyncio

from msgspec.structs import replace

from replaybox._data.outcome import Outcome
from replaybox._data.stops import Stop
from replaybox._data.transcript import Call, Event, Message
from replaybox._errors import SandboxError, TrialStopped
from replaybox._integrations.http.frozen_models import refuse_recorded_agent
from replaybox._integrations.llm.prices import BilledRequest
from replaybox._integrations.llm.script import Script
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._isolation.callers import caller
from replaybox._isolation.hook_errors import explained, is_ours
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._running.grading import apply_grades, describe_error, grade, price, user_traceback
from replaybox._running.reference_calls import run_reference
from replaybox._running.retracing import confirmation, refuted_at, to_retrace
from replaybox._running.suite_definition import SuiteDefinition
from replaybox._running.variants import NO_CONDITIONS, Conditions
from replaybox._runs.records import Cause, Grade, TrialRecord, Verdict
from replaybox._trial.backend.outage import Outage, causes, outage_in
from replaybox._trial.dispatch import trial_of
from replaybox._trial.running_trial import RunningTrial
from replaybox._trial.task_context import TaskContext
from replaybox._trial.view import Trial
from replaybox._values import describe

_Agent = Callable[[Trial], Any]
_TICK = 0.005
_TICKS = 200
"""A second, counted in ticks so that a pause of the whole process, which stops the work too, is no part of it."""
_LONGEST_IN_QUEUE = 10


class Job(NamedTuple):
    """One trial that is due to run."""

    task: str
    index: int  # type: ignore[assignment]  # Shadows tuple.index.
    earlier: bytes | None = None
    """The stored line of an unresolved trial that this one continues."""
    conditions: Conditions = NO_CONDITIONS

    def record(self, verdict: Verdict, cause: Cause, reason: str, transcript: list[Event]) -> TrialRecord:
        """For a trial that did not get to its own conclusion."""
        record = TrialRecord(self.task, self.index, verdict, cause, reason, detail=reason, transcript=transcript)
        record.variant, record.calls_spared = self.conditions.variant, self.conditions.calls_spared
        record.struck = any(call.fault for call in record.calls)
        return record


class Attempt:
    """Plays a trial's agent, then grades what it did."""

    def __init__(
        self, agent: _Agent, task_context: TaskContext, index: int, earlier: TrialRecord | None, then_live: bool = True
    ):
        self._agent = agent
        self._earlier = earlier
        self.trial = RunningTrial(task_context, index, to_retrace(task_context, earlier))
        if earlier:
            then_live = then_live and not task_context.is_confirming
            MODEL_TRAFFIC.of(self.trial).script = Script(earlier.exchanges, then_live, earlier.calls)
        self.record = TrialRecord(task_context.task.id, index, "unresolved", clock=task_context.clock)
        self.error: BaseException | None = None
        self.outcome: Outcome | None = None
        self.grading_since: float | None = None
        self._output: Any = None
        self._claim = threading.Lock()

    def vary(self, conditions: Conditions, suite: SuiteDefinition) -> None:
        self.trial.vary(conditions.params, conditions.placed_fault(suite))
        self.record.variant, self.record.calls_spared = conditions.variant, conditions.calls_spared

    def claim(self) -> bool:
        """True for the first to ask, who must conclude the trial: its own thread, or the watchdog."""
        return self._claim.acquire(blocking=False)

    async def play(self, wait: Waiter) -> None:
        trial = self.trial
        with suppress(TrialStopped), trial.entered():
            await trial.answering.take_turn(wait, is_first=trial.view.index == 0)
            await trial.answering.begin(wait)
            try:
                self._output = await wait.settle(self._agent(trial.view))
            except BaseException as error:  # sys.exit and a stray cancellation are the agent's failures too.
                self.error = error
                for cause in filter(is_ours, causes(error)):
                    trial.fail(explained(cause))
            if isinstance(self._output, GeneratorType | AsyncGeneratorType):
                fix = "Read it to its end inside the agent, and return the final answer."
                trial.fail(SandboxError(f"The agent returned a generator, which has not run. {fix}"))
            if hold := trial.answering.hold:
                hold.is_agent_running = False
                timeouts = (each for each in causes(self.error) if isinstance(each, TimeoutError)) if self.error else ()
                hold.note_impatience(has_timed_out=any(timeouts) and not _is_from_fault(trial, self.error))
            await _wait_for_leftovers(trial, wait)
            trial.check_time()
            trial.check()
            self.record.finished = self.error is None
            if self.record.finished:
                refuse_recorded_agent(trial)
            if self.record.finished or trial.mode == "live":
                await trial.answering.take_snapshot(wait)

    async def conclude(self, wait: Waiter) -> TrialRecord:
        """Close the world and grade what it holds. Raises if the suite has a mistake."""
        trial, record = self.trial, self.record
        self.grading_since = now()
        record.seconds = round(trial.stopwatch.elapsed(), 4)
        initial, final = trial.close()
        if trial.fault:
            raise trial.fault
        record.finished = record.finished and trial.stopped is None
        record.initial, record.final, record.output = initial.stored(), final.stored(), describe(self._output)
        self._note_traffic()
        record.cost, record.unpriced = await price(MODEL_TRAFFIC.of(trial).bill, wait)
        self._note_ending()
        earlier, script = self._earlier, MODEL_TRAFFIC.of(trial).script
        if earlier and script and (difference := trial.answering.difference):
            return refuted_at(earlier, difference, record, script.played)
        if strayed := self._strayed():
            assert self._earlier
            note = f"\n\nTried again, it did not retrace its steps, so this stands: {strayed}"
            return replace(self._earlier, detail=self._earlier.detail.partition("\n\nTried again")[0] + note)
        used, rules = trial.answering.used, trial.rules_in_use
        reference = partial(run_reference, trial.task_context, used=used, called=rules, record=record)
        task, stopped = trial.task_context.task, not record.finished
        happened = self._output, record.transcript, initial, final, record.clock
        self.outcome = Outcome(task, *happened, reference, stopped, trial.settings, rules)
        bill: list[BilledRequest] = []
        paid = earlier.grades if earlier and trial.task_context.is_confirming else None
        grades = await grade(self.outcome, wait, bill, may_go_live=trial.mode != "replay", paid=paid)
        if record.finished and not all(each.passed for each in grades) and (outage := outage_behind(trial, None)):
            # The agent hid the provider's failure and gave up. Only a broken guard is then its own fault.
            self._note_stop(outage)
            record.finished, self.outcome.stopped = False, True
            grades = await grade(self.outcome, wait, bill, paid=paid)
        apply_grades(record, grades)
        record.judge_cost, record.judge_unpriced = await price(bill, wait)
        if not (trial.stopped or trial.settings.setup) and trial.cassette and trial.cassette.index.writes:
            record.recordable = False  # The state that a grader missed cannot be had from a backend that has moved on.
        record.used = sorted({entry.fingerprint() for entry in used})
        record.added = sorted(trial.answering.added.intersection(record.used))
        if earlier and trial.task_context.is_confirming:
            return confirmation(earlier, record, trial.answering.unchecked)
        record.refuted = bool(earlier and earlier.refuted) and record.verdict == "unresolved"
        return record

    def without_grades(self) -> TrialRecord:
        """The record of a trial whose graders never came back."""
        record = replace(self.record)
        apply_grades(record, [Grade("graders", None, "a grader did not finish in time", "grader-error")])
        return record

    def unretraced(self) -> Call | None:
        """The first call of the earlier trial that this one did not make."""
        trial = self.trial
        script = MODEL_TRAFFIC.of(trial).script
        assert script
        made = [replace(call, encoded_args=trial.secrets.conceal(call.encoded_args)) for call in self.record.calls]
        return script.unretraced(made, trial.rules_in_use)

    def _note_traffic(self) -> None:
        trial, record, traffic = self.trial, self.record, MODEL_TRAFFIC.of(self.trial)
        record.transcript, record.exchanges = list(trial.transcript), list(traffic.exchanges)
        record.model, record.input_tokens, record.output_tokens = traffic.model_name, *traffic.tokens.values()
        record.ignored = {name: rules.ignore for name, rules in trial.rules_in_use.items() if rules.ignore}
        record.struck = bool(trial.answering.fault and trial.answering.fault.has_struck)
        record.simulated = trial.answering.rests_on_simulators
        simulator = trial.answering.simulator
        record.simulated_unchecked = bool(simulator and simulator.has_answered_unchecked)
        if trial.mode == "record":
            record.notices = [*trial.secrets.notices(), *trial.answering.notices]
            record.new_calls = trial.answering.new_calls
            record.reused_calls = sum(call.effective.source == "cassette" for call in record.calls)
        if traffic.exchanges:
            system = (each.text for each in record.transcript if isinstance(each, Message) and each.role == "system")
            record.instructions = hashlib.sha256(next(system, "").encode(errors="replace")).hexdigest()[:12]

    def _note_ending(self) -> None:
        trial, error = self.trial, self.error
        if trial.stopped:
            self._note_stop(trial.stopped)
        elif error is None:
            return
        elif outage := outage_behind(trial, error):
            self._note_stop(outage)
        elif trial.answering.simulator and (stop := trial.answering.simulator.excuse_for_error(causes(error))):
            self._note_stop(stop)
        else:
            self.record.cause, self.record.detail = "agent-error", user_traceback(error)
            self.record.reason = f"the agent raised {describe_error(error)}"

    def _note_stop(self, stop: Stop) -> None:
        record, headline = self.record, stop.message.partition("\n")[0]
        record.cause, record.detail = stop.cause, stop.message
        record.advice, record.recordable = stop.advice, stop.recordable
        if stop.cause == "miss":
            record.missed = next((call.tool for call in record.calls if call.source == "miss"), "")
            record.private_copy = stop.private_copy
        record.reason = headline if stop.cause in ("timeout", "max-calls") else f"{stop.cause}: {headline}"

    def _strayed(self) -> str | None:
        """How a continued trial left the steps of its earlier self. Its verdict would be a second roll of the dice."""
        trial, earlier, script = self.trial, self._earlier, MODEL_TRAFFIC.of(self.trial).script
        if earlier is None or script is None or not script.then_live:
            return None
        if trial.stopped and trial.stopped.cause in ("drift", "outage") and script.played < len(script.exchanges) - 1:
            return trial.stopped.message
        made = self.record.calls
        if call := self.unretraced():
            return f"it did not call {call}" + (f" ({self.record.reason})" if self.record.reason else "")
        is_same = len(made) == len(earlier.calls) and trial.secrets.conceal(self.record.output) == earlier.output
        return "it ended differently" if earlier.finished and not is_same else None


def _is_from_fault(trial: RunningTrial, error: BaseException | None) -> bool:
    fault = trial.answering.fault
    return bool(fault and error and any(cause in fault.errors for cause in causes(error)))


def outage_behind(trial: RunningTrial, error: BaseException | None) -> Stop | None:
    """The failed request to the model or the backend that explains why a trial went wrong, if one does."""
    if _is_from_fault(trial, error):
        return None
    if outage := MODEL_TRAFFIC.of(trial).model_outage:
        return Stop("outage", f"the model's provider failed ({outage})")
    failures = trial.answering.backend_failures
    # An `Outage` among them is a 5xx or the like, for which the agent raises an error of its own.
    is_theirs = any(isinstance(failure, Outage) or (error and failure in causes(error)) for failure in failures)
    found = outage_in(error) if error and is_theirs else None
    return Stop("outage", f"the backend failed ({found})") if found else None


async def _wait_for_leftovers(trial: RunningTrial, wait: Waiter) -> None:
    """Give what an agent has left running a moment to make its calls, so that guards see them."""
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
