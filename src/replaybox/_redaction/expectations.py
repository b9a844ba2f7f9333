"""Match a call to its recording when this machine does not know a secret as the recording machine did.

A recording shows where in a call's arguments each secret goes. If this machine lacks the environment variable, the
agent puts nothing there, or a dummy; and a secret that the recording found in an answer is, on replay, never seen.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations

from replaybox._redaction.placeholders import MARK, PLACEHOLDER, variable_of
from replaybox._redaction.vault import Vault
from replaybox._values import Json, canonical

type Path = tuple[str | int, ...]
type _Choose = Callable[[_Slot, Json], str | None]

_MOST_DOUBTS = 4
_LEAD_IN = re.compile(r"(?:[^\W_]{1,16}\W{0,4}|\W{1,4})$")
_NO_VALUE = "dummy|fake|placeholder|missing|unset|not.?set|none|null|undefined|unused|empty|mock|stub|no.?key|offline"
_DUMMY = re.compile(rf"(?i)^$|(?<![a-z])(?:{_NO_VALUE})(?![a-z])")
# A model may well try these as a password, but nobody guesses at an API key.
_DUMMY_KEY = re.compile(r"(?i)(?<![a-z])(?:test|testing|default|dev|local|ci|example|changeme|your|x{3,})(?![a-z])")
_MEANT_TO_FAIL = re.compile(r"(?i)wrong|invalid|bad|expired|revoked|incorrect")


def is_no_value(text: str) -> bool:
    """Whether a text says that it stands for nothing, as "dummy" does."""
    return _DUMMY.search(text) is not None


def is_dummy_key(text: str) -> bool:
    return _DUMMY_KEY.search(text) is not None


class Expectations:
    """Where recorded calls had secrets."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        # By the call's argument names, then the path to a string, then the text on either side of the secret.
        self._slots: dict[frozenset[str], dict[Path, dict[tuple[str, str], _Slot]]] = {}
        self._recorded: set[bytes] = set()
        self._dummies: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._slots)

    def add(self, arguments: Json) -> None:
        if type(arguments) is not dict:
            return
        self._recorded.add(canonical(arguments))
        for path, text in _strings(arguments, ()):
            for match in PLACEHOLDER.finditer(text):
                lead_in = _LEAD_IN.search(text[max(match.start() - 20, 0) : match.start()])
                around = (lead_in[0] if lead_in else "", text[match.end() : match.end() + 1])
                slots = self._slots.setdefault(frozenset(arguments), {}).setdefault(path, {})
                if around not in slots:
                    slots[around] = _Slot(*around)
                slots[around].add(match[0])

    def _places(self, arguments: Json) -> list[tuple[Path, _Slot]]:
        known = self._slots.get(frozenset(arguments), {}) if type(arguments) is dict else {}
        return [(path, slot) for path, slots in list(known.items()) for slot in list(slots.values())]

    def identify(self, data: Json) -> Json:
        """The data with the recorded placeholder wherever it holds the very secret that was hidden there."""
        return _fill(data, self._places(data), lambda slot, value: self._vault.identify(value, slot.recorded))

    def apply(self, arguments: Json, conceal: Callable[[Json], Json]) -> Json:
        """The concealed arguments, with the recorded placeholder wherever they hold what stands for it here."""
        places, arguments = self._places(arguments), self.identify(arguments)
        doubtful = [
            place
            for place in places
            if _fill(arguments, [place], partial(_for_dummy, self._dummies.copy())) != arguments
        ]
        # None may be a missing secret in one argument and just None in another: assume as little as a recording needs.
        sizes = range(len(doubtful)) if len(doubtful) <= _MOST_DOUBTS else ()
        for chosen in [*(some for size in sizes for some in combinations(doubtful, size)), doubtful]:
            dummies = self._dummies.copy()
            filled = conceal(_fill(arguments, chosen, partial(_for_dummy, dummies)))
            if chosen is doubtful or canonical(filled) in self._recorded:
                break
        self._dummies.update(dummies)
        return filled


def _fill(arguments: Json, places: Iterable[tuple[Path, _Slot]], choose: _Choose) -> Json:
    for path, slot in places:
        arguments = _change_at(arguments, path, partial(slot.fill, choose))
    return arguments


def _for_dummy(dummies: dict[str, str], slot: _Slot, text: Json) -> str | None:
    lacking = [(name, placeholder) for placeholder, name in slot.variables.items() if not os.environ.get(name)]
    if type(text) is not str or len(lacking) != 1 or len(text) > 64 or _MEANT_TO_FAIL.search(text):
        return None
    name, placeholder = lacking[0]
    if not is_no_value(text) and ("PASS" in name.upper() or not is_dummy_key(text)):
        return None
    # One variable has one value: a second dummy is some other secret.
    return placeholder if dummies.setdefault(name, text) == text else None


class _Slot:
    """A place in an argument's text where a recorded call had a secret, known by the text on either side."""

    def __init__(self, before: str, after: str) -> None:
        self.is_whole = not before and not after
        self.recorded: set[str] = set()
        self.variables: dict[str, str] = {}
        secret = "(?s:.*)" if self.is_whole else r"""[^\s&"',;]{0,4096}"""
        start, end = re.escape(before) or r"\A", re.escape(after) or r"\Z"
        self.pattern = re.compile(f"({start})({secret})(?={end})")

    def fill(self, choose: _Choose, value: Json) -> Json:
        if value is None and self.is_whole:
            return choose(self, "None") if self.variables else None
        if type(value) is not str:
            is_scalar = type(value) in (int, float) or (type(value) is dict and len(value) == 1)
            return (self.is_whole and is_scalar and choose(self, value)) or value
        return self.pattern.sub(lambda m: m[0] if MARK in m[2] else m[1] + (choose(self, m[2]) or m[2]), value)

    def add(self, placeholder: str) -> None:
        self.recorded.add(placeholder)
        if name := variable_of(placeholder):
            self.variables = self.variables | {placeholder: name}


def _strings(data: Json, path: Path) -> Iterator[tuple[Path, str]]:
    if type(data) is str:
        if MARK in data:
            yield path, data
    elif type(data) in (dict, list):
        entries = data.items() if type(data) is dict else enumerate(data)
        for key, item in entries:
            yield from _strings(item, (*path, key))


def _change_at(data: Json, path: Path, change: Callable[[Json], Json]) -> Json:
    if not path:
        return change(data)
    key = path[0]
    is_position = type(data) is list and type(key) is int and key < len(data)
    if not (is_position or (type(data) is dict and key in data)):
        return data
    item = _change_at(data[key], path[1:], change)
    if item is data[key]:
        return data
    changed = data.copy()
    changed[key] = item
    return changed
