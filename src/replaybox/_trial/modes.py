"""Build each mode's chain of answerers, and say where its snapshots come from.

replay:  fault -> stub, always_run, never_run -> cassette -> simulator -> miss
record:  fault -> stub, always_run, never_run -> cassette -> backend (record-reads: only reads that no write affects)
live:    fault -> stub, always_run, never_run -> live
confirm: fault -> stub, always_run -> the stored trial's answer, once the backend has given it too
"""

from contextlib import suppress
from functools import partial
from math import inf

from msgspec import Raw

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.echoes.retelling import Unproven
from replaybox._cassette.entry import Entry
from replaybox._cassette.history import START
from replaybox._cassette.lines import from_json, to_json
from replaybox._cassette.rules import Query
from replaybox._data.faults import PlacedFault
from replaybox._data.stops import Cause, Stop
from replaybox._isolation.control import TrialControl
from replaybox._isolation.waiting import Waiter
from replaybox._trial import misses
from replaybox._trial.answering.cassette import CassetteAnswerer
from replaybox._trial.answering.local import LocalAnswerer
from replaybox._trial.answering.miss import MissAnswerer, NoCassetteAnswerer
from replaybox._trial.answering.simulator import NeverRunAnswerer, SimulatorAnswerer
from replaybox._trial.backend.hold import BEHIND_OTHERS, BackendHold
from replaybox._trial.cursor import Cursor
from replaybox._trial.earlier import Difference, EarlierTrial
from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.simulation.known_states import KnownStates, LiveStates, RecordedStates
from replaybox._trial.simulation.simulation import CannotSimulate, Simulation
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool import any_tool_blocks
from replaybox._trial.tool_call import Answerer, ToolCall
from replaybox._values import describe
lazy from replaybox._trial.answering.backend import BackendAnswerer
lazy from replaybox._trial.answering.confirming import ConfirmingAnswerer
lazy from replaybox._trial.answering.fault import FaultAnswerer
lazy from replaybox._trial.answering.live import LiveAnswerer
lazy from replaybox._trial.answering.live_turns import LiveTurns
lazy from replaybox._trial.answering.reads_only import ReadsOnlyAnswerer
lazy from replaybox._trial.backend.session import BackendSession


class NoSnapshot(Exception):
    """The trial's state has no true snapshot. The message says why."""

    def __init__(self, message: str, cause: Cause = "miss") -> None:
        super().__init__(message)
        self.cause = cause


def answering_for(
    trial: TrialControl, context: TaskContext, local: LocalEffects, earlier: EarlierTrial | None
) -> Answering:
    if context.mode == "live":
        return _Live(trial, context, local)
    if context.cassette is None:
        return Answering(LocalAnswerer(trial, local), NoCassetteAnswerer(context))
    if earlier:
        return _Confirm(trial, context, context.cassette, local, earlier)
    # A grader's reference calls must not send the writes that `confirm` itself holds back.
    if context.mode == "record" and (context.setup or not context.is_confirming):
        return _Record(trial, context, context.cassette, local)
    return _Replay(trial, context, context.cassette, local)


class Answering:
    """A trial's chain of answerers, and what its mode adds around them. By itself it serves a purely local world."""

    _session: BackendSession | None = None
    """Set in the modes that use the backend."""

    def __init__(self, *answerers: Answerer) -> None:
        self.answerers = answerers
        self.used: set[Entry] = set()
        """The cassette lines that answered."""
        self.added: set[str] = set()
        """The fingerprints of the lines that the trial has recorded."""
        self.notices: list[str] = []
        """What recording did or found that the user should know of."""
        self.backend_failures: list[BaseException] = []
        """The failed requests that were passed on to the agent, because nothing was to be stored."""
        self.simulator: SimulatorAnswerer | None = None
        self.fault: FaultAnswerer | None = None
        self.hold: BackendHold | None = None
        """Set in the modes in which a suite's trials may be delayed by each other."""

    def put_first(self, fault: PlacedFault) -> None:
        self.fault = FaultAnswerer(fault, self.answerers)
        self.answerers = (self.fault, *self.answerers)

    @property
    def rests_on_simulators(self) -> bool:
        return self.simulator is not None and self.simulator.simulation.has_answered

    @property
    def new_calls(self) -> int:
        return 0

    @property
    def is_backend_busy(self) -> bool:
        """Whether `setup`, `snapshot` or a real tool is running."""
        return self._session is not None and self._session.is_busy

    @property
    def difference(self) -> Difference | None:
        """Where the backend disagreed with the stored trial that this one retraces."""
        return None

    @property
    def unchecked(self) -> str:
        """Why something in that trial has not been compared, if it has not."""
        return ""

    async def take_turn(self, wait: Waiter, *, is_first: bool) -> None:
        """Called before `begin` for a suite's trial, which can be played again if others crowd it out."""

    async def begin(self, wait: Waiter) -> None:
        """Get ready for the agent."""

    async def take_snapshot(self, wait: Waiter) -> None:
        """Make sure, where the mode allows, that the present state is known."""

    def snapshot(self, *, at_start: bool) -> Raw:
        raise NoSnapshot("the trial was stopped before its snapshot")

    def excuse_for(self, limit: str) -> Stop | None:
        """Why it is not the agent's fault that the trial ran out of time or calls, if it is not."""
        return self.simulator.excuse_for(limit) if self.simulator else None

    def _simulated_snapshot(self) -> Raw:
        assert self.simulator
        try:
            return self.simulator.simulation.snapshot()
        except CannotSimulate as why:
            raise NoSnapshot(f"no snapshot after this trial's simulated writes: {why}") from None

    def close(self) -> None:
        """Give back what the trial holds."""
        if self._session:
            self._session.leave()


