"""Follow one trial through a cassette: key each call, and serve the answers that are known.

Nothing here touches the backend; that is in `backend`. Methods are called under the trial's lock.
"""

from collections.abc import Callable, Iterator
from typing import cast

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.echoes.retelling import Unproven
from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.rows import things_in
from replaybox._cassette.generated.shapes import is_compound, is_unmistakable
from replaybox._cassette.history import History, Identity, Key, ReadKey
from replaybox._cassette.lines import Answer, Line, value_in
from replaybox._cassette.rules import Query, Rules
from replaybox._cassette.wording import fills_in, own_changes
from replaybox._data.transcript import Call, Source
from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._isolation.control import TrialControl
from replaybox._isolation.waiting import running_loop
from replaybox._isolation.written_files import note_written
from replaybox._redaction.secrets import MARK
from replaybox._trial import misses
from replaybox._trial.changed_attributes import note_changed
from replaybox._trial.local_effects import TRIAL_DIR, LocalEffects
from replaybox._trial.tool import Tool
from replaybox._trial.tool_call import Reply, Step, ToolCall, open_answer
from replaybox._values import Json, decode
from replaybox._values.in_place import repeat_change
from replaybox._values.walk import last_name

_HOLDS_BEFORE_POLLING_ON = 10
"""A recording trial that asks this often is waiting for a change that the first trial did not stay to see."""


