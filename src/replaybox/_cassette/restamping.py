"""Give lines that have been checked again today's fingerprints, or take out one that no longer holds."""

from collections.abc import Mapping

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.entry import Entry
from replaybox._cassette.lineage import Lineage, question_of, reachable, repeat_of, rewrite
from replaybox._cassette.lines import EARLIER_WRITE, Line, Stamp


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
        users: dict[Entry | None, list[Entry]] = {}
        for each in lineage.entries:
            users.setdefault(lineage.source(each), []).append(each)
        gone = reachable([found, *later], lambda each: (*lineage.children.get(each, ()), *users.get(each, ())))
        rewrite(cassette, gone, {}, has_setup=has_setup)
        cassette.refresh()


def _has_changed(then: Stamp | None, now: Stamp | None) -> bool:
    return any((now or {}).get(name) != digest for name, digest in (then or {}).items())
