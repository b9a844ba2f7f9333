"""Swap the secrets in encoded values for placeholders before they reach the disk, and back for live calls.

This module walks the data. What counts as a secret is decided in `names`, `shapes`, `layouts`, `commands` and `vault`.
"""

import base64
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import combinations
from operator import getitem
from typing import NamedTuple

from replaybox._errors import SandboxError
from replaybox._redaction import commands, layouts
from replaybox._redaction.expectations import Expectations
from replaybox._redaction.names import Exempt, Rule, hands_out_credential, is_field_name
from replaybox._redaction.placeholders import MARK, PLACEHOLDER, Lookahead, lookahead
from replaybox._redaction.text import TextConcealer
from replaybox._redaction.vault import Vault
from replaybox._values import Json, encode, json_layout, stand_ins
from replaybox._values.diff import differences
from replaybox._values.forms import INT_LIMIT
from replaybox._values.scalars import READERS
from replaybox._values.walk import replaced

__all__ = ["MARK", "PLACEHOLDER", "Secrets"]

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
_MOST_GUESSES = 40
_MOST_VARIED = 4
_WORD = re.compile(r"""[^\s"'`]{6,}""")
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

    def __init__(self, redact: Sequence[str | re.Pattern[str] | Exempt] = ()) -> None:
        self._redact = redact
        strings, patterns, exempt = _by_kind(redact)
        literals = {text for text in strings if not _is_name(text)}
        named = frozenset(text for text in strings if text in literals or text.isupper())
        self._vault = Vault(named, literals, self._are_plain_claims)
        self._text = TextConcealer(self._vault, strings, patterns, exempt)
        self._reported: set[str] = set()
        self._expectations = Expectations(self._vault)
        self._clean = _KnownClean(0, set(), set())
        self._remembered_bytes = 0

    def conceal(self, data: Json) -> Json:
        """The data with placeholders for its secrets; the same object if it has none."""
        with lookahead.set(Lookahead(partial(self._secrets_in, data))):
            while True:
                version, plain, _ = self._known_clean()
                data = self._conceal(data, Rule.DATA, plain)
                # A secret found late in the data may also be in text that came before it.
                if version == self._vault.version:
                    return data

    def _secrets_in(self, data: Json) -> Iterable[str]:
        """What `conceal` would make digests of. Another instance looks, so this one learns nothing from it."""
        found: dict[str, str] = {}
        other = Secrets(self._redact)
        other._vault.digest = lambda secret: found.setdefault(secret, f"{MARK}{len(found):020x}")
        other._conceal(data, Rule.DATA, set())
        return found

    def add(self, name: str, value: str) -> None:
        """Treat a value as an environment variable of that name that holds a secret."""
        self._vault.add(name, value)

    def note_bare_answer(self, tool: str, text: str) -> None:
        """An answer that is one string has no field to name it, but `login` and `get_api_key` do."""
        if len(text) <= _LONGEST_TOKEN and hands_out_credential(tool, text) and not self._text.is_exempt(tool):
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

    def less_concealed(self, arguments: Json) -> Iterator[Json]:
        """Concealed arguments as they were stored at a time when some of their secrets were taken for data."""
        text = repr(arguments)
        if not (given := set(filter(self._vault.knows, PLACEHOLDER.findall(text))) if MARK in text else None):
            return
        for size in range(len(given), 0, -1) if len(given) <= _MOST_VARIED else [len(given)]:
            yield from (self.reveal_only(arguments, set(some)) for some in combinations(sorted(given), size))

    def reconcile(self, recorded: Json, live: Json) -> tuple[Json, Json]:
        """Two answers to one call with the same secrets hidden, though only one was made where they were known."""
        if MARK in json.dumps(recorded):
            # Earlier releases stored a hidden number or UUID as bare text.
            untyped = {
                path: self._vault.hide_as_text(self.reveal(new))
                for path, old, new in differences(recorded, live)
                if type(old) is str and PLACEHOLDER.fullmatch(old) and type(new) is dict and _is_hidden_scalar(new)
            }
            places = Expectations(self._vault)
            places.add(recorded)
            live = places.identify(replaced(live, untyped))
        return self.conceal(recorded), self.conceal(live)

    def look_for(self, stored: bytes, text: str) -> None:
        """Learn each word of the text that a placeholder in `stored` stands for. Another process may have named it."""
        if MARK.encode() not in stored:
            return
        found = set(PLACEHOLDER.findall(stored.decode(errors="replace")))
        if unknown := {each for each in found if "-ENV-" not in each and not self._vault.knows(each)}:
            words = (each for word in _WORD.findall(text) for each in (word.strip(".,;:()"), word))
            # Each guess costs a slow digest, so plain words are passed over.
            for word in [word for word in dict.fromkeys(words) if not word.strip(".,;:()?!").isalpha()][:_MOST_GUESSES]:
                self._vault.identify(word, unknown)

    @property
    def learned(self) -> Sequence[str]:
        """Each spelling of each secret that was met, oldest first. What was stored earlier may still hold one."""
        return self._vault.learned.in_order

    def appear_in(self, stored: bytes, since: int = 0) -> bool:
        """Whether serialised JSON may hold one of the secrets that were learned after the first `since`."""
        spelled = (json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="replace") for text in self.learned[since:])
        return any(text in stored for text in spelled)

    def notices(self) -> list[str]:
        """Tell, once for each, of the fields that were hidden though their names cannot say that they are secret."""
        new = [name for name in list(self._text.doubtful) if name not in self._reported]
        self._reported.update(new)
        if not new:
            return []
        return [f'Hidden as secrets: {", ".join(new)}. If one is plain data, exempt it: redact={{"{new[0]}": False}}.']

    def might_hold(self, raw: bytes) -> bool:
        """False only if `conceal` would leave this serialised JSON as it is."""
        clean = self._known_clean().pieces
        vault = self._vault
        if (vault.learned.has_escapes or vault.environment.in_text.has_escapes) and b"\\" in raw:
            return True
        # Trials repeat each other's strings, so only the new ones are searched.
        pieces = set(raw.split(b'"')) - clean
        text = b'"'.join(pieces).decode(errors="replace")
        if self._text.might_name_secret(text) or self._text.might_contain_secret(text) or "base64" in text:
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

    @staticmethod
    def without_stand_ins(data: Json) -> Json:
        """The data with the placeholder for each made-up number or UUID that the agent was given."""
        return stand_ins.in_data(data) if stand_ins.might_be_in(repr(data)) else data

    def spelled_out(self, data: Json) -> set[str]:
        """The placeholders of the secrets whose real values the data holds."""
        data = self.without_stand_ins(data)
        return set(PLACEHOLDER.findall(json.dumps(self.conceal(data)))) - set(PLACEHOLDER.findall(json.dumps(data)))

    def reveal_only(self, data: Json, placeholders: set[str]) -> Json:
        """For the secrets that a trial has itself spelled out, which it knows when replayed as when recorded."""
        return _replace_placeholders(data, lambda name: self._vault.value_of(name) if name in placeholders else name)

    def _are_plain_claims(self, claims: str) -> bool:
        return bool(claims) and self._conceal_string(claims, Rule.DATA, set()) == claims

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
        if kind is float and (hidden := stand_ins.in_data(data)) is not data:
            return hidden
        # A small number under a secret name is a count or a flag.
        if (kind is int and rule >= Rule.UNLESS_PATH and data >= 1000) or (
            rule is Rule.REDACT and kind in (int, float)
        ):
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
        if items and type(items[0]) is str:
            items = self._conceal_command(items)
        else:
            items = self._conceal_named(items, layouts.in_list(items, self._text.rule_for), plain)
        changed = None
        for index, item in enumerate(items):
            own = rule
            if index and type(before := items[index - 1]) is str and before not in plain:
                own = max(rule, self._rule_after(before, item, is_pair=len(items) == 2))
            if (hidden := self._conceal(item, own, plain)) is not item:
                changed = changed or list(items)
                changed[index] = hidden
        return changed or items

    def _conceal_named(self, data: Json, found: Iterable[layouts.Named], plain: set[str]) -> Json:
        changes = {}
        for path, name, rule in found:
            value = reduce(getitem, path, data)
            if (hidden := self._conceal(value, rule, plain)) is not value:
                changes[path] = hidden
                self._text.note_hidden(name, rule)
        return replaced(data, changes)

    def _conceal_command(self, words: Json) -> Json:
        """Hide the password in a command that is given as a list of words."""
        if not (1 < len(words) < 100 and all(type(word) is str for word in words)):
            return words
        if not commands.has_hint(line := " ".join(words)):
            return words
        for secret in {line[start:end] for start, end in commands.passwords(line)}:
            for position, word in enumerate(words):
                if word == secret or word.endswith((f":{secret}", f"-p{secret}")):
                    words = replaced(words, {(position,): word.removesuffix(secret) + self._vault.hide(secret)})
        return words

    def _rule_after(self, name: str, value: Json, *, is_pair: bool) -> Rule:
        """A value may follow its name: in a command line, or in a pair such as a header."""
        if name.startswith("--") and "=" not in name:
            return Rule.DATA if type(value) is str and value.startswith("-") else self._text.rule_for(name)
        # ["password", "email"] is a list of names, and ["My password", ...] is prose.
        if not is_pair or " " in name or (type(value) is str and is_field_name(value)):
            return Rule.DATA
        return self._text.rule_for(name)

    def _conceal_mapping(self, data: Json, rule: Rule, plain: set[str]) -> Json:
        if len(data) > 1 and layouts.may_name_values(data):
            data = self._conceal_named(data, layouts.in_mapping(data, self._text.rule_for), plain)
        if _has_encoded_content(data):
            content = _change_base64(lines := data["content"].replace("\n", ""), self._text.conceal)
            data = data if content is lines else data | {"content": content}
        changes = {}
        for key, item in data.items():
            if not rule and key in plain:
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
                hidden = self._conceal(item, own := self._rule_for_entry(data, key, rule), plain)
                if own and hidden is not item and type(item) is not list:
                    self._text.note_hidden(key, self._text.rule_for(key))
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
        if self._text.is_exempt(key):
            return Rule.DATA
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
        if type(content) is str and "$member" not in data:
            if MARK in content:
                return data
            if (placeholder := stand_ins.to_placeholders(content)) != content:
                return dict.fromkeys(data, placeholder)
        if rule is Rule.REDACT or (
            "$member" not in data
            and type(content) is str
            and self._text.conceal(content, rule if "$uuid" in data else Rule.DATA) is not content
        ):
            return self._vault.hide_data(data)
        return data


