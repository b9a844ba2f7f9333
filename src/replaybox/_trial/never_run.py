"""Keep a real function from reaching a `never_run` endpoint or MCP tool. No answerer sees what it sends."""

from collections.abc import Callable

from replaybox._data.settings import Settings
from replaybox._errors import SandboxError
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._trial.tool import registered_tools


def refuse_inside_tool(never_run_tool: Callable[[Settings], str | None]) -> None:
    """`never_run_tool` names the tool that the running code is about to reach, if that is a `never_run` one."""
    here = caller.get()
    if type(here) is Unintercepted and here.trial and here.live_call:
        outer = here.live_call.tool
        if registered_tools(outer) and (name := never_run_tool(here.trial.settings)):
            fix = f"Give {outer} never_run=True and a simulator, or always_run=True so that its calls are simulated."
            here.trial.fail(SandboxError(f"{name} is never_run, but the live tool {outer} calls it. {fix}"))
