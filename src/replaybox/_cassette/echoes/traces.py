"""Find the parts of one recorded answer that may come from an ignored value. Whether they do is up to `retelling`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from replaybox._cassette.echoes.signs import Sighting, Signs
from replaybox._cassette.entry import Entry
from replaybox._cassette.generated.shapes import is_value, whole
from replaybox._cassette.lines import Line
from replaybox._cassette.wording import Source, measures_of, worded_calls
from replaybox._values import Json, canonical
from replaybox._values.collector import collector_paused
from replaybox._values.diff import Path
from replaybox._values.walk import JSON_TEXT, Leaf, json_in, last_name, leaves


class Slot(NamedTuple):
    """A place in an answer for an ignored argument, or for a measure of it."""

    label: tuple[str, str]
    measure: str = ""


type Form = tuple[str | Slot | None, ...]
"""Fixed text and slots. None stands for one of the call's other arguments."""
type Filling = list[tuple[tuple[int, int] | None, Slot, list[Source]]]
"""For each slot of a form, its span in a text (None for a whole value) and the sources that fit it."""


class Trace(NamedTuple):
    """A part of an answer that shows ignored values, or may derive from them."""

    path: Path
    value: Json
    row: Json
    sources: list[Source]
    is_verbatim: bool
    """Whether it holds a value itself, rather than a measure or another spelling of it."""


