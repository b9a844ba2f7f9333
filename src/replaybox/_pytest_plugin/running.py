"""The hooks around a test that uses a sandbox: report a miss as its failure, and repeat it for the `trials` marker."""

import functools
import inspect
from collections.abc import Generator
from contextvars import copy_context
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from replaybox._errors import CassetteMiss, SandboxError, TrialStopped, how_to
from replaybox._isolation.callers import caller
from replaybox._isolation.freezing import setting
from replaybox._pytest_plugin import TRIALS_PROPERTY
from replaybox._pytest_plugin.markers import own_markers
from replaybox._pytest_plugin.opening import PROGRESS, PYTEST_OPTIONS, Progress, without_own_frames
from replaybox._pytest_plugin.tally import Tally, read_marker
from replaybox._running.attempt import outage_behind
from replaybox._running.sandbox import unstruck

__tracebackhide__ = True

_NO_VERDICT = (KeyboardInterrupt, pytest.skip.Exception, pytest.xfail.Exception, pytest.exit.Exception)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    try:
        yield
        progress = item.stash.get(PROGRESS, None)
        if progress and progress.tally is None and (markers := own_markers(item, "trials")):
            progress.tally = read_marker(markers[0])
    except BaseException as error:
        if (progress := item.stash.get(PROGRESS, None)) and (reason := progress.explain(error)):
            raise without_own_frames(reason) from reason.__cause__
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    progress = item.stash.get(PROGRESS, None)
    if progress is None:
        return (yield)
    error: BaseException | None = None
    progress.subtest_errors = []
    if hasattr(case := getattr(item, "instance", None), "_asyncioTestContext"):
        case._asyncioTestContext = copy_context()  # type: ignore[union-attr]  # Its own is older than the sandbox.
    try:
        yield
    except BaseException as raised:
        error = raised
    in_subtest, progress.subtest_errors = next(iter(progress.subtest_errors), None), None
    # A unittest.TestCase keeps its failures for the report instead of raising them.
    if kept := getattr(item, "_excinfo", None):
        error = error or kept.pop(0).value
    if progress.tally and in_subtest and (error is None or isinstance(error, pytest.skip.Exception)):
        error = in_subtest
    error = progress.explain(error)
    progress.error = progress.error or in_subtest
    problem = unstruck(progress.trial) if progress.trial else None
    if progress.tally is None:
        error = error or problem
    elif progress.trial and progress.trial.answering.fault:
        progress.tally.struck = (progress.tally.struck or 0) + (problem is None)
    if progress.tally and _count(progress.tally, progress, error):
        error = None
        if progress.tally.done == progress.tally.n:
            item.user_properties.append((TRIALS_PROPERTY, progress.tally.summary()))
            error = progress.tally.failure() or (None if progress.tally.struck else problem)
    if error:
        raise without_own_frames(error)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A report that is made while the body runs is a subtest's, whose error never comes out of the body."""
    report = yield
    progress = item.stash.get(PROGRESS, None)
    if progress and progress.subtest_errors is not None and report.failed and call.excinfo:
        progress.subtest_errors.append(call.excinfo.value)
        if progress.tally:
            report.outcome, report.wasxfail = "skipped", "it counts against its trial"
    return report


def _count(tally: Tally, progress: Progress, error: BaseException | None) -> bool:
    """Add the trial's verdict. False if the error is no verdict: a skip, an interrupt, a mistake in the test."""
    trial = progress.trial  # None if the project overrides the `sandbox` fixture.
    was_stopped = trial and trial.stopped and not trial.fault
    if error is None:
        tally.passed += 1
    elif isinstance(error, CassetteMiss):
        tally.unresolved[tally.done] = error
    elif isinstance(error, pytest.skip.Exception | pytest.xfail.Exception) and tally.done:
        # Skipping the whole test now would hide the trials that have already failed.
        tally.unresolved[tally.done] = error
    elif isinstance(error, _NO_VERDICT) or (isinstance(error, SandboxError) and not was_stopped):
        return False
    else:
        outage = trial and not trial.stopped and outage_behind(trial, error)
        (tally.unresolved if outage else tally.failed)[tally.done] = error
    return True


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """Carry the sandbox into anyio's runner task, which may be older than it."""
    test = pyfuncitem.obj
    if PROGRESS not in pyfuncitem.stash or not inspect.iscoroutinefunction(test):
        return (yield)
    trial, clock = caller.get(), setting.get()
    stops: list[TrialStopped] = []

    @functools.wraps(test)
    async def in_sandbox(**fixtures: Any) -> None:
        with caller.set(trial), setting.set(clock), how_to.set(PYTEST_OPTIONS):
            try:
                await test(**fixtures)
            except TrialStopped as stop:
                stops.append(stop)  # It would end the runner task, which later tests need.

    pyfuncitem.obj = in_sandbox
    try:
        result = yield
    finally:
        pyfuncitem.obj = test
    if stops:
        raise stops[0]
    return result


def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if not isinstance(item, pytest.Function) or not own_markers(item, "trials"):
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in _run_trials(item, nextitem):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _run_trials(item: pytest.Function, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    """The reports of the last trial, which speaks for all, or of the first one that gave no verdict."""
    progress = item.stash[PROGRESS] = Progress()
    parent: Any = item.parent
    seconds = 0.0
    while True:
        done = progress.tally.done if progress.tally else 0
        # With the parent as the next item, only the test's own fixtures are torn down.
        reports = runtestprotocol(item, log=False, nextitem=parent)
        tally = progress.tally
        if tally is None or tally.done in (done, tally.n) or not all(_went_on(report) for report in reports):
            break
        seconds += sum(report.duration for report in reports)
        if item.cls:
            vars(item).pop("_instance", None)
            item.obj = item._getobj()  # type: ignore[no-untyped-call]
    reports[-2].duration += seconds  # The last report is the teardown's.

    wider = pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(nextitem), "teardown")
    if wider.excinfo and reports[-1].passed:
        reports[-1] = pytest.TestReport.from_item_and_call(item, wider)
    return reports


def _went_on(report: pytest.TestReport) -> bool:
    # A counted trial raises nothing, which a strict xfail marker reports as a failure.
    return report.passed or report.when == "call"