class _FromCassette(Answering):
    """Snapshots are those that the cassette has for this trial's writes, until a write is simulated."""

    def __init__(self, cursor: Cursor, simulator: SimulatorAnswerer, *answerers: Answerer) -> None:
        super().__init__(*answerers)
        self._cursor = cursor
        self.used = cursor.used
        self.simulator = simulator

    def snapshot(self, *, at_start: bool) -> Raw:
        if self.simulator and self.simulator.simulation.writes and not at_start:
            return self._simulated_snapshot()
        cursor, cassette = self._cursor, self._cursor.cassette
        entry = cassette.index.answers.get(START if at_start else cursor.history.snapshot_key())
        if entry is None:
            raise NoSnapshot(misses.no_snapshot(None if at_start else cursor.tip, cassette))
        for call, fields in () if at_start else cursor.moved.values():
            raise NoSnapshot(f"the state changed ({fields}) across the read {call.record}")
        if entry.rival:
            raise NoSnapshot(misses.rival_answers(entry, cassette).message)
        if changes := cursor.changes_behind(entry, None):
            stop = misses.stale(entry, changes, cassette, can_record=cursor.can_check(entry))
            raise NoSnapshot(stop.message, stop.cause)
        self.used.add(entry)
        try:
            return (entry.line if at_start else cursor.answer(entry)).snapshot
        except Unproven as why:
            raise NoSnapshot(misses.unproven(entry, why, cassette, can_record=cursor.can_reset).message) from None

    def excuse_for(self, limit: str) -> Stop | None:
        holding = self._cursor.holding
        return misses.held_answer(holding, limit) if holding else super().excuse_for(limit)


class _Replay(_FromCassette):
    """Nothing reaches the backend."""

    def __init__(self, trial: TrialControl, context: TaskContext, cassette: Cassette, local: LocalEffects) -> None:
        cursor = Cursor(trial, cassette, local)
        simulator = SimulatorAnswerer(trial, _simulation(trial, context, local, RecordedStates(cursor)), cursor)
        super().__init__(
            cursor,
            simulator,
            LocalAnswerer(trial, local),
            NeverRunAnswerer(trial, simulator, local, cursor.query_of),
            CassetteAnswerer(cursor, local),
            simulator,
            MissAnswerer(trial, context, cursor),
        )

    def snapshot(self, *, at_start: bool) -> Raw:
        try:
            return super().snapshot(at_start=at_start)
        except NoSnapshot as why:
            # Writes that were each recorded, but not together, leave a state that only their simulators know.
            if self._cursor.tip and not at_start and why.cause != "stale":
                with suppress(NoSnapshot):
                    return self._simulated_snapshot()
            raise


class _Record(_FromCassette):
    """Replay for as long as possible, and ask the backend for what the cassette lacks."""

    _session: BackendSession

    def __init__(self, trial: TrialControl, context: TaskContext, cassette: Cassette, local: LocalEffects) -> None:
        cursor = Cursor(trial, cassette, local)
        self._trial = trial
        self._session = BackendSession(trial, context, local)
        self._backend = BackendAnswerer(self._session, cursor)
        simulator = SimulatorAnswerer(trial, _simulation(trial, context, local, RecordedStates(cursor)), cursor)
        reads_only = ReadsOnlyAnswerer(trial, context, cursor, simulator) if context.only_reads else None
        is_held_back = reads_only.is_for_simulator if reads_only else None
        super().__init__(
            cursor,
            simulator,
            LocalAnswerer(trial, local),
            NeverRunAnswerer(trial, simulator, local, cursor.query_of, self.take_snapshot, is_held_back),
            CassetteAnswerer(cursor, local),
            *([reads_only] if reads_only else []),
            self._backend,
        )
        self.added = self._backend.added
        self.hold = self._session.hold

    @property
    def new_calls(self) -> int:
        return self._backend.new_calls

    async def take_turn(self, wait: Waiter, *, is_first: bool) -> None:
        self._backend.join_suite()
        if is_first:
            await self._backend.start_first_recording(wait)

    async def begin(self, wait: Waiter) -> None:
        # A sync tool cannot wait for the backend on a loop that the holder needs, so its trial waits up front.
        if not (wait.blocks or self._session.hold.overlaps) and any_tool_blocks():
            await self._backend.reserve(wait)
        await self._backend.join_world(wait)
        self._session.hold.is_agent_running = True

    async def take_snapshot(self, wait: Waiter) -> None:
        self.notices += await self._backend.complete(wait)

    def excuse_for(self, limit: str) -> Stop | None:
        half = (self._trial.stopwatch.limit or inf) / 2
        if self._session.seconds_unanswered() > half:
            return Stop("outage", f"{limit}, most of it waiting for a live call that has not answered")
        if self._trial.stopwatch.overdue() and self._session.hold.seconds_of_others() > half:
            return Stop("outage", f"{limit}, {BEHIND_OTHERS}")
        return super().excuse_for(limit)


