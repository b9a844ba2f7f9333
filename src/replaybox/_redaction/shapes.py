"""Find secrets in running text: by their own shape, or by the name that they are assigned to."""

import re
from collections.abc import Callable, Iterator
from functools import cache

from replaybox._redaction import names
from replaybox._redaction.names import Rule
from replaybox._redaction.placeholders import MARK, basic_password

type Span = tuple[int, int]

SHORTEST = 8
_URL_PASSWORD = r"""://[^\s/:@"'?#]*+:([^\s/"'?#]{1,256})@"""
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
    "PRIVATE KEY": (
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
        r"(?:[\w+/=\s\\:,]|-(?!-))++(?:-----END [A-Z ]+-----)?"
    ),
    # The prefixes of other services' tokens, which end in an underscore or a hyphen.
    "_": (
        r"(?:shp(?:at|ca|pa|ss)|do[por]_v1|lin_(?:api|oauth)|ntn|secret|sbp|sb_secret|glsa|glc|dckr_pat|r8|pcsk|figd"
        r"|sntry[su]|lsv2_(?:pt|sk)|pscale_(?:tkn|pw|oauth)|rubygems)_(?=[\w-]{0,40}?[A-Za-z0-9]{20})[\w=-]{24,}"
    ),
    "-": (
        r"(?:gl(?:dt|rt|ft|ptt|cbt|oas|soat|agent)|xapp|xai|pplx|tvly|nvapi|GOCSPX|sq0(?:atp|csp)|PMAK|xkeysib|pul"
        r"|pat-(?:na|eu)1|AGE-SECRET-KEY)-(?=[\w-]{0,40}?[A-Za-z0-9]{12})[\w-]{24,}"
    ),
    "hvs.": r"hvs\.[\w-]{24,}",
    "dp.": r"dp\.(?:pt|st|sa|ct)\.[\w.-]{40,}",
    "dapi": r"dapi[0-9a-f]{32}",
    "ATATT3": r"ATATT3[\w=-]{100,}",
    ":AA": r"(?:bot)?(?<!\d)(\d{8,10}:AA[\w-]{33})",
    "api/webhooks/": r"api/webhooks/\d+/([\w-]{16,})",
    "earer ": r"[Bb]earer +((?=[\w.~+/-]{0,40}\d|[\w.~+/-]{20}|[A-Za-z]++[_-][\w-]{8})[\w.~+/-]{5,}[\w~+/-]=*)",
    "Basic ": r"Basic +([A-Za-z0-9+/]{4,}={0,2})",
}
# Names that hold a credential in a URL, though they seldom do in JSON.
_URL_KEY = r"[?&]((?i:key|app_?id|app_?key|signature))=([\w%.+-]{16,}+=*+)(?!/)"
_SHAPES = _TOKENS | {"@": _URL_PASSWORD}
# Looking for one rare character is faster still.
_SIGNS = {"gh": "_", "xox": "-"}
_SEARCHES = [(_SIGNS.get(hint) or min(hint), hint, shape) for hint, shape in (_SHAPES | {"=": _URL_KEY}).items()]
# A token starts a word. An escape such as \n or %20 ends the word before it.
_WORD_START = re.compile(r"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})")

_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,64}+)(\\*+["'])?\]?[ \t]{0,8}([:=])(?!//|=)[ \t]{0,8}""")
_QUOTED = re.compile(r"""b?(?:"((?:[^"\\\n]|\\.)*+)"|'((?:[^'\\\n]|\\.)*+)'|\\+"([^"\n]*?)\\+")""")
_IN_QUERY = re.compile(r"""[^\s&;#"'<>\\]*+""")
_BARE = re.compile(r"""[^\s&;,"'<>\\(){}\[\]]*+""")
_ELEMENT_OR_OPTION = re.compile(r"""<([\w:-]{1,64}+)>([^<\n]*+)(?=</)|(?<!\S)--([\w-]{1,64}+) ++([^\s"'<-][^\s"']*+)""")
_REST_OF_LINE = re.compile(r"""[^\r\n"'\\]*+""")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|bot|api-?key|key) +(?=\S+$)")
_SCHEME_IN_TEXT = re.compile(r"""(?i)(?:bearer|basic|token|bot|api-?key) +[^\s"',;\\]+""")
_COOKIE = re.compile(r"([^\s=;,]++)=([^\s;,]+)")
_LOGIN_COOKIE = re.compile("(?i)sess|sid|auth|token")
_COOKIE_SETTINGS = frozenset({"domain", "expires", "max-age", "path", "priority", "samesite"})


@cache
def _compiled(shape: str) -> re.Pattern[str]:
    return re.compile(shape, re.ASCII)


def might_have_token(text: str) -> bool:
    for sign, hint, shape in _SEARCHES:  # noqa: SIM110 (a generator costs as much as the search)
        if sign in text and hint in text and _compiled(shape).search(text):
            return True
    return False


