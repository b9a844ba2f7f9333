"""Make a list of reference calls in a trial of their own, to learn the state that they lead to."""

from collections.abc import Mapping
from contextlib import suppress

from replaybox._cassette.entry import Entry
from replaybox._cassette.rules import Rules
from replaybox._data.outcome import Outcome, ReferenceCalls
from replaybox._errors import CassetteMiss, SandboxError, TrialStopped
from replaybox._isolation.waiting import BLOCKING, run_blocking
from replaybox._runs.records import TrialRecord
from replaybox._trial.known_tools import KnownTools, known_tools
from replaybox._trial.running_trial import RunningTrial
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool import Arguments, Tool
from replaybox._validation import suggestion


def run_reference(
    task_context: TaskContext,
    calls: ReferenceCalls,
    used: set[Entry] | None = None,
    record: TrialRecord | None = None,
    called: Mapping[str, Rules] = frozendict(),
) -> Outcome:
    """`used` collects the cassette lines that answered, and `record` is marked if a simulator did.

    `called` has the rules of the tools that the trial called, which tell them from others of the same name.
    """
    if task_context.mode == "live" and task_context.snapshot and not task_context.setup:
        raise SandboxError("Reference calls would repeat writes on the live backend. Give the suite a `setup`.")
    rules = {**(task_context.cassette.recorded_rules if task_context.cassette else {}), **called}
    known = known_tools(task_context.settings)
    prepared = [_prepare(known, name, dict(arguments), rules.get(name)) for name, arguments in calls]
    trial = RunningTrial(task_context)
    try:
        with suppress(TrialStopped), trial.entered():
            run_blocking(trial.answering.begin(BLOCKING))
            for tool, arguments in prepared:
                assert tool.call_by_name
                decide = trial.call if tool.blocks else trial.acall
                with suppress(Exception):  # A call that the backend refuses is part of the reference too.
                    run_blocking(BLOCKING.settle(decide(tool, arguments, tool.call_by_name)))
            run_blocking(trial.answering.take_snapshot(BLOCKING))
    finally:
        states = trial.close()
    if trial.fault:
        raise trial.fault
    if trial.stopped:
        raise CassetteMiss(f"in the reference calls, {trial.stopped.message}", trial.stopped.cause)
    if record and trial.answering.rests_on_simulators:
        record.simulated = True
    if used is not None:
        used |= trial.answering.used
    task, clock = task_context.task, task_context.clock
    return Outcome(task, None, trial.transcript, *states, clock, settings=trial.settings, rules=trial.rules_in_use)


def _prepare(known: KnownTools, name: str, arguments: Arguments, rules: Rules | None) -> tuple[Tool, Arguments]:
    tool = known.likeliest(name, rules)
    if tool is None:
        raise SandboxError(f"A reference call names {name!r}, which is not a tool. {suggestion(name, known.names())}")
    if tool.call_by_name is None:
        raise SandboxError(f"{name} needs an object that only the agent has, so it cannot be a reference call.")
    try:
        return tool, tool.bind(arguments)
    except TypeError as error:
        raise SandboxError(f"A reference call does not fit its tool: {error}.") from None
