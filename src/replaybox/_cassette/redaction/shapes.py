"""Find secrets in running text: by their own shape, or by the name that they are assigned to."""

import re
from collections.abc import Callable, Iterator

from replaybox._cassette.redaction import names
from replaybox._cassette.redaction.names import Rule
from replaybox._cassette.redaction.placeholders import MARK, basic_password

Span = tuple[int, int]

SHORTEST = 8
_URL_PASSWORD = re.compile(r"""://[^\s/:@"'?#]*+:([^\s/"'?#]{1,256})@""")
# Each shape, under a piece of text that it always contains. Searching for that first is many times faster.
_TOKENS = {
    "sk-": r"sk-(?=[\w-]{0,200}[0-9A-Z])[\w-]{20,}",
    "k_": r"k_(?:(?<=[sr]k_)(?:live|test)_[A-Za-z0-9]{10,}|(?<=gsk_)[A-Za-z0-9]{40,})",
    "whsec_": r"whsec_[A-Za-z0-9+/=]{20,}",
    "gh": r"gh[pousr]_[A-Za-z0-9]{20,}",
    "github_pat_": r"github_pat_\w{20,}",
    "glpat-": r"glpat-[\w-]{20,}",
    "xox": r"xox[abeprs]-[A-Za-z0-9-]{10,}",
    "hooks.slack": r"hooks\.slack\.com/services/\w+/\w+/(\w{16,})",
    "IA": r"A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])",
    "AIza": r"AIza[\w-]{30,}",
    "ya29.": r"ya29\.[\w.-]{20,}",
    "hf_": r"hf_[A-Za-z0-9]{30,}",
    "npm_": r"npm_[A-Za-z0-9]{30,}",
    "pypi-": r"pypi-AgE[\w-]{30,}",
    "SG.": r"SG\.[\w-]{16,}\.[\w-]{16,}",
    "eyJ": r"eyJ(?<![\w-]{3}eyJ)[\w-]{8,}+\.[\w-]{2,}+\.[\w-]*+",
    "PRIVATE KEY": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:[\w+/=\s\\:,]|-(?!-))++(?:-----END [A-Z ]+-----)?",
    "earer ": r"[Bb]earer +((?=[\w.~+/-]{0,40}\d|[\w.~+/-]{20}|[A-Za-z]++[_-][\w-]{8})[\w.~+/-]{5,}[\w~+/-]=*)",
    "Basic ": r"Basic +([A-Za-z0-9+/]{4,}={0,2})",
}
_SHAPES = {hint: re.compile(shape, re.ASCII) for hint, shape in _TOKENS.items()} | {"@": _URL_PASSWORD}
# A token starts a word. An escape such as \n or %20 ends the word before it.
_WORD_START = re.compile(r"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})")

_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,64}+)(\\*+["'])?\]?[ \t]{0,8}([:=])(?!//|=)[ \t]{0,8}""")
_QUOTED = re.compile(r"""b?(?:"((?:[^"\\\n]|\\.)*+)"|'((?:[^'\\\n]|\\.)*+)'|\\+"([^"\n]*?)\\+")""")
_IN_QUERY = re.compile(r"""[^\s&;#"'<>\\]*+""")
_BARE = re.compile(r"""[^\s&;,"'<>\\(){}\[\]]++(?![(\[])""")
_REST_OF_LINE = re.compile(r"""[^\r\n"'\\]*+""")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|bot|api-?key|key) +(?=\S+$)")
_SCHEME_IN_TEXT = re.compile(r"""(?i)(?:bearer|basic|token|bot|api-?key) +[^\s"',;\\]+""")
_COOKIE = re.compile(r"([^\s=;,]++)=([^\s;,]+)")
_COOKIE_SETTINGS = frozenset({"domain", "expires", "max-age", "path", "priority", "samesite"})


def might_have_token(text: str) -> bool:
    for hint, shape in _SHAPES.items():  # noqa: SIM110 (a generator costs as much as the search)
        if hint in text and shape.search(text):
            return True
    return False


def tokens(text: str) -> Iterator[Span]:
    """Where the text has a credential of a well-known shape."""
    for hint, shape in _SHAPES.items():
        for match in shape.finditer(text) if hint in text else ():
            start = match.start()
            if hint == "k_":
                start -= 2 if text[start - 2 : start] == "gs" else 1
            if hint == "@":
                wanted = names.holds_secret(Rule.SECRET, match[1])
            else:
                wanted = bool(_WORD_START.match(text, start)) and (hint != "Basic " or bool(basic_password(match[1])))
            if wanted:
                yield match.span(1) if shape.groups else (start, match.end())


def url_password(text: str) -> str | None:
    match = _URL_PASSWORD.search(text)
    return match[1] if match else None


def assigned(text: str, rule_for: Callable[[str], Rule]) -> Iterator[Span]:
    """Where the text gives a secret to a name: in a query string, JSON, a repr, a header line or a settings file."""
    done = 0
    for match in _ASSIGNMENT.finditer(text):
        if match.start() >= done and (rule := rule_for(match[1])) and (value := _value_after(match, rule)):
            start, done = value
            for begin, end in within_field(text[start:done], rule):
                yield start + begin, start + end


def within_field(value: str, rule: Rule) -> Iterator[Span]:
    """The secret parts of a field's value. A scheme such as "Bearer" and the names of cookies stay readable."""
    if rule is Rule.COOKIES and "=" in value.rstrip("="):
        for cookie in _COOKIE.finditer(value):
            if cookie[1].lower() not in _COOKIE_SETTINGS and _is_new_secret(Rule.PERHAPS, cookie[2]):
                yield cookie.span(2)
    elif rule is not Rule.REDACT and (scheme := _SCHEME.match(value)):
        if _is_new_secret(Rule.SECRET, value[scheme.end() :]):
            yield scheme.end(), len(value)
    elif _is_new_secret(rule, value):
        yield 0, len(value)


def _is_new_secret(rule: Rule, value: str) -> bool:
    return MARK not in value and names.holds_secret(rule, value)


def _value_after(assignment: re.Match[str], rule: Rule) -> Span | None:
    text, start = assignment.string, assignment.end()
    if quoted := _QUOTED.match(text, start):
        return quoted.span(quoted.lastindex or 0)
    if assignment[2] and assignment[3] == ":":
        return None  # JSON, where replacing a bare value would break the syntax.
    if assignment[0].endswith(f"{assignment[1]}=") and rule is not Rule.COOKIES:
        match = _IN_QUERY.match(text, start)
        before = text[assignment.start() - 1 : assignment.start()]
        if match and (before in ("", "?", "&", ";", "#") or text[match.end() : match.end() + 1] == "&"):
            return match.span()
    if match := _REST_OF_LINE.match(text, start) if rule is Rule.COOKIES else None:
        return match.span()
    if match := _SCHEME_IN_TEXT.match(text, start) if "authorization" in assignment[1].lower() else None:
        return match.span()
    if not (match := _BARE.match(text, start)):
        return None
    # Prose and code assign too: "Invalid password: try again", `token = self.token`.
    value = match[0].rstrip(".")
    is_setting = assignment[1].isupper() and assignment[0] == f"{assignment[1]}="
    if rule is Rule.REDACT or is_setting or (len(value) >= 6 and (names.has_digit(value) or "-" in value)):
        return start, start + len(value)
    return None