class _Confirm(Answering):
    """Retrace a stored trial on the backend. Its snapshots are the backend's."""

    _session: BackendSession

    def __init__(
        self, trial: TrialControl, context: TaskContext, cassette: Cassette, local: LocalEffects, earlier: EarlierTrial
    ) -> None:
        cursor = Cursor(trial, cassette, local)
        self._session = BackendSession(trial, context, local)
        self._confirming = ConfirmingAnswerer(self._session, cursor, earlier)
        self._initial = self._final = Raw()
        super().__init__(LocalAnswerer(trial, local), self._confirming)
        self.used = cursor.used

    @property
    def new_calls(self) -> int:
        return self._confirming.new_calls

    @property
    def difference(self) -> Difference | None:
        return self._confirming.difference

    @property
    def unchecked(self) -> str:
        return self._confirming.unchecked

    async def begin(self, wait: Waiter) -> None:
        self._initial = await self._confirming.begin(wait)

    async def take_snapshot(self, wait: Waiter) -> None:
        self._final = await self._confirming.end(wait)

    def snapshot(self, *, at_start: bool) -> Raw:
        return (self._initial if at_start else self._final) or super().snapshot(at_start=at_start)

    def excuse_for(self, limit: str) -> Stop | None:
        return Stop("outage", f"{limit}, while waiting for the backend") if self._session.is_busy else None


class _Live(Answering):
    """Every call goes to the backend, and nothing is stored."""

    _session: BackendSession

    def __init__(self, trial: TrialControl, context: TaskContext, local: LocalEffects) -> None:
        self._trial = trial
        self._takes_snapshots = context.snapshot is not None
        self._session = BackendSession(trial, context, local)
        self._snapshots: list[Raw] = []
        """The first, and the latest."""
        live = LiveAnswerer(self._session)
        self._unconcealed: Raw | None = None
        simulation = _simulation(trial, context, local, LiveStates(lambda: self._unconcealed))
        simulator = SimulatorAnswerer(trial, simulation, None)
        never_run = NeverRunAnswerer(trial, simulator, local, _plain_query, self.take_snapshot)
        self._turns = LiveTurns(self._session, self._look, LocalAnswerer(trial, local), never_run, live)
        super().__init__(self._turns)
        self.hold = self._session.hold
        self.simulator = simulator
        self.backend_failures = live.failures

    async def take_turn(self, wait: Waiter, *, is_first: bool) -> None:
        self._turns.join()

    async def begin(self, wait: Waiter) -> None:
        self._note(await self._turns.begin(wait))

    async def take_snapshot(self, wait: Waiter) -> None:
        if self._takes_snapshots:
            await self._turns.take_for_good(wait)
            self._note(await self._look(wait))

    async def _look(self, wait: Waiter) -> Raw | None:
        if not self._takes_snapshots:
            return None
        with self._trial.stopwatch.preparing():
            return Raw(to_json(describe(await self._session.snapshot(wait))))

    def _note(self, state: Raw | None) -> None:
        if state is not None:
            self._unconcealed = state
            self._snapshots[1:] = [Raw(to_json(self._trial.secrets.conceal(from_json(state))))]

    def snapshot(self, *, at_start: bool) -> Raw:
        if self.simulator and self.simulator.simulation.writes and not at_start:
            return self._simulated_snapshot()
        taken = self._snapshots[:1] if at_start else self._snapshots[1:]
        return taken[0] if taken else super().snapshot(at_start=at_start)


def _simulation(trial: TrialControl, context: TaskContext, local: LocalEffects, known: KnownStates) -> Simulation:
    return Simulation(trial, context.checks, partial(context.tools.simulator_of, context.settings), local, known)


def _plain_query(call: ToolCall) -> Query:
    return Query(call.tool.name, call.record.encoded_args, call.tool.rules)
