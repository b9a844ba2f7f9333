"""Graders of the state that a trial left behind."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

from replaybox._data.outcome import Outcome
from replaybox._errors import SandboxError
from replaybox._validation import as_tuple
from replaybox._values import canonical, describe
from replaybox._values.diff import MISSING, Path
from replaybox._values.walk import is_named, leaves
from replaybox.graders._matching import Where, entries, find, mismatches, number, parse_path, rest_of_pattern, title
from replaybox.graders._patterns import CallSpec, parse_calls, rules_of
from replaybox.graders._vacuity import check_absence, require_something_to_compare
from replaybox.graders._wording import Check, Verdict, named, shown, spelled, verdict

type _Difference = tuple[Path, Any, Any]


def equals(path: Where, value: Any) -> Check:
    """The state holds exactly `value` at `path`."""
    keys = parse_path(path)

    @named(f"equals({title(keys)}, {spelled(value)})")
    def grade(outcome: Outcome) -> Verdict:
        return _against_state(outcome, mismatches(value, _find(outcome, keys), keys))

    return grade


def subset(expected: Mapping[Any, Any], path: Where = "") -> Check:
    """The state, or its part at `path`, holds `expected`. Mappings may have further keys; lists match item by item."""
    keys = parse_path(path)
    if not isinstance(expected, Mapping) or not expected:
        raise SandboxError(f"subset() takes a mapping of what the state must hold, not {shown(expected)}.")

    @named(f"subset({spelled(expected)}{f', {title(keys)}' if keys else ''})")
    def grade(outcome: Outcome) -> Verdict:
        return _against_state(outcome, mismatches(expected, _find(outcome, keys), keys, partly=True))

    return grade


def close_to(
    path: Where, value: float | Decimal | str, tolerance: float | Decimal | str = 0, *, relative: float = 0
) -> Check:
    """The number at `path` is within `tolerance` of `value`, or within the share `relative` of it."""
    keys = parse_path(path)
    target, absolute, share = amounts = [_amount(given) for given in (value, tolerance, relative)]
    if target is None or absolute is None or share is None:
        raise SandboxError(
            f"close_to() takes finite numbers, not {(value, tolerance, relative)[amounts.index(None)]!r}."
        )
    if absolute < 0 or share < 0:
        raise SandboxError("close_to() takes no negative tolerance.")
    allowed = max(absolute, share * abs(target))

    @named(f"close_to({title(keys)}, {target} +/- {allowed})")
    def grade(outcome: Outcome) -> Verdict:
        found = _find(outcome, keys)
        if (amount := _amount(found)) is not None and abs(amount - target) <= allowed:
            return True, ""
        return False, f"{title(keys)}: expected {target} +/- {allowed}, found {_seen(outcome, keys, found)}"

    return grade


def _amount(value: Any) -> Decimal | None:
    """A finite number, also from text: backends often keep money that way."""
    try:
        amount = Decimal(value) if isinstance(value, str) else number(value)
    except InvalidOperation:
        return None
    return amount if amount is not None and amount.is_finite() else None


def only_changed(*paths: Where) -> Check:
    """Nothing changed outside these paths, in which `*` matches within one key. Files are under `files`."""
    allowed = [parse_path(path) for path in paths]

    @named(f"only_changed({', '.join(map(title, allowed))})")
    def grade(outcome: Outcome) -> Verdict:
        require_something_to_compare(outcome, allowed)
        changes = _outside(allowed, outcome._differences())
        return verdict([f"{title(at)}: expected to stay {shown(was)}, found {shown(now)}" for at, was, now in changes])

    return grade


def no_duplicates(path: Where, by: str | Sequence[str] = ()) -> Check:
    """No two items of the list or mapping at `path` are equal, or agree in all the fields named in `by`."""
    keys = parse_path(path)
    fields = {field: parse_path(field) for field in as_tuple(by)}

    @named(f"no_duplicates({title(keys)}{', by ' if fields else ''}{', '.join(fields)})")
    def grade(outcome: Outcome) -> Verdict:
        found = _find(outcome, keys)
        items = list(found.values()) if isinstance(found, Mapping) else found
        if not isinstance(items, list | tuple):
            return False, f"{title(keys)}: expected a list or a mapping, found {shown(found)}"
        if fields:
            items = [{name: find(item, field) for name, field in fields.items()} for item in items]
            if absent := [name for name in fields if any(item[name] is MISSING for item in items)]:
                return False, f"{title(keys)}: expected every item to have {absent[0]}, found one without"
        identities = [canonical(describe(item)) for item in items]
        examples = dict(zip(identities, items, strict=True))
        repeated = [(examples[identity], times) for identity, times in Counter(identities).items() if times > 1]
        return verdict([f"{title(keys)}: expected {shown(item)} once, found it {n} times" for item, n in repeated])

    return grade


def same_state_as(calls: Sequence[CallSpec], ignore: str | Sequence[Where] = ()) -> Check:
    """The state is the one that these reference calls leave, by any route. `ignore` names paths that may differ."""
    reference = parse_calls("same_state_as", [calls])
    free = [parse_path(path) for path in as_tuple(ignore)]

    @named(f"same_state_as({', '.join(map(str, reference))})")
    def grade(outcome: Outcome) -> Verdict:
        require_something_to_compare(outcome, free)
        expected = outcome.state_after([(call.tool, dict(call.arguments)) for call in reference])
        found = outcome._differences(expected)
        is_generated = _generated_values(outcome, expected)
        theirs, ours = _ignored_values(expected), _ignored_values(outcome)
        faults = [
            f"{title(path)}: expected {shown(want)}, found {shown(got)}"
            for path, want, got in _outside(free, found)
            if not (is_generated(path, want) and is_generated(path, got))
            and not any(want in values and got in ours.get(argument, ()) for argument, values in theirs.items())
        ]
        return verdict(faults)

    return grade


def _generated_values(outcome: Outcome, expected: Outcome) -> Callable[[Path, Any], bool]:
    """A test for new ids and timestamps, which no second route could repeat. An id that was there before must agree."""
    rules = (rules_of(each, call.tool) for each in (outcome, expected) for call in each.writes)
    volatile = set(outcome._volatile).union(*(each.volatile for each in rules))

    def scalars(value: Any) -> set[Any]:
        return {leaf for _, leaf, _ in leaves(describe(value))}

    existing = cache(lambda: scalars(dict(outcome.initial)))
    return lambda path, value: (
        value is not MISSING and is_named(tuple(map(str, path)), volatile) and not scalars(value) <= existing()
    )


def _ignored_values(outcome: Outcome) -> dict[tuple[str, str], list[Any]]:
    """The text that writes passed for each (tool, ignored argument). Where the state echoes it, it is as free."""
    values = defaultdict(list)
    for call in outcome.writes:
        for argument in rules_of(outcome, call.tool).ignore:
            if isinstance(value := find(call.args, parse_path(argument)), str):
                values[call.tool, argument].append(value)
    return values


def _find(outcome: Outcome, path: Path) -> Any:
    if (found := find(outcome, path)) is MISSING:
        check_absence(outcome, path)
    return found


def _against_state(outcome: Outcome, disagreements: Iterable[_Difference]) -> Verdict:
    found = list(disagreements)
    for path, _, got in found:
        if got is MISSING:
            check_absence(outcome, path)
    return verdict([f"{title(at)}: expected {shown(want)}, found {_seen(outcome, at, got)}" for at, want, got in found])


def _seen(outcome: Outcome, path: Path, found: Any) -> str:
    """What was found. A path that leads past the last of some rows has probably named one by its id."""
    if found is MISSING:
        for depth in range(1, len(path)):
            if find(outcome, path[: depth + 1]) is MISSING:
                if _is_listed_by_position(outcome, path[:depth]) and str(path[depth]).isdecimal():
                    return f"{shown(found)} (the rows of {title(path[:depth])} go by position, from 0)"
                break
    return shown(found)


def _is_listed_by_position(outcome: Outcome, path: Path) -> bool:
    # A PostgreSQL table is asked for its key first, since it may be too large to read whole.
    if outcome._rows_by_key(title(path)) is not None:
        return False
    rows = find(outcome, path)
    return isinstance(rows, list) and bool(rows) and all(isinstance(row, Mapping) for row in rows)


def _outside(patterns: Sequence[Path], changes: Iterable[_Difference]) -> Iterator[_Difference]:
    """The changes that no pattern covers."""
    for path, before, after in changes:
        rests = [rest_of_pattern(pattern, path) for pattern in patterns]
        if () in rests:
            continue
        # A table that appears with its first row has changed in that row alone.
        if any(rests) and before is MISSING and after and (isinstance(after, list) or entries(after)):
            parts = enumerate(after) if isinstance(after, list) else (entries(after) or {}).items()
            yield from _outside(patterns, (((*path, key), MISSING, part) for key, part in parts))
        else:
            yield path, before, after
