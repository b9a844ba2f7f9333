"""Answer a call from its tool's simulator: where the cassette has passed, and where nothing else may be asked."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from replaybox._cassette.lines import Answer
from replaybox._cassette.rules import Query
from replaybox._data.stops import Stop
from replaybox._data.transcript import call_text
from replaybox._errors import SandboxError
from replaybox._isolation.control import TrialControl
from replaybox._isolation.waiting import Waiter
from replaybox._trial.cursor import Cursor
from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.simulation.simulation import CannotSimulate, Simulation
from replaybox._trial.tool_call import Deferred, Reply, ToolCall, open_answer


class SimulatorAnswerer:
    """Follows the cassette. It passes a call that it may not answer, and leaves the reason on it for the miss."""

    def __init__(self, trial: TrialControl, simulation: Simulation, cursor: Cursor | None) -> None:
        self.simulation = simulation
        self.has_answered_unchecked = False
        self._repeating: ToolCall | None = None
        self._unchecked_errors: list[tuple[BaseException, str]] = []
        self._trial = trial
        self._cursor = cursor
        self._read: set[object] = set()

    def offer(self, call: ToolCall) -> Reply | None:
        # A simulator is given only the arguments, and so would answer for whoever was recorded.
        if call.tool.options.simulate is None or call.differing:
            return None
        try:
            done = self.simulation.answer(call)
        except CannotSimulate as why:
            call.not_simulated = str(why)
            return None
        answer = Answer.of(done.data, awaited=call.awaited)
        self._repeating = call if call.query.identity in self._read else None
        if call.record.write:
            self._read.clear()
        else:
            self._read.add(call.query.identity)
        if self._cursor:
            reply = self._cursor.serve_simulated(call, answer)
        else:
            reply = Reply("simulator", answer, *open_answer(answer))
        if call.tool.options.never_run:
            self.has_answered_unchecked = True
        if reply.error and call in self.simulation.unchecked_errors:
            self._unchecked_errors.append((reply.error, call.tool.name))
        return reply

    def excuse_for(self, limit: str) -> Stop | None:
        """A simulated state never moves by itself, so an agent that waits for it to is not at fault."""
        if self._repeating is None:
            return None
        message = f"{limit} while polling {self._repeating.record}, whose simulator gives the same answer for ever"
        return Stop("miss", message, recordable=not self._repeating.tool.options.never_run)

    def excuse_for_error(self, causes: Iterable[BaseException]) -> Stop | None:
        """Nothing shows that the real tool would have raised the error that ended the agent."""
        for cause in causes:
            for error, tool in self._unchecked_errors:
                if error is cause:
                    return Stop("miss", f"the agent ended on {error!r}, which no recording of {tool} shows")
        return None


class NeverRunAnswerer:
    """Keeps from the cassette and the backend each `never_run` call, and all that can see a simulated write."""

    def __init__(
        self,
        trial: TrialControl,
        simulator: SimulatorAnswerer,
        local: LocalEffects,
        query_of: Callable[[ToolCall], Query],
        take_snapshot: Callable[[Waiter], Awaitable[None]] | None = None,
        is_held_back: Callable[[ToolCall], bool] | None = None,
    ) -> None:
        """`take_snapshot` makes the present state known, in a mode that has the backend.

        `is_held_back` picks the other calls that the mode will not send.
        """
        self._is_held_back = is_held_back
        self._trial = trial
        self._simulation = simulator.simulation
        self._simulator = simulator
        self._local = local
        self._query_of = query_of
        self._take_snapshot = take_snapshot

    def offer(self, call: ToolCall) -> Reply | Deferred | None:
        simulation = self._simulation
        never_runs = call.tool.options.never_run or (self._is_held_back and self._is_held_back(call))
        if never_runs or simulation.writes:
            call.query = self._query_of(call)
            if never_runs or simulation.is_seen_by(call.query):
                self._local.refuse_after_stub(call.query)
                if self._take_snapshot is None or simulation.has_written:
                    return self._answer(call)
                simulation.claim(call)
                return partial(self._answer_from_snapshot, call)
        if call.record.write:
            simulation.known.note_write(call)
        return None

    async def _answer_from_snapshot(self, call: ToolCall, wait: Waiter) -> Reply:
        assert self._take_snapshot
        await self._take_snapshot(wait)
        with self._trial.lock:
            try:
                return self._answer(call)
            except SandboxError as error:
                self._trial.fail(error)

    def _answer(self, call: ToolCall) -> Reply:
        self._simulation.claim(call)
        return self._simulator.offer(call) or self._trial.stop_with(self._miss(call))

    def _miss(self, call: ToolCall) -> Stop:
        query, name = call.query, call.tool.name
        text, why = call_text(query.tool, query.args, 80), call.not_simulated or f"{name} has no simulator"
        if call.tool.options.never_run:
            return Stop("miss", f"no answer to {text}, which is never run\n\n  It was not simulated: {why}.")
        write = next(filter(query.overlaps, self._simulation.writes))
        if write is query and self._is_held_back and self._is_held_back(call):
            message = f"no answer to {text}, since record-reads sends no write\n\n  It was not simulated: {why}."
            return Stop("miss", message, f"{name} is not sent; with never_run=True its simulator answers unchecked")
        return Stop(
            "miss",
            f"no answer to {text} after the simulated {call_text(write.tool, write.args, 80)}\n\n"
            f"  No recording is of that state, and it was not simulated: {why}.",
            "" if call.tool.options.simulate else f"{name} can see a simulated write; give it a simulator too",
            recordable=self._trial.settings.setup is not None and not self._simulation.has_unchecked_writes,
        )
