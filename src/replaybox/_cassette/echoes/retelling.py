"""Decide, from other recordings with other ignored values, what each trace in an answer is, and rewrite the echoes."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice

from replaybox._cassette.echoes.signs import Signs, is_port
from replaybox._cassette.echoes.traces import Filling, Form, Recording, Slot, Trace, slot_value
from replaybox._cassette.entry import Entry
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.generated.shapes import DIGIT
from replaybox._cassette.history import Key
from replaybox._cassette.index import Index
from replaybox._cassette.rules import Query
from replaybox._cassette.wording import MEASURES, Changes, Source, changes_for, is_empty, measures_of, own_changes
from replaybox._values import Json, canonical
from replaybox._values.diff import Path
from replaybox._values.walk import field_names, is_key, is_named, last_name, leaves, replaced

_FIXED: Filling = []
_MOST_CROSS_CHECKS = 8
_ESCAPED_AFTER = {
    **dict.fromkeys("'\"", re.compile(r"[\"'\\\n]")),
    ">": re.compile(r"[<>&\"']"),
    **dict.fromkeys("/=", re.compile(r"[^\w.~-]", re.ASCII)),
}
"""By the character before a value, what a backend may escape there: in quotes, in markup and in a link."""


class Unproven(Exception):
    """The recordings do not show what an answer would be with this trial's ignored values."""

    def __init__(self, source: Source, path: Path = (), found: list[Difference] | None = None, line: int = 0) -> None:
        self.source = source
        self.field = ".".join(field_names(path))
        self.contradiction = found or []
        """How a second sample of this very answer differs, beyond any rule. More recordings would not help."""
        self.line = line


