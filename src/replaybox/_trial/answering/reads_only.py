"""Keep from the backend, in record-reads mode, every write and every read that a write could have affected."""

from replaybox._cassette.history import START
from replaybox._cassette.rules import Query
from replaybox._data.stops import Stop
from replaybox._data.transcript import call_text
from replaybox._errors import how_to
from replaybox._isolation.control import TrialControl
from replaybox._trial import misses
from replaybox._trial.cursor import Cursor
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool_call import Answerer, Deferred, Reply, ToolCall


class ReadsOnlyAnswerer:
    """Stands before the backend, and passes only the reads whose answer there is this trial's too."""

    def __init__(self, trial: TrialControl, context: TaskContext, cursor: Cursor, simulator: Answerer) -> None:
        self._simulator = simulator
        self._trial = trial
        self._context = context
        self._cursor = cursor

    def is_for_simulator(self, call: ToolCall) -> bool:
        """Whether it is a write that the cassette lacks. Simulating it lets the trial go on to its later reads."""
        if not (call.record.write and call.tool.options.simulate):
            return False
        cursor = self._cursor
        return cursor.history.write_key(cursor.query_of(call)) not in cursor.cassette.index.answers

    def offer(self, call: ToolCall) -> Reply | Deferred | None:
        cursor, query = self._cursor, call.query
        if call.record.write:
            self._stop(call, "It is a write, and record-reads sends none. Give it a simulator and never_run=True.")
        if cursor.history.writes.seen(query.scopes):
            if reply := self._simulator.offer(call):
                return reply
            writes = (step.call.query for step in cursor.steps() if step.call.record.write)
            write = _text(next(filter(query.overlaps, writes)))
            self._stop(call, f"It can see {write}, which was not sent. Give it a simulator, or narrow their scopes.")
        if not can_check_start(self._context) and (sent := sent_earlier(self._context, query)):
            self._stop(
                call,
                f"It can see {_text(sent)}, which an earlier recording sent, and no snapshot can show\n"
                "  that this was undone. Narrow their scopes, or put the backend right and record with "
                f"{how_to.get().record_again}.\n"
                "  If the backend can be reset, give the suite a `setup` and use --record: record-reads runs none.",
            )
        return None

    def _stop(self, call: ToolCall, why: str) -> None:
        cassette = self._cursor.cassette
        if call.unproven:
            miss = misses.unproven(*call.unproven, cassette, can_record=True)
        else:
            miss = misses.unknown_call(call, cassette, self._context.task.prompt, can_record=True)
        why += f"\n  It was not simulated: {call.not_simulated}." if call.not_simulated else ""
        self._trial.stop_with(Stop("miss", f"{miss.message}\n  {why}", miss.advice))


def sent_earlier(context: TaskContext, read: Query) -> Query | None:
    """A write that a recording has sent to the backend, and that may have changed this read's answer."""
    return next(filter(read.overlaps, context.writes_left()), None)


def can_check_start(context: TaskContext) -> bool:
    """Whether a snapshot can show that the backend is in the task's starting state."""
    return bool(context.snapshot and context.cassette and START in context.cassette.index.answers)


def _text(query: Query) -> str:
    return call_text(query.tool, query.args, 80)
