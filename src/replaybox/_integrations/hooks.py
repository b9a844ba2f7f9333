"""Put the integrations in place, and find among them the tool behind a stored call."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from replaybox._cassette.rules import Query, Rules
from replaybox._data.settings import Settings
from replaybox._integrations import child_attempts, http, mcp
from replaybox._integrations.http import attempts
from replaybox._integrations.http.endpoints import endpoints_of, rekey
from replaybox._integrations.unrecorded import processes, sqlite_writes
from replaybox._isolation import deadlines, network, patches, pydantic_dates, spawning, written_files
from replaybox._isolation.clock import zone
from replaybox._trial.known_tools import known_tools
from replaybox._trial.simulation.simulator import Simulator
from replaybox._trial.task_context import CannotCall, RecordedTools
from replaybox._trial.tool import Invoke, Tool
from replaybox._values import Json
lazy from replaybox._integrations.http.resending import rebuild
lazy from replaybox._integrations.http.simulator import HttpSimulator
lazy from replaybox._integrations.mcp.simulator import McpSimulator


@contextmanager
def opened(settings: Settings) -> Iterator[None]:
    """Make the process ready for trials. Hold this around every `TaskContext`."""
    _install()
    with patches.Hold(), zone(settings.timezone), spawning.opened(settings):
        yield


@functools.cache
def _install() -> None:
    spawning.install()
    network.install()
    processes.install()
    sqlite_writes.install()
    http.install()
    mcp.install()
    attempts.install()
    child_attempts.install()
    deadlines.install()
    pydantic_dates.install()
    written_files.install()


class _EveryIntegration:
    """A stored call is a function's if its rules name a source, else an HTTP request or an MCP call."""

    def rules(self, settings: Settings, name: str, recorded: Rules | None) -> Rules | None:
        if tool := known_tools(settings).certain(name, recorded):
            return tool.rules
        return None if recorded and recorded.source else mcp.rules_for(settings.mcp, name, recorded)

    def reread(self, settings: Settings, name: str, args: dict[str, Json]) -> Query | None:
        found = rekey(endpoints_of(settings), name, args) if "url" in args else None
        return Query(*found) if found else None

    def simulator(self, settings: Settings, name: str, recorded: Rules | None) -> Simulator | None:
        if recorded and recorded.source:
            tool = known_tools(settings).certain(name, recorded)
            return self.simulator_of(settings, tool) if tool else None
        if tool := endpoints_of(settings).tool(name):
            return self.simulator_of(settings, tool)
        options = settings.mcp.get(name)
        return McpSimulator(name, options) if options and options.simulate else None

    def simulator_of(self, settings: Settings, tool: Tool) -> Simulator | None:
        if tool.options.simulate is None:
            return None
        if tool.rules.source:
            return Simulator(tool.name, tool.options, tool.rules.source)
        if endpoints_of(settings).tool(tool.name) is tool:
            return HttpSimulator(tool.name, tool.options)
        return McpSimulator(tool.name, tool.options, tool.listing)

    def callable(self, settings: Settings, query: Query, recorded: Rules | None) -> tuple[Tool, Invoke]:
        name = query.tool
        if recorded is None or not recorded.source:
            if found := rebuild(endpoints_of(settings), name, query.args):
                return found
            if recorded is not None:
                raise CannotCall("verify cannot make MCP calls or sign requests: only the agent can")
        tool = known_tools(settings).likeliest(name, recorded)
        if tool is None:
            raise CannotCall(f"importing the suite defines no tool {name}")
        if not tool.recorded:
            raise CannotCall(f"{name} is now {'a stub' if tool.is_stub else 'always_run'}, and is not replayed")
        if tool.call_by_name is None:
            raise CannotCall(f"{name} needs an object that only the agent has")
        return tool, tool.call_by_name


TOOLS: RecordedTools = _EveryIntegration()
