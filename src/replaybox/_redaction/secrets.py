"""Swap the secrets in encoded values for placeholders before they reach the disk, and back for live calls.

This module walks the data. What counts as a secret is decided in `names`, `shapes` and `vault`.
"""

import base64
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from replaybox._errors import SandboxError
from replaybox._redaction.expectations import Expectations
from replaybox._redaction.names import Rule, hands_out_credential
from replaybox._redaction.placeholders import MARK, PLACEHOLDER
from replaybox._redaction.text import TextConcealer
from replaybox._redaction.vault import Vault
from replaybox._values import Json, json_layout
from replaybox._values.scalars import READERS

__all__ = ["MARK", "PLACEHOLDER", "Secrets"]

_FIELD_NAME = re.compile(r"[a-z]{1,11}|[a-z]+(?:_[a-z]+)+\d?|[a-z]+(?:[A-Z][a-z]+)+|[Xx](?:-[A-Za-z]+)+|[A-Z]{1,4}")
_VARIABLE_NAME = re.compile(r"[A-Z]+(?:_[A-Z]+)+")
# Tags that name parts of a class, and tags whose text must keep its syntax.
_STRUCTURE = {
    "$absent",
    "$bases",
    "$class",
    "$dtype",
    "$factory",
    "$generic",
    "$sentinel",
    "$shape",
    "$style",
    "$unset",
}
_FIXED_SYNTAX = READERS.keys() - {"$base64", "$bytearray", "$bytes", "$path", "$posixpath", "$str", "$windowspath"}
_WRAPPERS = {"$bytearray", "$bytes", "$frozendict", "$frozenset", "$set", "$str", "$tuple", "$value", "value", "root"}
_LONGEST_TOKEN = 4_000
_MOST_REMEMBERED = 20_000
_MOST_REMEMBERED_BYTES = 24_000_000


class _KnownClean(NamedTuple):
    """The strings and serialised pieces that hold no secret and name none, as of one version of the vault."""

    version: int
    strings: set[str]
    pieces: set[bytes]


