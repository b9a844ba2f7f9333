"""Store a snapshot as its edits of an earlier one, and a large answer that several calls share once.

Only the file knows of this: a line that has been read gives its whole snapshot and its whole answer. What a line
builds on is named by its content and not by its position, so a git merge cannot put it on top of something else.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from msgspec import Raw
from msgspec.structs import asdict, replace

from replaybox._cassette.lines import NOTHING, Answer, Line, to_json
from replaybox._cassette.project_paths import without_roots
from replaybox._errors import SandboxError
from replaybox._files import digest
from replaybox._values.edits import edited, edits_between

type Damaged = Callable[[int, str, str], SandboxError]
"""Makes an error from a line's number, its problem and the fix."""

_SMALLEST_SNAPSHOT = 400
_SMALLEST_SHARED = 2_000
_MOST_KEPT = 8
_SNAPSHOT_FIELD = vars(Answer)["snapshot"]


class StoredSnapshot:
    """A snapshot as the file holds it: whole, or as edits of a `base`."""

    __slots__ = ("_kept", "base", "damaged", "name", "number", "text")

    def __init__(self, name: str, text: bytes, base: StoredSnapshot | None = None) -> None:
        self.name = name
        self.text = text
        self.base = base
        self.damaged: Damaged | None = None
        self.number = 0
        self._kept: dict[StoredSnapshot, bytes] = base._kept if base else {}
        """The latest few that were asked for, of all those with one origin. The next is usually close to one."""

    def whole(self) -> bytes:
        edits, at = [], self
        while (text := self._kept.get(at)) is None and at.base is not None:
            edits.append(at.text)
            at = at.base
        if not edits:
            return text or at.text
        try:
            return self.keep(edited(text or at.text, reversed(edits)))
        except (ValueError, RecursionError) as error:
            assert self.damaged
            problem = f"its `edits`, or those of a snapshot before it, do not fit their `base` ({error})"
            raise self.damaged(self.number, problem, "Undo the change to those lines") from None

    def keep(self, whole: bytes) -> bytes:
        for old in list(self._kept)[: 1 - _MOST_KEPT]:
            self._kept.pop(old, None)
        self._kept[self] = whole
        return whole


class SnapshotLine(Line, dict=True, gc=True):
    """A line whose `snapshot` is put together when it is asked for, so that a long history takes little memory."""

    @property  # type: ignore[misc]
    def snapshot(self) -> Raw:
        stored = stored_snapshot(self)
        return Raw(stored.whole()) if stored else _SNAPSHOT_FIELD.__get__(self)

    @snapshot.setter
    def snapshot(self, value: Raw) -> None:
        _SNAPSHOT_FIELD.__set__(self, value)
        vars(self).clear()

    @classmethod
    def holding(cls, stored: StoredSnapshot, line: Line) -> Line:
        made = cls(**asdict(replace(line, snapshot=NOTHING, state="", base="", edits=NOTHING)))
        vars(made)["stored"] = stored
        return made


def stored_snapshot(line: Line) -> StoredSnapshot | None:
    return vars(line).get("stored") if type(line) is SnapshotLine else None


def whole_line(line: Line) -> Line:
    """A line that holds its own snapshot, and so can be copied or serialised."""
    return replace(Line(**asdict(line)), snapshot=line.snapshot) if type(line) is SnapshotLine else line


def snapshot_texts(lines: Iterable[Line]) -> Iterator[bytes]:
    """All the text that the snapshots of these lines are made from, once."""
    seen = set()
    for stored in map(stored_snapshot, lines):
        while stored and stored not in seen:
            seen.add(stored)
            yield stored.text
            stored = stored.base