class Cursor:
    """A trial's position in its cassette's tree of states."""

    def __init__(self, trial: TrialControl, cassette: Cassette, local: LocalEffects) -> None:
        self._trial = trial
        self._local = local
        self.settings = trial.settings
        self.identities = local.identities
        self._is_recording = trial.mode == "record"
        self.can_reset = self.settings.setup is not None
        self._may_poll_on = self._is_recording and self.can_reset
        self.trail: list[ToolCall] = []
        """While recording, every call so far: the backend may have to go through them."""
        self.cassette = cassette
        self.history = History()
        self.tip: Step | None = None
        self.holding: ToolCall | None = None
        """The latest call, if it was a poll that got the last recorded answer once more."""
        self.polling_live: set[tuple[Identity, int]] = set()
        """Reads that this trial was the first to record, and so repeats live."""
        self.is_polled_by_peer: Callable[[tuple[Identity, int]], bool] = lambda question: False
        """Whether a trial that is still running may yet record more answers to a read."""
        self.used: set[Entry] = set()
        """The lines that answered."""
        self.moved: dict[Identity, tuple[ToolCall, str]] = {}
        """Reads across which the state changed, and that have not turned out to be polls. Each has the fields."""
        self.polled: set[Identity] = set()
        """Reads whose answers have changed with no write."""
        self._given_secrets: set[str] = set()
        self._last_under_key: dict[tuple[Identity, int], Entry] = {}
        self._last_since_write: dict[tuple[Identity, int], Entry] = {}
        self._reworded = self._has_filled_in = False
        self.writes: dict[Key, Query] = {}
        """The trial's writes that have ignored arguments."""
        self._generated: dict[tuple[str, object], ToolCall] = {}

    def steps(self) -> Iterator[Step]:
        """Newest first."""
        step = self.tip
        while step is not None:
            yield step
            step = step.parent

    def _query(self, call: ToolCall, args: dict[str, Json]) -> Query:
        tool, secrets, calls = call.tool, self._trial.secrets, self.cassette.index.calls
        query = Query(tool.name, args, tool.rules)
        if query.identity in calls and not (query.free or tool.rules.functions):
            return query  # Arguments that equal recorded ones hold no secret.
        if (concealed := secrets.conceal_arguments(args)) is not args:
            query = Query(tool.name, concealed, tool.rules)
            self._given_secrets |= secrets.spelled_out(args)
        for arguments in () if query.identity in calls else secrets.less_concealed(query.args):
            if (form := Query(tool.name, arguments, tool.rules)).identity in calls and form.free == query.free:
                return form
        return query

    def query_of(self, call: ToolCall) -> Query:
        """For a call that may take no place in the trial's history."""
        call.key = 0
        return self._query(call, call.record.encoded_args)

    def arrive(self, call: ToolCall, args: dict[str, Json]) -> Entry | None:
        """Give a call its place in the trial, and return its line if the cassette has one."""
        query = call.query = self.identities.placed(call, self._query(call, args))
        call.record.write = not query.rules.read_only  # A function may have judged it with its secrets showing.
        if self._local.stubbed_writes:
            self._local.refuse_after_stub(query)
        if self.cassette.unusable:
            self._trial.stop("miss", self.cassette.unusable)
        if self._is_recording:
            call.loop = running_loop()
            self.trail.append(call)
        else:
            del call.invoke  # A write is kept to the trial's end, and this would keep its request alive.
        history = self.history
        call.after = self.tip
        self.holding = None
        if not query.rules.read_only:
            key = call.key = history.write_key(query)
            history.add_write(query, key)
            if query.rules.ignore:
                self.writes[key] = query
            self.tip = call.step = Step(self.tip, call, history.snapshot_key())
            return self.cassette.index.answers.get(key)
        read = call.key = (query.identity, history.seen(query), 0) if call.tool.quiet else history.next_read(query)
        entry = self.cassette.index.answers.get(read)
        if entry is None and read[2] and not (read[:2] in self.polling_live or self.is_polled_by_peer(read[:2])):
            entry = self._last_under_key.get(read[:2])
            if entry and self._may_poll_on and read[2] - cast(ReadKey, entry.key)[2] > _HOLDS_BEFORE_POLLING_ON:
                return None
            self.holding = call if entry else None
        return entry

    def serve(self, call: ToolCall, entry: Entry, source: Source) -> Reply | None:
        """Answer a call from a line, or stop the trial if that would be untrue.

        None if the line is `unproven`, or stale and about to be checked.
        """
        trial, local, line = self._trial, self._local, entry.line
        # Another process may have recorded this call, with other values, since it arrived.
        is_unseen = line.given is not call.matched and line.given != call.matched and source != "live"
        if is_unseen and line.given and (differing := self.identities.differences(call, line.given)):
            trial.stop_with(self.identities.miss(call, differing))
        if line.code and (changes := self.identities.fingerprints.changes(line.code, call.tool)):
            if self._is_recording and self.can_check(entry):
                return None
            trial.stop_with(misses.stale(entry, changes, self.cassette, can_record=self.can_check(entry)))
        if entry.rival:
            trial.stop_with(misses.rival_answers(entry, self.cassette))
        if line.folder and line.folder != local.folder.digest():
            trial.stop_with(misses.other_files(call.query, entry, self.cassette))
        if call.record.write and entry.query.free != call.query.free:
            self._reworded = True
            self._has_filled_in = self._has_filled_in or fills_in(own_changes(entry, call.query))
        try:
            answer = self.answer(entry, call.query)
        except Unproven as why:
            call.unproven = entry, why
            return None
        if line.stubs:
            local.note_stubs(Query(name, {}, Rules(scope=tuple(paths))) for name, paths in line.stubs.items())
        if line.writes:
            call.record.inner_writes = [Call(each.tool, each.args, source, write=True) for each in line.writes]
        if line.files:
            note_written(trial, call.tool.name, line.files)
        if line.attributes:
            note_changed(trial, call, line.attributes)
        self._accept(call, entry)
        if self._given_secrets or local.folder.created:
            answer = self._for_agent(answer)
        try:
            if answer.arguments:
                _change_arguments(call, value_in(answer.arguments))
            if answer.result and not (answer.error or answer.yields):
                return Reply(source, answer, value_in(answer.result), None)
            return Reply(source, answer, *open_answer(answer))
        except (SandboxError, ValueError, TypeError, RecursionError) as error:
            where = f"{shown(self.cassette.file.path)} line {entry.number}"
            trial.fail(SandboxError(f"{where}: the answer of {call.tool.name} cannot be replayed: {error}"))

    def serve_simulated(self, call: ToolCall, answer: Answer) -> Reply:
        if call.record.write and call.query.rules.scope is not None:
            self._refuse_reused_ids(call, Entry(0, Line.of(answer.data()), call.query, None))
        answer = self._for_agent(answer)
        return Reply("simulator", answer, *open_answer(answer))

    def _for_agent(self, answer: Answer) -> Answer:
        # An agent that reads back a password which it has set must find that password.
        if self._given_secrets and MARK.encode() in answer.text():
            revealed = self._trial.secrets.reveal_only(answer.data(), self._given_secrets)
            answer = Answer.of(revealed, awaited=answer.awaited)
        if self._local.folder.created:
            answer = answer.with_text_replaced(TRIAL_DIR, self._local.folder_text())
        return answer

    def changes_behind(self, entry: Entry, tool: Tool | None) -> list[str]:
        """What has changed since a line was recorded. With no tool, it is a snapshot."""
        return self.identities.fingerprints.changes(entry.line.code, tool) if entry.line.code else []

    def can_check(self, entry: Entry) -> bool:
        """Whether the backend can be brought to the state in which a line was recorded."""
        writes = self.cassette.index.writes.values()
        return self.can_reset or not any(entry.query is SNAPSHOT or entry.query.overlaps(each) for each in writes)

    def _accept(self, call: ToolCall, entry: Entry) -> None:
        call.entry = entry
        self.used.add(entry)
        rules = call.query.rules
        if rules.read_only and not call.tool.quiet:
            self._note_read(call, entry)
        elif (
            not rules.read_only and rules.scope is not None and (rules.volatile or self.cassette.index.shared.volatile)
        ):
            self._refuse_reused_ids(call, entry)

    def answer(self, entry: Entry, query: Query = SNAPSHOT) -> Answer:
        """A line's answer with this trial's ignored values. Raises `Unproven`."""
        line = entry.line
        is_reworded = self._reworded or entry.reworded or entry.query.free != query.free
        if is_reworded:
            echoes = self.cassette.echoes
            if changes := echoes.changes_for(entry, query, self.writes, has_filled_in=self._has_filled_in):
                return Answer.of(echoes.retell(entry, changes), awaited=line.awaited)
        return Answer(
            result=line.result,
            yields=line.yields,
            error=line.error,
            arguments=line.arguments,
            snapshot=line.snapshot,
            awaited=line.awaited,
        )

    def _note_read(self, call: ToolCall, entry: Entry) -> None:
        query, key = call.query, call.key
        assert type(key) is tuple and len(key) == 3
        self._last_under_key[since := key[:2]] = entry
        if call.after is not self.tip or self.history.has_changes:
            since = (query.identity, self.history.writes.seen(query.scopes))
        has_settled = entry.line.settled and since not in self._last_since_write
        before = self._last_since_write.setdefault(since, entry)
        if entry.line.moved and query.identity not in self.polled:
            self.moved.setdefault(query.identity, (call, entry.line.moved))
        # A read that a parallel write overtook says nothing about the world after that write.
        if call.after is not self.tip and self._overtaken(call):
            if before is entry:
                del self._last_since_write[since]
        elif has_settled or before is not entry:
            self._last_since_write[since] = entry
            if has_settled or self.cassette.index.disagreements(before, entry):
                self.polled.add(query.identity)
                self.moved.pop(query.identity, None)
                self.history.add_change(query, key[2])
                self.tip = call.step = Step(self.tip, call, self.history.snapshot_key(), key[2])

    def _overtaken(self, call: ToolCall) -> bool:
        for step in self.steps():
            if step is call.after:
                break
            if step.call.record.write and step.call.query.overlaps(call.query):
                return True
        return False

    def _refuse_reused_ids(self, call: ToolCall, entry: Entry) -> None:
        """Writes with disjoint scopes may have been recorded in different trials, and each been handed id 1."""
        for id, path, *_ in things_in(call.query, entry.line.data(), self.cassette.index.tolerance(call.query.rules)):
            name = last_name(path)
            kind = name if is_compound(name) or is_unmistakable(id) else f"{name} from {call.tool.name}"
            first = self._generated.setdefault((kind, id), call)
            if not (first is call or first.query.overlaps(call.query) or _recorded_together(first, entry)):
                self._trial.stop_with(misses.reused_id(call, first, f"{kind} {id!r}"))


def _change_arguments(call: ToolCall, changed: dict[str, object]) -> None:
    """Do to the agent's own objects what the real tool did to them."""
    for name, after in changed.items():
        if not repeat_change(call.arguments.get(name), decode(call.query.args.get(name)), after):
            raise SandboxError(f"it changes its argument `{name}`, which replay cannot do. Return the new value")


def _recorded_together(first: ToolCall, second: Entry) -> bool:
    return any(step.key == first.key for step in second.ancestors()) or (
        first.entry is not None and any(step.key == second.key for step in first.entry.ancestors())
    )