class Secrets:
    """The secrets of one run. Shared by threads.

    Each string in `redact` names a field or an environment variable, and is also hidden wherever it appears unless it
    is spelled like a name. Each pattern hides what it matches, or its group called `secret`.
    """

    def __init__(self, redact: Sequence[str | re.Pattern[str]] = ()) -> None:
        strings, patterns = _strings_and_patterns(redact)
        literals = {text for text in strings if not _is_name(text)}
        self._vault = Vault(frozenset(text for text in strings if text in literals or text.isupper()), literals)
        self._text = TextConcealer(self._vault, strings, patterns)
        self._expectations = Expectations(self._vault)
        self._clean = _KnownClean(0, set(), set())
        self._remembered_bytes = 0

    def conceal(self, data: Json) -> Json:
        """The data with placeholders for its secrets; the same object if it has none."""
        while True:
            version, plain, _ = self._known_clean()
            data = self._conceal(data, Rule.DATA, plain)
            # A secret found late in the data may also be in text that came before it.
            if version == self._vault.version:
                return data

    def add(self, name: str, value: str) -> None:
        """Treat a value as an environment variable of that name that holds a secret."""
        self._vault.add(name, value)

    def note_bare_answer(self, tool: str, text: str) -> None:
        """An answer that is one string has no field to name it, but `login` and `get_api_key` do."""
        if len(text) <= _LONGEST_TOKEN and hands_out_credential(tool, text):
            self._vault.hide(text)

    def expect(self, recorded_arguments: Json) -> None:
        """Note where a recorded call had secrets, for `conceal_arguments`."""
        self._expectations.add(recorded_arguments)

    def conceal_arguments(self, arguments: Json) -> Json:
        """Like `conceal`, but a dummy for a secret that this machine lacks gets the recorded placeholder."""
        if not self._expectations:
            return self.conceal(arguments)
        self._vault.refresh()
        return self._expectations.apply(arguments, self.conceal)

    def might_hold(self, raw: bytes) -> bool:
        """False only if `conceal` would leave this serialised JSON as it is."""
        clean = self._known_clean().pieces
        vault = self._vault
        if (vault.learned.has_escapes or vault.environment.in_text.has_escapes) and b"\\" in raw:
            return True
        # Trials repeat each other's strings, so only the new ones are searched.
        pieces = set(raw.split(b'"')) - clean
        text = b'"'.join(pieces).decode(errors="replace")
        if self._text.might_name_secret(text) or self._text.might_contain_secret(text) or "$base64" in text:
            return True
        if len(text) < _MOST_REMEMBERED:
            clean |= pieces
        return False

    def are_clean(self, pieces: Iterable[bytes]) -> bool:
        """Whether `conceal` would leave each serialised value as it is. Trials share them, so a yes is remembered."""
        clean = self._known_clean().pieces
        for raw in pieces:
            if raw not in clean:
                if self.might_hold(raw) and self.conceal(data := json.loads(raw)) is not data:
                    return False
                if len(raw) + self._remembered_bytes <= _MOST_REMEMBERED_BYTES:
                    self._remembered_bytes += len(raw)
                    clean.add(raw)
        return True

    def reveal(self, data: Json) -> Json:
        """The data with its real secrets. Raises `SandboxError` for one that this run does not know."""
        self._vault.refresh()
        return _replace_placeholders(data, self._vault.value_of)

    def spelled_out(self, data: Json) -> set[str]:
        """The placeholders of the secrets whose real values the data holds."""
        return set(PLACEHOLDER.findall(json.dumps(self.conceal(data)))) - set(PLACEHOLDER.findall(json.dumps(data)))

    def reveal_only(self, data: Json, placeholders: set[str]) -> Json:
        """For the secrets that a trial has itself spelled out, which it knows when replayed as when recorded."""
        return _replace_placeholders(data, lambda name: self._vault.value_of(name) if name in placeholders else name)

    def _known_clean(self) -> _KnownClean:
        self._vault.refresh()
        clean = self._clean
        if clean.version != self._vault.version or len(clean.strings) + len(clean.pieces) > _MOST_REMEMBERED:
            clean = self._clean = _KnownClean(self._vault.version, set(), set())
            self._remembered_bytes = 0
        return clean

    def _conceal(self, data: Json, rule: Rule, plain: set[str]) -> Json:
        kind = type(data)
        if kind is str:
            return self._conceal_string(data, rule, plain)
        if kind is dict:
            return self._conceal_mapping(data, rule, plain)
        if kind is list or kind is tuple:
            return self._conceal_list(data, rule, plain)
        # A small number under a secret name is a count or a flag.
        if (kind is int and rule is Rule.SECRET and data >= 1000) or (rule is Rule.REDACT and kind in (int, float)):
            return self._vault.hide_data(data)
        return data

    def _conceal_string(self, text: str, rule: Rule, plain: set[str]) -> str:
        if not rule and text in plain:
            return text
        hidden = self._text.conceal(text, rule)
        if hidden[:1] in "{[" and hidden[-1:] in "}]\n" and self._text.might_name_secret(hidden):
            hidden = self._conceal_json_text(hidden, plain)
        if hidden is text and len(text) <= 100 and text[:1] != "$" and not self._text.rule_for(text):
            plain.add(text)
        return hidden

    def _conceal_json_text(self, text: str, plain: set[str]) -> str:
        """Hide what only the structure gives away: a number, a list, a pair of a name and a value."""
        with suppress(ValueError, RecursionError):
            parsed = json.loads(text)
            if (hidden := self._conceal(parsed, Rule.DATA, plain)) is not parsed:
                return json_layout.STYLES[json_layout.style_of(text, parsed) or "spaced"].write(hidden)
        return text

    def _conceal_list(self, items: Json, rule: Rule, plain: set[str]) -> Json:
        changed = None
        for index, item in enumerate(items):
            own = rule
            if index and type(before := items[index - 1]) is str and before not in plain:
                own = max(rule, self._rule_after(before, item, is_pair=len(items) == 2))
            if (hidden := self._conceal(item, own, plain)) is not item:
                changed = changed or list(items)
                changed[index] = hidden
        return changed or items

    def _rule_after(self, name: str, value: Json, *, is_pair: bool) -> Rule:
        """A value may follow its name: in a command line, or in a pair such as a header."""
        if name.startswith("--") and "=" not in name:
            return Rule.DATA if type(value) is str and value.startswith("-") else self._text.rule_for(name)
        # ["password", "email"] is a list of names, and ["My password", ...] is prose.
        if not is_pair or " " in name or (type(value) is str and _FIELD_NAME.fullmatch(value)):
            return Rule.DATA
        return self._text.rule_for(name)

    def _conceal_mapping(self, data: Json, rule: Rule, plain: set[str]) -> Json:
        changes = {}
        for key, item in data.items():
            if not rule and key in plain and key != "value":
                if type(item) is str and item in plain:
                    continue
                name, hidden = key, self._conceal(item, rule, plain)
            elif key in _STRUCTURE or type(key) is not str:
                continue
            elif key in _FIXED_SYNTAX or key == "$member":
                return self._conceal_whole(data, item, rule)
            elif key == "$dict" and type(item) is list and all(type(e) is list and len(e) == 2 for e in item):
                name, hidden = key, self._conceal_entries(item, rule, plain)
            elif key == "$base64":
                name, hidden = key, _change_base64(item, lambda text: self._text.conceal(text, rule))
            else:
                name = self._conceal_string(key, Rule.DATA, plain)
                hidden = self._conceal(item, self._rule_for_entry(data, key, rule), plain)
            if hidden is not item or name is not key:
                changes[key] = name, hidden
        return dict(changes.get(key, (key, item)) for key, item in data.items()) if changes else data

    def _conceal_entries(self, entries: Json, rule: Rule, plain: set[str]) -> Json:
        """A mapping whose keys are not all strings."""
        hidden = []
        for key, item in entries:
            name = key.get("$bytes") if type(key) is dict else key
            own = max(rule, self._text.rule_for(name)) if type(name) is str else rule
            hidden.append([self._conceal(key, Rule.DATA, plain), self._conceal(item, own, plain)])
        return entries if hidden == entries else hidden

    def _rule_for_entry(self, data: Json, key: str, outer: Rule) -> Rule:
        if outer is Rule.REDACT or key == "$secret":
            return Rule.REDACT
        if key == "value" and type(name := data.get("name", data.get("key"))) is str:
            outer = max(outer, self._text.rule_for(name))
        if key in _WRAPPERS:
            return outer
        # Under "api_keys" or "cookies" the keys are labels. The value tells them from the rest of a JSON schema.
        if outer in (Rule.SECRET, Rule.COOKIES) and type(data[key]) is str and "type" not in data and key != "name":
            return self._text.rule_for(key) or Rule.PERHAPS
        if key.lower() == "secrets" and type(data[key]) is dict:
            return Rule.SECRET
        return Rule.DATA if key[:1] == "$" else self._text.rule_for(key)

    def _conceal_whole(self, data: Json, content: Json, rule: Rule) -> Json:
        """For a UUID, a date and the like, which could not be read back with a placeholder inside."""
        if rule is Rule.REDACT or (
            "$member" not in data
            and type(content) is str
            and self._text.conceal(content, rule if "$uuid" in data else Rule.DATA) is not content
        ):
            return self._vault.hide_data(data)
        return data