class Echoes:
    """Retells the answers of one cassette.

    `others` gives the rest of the suite's cassettes. If it is passed True, those with second samples are enough.
    """

    def __init__(self, index: Index, others: Callable[[bool], Iterable[Echoes]]) -> None:
        self.index = index
        self._others = others
        self._recordings: dict[tuple[Entry, int], Recording] = {}
        self._contradictions: dict[Recording, list[Difference]] = {}
        self._existing: set[tuple[str, str]] = set()
        self._answers_read = self._entries_read = 0
        self._signs = Signs()
        self._has_containers = False
        self._alone: dict[Entry, Recording | None] = {}
        self._lock = threading.RLock()
        """Trials that meet a large answer together would otherwise each go through it."""

    def changes_for(self, entry: Entry, query: Query, writes: Mapping[Key, Query], *, has_filled_in: bool) -> Changes:
        """The changes that could show in a line's answer. `has_filled_in` says that a write `fills_in` a value."""
        with self._lock:
            is_alone = not (has_filled_in or entry.reworded) and self._alone_recording(entry)
        return own_changes(entry, query) if is_alone else changes_for(entry, query, writes)

    def _alone_recording(self, entry: Entry) -> Recording | None:
        """The line without the writes before it, if none of them has a part in its answer.

        Most answers are such, and to go through those writes for each would make a long trial quadratic.
        """
        if entry.samples or not entry.sees_writes:
            return None
        if entry not in self._alone:
            self._read_new_entries()
            self._alone[entry] = None if self._has_containers else self._if_alone(Recording(entry, is_alone=True))
        if (found := self._alone[entry]) and any(self._contradicting_samples(found, is_traced=bool(found.traces))):
            return None
        return found

    def _if_alone(self, recording: Recording) -> Recording | None:
        sightings = []
        for each in recording.sightings(self._signs):
            if any(source.entry is not recording.entry for source in chain(each.verbatim, each.derived)):
                return None
            sightings.append(each)
        recording.traces = recording.traces_from(sightings)
        return recording

    def _read_new_entries(self) -> None:
        count = len(self.index.entries)
        for entry in self.index.entries[self._entries_read : count]:
            for name, value in entry.query.free.items():
                self._signs.add(Source(entry, name, value))
                self._has_containers = self._has_containers or isinstance(value, dict | list)
        self._entries_read = count

    def _base(self, entry: Entry, changes: Changes) -> Recording:
        """The recording of a line that has the sources of these changes."""
        is_own = all(step is entry for step, _ in changes)
        return (self._alone_recording(entry) if is_own else None) or self._of(entry)[0]

    def retell(self, entry: Entry, changes: Changes) -> dict[str, Json]:
        """The line's answer with the changed values. Raises `Unproven`."""
        with self._lock:
            return self._retell_best(entry, changes)

    def _retell_best(self, entry: Entry, changes: Changes) -> dict[str, Json]:
        """From the line or from one of its second samples."""
        own, samples = self._base(entry, changes), self._of(entry)[1:]
        for sample in samples:
            if (found := self.contradiction(sample)) and (source := _varied(own, sample, changes)):
                raise Unproven(source, found[0][0], found, sample.number)
        wanted = own.values | {key: new for key, (_, new) in changes.items()}
        options = [(sample, _changes_from(sample, wanted)) for sample in samples]
        for sample, still_to_change in options:
            if not still_to_change:
                return sample.line.data()
        try:
            return self._retell(own, changes)
        except Unproven:
            # A backend may leave out a field whose value is empty, and then only a sample shows the field.
            for sample, still_to_change in options:
                with suppress(Unproven):
                    return self._retell(sample, still_to_change)
            raise

    def lacks_evidence(self, entry: Entry, changes: Changes) -> bool:
        """Whether a second sample with these changes would show something that is not known yet."""
        with self._lock:
            own, samples = self._base(entry, changes), self._of(entry)[1:]
            if any(_varied(own, sample, changes) for sample in samples):
                return False
            try:
                self._retell(own, changes)
            except Unproven:
                return True
        # A number beside an echo may derive from it in a way that leaves no trace.
        rows = [trace.row for trace in own.traces.values() if trace.row and _changed(trace, changes)]
        figures = {
            (name, str(value)) for row in rows for name, value in row.items() if type(value) in (int, float, str)
        }
        figures -= own.arguments | {(last_name(path), str(trace.value)) for path, trace in own.traces.items()}
        volatile = self.index.tolerance(entry.query.rules).volatile
        has_figures = any(DIGIT.search(value) and name not in volatile for name, value in figures)
        return has_figures and not any(each.line.sample_of for each in self._far_witnesses(own, only_sampled=True))

    def contradiction(self, sample: Recording) -> list[Difference]:
        """How a second sample differs from its line in ways that no echo and no measure explains."""
        if sample not in self._contradictions:
            own = self._of(sample.entry)[0]
            changes = _changes_from(own, sample.values)
            self._contradictions[sample] = self.index.compare(own.entry.query, own.line, sample.line, changes)
        return self._contradictions[sample]

    def _of(self, entry: Entry) -> list[Recording]:
        """The line, then its second samples."""
        samples = [None, *entry.samples]
        for at, sample in enumerate(samples):
            if (entry, at) not in self._recordings:
                self._recordings[entry, at] = Recording(entry, sample)
        return [self._recordings[entry, at] for at in range(len(samples))]

    def _far_witnesses(self, base: Recording, *, only_sampled: bool = False) -> Iterator[Recording]:
        """The other recordings of the same tool that have ignored values behind them."""
        for echoes in chain([self], self._others(only_sampled)):
            for entry in (echoes.index.sampled if only_sampled else echoes.index.worded).get(base.entry.query.tool, ()):
                if entry is not base.entry:
                    yield from echoes._of(entry)

    def _retell(self, base: Recording, changes: Changes) -> dict[str, Json]:
        near = [each for each in self._of(base.entry) if each.line is not base.line]
        traces = {path: trace for path, trace in base.traces.items() if self._may_change(base, trace, changes)}
        changing = [source for source, _ in changes.values()]
        sources = list({each.key: each for each in (*changing, *base.sources)}.values())
        for source, _ in changes.values():
            if is_empty(source.value):
                traces |= self._traces_of_empty(base, source, sources, near)
        if not near:
            self._refuse_known_dependence(base, changes, is_traced=bool(traces))
        decision = _Decision(base, sources, traces, changes, partial(self._far_witnesses, base))
        found = {}
        for path, trace in traces.items():
            filling = decision.by_witnesses(trace, near, is_near=True)
            if filling is None:
                filling = self._plain_echo(trace)
            if filling is None:
                filling = decision.by_witnesses(trace, self._far_witnesses(base), is_near=False)
            if filling is None:
                raise Unproven(_changed(trace, changes)[0], path)
            if filling:
                found[path] = _filled(trace, filling, changes)
        data: dict[str, Json] = replaced(base.line.data(), found)
        return data

    def _may_change(self, base: Recording, trace: Trace, changes: Changes) -> bool:
        changed = _changed(trace, changes)
        if trace.is_verbatim or not changed:
            return bool(changed)
        if type(trace.value) is int and all(
            measures_of(each.value) == measures_of(_new_value(each, changes)) for each in changed
        ):
            return any(trace.value not in measures_of(each.value).values() for each in changed)
        volatile = self.index.tolerance(base.entry.query.rules).volatile
        is_generated = type(trace.value) is int and is_named(trace.path, volatile)
        return not (is_generated or self._existed(trace))

    def _existed(self, trace: Trace) -> bool:
        """Whether the field had this value before any ignored value was sent."""
        count = len(self.index.entries)
        for entry in self.index.entries[self._answers_read : count]:
            if not entry.worded:
                self._existing.update((last_name(path), str(value)) for path, value, _ in leaves(entry.line.data()))
        self._answers_read = count
        return (last_name(trace.path), str(trace.value)) in self._existing

    def _plain_echo(self, trace: Trace) -> Filling | None:
        """A field with the argument's name and value needs no evidence, unless it was there before."""
        if ports := [each for each in trace.sources if is_port(each)]:
            start = str(trace.value).find(f":{ports[0].value}") + 1
            if len(ports) == len(trace.sources):
                return [((start, start + len(ports[0].value)), Slot(ports[0].label), ports[:1])] if start else _FIXED
        named = [each for each in trace.sources if each.name.rpartition(".")[2] == last_name(trace.path)]
        named = [each for each in named if canonical(each.value) == canonical(trace.value)]
        return [(None, Slot(named[0].label), named)] if named and not self._existed(trace) else None

    def _traces_of_empty(
        self, base: Recording, source: Source, sources: list[Source], near: list[Recording]
    ) -> dict[Path, Trace]:
        """An empty value leaves no trace, so look where a recording with a value shows one."""
        for witness in chain(near, self._far_witnesses(base)):
            if all(is_empty(each.value) for each in witness.sources if each.label == source.label):
                continue
            shown = [each for each in witness.traces.values() if source.label in {one.label for one in each.sources}]
            if witness in near:  # What is the same with either value is a coincidence.
                shown = [each for each in shown if base.parts.get(each.path, [None])[0] != each.value]
            elif not (shown or base.entry is source.entry or witness.entry.query.identity == base.entry.query.identity):
                continue
            found: dict[Path, Trace] = {}
            for trace in shown:
                forms = [form for form, each in witness.forms_in(last_name(trace.path)) if each is trace]
                fitting = {
                    path: Trace(path, value, row, [source], True)
                    for path, (value, row) in base.parts.items()
                    if last_name(path) == last_name(trace.path)
                    and any(base.fill(form, value, sources) for form in forms)
                }
                if not fitting or (len(fitting) > 1 and witness not in near):
                    break
                found |= fitting
            else:
                return found
        raise Unproven(source)

    def _refuse_known_dependence(self, base: Recording, changes: Changes, *, is_traced: bool) -> None:
        """A field that a second sample of another call showed to depend on the argument is in doubt here too."""
        for own, sample, path in self._contradicting_samples(base, is_traced=is_traced):
            if source := _varied(own, sample, changes):
                raise Unproven(source, path)

    def _contradicting_samples(
        self, base: Recording, *, is_traced: bool
    ) -> Iterator[tuple[Recording, Recording, Path]]:
        """The tool's lines whose second samples differ beyond any rule in a field that this answer has too."""
        for echoes in chain([self], self._others(True) if is_traced else ()):
            for entry in echoes.index.sampled.get(base.entry.query.tool, ()):
                own, *samples = echoes._of(entry)
                for sample in samples:
                    for path, _, _ in echoes.contradiction(sample):
                        if any(last_name(each) == last_name(path) for each in base.parts):
                            yield own, sample, path
                            break


