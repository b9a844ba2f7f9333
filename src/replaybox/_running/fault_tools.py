"""Refuse a fault whose tool does not exist, as early as the evidence allows."""

from collections.abc import Collection, Iterable, Mapping
lazy from difflib import get_close_matches

from replaybox._data.faults import Fault
from replaybox._errors import SandboxError
from replaybox._running.task_contexts import TaskContexts
from replaybox._runs.store import Run
from replaybox._validation import suggestion

_SIMILARITY_OF_A_TYPO = 0.8


def unknown_tools(faults: Iterable[Fault], contexts: TaskContexts) -> dict[str, list[str]]:
    """The tools that faults name and that nothing has shown to exist, each with the names that do."""
    settings = contexts.settings
    known = [*contexts.known.names(), *settings.mcp]
    known += [each.options.name or each.tool_name(each.method or "GET") for each in settings.http]
    wanted = [fault.tool for fault in faults if fault.tool and fault.tool not in known]
    if wanted and contexts.mode != "live":
        known += sorted(contexts.recorded_tools())
    return {tool: known for tool in wanted if tool not in known}


def refuse_misspelt(unknown: Mapping[str, list[str]]) -> None:
    """A name that resembles no tool may be one that the agent makes as it starts, so it is judged later."""
    for tool, known in unknown.items():
        if get_close_matches(tool, known, 1, _SIMILARITY_OF_A_TYPO):
            raise _no_such_tool(tool, known)


def refuse_unseen(unknown: Mapping[str, list[str]], run: Run, contexts: TaskContexts) -> None:
    """After a clean trial of each task."""
    called = (call.tool for trial in run.trials() for call in trial.calls)
    seen = {*contexts.known.names(), *called} if unknown else set()
    for tool, known in unknown.items():
        if tool not in seen:
            raise _no_such_tool(tool, {*known, *seen})


def _no_such_tool(tool: str, known: Collection[str]) -> SandboxError:
    return SandboxError(f"A fault names {tool!r}, which is not a tool. {suggestion(tool, sorted(set(known)))}")
