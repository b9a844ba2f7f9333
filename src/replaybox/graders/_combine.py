"""Build one grader from several.

A part passes, fails or cannot say. One that cannot say settles nothing: unless another part decides the whole, its
error is the whole's.
"""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext
from typing import Any

from replaybox._data.outcome import Outcome
from replaybox._data.task import Grader
from replaybox._errors import SandboxError
from replaybox._isolation.clock import frozen
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, is_async, run_blocking
from replaybox._running.grading import SAID_NO, discard_changes, grader_name, interpret, refusal
from replaybox.graders._vacuity import check_missing_key, negated
from replaybox.graders._wording import Verdict, named, shown

type _Decide = Callable[[Outcome, Waiter], Coroutine[Any, Any, Verdict]]


def all_of(*graders: Grader) -> Grader:
    """Every one of these passes. The guards among them still judge a stopped trial."""

    async def decide(outcome: Outcome, wait: Waiter) -> Verdict:
        parts = [part for part in graders if _is_guard(part) or not outcome.stopped]
        passed, reasons = await _until(False, parts, outcome, wait)
        return passed, "" if passed else reasons[-1]

    return _combined("all_of", graders, decide, guard=any(map(_is_guard, graders)))


def any_of(*graders: Grader) -> Grader:
    """At least one of these passes. It is a guard if they all are."""

    async def decide(outcome: Outcome, wait: Waiter) -> Verdict:
        passed, reasons = await _until(True, graders, outcome, wait)
        return passed, "" if passed else f"no alternative held: {'; '.join(reasons)}"

    return _combined("any_of", graders, decide, guard=all(map(_is_guard, graders)))


def not_(grader: Grader) -> Grader:
    """This grader fails. Never a guard: what has not happened yet still could."""

    async def decide(outcome: Outcome, wait: Waiter) -> Verdict:
        with negated.set(not negated.get()):
            passed, _ = await _ask(grader, outcome, wait)
        return not passed, f"expected {grader_name(grader)} to fail, found that it passed" if passed else ""

    return _combined("not", [grader], decide, guard=False)


def _is_guard(grader: Grader) -> bool:
    return bool(getattr(grader, "guard", False))


def _is_slow(grader: Grader) -> bool:
    return bool(getattr(grader, "slow", False))


def _combined(word: str, parts: Sequence[Grader], decide: _Decide, *, guard: bool) -> Grader:
    if not parts or not all(map(callable, parts)):
        raise SandboxError(f"{word}() takes one or more graders as separate arguments, not {shown(list(parts))}.")
    mark = named(f"{word}({', '.join(map(grader_name, parts))})", guard=guard, slow=any(map(_is_slow, parts)))

    def grade(outcome: Outcome) -> Verdict:
        return run_blocking(decide(outcome, BLOCKING))

    async def grade_async(outcome: Outcome) -> Verdict:
        return await decide(outcome, AWAITING)

    return mark(grade_async) if any(map(is_async, parts)) else mark(grade)


async def _until(decisive: bool, parts: Sequence[Grader], outcome: Outcome, wait: Waiter) -> tuple[bool, list[str]]:
    """Ask the parts in turn until one gives the decisive answer. Returns the whole's answer and the parts' reasons."""
    reasons, errors = [], []
    for part in parts:
        try:
            passed, reason = await _ask(part, outcome, wait)
        except Exception as error:
            errors.append(error)
            continue
        reasons.append(reason or f"{grader_name(part)} said no")
        if passed == decisive:
            return decisive, reasons
    if errors:
        raise errors[0]
    return not decisive, reasons


async def _ask(part: Grader, outcome: Outcome, wait: Waiter) -> Verdict:
    try:
        # A judge puts the whole on the real clock, but the parts beside it must still see the trial's.
        with frozen(outcome.clock) if outcome.clock and not _is_slow(part) else nullcontext():
            returned = part(outcome) if is_async(part) else await wait.in_thread(part, outcome)
            return interpret(await wait.settle(returned))
    except SAID_NO as error:
        if isinstance(error, KeyError):
            check_missing_key(outcome, error)
        return False, refusal(error)
    finally:
        discard_changes(part, outcome)