class _Decision:
    """Weighs the evidence on the traces of one answer."""

    def __init__(
        self,
        base: Recording,
        sources: list[Source],
        traces: dict[Path, Trace],
        changes: Changes,
        far_witnesses: Callable[[], Iterable[Recording]],
    ) -> None:
        self._far_witnesses = far_witnesses
        self._base = base
        self._sources = sources
        self._traces = traces
        self._changes = changes

    def by_witnesses(self, trace: Trace, witnesses: Iterable[Recording], *, is_near: bool) -> Filling | None:
        """How the trace echoes its sources, an empty list if it is fixed, or None if no witness tells."""
        changed, query = _changed(trace, self._changes), self._base.entry.query
        for witness in witnesses:
            has_other_values = all(_has_other_value(witness, source, is_near) for source in changed)
            if is_near and not has_other_values:
                continue
            form, filling = self._by_forms(trace, witness)
            fixed = self._times_fixed(trace, witness)
            if not fixed and filling:
                return filling if is_near or not self._is_coincidence(trace, form) else None
            # A later call of the same trial has our value behind it too. It can show an echo, but nothing to be fixed.
            if not has_other_values:
                continue
            is_same_call = witness.entry.query.identity == query.identity or all(
                each.entry is self._base.entry for each in changed
            )
            if fixed >= self._counts[_sign(trace.path, trace.value)] and (is_near or (is_same_call and not filling)):
                return _FIXED
            if fixed and is_near and self._is_in_place(trace, witness):
                return _FIXED if witness.parts[trace.path][0] == trace.value else filling
        return None

    @cached_property
    def _counts(self) -> Counter[object]:
        return Counter(_sign(path, trace.value) for path, trace in self._traces.items())

    def _by_forms(self, trace: Trace, witness: Recording) -> tuple[Form, Filling | None]:
        for form, theirs in witness.forms_in(last_name(trace.path)):
            if is_key(theirs.path) == is_key(trace.path) and (
                filling := self._base.fill(form, trace.value, self._sources)
            ):
                shown = witness.fill(form, theirs.value, theirs.sources) or []
                # A rule is shown only by two different values in each slot that is to change.
                if len(shown) == len(filling) and all(
                    _shows_rule(slot, ours[0].value, other[0].value, _new_value(ours[0], self._changes))
                    or not any(each.key in self._changes for each in ours)
                    for (_, slot, ours), (_, _, other) in zip(filling, shown, strict=True)
                ):
                    return form, filling
        return (), None

    def _is_coincidence(self, trace: Trace, form: Form) -> bool:
        """Whether another recording breaks a rule about a number. A counter passes through the length of every text."""
        if trace.is_verbatim and type(trace.value) is str:
            return False
        labels = {part.label for part in form if isinstance(part, Slot)}
        return any(
            labels <= {each.label for each in other.sources}
            and not other.fill(form, other.parts[trace.path][0], other.sources)
            for other in islice(self._far_witnesses(), _MOST_CROSS_CHECKS)
            if trace.path in other.parts
        )

    def _times_fixed(self, trace: Trace, witness: Recording) -> int:
        """How often the witness has the same value in the same field, although its ignored values are others."""
        sign, labels = _sign(trace.path, trace.value), {each.label for each in trace.sources}
        same = [
            path for path, (value, _) in witness.parts.items() if value == trace.value and _sign(path, value) == sign
        ]
        if trace.is_verbatim:
            return len(same)
        theirs = [witness.traces[path].sources if path in witness.traces else [] for path in same]
        return sum(labels.isdisjoint(each.label for each in sources) or type(trace.value) is str for sources in theirs)

    def _is_in_place(self, trace: Trace, witness: Recording) -> bool:
        """Whether a second sample has the same row at the same path."""
        if trace.path not in witness.parts:
            return False
        ours, theirs = trace.row or {}, witness.parts[trace.path][1] or {}
        traced = {path[-1] for path in (*self._traces, *witness.traces) if path[:-1] == trace.path[:-1]}
        scalars = [name for name, value in ours.items() if not isinstance(value, dict | list) and name not in traced]
        return all(ours[name] == theirs.get(name) for name in scalars)