class Unpacker:
    """Follows the lines of one file as they are read."""

    def __init__(self, damaged: Damaged) -> None:
        self.values: dict[str, Raw] = {}
        self._snapshots: dict[str, StoredSnapshot] = {}
        self._damaged = damaged

    def take(self, number: int, line: Line) -> Line | None:
        """None for a shared value, and for a snapshot whose base a merge has dropped: it is as if never recorded."""
        if line.value:
            if self.values.setdefault(line.shared, line.value) != line.value:
                raise self._damaged(number, f"an earlier line gives {line.shared!r} another value", "Keep one of them")
            return None
        if not line.state:
            return line
        base = self._snapshots.get(line.base) if line.edits else None
        if line.edits and base is None:
            return None
        stored = self._snapshots[line.state] = StoredSnapshot(line.state, bytes(line.edits or line.snapshot), base)
        stored.damaged, stored.number = self._damaged, number
        return SnapshotLine.holding(stored, line)

    def with_answers(self, lines: list[tuple[int, Line]]) -> list[tuple[int, Line]]:
        """Fill in shared answers. A call whose answer a merge has dropped goes too, with all that follows it."""
        sharing = [line for _, line in lines if line.shared]
        for line in sharing:
            if value := line.result or self.values.get(line.shared):
                line.result, line.shared = value, ""
        if not any(line.shared for line in sharing):
            return lines
        answered = {line.id for _, line in lines if not (line.shared or line.started)}
        lost: set[str] = set()
        kept = []
        for number, line in lines:
            follows_lost = line.after in lost or line.same_as in lost
            if not (line.shared or follows_lost):
                kept.append((number, line))
            elif line.id and (follows_lost or line.id not in answered):
                lost.add(line.id)
                if not (line.same_as or line.changed):  # Recording must go on knowing that the backend has seen it.
                    kept.append((number, Line(tool=line.tool, args=line.args, id=line.id, started=True)))
        return kept


class Packer:
    """Turns lines into the text of one file, in the file's order."""

    def __init__(self, values: dict[str, Raw] | None = None, earlier: Iterable[Line] = ()) -> None:
        """`values` and `earlier` are what the file holds already."""
        self._shared = {_name_of(value): (name, value) for name, value in (values or {}).items()}
        self._names = set(values or ())
        self._uses: Counter[str] = Counter()
        self._nearest: dict[str, StoredSnapshot] = {}
        """By the id of each write, and the name of each snapshot's line: the latest snapshot on the way there."""
        self._written: dict[str, StoredSnapshot] = {}
        for line in earlier:
            self._note(line)

    def expect(self, lines: Iterable[Line]) -> None:
        """Look ahead, so that the first use of a repeated answer shares it too."""
        self._uses.update(_name_of(line.result) for line in lines if len(line.result) >= _SMALLEST_SHARED)

    def pack(self, line: Line) -> tuple[Line, bytes]:
        """The line to keep in memory, and its text."""
        if len(line.result) >= _SMALLEST_SHARED:
            text = self._sharing(line)
        elif line.args is None and (stored := self._stored(line)):
            line = SnapshotLine.holding(stored, line)
            if stored.base:
                text = to_json(replace(line, state=stored.name, base=stored.base.name, edits=Raw(stored.text)))
            else:
                text = to_json(replace(line, state=stored.name, snapshot=Raw(stored.text)))
        else:
            text = to_json(line)
        self._note(line)
        return line, text + b"\n"

    def _note(self, line: Line) -> None:
        if line.id:
            if nearest := (line.same_as and self._nearest.get(line.same_as)) or self._nearest.get(line.after):
                self._nearest.setdefault(line.id, nearest)
        elif stored := stored_snapshot(line):
            self._written[stored.name] = stored
            if not line.sample_of:
                self._nearest[line.after] = self._nearest[line.name()] = stored

    def _stored(self, line: Line) -> StoredSnapshot | None:
        stored = stored_snapshot(line)
        if stored and (stored.base is None or self._written.get(stored.base.name) is stored.base):
            return stored
        if len(whole := bytes(line.snapshot)) < _SMALLEST_SNAPSHOT and not stored:
            return None
        place = line.sample_of or line.after
        name, base = digest(place, without_roots(whole)), self._nearest.get(place)
        if base and self._written[base.name] is base and (edits := edits_between(base.whole(), whole)):
            stored = StoredSnapshot(name, edits, base)
            stored.keep(whole)
            return stored
        return StoredSnapshot(name, whole)

    def _sharing(self, line: Line) -> bytes:
        content, definition = _name_of(line.result), b""
        if content not in self._shared:
            if self._uses[content] < 2:
                self._uses[content] = 2
                return to_json(line)
            name = content
            while name in self._names:  # Someone has edited the value that had this name.
                name = digest(name)
            self._names.add(name)
            self._shared[content] = name, line.result
            definition = to_json(Line(shared=name, value=line.result)) + b"\n"
        name, line.result = self._shared[content]
        return definition + to_json(replace(line, result=NOTHING, shared=name))


def _name_of(value: Raw) -> str:
    return digest(without_roots(bytes(value)))
