"""Find where a flaky task's failing trials part from its passing ones.

Each thing that a trial did is a `Feature`. It is scored by how cleanly it splits the two groups, and the earliest of
the best wins. What varies even among trials with the same verdict, as free wording does, is marked down. Scores only
choose what to say: the counts that are said are exact, and leave out unresolved trials.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import Any, Literal, NamedTuple

from replaybox._cassette.lines import to_json
from replaybox._cassette.rules import Query, Rules
from replaybox._data.transcript import Call, brief, call_text
from replaybox._listing import clip
from replaybox._reports.numbers import count
from replaybox._runs.records import TrialRecord
from replaybox._values import Json, canonical, describe
from replaybox._values.diff import MISSING, Path, differences, dotted

type _StateAspect = Literal["changed", "left", "changes"]
type _Aspect = (
    Literal["called", "times", "argument", "answer", "order", "call", "step", "ignored", "ending"] | _StateAspect
)

_URL = re.compile(r"https?://(?P<host>\[.*?\]|[^:/]*)[^/]*(?P<path>.*)")
_MOST_LEAVES = 300
_MOST_ORDERED_TOOLS = 20
_PROSE_WORDS = 4
# Among equal scores at one position, the earlier aspect here is the plainer thing to say.
_WEIGHTS: dict[_Aspect, float] = {
    "called": 1,
    "times": 1,
    "argument": 1,
    "answer": 1,
    "changed": 1,
    "left": 1,
    "changes": 0.95,
    "order": 0.95,
    "call": 0.9,
    "step": 0.5,
    "ignored": 0.22,
    "ending": 0.2,
}
_RANKS = {aspect: rank for rank, aspect in enumerate(_WEIGHTS)}
_STATE_ASPECTS = ("changed", "left", "changes")
_PROSE_WEIGHT = 0.8
_LEAST_AGREEMENT = 0.1
_LEAST_GAP = 0.25
_MOST_FINDINGS = 3
_MOST_ALTERNATIVES = 3
_MOST_VALUES = 300


class _Feature(NamedTuple):
    """One thing that a trial did, which can be counted across trials."""

    aspect: _Aspect
    tool: str
    part: str = ""
    value: Hashable = None

    @property
    def slot(self) -> tuple[_Aspect, str, str]:
        """Features that differ only in `value` are alternatives to each other, and share a slot."""
        return self.aspect, self.tool, self.part


class _Sighting(NamedTuple):
    """A feature's first appearance in a trial."""

    position: int
    write: bool
    data: Json = None
    path: str = ""
    """Of an HTTP request whose tool's name has only the method and the host."""


def matched_call(call: Call, ignored: Mapping[str, Sequence[str]]) -> Query:
    """The call with its ignored arguments set apart."""
    return Query(call.tool, call.encoded_args, Rules(ignore=tuple(ignored.get(call.tool, ()))))


