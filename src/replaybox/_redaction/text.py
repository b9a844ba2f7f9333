"""Replace the secrets in one string."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from replaybox._redaction import commands, names, shapes
from replaybox._redaction.names import Rule
from replaybox._redaction.placeholders import outside_placeholders
from replaybox._redaction.shapes import Span
from replaybox._redaction.vault import Vault
from replaybox._values import stand_ins

_SYNTAX = re.compile(r"[:=\n(]|</|--| is")
"""A text can give a name to a secret only with one of these."""


class TextConcealer:
    """Applies the built-in rules and the user's `fields` and `patterns` to text."""

    def __init__(
        self, vault: Vault, fields: Iterable[str], patterns: Sequence[re.Pattern[str]], exempt: Iterable[str]
    ) -> None:
        self.doubtful: dict[str, None] = {}
        """The names under which a value was hidden that may have been plain data."""
        self._exempt = set(map(names.words_of, exempt))
        self._vault = vault
        self._patterns = patterns
        self._fields = {words for field in fields if (words := names.words_of(field))}
        self._field_hints = {max(words, key=len) for words in self._fields}

    def rule_for(self, name: str) -> Rule:
        if len(name) > 100 or name.count(" ") > 3 or self.is_exempt(name):
            return Rule.DATA
        return Rule.REDACT if self._fields and names.words_of(name) in self._fields else names.rule_for_field(name)

    def is_exempt(self, name: str) -> bool:
        return bool(self._exempt) and names.words_of(name) in self._exempt

    def note_hidden(self, name: str, rule: Rule) -> None:
        if names.is_doubtful(name, rule):
            self.doubtful[name] = None

    def might_name_secret(self, text: str) -> bool:
        lowered = text.lower()
        return names.has_hint(lowered) or any(hint in lowered for hint in self._field_hints)

    def might_contain_secret(self, text: str) -> bool:
        return (
            bool(self._patterns)
            or self._vault.environment.in_text.might_be_in(text)
            or self._vault.learned.might_be_in(text)
            or (len(text) >= shapes.SHORTEST and (shapes.might_have_token(text) or commands.has_hint(text)))
            or stand_ins.might_be_in(text)
        )

    def conceal(self, text: str, rule: Rule = Rule.DATA) -> str:
        """`rule` is that of the field that holds the text."""
        has_names = _SYNTAX.search(text) is not None and self.might_name_secret(text)
        if not (rule or has_names or self.might_contain_secret(text)):
            return text
        # Variables come first, so that the text around one is the same on a machine where it has another value.
        hidden = self._hide_outside(self._vault.environment.in_text.spans, stand_ins.to_placeholders(text))
        if rule:
            hidden = self._hide(partial(shapes.within_field, rule=rule), hidden)
        while True:
            before = hidden
            if has_names:
                hidden = self._hide(self._assigned, hidden)
                hidden = self._hide(partial(commands.named, rule_for=self.rule_for), hidden)
            hidden = self._hide(commands.passwords, hidden)
            hidden = self._hide_outside(self._unnamed, hidden)
            # A placeholder ends a word, which can bring another secret to light.
            if hidden == before:
                return text if hidden == text else hidden

    def _assigned(self, text: str) -> Iterator[Span]:
        latest = "", Rule.DATA

        def rule_for(name: str) -> Rule:
            nonlocal latest
            latest = name, self.rule_for(name)
            return latest[1]

        for span in shapes.assigned(text, rule_for):
            self.note_hidden(*latest)
            yield span

    def _unnamed(self, text: str) -> Iterator[Span]:
        yield from shapes.tokens(text)
        for name, span in shapes.url_keys(text):
            if not self.is_exempt(name):
                self.note_hidden(name, Rule.GENERATED)
                yield span
        yield from self._vault.environment.in_text.spans(text)
        yield from self._vault.learned.spans(text)
        for pattern in self._patterns:
            for match in pattern.finditer(text):
                yield match.span("secret" if "secret" in pattern.groupindex else 0)

    def _hide_outside(self, find: Callable[[str], Iterable[Span]], text: str) -> str:
        return outside_placeholders(text, partial(self._hide, find))

    def _hide(self, find: Callable[[str], Iterable[Span]], text: str) -> str:
        merged: list[list[int]] = []
        for start, end in sorted(find(text)):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            elif start < end:
                merged.append([start, end])
        pieces = []
        done = 0
        for start, end in merged:
            pieces += [text[done:start], self._vault.hide(text[start:end])]
            done = end
        return "".join([*pieces, text[done:]])
