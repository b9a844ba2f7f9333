"""End replay's chain: a call that nothing has answered stops the trial."""

from typing import NoReturn

from replaybox._isolation.control import TrialControl
from replaybox._trial import misses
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
        self._trial.stop_with(misses.unknown_call(call, self._cursor.cassette))


class NoCassetteAnswerer:
    """For a local world that has no cassette: its first call of a recorded tool shows that it needs one."""

    def __init__(self, context: TaskContext) -> None:
        self._context = context

    def offer(self, call: ToolCall) -> NoReturn:
        raise self._context.no_cassette()
