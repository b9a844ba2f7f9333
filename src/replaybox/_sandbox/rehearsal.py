"""Make a list of reference calls in a trial of their own, to learn the state that they lead to."""

from __future__ import annotations

from contextlib import suppress

from replaybox._cassette.index import Entry
from replaybox._errors import CassetteMiss, SandboxError, TrialStopped
from replaybox._sandbox.outcome import Outcome, ReferenceCalls
from replaybox._sandbox.stage import Stage
from replaybox._sandbox.tool import Arguments, Tool, find_tool, tool_names
from replaybox._sandbox.waiting import BLOCKING, run_blocking
from replaybox._sandbox.world import World
from replaybox._validation import suggestion


def rehearse(stage: Stage, calls: ReferenceCalls, used: set[Entry] | None = None) -> Outcome:
    """`used` collects the cassette lines that answered."""
    if stage.mode == "live" and stage.snapshot and not stage.setup:
        raise SandboxError("Reference calls would repeat writes on the live backend. Give the suite a `setup`.")
    prepared = [_prepare(stage, name, dict(arguments)) for name, arguments in calls]
    world = World(stage)
    try:
        with suppress(TrialStopped), world.entered():
            run_blocking(world.begin(BLOCKING))
            for tool, arguments in prepared:
                assert tool.rebuild
                decide = world.call if tool.blocks else world.acall
                with suppress(Exception):  # A call that the backend refuses is part of the reference too.
                    run_blocking(BLOCKING.settle(decide(tool, arguments, tool.rebuild(arguments))))
            run_blocking(world.take_snapshot(BLOCKING))
    finally:
        states = world.close()
    if world.fault:
        raise world.fault
    if world.stopped:
        raise CassetteMiss(f"in the reference calls, {world.stopped.message}", world.stopped.cause)
    if used is not None and world.player:
        used |= world.player.used
    return Outcome(stage.task, None, world.transcript, *states, stage.clock, settings=stage.settings)


def _prepare(stage: Stage, name: str, arguments: Arguments) -> tuple[Tool, Arguments]:
    tool = find_tool(name, stage.cassette.recorded_rules.get(name) if stage.cassette else None)
    if tool is None:
        raise SandboxError(f"A reference call names {name!r}, which is not a tool. {suggestion(name, tool_names())}")
    if tool.rebuild is None:
        raise SandboxError(f"{name} needs an object that only the agent has, so it cannot be a reference call.")
    try:
        return tool, tool.bind(arguments)
    except TypeError as error:
        raise SandboxError(f"A reference call does not fit its tool: {error}.") from None
