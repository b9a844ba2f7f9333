"""Where every call enters: hand it to the trial that the calling code works for, or simply make it."""

from collections.abc import Callable
from typing import Any

from replaybox._data.settings import Settings
from replaybox._data.transcript import Call
from replaybox._errors import SandboxError
from replaybox._isolation import spawning
from replaybox._isolation.callers import BareThread, Caller, Simulating, Unintercepted, caller
from replaybox._isolation.hook_errors import MISFITS, stop_if_ours
from replaybox._isolation.waiting import AWAITING, BLOCKING, run_blocking
from replaybox._trial.running_trial import RunningTrial
from replaybox._trial.tool import Arguments, Invoke, Tool, registered_tools
from replaybox._trial.view import Trial

stray_listeners: list[Callable[[SandboxError], None]] = []
"""Told of calls that belong to no trial, since whoever made one may swallow the error."""


def call(tool: Tool, arguments: Arguments, invoke: Invoke) -> Any:
    here = caller.get()
    if isinstance(here, RunningTrial):
        try:
            return here.call(tool, arguments, invoke)
        except MISFITS as error:
            stop_if_ours(error)
            raise
    _check_outside_agent(tool, arguments, here)
    if tool.is_stub and here is not None:
        return run_blocking(BLOCKING.settle(tool.stub_answer(arguments)))
    return invoke(arguments)


async def acall(tool: Tool, arguments: Arguments, invoke: Invoke) -> Any:
    here = caller.get()
    if isinstance(here, RunningTrial):
        try:
            return await here.acall(tool, arguments, invoke)
        except MISFITS as error:
            stop_if_ours(error)
            raise
    _check_outside_agent(tool, arguments, here)
    is_stubbed = tool.is_stub and here is not None
    return await AWAITING.settle(tool.stub_answer(arguments) if is_stubbed else invoke(arguments))


def trial_of(here: Caller) -> RunningTrial | None:
    """The trial behind a caller of any kind."""
    trial = here.trial if isinstance(here, Unintercepted | BareThread) else here
    return trial if isinstance(trial, RunningTrial) else None


def current_trial() -> Trial:
    """The trial that the calling code is working for."""
    here = caller.get()
    trial = None if isinstance(here, BareThread) else trial_of(here)
    if trial is None:
        raise SandboxError("There is no trial here. Call current_trial() from an agent or its tools, in a sandbox.")
    return trial.view


def _check_outside_agent(tool: Tool, arguments: Arguments, here: Caller) -> None:
    """Raise unless a call that no agent makes may run for real."""
    if isinstance(here, Simulating):
        if tool.recorded:
            here.stop("miss", f"it calls {tool.name}, but a simulator works from its state and arguments alone")
    elif isinstance(here, Unintercepted):
        if tool.options.never_run and here.trial:
            here.trial.fail(SandboxError(f"{tool.name} is never_run, but a live tool, `setup` or `snapshot` calls it."))
        if here.grading and tool.recorded:
            raise SandboxError(f"A grader called the tool {tool.name}. Grade the outcome; `snapshot` fills it.")
        is_write = not (tool.options.always_run or tool.quiet) and tool.is_write(arguments)
        if is_write and here.live_call and here.live_call.read_only and here.trial:
            outer = here.live_call.tool
            message = f"{outer} is read_only, but calls the write {tool.name}. Remove read_only from {outer}."
            here.trial.fail(SandboxError(message))
        # A tool that hands its call on to one of the same name has made one write.
        if is_write and here.live_call and here.live_call.tool != tool.name:
            here.live_call.writes.append(Call(tool.name, tool.described(arguments), "live", write=True))
    elif here is not None or spawning.is_guarded():
        error = SandboxError(
            f"{tool.name} was called outside any running trial while a sandbox is open, so it was not run. From a "
            "trial, start threads with a ThreadPoolExecutor, asyncio.to_thread or contextvars.copy_context().run; "
            "a child process cannot call tools."
        )
        if (trial := trial_of(here)) is None:
            for listener in stray_listeners:
                listener(error)
        elif trial.running:
            trial.note_fault(error)
        raise error


def refuse_inside_tool(never_run_tool: Callable[[Settings], str | None]) -> None:
    """Keep a real function from reaching a `never_run` endpoint or MCP tool. No answerer sees what it sends.

    `never_run_tool` names the tool that the running code is about to reach, if that is a `never_run` one.
    """
    here = caller.get()
    if type(here) is Unintercepted and here.trial and here.live_call:
        outer = here.live_call.tool
        if registered_tools(outer) and (name := never_run_tool(here.trial.settings)):
            fix = f"Give {outer} never_run=True and a simulator, or always_run=True so that its calls are simulated."
            here.trial.fail(SandboxError(f"{name} is never_run, but the live tool {outer} calls it. {fix}"))
