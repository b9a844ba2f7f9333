"""Key a cassette's lines under today's rules, so that a lookup is one dictionary access.

The file holds whole calls and the steps that led to them, never keys. That is why a tool's options can change
without a new recording.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

from replaybox._cassette.echo import AmbiguousEcho, Existing, Glossary
from replaybox._cassette.file import CassetteFile, Numbered
from replaybox._cassette.generated import subject_of
from replaybox._cassette.history import History, Identity, Key
from replaybox._cassette.lines import Line, step_id
from replaybox._cassette.rules import Query, Rules
from replaybox._cassette.volatile import Difference, disagreements
from replaybox._redaction.secrets import MARK
from replaybox._values import Json

_CURSORS = 64
_WHOLE_ANSWER = frozenset({"result", "yields", "error", "snapshot"})
"""As volatile fields, these concern only the tool that names them."""
SNAPSHOT = Query("", {}, Rules(read_only=True))


class Entry:
    """A line, placed in the tree of states."""

    __slots__ = ("_fingerprint", "changes", "key", "line", "number", "parent", "query", "reworded", "rival", "worded")

    def __init__(self, number: int, line: Line, query: Query, parent: Entry | None) -> None:
        self.number = number
        self.line = line
        self.query = query
        self.parent = parent
        self.key: Key = 0
        self._fingerprint = ""
        self.changes = line.changed
        self.worded: bool = bool(query.free) or (parent is not None and parent.worded)
        """Whether it, or a write on the way here, has ignored values that its answer could echo."""
        self.reworded: bool = parent is not None and parent.reworded
        """Whether a write on the way here used other ignored values than the one that answers for it."""
        self.rival: Entry | None = None
        """A line that today's rules take for the same call in the same state, but that answered otherwise."""

    def fingerprint(self) -> str:
        """Names the line, wherever it comes to stand in the file and however its answer is edited."""
        if not self._fingerprint:
            line = self.line
            self._fingerprint = line.id or step_id(line.after, line.tool, line.args or {}, f"read {line.repeat}")
        return self._fingerprint

    def ancestors(self) -> Iterator[Entry]:
        entry = self.parent
        while entry is not None:
            yield entry
            entry = entry.parent


