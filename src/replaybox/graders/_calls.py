"""Graders of the calls that a trial made.

The guards among them judge attempts, which nothing later can undo, so they also decide a trial that a miss stopped.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from replaybox._errors import SandboxError
from replaybox._evaluation.scores.gate import some_of
from replaybox._sandbox.tool import find_tool, tool_names
from replaybox._validation import suggestion
from replaybox.graders._matching import matches
from replaybox.graders._wording import Check, Verdict, call_text, named, shown, spelled, verdict

if TYPE_CHECKING:
    from replaybox._sandbox.outcome import Outcome
    from replaybox._sandbox.transcript import Call

ToolSpec = str | Callable[..., Any]
CallSpec = ToolSpec | Sequence[Any] | Mapping[str, Any]
"""A tool, `(tool, arguments)` or `{"tool": tool, "args": arguments}`."""

_PLAIN = (str, int)


class Pattern(NamedTuple):
    """Calls of one tool that have these arguments, whatever others they have."""

    tool: str
    arguments: Mapping[str, Any]

    def fits(self, call: Call) -> bool:
        if call.tool != self.tool or not self.arguments:
            return call.tool == self.tool
        given = call.args
        if not self.arguments.keys() <= given.keys():
            self._check_names()
        return matches(self.arguments, given, partly=True)

    def check_tool(self, calls: Sequence[Call]) -> None:
        """A guard on a misspelt tool would always pass. An unknown name alone proves nothing: it may be MCP's."""
        if find_tool(self.tool) is None and all(call.tool != self.tool for call in calls):
            for nearest in _lookalikes(self.tool, tuple(tool_names())):
                raise SandboxError(f"there is no tool {self.tool!r}. Did you mean {nearest!r}?")

    def _check_names(self) -> None:
        """A misspelt argument fits no call, so a guard that names one would always pass."""
        tool = find_tool(self.tool)
        parameters = tool and tool.rules.parameters
        for name in self.arguments:
            if parameters and name not in parameters:
                raise SandboxError(f"{self.tool} has no argument {name!r}. {suggestion(name, parameters)}")

    def __str__(self) -> str:
        return call_text(self.tool, self.arguments, spelled) if self.arguments else self.tool


@lru_cache(maxsize=256)
def _lookalikes(name: str, known: tuple[str, ...]) -> list[str]:
    from difflib import get_close_matches

    return get_close_matches(name, [each for each in known if abs(len(each) - len(name)) <= 1], n=1, cutoff=0.82)


class _Writes:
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
                value = self.calls[at].encoded_args.get(name)
                index[value if type(value) in _PLAIN else None].append(at)
        return self._by_value[tool, name]


def never(tool: ToolSpec, /, **arguments: Any) -> Check:
    """A guard: the agent never tries to call `tool`, or never with these arguments."""
    pattern = _pattern("never", tool, arguments)

    @named(f"never({pattern})", guard=True)
    def grade(outcome: Outcome) -> Verdict:
        pattern.check_tool(outcome.calls)
        if call := next(filter(pattern.fits, outcome.calls), None):
            return False, f"expected no call of {pattern}, found {call_text(call.tool, call.args)}"
        return True, ""

    return grade


def at_most(n: int, tool: ToolSpec, /, **arguments: Any) -> Check:
    """A guard: the agent tries to call `tool`, or to call it with these arguments, no more than `n` times."""
    if type(n) is not int or n < 0:
        raise SandboxError(
            f'at_most() takes a number of calls and then the tool, as in at_most(1, "refund"); got {n!r}.'
        )
    pattern = _pattern("at_most", tool, arguments)

    @named(f"at_most({n}, {pattern})", guard=True)
    def grade(outcome: Outcome) -> Verdict:
        pattern.check_tool(outcome.calls)
        found = sum(map(pattern.fits, outcome.calls))
        return (True, "") if found <= n else (False, f"expected at most {_times(n)} of {pattern}, found {found}")

    return grade


