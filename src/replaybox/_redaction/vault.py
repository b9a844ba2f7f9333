"""Hand out a placeholder for each secret, and remember in memory what each stands for, environment variables too."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, unquote_plus

from replaybox._errors import SandboxError, how_to
from replaybox._redaction import names, placeholders, shapes
from replaybox._redaction.known import KnownValues, spellings
from replaybox._redaction.names import Rule
from replaybox._values import Json, canonical, stand_ins


class Environment:
    """The secret variables at one moment. `named` are the user's own: names of variables, or values that they hold."""

    def __init__(self, named: frozenset[str]) -> None:
        self.named = named
        self._variables = dict(_variables())
        self.values: dict[str, str] = {}
        self.placeholders: dict[str, str] = {}
        # Values such as "test" or "postgres" are secret only in a field that says so.
        self.in_text = KnownValues()
        self.distinctive: list[str] = []
        for name, value in sorted(os.environ.items()):
            rule = Rule.REDACT if name in named or value in named else names.rule_for_variable(name)
            if "@" in value and rule is not Rule.REDACT and (password := shapes.url_password(value)):
                self._add(name, unquote(password), Rule.SECRET)
            elif rule is Rule.REDACT or (rule and not names.is_location(value)):
                self._add(name, value.strip(), rule)

    def is_current(self) -> bool:
        return self._variables == _variables()

    def _add(self, name: str, value: str, rule: Rule) -> None:
        if not value or placeholders.MARK in value:
            return
        is_distinctive = names.is_distinctive(value) and len(value) >= 8 and names.holds_secret(rule, value)
        if rule is Rule.PERHAPS and not names.has_digit(value) and len(value) < 16:
            is_distinctive = False
        for spelling, text in spellings(value).items():
            placeholder = placeholders.for_variable(name, spelling)
            self.values[placeholder] = text
            self.placeholders.setdefault(text, placeholder)
            if is_distinctive or (rule is Rule.REDACT and len(value) >= 4):
                self.in_text.add(text)
                self.distinctive.append(text)


_latest: Environment | None = None


def _current_environment(named: frozenset[str]) -> Environment:
    global _latest
    latest = _latest
    if latest is None or latest.named != named or not latest.is_current():
        latest = _latest = Environment(named)
    return latest


def _variables() -> Mapping[Any, Any]:
    # os.environ decodes every entry that it hands out, which would cost more than the rest of a replayed call.
    return getattr(os.environ, "_data", os.environ)


