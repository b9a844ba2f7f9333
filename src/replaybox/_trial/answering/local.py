"""Answer the calls that need no backend in any mode: stubs and `always_run` tools."""

from functools import partial

from replaybox._isolation.always_running import always_running, with_each_step_running
from replaybox._isolation.control import TrialControl
from replaybox._isolation.waiting import Waiter
from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.tool_call import Deferred, Reply, ToolCall
from replaybox._trial.tool_result import ToolResult


class LocalAnswerer:
    """Runs a stub or the tool itself, as part of the agent: what it calls is intercepted as usual."""

    def __init__(self, trial: TrialControl, local: LocalEffects) -> None:
        self._trial = trial
        self._local = local

    def offer(self, call: ToolCall) -> Deferred | None:
        if call.tool.recorded:
            return None
        if write := call.tool.stubbed_write(call.arguments):
            self._local.note_stubs([write])
        return partial(self._run, call)

    async def _run(self, call: ToolCall, wait: Waiter) -> Reply:
        tool = call.tool
        call.begin("stub" if tool.is_stub else "always_run")
        try:
            with self._local.allowing_changes(), always_running(None if tool.is_stub else self._trial):
                result = tool.stub_answer(call.arguments) if tool.is_stub else call.invoke(call.arguments)
                if call.awaited or tool.is_stub:
                    result = await wait.settle(result, self._trial.loop)
        except Exception as error:
            return ToolResult(error=error).reply(call.record.source)
        reply = ToolResult(result).reply(call.record.source)
        if not tool.is_stub:
            reply.value = with_each_step_running(result, self._trial, tool.name)
        return reply
