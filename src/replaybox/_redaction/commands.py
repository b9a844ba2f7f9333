"""Find the secrets that the syntax of a text gives away: a command, an SQL statement, a form, a printed table."""

import re
from collections.abc import Iterator
from functools import cache

from replaybox._redaction import names
from replaybox._redaction.layouts import RuleFor, is_heading, name_in
from replaybox._redaction.names import Rule
from replaybox._redaction.shapes import Span, within

_OPTIONS = r"\b[^\n|;]{0,400}?[ \t]"
_WORD = r"""(?:"([^"\n$]++)"|'([^'\n]++)'|([^\s"'$<`-][^\s"';]*+))"""
_LOGIN = r"""(?:"[^":\n]*+:([^"\n$]++)"|'[^':\n]*+:([^'\n]++)'|[^\s"':]*+:""" + _WORD + ")"
_SQL_TEXT = r"'((?:[^'\n]|'')++)'"
# Each syntax, under a piece of text that it always contains in lower case. Its last group is the secret.
_PASSWORDS = {
    "curl": rf"\bcurl{_OPTIONS}(?:-[A-Za-z]{{0,4}}[uU] ?|--(?:proxy-)?user[ =]){_LOGIN}",
    "--auth": rf"--auth[ =]{_LOGIN}",
    " -a ": rf"\bhttps?(?= ){_OPTIONS}-a {_LOGIN}|\bredis-cli{_OPTIONS}-a {_WORD}",
    "mysql": rf"(?<![\w=-])mysql(?:dump|admin)?(?= ){_OPTIONS}-p(?!\d+:|ort\b){_WORD}",
    "mariadb": rf"(?<![\w=-])mariadb(?:-dump)?(?= ){_OPTIONS}-p(?!\d+:|ort\b){_WORD}",
    "sshpass": rf"\bsshpass -p ?{_WORD}",
    " -p ": rf"\b(?:(?:docker|podman|az|oc|cf|registry) login|mongo(?:sh|dump|restore)(?= )){_OPTIONS}-p {_WORD}",
    "@tcp(": r"\w:([^\s:@]{1,256})@tcp\(",
    "identified ": rf"(?i)\bidentified (?:with \w+ )?by {_SQL_TEXT}",
    "password '": rf"(?i)\b(?:create|alter) (?:user|role) [^\n;]{{1,200}}?password {_SQL_TEXT}",
    "machine ": r"\bmachine \S++\s++login \S++\s++password (\S++)",
}
_HINTS = (*_PASSWORDS, '"-a"', '"-p"')
_QUOTE = r"""\\?["']?"""
# A name and then a value, as in an HTML field, a list of variables in YAML, or `fill("#password", "...")`.
_NAME_THEN_VALUE = (
    rf"""(?i)\b(?:name|key|type|id){_QUOTE}[:=] ?{_QUOTE}([\w./-]{{1,100}}+){_QUOTE}(?:[^<>{{}}\n]{{0,100}}?|\s++)"""
    rf"""\bvalue{_QUOTE}[:=] ?(?:\\?"([^"\\\n]++)|'([^'\n]++)|([^\s"',<>{{}}]++))"""
)
_CALL = r"""\.(?:fill|type|setdefault|setenv|getenv)\((?:"([^"\n]{1,100})"|'([^'\n]{1,100})'), ?["']([^"'\n]++)["']"""
_SENTENCE = r"""(?i)\b(password|passcode|passphrase|api[ _]key|access[ _]token) is:? ["'`]?([^\s"'`,;]++)"""
_INSERT = r"(?i)\binsert\s+into\s+[^\s(]++\s*+\(([^()]{1,2000})\)\s*+values\s*+"
_SQL_ROW = r"\(((?:'(?:[^']|'')*+'|[^'()]|\([^()]*+\))*+)\)\s*+,?\s*+"
_SQL_CELL = r"(?:^|,)\s*+(?:'((?:[^']|'')*+)'|(?:[^,(]|\([^()]*+\))*+)"
_RULE_LINE = r"[\s|+:=-]*"
_compiled = cache(re.compile)