class Recording:
    """One answer with the ignored values behind it: a line of the cassette, or a second sample of it."""

    def __init__(self, entry: Entry, sample: tuple[int, Line] | None = None, *, is_alone: bool = False) -> None:
        """With `is_alone`, the ignored values of earlier writes are left out."""
        self.entry = entry
        self._is_alone = is_alone
        self._forms: dict[str, list[tuple[Form, Trace]]] = {}
        self.number, self.line = sample or (entry.number, entry.line)

    @cached_property
    def sources(self) -> list[Source]:
        given = self.line.ignored or {}
        return [
            Source(step, name, value)
            for step in ([self.entry] if self._is_alone else worded_calls(self.entry))
            for name, value in (step.query.free | given.get("" if step is self.entry else step.line.id, {})).items()
        ]

    @property
    def values(self) -> dict[tuple[Entry, str], Json]:
        return {source.key: source.value for source in self.sources}

    @cached_property
    @collector_paused()
    def parts(self) -> dict[Path, tuple[Json, Json]]:
        """By path, each part with its row. It takes many times the answer's memory, so only comparisons ask for it."""
        return {path: (value, row) for path, value, row in self._parts_of(self.line.data())}

    def _parts_of(self, data: Json) -> Iterator[Leaf]:
        """Each scalar and key, and each list or mapping that is an ignored value."""
        found: Iterator[Leaf]
        found = chain.from_iterable(leaves(value, (part,), data, keys=True) for part, value in data.items())
        if self.entry.query.rules.incidental:
            found = (leaf for leaf in found if self._is_evidence(leaf[0], leaf[1]))
        if wanted := {canonical(each.value) for each in self.sources if isinstance(each.value, dict | list)}:
            containers = dict(_containers(data, (), wanted))
            depths = set(map(len, containers))
            outside = (leaf for leaf in found if not any(leaf[0][:depth] in containers for depth in depths))
            return chain(outside, ((path, value, None) for path, value in containers.items()))
        return found

    def _is_evidence(self, path: Path, value: Json) -> bool:
        """What is never compared, such as a length among HTTP headers, is no evidence either, unless it is a link."""
        is_incidental = len(path) > 1 and path[1] in self.entry.query.rules.incidental
        return not is_incidental or (type(value) is str and "://" in value)

    def sightings(self, signs: Signs) -> Iterator[Sighting]:
        data = self.line.data()
        for each in signs.sightings(self._parts_of(data), list(data.values())):
            if not self._is_another_argument(each.path, each.value):
                yield each

    @cached_property
    @collector_paused()
    def traces(self) -> dict[Path, Trace]:
        return self.traces_from(self.sightings(Signs(self.sources)))

    def traces_from(self, sightings: Iterable[Sighting]) -> dict[Path, Trace]:
        found = {}
        for path, value, row, verbatim, derived in sightings:
            sources = list({source.key: source for source in verbatim + derived}.values())
            found[path] = Trace(path, value, row, sources, bool(verbatim))
        for trace in list(found.values()):  # A file's size counts the text that the value was added to.
            is_in_row = trace.is_verbatim and trace.row and trace.path[-1] == last_name(trace.path)
            for name, value in trace.row.items() if is_in_row else ():
                if type(value) is int and value > 1 and value in measures_of(trace.value).values():
                    path = (*trace.path[:-1], name)
                    if self._is_evidence(path, value) and not self._is_another_argument(path, value):
                        found.setdefault(path, Trace(path, value, trace.row, trace.sources, False))
        return found

    @cached_property
    def arguments(self) -> set[tuple[str, str]]:
        """The names and values of the arguments that are not ignored."""
        calls = {self.entry, *(source.entry for source in self.sources)}
        return {(last_name(path), str(value)) for call in calls for path, value, _ in leaves(call.query.matched)}

    def _is_another_argument(self, path: Path, value: Json) -> bool:
        return (last_name(path), str(value)) in self.arguments

    def forms_in(self, name: str) -> list[tuple[Form, Trace]]:
        """The rule that each trace in a field of this name would follow, were it no coincidence."""
        if name not in self._forms:
            traces = [trace for path, trace in self.traces.items() if last_name(path) == name]
            self._forms[name] = [(form, trace) for trace in traces for form in self._forms_of(trace)]
        return self._forms[name]

    def _forms_of(self, trace: Trace) -> list[Form]:
        slots: dict[str, dict[Slot, None]] = defaultdict(dict)
        for source in trace.sources:
            slots[str(source.value)][Slot(source.label)] = None
            for name, measure in measures_of(source.value).items():
                slots[str(measure)][Slot(source.label, name)] = None
        if type(trace.value) is not str or trace.value in slots:
            fitting = list(slots.get(str(trace.value), ()))
            return [(fitting[0],)] if len({slot.label for slot in fitting}) == 1 else []
        others = {value for _, value in self.arguments if value and value in trace.value}
        pieces = re.split(f"({'|'.join(map(whole, sorted([*slots, *others], key=len, reverse=True)))})", trace.value)
        form: list[str | Slot | None] = list(pieces)
        for at in range(1, len(pieces), 2):
            if len({slot.label for slot in slots[pieces[at]]}) > 1:
                return []
            form[at] = None if pieces[at] in others else next(iter(slots[pieces[at]]))
        return [tuple(form)] if any(isinstance(part, Slot) for part in form) else []

    def fill(self, form: Form, value: Json, sources: list[Source]) -> Filling | None:
        """How a value of this answer follows a form, if it does."""
        slots = [part for part in form if isinstance(part, Slot)]
        spans: list[tuple[tuple[int, int] | None, Json]] = [(None, value)]
        if len(form) > 1:
            known = {
                slot: {str(slot_value(slot, each.value)) for each in sources if each.label == slot.label}
                for slot in slots
            }
            pattern = "".join(self._pattern(part, known) for part in form)
            if type(value) is not str or not (found := re.fullmatch(pattern, value, re.DOTALL)):
                return None
            spans = [(found.span(group), found[group]) for group in range(1, len(slots) + 1)]
        filling: Filling = []
        for slot, (span, part) in zip(slots, spans, strict=True):
            fitting = [
                each for each in sources if each.label == slot.label and _is_same(slot_value(slot, each.value), part)
            ]
            if not fitting:
                return None
            filling.append((span, slot, fitting))
        return filling

    def _pattern(self, part: str | Slot | None, known: dict[Slot, set[str]]) -> str:
        if isinstance(part, str):
            return re.escape(part)
        choices = {value for _, value in self.arguments} if part is None else known[part]
        return f"({'?:' if part is None else ''}{'|'.join(map(re.escape, sorted(choices, key=len, reverse=True)))})"


def slot_value(slot: Slot, value: Json) -> Json:
    return measures_of(value or "").get(slot.measure) if slot.measure else value


def _is_same(one: Json, other: Json) -> bool:
    return canonical(one) == canonical(other) or (type(other) is str and is_value(one) and str(one) == other)


def _containers(data: Json, path: Path, wanted: set[bytes]) -> Iterator[tuple[Path, Json]]:
    if isinstance(data, dict | list):
        if path and canonical(data) in wanted:
            yield path, data
            return
        for step, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _containers(value, (*path, step), wanted)
    elif parsed := json_in(data):
        yield from _containers(parsed, (*path, JSON_TEXT), wanted)
