"""Record one call of each read whose simulator no recording checks, where that needs no made-up argument."""

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from replaybox._cassette.history import START
from replaybox._cassette.lineage import rewrite
from replaybox._cassette.rules import Query
from replaybox._data.settings import Mode
from replaybox._errors import CassetteMiss
from replaybox._integrations.hooks import opened
from replaybox._isolation.clock import frozen
from replaybox._running.reference_calls import run_reference
from replaybox._running.suite_definition import SuiteDefinition
from replaybox._running.task_contexts import TaskContexts
from replaybox._trial.simulation.simulator import Broken, Simulator
from replaybox._trial.simulation.states import recorded_state
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool import Tool
from replaybox._trial.tool_call import encode_arguments


def record_unchecked_reads(suite: SuiteDefinition, mode: Mode, folder: Path, task_ids: Sequence[str]) -> list[str]:
    """Returns the names of the tools that now have a recording."""
    contexts, done = TaskContexts(suite, suite.settings, mode, folder, {}), []
    reads = {tool: query for tool in contexts.simulated_functions() if (query := _plain_read(tool))}
    if not (reads and suite.settings.snapshot):
        return []
    with opened(suite.settings):
        recorded = contexts.recorded_tools()
        reads = {tool: query for tool, query in reads.items() if tool.name not in recorded}
        if not reads:
            return []
        one_task_per_cassette = {contexts.path(id): id for id in task_ids if contexts.path(id).exists()}
        for id in one_task_per_cassette.values():
            with closing(contexts):
                context = contexts.get(id)
                # A suite's tasks may have different backends, and the simulator shows which of them has this tool.
                for tool in [tool for tool, query in reads.items() if _simulator_answers(context, tool, query)]:
                    if _record(context, tool):
                        done.append(tool.name)
                        del reads[tool]
    return done


def _plain_read(tool: Tool) -> Query | None:
    if tool.options.never_run or tool.call_by_name is None:
        return None
    try:
        query = Query(tool.name, encode_arguments(tool, tool.bind({})), tool.rules)
    except TypeError:
        return None
    return query if query.rules.read_only else None


def _simulator_answers(context: TaskContext, tool: Tool, query: Query) -> bool:
    assert context.cassette
    header, start = context.cassette.file.header, context.cassette.index.answers.get(START)
    if start and header.finished:
        with suppress(Broken), frozen(header.clock):
            state = recorded_state(start.line.snapshot)
            done = Simulator(tool.name, tool.options).run(state, query, context.settings, context.secrets)
            return done is not None and done.error is None
    return False


def _record(context: TaskContext, tool: Tool) -> bool:
    try:
        [call] = run_reference(context, [(tool.name, {})], called={tool.name: tool.rules}).calls
    except CassetteMiss:
        return False
    if call.error and (cassette := context.cassette):
        # It may only lack something that an agent would have prepared, which says nothing against its simulator.
        with cassette.writing():
            lines = [entry for entry in cassette.index.entries if entry.query.tool == tool.name]
            rewrite(cassette, lines, {}, has_setup=bool(context.setup))
        cassette.refresh()
    return call.error is None
