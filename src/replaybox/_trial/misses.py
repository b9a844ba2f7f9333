"""Say why a trial was stopped: what happened, the nearest recording, and what would prevent it."""

import json
from collections import Counter
from collections.abc import Iterable

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.echoes.retelling import Unproven
from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.generated.translation import Clash, Doubt
from replaybox._cassette.lines import without_variant
from replaybox._cassette.rules import Query
from replaybox._data.stops import Stop
from replaybox._data.transcript import call_text, difference_rows
from replaybox._errors import how_to
from replaybox._files import shown
from replaybox._trial import advice
from replaybox._trial.tool_call import Step, ToolCall
from replaybox._values.diff import differences

_MOST_ROWS = 8
_MOST_COMPARED = 200


def unknown_call(call: ToolCall, cassette: Cassette, prompt: object, *, can_record: bool) -> Stop:
    query = call.query
    namesakes = [entry for entry in cassette.index.entries if entry.query.tool == query.tool]
    seen = [write for write in _queries(call.after) if write.overlaps(query)]

    def nearest_in_state(entries: list[Entry]) -> Entry:
        return min(entries[:_MOST_COMPARED], key=lambda entry: len(_unshared(seen, _seen_by(entry))))

    message, edit = f"no recording of {_text(query)}", ""
    if not namesakes:
        message += f"\n\n  {shown(cassette.file.path)} has no call of {query.tool}."
    elif same_call := [entry for entry in namesakes if entry.query.identity == query.identity]:
        nearest = nearest_in_state(same_call)
        recorded = _seen_by(nearest)
        edit = advice.for_other_state(cassette, query, seen, recorded, _unshared(seen, recorded))
        message += (
            f" after this trial's writes\n\n  It was recorded in another state, in {_where(nearest, cassette)}:\n"
            f"    recorded after  {_sequence(recorded)}\n"
            f"    called after    {_sequence(seen)}"
        )
    else:
        changes = {entry: list(differences(entry.query.matched, query.matched)) for entry in namesakes}
        fewest = min(map(len, changes.values()))
        nearest = nearest_in_state([entry for entry in namesakes if len(changes[entry]) == fewest])
        message += f"\n\n  Nearest, in {_where(nearest, cassette)}:\n{_rows(changes[nearest], 'called with')}"
        if not _unshared(seen, _seen_by(nearest)):
            edit = advice.for_other_arguments(cassette, nearest, changes[nearest], prompt)
    return Stop("miss", message if can_record else f"{message}\n{_needs_setup()}", edit, can_record)


def unproven(entry: Entry, why: Unproven, cassette: Cassette, *, can_record: bool) -> Stop:
    subject, source = _subject(entry.query), why.source
    if why.contradiction:
        message = (
            f"`{why.field}` in {subject} depends on the ignored {source}, and is no echo of it\n\n"
            f"  {_where(entry, cassette)} and its second sample, line {why.line}, differ:\n"
            f"{_rows(why.contradiction, 'then')}\n"
            f"  Take `{source.name}` out of `ignore`, or name the field in `volatile` if the backend generates it."
        )
        return Stop("miss", message, f"{source.label[0]} cannot ignore `{source.name}`: `{why.field}` depends on it")
    finding = (
        f"`{why.field}` may or may not come from its recorded value" if why.field else "its recorded value is empty"
    )
    message = (
        f"no evidence of what the ignored {source} changes in {subject}\n\n"
        f"  In {_where(entry, cassette)}, {finding}.\n"
        "  A second recording with another value shows the rule, and with a `setup`, `sandbox record` adds it."
    )
    return Stop("miss", message if can_record else f"{message}\n{_needs_setup()}", recordable=can_record)


def stale(entry: Entry, changes: list[str], cassette: Cassette, *, can_record: bool) -> Stop:
    message = (
        f"{' and '.join(changes)} changed after {_subject(entry.query)} was recorded\n\n"
        f"  The answer in {_where(entry, cassette)} may no longer be true.\n"
    )
    check = "  Recording checks it on the backend, as does `sandbox verify`, which needs no model."
    return Stop("stale", message + (check if can_record else _needs_setup()), recordable=can_record)


def in_doubt(query: Query, doubt: Doubt, consequence: str) -> Stop:
    message = f"{_subject(query)} {consequence}: {doubt}"
    if isinstance(doubt, Clash):
        return Stop("miss", f"{message}\n\n  Record this task again with {how_to.get().record_again}.")
    if not doubt.place:
        return Stop("drift", f"{message}\n\n  No `ids` entry can settle that. Let `setup` give the same ids each time.")
    owner = query.tool or "the suite"
    choices = [(f"ids={json.dumps({doubt.place: source})}", f"if it is {source}") for source in doubt.sources]
    choices.append((f"ids={{{json.dumps(doubt.place)}: None}}", "if it is no generated value"))
    lines = [
        f"  Say what that place holds, in the options of {owner}{' or of the suite' if query.tool else ''}:",
        *(f"    {ids}  {when}" for ids, when in choices),
    ]
    if not doubt.sources:
        lines.append("  If it is one, its row needs another field that tells it from the rest, or `setup` a fixed id.")
    edit = f"{owner} meets a value that may be generated; add {' or '.join(ids for ids, _ in choices)}"
    return Stop("drift", "\n".join([message, "", *lines]), edit)


