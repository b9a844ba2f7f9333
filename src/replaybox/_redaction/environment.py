"""Find the secrets among the environment variables."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from replaybox._redaction import names, placeholders, shapes
from replaybox._redaction.known import KnownValues, spellings
from replaybox._redaction.names import Rule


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


def current(named: frozenset[str]) -> Environment:
    global _latest
    latest = _latest
    if latest is None or latest.named != named or not latest.is_current():
        latest = _latest = Environment(named)
    return latest


def _variables() -> Mapping[Any, Any]:
    # os.environ decodes every entry that it hands out, which would cost more than the rest of a replayed call.
    return getattr(os.environ, "_data", os.environ)
