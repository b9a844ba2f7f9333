"""One trial's simulated state: start from a true snapshot, and follow the trial's writes with simulators.

Methods are called under the trial's lock.
"""

import traceback
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from replaybox._cassette.entry import SNAPSHOT
from replaybox._cassette.generated.alignment import Tolerance
from replaybox._cassette.generated.learning import disagreements
from replaybox._cassette.history import Ledger
from replaybox._cassette.lines import to_json
from replaybox._cassette.rules import Query
from replaybox._isolation.control import TrialControl
from replaybox._isolation.written_files import note_written
from replaybox._trial.inputs.fingerprints import without_task
from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.simulation.checks import Check, Checks
from replaybox._trial.simulation.known_states import KnownStates
from replaybox._trial.simulation.simulator import Broken, Data, Simulated, Simulator
from replaybox._trial.simulation.states import BackendState
from replaybox._trial.tool import Tool
from replaybox._trial.tool_call import ToolCall
from replaybox._values import canonical
from replaybox._values.diff import differences


class CannotSimulate(Exception):
    """No simulator may answer this call. The message says why, unless the tool simply has none."""


class Simulation:
    """Answers a trial's calls from its simulators, and knows which calls can see what they have written."""

    def __init__(
        self,
        trial: TrialControl,
        checks: Checks,
        find: Callable[[Tool], Simulator | None],
        local: LocalEffects,
        known: KnownStates,
    ) -> None:
        self.known = known
        self.writes: list[Query] = []
        """The writes that were simulated, which neither the cassette nor the backend has seen."""
        self.has_answered = self.has_written = False
        self.unchecked_errors: set[ToolCall] = set()
        """The calls that it refused with an error that no recording of their tool has."""
        self._trial = trial
        self._checks = checks
        self._find = find
        self._local = local
        self._written = Ledger()
        self._simulated: set[ToolCall] = set()
        self._unanswered: set[ToolCall] = set()
        self._state: BackendState | None = None
        self._own: tuple[BackendState, Any] | None = None
        self._unfollowed: list[Query] = []
        """What has moved the backend in a way that the state does not show."""

    @property
    def has_unchecked_writes(self) -> bool:
        return any(call.tool.options.never_run for call in self._simulated)

    def is_seen_by(self, query: Query) -> bool:
        return bool(self._written.seen(query.scopes))

    def claim(self, call: ToolCall) -> None:
        """Note that no one else will answer this call."""
        if call.record.write and call not in self._simulated:
            self._simulated.add(call)
            self._unanswered.add(call)
            self.writes.append(call.query)
            self._written.add(call.query.scopes, 1)

    def answer(self, call: ToolCall) -> Simulated:
        """Raises `CannotSimulate`."""
        simulator, check = self._simulator_of(call)
        self.claim(call)
        done = self._run(simulator, self._state_for(call.query), call.query)
        if done.error and not check.has_seen(done.error):
            _require_unchecked_refusal(simulator, done.error)
            self.unchecked_errors.add(call)
        if check.files:
            note_written(self._trial, call.tool.name, sorted(check.files))
        if call.record.write:
            self._state, self.has_written = done.state, True
            self._unanswered.remove(call)
        self.has_answered = True
        return done

    def snapshot(self) -> Raw:
        """The state after all of the trial's writes. Raises `CannotSimulate`."""
        if self._unanswered:
            raise CannotSimulate("one of its writes was not answered")
        state = self._state_for(SNAPSHOT)
        self.has_answered = True
        return Raw(state.text)

    def _simulator_of(self, call: ToolCall) -> tuple[Simulator, Check]:
        tool = call.tool
        if not self._trial.settings.simulators and tool.options.simulate:
            raise CannotSimulate("simulators are switched off")
        if (simulator := self._find(tool)) is None:
            raise CannotSimulate
        with self._trial.waiting():
            check = self._checks.of(simulator)
        if not (check.agreed or tool.options.never_run):
            raise CannotSimulate("no recording checks its simulator. Record one call of it that it does not decline")
        if not tool.options.never_run and self._trial.mode != "live":
            self._require_same_origin(call, check)
        if check.calls_writes:
            raise CannotSimulate("the real tool calls other writes, which its simulator would hide from guards")
        if not tool.options.never_run and (unshown := simulator.unshown(call.query)):
            for name, value in unshown.items():
                if (name, canonical(value)) not in check.unshown:
                    raise CannotSimulate(f"its simulator does not take `{name}`, and was never checked with this value")
        if why := simulator.misfit(call.query):
            raise CannotSimulate(why)
        simulator.examples = check.simulator.examples
        return simulator, check

    def _require_same_origin(self, call: ToolCall, check: Check) -> None:
        """A simulator that agrees with old code, or with another user's client, says nothing of this call."""
        identities, why = self._local.identities, ""
        for code, given in check.origins.values():
            if changes := identities.fingerprints.changes(code and without_task(code), call.tool):
                why = why or f"its simulator was checked on recordings made before {changes[0]} changed"
            elif differing := identities.differences(call, given):
                why = f"its simulator was never checked with this `{min(differing)}`"
            else:
                return
        raise CannotSimulate(why)

    def _run(self, simulator: Simulator, state: BackendState, query: Query) -> Simulated:
        if query.rules.read_only and state.shared is None and (self._own is None or self._own[0] is not state):
            self._own = state, state.copy()
        own = self._own[1] if self._own and self._own[0] is state else None
        try:
            done = simulator.run(state, query, self._trial.settings, self._trial.secrets, own)
        except Broken as why:
            raise CannotSimulate(f"its simulator cannot answer: {why}") from None
        if done is None:
            raise CannotSimulate("its simulator declined it")
        return done

    def _state_for(self, query: Query) -> BackendState:
        """A state that is true of all that the call can see."""
        progress = self.known.progress(wants_state=not self.has_written)
        if progress.state:
            self._state, self._unfollowed = progress.state, []
        for call in progress.calls:
            if call not in self._simulated and not self._follow(call):
                self._unfollowed.append(call.query)
        if self._state is None:
            raise CannotSimulate("there is no up-to-date snapshot to start its simulator from")
        for moved in (*self._unfollowed, *self._local.stubbed_writes):
            if query is SNAPSHOT or moved.overlaps(query):
                raise CannotSimulate(f"neither a snapshot nor a simulator gives the state after {moved.tool}")
        return self._state

    def _follow(self, call: ToolCall) -> bool:
        """Apply a recorded write that has no snapshot in this order of writes. False if that cannot be done truly."""
        state, query, given = self._state, call.query, call.record.effective.answer
        if not (state and given and call.record.write) or any(map(query.overlaps, self._unfollowed)):
            return False
        try:
            done = self._run(self._simulator_of(call)[0], state, query)
        except CannotSimulate:
            return False
        true = self._trial.secrets.conceal(given.data())
        rules, settings = query.rules, self._trial.settings
        volatile, unordered = {*rules.volatile, *settings.volatile}, {*rules.unordered, *settings.unordered}
        if disagreements(
            query, true, done.data, Tolerance(frozenset(volatile), frozenset(unordered), rules.incidental)
        ):
            return False
        self._state = _with_true_values(done, state, true, rules.incidental) or state
        return self._state is not state