def stale_value(call: ToolCall, value: str, why: Stop) -> Stop:
    message = (
        f"{_text(call.query)} was not sent: {value!r:.80} came from an answer that the backend has not given again"
    )
    return Stop(why.cause, f"{message}\n\n  Behind it, {why.message}", why.advice)


def reused_id(call: ToolCall, first: ToolCall, id: str) -> Stop:
    message = (
        f"{call.record} would repeat a generated id: it and {first.tool.name} were recorded apart, and both got {id}"
    )
    return Stop("miss", message, f"{call.tool.name} shares a counter with {first.tool.name}; let their scopes overlap")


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
    found = cassette.index.disagreements(entry, entry.rival)
    message = (
        f"{_subject(entry.query)} has two answers that today's options cannot tell apart\n\n"
        f"  {_where(entry, cassette)} and line {entry.rival.number} differ:\n"
        f"{_rows(found, 'then')}\n"
        "  An `ignore`, `scope` or `read_only` hides something that matters, or these fields are `volatile`."
    )
    hidden = f"{entry.query.tool or 'the snapshot'} depends on something that an option hides"
    return Stop("miss", message, advice.for_rivals(entry, found) or hidden)


def other_files(query: Query, entry: Entry, cassette: Cassette) -> Stop:
    message = (
        f"{_text(query)} reads trial.dir, whose files are not as when it was recorded\n\n"
        f"  It is in {_where(entry, cassette)}. Pass it the path of what it reads, which is matched by\n"
        f"  its content, or mark it always_run=True. Then record again with {how_to.get().record_again}."
    )
    return Stop("miss", message, f"{query.tool} reads trial.dir by itself; pass it the path, or mark it always_run")


def needs_setup(query: Query, cassette: Cassette) -> Stop:
    write = cassette.index.writes.get(query.identity) or next(
        write for write in cassette.index.writes.values() if write.overlaps(query)
    )
    message = (
        f"no recording of {_text(query)}, and it cannot go live without `setup`\n\n"
        f"  {shown(cassette.file.path)} holds the write {_text(write)},\n"
        "  so the backend is no longer in the starting state, and a write must not happen twice.\n"
        f"  Pass a `setup` that resets the backend, or reset it yourself and record with {how_to.get().record_again}."
    )
    return Stop("miss", message, "the backend cannot be reset; pass setup=")


def drift(query: Query, entry: Entry, found: list[Difference], cassette: Cassette, edit: str) -> Stop:
    subject = "the snapshot at the start" if query is SNAPSHOT else _text(query)
    message = (
        f"the backend has drifted: {subject} is not as recorded\n\n"
        f"  In {_where(entry, cassette)}:\n{_rows(found, 'live')}\n"
        f"  Declare what may differ, make `setup` undo every write, or record again with {how_to.get().record_again}."
    )
    return Stop("drift", message, edit)


def held_answer(call: ToolCall, limit: str) -> Stop:
    message = (
        f"{limit} while polling {_text(call.query)} past its last recorded answer\n\n"
        f"  The real tool might have moved on. With a `setup`, record mode polls it further; else "
        f"record with {how_to.get().record_again}."
    )
    return Stop("miss", message, recordable=True)


def _needs_setup() -> str:
    return (
        "  It cannot be recorded as things stand: the cassette holds writes, and a write must not happen twice.\n"
        f"  Pass a `setup` that resets the backend, or reset it yourself and record with {how_to.get().record_again}."
    )


def _subject(query: Query) -> str:
    return "the snapshot" if query is SNAPSHOT else _text(query)


def _text(query: Query) -> str:
    return call_text(query.tool, without_variant(query.args), 80)


def _where(entry: Entry, cassette: Cassette) -> str:
    return f"{shown(cassette.file.path)} line {entry.number}"


def _rows(found: list[Difference], verb: str) -> str:
    return "\n".join(f"    {row}" for row in difference_rows(found, verb, _MOST_ROWS, 80))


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
    if len(texts) > _MOST_ROWS:
        texts = [f"{len(texts) - _MOST_ROWS} earlier writes", *texts[-_MOST_ROWS:]]
    return ", ".join(texts) or "no writes"
