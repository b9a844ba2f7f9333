"""Follow one trial through a cassette: key each call, and serve the answers that are known.

Nothing here touches the backend; that is `recorder`. Methods are called under the world's lock.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.codec import Json
from replaybox._cassette.echo import Glossary
from replaybox._cassette.generated import generated_ids, subject_of
from replaybox._cassette.history import History, Identity, Key, ReadKey
from replaybox._cassette.index import SNAPSHOT, Entry
from replaybox._cassette.lines import Answer
from replaybox._cassette.rules import Query
from replaybox._cassette.secrets import MARK, Secrets
from replaybox._cassette.volatile import Clash
from replaybox._sandbox.request import Request, Step

_HOLDS_BEFORE_POLLING_ON = 10
"""A recording trial that asks this often is waiting for a change that the first trial did not stay to see."""


class Player:
    def __init__(self, cassette: Cassette, secrets: Secrets, may_poll_on: bool) -> None:
        self._may_poll_on = may_poll_on
        self.cassette = cassette
        self.history = History()
        self.tip: Step | None = None
        self.holding: Request | None = None
        """The latest call, if it was a poll that got the last recorded answer once more."""
        self.polling_live: set[tuple[Identity, int]] = set()
        """Reads that this trial was the first to record, and so repeats live."""
        self.used: set[Entry] = set()
        """The lines that answered."""
        self._given_secrets: set[str] = set()
        self._secrets = secrets
        self._last_under_key: dict[tuple[Identity, int], Entry] = {}
        self._last_since_write: dict[tuple[Identity, int], Entry] = {}
        self._reworded = False
        self._glossary: Glossary | None = None
        self._unglossed: list[Request] = []
        self._generated: dict[tuple[str, object], Request] = {}

    def steps(self) -> Iterator[Step]:
        """Newest first."""
        step = self.tip
        while step is not None:
            yield step
            step = step.parent

    def ask(self, request: Request, args: dict[str, Json]) -> Query:
        tool = request.tool
        query = Query(tool.name, args, tool.rules)
        # Arguments that equal recorded ones hold no secret, so the common case skips the search for one.
        is_new = query.free or query.identity not in self.cassette.index.calls
        if is_new and (concealed := self._secrets.conceal_arguments(args)) is not args:
            query = Query(tool.name, concealed, tool.rules)
            self._given_secrets |= self._secrets.spelled_out(args)
        request.query = query
        return query

    def arrive(self, request: Request) -> Entry | None:
        """Give a call its place in the trial, and return its answer if the cassette has one."""
        query, history = request.query, self.history
        request.after = self.tip
        self.holding = None
        if not query.rules.read_only:
            key = request.key = history.write_key(query)
            history.add_write(query, key)
            self.tip = request.step = Step(self.tip, request, history.snapshot_key())
            return self.cassette.index.answers.get(key)
        read = request.key = (
            (query.identity, history.seen(query), 0) if request.tool.quiet else history.next_read(query)
        )
        entry = self.cassette.index.answers.get(read)
        if entry is None and read[2] and read[:2] not in self.polling_live:
            entry = self._last_under_key.get(read[:2])
            if entry and self._may_poll_on and read[2] - cast(ReadKey, entry.key)[2] > _HOLDS_BEFORE_POLLING_ON:
                return None
            self.holding = request if entry else None
        return entry

    def accept(self, request: Request, entry: Entry) -> Answer:
        """Take `entry` as the answer to a call, and return it in this trial's words."""
        request.entry = entry
        self.used.add(entry)
        query = request.query
        if query.rules.read_only:
            if not request.tool.quiet:
                self._note_read(request, entry)
        else:
            self._unglossed.append(request)
            self._reworded = self._reworded or entry.query.free != query.free
            if query.rules.scope is not None and (query.rules.volatile or self.cassette.index.volatile):
                self._refuse_reused_ids(request, entry)
        answer = self.answer(entry, query)
        # An agent that reads back a password which it has set must find that password.
        if self._given_secrets and MARK.encode() in answer.text():
            return Answer.of(self._secrets.reveal_only(answer.data(), self._given_secrets), awaited=answer.awaited)
        return answer

    def answer(self, entry: Entry, query: Query = SNAPSHOT) -> Answer:
        line = entry.line
        if entry.reworded:
            actual: dict[Key, Query] = {step.request.key: step.request.query for step in self.steps()}
            return Answer.of(self.cassette.index.reworded(entry, actual, query), awaited=line.awaited)
        if self._reworded or entry.query.free != query.free:
            own = None if query is SNAPSHOT else (entry.query, query)
            return Answer.of(self._up_to_date_glossary().retell(line.data(), own), awaited=line.awaited)
        return Answer(
            result=line.result, yields=line.yields, error=line.error, snapshot=line.snapshot, awaited=line.awaited
        )

    def _note_read(self, request: Request, entry: Entry) -> None:
        query, key = request.query, request.key
        assert type(key) is tuple and len(key) == 3
        self._last_under_key[key[:2]] = entry
        since = (query.identity, self.history.writes.seen(query.scopes))
        before = self._last_since_write.setdefault(since, entry)
        # A read that a parallel write overtook says nothing about the world after that write.
        if request.after is not self.tip and self._overtaken(request):
            if before is entry:
                del self._last_since_write[since]
        elif before is not entry:
            self._last_since_write[since] = entry
            if self.cassette.index.disagreements(before, entry):
                self.history.add_change(query, key[2])
                self.tip = request.step = Step(self.tip, request, self.history.snapshot_key(), key[2])

    def _overtaken(self, request: Request) -> bool:
        for step in self.steps():
            if step is request.after:
                break
            if step.request.call.write and step.request.query.overlaps(request.query):
                return True
        return False

    def _up_to_date_glossary(self) -> Glossary:
        if self._glossary is None:
            self._glossary = Glossary(lambda: self.cassette.index.existing)
        for write in self._unglossed:
            if write.entry is not None:
                self._glossary.add(write.entry.query, write.query)
        self._unglossed.clear()
        return self._glossary

    def _refuse_reused_ids(self, request: Request, entry: Entry) -> None:
        """Writes with disjoint scopes may have been recorded in different trials, and each been handed id 1."""
        volatile = self.cassette.index.volatile_in(request.query.rules)
        for generated in generated_ids(entry.line.data(), volatile, subject_of(request.query)):
            first = self._generated.setdefault(generated, request)
            if first is request or first.query.overlaps(request.query) or _recorded_together(first, entry):
                continue
            raise Clash(f"it and {first.tool.name} were recorded apart, and both got {generated[0]} {generated[1]!r}")


def _recorded_together(first: Request, second: Entry) -> bool:
    return any(step.key == first.key for step in second.ancestors()) or (
        first.entry is not None and any(step.key == second.key for step in first.entry.ancestors())
    )
