"""Read the calls that a grader is given as patterns, and find the calls of a trial that fit them."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple
lazy from difflib import get_close_matches

from replaybox._cassette.rules import Rules
from replaybox._data.outcome import Outcome
from replaybox._data.transcript import Call
from replaybox._errors import SandboxError
from replaybox._trial.known_tools import known_tools
from replaybox._validation import suggestion
from replaybox.graders._matching import matches
from replaybox.graders._wording import call_text, shown, spelled
lazy from replaybox._integrations.http.endpoints import fields_of

type ToolSpec = str | Callable[..., Any]
type CallSpec = ToolSpec | Sequence[Any] | Mapping[str, Any]
"""A tool, `(tool, arguments)` or `{"tool": tool, "args": arguments}`."""

_PLAIN = (str, int)
_MORE_THAN_A_NAME = re.compile(r"\w+\s*[,;(]")


class Pattern(NamedTuple):
    """Calls of one tool that have these arguments, whatever others they have."""

    tool: str
    arguments: Mapping[str, Any]

    def fits(self, call: Call) -> bool:
        if call.tool != self.tool or not self.arguments:
            return call.tool == self.tool
        return matches(self.arguments, _by_name(call.args), partly=True)

    def check_tool(self, outcome: Outcome, calls: Sequence[Call]) -> None:
        """A guard on a misspelt tool would always pass. An unknown name alone proves nothing: it may be MCP's."""
        if any(call.tool == self.tool for call in calls):
            return check_arguments([self], outcome, calls)
        known, settings = known_tools(outcome._settings), outcome._settings
        is_unknown = known.likeliest(self.tool) is None and not (settings and self.tool in settings.mcp)
        if is_unknown and (nearest := _lookalikes(self.tool, tuple(known.names()))):
            raise SandboxError(f"there is no tool {self.tool!r}. Did you mean {nearest[0]!r}?")

    def __str__(self) -> str:
        return call_text(self.tool, self.arguments, spelled) if self.arguments else self.tool


def _by_name(arguments: dict[str, Any]) -> dict[str, Any]:
    """A request's fields go by their bare names too, as in its endpoint's options. A guard on one would never fit."""
    return fields_of(arguments) if "method" in arguments and "url" in arguments else arguments


def rules_of(outcome: Outcome, tool: str) -> Rules:
    """Those that the trial called the tool under. A stored trial has none, and so gets today's."""
    if tool in outcome._rules:
        return outcome._rules[tool]
    found = known_tools(outcome._settings).likeliest(tool)
    return found.rules if found else Rules()


def check_arguments(patterns: Iterable[Pattern], outcome: Outcome, calls: Sequence[Call]) -> None:
    """A misspelt argument fits no call, so a guard that names one would always pass."""
    given = defaultdict[str, set[str]](set)
    for call in calls:
        given[call.tool].update(call.encoded_args)
    for tool, arguments in patterns:
        for name in (name for name in arguments if tool in given and name not in given[tool]):
            if (parameters := rules_of(outcome, tool).parameters) and name not in parameters:
                raise SandboxError(f"{tool} has no argument {name!r}. {suggestion(name, parameters)}")


@lru_cache(maxsize=256)
def _lookalikes(name: str, known: tuple[str, ...]) -> list[str]:
    return get_close_matches(name, [each for each in known if abs(len(each) - len(name)) <= 1], n=1, cutoff=0.82)