def _with_true_values(
    done: Simulated, before: BackendState, true: Data, incidental: tuple[str, ...]
) -> BackendState | None:
    """The simulated state with the generated values that the agent was really given, if it is plain where they go."""
    text = done.state.text
    for path, made_up, real in differences(done.data, true):
        if path[1:] and path[1] in incidental:
            continue
        if not (type(made_up) is type(real) is str) or to_json(made_up) in before.text:
            return None
        text = text.replace(to_json(made_up), to_json(real))
        if to_json(made_up)[1:-1] in text:  # It is also part of a longer text, such as a link.
            return None
    return BackendState(text)


def _require_unchecked_refusal(simulator: Simulator, error: Exception) -> None:
    """An error that no recording shows comes from a branch that none has checked, where mistakes go unseen."""
    if not simulator.means(error):
        raise CannotSimulate(f"its simulator crashed with an error that no recording shows:\n{_trace(error)}")
    if not (simulator.never_runs and simulator.may_raise):
        fix = "Record one such call" if simulator.may_raise else 'Return a status, as in {"status": 404, "json": ...}'
        raise CannotSimulate(f"its simulator raised {error!r}, and no recording shows such an error. {fix}")


def _trace(error: Exception) -> str:
    lines = "".join(traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next))
    return "\n".join(f"    {line}" for line in lines.splitlines())
