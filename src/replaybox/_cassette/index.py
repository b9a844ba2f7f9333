"""Key a cassette's lines under today's rules, so that a lookup is one dictionary access.

The file holds whole calls and the steps that led to them, never keys. That is why a tool's options can change
without a new recording.
"""

import re
from collections.abc import Callable

from msgspec import Raw
from msgspec.structs import replace

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.file import CassetteFile, Numbered
from replaybox._cassette.generated.alignment import Tolerance
from replaybox._cassette.generated.learning import Difference, Generated, disagreements
from replaybox._cassette.generated.pairs import RECORDED
from replaybox._cassette.generated.shapes import is_unmistakable, whole
from replaybox._cassette.history import History, Identity, Key
from replaybox._cassette.lines import FILE, VARIANT, Answer, Given, Line, from_json, to_json, without_variant
from replaybox._cassette.rules import Query, Rules
from replaybox._cassette.wording import Changes, beyond_wording, changes_for, without_wording
from replaybox._redaction.secrets import MARK
from replaybox._values import Json

_CURSORS = 64
_WHOLE_ANSWER = frozenset({"result", "yields", "error", "snapshot"})
"""In `volatile` and `unordered`, these concern only the tool that names them."""


class Index:
    """The lines of one cassette by key, and the tree of states that they form."""

    def __init__(self, file: CassetteFile, read: Callable[[str, dict[str, Json]], Query], rules: list[Rules]) -> None:
        """`rules` are the suite's and those of the tools in the file."""
        self.answers: dict[Key, Entry] = {}
        self.entries: list[Entry] = []
        self.tools: set[str] = set()
        self.calls: set[Identity] = set()
        self.steps: dict[str, Entry] = {}
        """Writes and changes, by id."""
        self.writes: dict[Identity, Query] = {}
        """Every write that reached the backend, answered or not."""
        self.imported_writes: set[Identity] = set()
        """Those of them that a trace made, on a backend that may have been another."""
        self.worded: dict[str, list[Entry]] = {}
        """By tool, the answers that have ignored values behind them."""
        self.sampled: dict[str, list[Entry]] = {}
        """By tool, the answers that have a second sample."""
        self.members: dict[str, Line] = {}
        """The tasks of a world whose start has been checked."""
        self.variants: dict[Identity, dict[str, Given]] = {}
        """For calls with equal arguments: by the name of each variant, the values that it was given."""
        self.state: set[str] = set()
        """The names of held values that the backend was seen to change."""
        self.has_files = False
        """Whether any answer depends on a file that an agent may write."""
        self.shared = Tolerance()
        """What the suite or any tool here has declared: a snapshot may hold the fields of all of them."""
        for each in rules:
            self.declare(each)
        self.former_read: Entry | None = None
        """A call that was recorded as a read and is now a write, so that no history mentions it."""
        self.left_out: set[int] = set()
        """The numbers of the lines that belong to a merged branch's own recording of a write."""
        self._usual: dict[str, dict[str, Given]] = {}
        self._file = file
        self._read = read
        self._cursors: dict[str, History] = {}

    def add(self, lines: Numbered) -> None:
        after, parent, history = None, None, History()
        twins = _TwinWrites()
        for number, line in lines:
            if line.options is not None:
                continue
            if line.member:
                self.members[line.member] = line
                continue
            if line.sample_of:
                self._add_sample(number, line)
                continue
            if self.left_out and not twins.adapt(line):
                self.left_out.add(number)
                continue
            query = SNAPSHOT if line.args is None else self._read(line.tool, line.args)
            if "read_only" in query.rules.computed and not query.rules.functions:
                # Until the tool is defined, the line itself says what its call was taken for.
                query = Query(query.tool, query.args, replace(query.rules, read_only=line.changed or not line.id))
            if line.span and not query.rules.read_only:
                self.imported_writes.add(query.identity)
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
            if line.given:
                # Most lines of a tool were given the same, and sharing that saves comparing it again for each call.
                usual = self._usual.get(query.tool)
                if usual and usual[""] == line.given and VARIANT not in query.args:
                    line.given = usual[""]
                    if self.variants.setdefault(query.identity, usual) is not usual:
                        self._add_variant(query, line)
                else:
                    self._add_variant(query, line)
            if entry.worded and query is not SNAPSHOT:
                entry.sees_writes = bool(history.writes.seen(query.scopes))
            if not line.id:
                if not query.rules.read_only:
                    self.former_read = self.former_read or entry
                entry.key = (
                    history.snapshot_key() if query is SNAPSHOT else (query.identity, history.seen(query), line.repeat)
                )
                self._offer(entry, entry)
            elif twin := self.steps.get(line.id):
                self._check_twins(twin, entry)
                twins.add(query, twin.line, line, self.tolerance(query.rules))
                self.left_out.add(number)
            else:
                self._add_step(entry, history)
                after, parent = line.id, entry
        if after is not None:
            self._park(after, history)

    def declare(self, rules: Rules) -> None:
        volatile, unordered, _ = self.tolerance(rules)
        self.shared = Tolerance(volatile - _WHOLE_ANSWER, unordered - _WHOLE_ANSWER)

    def tolerance(self, rules: Rules) -> Tolerance:
        """What may differ in the answers of one tool."""
        volatile, unordered, _ = self.shared
        return Tolerance(volatile.union(rules.volatile), unordered.union(rules.unordered), rules.incidental)

    def disagreements(self, first: Entry, second: Entry, *, exactly: bool = False) -> list[Difference]:
        """How two lines differ, apart from their ignored values and, unless `exactly`, volatile fields."""
        if first.line.text() == second.line.text():
            return []
        writes = {step.key: step.query for step in second.ancestors()} if second.worded else {}
        return self.compare(first.query, first.line, second.line, changes_for(first, second.query, writes), exactly)

    def compare(
        self, query: Query, first: Answer, second: Answer, changes: Changes, exactly: bool = False
    ) -> list[Difference]:
        tolerance = self.tolerance(query.rules)
        if exactly:
            tolerance = tolerance._replace(volatile=frozenset())
        sides = [without_wording(each.data(), changes) for each in (first, second)]
        return beyond_wording(disagreements(query, sides[0], sides[1], tolerance), changes)

    def hands_out_generated_values(self, entry: Entry) -> bool:
        """Whether an answer may hold a volatile value or a secret that later calls will pass back."""
        if not _WHOLE_ANSWER.isdisjoint(entry.query.rules.volatile):
            return True
        text = entry.line.text()
        # JSON that is held as text has its quotes escaped, so only the opening one is looked for.
        fields = (f'"{name.rpartition(".")[2]}' for name in self.shared.volatile)
        return any(sign.encode() in text for sign in (MARK, *fields))

    def _add_variant(self, query: Query, line: Line) -> None:
        name, given = query.args.get(VARIANT, ""), line.given or {}
        if name:
            query = Query(query.tool, without_variant(query.args), query.rules)
        variants = self.variants.get(query.identity, {})
        # Trials read this while others record, so it is replaced and never changed.
        self.variants[query.identity] = variants | {name: given | variants[name] if name in variants else given}
        if not (name or variants):
            self._usual[query.tool] = self.variants[query.identity]
        for each, digest in given.items():
            self.has_files = self.has_files or each.startswith(FILE)
            if digest is None:
                self.state.add(each)

    def _add_sample(self, number: int, line: Line) -> None:
        """A sample whose line has been deleted, or no longer has an ignored value behind it, is passed over."""
        for entry in reversed(self.worded.get(line.tool, ())):
            if entry.fingerprint() == line.sample_of:
                if not entry.samples:
                    self.sampled.setdefault(line.tool, []).append(entry)
                entry.samples += ((number, line),)
                return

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
        self.tools.add(entry.query.tool)
        self.calls.add(entry.query.identity)
        if entry.worded and entry is source:
            self.worded.setdefault(entry.query.tool, []).append(entry)
        winner = self.answers.setdefault(entry.key, source)
        if winner is not source and winner.rival is None:
            if (winner.line.after, winner.line.args) == (source.line.after, source.line.args):
                self._check_twins(winner, source)
            elif self.disagreements(winner, source):
                winner.rival = source
        return winner

    def _check_twins(self, first: Entry, second: Entry) -> None:
        """Two git branches may each have recorded a call. That is fine only if they agree."""
        if self.disagreements(first, second):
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