def _features_of(trial: TrialRecord, *, with_answers: bool) -> dict[_Feature, _Sighting]:
    found: dict[_Feature, _Sighting] = {}
    note = found.setdefault
    times: Counter[str] = Counter()
    firsts: dict[str, _Sighting] = {}
    calls = trial.calls
    for at, call in enumerate(calls):
        tool, write, query = call.tool, call.write, matched_call(call, trial.ignored)
        times[tool] += 1
        here = _Sighting(at, write, path=_unnamed_path(call))
        if times[tool] == 1:
            firsts[tool] = note(_Feature("called", tool), here)
        else:
            note(_Feature("times", tool, "", times[tool]), _Sighting(at, write))
        for path, value in _leaves(query.matched):
            note(_Feature("argument", tool, path, canonical(value)), here._replace(data=value))
        for path, value in query.free.items():
            note(_Feature("ignored", tool, path, canonical(value)), _Sighting(at, write, value))
        whole = _Sighting(at, write, [tool, query.matched])
        note(_Feature("call", tool, "", query.identity), whole)
        note(_Feature("step", "", str(at + 1), query.identity), whole)
        if with_answers and call.answer:
            for part, answer in call.answer.data().items():
                leaves = [("error", answer)] if part == "error" else _leaves(answer)
                for path, value in leaves:
                    note(_Feature("answer", tool, path, canonical(value)), here._replace(data=value))
    for (earlier, first), (later, second) in combinations(islice(firsts.items(), _MOST_ORDERED_TOOLS), 2):
        if first.write or second.write:
            note(_Feature("order", earlier, later), _Sighting(first.position, True))
    times.clear()
    for change in _state_changes(trial):
        if change.kind:
            times[change.kind] += 1
            note(_Feature("changed", "", change.kind), _Sighting(len(calls), False))
        if change.value is not MISSING:
            note(
                _Feature("left", "", change.place, canonical(change.value)), _Sighting(len(calls), False, change.value)
            )
    for kind, amount in times.items():
        note(_Feature("changes", "", kind, amount), _Sighting(len(calls), False))
    ending = trial.output if trial.finished else trial.cause
    part = "output" if trial.finished else "cause"
    note(_Feature("ending", "", part, canonical(ending)), _Sighting(len(calls), False, ending))
    return found


def _unnamed_path(call: Call) -> str:
    method, url = call.encoded_args.get("method"), call.encoded_args.get("url")
    found = _URL.match(url) if isinstance(url, str) else None
    return found["path"] if found and call.tool == f"{method} {found['host']}" else ""


def _is_prose(data: Json) -> bool:
    if isinstance(data, dict | list):
        return any(map(_is_prose, data.values() if isinstance(data, dict) else data))
    return isinstance(data, str) and len(data.split(maxsplit=_PROSE_WORDS)) >= _PROSE_WORDS


def _phrase(feature: _Feature, data: Json) -> str:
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
            return f"got {part}={brief(data)} from {tool}" if part else f"got {brief(data)} from {tool}"
        case "order":
            return f"called {tool} before {part}"
        case "call":
            return f"called {clip(call_text(data[0], data[1], 60), 200)}"
        case "step":
            return f"made {clip(call_text(data[0], data[1], 60), 200)} as call {part}"
        case "changed":
            return part
        case "left":
            return f"left {part}={brief(data)}"
        case "changes":
            return f"{part} exactly {'once' if value == 1 else f'{value:,} times'}"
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
            field = name.removeprefix("$")
            yield from _walk(data[name], f"{path}.{field}" if path else field)
    elif path or data != {}:
        yield path, data


class _VerdictGroup:
    """The trials with one verdict. Trials that did exactly the same are analysed once."""

    def __init__(self, trials: Iterable[TrialRecord], *, with_answers: bool) -> None:
        self.seen: dict[_Feature, _Sighting] = {}
        self.counts: Counter[_Feature] = Counter()
        self.variants: list[dict[_Feature, _Sighting]] = []
        alike: dict[bytes, tuple[TrialRecord, int]] = {}
        for trial in trials:
            calls = trial.calls if with_answers else [(call.tool, call.encoded_args) for call in trial.calls]
            key = to_json([calls, trial.finished, trial.output, trial.cause])
            first, amount = alike.get(key, (trial, 0))
            alike[key] = first, amount + 1
        self.size = sum(amount for _, amount in alike.values())
        fillings: defaultdict[Hashable, Counter[frozenset[Hashable]]] = defaultdict(Counter)
        for trial, amount in alike.values():
            features = _features_of(trial, with_answers=with_answers)
            self.variants.append(features)
            slots = defaultdict(list)
            for feature, sighting in features.items():
                self.counts[feature] += amount
                if sighting.position < self.seen.setdefault(feature, sighting).position:
                    self.seen[feature] = sighting
                slots[feature.slot].append(feature.value)
            for slot, values in slots.items():
                fillings[slot][frozenset(values)] += amount
        self._commonest = {slot: max(self.size - each.total(), *each.values()) for slot, each in fillings.items()}

    def agreement(self, trials: int) -> float:
        """How much of the group this many trials are: 0 for a single trial, and 1 for all of them."""
        return (trials - 1) / (self.size - 1) if self.size > 1 else 0

    def agreement_on_slot(self, feature: _Feature) -> float:
        return self.agreement(self._commonest.get(feature.slot, self.size))