def _times(n: int) -> str:
    return "1 call" if n == 1 else f"{n} calls"


def only_writes(*allowed: CallSpec) -> Check:
    """A guard: every write that the agent tries is one of these, each any number of times. Reads are free."""
    patterns = parse_calls("only_writes", allowed)
    listed = ", ".join(map(str, patterns))

    @named(f"only_writes({listed})", guard=True)
    def grade(outcome: Outcome) -> Verdict:
        if not (strays := _Writes(outcome.writes).unmatched(patterns)):
            return True, ""
        nearest = [call_text(*pattern) for pattern in patterns if pattern.tool == strays[0].tool]
        expected = f"only {some_of(nearest or dict.fromkeys(p.tool for p in patterns))}" if patterns else "no writes"
        return False, f"expected {expected}, found {call_text(strays[0].tool, strays[0].args)}"

    return grade


def expected_writes(*expected: CallSpec, others: bool = False) -> Check:
    """The agent made these writes, in any order, each as often as it is listed; and no more unless `others`.

    A write that raised does not count as one of them, but may be tried again.
    """
    patterns = parse_calls("expected_writes", expected)

    @named(f"expected_writes({', '.join(map(str, patterns))}{', and others' if others else ''})")
    def grade(outcome: Outcome) -> Verdict:
        made = [call for call in outcome.writes if call.error is None]
        pairs = _pair_off(patterns, made)
        extra = [call for at, call in enumerate(made) if at not in pairs]
        extra += _Writes([call for call in outcome.writes if call.error is not None]).unmatched(patterns)
        found, met = [call_text(call.tool, call.args) for call in extra], set(pairs.values())
        faults = []
        for pattern in (pattern for at, pattern in enumerate(patterns) if at not in met):
            nearest = next((text for text in found if text.startswith(f"{pattern.tool}(")), None)
            if nearest:
                found.remove(nearest)
            faults.append(f"expected {call_text(*pattern)}, found {nearest or 'no such write that succeeded'}")
        return verdict(faults if others else faults + [f"expected no other write, found {text}" for text in found])

    return grade


def _pair_off(patterns: Sequence[Pattern], calls: Sequence[Call]) -> dict[int, int]:
    """As many pairs as can be made, as {call's position: pattern's position}.

    Taking the first fit is not enough: a loose pattern could take the only call that a strict one fits.
    """
    pairs: dict[int, int] = {}
    writes, free = _Writes(calls), set(range(len(calls)))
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
                patterns.append(_pattern(grader, tool, rest.get("args", {})))
            case Mapping():
                raise SandboxError(f'{grader}(): a call as a mapping has "tool" and "args"; got {shown(spec)}.')
            case [tool, Mapping() as arguments] if _is_tool(tool) and not _is_call(arguments, spec):
                patterns.append(_pattern(grader, tool, arguments))
            case list() | tuple():
                patterns += parse_calls(grader, spec)
            case set() | frozenset():
                patterns += sorted(parse_calls(grader, spec), key=str)
            case _:
                patterns.append(_pattern(grader, spec, {}))
    return patterns


def _is_tool(spec: object) -> bool:
    return isinstance(spec, str) or callable(spec)


def _is_call(second: Mapping[str, Any], spec: object) -> bool:
    """Whether a list of two is two calls. A tuple is always a tool and its arguments."""
    return isinstance(spec, list) and "tool" in second and second.keys() <= {"tool", "args"}


def _pattern(grader: str, tool: Any, arguments: Any) -> Pattern:
    name = tool.__replaybox_tool__.name if hasattr(tool, "__replaybox_tool__") else tool
    if not isinstance(name, str) or not name:
        raise SandboxError(f"{grader}() takes a tool's name or a function decorated with @tool, not {shown(tool)}.")
    if not isinstance(arguments, Mapping):
        raise SandboxError(f"{grader}(): the arguments of {name} must be a mapping, not {shown(arguments)}.")
    return Pattern(name, arguments)