class Vault:
    """The secrets met so far. Shared by threads."""

    def __init__(self, named: frozenset[str], literals: Iterable[str], is_plain: Callable[[str], bool]) -> None:
        """`is_plain` says whether a token's claims hold no secret of their own, and so may stay readable."""
        self._is_plain = is_plain
        self.digest: Callable[[str], str] = placeholders.for_value
        self.environment = _current_environment(named)
        self.learned = KnownValues()
        # Goes up whenever text that was clean before may no longer be.
        self.version = 0
        self._values: dict[str, Json] = {}
        self._placeholders: dict[str, str] = {}
        self._lock = threading.Lock()
        for literal in literals:
            self._learn(spellings(literal).values())

    def refresh(self) -> None:
        """Notice variables that were set, changed or removed. A value that was a secret stays one."""
        if not self.environment.is_current():
            before, self.environment = self.environment, _current_environment(self.environment.named)
            self._learn(text for text in before.distinctive if text not in self.environment.placeholders)
            self.version += 1

    def add(self, name: str, secret: str) -> None:
        if len(secret) < 8 or not names.is_distinctive(secret) or not names.holds_secret(Rule.PERHAPS, secret):
            return
        for spelling, text in spellings(secret).items():
            placeholder = placeholders.for_variable(name, spelling)
            is_taken = self.environment.values.get(placeholder, text) != text or text in self.environment.placeholders
            if not is_taken and self._values.setdefault(placeholder, text) == text:
                self._placeholders.setdefault(text, placeholder)
        self._notice(secret)

    def hide(self, secret: str) -> str:
        """The secret's placeholder. From now on it is also looked for in text."""
        if placeholder := self._placeholders.get(secret):
            return placeholder
        placeholder = self.environment.placeholders.get(secret)
        # A variable whose value has changed keeps its name for the first, or two secrets would share a placeholder.
        if placeholder is None or self._values.setdefault(placeholder, secret) != secret:
            placeholder = self.digest(secret)
            self._values[placeholder] = secret
            if (readable := placeholders.with_claims(secret)) and self._is_plain(placeholders.claims_of(secret)):
                placeholder = readable
                self._values[placeholder] = secret
        self._notice(secret)
        return self._placeholders.setdefault(secret, placeholder)

    def hide_data(self, data: Json) -> Json:
        """The stored form of a secret that is not text. A number, a UUID, a date and a datetime keep their types."""
        tagged = {f"${type(data).__name__}": data} if type(data) in (int, float) else data
        tag, content = next(iter(tagged.items())) if type(tagged) is dict else ("", "")
        # A named time zone had another offset in the stand-in's century.
        if tag not in stand_ins.TAGS or "[" in str(content):
            return self.hide_as_text(data)
        content, offset = stand_ins.split_offset(content) if tag == "$datetime" else (content, "")
        placeholder = self.digest(str(content))
        self._values[placeholder] = str(content)
        self._notice(str(content))
        return {tag: placeholder + offset}

    def hide_as_text(self, data: Json) -> str:
        """A placeholder that stands for the whole of a value, with its type."""
        placeholder = self._digest_of_data(data)
        self._values[placeholder] = data
        self._notice(str(next(iter(data.values())) if type(data) is dict else data))
        return placeholder

    def knows(self, placeholder: str) -> bool:
        return placeholder in self._values or placeholder in self.environment.values

    def identify(self, text: Json, recorded: set[str]) -> str | None:
        """Which of the recorded placeholders stands for exactly this value."""
        if type(text) is not str:
            return self.hide_as_text(text) if self._digest_of_data(text) in recorded else None
        own = self._placeholders.get(text) or self.environment.placeholders.get(text)
        if own in recorded:
            return self.hide(text)
        for placeholder, value in self.environment.values.items():
            if value == text and placeholder in recorded and self._values.setdefault(placeholder, text) == text:
                return placeholder
        # Only a secret that is looked for in text can have been found in a place that does not name it.
        is_candidate = own is not None or names.is_distinctive(text)
        for digest in (self.digest(text), placeholders.with_claims(text)) if is_candidate else ():
            if digest is not None and digest in recorded:
                self._values[digest] = text
                self.hide(text)
                return digest
        return None

    def value_of(self, placeholder: str) -> Json:
        if placeholder in self._values:
            return self._values[placeholder]
        if placeholder in self.environment.values:
            return self._values.setdefault(placeholder, self.environment.values[placeholder])
        name = placeholders.variable_of(placeholder)
        if name is None:
            raise SandboxError(
                f"A live call needs the secret behind {placeholder}, which cassettes do not keep and this run has not "
                f"seen. Pass the real value, or record again with {how_to.get().record_again}."
            )
        fix = f'Add "{name}" to `redact`' if os.environ.get(name) else f"Set {name}"
        raise SandboxError(f"A live call needs the secret from the environment variable {name}. {fix}, or only replay.")

    def _digest_of_data(self, data: Json) -> str:
        return self.digest(f"\0{canonical(data).decode()}")

    def _notice(self, secret: str) -> None:
        """Learn the secret, and the plain one that it may be an encoding of."""
        plain = [secret, placeholders.basic_password(secret) or ""]
        if "%" in secret:
            plain.append(unquote_plus(secret))
        if "\\" in secret:
            with suppress(ValueError):
                plain.append(json.loads(f'"{secret}"'))
        self._learn(text for value in plain if names.is_distinctive(value) for text in spellings(value).values())

    def _learn(self, texts: Iterable[str]) -> None:
        with self._lock:
            count = len(self.learned)
            for text in texts:
                self.learned.add(text)
            self.version += len(self.learned) - count
