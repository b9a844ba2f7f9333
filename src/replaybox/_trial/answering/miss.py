"""End replay's chain: a call that nothing has answered stops the trial."""

from typing import NoReturn

from msgspec.structs import replace

from replaybox._data.stops import Stop
from replaybox._isolation.control import TrialControl
from replaybox._trial import misses
from replaybox._trial.copy_advice import private_copy_for
from replaybox._trial.cursor import Cursor
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool_call import ToolCall


class MissAnswerer:
    """Stops the trial, and explains the miss from the nearest recording."""

    def __init__(self, trial: TrialControl, context: TaskContext, cursor: Cursor) -> None:
        self._trial = trial
        self._context = context
        self._cursor = cursor

    def offer(self, call: ToolCall) -> NoReturn:
        stop = replace(self._explain(call), private_copy=private_copy_for(*call.tool.functions))
        if call.not_simulated:
            stop = replace(stop, message=f"{stop.message}\n  It was not simulated: {call.not_simulated}.")
        self._trial.stop_with(stop)

    def _explain(self, call: ToolCall) -> Stop:
        cassette, query = self._cursor.cassette, call.query
        can_record = self._cursor.can_reset or not any(map(query.overlaps, cassette.index.writes.values()))
        if call.differing:
            return replace(self._cursor.identities.miss(call, call.differing), recordable=can_record)
        if call.unproven:
            return misses.unproven(*call.unproven, cassette, can_record=can_record)
        return misses.unknown_call(call, cassette, self._context.task.prompt, can_record=can_record)


class NoCassetteAnswerer:
    """For a local world that has no cassette: its first call of a recorded tool shows that it needs one."""

    def __init__(self, context: TaskContext) -> None:
        self._context = context

    def offer(self, call: ToolCall) -> NoReturn:
        raise self._context.no_cassette()