class _Candidate(NamedTuple):
    """A feature that may be worth reporting, and how cleanly it splits the failures from the passes."""

    score: float
    feature: _Feature
    sighting: _Sighting
    of_failures: bool
    """Whether it is failures that did this, rather than left it undone."""


def divergence(trials: Iterable[TrialRecord], *, live: bool = False) -> list[str]:
    """Sentences on where one task's failures part from its passes, or none if it lacks either.

    After the first difference come the first in a write, and differences of the failures not yet accounted for.
    Answers are compared only if the run was `live`: in replay they follow from the calls.
    """
    by_verdict = defaultdict(list)
    for trial in trials:
        by_verdict[trial.verdict].append(trial)
    if not (by_verdict["failed"] and by_verdict["passed"]):
        return []
    failures, passes = (_VerdictGroup(by_verdict[verdict], with_answers=live) for verdict in ("failed", "passed"))
    ranked = sorted(_candidates(failures, passes), key=_rank)
    if not ranked:
        failed, passed = count(failures.size, "failure"), count(passes.size, "pass")
        decided = by_verdict["failed"] + by_verdict["passed"]
        if len({tuple(matched_call(call, trial.ignored).identity for call in trial.calls) for trial in decided}) == 1:
            return [f"the {failed} made the same calls as the {passed}, so look at the answers and the graders"]
        return [f"no one call or argument tells the {failed} from the {passed}"]
    return [_sentence(each, failures, passes) for each in _choose(ranked, failures, passes)]


def _candidates(failures: _VerdictGroup, passes: _VerdictGroup) -> Iterable[_Candidate]:
    for own, other in ((failures, passes), (passes, failures)):
        for feature, amount in own.counts.items():
            gap = amount / own.size - other.counts[feature] / other.size
            if gap <= 0 or (gap < _LEAST_GAP and (other.counts[feature] or feature.aspect not in ("called", "times"))):
                continue
            sighting = own.seen[feature]
            agreement = max(own.agreement(amount), other.agreement_on_slot(feature))
            if feature.aspect in ("called", "changed") or own.size == other.size == 1:
                agreement = 1
            prose = _is_prose(sighting.data)
            if agreement or not (prose or feature.aspect in ("step", "ignored", "ending")):
                weight = _WEIGHTS[feature.aspect] * max(agreement, _LEAST_AGREEMENT) * (_PROSE_WEIGHT if prose else 1)
                yield _Candidate(round(gap * weight, 9), feature, sighting, own is failures)


def _rank(candidate: _Candidate) -> tuple[float, int, bool, bool, int]:
    aspect = candidate.feature.aspect
    position = candidate.sighting.position
    return -candidate.score, position, aspect == "answer", not candidate.of_failures, _RANKS[aspect]


def _choose(ranked: list[_Candidate], failures: _VerdictGroup, passes: _VerdictGroup) -> list[_Candidate]:
    best = ranked[0]
    chosen = [best]
    if best.feature.aspect not in _STATE_ASPECTS:
        of_state = [each for each in ranked if each.feature.aspect in _STATE_ASPECTS and each.score >= best.score / 2]
        chosen += of_state[:1]
    plain = [each for each in ranked[1:] if each.feature.aspect in ("called", "times", "argument")]
    if not best.sighting.write and best.feature.aspect not in _STATE_ASPECTS:
        chosen += [each for each in plain if each.sighting.write and each.score >= best.score * 0.75][:1]
    rest = [
        features for features in failures.variants if not any(_sides_with_failures(each, features) for each in chosen)
    ]
    for candidate in plain:
        if not rest or len(chosen) == _MOST_FINDINGS:
            break
        passes_agree = passes.counts[candidate.feature] == (0 if candidate.of_failures else passes.size)
        if passes_agree and passes.agreement_on_slot(candidate.feature) == (passes.size > 1):
            left = [features for features in rest if not _sides_with_failures(candidate, features)]
            if len(left) < len(rest):
                chosen.append(candidate)
            rest = left
    return chosen


