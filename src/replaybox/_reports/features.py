"""Break a trial into things that it did, which can be counted across trials. `divergence` does the counting."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import Literal, NamedTuple

from replaybox._cassette.rules import Query, Rules
from replaybox._data.transcript import Call, brief, call_text
from replaybox._reports.terminal import clip
from replaybox._runs.records import TrialRecord
from replaybox._values import Json, canonical

Aspect = Literal["called", "times", "argument", "answer", "order", "call", "step", "ignored", "ending"]

_MOST_LEAVES = 300
_MOST_ORDERED_TOOLS = 20
_PROSE_WORDS = 4


class Feature(NamedTuple):
    """Features that differ only in `value` are alternatives: they share a slot."""

    aspect: Aspect
    tool: str
    part: str = ""
    value: Hashable = None


class Sighting(NamedTuple):
    """A feature's first appearance in a trial."""

    position: int
    write: bool
    data: Json = None


def matched_call(call: Call, ignored: Mapping[str, Sequence[str]]) -> Query:
    """The call with its ignored arguments set apart."""
    return Query(call.tool, call.encoded_args, Rules(ignore=tuple(ignored.get(call.tool, ()))))


def features_of(trial: TrialRecord, *, with_answers: bool) -> dict[Feature, Sighting]:
    found: dict[Feature, Sighting] = {}
    note = found.setdefault
    times: Counter[str] = Counter()
    firsts: dict[str, Sighting] = {}
    calls = trial.calls
    for at, call in enumerate(calls):
        tool, write, query = call.tool, call.write, matched_call(call, trial.ignored)
        times[tool] += 1
        here = Sighting(at, write)
        if times[tool] == 1:
            firsts[tool] = note(Feature("called", tool), here)
        else:
            note(Feature("times", tool, "", times[tool]), here)
        for path, value in _leaves(query.matched):
            note(Feature("argument", tool, path, canonical(value)), Sighting(at, write, value))
        for path, value in query.free.items():
            note(Feature("ignored", tool, path, canonical(value)), Sighting(at, write, value))
        whole = Sighting(at, write, [tool, query.matched])
        note(Feature("call", tool, "", query.identity), whole)
        note(Feature("step", "", str(at + 1), query.identity), whole)
        for part, answer in call.answer.data().items() if with_answers and call.answer else ():
            for path, value in [("error", answer)] if part == "error" else _leaves(answer):
                note(Feature("answer", tool, path, canonical(value)), Sighting(at, write, value))
    for (earlier, first), (later, second) in combinations(islice(firsts.items(), _MOST_ORDERED_TOOLS), 2):
        if first.write or second.write:
            note(Feature("order", earlier, later), Sighting(first.position, True))
    ending = trial.output if trial.finished else trial.cause
    part = "output" if trial.finished else "cause"
    note(Feature("ending", "", part, canonical(ending)), Sighting(len(calls), False, ending))
    return found


def is_prose(data: Json) -> bool:
    if isinstance(data, dict | list):
        return any(map(is_prose, data.values() if isinstance(data, dict) else data))
    return isinstance(data, str) and len(data.split(maxsplit=_PROSE_WORDS)) >= _PROSE_WORDS


def phrase(feature: Feature, data: Json) -> str:
    """What follows "3 of 3 failures"."""
    aspect, tool, part, value = feature
    match aspect:
        case "called":
            return f"called {tool}"
        case "times":
            return f"called {tool} at least {'twice' if value == 2 else f'{value} times'}"
        case "argument" | "ignored":
            return f"called {tool} with {part}={brief(data)}"
        case "answer":
            return f"got {part}{'=' * bool(part)}{brief(data)} from {tool}"
        case "order":
            return f"called {tool} before {part}"
        case "call":
            return f"called {clip(call_text(data[0], data[1], 60), 200)}"
        case "step":
            return f"made {clip(call_text(data[0], data[1], 60), 200)} as call {part}"
        case "ending":
            return f"answered {brief(data)}" if part == "output" else f"ended in {data}"


def _leaves(data: Json) -> Iterator[tuple[str, Json]]:
    return islice(_walk(data, ""), _MOST_LEAVES)


def _walk(data: Json, path: str) -> Iterator[tuple[str, Json]]:
    if isinstance(data, list) and data:
        for position, item in enumerate(data):
            yield from _walk(item, f"{path}[{position}]")
    elif isinstance(data, dict) and (names := [name for name in data if name[:1] != "$" or name[:2] == "$$"]):
        for name in names:
            yield from _walk(data[name], f"{path}{'.' * bool(path)}{name.removeprefix('$')}")
    elif path or data != {}:
        yield path, data