def _replace_placeholders(data: Json, value_of: Callable[[str], Json]) -> Json:
    def spelled_out(match: re.Match[str]) -> str:
        value = value_of(match[0])
        return str(next(iter(value.values())) if type(value) is dict else value)

    def in_text(text: str) -> str:
        return PLACEHOLDER.sub(spelled_out, text) if MARK in text else text

    def replace(part: Json) -> Json:
        if type(part) is str:
            return value_of(part) if PLACEHOLDER.fullmatch(part) else in_text(part)
        if type(part) is list:
            return [replace(item) for item in part]
        if type(part) is not dict:
            return part
        return {
            in_text(key): _change_base64(item, in_text) if key == "$base64" else replace(item)
            for key, item in part.items()
        }

    return replace(data)


def _strings_and_patterns(redact: Sequence[str | re.Pattern[str]]) -> tuple[list[str], list[re.Pattern[str]]]:
    strings, patterns = [], []
    for entry in [redact] if isinstance(redact, str | re.Pattern) else redact:
        if isinstance(entry, re.Pattern) and isinstance(entry.pattern, str):
            patterns.append(entry)
        elif not isinstance(entry, str):
            raise SandboxError(
                f"`redact` takes field names, secret values and compiled text patterns, not {type(entry).__name__}."
            )
        elif entry:
            strings.append(entry)
    return strings, patterns


def _is_name(text: str) -> bool:
    is_variable = _VARIABLE_NAME.fullmatch(text) or (text.isupper() and text in os.environ)
    return bool(is_variable or _FIELD_NAME.fullmatch(text))


def _change_base64(encoded: Json, change: Callable[[str], str]) -> Json:
    try:
        text = base64.b64decode(encoded, validate=True).decode(errors="surrogateescape")
    except TypeError, ValueError:
        return encoded
    changed = change(text)
    return encoded if changed == text else base64.b64encode(changed.encode(errors="surrogateescape")).decode()