def passwords(text: str) -> Iterator[Span]:
    """Where a command or a statement is given a password that nothing names."""
    lowered = text.lower()
    for hint, pattern in _PASSWORDS.items():
        if hint in lowered:
            for match in _compiled(pattern).finditer(text):
                yield from within(text, match.span(match.lastindex or 0), Rule.SECRET)


def has_hint(text: str) -> bool:
    """A quick test that holds for any piece of a text, or any list of words, in which `passwords` finds one."""
    lowered = f'"{text.lower()}"'
    return any(map(lowered.__contains__, _HINTS))


def named(text: str, rule_for: RuleFor) -> Iterator[Span]:
    """Where a secret stands apart from its name."""
    lowered = text.lower()
    if "value" in lowered:
        for match in _compiled(_NAME_THEN_VALUE).finditer(text):
            yield from within(text, match.span(match.lastindex or 0), rule_for(match[1]))
    for match in _compiled(_CALL).finditer(text) if "(" in text else ():
        yield from within(text, match.span(3), rule_for(name_in(match[1] or match[2])))
    for match in _compiled(_SENTENCE).finditer(text) if " is" in lowered else ():
        value = match[2].rstrip(".)")
        if names.has_digit(value) and not (value[0].isdigit() and not value.isalnum()) and not names.is_prose(value):
            yield from within(
                text, (match.start(2), match.start(2) + len(value)), min(rule_for(match[1]), Rule.PERHAPS)
            )
    if "insert" in lowered:
        yield from _inserted(text, rule_for)
    if "\n" in text:
        yield from _in_tables(text, rule_for)


def _inserted(text: str, rule_for: RuleFor) -> Iterator[Span]:
    for statement in _compiled(_INSERT).finditer(text):
        rules = [rule_for(name.strip(' \n\t"`[]')) for name in statement[1].split(",")]
        position = statement.end()
        while any(rules) and (row := _compiled(_SQL_ROW).match(text, position)):
            position, offset = row.end(), row.start(1)
            for rule, cell in zip(rules, _compiled(_SQL_CELL).finditer(row[1]), strict=False):
                if cell[1]:
                    yield from within(text, (offset + cell.start(1), offset + cell.end(1)), rule)


def _in_tables(text: str, rule_for: RuleFor) -> Iterator[Span]:
    """The cells under a secret heading in CSV, or in a table as Markdown and SQL shells print it."""
    separator, rules, position = "", list[Rule](), 0
    for line in text.splitlines(keepends=True):
        start, position = position, position + len(line)
        if rules and line.strip() and _compiled(_RULE_LINE).fullmatch(line):
            continue
        if rules and len(cells := _cells(line, separator)) == len(rules):
            for rule, (begin, end) in zip(rules, cells, strict=True):
                if separator != "|" or not (" " in line[begin:end] or names.is_field_name(line[begin:end])):
                    yield from within(text, (start + begin, start + end), rule)
            continue
        separator, rules = next((each for each in "|\t,;" if each in line), ""), []
        # A sentence and a list of parameters have a space after each comma, and CSV has none.
        if separator and len(line) < 2000 and not (separator in ",;" and f"{separator} " in line):
            titles = [line[begin:end] for begin, end in _cells(line, separator)]
            is_pair = len(named_titles := list(filter(None, titles))) == 2 and rule_for(named_titles[0])
            # In code, a name is followed by a comma or indented by a tab. Only a printed table has empty edges.
            is_table = not is_pair and (separator == "|" or (len(named_titles) > 1 and titles[-1]))
            if is_table and all(map(is_heading, named_titles)) and any(map(rule_for, named_titles)):
                rules = [rule_for(title) for title in titles]


def _cells(line: str, separator: str) -> list[Span]:
    mark = re.escape(separator)
    found = _compiled(rf"""{mark} *+(?:"((?:[^"]|"")*+)"|([^{mark}\r\n]*+))""").finditer(separator + line)
    return [
        (match.start(group) - 1, match.start(group) - 1 + len(match[group].rstrip()))
        for match in found
        if (group := match.lastindex)
    ]
