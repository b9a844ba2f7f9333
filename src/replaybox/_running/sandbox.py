"""`with Sandbox(...)`: one trial, around any code."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, Unpack
lazy import logging

from replaybox._cassette.cassette import replace_cassette
from replaybox._data.faults import Fault, PlacedFault, find_fault
from replaybox._data.outcome import Outcome, State
from replaybox._data.params import check_params
from replaybox._data.settings import MODES, RECORDING, Mode, SharedOptions, parse_settings
from replaybox._data.task import Task
from replaybox._errors import CassetteMiss, SandboxError, TrialStopped, how_to
from replaybox._files import disk_errors, project_root
from replaybox._integrations.hooks import TOOLS, opened
from replaybox._integrations.llm.keys import dummy_keys, providers_of_cassette
from replaybox._isolation.callers import caller
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, run_blocking
from replaybox._redaction.secrets import Secrets
from replaybox._trial.faults import calls_to_spare, first_recorded_calls
from replaybox._trial.known_tools import known_tools
from replaybox._trial.running_trial import RunningTrial
from replaybox._trial.task_context import TaskContext, is_finished
from replaybox._trial.view import Trial
from replaybox._validation import suggestion

# A block may be a long test rather than one agent's turn.
_MAX_CALLS = 250_000


class Sandbox:
    """Record or replay the tools that the enclosed code calls, under a frozen clock. Also `async with`.

    With no `mode` it records if the cassette is absent or its first recording never finished, and replays otherwise;
    when `CI` is set it only replays. `fresh` records anew, and replaces the cassette only if the block ends well.
    `record_model` stores the model's answers too. `fault` is a `Fault`, or a name such as `lost-reply:refund`; it is an
    error if it does not strike. The other options are those of `Suite`, but here `setup` and
    `snapshot` take no argument.

    After a miss the block raises `CassetteMiss`, even if the code inside swallowed the stop.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        mode: Mode | None = None,
        fresh: bool = False,
        record_model: bool = False,
        state: Any = None,
        files: str | os.PathLike[str] | Mapping[str, str | bytes | Path] | None = None,
        index: int = 0,
        params: Mapping[str, Any] | None = None,
        fault: str | Fault | None = None,
        setup: Callable[[], Any] | None = None,
        snapshot: Callable[[], Any] | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        if mode is not None and mode not in MODES:
            raise SandboxError(f"Sandbox: there is no mode {mode!r}. Use 'replay', 'record', 'record-reads' or 'live'.")
        if fresh and mode not in (None, *RECORDING):
            raise SandboxError(f"Sandbox: fresh=True records, so it cannot go with mode={mode!r}.")
        given = {"max_calls": _MAX_CALLS, "setup": setup, "snapshot": snapshot, "record_model": record_model}
        self._settings = parse_settings({**given, **options}, "Sandbox", Sandbox.__init__.__kwdefaults__ or ())
        self._root = project_root(Path.cwd())
        self.path = self._root / path
        """The cassette."""
        self._task = Task("sandbox", "", _no_grader, state=state, files=files).model_copy(update={"id": self.path.stem})
        self._mode = mode
        self._fresh = fresh
        self._index = index
        self._params = check_params({} if params is None else params, "Sandbox")
        self._fault = None if fault is None else _named_fault(fault)
        self._must_strike = True
        self._trial: RunningTrial | None = None
        self._outcome: Outcome | None = None
        self._held: ExitStack | None = None

    @property
    def mode(self) -> Mode:
        """The mode in force, once the block has been entered."""
        trial = self._entered()
        return "record-reads" if trial.task_context.only_reads else trial.mode

    @property
    def trial(self) -> Trial:
        return self._entered().view

    @property
    def outcome(self) -> Outcome:
        """The final outcome; inside the block, the outcome so far."""
        trial = self._entered()
        if self._outcome is not None:
            return self._outcome
        run_blocking(trial.answering.take_snapshot(BLOCKING))
        return _outcome_of(trial, trial.states())

    def __enter__(self) -> Self:
        return run_blocking(self._enter(BLOCKING))

    async def __aenter__(self) -> Self:
        return await self._enter(AWAITING)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        run_blocking(self._exit(error, BLOCKING))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._exit(error, AWAITING)

    def _entered(self) -> RunningTrial:
        if self._trial is None:
            raise SandboxError("This Sandbox has not been entered. Use it as `with Sandbox(...) as box:`.")
        return self._trial

    def _choose_mode(self) -> Mode:
        if self._mode is not None:
            return self._mode
        if getattr(caller.get(), "is_guarded", False):
            return "replay"  # Nothing goes live from inside a replay.
        if os.environ.get("CI", "").lower() in ("", "0", "false"):
            return "replay" if not self._fresh and is_finished(self.path) else "record"
        if self._fresh:
            raise SandboxError(
                f"CI is set, so this Sandbox only replays. Remove fresh=True, or pass {how_to.get().record}."
            )
        return "replay"

    async def _enter(self, wait: Waiter) -> Self:
        if self._held is not None:
            raise SandboxError("This Sandbox is already open. Make one for each trial.")
        settings, mode = self._settings, self._choose_mode()
        with ExitStack() as held:
            held.enter_context(opened(settings))
            path = self.path
            if self._fresh and path.exists():  # Otherwise in place, where a crash cannot lose the note of a write.
                with disk_errors("start a new", path):
                    path = Path(held.enter_context(tempfile.TemporaryDirectory()), path.name)
            secrets = Secrets(settings.redact)
            task_context = TaskContext(
                self._task, settings, secrets, mode, path, TOOLS, root=self._root, neighbourhood=self.path
            )
            if settings.record_model and mode == "replay" and task_context.cassette:
                held.enter_context(dummy_keys(providers_of_cassette(task_context.cassette)))
            self._trial, self._outcome = RunningTrial(task_context, self._index), None
            self._trial.vary(self._params, self._fault and _placed_alone(*self._fault, self._trial))
            held.enter_context(self._trial.entered())
            self._held = held.pop_all()
        try:
            await self._trial.answering.begin(wait)
        except BaseException as error:
            await self._exit(error, wait)
            raise
        return self

    async def _exit(self, error: BaseException | None, wait: Waiter) -> None:
        trial, held, self._held = self._entered(), self._held, None
        assert held is not None
        with held:
            try:
                if error is None or isinstance(error, Exception):
                    trial.check_time()
                    with suppress(TrialStopped):
                        trial.check()
                        await trial.answering.take_snapshot(wait)
            finally:
                self._outcome = _outcome_of(trial, trial.close())
            hidden = trial.secrets.notices() if trial.mode == "record" else []
            for notice in dict.fromkeys([*trial.answering.notices, *hidden]):
                logging.getLogger("replaybox").warning("%s", trial.secrets.conceal(notice))
            ended_well = error is None and not (trial.stopped or trial.fault)
            if trial.cassette and trial.mode == "record":
                trial.cassette.close(finished=ended_well)
                if ended_well and trial.task_context.path != self.path:
                    replace_cassette(self.path, trial.task_context.path)
        if not isinstance(error, KeyboardInterrupt):
            raise_why_stopped(trial, error)
        if error is None and self._must_strike and (problem := unstruck(trial)):
            raise problem


