"""Find where a flaky task's failing trials part from its passing ones.

Each thing that a trial did (see `features`) is scored by how cleanly it splits the two groups, and the earliest of
the best wins. What varies even among trials with the same verdict, as free wording does, is marked down. Scores only
choose what to say: the counts that are said are exact, and leave out unresolved trials.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from replaybox._cassette.lines import to_json
from replaybox._data.transcript import brief
from replaybox._reports.features import Aspect, Feature, Sighting, features_of, is_prose, matched_call, phrase
from replaybox._reports.numbers import count
from replaybox._runs.records import TrialRecord

# Among equal scores at one position, the earlier aspect here is the plainer thing to say.
_WEIGHTS: dict[Aspect, float] = {
    "called": 1,
    "times": 1,
    "argument": 1,
    "answer": 1,
    "order": 0.95,
    "call": 0.9,
    "step": 0.5,
    "ignored": 0.22,
    "ending": 0.2,
}
_RANKS = {aspect: rank for rank, aspect in enumerate(_WEIGHTS)}
_PROSE_WEIGHT = 0.8
_LEAST_AGREEMENT = 0.1
_LEAST_GAP = 0.25
_MOST_FINDINGS = 3
_MOST_ALTERNATIVES = 3


class _Group:
    """The trials with one verdict. Those that did just the same are analysed once."""

    def __init__(self, trials: Iterable[TrialRecord], *, with_answers: bool) -> None:
        self.seen: dict[Feature, Sighting] = {}
        self.counts: Counter[Feature] = Counter()
        self.kinds: list[tuple[dict[Feature, Sighting], int]] = []
        alike: dict[bytes, tuple[TrialRecord, int]] = {}
        for trial in trials:
            calls = trial.calls if with_answers else [(call.tool, call.encoded_args) for call in trial.calls]
            key = to_json([calls, trial.finished, trial.output, trial.cause])
            first, amount = alike.get(key, (trial, 0))
            alike[key] = first, amount + 1
        self.size = sum(amount for _, amount in alike.values())
        fillings: defaultdict[Hashable, Counter[frozenset[Hashable]]] = defaultdict(Counter)
        for trial, amount in alike.values():
            features = features_of(trial, with_answers=with_answers)
            self.kinds.append((features, amount))
            slots = defaultdict(list)
            for feature, sighting in features.items():
                self.counts[feature] += amount
                if sighting.position < self.seen.setdefault(feature, sighting).position:
                    self.seen[feature] = sighting
                slots[feature[:3]].append(feature.value)
            for slot, values in slots.items():
                fillings[slot][frozenset(values)] += amount
        self._commonest = {slot: max(self.size - each.total(), *each.values()) for slot, each in fillings.items()}

    def agreement(self, trials: int) -> float:
        """From 0, when so many trials are each on their own, to 1 when they are the whole group."""
        return (trials - 1) / (self.size - 1) if self.size > 1 else 0

    def agreement_on_slot(self, feature: Feature) -> float:
        return self.agreement(self._commonest.get(feature[:3], self.size))


class _Candidate(NamedTuple):
    score: float
    feature: Feature
    sighting: Sighting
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
    failures, passes = (_Group(by_verdict[verdict], with_answers=live) for verdict in ("failed", "passed"))
    ranked = sorted(_candidates(failures, passes), key=_rank)
    if not ranked:
        failed, passed = count(failures.size, "failure"), _passes(passes.size)
        decided = by_verdict["failed"] + by_verdict["passed"]
        if len({tuple(matched_call(call, trial.ignored).identity for call in trial.calls) for trial in decided}) == 1:
            return [f"the {failed} made the same calls as the {passed}, so look at the answers and the graders"]
        return [f"no one call or argument tells the {failed} from the {passed}"]
    return [_sentence(each, failures, passes) for each in _choose(ranked, failures, passes)]


def _candidates(failures: _Group, passes: _Group) -> Iterable[_Candidate]:
    for own, other in ((failures, passes), (passes, failures)):
        for feature, amount in own.counts.items():
            gap = amount / own.size - other.counts[feature] / other.size
            if gap <= 0 or (gap < _LEAST_GAP and (other.counts[feature] or feature.aspect not in ("called", "times"))):
                continue
            sighting = own.seen[feature]
            agreement = max(own.agreement(amount), other.agreement_on_slot(feature))
            if feature.aspect == "called" or own.size == other.size == 1:
                agreement = 1
            prose = is_prose(sighting.data)
            if agreement or not (prose or feature.aspect in ("step", "ignored", "ending")):
                weight = _WEIGHTS[feature.aspect] * max(agreement, _LEAST_AGREEMENT) * (_PROSE_WEIGHT if prose else 1)
                yield _Candidate(round(gap * weight, 9), feature, sighting, own is failures)


def _rank(candidate: _Candidate) -> tuple[float, int, bool, bool, int]:
    aspect = candidate.feature.aspect
    position = candidate.sighting.position
    return -candidate.score, position, aspect == "answer", not candidate.of_failures, _RANKS[aspect]


def _choose(ranked: list[_Candidate], failures: _Group, passes: _Group) -> list[_Candidate]:
    best = ranked[0]
    chosen = [best]
    plain = [each for each in ranked[1:] if each.feature.aspect in ("called", "times", "argument")]
    if not best.sighting.write:
        chosen += [each for each in plain if each.sighting.write and each.score >= best.score * 0.75][:1]
    rest = [features for features, _ in failures.kinds if not any(_marks(each, features) for each in chosen)]
    for candidate in plain:
        if not rest or len(chosen) == _MOST_FINDINGS:
            break
        passes_agree = passes.counts[candidate.feature] == (0 if candidate.of_failures else passes.size)
        if passes_agree and passes.agreement_on_slot(candidate.feature) == (passes.size > 1):
            left = [features for features in rest if not _marks(candidate, features)]
            chosen += [candidate] * (len(left) < len(rest))
            rest = left
    return chosen


def _marks(candidate: _Candidate, features: dict[Feature, Sighting]) -> bool:
    """Whether a trial is on the failures' side of this difference."""
    return (candidate.feature in features) == candidate.of_failures


def _sentence(candidate: _Candidate, failures: _Group, passes: _Group) -> str:
    feature = candidate.feature
    did = phrase(feature, candidate.sighting.data)
    sentence = (
        f"{failures.counts[feature]:,} of {count(failures.size, 'failure')} {did}; "
        f"{passes.counts[feature]:,} of {_passes(passes.size)} did"
    )
    if candidate.of_failures or feature.aspect != "argument":
        return sentence
    used = [
        brief(sighting.data, 40)
        for other, sighting in failures.seen.items()
        if other[:3] == feature[:3] and not passes.counts[other]
    ]
    more = ", ..." * (len(used) > _MOST_ALTERNATIVES)
    return f"{sentence} (failures used {', '.join(used[:_MOST_ALTERNATIVES])}{more})" if used else sentence


def _passes(amount: int) -> str:
    return f"{amount:,} pass{'' if amount == 1 else 'es'}"
