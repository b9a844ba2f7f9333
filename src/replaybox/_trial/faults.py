"""Choose the call that a fault strikes, and say how a fault looks from a function."""

import copy
import random
from collections.abc import Iterable
from contextlib import suppress

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._data.faults import Fault
from replaybox._data.transcript import Call
from replaybox._trial.tool_result import ToolResult
from replaybox._values.diff import MISSING


def calls_to_spare(fault: Fault, seed: int, usual_calls: int) -> int:
    """`usual_calls` is how many matching calls the task is expected to make."""
    if not fault.is_placed_by_seed:
        return (fault.call or 1) - 1
    return random.Random(seed).randrange(max(usual_calls, 1))


def matching_calls(fault: Fault, calls: Iterable[Call]) -> int:
    return sum(fault.matches(call.tool, is_write=call.write) for call in calls)


def first_recorded_calls(fault: Fault, cassette: Cassette) -> int:
    """The distinct matching calls of the cassette's first trial. Later trials, and retries, leave that as it is."""
    tip: Entry | None = None
    found = set()
    for entry in cassette.index.entries:
        query = entry.query
        # A read that can see nothing is a handshake or the like, which no fault strikes.
        if query is SNAPSHOT or (query.rules.read_only and query.rules.scope == ()):
            continue
        if entry.parent is not tip:
            break
        if fault.matches(query.tool, is_write=not query.rules.read_only):
            found.add(query.identity)
        if entry.line.id:
            tip = entry
    return len(found)


def failure_text(fault: Fault, tool: str) -> str:
    """A lost reply reads exactly as a timeout does, since a real agent cannot tell them apart."""
    if fault.raises is not None:
        return str(fault.raises) or type(fault.raises).__name__
    return f"{tool}: 429 Too Many Requests, try again later" if fault.kind == "rate-limit" else f"{tool} timed out"


def as_function(fault: Fault, tool: str) -> ToolResult:
    if fault.returns is not MISSING:
        return ToolResult(copy.deepcopy(fault.returns))
    if fault.raises is not None:
        return ToolResult(error=_own_copy(fault.raises))
    return ToolResult(error=(RuntimeError if fault.kind == "rate-limit" else TimeoutError)(failure_text(fault, tool)))


def _own_copy(error: Exception) -> Exception:
    """Trials that raised one object would share its traceback. Many SDKs' exceptions do not survive `copy.copy`."""
    twin = type(error).__new__(type(error), *error.args)
    with suppress(Exception):
        if (copied := copy.copy(error)).args == error.args:
            return copied
    twin.args = error.args
    vars(twin).update(vars(error))
    return twin
