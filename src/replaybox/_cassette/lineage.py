"""Know which lines of a cassette rest on which, and drop, replace or restamp some without making the rest untrue."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import pairwise

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.dropped_lines import dropping
from replaybox._cassette.entry import Entry
from replaybox._cassette.history import Identity
from replaybox._cassette.index import Index
from replaybox._cassette.lines import EARLIER_WRITE, Line, Stamp

Question = tuple[Identity, int]
"""A read in one state. Asking it again is polling."""


def question_of(entry: Entry) -> Question | None:
    key = entry.key
    return (key[0], key[1]) if isinstance(key, tuple) and len(key) == 3 else None


def is_write(entry: Entry) -> bool:
    return not (entry.query.rules.read_only or entry.line.changed)


def reachable(start: Iterable[Entry], neighbours: Callable[[Entry], Iterable[Entry | None]]) -> set[Entry]:
    found = set(start)
    queue = list(found)
    while queue:
        for entry in neighbours(queue.pop()):
            if entry is not None and entry not in found:
                found.add(entry)
                queue.append(entry)
    return found


class Lineage:
    """The lines of an index by what they follow, repeat or take their answer from."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.by_fingerprint: dict[str, Entry] = {}
        """Every call, snapshot and step, in the file's order. Of two that git merged, the first."""
        for entry in sorted({*index.entries, *index.steps.values()}, key=lambda entry: entry.number):
            self.by_fingerprint.setdefault(entry.fingerprint(), entry)
        self.entries = list(self.by_fingerprint.values())
        self.children: dict[Entry | None, list[Entry]] = {}
        self.repeats: dict[Question, list[Entry]] = {}
        self._reads: dict[tuple[Entry | None, Identity, int], Entry] = {}
        for entry in self.entries:
            self.children.setdefault(entry.parent, []).append(entry)
            if question := question_of(entry):
                self.repeats.setdefault(question, []).append(entry)
                self._reads.setdefault((entry.parent, entry.query.identity, repeat_of(entry)), entry)
        for repeats in self.repeats.values():
            repeats.sort(key=repeat_of)

    def source(self, entry: Entry) -> Entry | None:
        """The line that holds the answer for this one."""
        line, query = entry.line, entry.query
        if not line.changed:
            return self.index.steps[line.same_as] if line.same_as else entry
        return self._reads.get((entry.parent, query.identity, line.repeat)) or self.index.answers.get(
            (query.identity, self.index.history_at(entry.parent).seen(query), line.repeat)
        )

    @cached_property
    def users(self) -> dict[Entry | None, list[Entry]]:
        """For each line, the others that take their answer from it."""
        found: dict[Entry | None, list[Entry]] = {}
        for entry in self.entries:
            if (source := self.source(entry)) is not entry:
                found.setdefault(source, []).append(entry)
        return found

    def followers(self, entry: Entry) -> list[Entry]:
        """The lines that follow this one, or take their answer from it."""
        return [*self.children.get(entry, ()), *self.users.get(entry, ())]

    @cached_property
    def turns(self) -> dict[Question, list[Entry]]:
        """For each poll whose answer changed: the first answer, and each that differs from the one before."""
        found = {}
        for question, repeats in self.repeats.items():
            pairs = [(before, after) for before, after in pairwise(repeats) if repeat_of(before) < repeat_of(after)]
            if turns := [after for before, after in pairs if self._differ(before, after)]:
                found[question] = [repeats[0], *turns]
        return found

    def _differ(self, first: Entry, second: Entry) -> bool:
        return bool(self.index.disagreements(self.source(first) or first, self.source(second) or second))


def rewrite(cassette: Cassette, dropped: Collection[Entry], answers: Mapping[Entry, Line], *, has_setup: bool) -> None:
    """Drop some lines and replace others, all at once. Inside `cassette.writing()`."""
    gone = {entry.fingerprint(): entry for entry in dropped}
    replaced = {entry.fingerprint(): line for entry, line in answers.items()}
    lines = []
    for line in cassette.lines():
        if line.member:
            # Such a note has the name of the first snapshot, and holds only for as long as that does.
            if line.name() in gone or line.name() in replaced:
                line.code = {"task.world": ""}
            lines.append(line)
            continue
        if line.sample_of:
            if line.sample_of not in gone and line.sample_of not in replaced:
                lines.append(line)
            continue
        name = "" if line.options is not None or line.started else line.name()
        if name not in gone:
            lines.append(replaced.get(name, line))
        elif is_write(gone[name]) and not (has_setup or line.same_as):
            # Nothing will undo it, so recording must go on knowing that the backend has seen it.
            lines.append(Line(tool=line.tool, args=line.args, id=line.id, after=line.after, started=True))
    cassette.rewrite(dropping(cassette.file.header, [entry.line for entry in (*dropped, *answers)]), lines)


def repeat_of(entry: Entry) -> int:
    assert isinstance(entry.key, tuple)
    return entry.key[-1]


def restamp(cassette: Cassette, stamps: Mapping[Entry, Stamp | None]) -> None:
    """A write whose code has changed may answer as before and do something else, so what follows it becomes stale."""
    by_name = {entry.fingerprint(): stamp for entry, stamp in stamps.items()}
    doubted = {entry.line.id for entry, stamp in stamps.items() if _has_changed(entry.line.code, stamp)} - {""}
    with cassette.writing():
        lines = cassette.lines()
        for line in lines:
            is_doubted = line.after in doubted or line.same_as in doubted
            if is_doubted and line.id:
                doubted.add(line.id)
            if line.sample_of or not line.data():
                continue
            if (name := line.name()) in by_name:
                line.code = by_name[name]
            elif is_doubted:
                line.code = (line.code or {}) | {EARLIER_WRITE: ""}
        note = [Line(recording=True)] if cassette.file.being_recorded else []
        cassette.rewrite(cassette.file.header, [*note, *lines], is_in_use=True)
        cassette.refresh()


def drop(cassette: Cassette, entry: Entry, *, has_setup: bool) -> None:
    """Take out a line with all that rests on it: what follows it, shares its answer, or repeats its poll."""
    with cassette.writing():
        lineage = Lineage(cassette.index)
        if (found := lineage.by_fingerprint.get(entry.fingerprint())) is None:
            return
        question = question_of(found)
        later = [each for each in lineage.repeats[question] if repeat_of(each) >= repeat_of(found)] if question else []
        rewrite(cassette, reachable([found, *later], lineage.followers), {}, has_setup=has_setup)
        cassette.refresh()


def _has_changed(then: Stamp | None, now: Stamp | None) -> bool:
    return any((now or {}).get(name) != digest for name, digest in (then or {}).items())
