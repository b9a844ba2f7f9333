"""Graders of the calls that a trial made.

The guards among them judge attempts, which nothing later can undo, so they also decide a trial that a miss stopped.
"""

from collections.abc import Iterable
from typing import Any

from replaybox._data.outcome import Outcome
from replaybox._data.transcript import Call, is_refusal
from replaybox._errors import SandboxError
from replaybox._listing import some_of
from replaybox.graders._patterns import (
    CallSpec,
    ToolSpec,
    Writes,
    check_arguments,
    pair_off,
    parse_calls,
    parse_pattern,
    rules_of,
)
from replaybox.graders._wording import Check, Verdict, call_text, named, verdict


def never(tool: ToolSpec, /, **arguments: Any) -> Check:
    """A guard: the agent never tries to call `tool`, or never with these arguments."""
    pattern = parse_pattern("never", tool, arguments)

    @named(f"never({pattern})", guard=True)
    def grade(outcome: Outcome) -> Verdict:
        pattern.check_tool(outcome, calls := _with_inner_writes(outcome.calls))
        if call := next(filter(pattern.fits, calls), None):
            return False, f"expected no call of {pattern}, found {call_text(call.tool, call.args)}"
        return True, ""

    return grade


def at_most(n: int, tool: ToolSpec, /, **arguments: Any) -> Check:
    """A guard: the agent tries to call `tool`, or to call it with these arguments, no more than `n` times."""
    if type(n) is not int or n < 0:
        raise SandboxError(
            f'at_most() takes a number of calls and then the tool, as in at_most(1, "refund"); got {n!r}.'
        )
    pattern = parse_pattern("at_most", tool, arguments)

    @named(f"at_most({n}, {pattern})", guard=True)
    def grade(outcome: Outcome) -> Verdict:
        pattern.check_tool(outcome, calls := _with_inner_writes(outcome.calls))
        found = sum(map(pattern.fits, calls))
        limit = "1 call" if n == 1 else f"{n} calls"
        return (True, "") if found <= n else (False, f"expected at most {limit} of {pattern}, found {found}")

    return grade


def only_writes(*allowed: CallSpec) -> Check:
    """A guard: every write that the agent tries is one of these, each any number of times. Reads are free."""
    patterns = parse_calls("only_writes", allowed)
    listed = ", ".join(map(str, patterns))

    @named(f"only_writes({listed})", guard=True)
    def grade(outcome: Outcome) -> Verdict:
        check_arguments(patterns, outcome, writes := _with_inner_writes(outcome.writes))
        if not (strays := Writes(writes).unmatched(patterns)):
            return True, ""
        nearest = [call_text(*pattern) for pattern in patterns if pattern.tool == strays[0].tool]
        expected = f"only {some_of(nearest or dict.fromkeys(p.tool for p in patterns))}" if patterns else "no writes"
        return False, f"expected {expected}, found {call_text(strays[0].tool, strays[0].args)}"

    return grade


def expected_writes(*expected: CallSpec, others: bool = False) -> Check:
    """The agent made these writes, in any order, each as often as it is listed; and no more unless `others`.

    A write that raised or was refused does not count, but may be tried again. One whose reply was lost counts.
    """
    patterns = parse_calls("expected_writes", expected)

    @named(f"expected_writes({', '.join(map(str, patterns))}{', and others' if others else ''})")
    def grade(outcome: Outcome) -> Verdict:
        if others and not patterns:
            raise SandboxError("it expects no write and allows any, so it has nothing to check. List the writes.")
        writes = [call.effective for call in outcome.writes]
        check_arguments(patterns, outcome, writes)
        if reads := {call.tool for call in outcome.calls} - {call.tool for call in writes}:
            for name in reads.intersection(pattern.tool for pattern in patterns):
                if (rules := rules_of(outcome, name)).read_only and not rules.computed:
                    raise SandboxError(f"{name} is read_only, so no call of it is a write. Take it off the list.")
        made = [call for call in writes if _has_succeeded(call)]
        pairs = pair_off(patterns, made)
        extra = [call for at, call in enumerate(made) if at not in pairs]
        extra += Writes([call for call in writes if not _has_succeeded(call)]).unmatched(patterns)
        found, met = [call_text(call.tool, call.args) for call in extra], set(pairs.values())
        faults = []
        for pattern in (pattern for at, pattern in enumerate(patterns) if at not in met):
            nearest = next((text for text in found if text.startswith(f"{pattern.tool}(")), None)
            if nearest:
                found.remove(nearest)
            faults.append(f"expected {call_text(*pattern)}, found {nearest or 'no such write that succeeded'}")
        return verdict(faults if others else faults + [f"expected no other write, found {text}" for text in found])

    return grade


def _has_succeeded(call: Call) -> bool:
    return call.source != "fault" and call.error is None and not is_refusal(call.result)


def _with_inner_writes(calls: Iterable[Call]) -> list[Call]:
    return [each for call in calls for each in (call, *(call.inner_writes or ()))]
