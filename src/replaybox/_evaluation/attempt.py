"""Play one trial, from opening its world to the line that is stored. Where and when it runs is up to `pool`."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple

from msgspec.structs import replace

from replaybox._cassette.codec import describe
from replaybox._errors import SandboxError, TrialStopped
from replaybox._evaluation.grading import apply_grades, describe_error, grade, user_traceback
from replaybox._evaluation.records import Grade, TrialRecord
from replaybox._sandbox.misses import Stop
from replaybox._sandbox.outcome import Outcome
from replaybox._sandbox.rehearsal import rehearse
from replaybox._sandbox.script import Script
from replaybox._sandbox.stage import Stage
from replaybox._sandbox.stopwatch import now
from replaybox._sandbox.transcript import Call, Message
from replaybox._sandbox.trial import Trial
from replaybox._sandbox.waiting import Waiter
from replaybox._sandbox.world import World

Agent = Callable[[Trial], Any]


class Job(NamedTuple):
    task: str
    index: int  # type: ignore[assignment]  # Shadows tuple.index.
    earlier: bytes | None = None
    """The stored line of an unresolved trial that this one continues."""


class Attempt:
    def __init__(self, agent: Agent, stage: Stage, index: int, earlier: TrialRecord | None, then_live: bool = True):
        self._agent = agent
        self._earlier = earlier
        self.world = World(stage, index, Script(earlier.exchanges, then_live, earlier.calls) if earlier else None)
        self.record = TrialRecord(stage.task.id, index, "unresolved", clock=stage.clock)
        self.error: BaseException | None = None
        self.outcome: Outcome | None = None
        self.grading_since: float | None = None
        self._output: Any = None
        self._claim = threading.Lock()

    def claim(self) -> bool:
        """True for the first to ask, who must conclude the trial: its own thread, or the watchdog."""
        return self._claim.acquire(blocking=False)

    async def play(self, wait: Waiter) -> None:
        world = self.world
        with suppress(TrialStopped), world.entered():
            await world.begin(wait)
            try:
                self._output = await wait.settle(self._agent(world.trial))
            except BaseException as error:  # sys.exit and a stray cancellation are the agent's failures too.
                self.error = error
            if isinstance(self._output, GeneratorType | AsyncGeneratorType):
                fix = "Read it to its end inside the agent, and return the final answer."
                world.fail(SandboxError(f"The agent returned a generator, which has not run. {fix}"))
            world.check_time()
            world.check()
            self.record.finished = self.error is None
            if self.record.finished or world.mode == "live":
                await world.take_snapshot(wait)

    async def conclude(self, wait: Waiter) -> TrialRecord:
        """Close the world and grade what it holds. Raises if the suite has a mistake."""
        world, record = self.world, self.record
        self.grading_since = now()
        record.seconds = round(world.stopwatch.elapsed(), 4)
        initial, final = world.close()
        if world.fault:
            raise world.fault
        record.finished = record.finished and world.stopped is None
        record.initial, record.final, record.output = initial.stored(), final.stored(), describe(self._output)
        self._note_traffic()
        self._note_ending()
        if strayed := self._strayed():
            assert self._earlier
            note = f"\n\nTried again, it did not retrace its steps, so this stands: {strayed}"
            return replace(self._earlier, detail=self._earlier.detail.partition("\n\nTried again")[0] + note)
        used = world.player.used if world.player else set()
        reference = partial(rehearse, world.stage, used=used)
        task, stopped = world.trial.task, not record.finished
        self.outcome = Outcome(
            task, self._output, record.transcript, initial, final, record.clock, reference, stopped, world.settings
        )
        grades = await grade(self.outcome, wait, may_go_live=world.mode != "replay")
        if record.finished and not all(each.passed for each in grades) and (outage := world.outage_behind(None)):
            # The agent hid the provider's failure and gave up. Only a broken guard is then its own fault.
            self._note_stop(outage)
            record.finished, self.outcome.stopped = False, True
            grades = await grade(self.outcome, wait)
        apply_grades(record, grades)
        record.used = sorted({entry.fingerprint() for entry in used})
        return record

    def without_grades(self) -> TrialRecord:
        """The record of a trial whose graders never came back."""
        record = replace(self.record)
        apply_grades(record, [Grade("graders", None, "a grader did not finish in time", "grader-error")])
        return record

    def unretraced(self) -> Call | None:
        """The first call of the earlier trial that this one did not make."""
        world = self.world
        assert world.script
        made = [replace(call, encoded_args=world.secrets.conceal(call.encoded_args)) for call in self.record.calls]
        return world.script.unretraced(made, world.rules_in_use)

    def _note_traffic(self) -> None:
        world, record = self.world, self.record
        record.transcript, record.exchanges = list(world.transcript), list(world.exchanges)
        record.model, record.input_tokens, record.output_tokens = world.model_name, *world.tokens.values()
        record.ignored = {name: rules.ignore for name, rules in world.rules_in_use.items() if rules.ignore}
        if world.mode == "record":
            record.new_calls = world.new_calls
            record.reused_calls = sum(call.source == "cassette" for call in record.calls)
        if world.exchanges:
            system = (each.text for each in record.transcript if isinstance(each, Message) and each.role == "system")
            record.instructions = hashlib.sha256(next(system, "").encode(errors="replace")).hexdigest()[:12]

    def _note_ending(self) -> None:
        world, error = self.world, self.error
        if world.stopped:
            self._note_stop(world.stopped)
        elif error is None:
            return
        elif outage := world.outage_behind(error):
            self._note_stop(outage)
        else:
            self.record.cause, self.record.detail = "agent-error", user_traceback(error)
            self.record.reason = f"the agent raised {describe_error(error)}"

    def _note_stop(self, stop: Stop) -> None:
        record, headline = self.record, stop.message.partition("\n")[0]
        record.cause, record.detail, record.advice, record.recordable = (
            stop.cause,
            stop.message,
            stop.advice,
            stop.recordable,
        )
        record.reason = headline if stop.cause in ("timeout", "max-calls") else f"{stop.cause}: {headline}"

    def _strayed(self) -> str | None:
        """How a continued trial left the steps of its earlier self. Its verdict would be a second roll of the dice."""
        world, earlier, script = self.world, self._earlier, self.world.script
        if earlier is None or script is None or not script.then_live:
            return None
        if world.stopped and world.stopped.cause in ("drift", "outage") and script.played < len(script.exchanges) - 1:
            return world.stopped.message
        made = self.record.calls
        if call := self.unretraced():
            return f"it did not call {call}" + (f" ({self.record.reason})" if self.record.reason else "")
        if earlier.finished and (len(made), world.secrets.conceal(self.record.output)) != (
            len(earlier.calls),
            earlier.output,
        ):
            return "it ended differently"
        return None