def _shows_rule(slot: Slot, ours: Json, theirs: Json, new: Json) -> bool:
    """Whether two recorded values tell what a slot holds for a new one. ASCII does not tell characters from bytes."""
    if slot_value(slot, ours) == slot_value(slot, theirs):
        return False
    alike = [
        rival
        for rival in (Slot(slot.label, name) for name in MEASURES if slot.measure)
        if all(slot_value(rival, each) == slot_value(slot, each) for each in (ours, theirs))
    ]
    return len({slot_value(rival, new) for rival in alike}) <= 1


def _sign(path: Path, value: Json) -> object:
    return last_name(path), canonical(value)


def _changed(trace: Trace, changes: Changes) -> list[Source]:
    return [source for source in trace.sources if source.key in changes]


def _new_value(source: Source, changes: Changes) -> Json:
    _, new = changes.get(source.key, (source, source.value))
    return new


def _has_other_value(witness: Recording, source: Source, is_near: bool) -> bool:
    theirs = [
        each.value for each in witness.sources if (each.key == source.key if is_near else each.label == source.label)
    ]
    return bool(theirs) and source.value not in theirs


def _changes_from(base: Recording, wanted: dict[tuple[Entry, str], Json]) -> Changes:
    have = base.values
    differing = [key for key in have | wanted if canonical(have.get(key)) != canonical(wanted.get(key))]
    return {key: (Source(*key, have.get(key)), wanted.get(key)) for key in differing}


