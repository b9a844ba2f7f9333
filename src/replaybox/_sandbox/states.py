"""Put together the states that graders see: the snapshot for this trial's writes, and its local world."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Raw

from replaybox._cassette.echo import AmbiguousEcho
from replaybox._cassette.history import START
from replaybox._cassette.lines import NOTHING, from_json, to_json
from replaybox._cassette.secrets import MARK
from replaybox._sandbox import misses
from replaybox._sandbox.databases import Tables
from replaybox._sandbox.local_state import LocalState
from replaybox._sandbox.outcome import State
from replaybox._sandbox.transcript import Call

if TYPE_CHECKING:
    from replaybox._sandbox.world import World


class _NoSnapshot(Exception):
    pass


def initial_state(world: World) -> State:
    files, tables = world.folder.initial()
    return _state(world, _local(world, tables, None), files, at_start=True)


def present_state(world: World) -> State:
    files, tables = world.folder.capture()
    return _state(world, _local(world, tables, world.trial._state), files, at_start=False)


def _local(world: World, tables: Tables, used: dict[str, Any] | None) -> LocalState:
    start = world.stage.start
    return LocalState({**tables, **(start.values if used is None else used)}) if tables or used is not None else start


def _state(world: World, local: LocalState, files: dict[str, str | bytes], *, at_start: bool) -> State:
    if world.stage.snapshot is None:
        return State(NOTHING, local, files)
    try:
        with world.lock:
            snapshot = _snapshot(world, at_start=at_start)
    except _NoSnapshot as why:
        return State(NOTHING, local, files, str(why))
    if MARK.encode() in bytes(snapshot):
        # A grader may check that the password which the agent set is the one that was stored.
        given = [event.encoded_args for event in world.transcript if isinstance(event, Call)]
        snapshot = Raw(to_json(world.secrets.reveal_only(from_json(snapshot), world.secrets.spelled_out(given))))
    return State(snapshot, local, files)


def _snapshot(world: World, *, at_start: bool) -> Raw:
    player = world.player
    if (stubs := world.unrecorded.stubs_with_effects) and not at_start:
        raise _NoSnapshot(misses.no_true_snapshot(stubs[0].tool))
    if player is None:
        if not (taken := world.live_snapshots[:1] if at_start else world.live_snapshots[1:]):
            raise _NoSnapshot("the trial was stopped before its snapshot")
        return taken[0]
    entry = player.cassette.index.answers.get(START if at_start else player.history.snapshot_key())
    if entry is None:
        raise _NoSnapshot(misses.no_snapshot(None if at_start else player.tip, player.cassette))
    if entry.rival:
        raise _NoSnapshot(misses.rival_answers(entry, player.cassette).message)
    player.used.add(entry)
    try:
        return (entry.line if at_start else player.answer(entry)).snapshot
    except AmbiguousEcho as which:
        raise _NoSnapshot(f"the snapshot echoes {which}, and there is no telling which") from None