def _sides_with_failures(candidate: _Candidate, features: dict[_Feature, _Sighting]) -> bool:
    """Whether a trial is on the failures' side of this difference."""
    return (candidate.feature in features) == candidate.of_failures


def _sentence(candidate: _Candidate, failures: _VerdictGroup, passes: _VerdictGroup) -> str:
    feature = candidate.feature
    paths = {each[feature].path for each in (*failures.variants, *passes.variants) if feature in each}
    path = paths.pop() if len(paths) == 1 and feature.part != "url" else ""
    did = _phrase(feature._replace(tool=feature.tool + clip(path, 80)), candidate.sighting.data)
    sentence = (
        f"{failures.counts[feature]:,} of {count(failures.size, 'failure')} {did}; "
        f"{passes.counts[feature]:,} of {count(passes.size, 'pass')} did"
    )
    if candidate.of_failures or feature.aspect not in ("argument", "left"):
        return sentence
    used = [
        brief(sighting.data, 40)
        for other, sighting in failures.seen.items()
        if other.slot == feature.slot and not passes.counts[other]
    ]
    verb = "left" if feature.aspect == "left" else "used"
    more = ", ..." if len(used) > _MOST_ALTERNATIVES else ""
    return f"{sentence} (failures {verb} {', '.join(used[:_MOST_ALTERNATIVES])}{more})" if used else sentence


class _StateChange(NamedTuple):
    """One changed value, or one row or table that came or went."""

    kind: str
    """What happened, in words that name no single row: "changed orders.*.status"."""
    place: str = ""
    value: Any = MISSING
    """What is now at the place, as it is stored."""


def _state_changes(trial: TrialRecord) -> Iterator[_StateChange]:
    """No two trials word their SQL alike, so it is what the statements did that tells failures from passes."""
    for number, (path, before, after) in enumerate(_differences(trial)):
        table, is_value_told = path[0], number < _MOST_VALUES
        if len(path) == 1:
            yield _StateChange(f"{'dropped' if after is MISSING else 'created'} the table {table}")
        elif len(path) > 2 and not (isinstance(path[2], int) and MISSING in (before, after)):
            value = describe(after) if is_value_told and after is not MISSING else MISSING
            yield _StateChange(f"changed {table}.*.{path[2]}", dotted(path), value)
        elif after is MISSING:
            yield _StateChange(f"deleted a row of {table}")
        else:
            yield _StateChange(f"added a row to {table}")
            # A new row's key is often generated, so its values are told without it.
            for column, value in after.items() if is_value_told and isinstance(after, dict) else ():
                yield _StateChange("", f"a new row of {table} with {column}", describe(value))


def _differences(trial: TrialRecord) -> Iterator[tuple[Path, Any, Any]]:
    if trial.final.database and (database := trial.final.restore().database) is not None:
        yield from database.at_start().differences(database)
    if trial.initial.local != trial.final.local:  # The tables of SQLite files are kept with `trial.state`.
        before, after = (state.restore().local.values for state in (trial.initial, trial.final))
        for name in {**before, **after}:
            sides = before.get(name, []), after.get(name, [])
            if all(isinstance(side, list) and all(isinstance(row, dict) for row in islice(side, 1)) for side in sides):
                yield from differences(*sides, (name,))
