"""Suggest the edit to a tool's options that would have avoided a stop, if the suite's recordings support it."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.alignment import is_reordering
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.generated.shapes import DIGIT, is_time
from replaybox._cassette.generated.staleness import texts_of
from replaybox._cassette.history import is_credential
from replaybox._cassette.index import Index
from replaybox._cassette.lines import Answer, to_json
from replaybox._cassette.rules import Query, Rules
from replaybox._cassette.wording import Changes, is_empty
from replaybox._values import Json
from replaybox._values.diff import MISSING
from replaybox._values.walk import field_names, last_name, leaves

_MOST_FIELDS = 6
_MOST_TRIED = 30
_RANDOM_KEY = re.compile(r"[0-9a-fA-F-]{16,}")

_tried: WeakKeyDictionary[Index, dict[tuple[str, Rules, int], bool]] = WeakKeyDictionary()
"""Whether a cassette contradicts some rules. Many trials miss in the same way, and each try indexes it anew."""


def for_other_arguments(cassette: Cassette, nearest: Entry, found: list[Difference], prompt: object) -> str:
    """`ignore`, for arguments that a write only passes on. What a call looks up or acts on is never free."""
    query = nearest.query
    if nearest.line.span and (edit := _for_filtered_credentials(query, found)):
        return edit
    if query.rules.read_only or not all(_is_wording(old, new) for _, old, new in found):
        return ""
    texts = [text for _, *values in found for text in values if not is_empty(text)]
    earlier = [entry.line.text() for entry in cassette.index.entries if entry.parent is None and not entry.line.id]
    known = b"".join([to_json(str(prompt)), *earlier])
    if any(to_json(text)[1:-1] in known for text in texts if len(text.split()) <= 4):
        return ""
    names = sorted({".".join(_argument(path)) for path, _, _ in found})
    rules = replace(query.rules, ignore=(*query.rules.ignore, *names))
    olds = [old for _, old, _ in found]
    if not _only_passes_on(cassette, nearest, olds, rules) or _is_contradicted(cassette, query.tool, rules):
        return ""
    listed = " and ".join(f"`{name}`" for name in names)
    return f"{query.tool} differs only in {listed}; add ignore={json.dumps(rules.ignore)}"


def _for_filtered_credentials(query: Query, found: list[Difference]) -> str:
    """Most who use vcrpy have it leave credentials out of the cassette."""
    paths = [
        ".".join(map(str, (*path, *below)))
        for path, old, new in found
        for below in ([(name,) for name in new] if old is MISSING and isinstance(new, dict) else [()])
    ]
    if not (paths and all(map(is_credential, paths)) and isinstance(url := query.args.get("url"), str)):
        return ""
    option = json.dumps({urlsplit(url).hostname: {"ignore": sorted(path.partition(".")[2] for path in paths)}})
    return f"the imported requests lack their credentials; if the answers are the same for any, add http={option}"


def for_other_state(
    cassette: Cassette, query: Query, seen: list[Query], recorded: list[Query], unshared: list[Query]
) -> str:
    """For a call that was recorded after other writes. `unshared` are those that only one side has."""
    if noisy := next((each.tool for each in unshared if each.rules.read_only), None):
        return f"{noisy} changed its answer when it was repeated; if only generated fields did, make them volatile"
    suspects = {write.tool: write.rules for write in (*unshared, query, *seen) if not write.rules.read_only}
    effects = {tool: _changes_state(cassette, tool) for tool in suspects}
    for tool, rules in suspects.items():
        if effects[tool] is False and not _is_contradicted(cassette, tool, replace(rules, read_only=True)):
            return f"{tool} was recorded in another order; is it read_only?"
    if not unshared and [write.identity for write in seen] == [write.identity for write in recorded]:
        return "an ignored value is reused between writes otherwise than when recorded; record these trials"
    same = [entry for entry in cassette.index.entries if entry.query.identity == query.identity]
    if any(cassette.index.disagreements(same[0], entry) for entry in same):
        return ""
    writer = (unshared or seen or [query])[0].tool
    # With no snapshots, nothing shows whether a tool changes anything.
    unknown = f"if {writer} changes nothing, mark it read_only; " if effects.get(writer) is None else ""
    scope = (
        "its calls do not affect each other, give it"
        if writer == query.tool
        else f"{writer} does not affect it, give both"
    )
    return f"{query.tool} was recorded after other writes; {unknown}if {scope} a scope"


def for_drift(cassette: Cassette, entry: Entry, live: Answer, changes: Changes, found: list[Difference]) -> str:
    """The fewest `volatile` and `unordered` fields with which a live answer would be as recorded."""
    query = entry.query

    def remaining(volatile: list[str], unordered: list[str]) -> list[Difference]:
        rules = replace(
            query.rules, volatile=(*query.rules.volatile, *volatile), unordered=(*query.rules.unordered, *unordered)
        )
        return cassette.index.compare(Query(query.tool, query.args, rules), entry.line, live, changes)

    # A row that has the id of another shows as a difference in its other fields.
    rows = {path[:-1] for path, old, new in found if not is_reordering(old, new)}
    figures = [path for path, value, _ in leaves(entry.line.data()) if path[:-1] in rows and DIGIT.search(str(value))]
    # To name the whole answer for the sake of a cell would excuse every other difference.
    names = {last_name(path) for path in figures if len(field_names(path)) > 1 or len(path) == 1}
    differing = {last_name(path) for path, _, _ in found}
    volatile = sorted(names, key=lambda name: (name in differing, -len(name)))[-_MOST_TRIED:]
    left = remaining(volatile, [])
    unordered = sorted({last_name(path) for path, old, new in left if is_reordering(old, new)})
    if left and remaining(volatile, unordered):
        return ""
    # A link differs only because an id does, and a name only because the rows have changed places.
    # Two times that are equal now may be a second apart after the next `setup`, so both stay.
    times = {last_name(path) for path, old, _ in found if is_time(old)}
    for name in [each for each in volatile if each not in times]:
        if not remaining(fewer := [each for each in volatile if each != name], unordered):
            volatile = fewer
    if len(volatile) > _MOST_FIELDS or not (volatile or unordered):
        return ""
    subject = query.tool or "the snapshot"
    order = f"unordered={json.dumps([*query.rules.unordered, *unordered])}"
    if not volatile:
        return f"{subject} lists the same things in another order; if the backend fixes no order, add {order}"
    fields = json.dumps([*query.rules.volatile, *sorted(volatile)])
    edit = f"{subject} drifted; if that is generated, add volatile={fields}"
    return f"{edit} and {order}" if unordered else edit


def for_rivals(entry: Entry, found: list[Difference]) -> str:
    """Two lines under one key were given other arguments or states, so only a time or a random id is an excuse."""
    assert entry.rival
    is_random = all(is_time(old) or _RANDOM_KEY.search(str(old)) for _, old, _ in found)
    # A read generates nothing: if its ids differ, it was asked about another thing.
    if not is_random or (entry.query.rules.read_only and entry.query is not SNAPSHOT):
        return ""
    names = sorted({last_name(path) for path, _, _ in found})
    return (
        f"{entry.query.tool or 'the snapshot'} has two answers; if that is generated, add volatile={json.dumps(names)}"
    )


def _is_wording(old: Json, new: Json) -> bool:
    """Whether two values are prose or random keys, one of which may be left out."""
    given = [value for value in (old, new) if not is_empty(value)]
    return all(type(value) is str and (" " in value.strip() or _RANDOM_KEY.fullmatch(value)) for value in given)


def _argument(path: tuple[object, ...]) -> Iterator[str]:
    for step in path:
        if not isinstance(step, str) or step[:1] == "$":
            return
        yield step


def _only_passes_on(cassette: Cassette, entry: Entry, values: list[Json], rules: Rules) -> bool:
    """Whether the recordings show that the values are stored as they are, or have no effect."""
    before, after = _snapshots(cassette.index, entry)
    changed = cassette.index.disagreements(before, after) if before and after else []
    stored = "\n".join(text for _, _, new in changed for text in texts_of(new))
    if changed and all(is_empty(value) or value in stored for value in values):
        return True
    # A tool whose answer is only ever an acknowledgement has not looked anything up with them.
    answers = set()
    for _, each in _calls_of(cassette, entry.query.tool):
        arguments = sorted(texts_of(each.query.args), key=len, reverse=True)
        found = [
            (path, str(value)) for path, value, _ in leaves(each.line.data().get("result")) if path[:1] != ("headers",)
        ]
        if b"[" in bytes(each.line.result) or any("\n" in text for _, text in found):
            return False
        for argument in arguments:
            found = [(path, text.replace(argument, "")) for path, text in found]
        if each.line.result:
            answers.add(str([(field_names(path), text) for path, text in found if not DIGIT.search(text)]))
    # What did change must be accounted for by an argument that stays.
    others = texts_of(Query("", entry.query.args, rules).matched)
    return len(answers) == 1 and (not changed or any(text in repr(changed) for text in others))


def _calls_of(cassette: Cassette, tool: str) -> Iterator[tuple[Index, Entry]]:
    for each in chain([cassette], cassette.neighbours()):
        if tool in each.index.tools:
            yield from (
                (each.index, entry)
                for entry in each.index.entries
                if entry.query.tool == tool and entry.line.text().strip(b"\0")
            )


def _snapshots(index: Index, write: Entry) -> tuple[Entry | None, Entry | None]:
    """The snapshots before and after a write."""
    before, after = (index.answers.get(index.history_at(step).snapshot_key()) for step in (write.parent, write))
    return before, after


def _changes_state(cassette: Cassette, tool: str) -> bool | None:
    """Whether any snapshot changed across a call of the tool. None if no call that succeeded lies between two."""
    is_shown = False
    for index, entry in _calls_of(cassette, tool):
        before, after = _snapshots(index, entry)
        if before and after:
            if before.line.text() != after.line.text():
                return True
            is_shown = is_shown or not entry.line.error
    return False if is_shown else None


def _is_contradicted(cassette: Cassette, tool: str, rules: Rules) -> bool:
    """Whether some cassette of the suite would have two answers to one call under these rules."""

    def change(query: Query) -> Query:
        return Query(tool, query.args, rules) if query.tool == tool else query

    for each in chain([cassette], cassette.neighbours()):
        if tool in each.index.tools:
            tried, key = _tried.setdefault(each.index, {}), (tool, rules, len(each.index.entries))
            if key not in tried:
                tried[key] = _count_rivals(each.index_under(change)) > _count_rivals(each.index)
            if tried[key]:
                return True
    return False


def _count_rivals(index: Index) -> int:
    return sum(bool(entry.rival) for entry in index.entries)