def _is_hidden_scalar(data: Json) -> bool:
    return len(data) == 1 and any(str(data.get(tag)).startswith(MARK) for tag in stand_ins.TAGS)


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
        if _is_hidden_scalar(part) and "$int" in part and (digits := in_text(part["$int"])).lstrip("-").isdigit():
            return int(digits) if -INT_LIMIT <= int(digits) < INT_LIMIT else {"$int": digits}
        if _is_hidden_scalar(part) and "$float" in part and MARK not in (digits := in_text(part["$float"])):
            return encode(float(digits))
        if _has_encoded_content(part):
            part = part | {"content": _change_base64(part["content"], in_text)}
        return {
            in_text(key): _change_base64(item, in_text) if key == "$base64" else replace(item)
            for key, item in part.items()
        }

    return replace(data)


def _by_kind(redact: Sequence[str | re.Pattern[str] | Exempt]) -> tuple[list[str], list[re.Pattern[str]], list[str]]:
    strings, patterns, exempt = [], [], []
    for entry in [redact] if isinstance(redact, str | re.Pattern) else redact:
        if isinstance(entry, re.Pattern) and isinstance(entry.pattern, str):
            patterns.append(entry)
        elif isinstance(entry, Exempt):
            exempt.append(entry.name)
        elif not isinstance(entry, str):
            raise SandboxError(
                f"`redact` takes field names, secret values and compiled text patterns, not {type(entry).__name__}."
            )
        elif entry:
            strings.append(entry)
    return strings, patterns, exempt


def _is_name(text: str) -> bool:
    is_variable = _VARIABLE_NAME.fullmatch(text) or (text.isupper() and text in os.environ)
    return bool(is_variable or is_field_name(text))


def _has_encoded_content(data: Json) -> bool:
    """The APIs of GitHub and GitLab send a file like this."""
    return data.get("encoding") == "base64" and type(data.get("content")) is str


def _change_base64(encoded: Json, change: Callable[[str], str]) -> Json:
    try:
        text = base64.b64decode(encoded, validate=True).decode(errors="surrogateescape")
    except TypeError, ValueError:
        return encoded
    changed = change(text)
    return encoded if changed == text else base64.b64encode(changed.encode(errors="surrogateescape")).decode()
