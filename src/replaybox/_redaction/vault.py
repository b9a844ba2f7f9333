"""Hand out a placeholder for each secret, and remember in memory what each stands for."""

import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote_plus

from replaybox._errors import SandboxError
from replaybox._redaction import environment, names, placeholders
from replaybox._redaction.known import KnownValues, spellings
from replaybox._values import Json, canonical


class Vault:
    """The secrets met so far. Shared by threads."""

    def __init__(self, named: frozenset[str], literals: Iterable[str]) -> None:
        self.environment = environment.current(named)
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
            before, self.environment = self.environment, environment.current(self.environment.named)
            self._learn(text for text in before.distinctive if text not in self.environment.placeholders)
            self.version += 1

    def add(self, name: str, secret: str) -> None:
        if len(secret) < 8 or not names.is_distinctive(secret) or not names.holds_secret(names.Rule.PERHAPS, secret):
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
            placeholder = placeholders.for_value(secret)
            self._values[placeholder] = secret
        self._notice(secret)
        return self._placeholders.setdefault(secret, placeholder)

    def hide_data(self, data: Json) -> str:
        """The placeholder of a secret that is not text, such as a number or a UUID."""
        placeholder = placeholders.for_value(f"\0{canonical(data).decode()}")
        self._values[placeholder] = data
        self._notice(str(next(iter(data.values())) if type(data) is dict else data))
        return placeholder

    def identify(self, text: str, recorded: set[str]) -> str | None:
        """Which of the recorded placeholders stands for exactly this text."""
        own = self._placeholders.get(text) or self.environment.placeholders.get(text)
        if own in recorded:
            return self.hide(text)
        for placeholder, value in self.environment.values.items():
            if value == text and placeholder in recorded and self._values.setdefault(placeholder, text) == text:
                return placeholder
        # Only a secret that is looked for in text can have been found in a place that does not name it.
        is_candidate = own is not None or names.is_distinctive(text)
        if is_candidate and (placeholder := placeholders.for_value(text)) in recorded:
            self._values[placeholder] = text
            self.hide(text)
            return placeholder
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
                "seen. Pass the real value, or record again with --fresh."
            )
        fix = f'Add "{name}" to `redact`' if os.environ.get(name) else f"Set {name}"
        raise SandboxError(f"A live call needs the secret from the environment variable {name}. {fix}, or only replay.")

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