def _varied(own: Recording, sample: Recording, changes: Changes) -> Source | None:
    """One of the changing sources whose argument the sample has varied."""
    labels = {source.label for source, _ in _changes_from(own, sample.values).values()}
    return next((source for source, _ in changes.values() if source.label in labels), None)


def _filled(trace: Trace, filling: Filling, changes: Changes) -> Json:
    value = trace.value
    for span, slot, sources in reversed(filling):
        # Two texts of one length each have their size beside them.
        beside = [each for each in sources if slot.measure and trace.row and each.value in trace.row.values()]
        news = [slot_value(slot, _new_value(each, changes)) for each in beside or sources]
        if len(set(map(canonical, news))) > 1:
            raise Unproven(sources[0], trace.path)
        new, old = news[0], slot_value(slot, sources[0].value)
        if span is None:
            return str(new) if type(value) is str and type(old) is not str else new
        # No recording shows how the text around it treats an empty value, another type, or a character to escape.
        escaped = _ESCAPED_AFTER.get(value[span[0] - 1 : span[0]])
        may_be_escaped = escaped and escaped.search(str(new)) and not escaped.search(str(old))
        if new != old and (is_empty(new) or may_be_escaped or (type(new) is not type(old) and not is_empty(old))):
            raise Unproven(sources[0], trace.path)
        value = value[: span[0]] + str(new) + value[span[1] :]
    return value