def _outcome_of(trial: RunningTrial, states: tuple[State, State]) -> Outcome:
    happened = trial.view.task, None, trial.transcript, *states, trial.task_context.clock
    return Outcome(*happened, stopped=bool(trial.stopped), settings=trial.settings, rules=trial.rules_in_use)


def raise_why_stopped(trial: RunningTrial, error: BaseException | None) -> None:
    # The stop's traceback shows where the agent made the call.
    traceback = error.__traceback__ if isinstance(error, TrialStopped) else None
    if trial.fault:
        raise trial.fault.with_traceback(traceback) from trial.fault.__cause__
    if stop := trial.stopped:
        if stop.cause in ("timeout", "max-calls"):
            raise SandboxError(
                f"The trial {stop.message}. If that is expected, raise `timeout` or `max_calls`."
            ) from None
        advice = f"\n\n  Suggestion: {stop.advice}" if stop.advice else ""
        step = f"\n\nThe real tool was not called. To record it, run once with {how_to.get().record}." * stop.recordable
        raise CassetteMiss(f"{stop.message}{advice}{step}", stop.cause).with_traceback(traceback) from None


def _no_grader(outcome: Outcome) -> bool:
    raise SandboxError("A Sandbox has no graders: assert on its outcome.")


def _named_fault(given: object) -> tuple[str, Fault]:
    """A `Sandbox` has no suite to name its faults."""
    if isinstance(given, Fault):
        return ":".join(filter(None, [given.kind or "custom", given.tool])), given
    if not isinstance(given, str):
        raise SandboxError('Sandbox: `fault` is one Fault, or a name such as "timeout" or "lost-reply:refund".')
    return given, find_fault(given, {})


def _placed_alone(name: str, fault: Fault, trial: RunningTrial) -> PlacedFault:
    """The seed chooses among the cassette's calls. Trial 0 may be recording those, so it always takes the first."""
    view, cassette = trial.view, trial.cassette
    usual_calls = first_recorded_calls(fault, cassette) if cassette and view.index else 0
    return PlacedFault(name, fault, calls_to_spare(fault, view.seed, usual_calls))


def unstruck(trial: RunningTrial) -> SandboxError | None:
    """The error for a trial that was to meet a fault, and did not."""
    answerer = trial.answering.fault
    if answerer is None or answerer.has_struck:
        return None
    name, tool = answerer.placed.name, answerer.placed.fault.tool
    known = sorted({*trial.rules_in_use, *known_tools(trial.settings).names()})
    if tool and tool not in known:
        return SandboxError(f"The fault {name} names {tool!r}, which is not a tool. {suggestion(tool, known)}")
    return SandboxError(
        f"The fault {name} never struck, so it has tested nothing. Name a tool and a call that the agent makes; "
        "with no tool, a lost reply needs a write."
    )
