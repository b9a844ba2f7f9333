"""Say whether the running code is an `always_run` tool's, which may do for real what replay otherwise stops."""

import inspect
from collections.abc import AsyncGenerator, Generator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from replaybox._isolation.callers import agents_trial, caller, holding, resumed_for
from replaybox._isolation.control import TrialControl

always_running_for: ContextVar[TrialControl | None] = ContextVar("replaybox_always_running_for", default=None)
"""The trial whose `always_run` tool is at work. It is no flag, so that a sandbox opened by the tool stays guarded."""


def replaying_trial() -> TrialControl | None:
    """The replaying trial whose agent is running. An `always_run` tool is not held to replay."""
    trial = agents_trial(caller.get())
    return trial if trial and trial.is_guarded and always_running_for.get() is not trial else None


def always_running(trial: TrialControl | None) -> AbstractContextManager[None]:
    return holding(always_running_for, trial)


def with_each_step_running(result: Any, trial: TrialControl, tool: str) -> Any:
    """A tool's result. A generator's body runs later, in turns with the agent's code, which must stay guarded."""
    if inspect.isgenerator(result):
        return _generate(result, trial, tool)
    return _generate_async(result, trial, tool) if inspect.isasyncgen(result) else result


def _generate(generator: Generator[Any, Any, Any], trial: TrialControl, tool: str) -> Generator[Any, Any, Any]:
    resume: Any = generator.send
    given: Any = None
    while True:
        try:
            with resumed_for(trial, tool), always_running(trial):
                item = resume(given)
        except StopIteration as end:
            return end.value
        try:
            resume, given = generator.send, (yield item)
        except GeneratorExit:
            with always_running(trial):
                generator.close()
            raise
        except BaseException as error:
            resume, given = generator.throw, error


async def _generate_async(
    generator: AsyncGenerator[Any, Any], trial: TrialControl, tool: str
) -> AsyncGenerator[Any, Any]:
    resume: Any = generator.asend
    given: Any = None
    while True:
        try:
            with resumed_for(trial, tool), always_running(trial):
                item = await resume(given)
        except StopAsyncIteration:
            return
        try:
            resume, given = generator.asend, (yield item)
        except GeneratorExit:
            with always_running(trial):
                await generator.aclose()
            raise
        except BaseException as error:
            resume, given = generator.athrow, error
