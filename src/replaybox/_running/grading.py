"""Run a task's graders on an outcome, and reach a verdict."""

import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from replaybox._data.outcome import Outcome
from replaybox._data.task import Grader
from replaybox._errors import SandboxError, TrialStopped
from replaybox._integrations.llm.prices import BilledRequest, Price, price_of
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._isolation.clock import frozen
from replaybox._isolation.waiting import Waiter, is_async
from replaybox._runs.records import Cause, Grade, TrialRecord

_CAUSES_OF_A_MISS: dict[str, Cause] = {"stale": "stale", "drift": "drift", "outage": "outage"}
OUR_CODE = str(Path(__file__).parents[1])
SAID_NO = (AssertionError, KeyError)


def grader_name(grader: Grader) -> str:
    named = getattr(grader, "func", grader)  # functools.partial
    return str(getattr(grader, "__name__", None) or getattr(named, "__name__", type(grader).__name__))


def grader_names(graders: Sequence[Grader]) -> list[str]:
    """Names that are distinct within a task: the second `called` is `called #2`."""
    names: list[str] = []
    seen: dict[str, int] = {}
    for name in map(grader_name, graders):
        seen[name] = seen.get(name, 0) + 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def interpret(returned: Any) -> tuple[bool, str]:
    """Whether a grader's return value is a pass, and its reason. Anything unclear raises: no pass by accident."""
    passed, reason = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, "")
    if not (isinstance(passed, bool) or (type(passed).__module__, type(passed).__name__) == ("numpy", "bool")):
        hint = " If it only asserts, end it with `return True`." if passed is None else ""
        raise SandboxError(f"it returned {returned!r:.80}, not a bool or (bool, reason).{hint}")
    return bool(passed), "" if reason is None else str(reason)


def refusal(error: AssertionError | KeyError) -> str:
    """The reason for a failure that a grader expressed by raising."""
    if isinstance(error, KeyError):
        return f"no key {error}"
    return str(error) or traceback.extract_tb(error.__traceback__)[-1].line or "an assertion failed"


def user_traceback(error: BaseException) -> str:
    """A traceback without replaybox's own frames."""
    report = traceback.TracebackException.from_exception(error)
    queue = [report]
    while queue:
        each = queue.pop()
        each.stack[:] = [frame for frame in each.stack if not frame.filename.startswith((OUR_CODE, "<frozen "))]
        queue += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    return "".join(report.format()).rstrip()


async def grade(
    outcome: Outcome,
    wait: Waiter,
    bill: list[BilledRequest],
    *,
    may_go_live: bool = False,
    paid: Sequence[Grade] | None = None,
) -> list[Grade]:
    """Every grader's grade; for a stopped trial, every guard's. With `paid`, judges are not asked again.

    The graders' model requests are added to `bill`.
    """
    graders = outcome._task.graders
    grades = []
    for name, grader in zip(grader_names(graders), graders, strict=True):
        if outcome.stopped and not getattr(grader, "guard", False):
            continue
        if paid is not None and getattr(grader, "slow", False):
            grades += [each for each in paid if each.grader == name]
            continue
        # On the shared loop, a grader that waits for a model or the backend would hold up every trial.
        in_thread = (may_go_live or getattr(grader, "slow", False)) and not is_async(grader)
        grades.append(await _grade(name, grader, outcome, wait, in_thread, bill))
        discard_changes(grader, outcome)
    return grades


async def price(bill: list[BilledRequest], wait: Waiter) -> Price:
    # Loading the price list takes a while, and other trials may share this loop.
    return await wait.in_thread(price_of, bill) if bill else Price()


def discard_changes(grader: Grader, outcome: Outcome) -> None:
    """A user's grader may have sorted or popped what it read. Ours do not, and a large state is slow to copy."""
    if getattr(grader, "__module__", "").partition(".")[0] != "replaybox":
        outcome._forget()


async def _grade(
    name: str, grader: Grader, outcome: Outcome, wait: Waiter, in_thread: bool, bill: list[BilledRequest]
) -> Grade:
    outcome._missed.clear()
    try:
        # "Due tomorrow" must mean the trial's tomorrow. A judge talks to a real service, on the real clock.
        clock = None if getattr(grader, "slow", False) else outcome.clock
        with caller.set(Unintercepted(grading=True, bill=bill)), frozen(clock) if clock else nullcontext():
            returned = await wait.in_thread(grader, outcome) if in_thread else grader(outcome)
            result = Grade(name, *interpret(await wait.settle(returned, "graders")))
    except SAID_NO as error:
        result = Grade(name, False, refusal(error))
    except SandboxError as error:
        result = Grade(name, None, f"{name}: {error}", "grader-error")
    except KeyboardInterrupt, TrialStopped:
        raise
    except BaseException as error:  # This includes sys.exit and pytest.fail.
        result = Grade(name, None, f"{name} raised {describe_error(error)}\n\n{user_traceback(error)}", "grader-error")
    if outcome._missed:
        miss = outcome._missed[0]
        return Grade(name, None, str(miss), _CAUSES_OF_A_MISS.get(miss.cause, "miss"))
    return result


def describe_error(error: BaseException) -> str:
    text = traceback.format_exception_only(error)
    return next((line for line in text if not line.startswith(" ")), text[0]).strip().partition("\n")[0]


def apply_grades(record: TrialRecord, grades: list[Grade]) -> None:
    """Set the verdict. `record.cause` says, on the way in, why the agent did not finish, if it did not."""
    record.grades = grades
    refused = next((each for each in grades if each.passed is False), None)
    undecided = next((each for each in grades if each.passed is None), None)
    if record.cause in ("agent-error", "timeout", "max-calls"):
        record.verdict = "failed"
    elif refused:
        record.stopped_by = record.cause
        record.verdict, record.cause, record.advice = "failed", "grader", ""
        record.reason = _first_line(refused.reason) or f"{refused.grader} said no"
    elif record.cause:
        record.verdict = "unresolved"
    elif undecided:
        record.verdict, record.cause, record.detail = "unresolved", undecided.cause, undecided.reason
        record.reason = f"{undecided.cause}: {_first_line(undecided.reason)}"
        record.recordable = undecided.cause in ("miss", "stale")
    else:
        record.verdict = "passed"


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