class Writes:
    """A trial's writes, indexed so that a long list of patterns does not try each one on all of them."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self._of_tool: dict[str, list[int]] = defaultdict(list)
        self._by_value: dict[tuple[str, str], dict[object, list[int]]] = {}
        for at, call in enumerate(calls):
            self._of_tool[call.tool].append(at)

    def fitting(self, pattern: Pattern, among: Container[int]) -> Iterator[int]:
        """The positions of the calls that fit."""
        shortest = [self._of_tool[pattern.tool]]
        for name, value in pattern.arguments.items():
            if type(value) in _PLAIN:
                index = self._index(pattern.tool, name)
                shortest = min(shortest, [index[value], index[None]], key=lambda parts: sum(map(len, parts)))
        return (at for at in chain(*shortest) if at in among and pattern.fits(self.calls[at]))

    def unmatched(self, patterns: Iterable[Pattern]) -> list[Call]:
        left = dict(enumerate(self.calls))
        for pattern in patterns:
            for at in self.fitting(pattern, left):
                del left[at]
        return list(left.values())

    def _index(self, tool: str, name: str) -> dict[object, list[int]]:
        """Calls by one argument. Those whose value could match in another spelling are under None."""
        if (tool, name) not in self._by_value:
            index = self._by_value[tool, name] = defaultdict(list)
            for at in self._of_tool[tool]:
                value = _by_name(self.calls[at].encoded_args).get(name)
                index[value if type(value) in _PLAIN else None].append(at)
        return self._by_value[tool, name]


def pair_off(patterns: Sequence[Pattern], calls: Sequence[Call]) -> dict[int, int]:
    """As many pairs as can be made, as {call's position: pattern's position}.

    Taking the first fit is not enough: a loose pattern could take the only call that a strict one fits.
    """
    pairs: dict[int, int] = {}
    writes, free = Writes(calls), set(range(len(calls)))
    for start in range(len(patterns)):
        # Search breadth first for a chain of patterns that can each hand their call to the one before.
        handed: dict[int, tuple[int, int] | None] = {start: None}
        queue = deque([start])
        while queue:
            current = queue.popleft()
            taken = next(writes.fitting(patterns[current], free), None)
            if taken is not None:
                free.remove(taken)
                pairs[taken] = current
                while link := handed[current]:
                    taken, current = link
                    pairs[taken] = current
                break
            for at in writes.fitting(patterns[current], pairs):
                if pairs[at] not in handed:
                    handed[pairs[at]] = at, current
                    queue.append(pairs[at])
    return pairs


def parse_calls(grader: str, specs: Iterable[CallSpec]) -> list[Pattern]:
    """The calls that a grader was given, one by one or in a list."""
    patterns = []
    for spec in specs:
        match spec:
            case {"tool": tool, **rest} if rest.keys() <= {"args"}:
                patterns.append(parse_pattern(grader, tool, rest.get("args", {})))
            case Mapping():
                raise SandboxError(f'{grader}(): a call as a mapping has "tool" and "args"; got {shown(spec)}.')
            case [tool, Mapping() as arguments] if _is_tool(tool) and not _is_call(arguments, spec):
                patterns.append(parse_pattern(grader, tool, arguments))
            case list() | tuple():
                patterns += parse_calls(grader, spec)
            case set() | frozenset():
                patterns += sorted(parse_calls(grader, spec), key=str)
            case _:
                patterns.append(parse_pattern(grader, spec, {}))
    return patterns


def _is_tool(spec: object) -> bool:
    return isinstance(spec, str) or callable(spec)


def _is_call(second: Mapping[str, Any], spec: object) -> bool:
    """Whether a list of two is two calls. A tuple is always a tool and its arguments."""
    return isinstance(spec, list) and "tool" in second and second.keys() <= {"tool", "args"}


def parse_pattern(grader: str, tool: Any, arguments: Any) -> Pattern:
    name = tool.__replaybox_tool__.name if hasattr(tool, "__replaybox_tool__") else tool
    if not isinstance(name, str) or not name:
        raise SandboxError(f"{grader}() takes a tool's name or a function decorated with @tool, not {shown(tool)}.")
    if _MORE_THAN_A_NAME.match(name):  # It would fit no call, so a guard would always pass.
        raise SandboxError(f"{grader}(): {name!r} is not one tool's name. Give each tool, and its arguments, apart.")
    if not isinstance(arguments, Mapping):
        raise SandboxError(f"{grader}(): the arguments of {name} must be a mapping, not {shown(arguments)}.")
    return Pattern(name, arguments)
