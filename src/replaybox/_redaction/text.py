"""Replace the secrets in one string."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from replaybox._redaction import names, shapes
from replaybox._redaction.names import Rule
from replaybox._redaction.placeholders import outside_placeholders
from replaybox._redaction.shapes import Span
from replaybox._redaction.vault import Vault


class TextConcealer:
    """Applies the built-in rules and the user's `fields` and `patterns` to text."""

    def __init__(self, vault: Vault, fields: Iterable[str], patterns: Sequence[re.Pattern[str]]) -> None:
        self._vault = vault
        self._patterns = patterns
        self._fields = {words for field in fields if (words := names.words_of(field))}
        self._field_hints = {max(words, key=len) for words in self._fields}

    def rule_for(self, name: str) -> Rule:
        if len(name) > 100 or name.count(" ") > 3:
            return Rule.DATA
        return Rule.REDACT if self._fields and names.words_of(name) in self._fields else names.rule_for(name)

    def might_name_secret(self, text: str) -> bool:
        lowered = text.lower()
        return names.has_hint(lowered) or any(hint in lowered for hint in self._field_hints)

    def might_contain_secret(self, text: str) -> bool:
        return (
            bool(self._patterns)
            or self._vault.environment.in_text.might_be_in(text)
            or self._vault.learned.might_be_in(text)
            or (len(text) >= shapes.SHORTEST and shapes.might_have_token(text))
        )

    def conceal(self, text: str, rule: Rule = Rule.DATA) -> str:
        """`rule` is that of the field that holds the text."""
        has_names = (":" in text or "=" in text or "</" in text or "--" in text) and self.might_name_secret(text)
        if not (rule or has_names or self.might_contain_secret(text)):
            return text
        # Variables come first, so that the text around one is the same on a machine where it has another value.
        hidden = self._hide_outside(self._vault.environment.in_text.spans, text)
        if rule:
            hidden = self._hide(partial(shapes.within_field, rule=rule), hidden)
        while True:
            before = hidden
            if has_names:
                hidden = self._hide(partial(shapes.assigned, rule_for=self.rule_for), hidden)
            hidden = self._hide_outside(self._unnamed, hidden)
            # A placeholder ends a word, which can bring another secret to light.
            if hidden == before:
                return text if hidden == text else hidden

    def _unnamed(self, text: str) -> Iterator[Span]:
        yield from shapes.tokens(text)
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
