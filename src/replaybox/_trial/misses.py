"""Say why a trial was stopped: what happened, the nearest recording, and what would prevent it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.generated import looks_generated
from replaybox._cassette.index import SNAPSHOT, Entry
from replaybox._cassette.rules import Query
from replaybox._cassette.volatile import Difference
from replaybox._data.stops import Stop
from replaybox._data.transcript import brief, call_text
from replaybox._files import shown
from replaybox._trial.tool_call import Step, ToolCall
from replaybox._values import Json
from replaybox._values.diff import MISSING, differences, dotted
from replaybox._values.walk import words

_FREE_WORDS = words("body comment content description idempotency message nonce note reason subject summary text title")
_FREE_IN_A_READ = words("idempotency nonce reason")
"""What a read is given in words is mostly what it is asked about: `search(text)`, `translate(message)`."""
_READ_WORDS = words("check describe fetch find get graphql list load look lookup query read search show view")
_MOST_ROWS = 8


def unknown_call(call: ToolCall, cassette: Cassette) -> Stop:
    query = call.query
    mine = _queries(call.after)
    namesakes = [entry for entry in cassette.index.entries if entry.query.tool == query.tool]
    headline = f"no recording of {_text(query)}"
    if not namesakes:
        details = f"{shown(cassette.file.path)} has no call of {query.tool}."
        return Stop("miss", f"{headline}\n\n  {details}", recordable=True)

    same_call = [entry for entry in namesakes if entry.query.identity == query.identity]
    seen = [write for write in mine if write.overlaps(query)]
    if same_call:
        nearest = min(same_call[:200], key=lambda entry: len(_unshared(seen, _seen_by(entry))))
        return _other_state(query, seen, nearest, cassette)

    changes = {entry: list(differences(entry.query.matched, query.matched)) for entry in namesakes}
    fewest = min(map(len, changes.values()))
    closest = [entry for entry in namesakes if len(changes[entry]) == fewest][:200]
    nearest = min(closest, key=lambda entry: len(_unshared(seen, _seen_by(entry))))
    rows = _rows(changes[nearest], "called with")
    free = sorted({_argument(path) for path, _, _ in changes[nearest]})
    advice = ""
    if not _unshared(seen, _seen_by(nearest)) and all(_looks_free(query, *change) for change in changes[nearest]):
        listed = ", ".join(f'"{name}"' for name in [*query.rules.ignore, *free])
        advice = f"{query.tool} differs only in {' and '.join(f'`{name}`' for name in free)}; add ignore=[{listed}]"
    return Stop("miss", f"{headline}\n\n  Nearest, in {_where(nearest, cassette)}:\n{rows}", advice, recordable=True)


def _other_state(query: Query, seen: list[Query], nearest: Entry, cassette: Cassette) -> Stop:
    recorded = _seen_by(nearest)
    unshared = _unshared(seen, recorded)
    suspects = [write.tool for write in (*unshared, query, *seen) if not write.rules.read_only]
    if noisy := next((each.tool for each in unshared if each.rules.read_only), None):
        advice = f"{noisy} changed its answer when it was repeated; if only generated fields did, make them volatile"
    elif reader := next((name for name in suspects if words(name) & _READ_WORDS), None):
        advice = f"{reader} was recorded in another order; is it read_only?"
    elif not unshared and [write.identity for write in seen] == [write.identity for write in recorded]:
        advice = "an ignored value is reused between writes otherwise than when recorded; record these trials"
    else:
        writer = (unshared or seen or [query])[0].tool
        pair = f"{writer}'s calls do" if writer == query.tool else f"{writer} does"
        advice = (
            f"{query.tool} was recorded after other writes; if {pair} not affect it, give "
            f"{'it' if writer == query.tool else 'both'} a scope, or mark a tool that changes nothing read_only"
        )
    message = (
        f"no recording of {_text(query)} after this trial's writes\n\n"
        f"  It was recorded in another state, in {_where(nearest, cassette)}:\n"
        f"    recorded after  {_sequence(recorded)}\n"
        f"    called after    {_sequence(seen)}\n"
        "  If those cannot change its answer, say so with read_only=True or a scope."
    )
    return Stop("miss", message, advice, recordable=True)


def no_snapshot(tip: Step | None, cassette: Cassette) -> str:
    return (
        f"no snapshot of the state after this trial's writes\n\n  {shown(cassette.file.path)} has none after: "
        f"{_sequence(_queries(tip))}"
    )


def no_true_snapshot(stub: str) -> str:
    return (
        f"no true snapshot, because the backend never saw the stub {stub}\n\n"
        "  Grade this task from outcome.writes, or give the stub scope=() if the snapshot cannot see its effect."
    )


def after_stub(query: Query, stub: Query) -> Stop:
    message = (
        f"{_text(query)} could see the effect of the stub {_text(stub)}, which the backend never saw\n\n"
        "  Narrow the scope of one of them, or stub both."
    )
    return Stop("miss", message, f"{query.tool} overlaps the stub {stub.tool}; narrow their scopes, or stub both")


def rival_answers(entry: Entry, cassette: Cassette) -> Stop:
    assert entry.rival
    subject = "the snapshot" if entry.query is SNAPSHOT else _text(entry.query)
    found = cassette.index.disagreements(entry, entry.rival)
    message = (
        f"{subject} has two answers that today's options cannot tell apart\n\n"
        f"  {_where(entry, cassette)} and line {entry.rival.number} differ:\n"
        f"{_rows(found, 'then')}\n"
        "  An `ignore`, `scope` or `read_only` hides something that matters, or these fields are `volatile`."
    )
    # A read generates nothing: if its ids differ, it was asked about another thing.
    is_generated = not entry.query.rules.read_only and all(looks_generated(*each) for each in found)
    advice = _volatile_advice(entry, "has two answers", found) if is_generated else ""
    hidden = f"{entry.query.tool or 'the snapshot'} depends on something that an option hides"
    return Stop("miss", message, advice or hidden)


def other_files(query: Query, entry: Entry, cassette: Cassette) -> Stop:
    message = (
        f"{_text(query)} reads trial.dir, whose files are not as when it was recorded\n\n"
        f"  It is in {_where(entry, cassette)}. Pass it the path of what it reads, which is matched by\n"
        "  its content, or mark it always_run=True. Then record again with --fresh."
    )
    return Stop("miss", message, f"{query.tool} reads trial.dir by itself; pass it the path, or mark it always_run")


def needs_setup(call: ToolCall, cassette: Cassette) -> Stop:
    query = call.query
    write = cassette.index.writes.get(query.identity) or next(
        write for write in cassette.index.writes.values() if write.overlaps(query)
    )
    message = (
        f"no recording of {_text(query)}, and it cannot go live without `setup`\n\n"
        f"  {shown(cassette.file.path)} holds the write {_text(write)},\n"
        "  so the backend is no longer in the starting state, and a write must not happen twice.\n"
        "  Pass a `setup` that resets the backend, or reset it yourself and record with --fresh."
    )
    return Stop("miss", message, "the backend cannot be reset; pass setup=")


def drift(subject: str, entry: Entry, found: list[Difference], cassette: Cassette) -> Stop:
    message = (
        f"the backend has drifted: {subject} is not as recorded\n\n"
        f"  In {_where(entry, cassette)}:\n{_rows(found, 'live')}\n"
        "  Name generated fields in `volatile`, make `setup` undo every write, or record again with --fresh."
    )
    return Stop("drift", message, _volatile_advice(entry, "drifted", found))


def held_answer(call: ToolCall, limit: str) -> Stop:
    message = (
        f"{limit} while polling {_text(call.query)} past its last recorded answer\n\n"
        "  The real tool might have moved on. With a `setup`, record mode polls it further; else record with --fresh."
    )
    return Stop("miss", message, recordable=True)


def _volatile_advice(entry: Entry, finding: str, found: list[Difference]) -> str:
    fields = sorted({next((part for part in reversed(path) if _is_field(part)), "") for path, _, _ in found} - {""})
    if [path for path, _, _ in found] == [("result",)]:
        fields = ["result"]
    listed = ", ".join(f'"{name}"' for name in fields)
    advice = f"{entry.query.tool or 'the snapshot'} {finding}; if that is generated, add volatile=[{listed}]"
    return advice if 0 < len(fields) <= 4 else ""


def _text(query: Query) -> str:
    return call_text(query.tool, query.args, 80)


def _where(entry: Entry, cassette: Cassette) -> str:
    return f"{shown(cassette.file.path)} line {entry.number}"


def _rows(found: list[Difference], verb: str) -> str:
    def value(data: Json) -> str:
        return "nothing" if data is MISSING else brief(data)

    named = [(dotted(tuple(part for part in path if str(part)[:1] != "$")), old, new) for path, old, new in found]
    width = max((len(name) for name, _, _ in named[:_MOST_ROWS]), default=0)
    rows = [f"    {name:{width}}  recorded {value(old)}, {verb} {value(new)}" for name, old, new in named[:_MOST_ROWS]]
    return "\n".join(rows + [f"    and {len(found) - _MOST_ROWS} more"] * (len(found) > _MOST_ROWS))


def _queries(step: Step | None) -> list[Query]:
    queries = []
    while step is not None:
        queries.append(step.call.query)
        step = step.parent
    return queries[::-1]


def _seen_by(entry: Entry) -> list[Query]:
    steps = [step for step in entry.ancestors() if step.changes or not step.query.rules.read_only]
    return [step.query for step in reversed(steps) if step.query.overlaps(entry.query)]


def _unshared(mine: list[Query], recorded: list[Query]) -> list[Query]:
    ours, theirs = (Counter(query.identity for query in side) for side in (mine, recorded))
    return [query for query in (*mine, *recorded) if ours[query.identity] != theirs[query.identity]]


def _sequence(queries: Iterable[Query]) -> str:
    texts = [f"a new answer from {_text(each)}" if each.rules.read_only else _text(each) for each in queries]
    earlier = [f"{len(texts) - _MOST_ROWS} earlier writes"] * (len(texts) > _MOST_ROWS)
    return ", ".join(earlier + texts[-_MOST_ROWS:]) or "no writes"


def _is_field(part: Any) -> bool:
    return isinstance(part, str) and part[:1] != "$" and part not in ("result", "error", "yields", "snapshot")


def _argument(path: tuple[Any, ...]) -> str:
    names = []
    for part in path:
        if not isinstance(part, str) or part[:1] == "$":
            break
        names.append(part)
    return ".".join(names)


def _looks_free(query: Query, path: tuple[Any, ...], old: Any, new: Any) -> bool:
    """Whether a difference is one of wording. Ignoring an amount or an id would serve wrong answers."""
    if not all(isinstance(value, str) or value is None or value is MISSING for value in (old, new)):
        return False
    named = words(_argument(path).rpartition(".")[2])
    if query.rules.read_only or words(query.tool) & _READ_WORDS:
        return bool(named & _FREE_IN_A_READ) and len(query.matched) > 1
    is_prose = all(isinstance(value, str) and value.count(" ") >= 3 for value in (old, new))
    return bool(named & _FREE_WORDS and "id" not in named) or (is_prose and not named & words("query sql command code"))
