"""Turn what the live backend says into data that is fit to store, or stop the trial if it is not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from replaybox._cassette.codec import Json, Unstorable, decode, describe, encode
from replaybox._cassette.lines import from_json, to_json
from replaybox._errors import SandboxError
from replaybox._sandbox.graph_replies import why_unrecordable
from replaybox._sandbox.outage import causes, outage_in, outage_response
from replaybox._sandbox.request import Request
from replaybox._sandbox.tool import Arguments
from replaybox._sandbox.trial import local_world_error
from replaybox._sandbox.visit import Reply, Visit
from replaybox._sandbox.waiting import Waiter

if TYPE_CHECKING:
    from replaybox._sandbox.world import World

TRIAL_DIR = b"<trial.dir>"
_WRONG_THREAD = "SQLite objects created in a thread"
_PAUSES_BEFORE_RETRIES = (0.05, 0.25, 1.0)


class Capture:
    def __init__(self, world: World, visit: Visit) -> None:
        self._world = world
        self._visit = visit

    async def answer(self, request: Request, arguments: Arguments, wait: Waiter) -> tuple[dict[str, Json], bool]:
        """The tool's answer, and whether it came from an async generator."""
        world, name = self._world, request.tool.name
        pauses = iter(() if request.call.write else _PAUSES_BEFORE_RETRIES)
        while True:
            reply = await self._perform(request, arguments, wait)
            outage = outage_in(reply.error) if reply.error else outage_response(reply.result)
            if outage is None:
                break
            if (pause := next(pauses, None)) is None:
                effect = "It may or may not have happened, so it was not retried" if request.call.write else "Retried"
                world.stop("outage", f"{name} failed ({outage})\n\n{effect}; nothing was stored as its answer.")
            with world.waiting():
                await wait.sleep(pause)
        if world.fault:
            world.check()  # The tool swallowed a mistake in the suite, so its answer is not its true one.
        if reply.error and any(_WRONG_THREAD in str(cause) for cause in causes(reply.error)):
            fix = "Trials run in threads: open it in the tool or with check_same_thread=False, then use --fresh."
            world.fail(SandboxError(f"Tool {name} uses another thread's SQLite connection. {fix}"))
        if why := why_unrecordable(name, reply.error or reply.result):
            world.fail(SandboxError(why))
        return self._storable(f"Tool {name}: its answer", lambda: reply.data(encode)), reply.awaited

    async def snapshot(self, wait: Waiter) -> dict[str, Json]:
        state = await self._visit.snapshot(wait)
        return self._storable("The snapshot", lambda: {"snapshot": encode(state)})

    async def _perform(self, request: Request, arguments: Arguments, wait: Waiter) -> Reply:
        world = self._world
        before, local_calls = self._local_world(), world.unrecorded.local_calls
        reply = await self._visit.perform(request, arguments, wait)
        # Beside another call that is entitled to change them, there is no telling who did.
        if world.unrecorded.local_calls == local_calls and local_calls[0] == local_calls[1] and world.running:
            for part, value in self._local_world().items():
                if value != before.get(part, value):
                    world.fail(local_world_error(request.tool.name, f"changed {part}"))
        return reply

    def _local_world(self) -> dict[str, Any]:
        state = self._world.trial._state
        folder = {"trial.dir": self._world.folder.fingerprint()}
        return folder if state is None else {**folder, "trial.state": describe(state)}

    def _storable(self, subject: str, encoded: Callable[[], dict[str, Json]]) -> dict[str, Json]:
        world = self._world
        try:
            data = encoded()
        except Unstorable as error:
            world.fail(SandboxError(f"{subject} cannot be stored. {error}"))
        text = to_json(data)
        if b'"$class"' in text:
            try:
                decode(data)  # An answer that cannot be read back would spoil the cassette for every later run.
            except SandboxError as error:
                world.fail(SandboxError(f"{subject} cannot be stored. Return plain data. {error}"))
        if world.folder.created:
            data = from_json(text.replace(world.folder_text(), TRIAL_DIR))
        if not world.secrets.might_hold(text):
            return data
        return {part: world.secrets.conceal(value) for part, value in data.items()}