class _TwinWrites:
    """Joins two git branches' recordings of one write, whose answers differ only in generated values.

    Trials get the first answer. The lines that followed the second hold its values, so they are given the first one's.
    """

    def __init__(self) -> None:
        # By a step's id: each value that the lines after it must not hold, and what takes its place if that is known.
        self._values: dict[str, dict[str, str | None]] = {}
        self._left_out: set[str] = set()

    def add(self, query: Query, first: Line, second: Line, tolerance: Tolerance) -> None:
        generated = Generated()
        generated.compare(query, second.data(), first.data(), tolerance)
        for old, pairs in generated.sides[RECORDED].by_value.items():
            news = {pair.new for pair in pairs}
            if set(map(str, news)) != {old}:
                # A small number in a later line may be this id or anything else.
                is_sure = len(news) == 1 and None not in news and is_unmistakable(old)
                self._values.setdefault(first.id, {})[old] = str(news.pop()) if is_sure else None

    def adapt(self, line: Line) -> bool:
        """Give a line the values that trials get. False if that cannot be done, so that it must be left out."""
        if not self._values:
            return True
        values = self._values.get(line.after, {})
        is_kept = self._left_out.isdisjoint((line.after, line.same_as)) and _substitute(line, values)
        if line.id and not is_kept:
            self._left_out.add(line.id)
        elif line.id:
            self._left_out.discard(line.id)
            self._values[line.id] = values | self._values.get(line.id, {})
        return is_kept


def _substitute(line: Line, values: dict[str, str | None]) -> bool:
    parts = {"args": line.args, **line.data()}
    text = before = to_json(parts).decode()
    for old in sorted(values, key=len, reverse=True):
        new, pattern = values[old], whole(_in_json(old))
        if new is not None:
            text = re.sub(pattern, _in_json(new).replace("\\", "\\\\"), text)
        elif re.search(pattern, text):
            return False
    if text != before:
        parts = from_json(text)
        line.args = parts.pop("args")
        for part, value in parts.items():
            setattr(line, part, Raw(to_json(value)))
    return True


def _in_json(text: str) -> str:
    return to_json(text)[1:-1].decode()