def tokens(text: str) -> Iterator[Span]:
    """Where the text has a credential of a well-known shape."""
    for hint, shape in _SHAPES.items():
        if hint not in text:
            continue
        for match in _compiled(shape).finditer(text):
            start = match.start()
            if hint == "k_":
                start -= 2 if text[start - 2 : start] == "gs" else 1
            if hint == "@":
                wanted = names.holds_secret(Rule.SECRET, match[1])
            elif hint in ("sk-", "_", "-") and names.is_slug(match[0]):
                wanted = False
            else:
                wanted = bool(_WORD_START.match(text, start)) and (hint != "Basic " or bool(basic_password(match[1])))
            if wanted:
                yield match.span(1) if match.re.groups else (start, match.end())


def url_keys(text: str) -> Iterator[tuple[str, Span]]:
    """Each generated value that a URL passes as its key, with the name that it has there."""
    for match in _compiled(_URL_KEY).finditer(text) if "=" in text else ():
        if names.looks_generated(match[2]) and "." not in match[2]:
            yield match[1], match.span(2)


def url_password(text: str) -> str | None:
    match = _compiled(_URL_PASSWORD).search(text)
    return match[1] if match else None


def assigned(text: str, rule_for: Callable[[str], Rule]) -> Iterator[Span]:
    """Where the text gives a secret to a name: in a URL, JSON, XML, a repr, a header, a setting or a command line."""
    done = 0
    for match in _ASSIGNMENT.finditer(text):
        if match.start() >= done and (rule := rule_for(match[1])):
            (start, done), is_literal = _value_after(match, rule)
            if is_literal:
                yield from within(text, (start, done), rule)
    if "</" not in text and "--" not in text:
        return
    for match in _ELEMENT_OR_OPTION.finditer(text):
        if match[1]:
            yield from within(text, match.span(2), rule_for(match[1]))
        elif _is_no_word(match[4]):
            yield from within(text, match.span(4), rule_for(match[3]))


def within_field(value: str, rule: Rule) -> Iterator[Span]:
    """The secret parts of a field's value. A scheme such as "Bearer" and the names of cookies stay readable."""
    if rule is Rule.COOKIES and "=" in value.rstrip("="):
        for cookie in _COOKIE.finditer(value):
            own = Rule.SECRET if _LOGIN_COOKIE.search(cookie[1]) and len(cookie[2]) > 2 else Rule.PERHAPS
            if cookie[1].lower() not in _COOKIE_SETTINGS and _is_new_secret(own, cookie[2]):
                yield cookie.span(2)
    elif rule is not Rule.REDACT and (scheme := _SCHEME.match(value)):
        if _is_new_secret(Rule.SECRET, value[scheme.end() :]):
            yield scheme.end(), len(value)
    elif _is_new_secret(rule, value):
        yield 0, len(value)


def _is_new_secret(rule: Rule, value: str) -> bool:
    return MARK not in value and names.holds_secret(rule, value)


def within(text: str, value: Span, rule: Rule) -> Iterator[Span]:
    """The secret parts of one stretch of a text."""
    offset, stop = value
    if rule:
        yield from ((offset + start, offset + end) for start, end in within_field(text[offset:stop], rule))


def _value_after(assignment: re.Match[str], rule: Rule) -> tuple[Span, bool]:
    """Where the value is, and whether it is a literal one. Prose and code assign too: `token = self.token`."""
    text, start, name = assignment.string, assignment.end(), assignment[1]
    if quoted := _QUOTED.match(text, start):
        return quoted.span(quoted.lastindex or 0), True
    if assignment[2] and assignment[3] == ":":
        return (start, start), False  # JSON, where replacing a bare value would break the syntax.
    if rule is Rule.COOKIES:
        return (start, _end_of(_REST_OF_LINE, text, start)), True
    if "authorization" in name.lower() and (scheme := _SCHEME_IN_TEXT.match(text, start)):
        return scheme.span(), True
    is_tight = assignment[0] == f"{name}="
    if is_tight and text[assignment.start() - 1 : assignment.start()] in "?&;#":
        return (start, _end_of(_IN_QUERY, text, start)), True
    end = _end_of(_BARE, text, start)
    if text.startswith(("(", "["), end):
        return (start, end), False
    value = text[start:end].rstrip(".")
    is_setting = is_tight and (name.isupper() or name.startswith("--") or text.startswith("&", end))
    if not is_tight and rule is not Rule.REDACT and names.is_prose(value):
        return (start, start), False  # A link may have secrets of its own, so the search goes on inside it.
    return (start, start + len(value)), rule is Rule.REDACT or is_setting or _is_no_word(value)


def _end_of(run: re.Pattern[str], text: str, start: int) -> int:
    match = run.match(text, start)
    return match.end() if match else start


def _is_no_word(value: str) -> bool:
    return len(value) >= 6 and (names.has_digit(value) or "-" in value)
