"""Refuse a verdict that rests on nothing: on a state that nobody took, or on a path that names nothing."""

import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any

from replaybox._data.outcome import Outcome
from replaybox._errors import SandboxError
from replaybox._validation import suggestion
from replaybox._values.diff import MISSING, Path, fields_of
from replaybox.graders._matching import entries, find, title

negated: ContextVar[bool] = ContextVar("replaybox_negated", default=False)
"""Whether the running grader is inside `not_`, where its failure is a pass."""

_SIMILARITY_OF_A_TYPO = 0.7


def require_something_to_compare(outcome: Outcome, exempt: Sequence[Path]) -> None:
    """For a grader that passes if nothing differs outside the `exempt` paths."""
    if any(path in ((), ("*",)) for path in exempt):
        raise SandboxError("its paths cover the whole state, so it has nothing to check. Name the parts that may vary.")
    if not any(path[0] == "files" for path in exempt):  # An empty `trial.dir` is then a state too.
        _require_state(outcome)


def check_absence(outcome: Outcome, path: Path) -> None:
    """For a grader that has found nothing at `path`. An absent row is an answer, and a mistyped name is none."""
    if not negated.get():
        if any(call.effective.source in ("cassette", "live") for call in outcome.calls):
            _require_state(outcome)
        return
    _require_state(outcome)
    states = (outcome, outcome.initial)
    depth = next(n for n in range(len(path), -1, -1) if any(find(state, path[:n]) is not MISSING for state in states))
    if depth == len(path):
        return
    key, parents = str(path[depth]), [find(state, path[:depth]) for state in states]
    known = list(dict.fromkeys(str(name) for parent in parents for name in entries(parent) or ()))
    # Ids resemble each other, so only a name without digits is taken for a misspelling of its neighbour.
    is_misspelt = not any(map(str.isdigit, key)) and get_close_matches(key, known, 1, _SIMILARITY_OF_A_TYPO)
    is_mistyped = is_misspelt or _is_mistyped_id(key, known, outcome)
    if not depth or is_mistyped or not any(_could_hold(parent, key) for parent in parents):
        raise SandboxError(
            f"{title(path[:depth])} has no {key!r} before or after the trial, so not_ has nothing to check. "
            + suggestion(key, known)
        )


def _is_mistyped_id(key: str, known: Sequence[str], outcome: Outcome) -> bool:
    """An id that the trial shows nowhere, and that is one of the prompt's but for a slip of the fingers.

    One changed digit is no such slip: it may be the id that the next row would get.
    """
    words = set(re.findall(r"[\w-]+", str(outcome._task.prompt)))
    named = [each for each in known if each in words]
    has_slip = any(
        sorted(each.casefold()) == sorted(key.casefold()) or (len(each) != len(key) and len(each) > 2)
        for each in get_close_matches(key, named, cutoff=_SIMILARITY_OF_A_TYPO)
    )
    if not has_slip or key in words:
        return False
    shown = repr([outcome._task.metadata, dict(outcome), dict(outcome.initial), [call.args for call in outcome.calls]])
    return key not in re.findall(r"[\w-]+", shown)


def check_missing_key(outcome: Outcome, error: KeyError) -> None:
    """For a user's grader that raised this. Under `not_`, a key that the state has nowhere is a mistake."""
    if negated.get() and error.args and not any(error.args[0] in _keys(each) for each in (outcome, outcome.initial)):
        raise SandboxError(f"the state has no key {error} anywhere, so not_ has nothing to check. Read it with `get`.")


def _require_state(outcome: Outcome) -> None:
    task, ends = outcome._task, (outcome._initial, outcome._final)
    is_declared = task.state is not None or task.files is not None or outcome._final.database is not None
    if not (is_declared or any(end.snapshot or end.missing or end.local.values or end.files for end in ends)):
        raise SandboxError(
            "there is no state to check. Give the suite a `snapshot`, or the task a `state`, `files` or `database`."
        )


def _could_hold(parent: Any, key: str) -> bool:
    if isinstance(parent, list | tuple):
        return key.removeprefix("-").isdecimal()
    return parent is None or (entries(parent) is not None and fields_of(parent) is None)


def _keys(value: Any) -> Iterator[Any]:
    held = entries(value) or {}
    yield from held
    for item in value if isinstance(value, list | tuple) else held.values():
        yield from _keys(item)
