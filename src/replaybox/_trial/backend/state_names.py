"""Name the states that a trial passes through, so that trials which made the same calls can read one side by side."""

import re
from collections.abc import Hashable
from hashlib import blake2b

from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool_call import ToolCall
from replaybox._values import canonical

START_KIND = "the first snapshot"
_SEGMENT_WITH_DIGIT = re.compile(r"/[^/\d]*\d[^/]*")


class StateNames:
    """Follows one list of calls, at a cost for each that does not grow with the list."""

    def __init__(self, context: TaskContext, local: LocalEffects, calls: list[ToolCall]) -> None:
        self._context = context
        self._local = local
        self._calls = calls
        self._digest = blake2b()
        self._states: list[tuple[bytes, frozenset[str]]] = [(b"", frozenset())]
        """Before each call: a digest of the calls up to the latest write, and the tools that have written."""

    def name(self, position: int) -> Hashable | None:
        """None where a trial has to have made the calls itself: to learn today's generated values, or for its files."""
        cassette = self._context.cassette
        assert cassette
        has_volatile = cassette.index.shared.volatile or any(rules.volatile for rules in [*cassette.in_use.values()])
        if has_volatile or self._local.folder.created or self._local.stubbed_writes:
            return None
        return self._context.overlap, self._context.task.id, self._before(position)[0]

    def kind(self, call: ToolCall, position: int) -> Hashable:
        """A read that repeats at the start may not after a write, since it then shows what the write generated."""
        return _operation(call), call.record.write, self._before(position)[1]

    def _before(self, position: int) -> tuple[bytes, frozenset[str]]:
        for call in self._calls[len(self._states) - 1 : position]:
            digest, tools = self._states[-1]
            self._digest.update(repr(call.key).encode() + canonical(call.query.free))
            if call.record.write:
                digest, tools = self._digest.digest(), tools | {_operation(call)}
            self._states.append((digest, tools))
        return self._states[position]


def _operation(call: ToolCall) -> str:
    """All requests to one host may be one tool, so their paths tell them apart."""
    url = "" if call.tool.rules.source else str(call.query.args.get("url", ""))
    return call.tool.name + _SEGMENT_WITH_DIGIT.sub("/*", url)
