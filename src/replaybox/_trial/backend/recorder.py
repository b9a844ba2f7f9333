"""Ask the backend for an answer or a snapshot, and store it with the ids that the cassette already knows."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Any, cast

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.translation import Doubt, EarlierSample
from replaybox._cassette.history import Key, ReadKey
from replaybox._cassette.lines import Line
from replaybox._cassette.rules import Query
from replaybox._cassette.wording import changes_for
from replaybox._isolation.waiting import Waiter
from replaybox._trial import misses
from replaybox._trial.backend.call_order import Ticket
from replaybox._trial.backend.capture import CannotGoOn, Capture
from replaybox._trial.backend.catch_up import CatchUp
from replaybox._trial.backend.checker import Data, Writes
from replaybox._trial.backend.effects import EffectChecks
from replaybox._trial.backend.session import BackendSession, is_from_server
from replaybox._trial.backend.state_names import StateNames
from replaybox._trial.backend.writer import note_write, store
from replaybox._trial.tool import STREAM
from replaybox._trial.tool_call import Step, ToolCall
from replaybox._values.walk import last_name, leaves


class Recorder:
    """Records along one list of calls: a trial's own, or a copy of it with other ignored values.

    Each method takes the position in that list of what it records, and first brings the backend there.
    """

    def __init__(self, session: BackendSession, calls: list[ToolCall], writes: Writes) -> None:
        self._trial, self._local, context = session.trial, session.local, session.context
        assert context.cassette
        self._cassette = context.cassette
        self._can_reset = context.setup is not None
        self._fingerprints = context.fingerprints
        self._writes = writes
        self._hold = session.hold
        self.names = StateNames(context, session.local, calls)
        self._capture = Capture(session)
        self.catch_up = CatchUp(session, self._capture, calls, writes)
        self.effects = EffectChecks(session, self._capture.state, self.catch_up, calls)

    async def record(
        self, call: ToolCall, ticket: Ticket, wait: Waiter, on_answer: Callable[[Data], None] | None = None
    ) -> tuple[Entry, bool]:
        """The call's line, and whether it is this one that was stored: the first answer under a key wins.

        `on_answer` sees the live answer before its generated values are translated.
        """
        query, checker = call.query, self.catch_up.checker
        fields: dict[str, Any] = {"tool": query.tool, "args": query.args}
        live: Data = {}

        async def ask() -> Data:
            nonlocal live
            arguments = checker.live_arguments(call)
            earlier = await self.effects.before(call, wait)
            if call.record.write:
                fields["id"] = note_write(self._cassette, call)
            else:
                fields["repeat"] = cast(ReadKey, call.key)[2]
            self.catch_up.made.add(call)
            call.begin("live")
            live, fields["awaited"], seen = await self._capture.answer(call, arguments, wait)
            fields.update(await self.effects.after(call, live, seen, earlier, wait))
            if seen.read_folder:
                fields["folder"] = self._local.folder.digest()
            stubs: dict[str, list[str]] = {}
            for stub in seen.stubs:
                stubs.setdefault(stub.tool, []).extend("/".join(scope) for scope in stub.scopes)
            fields["stubs"] = {tool: self._trial.secrets.conceal(paths) for tool, paths in stubs.items()} or None
            if on_answer:
                on_answer(live)
            fields["given"] = self._local.identities.given(call, seen)
            fields["code"] = self._fingerprints.stamp(call.tool)
            checker.renew(call.key, query, call.tool, live, self._writes)
            self.catch_up.recognise_things(query, live)
            if not self._hold.is_kept and (seen.stubs or _has_left_traces(call, live, fields)):
                self._hold.keep()
            return live

        kind = self.kind_of(call, ticket.position)
        line = Line.of(await self._observe(query, ask, ticket.position, ticket, wait, call, kind), **fields)
        entry = store(self._cassette, call.key, call.after, line)
        is_overtaken = entry.line is not line and call.record.write
        if is_overtaken and (found := checker.compare(entry, query, live, self._writes)):
            raise CannotGoOn(checker.drift(entry, query, live, self._writes, found))
        return entry, entry.line is line

    def kind_of(self, call: ToolCall, position: int) -> Hashable | None:
        """None for a call after which the trial has to keep the backend."""
        # A poll waits for time to pass, and another `setup` would start that time again.
        is_poll = not call.record.write and cast(ReadKey, call.key)[2]
        return None if self._hold.is_kept or is_from_server(call.tool) or is_poll else self.names.kind(call, position)

    async def record_snapshot(self, key: Key, step: Step | None, position: int, ticket: Ticket, wait: Waiter) -> None:
        async def ask() -> Data:
            live = await self._capture.snapshot(wait)
            self.catch_up.checker.renew(key, SNAPSHOT, None, live, self._writes)
            return live

        data = await self._observe(SNAPSHOT, ask, position, ticket, wait)
        store(self._cassette, key, step, Line.of(data, code=self._fingerprints.stamp(None)))

    async def second_sample(
        self, entry: Entry, call: ToolCall | None, position: int, ticket: Ticket, wait: Waiter
    ) -> Line:
        """A line's answer to `call`, which has other ignored values. With no call, the line is a snapshot."""
        query, checker = call.query if call else SNAPSHOT, self.catch_up.checker

        async def ask() -> Data:
            if call:
                self.catch_up.made.add(call)
            live = (await checker.ask(call, wait)).data if call else await self._capture.snapshot(wait)
            checker.compare(entry, query, live, self._writes)
            return live

        data = await self._observe(query, ask, position, ticket, wait)
        ignored: dict[str, dict[str, Any]] = {}
        for (step, name), (_, value) in changes_for(entry, query, self._writes).items():
            ignored.setdefault("" if step is entry else step.line.id, {})[name] = value
        tool, awaited = entry.query.tool, entry.line.awaited
        return Line.of(data, tool=tool, sample_of=entry.fingerprint(), ignored=ignored, awaited=awaited)

    async def _observe(
        self,
        query: Query,
        ask: Callable[[], Awaitable[Data]],
        position: int,
        ticket: Ticket,
        wait: Waiter,
        call: ToolCall | None = None,
        kind: Hashable | None = None,
    ) -> Data:
        """An answer in the form to store.

        A second `setup` shows whether a number in it is an id, and whether a new kind of call can be made again.
        """
        checker, hold, earlier, first = self.catch_up.checker, self._hold, None, None
        while True:
            await self.catch_up.advance(position, query, wait)
            if (call and kind is None) or checker.generated.has_small_changes:
                hold.keep()
            is_repeated = bool(kind and first is None and hold.wants_repeat(kind))
            if is_repeated:
                await ticket.wait_for_turn(wait, exclusive=True)
            elif not checker.generated.has_small_changes:
                if kind and query.rules.read_only:
                    hold.share(self.names.name(position), kind)
                ticket.mark_prepared()  # Later reads may now run beside this call, which no reset will interrupt.
            live = await ask()
            if is_repeated:
                hold.keep_unless_slow()
            if is_repeated and not hold.is_kept:
                first = live
                self.catch_up.lose_backend()
                continue
            if kind and not (hold.is_kept or "error" in live):
                names = {last_name(path) for path, *_ in leaves(live)}
                hold.note_fields(kind, names, were_repeated=first is not None)
            if first is not None and not hold.is_kept:
                hold.note_repeat(kind, is_same=checker.agree(query, first, live), is_typical="error" not in live)
                if query.rules.read_only:
                    hold.share(self.names.name(position), kind)
            try:
                return checker.recorded_form(query, live, earlier)
            except Doubt as doubt:
                if earlier or not (self._can_reset and ticket.holds_back_later_calls):
                    raise CannotGoOn(misses.in_doubt(query, doubt, "was not stored")) from None
            earlier = EarlierSample(live, checker.generated)
            await ticket.wait_for_turn(wait, exclusive=True)
            self.catch_up.restart()


def _has_left_traces(call: ToolCall, live: Data, fields: dict[str, Any]) -> bool:
    """Whether making the call again would not do: it left a stream open, changed an argument, or saw the state move."""
    is_stream = STREAM in call.tool.rules.incidental and STREAM in (live.get("result") or ())
    return bool(is_stream or "arguments" in live or fields.get("moved") or fields.get("settled"))
