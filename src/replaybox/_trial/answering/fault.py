"""Put a fault in place of a call's answer. It comes first in the chain, so no cassette ever sees one."""

from collections.abc import Sequence
from functools import partial
from types import AsyncGeneratorType, GeneratorType

from replaybox._data.faults import PlacedFault
from replaybox._data.transcript import Effect
from replaybox._isolation.waiting import Waiter
from replaybox._trial.faults import as_function
from replaybox._trial.tool_call import Answerer, Deferred, Reply, ToolCall
from replaybox._trial.tool_result import drain, drain_async


class FaultAnswerer:
    """Counts the matching calls, and strikes those whose turn it is."""

    def __init__(self, placed: PlacedFault, later: Sequence[Answerer]) -> None:
        """`later` is the rest of the chain, where a call takes effect."""
        self.placed = placed
        self.errors: list[BaseException] = []
        """What it has raised."""
        self.has_struck = False
        self._later = later
        self._seen = 0

    def offer(self, call: ToolCall) -> Reply | Deferred | None:
        fault = self.placed.fault
        if call.tool.quiet or not fault.matches(call.tool.name, is_write=call.record.write):
            return None
        turn, self._seen = self._seen - self.placed.calls_spared, self._seen + 1
        if turn < 0 or (fault.times is not None and turn >= fault.times):
            return None
        if not fault.after_effect:
            return self._strike(call)
        found = next(found for answerer in self._later if (found := answerer.offer(call)) is not None)
        return partial(self._strike_after, call, found)

    async def _strike_after(self, call: ToolCall, found: Reply | Deferred, wait: Waiter) -> Reply:
        lost = found if isinstance(found, Reply) else await found(wait)
        # A generator that runs for real has its effect only as it is read.
        if isinstance(lost.value, GeneratorType):
            drain(lost.value)
        elif isinstance(lost.value, AsyncGeneratorType):
            await drain_async(lost.value)
        call.record.effect = Effect(lost.source, lost.answer)
        return self._strike(call)

    def _strike(self, call: ToolCall) -> Reply:
        tool, fault = call.tool, self.placed.fault
        reply = tool.fault_reply(fault, tool.name) if tool.fault_reply else as_function(fault, tool.name).reply("fault")
        call.record.fault, self.has_struck = self.placed.name, True
        if reply.error is not None:
            self.errors.append(reply.error)
        return reply