class Index:
    def __init__(
        self, file: CassetteFile, read: Callable[[str, dict[str, Json]], Query], volatile: frozenset[str]
    ) -> None:
        self.answers: dict[Key, Entry] = {}
        self.entries: list[Entry] = []
        self.calls: set[Identity] = set()
        self.steps: dict[str, Entry] = {}
        """Writes and changes, by id."""
        self.writes: dict[Identity, Query] = {}
        """Every write that reached the backend, answered or not."""
        self.volatile = volatile - _WHOLE_ANSWER
        """The suite's volatile fields and those of every tool here: a snapshot may hold any of them."""
        self.former_read: Entry | None = None
        """A call that was recorded as a read and is now a write, so that no history mentions it."""
        self._file = file
        self._read = read
        self._cursors: dict[str, History] = {}

    @cached_property
    def existing(self) -> Existing:
        return Existing(entry.line.data() for entry in self.entries if not entry.worded)

    @cached_property
    def reads_after(self) -> dict[Entry | None, list[Entry]]:
        """The reads that were recorded right after each write."""
        reads: dict[Entry | None, list[Entry]] = {}
        for entry in self.entries:
            if entry.line.tool and not (entry.line.id or entry.line.repeat):
                reads.setdefault(entry.parent, []).append(entry)
        return reads

    def add(self, lines: Numbered) -> None:
        vars(self).pop("reads_after", None)
        after, parent, history = None, None, History()
        for number, line in lines:
            if line.options is not None:
                continue
            query = SNAPSHOT if line.args is None else self._read(line.tool, line.args)
            if line.started:
                if not query.rules.read_only:
                    self.writes[query.identity] = query
                continue
            if line.after != after:
                if after is not None:
                    self._park(after, history)
                after, parent = line.after, self._step(line.after, number)
                history = self._cursors.pop(after) if after in self._cursors else self.history_at(parent)
            entry = Entry(number, line, query, parent)
            if not line.id:
                if not query.rules.read_only:
                    self.former_read = self.former_read or entry
                entry.key = (
                    history.snapshot_key() if query is SNAPSHOT else (query.identity, history.seen(query), line.repeat)
                )
                self._offer(entry, entry)
            elif twin := self.steps.get(line.id):
                self._check_twins(twin, entry)
            else:
                self._add_step(entry, history)
                after, parent = line.id, entry
        if after is not None:
            self._park(after, history)

    def add_volatile(self, rules: Rules) -> None:
        self.volatile = self.volatile_in(rules) - _WHOLE_ANSWER

    def volatile_in(self, rules: Rules) -> frozenset[str]:
        """The fields that may differ in the answers of one tool."""
        return self.volatile.union(rules.volatile)

    def disagreements(self, first: Entry, second: Entry, *, exactly: bool = False) -> list[Difference]:
        """How two answers differ, apart from echoes and, unless `exactly`, volatile fields."""
        if first.line.text() == second.line.text():
            return []
        rules = first.query.rules
        try:
            data = self.reworded(second, {step.key: step.query for step in first.ancestors()}, first.query)
        except AmbiguousEcho:
            data = second.line.data()
        volatile = () if exactly else self.volatile_in(rules)
        return disagreements(
            essentials(first.line.data(), rules), essentials(data, rules), volatile, subject_of(first.query)
        )

    def reworded(self, entry: Entry, actual: dict[Key, Query], query: Query) -> dict[str, Json]:
        """An entry's answer for a trial whose writes, by key, and whose call had other ignored values."""
        glossary = Glossary(lambda: self.existing)
        for step in entry.ancestors():
            if step.key in actual:
                glossary.add(step.query, actual[step.key])
        data: dict[str, Json] = glossary.retell(entry.line.data(), None if query is SNAPSHOT else (entry.query, query))
        return data

    def hands_out_generated_values(self, entry: Entry) -> bool:
        """Whether an answer may hold a volatile value or a secret that later calls will pass back."""
        text = entry.line.text()
        fields = (f'"{name.rpartition(".")[2]}"' for name in self.volatile)
        return "result" in entry.query.rules.volatile or any(sign.encode() in text for sign in (MARK, *fields))

    def _step(self, id: str, number: int) -> Entry | None:
        if id and id not in self.steps:
            problem = f"it follows the write {id!r}, which no earlier line holds"
            raise self._file.damaged(number, problem, "Delete the lines that follow a deleted write")
        return self.steps.get(id)

    def _add_step(self, entry: Entry, history: History) -> None:
        line, query = entry.line, entry.query
        self.steps[line.id] = entry
        if line.changed:
            history.add_change(query, line.repeat)
            return
        source = self._step(line.same_as, entry.number) or entry
        if source.line.changed or source.line.same_as:
            raise self._file.damaged(entry.number, "`same_as` names a line that has no answer")
        if query.rules.read_only:
            # Recorded as a write, declared a read since.
            key = entry.key = history.next_read(query)
            self._offer(entry, source)
            before = self.answers.get((key[0], key[1], key[2] - 1))
            entry.changes = before is not None and bool(self.disagreements(before, source))
            if entry.changes:
                history.add_change(query, key[2])
            return
        written = entry.key = history.write_key(query)
        self.writes[query.identity] = query
        winner = self._offer(entry, source)
        if winner is not entry:
            entry.reworded = entry.reworded or winner.query.free != query.free
            if winner is not source and self.disagreements(winner, source, exactly=True):
                # Trials get the winner's answer, and what followed this one belongs to another world.
                written = entry.key = written + entry.number
        history.add_write(query, written)

    def _offer(self, entry: Entry, source: Entry) -> Entry:
        """File an answer, and return the one that holds its key: the first."""
        self.entries.append(entry)
        self.calls.add(entry.query.identity)
        winner = self.answers.setdefault(entry.key, source)
        if winner is not source and winner.rival is None:
            if (winner.line.after, winner.line.args) == (source.line.after, source.line.args):
                self._check_twins(winner, source)
            elif self.disagreements(winner, source):
                winner.rival = source
        return winner

    def _check_twins(self, first: Entry, second: Entry) -> None:
        """Two git branches may each have recorded a call. That is fine only if they agree."""
        if self.disagreements(first, second, exactly=bool(first.line.id)):
            problem = f"it conflicts with line {first.number}, which gives another answer to the same call"
            raise self._file.damaged(second.number, problem, "Keep one of them and the lines that follow it")

    def _park(self, id: str, history: History) -> None:
        self._cursors[id] = history
        if len(self._cursors) > _CURSORS:
            del self._cursors[next(iter(self._cursors))]

    def history_at(self, step: Entry | None) -> History:
        history = History()
        for entry in reversed([step, *step.ancestors()]) if step else ():
            if entry.line.changed:
                history.add_change(entry.query, entry.line.repeat)
            elif isinstance(entry.key, int):
                history.add_write(entry.query, entry.key)
            else:
                repeat = history.next_read(entry.query)[2]
                if entry.changes:
                    history.add_change(entry.query, repeat)
        return history


def essentials(data: dict[str, Json], rules: Rules) -> dict[str, Json]:
    """An answer without its incidental fields."""
    if rules.incidental and isinstance(result := data.get("result"), dict):
        return {**data, "result": {name: value for name, value in result.items() if name not in rules.incidental}}
    return data
