"""Match a call to its recording when this machine does not know a secret as the recording machine did.

A recording shows where in a call's arguments each secret goes. If this machine lacks the environment variable, the
agent puts nothing there, or a dummy; and a secret that the recording found in an answer is, on replay, never seen.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial

from replaybox._cassette.codec import Json
from replaybox._cassette.redaction.placeholders import MARK, PLACEHOLDER, variable_of

Path = tuple[str | int, ...]

_LEAD_IN = re.compile(r"(?:[^\W_]{1,16}\W{0,4}|\W{1,4})$")
_NO_VALUE = "dummy|fake|placeholder|missing|unset|not.?set|none|null|undefined|unused|empty|mock|stub|no.?key|offline"
_DUMMY = re.compile(rf"(?i)^$|(?<![a-z])(?:{_NO_VALUE})(?![a-z])")
# A model may well try these as a password, but nobody guesses at an API key.
_DUMMY_KEY = re.compile(r"(?i)(?<![a-z])(?:test|testing|default|dev|local|ci|example|changeme|your|x{3,})(?![a-z])")
_MEANT_TO_FAIL = re.compile(r"(?i)wrong|invalid|bad|expired|revoked|incorrect")


class Expectations:
    """Where recorded calls had secrets. `identify` says which of the given placeholders, if any, a text is."""

    def __init__(self, identify: Callable[[str, frozenset[str] | set[str]], str | None]) -> None:
        self._identify = identify
        # By the call's argument names, then the path to a string, then the text on either side of the secret.
        self._slots: dict[frozenset[str], dict[Path, dict[tuple[str, str], _Slot]]] = {}
        self._dummies: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._slots)

    def add(self, arguments: Json) -> None:
        if type(arguments) is not dict:
            return
        for path, text in _strings(arguments, ()):
            for match in PLACEHOLDER.finditer(text):
                lead_in = _LEAD_IN.search(text[max(match.start() - 20, 0) : match.start()])
                around = (lead_in[0] if lead_in else "", text[match.end() : match.end() + 1])
                slots = self._slots.setdefault(frozenset(arguments), {}).setdefault(path, {})
                if around not in slots:
                    slots[around] = _Slot(*around)
                slots[around].add(match[0])

    def apply(self, arguments: Json) -> Json:
        """The arguments with the recorded placeholder wherever they hold what stands for it here."""
        if type(arguments) is not dict:
            return arguments
        for path, slots in list(self._slots.get(frozenset(arguments), {}).items()):
            arguments = _change_at(arguments, path, partial(self._fill, list(slots.values())))
        return arguments

    def _fill(self, slots: list["_Slot"], value: Json) -> Json:
        for slot in slots:
            if value is None and slot.is_whole:
                value = self._for_dummy(slot, "None")
            elif type(value) is str:
                value = slot.pattern.sub(partial(self._replace, slot), value)
        return value

    def _replace(self, slot: "_Slot", match: re.Match[str]) -> str:
        text = match[2]
        if MARK in text:
            return match[0]
        return match[1] + (self._identify(text, slot.recorded) or self._for_dummy(slot, text) or text)

    def _for_dummy(self, slot: "_Slot", text: str) -> str | None:
        lacking = [(name, placeholder) for placeholder, name in slot.variables.items() if not os.environ.get(name)]
        if len(lacking) != 1 or len(text) > 64 or _MEANT_TO_FAIL.search(text):
            return None
        name, placeholder = lacking[0]
        if not _DUMMY.search(text) and ("PASS" in name.upper() or not _DUMMY_KEY.search(text)):
            return None
        # One variable has one value: a second dummy is some other secret.
        return placeholder if self._dummies.setdefault(name, text) == text else None


class _Slot:
    def __init__(self, before: str, after: str) -> None:
        self.is_whole = not before and not after
        self.recorded: set[str] = set()
        self.variables: dict[str, str] = {}
        secret = "(?s:.*)" if self.is_whole else r"""[^\s&"',;]{0,4096}"""
        start, end = re.escape(before) or r"\A", re.escape(after) or r"\Z"
        self.pattern = re.compile(f"({start})({secret})(?={end})")

    def add(self, placeholder: str) -> None:
        self.recorded.add(placeholder)
        if name := variable_of(placeholder):
            self.variables = self.variables | {placeholder: name}


def _strings(data: Json, path: Path) -> Iterator[tuple[Path, str]]:
    if type(data) is str:
        if MARK in data:
            yield path, data
    elif type(data) in (dict, list):
        for key, item in data.items() if type(data) is dict else enumerate(data):
            yield from _strings(item, (*path, key))


def _change_at(data: Json, path: Path, change: Callable[[Json], Json]) -> Json:
    if not path:
        return change(data)
    key = path[0]
    if not (key in data if type(data) is dict else type(data) is list and type(key) is int and key < len(data)):
        return data
    item = _change_at(data[key], path[1:], change)
    if item is data[key]:
        return data
    changed = data.copy()
    changed[key] = item
    return changed
