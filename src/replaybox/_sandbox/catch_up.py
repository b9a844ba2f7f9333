"""Make again the calls that a trial has only replayed, and learn today's generated values from their answers."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from replaybox._cassette.codec import Json, decode
from replaybox._cassette.generated import subject_of
from replaybox._cassette.index import Entry, essentials
from replaybox._cassette.lines import to_json
from replaybox._cassette.secrets import MARK
from replaybox._cassette.volatile import Ambiguous, Difference, Translation
from replaybox._errors import SandboxError
from replaybox._sandbox import misses
from replaybox._sandbox.capture import TRIAL_DIR, Capture
from replaybox._sandbox.player import Player
from replaybox._sandbox.request import Request, encode_arguments
from replaybox._sandbox.stopwatch import now
from replaybox._sandbox.tool import Arguments, find_tool
from replaybox._sandbox.transcript import Call
from replaybox._sandbox.waiting import Waiter

if TYPE_CHECKING:
    from replaybox._sandbox.world import World

POLL_PATIENCE = 20
"""Seconds to wait, while catching up, for a polled answer to change as it did in the recording."""


class CatchUp:
    def __init__(self, world: World, player: Player, capture: Capture) -> None:
        self.translation = Translation()
        self._world = world
        self._player = player
        self._cassette = player.cassette
        self._capture = capture

    async def repeat(self, request: Request, wait: Waiter) -> None:
        """Stops the trial as drift unless the backend answers as recorded."""
        entry, step = request.entry, request.step
        assert entry
        give_up_at, pause = now() + POLL_PATIENCE, 0.001
        live, is_poll = await self._ask(request, wait), step and not request.call.write
        while (found := self.reconcile(request, entry, live)) and is_poll and now() < give_up_at:
            await wait.sleep(pause := min(pause * 1.5, 1))
            live = await self._ask(request, wait)
        if step is None:
            return  # Asked only to learn today's generated values.
        step.applied = True
        await self._learn_from_state(request, wait)
        # A bare id in the answer is explained by the volatile field in which the state shows it.
        if found and (found := self.reconcile(request, entry, live)):
            self._world.stop_with(misses.drift(str(request.call), entry, found, self._cassette))

    def reconcile(self, request: Request, entry: Entry, live: dict[str, Json]) -> list[Difference]:
        rules, translation = request.tool.rules, self.translation
        recorded = self._player.answer(entry, request.query).data()
        volatile, about = self._cassette.index.volatile_in(rules), translation.subject_of_answer(request.query)
        if rules.incidental:
            # Only to learn from: a login that is caught up sets a new session cookie.
            translation.reconcile(recorded, live, (), about)
        return translation.reconcile(essentials(recorded, rules), essentials(live, rules), volatile, about)

    def live_arguments(self, request: Request) -> Arguments:
        """The arguments as the agent gave them, but with today's generated values and the real secrets."""
        given, about = request.call.encoded_args, subject_of(request.query) if self.translation.is_needed else ""
        wanted = self.translation.to_live(given, about)
        if MARK.encode() in to_json(request.query.args):
            try:
                # The first raises where the call was matched under a secret that this machine lacks.
                self._world.secrets.reveal(self.translation.to_live(request.query.args, about))
                wanted = self._world.secrets.reveal(wanted)
            except SandboxError as error:
                self._world.stop("miss", f"{request.tool.name} cannot go live: {error}")
        if wanted is given and request.entry is None:
            return request.arguments
        # The agent may have changed its objects since a call that is only now caught up.
        current = encode_arguments(request.tool, request.arguments)
        stale = {name: value for name, value in wanted.items() if current.get(name) != value}
        return {**request.arguments, **decode(stale)} if stale else request.arguments

    async def _ask(self, request: Request, wait: Waiter) -> dict[str, Json]:
        return (await self._capture.answer(request, self.live_arguments(request), wait))[0]

    async def _learn_from_state(self, request: Request, wait: Waiter) -> None:
        """A write can generate values that its answer does not show, but that later reads will."""
        index, write = self._cassette.index, request.entry
        assert request.step and write
        if not index.volatile:
            return
        if (snapshot := index.answers.get(request.step.snapshot_key)) and self._world.stage.snapshot:
            recorded = self._player.answer(snapshot).data()
            self.translation.reconcile(recorded, await self._capture.snapshot(wait), index.volatile, "")
        elif request.call.write and not index.hands_out_generated_values(write):
            for entry in index.reads_after.get(write, ()):
                if index.hands_out_generated_values(entry) and (read := self._rebuilt(entry)):
                    with suppress(Ambiguous):
                        self.reconcile(read, entry, await self._ask(read, wait))

    def _rebuilt(self, entry: Entry) -> Request | None:
        """Another trial's read, if it can be made without that trial."""
        query = entry.query
        tool, text = find_tool(query.tool, query.rules), to_json(query.args)
        if not (tool and tool.rebuild and tool.recorded) or MARK.encode() in text or TRIAL_DIR in text:
            return None
        try:
            arguments = tool.bind(decode(query.args))
        except (SandboxError, TypeError):
            return None
        request = Request(tool, arguments, tool.rebuild(arguments), not tool.blocks)
        request.query, request.loop = query, self._world.loop
        request.call = Call(tool.name, query.args, "live")
        return request
