"""Tell from a name, and a look at its value, whether it holds a credential or data."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple


class Rule(IntEnum):
    """What a field's name says about its value."""

    DATA = 0
    COOKIES = 1
    # `SECRET_KEY_BASE` holds a secret and `PASSWORD_POLICY` does not, so only a generated value is hidden.
    GENERATED = 2
    # A `token` may be a word or a currency, and an `authorization` may be "approved": the value decides.
    PERHAPS = 3
    # A `pwd` is a password unless it is a folder.
    UNLESS_PATH = 4
    SECRET = 5
    # The user named the field, so all of it is hidden, whatever it holds.
    REDACT = 6


class Exempt(NamedTuple):
    """An entry of `redact` that says that the fields of this name hold plain data."""

    name: str


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_SECRET_ENDING = re.compile(
    r"(?:pass(?:word|wd|phrase|code)s?(?:confirm|confirmation|hash)?|secret(?:string|value)?"
    r"|(?:api|secret|private|access|signing|encryption|master|subscription|auth|account)keys?|(?:seed|recovery)phrase"
    r"|(?:access|refresh|auth|api|session|bearer|security|login)token|amzsignature)$"
)
_LOGIN = re.compile(r"(?<!get)(?<!last)(?:login|signin|authenticate)(?:user)?$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_PERHAPS = _set("auth authorization bearer credential credentials jwt pass secrets sig token")
_QUESTIONS = _set("allow can enable forgot has is needs require requires show use")
_ACTIONS = _set("change check get reset rotate set update verify")
_TOKENS_THAT_ARE_DATA = _set(
    "after before bos cancellation change client cls continuation continue cursor dedup delta end eos first forward "
    "idempotence idempotency last lock marker mask max min next offset pad page pagination paging per prev previous "
    "progress request resume resumption scroll sep sequence skip start starting stop sync unk version"
)
_NOT_THE_SECRET_ITSELF = _set(
    "algorithm arn backend cache count dir domain enabled endpoint expiry file header host id idempotency length limit "
    "max method mode name page partition path prefix primary provider public publishable region routing scheme sock "
    "sort timeout ttl type uri url user username version"
)
_COMMON = _set(
    "administrator anonymous changeit changeme database development disabled localhost optional password placeholder "
    "postgres postgresql production rabbitmq redacted required undefined username"
)
_NOTHING = re.compile(r"(?i)[\s*•.x-]*|none|null|true|false|\W*redacted\W*|\$\{\w+\}|\{\{?\s*\w+\s*\}?\}|<[\w -]+>")
_COMPLAINT = re.compile(r"(?i)\b(?:required|must|invalid|incorrect|too (?:short|long|weak)|cannot|missing|should)\b")
_FIELD_NAME = re.compile(r"[a-z]{1,11}|[a-z]+(?:_[a-z]+)+\d?|[a-z]+(?:[A-Z][a-z]+)+|[Xx](?:-[A-Za-z]+)+|[A-Z]{1,4}")
_PLAIN_PART = r"(?:[A-Z]?[a-z]{1,14}+\d{0,3}+|[A-Z]{1,14}+\d{0,3}+|\d{1,6}+[A-Za-z]{0,3}+)"
_SLUG = re.compile(rf"{_PLAIN_PART}(?:[-_]{_PLAIN_PART})++")
_GENERATED = re.compile(r"(?<![^\W_])(?=[^\W_]*?\d)(?=\d*+[a-zA-Z])[^\W_]{12}|^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-")
_ADDRESS = re.compile(r"www\..*|[\w.+-]+@[a-z-]+(?:\.[a-z]{2,})+|[a-z0-9.-]+\.[a-z]{2,}/.*")
_PATH = re.compile(
    r"(?:~|\.{1,2}|[A-Za-z]:)[/\\].*|/[a-z0-9_. -]+(?:/.*)?|/Users/.*|[\w./-]+\.(?:json|pem|key|txt|ya?ml)"
)

# Every name that has a rule contains one of these, in lower case. The pattern rules out common words.
HINTS = {
    "auth": re.compile("auth(?!or[^i])"),
    "bearer": None,
    "cookie": None,
    "credential": None,
    "jwt": None,
    "key": None,
    "pass": re.compile("pass(?!ed|eng|ing)"),
    "phrase": None,
    "pw": re.compile("pwd|(?<![a-z])pw(?![a-z])"),
    "secret": None,
    "secure": re.compile('secure(?:string|d?")'),
    "sensitive": None,
    "masked": None,
    "sig": re.compile("sig(?!n(?!ature))"),
    "token": re.compile("token(?!s|iz)"),
}


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """`apiKey`, `API_KEY` and `Api-Key` are one name."""
    return tuple(word.lower() for word in _WORD.findall(name))


@lru_cache(maxsize=4096)
def rule_for(name: str) -> Rule:
    words = [word for word in words_of(name) if not word.isdigit()] if has_hint(name.lower()) else []
    if not words or words[0] in _QUESTIONS:
        return Rule.DATA
    if _SECRET_ENDING.search("".join(words)):
        return Rule.PERHAPS if words[0] in _ACTIONS else Rule.SECRET
    if words[-1] in ("cookie", "cookies"):
        return Rule.COOKIES
    if words[-1] == "token" and not _TOKENS_THAT_ARE_DATA.isdisjoint(words):
        return Rule.DATA
    if words[-1] == "pass" and words[-2:-1] == ["boarding"]:
        return Rule.DATA
    if words[-1] in ("pw", "pwd"):
        return Rule.UNLESS_PATH
    return Rule.PERHAPS if words[-1] in _PERHAPS or words[-1] in ("csrftoken", "idtoken") else Rule.DATA


@lru_cache(maxsize=4096)
def rule_for_field(name: str) -> Rule:
    """Like `rule_for`, but a generated value is also hidden under the name of a secret variable."""
    if not has_hint(name.lower()):
        return Rule.DATA
    if (rule := rule_for(name)) or " " in name:
        return rule
    words = words_of(name)
    if words[0] in _QUESTIONS or not _TOKENS_THAT_ARE_DATA.isdisjoint(words):
        return Rule.DATA
    least = Rule.PERHAPS if name.isupper() and len(words) > 1 else Rule.SECRET
    return Rule.GENERATED if rule_for_variable(name) >= least else Rule.DATA


def is_doubtful(name: str, rule: Rule) -> bool:
    """Whether fields of this name often hold plain data, so that the user should hear when one is hidden."""
    if words_of(name)[-1:] == ("authorization",):
        return False  # It may be a payment's, but to exempt it would bare the header of that name too.
    return Rule.GENERATED <= rule <= Rule.UNLESS_PATH or (rule is Rule.SECRET and words_of(name) == ("secret",))


@lru_cache(maxsize=4096)
def rule_for_variable(name: str) -> Rule:
    """Looser than for fields: `STRIPE_KEY` and `API_KEY_STAGING` are secrets too."""
    words = words_of(name)
    if name == "PWD" or not words or words[-1] in _NOT_THE_SECRET_ITSELF:
        return Rule.DATA
    if any(rule_for("_".join(words[: end + 1])) is Rule.SECRET for end in range(len(words))):
        return Rule.SECRET
    if "key" in words:
        return Rule.PERHAPS if _NOT_THE_SECRET_ITSELF.isdisjoint(words) else Rule.DATA
    return Rule.PERHAPS if "pat" in words or "pwd" in words or not _PERHAPS.isdisjoint(words) else Rule.DATA


def has_hint(lowered: str) -> bool:
    for hint, pattern in HINTS.items():  # noqa: SIM110 (a generator costs as much as the search)
        if hint in lowered and (pattern is None or pattern.search(lowered)):
            return True
    return False


def holds_secret(rule: Rule, value: str) -> bool:
    """Whether a value under a name with this rule is to be hidden."""
    if rule is Rule.REDACT:
        return bool(value)
    if rule is Rule.DATA or _NOTHING.fullmatch(value):
        return False
    if rule is Rule.SECRET:
        # {"password": "This field is required."} is a backend's answer to a form.
        return not ((" " in value and _COMPLAINT.search(value)) or value.lower() in ("required", "missing"))
    if rule is Rule.UNLESS_PATH:
        return not (is_location(value) or value in ("/", "~")) and holds_secret(Rule.SECRET, value)
    if len(value.split()) > 1 or is_location(value) or value.lower() in _COMMON:
        return False
    if rule is Rule.GENERATED:
        return looks_generated(value)
    return len(value) >= (12 if value.isalpha() else 5 if has_digit(value) and not value.isdigit() else 8)


def hands_out_credential(tool: str, answer: str) -> bool:
    """Whether a tool's name, and an answer that is one generated-looking word, tell of a credential."""
    if len(answer) < 12 or _DATE.match(answer) or not (has_digit(answer) and holds_secret(Rule.PERHAPS, answer)):
        return False
    name = "".join(words_of(tool))
    # A payment's authorization and a visitor's pass are references that the agent has to quote.
    return bool(_LOGIN.search(name) or (rule_for(tool) and not name.endswith(("authorization", "pass"))))


def is_distinctive(secret: str) -> bool:
    """Whether the same characters elsewhere must be the secret, and not a word or number that happens to match."""
    shortest = 6 if has_digit(secret) and not secret.isdigit() else 8
    return len(secret) >= shortest and secret.lower() not in _COMMON


def looks_generated(value: str) -> bool:
    """Whether it is a UUID, or has a long run of both letters and digits."""
    return _GENERATED.search(value[:500]) is not None


def is_field_name(text: str) -> bool:
    return _FIELD_NAME.fullmatch(text) is not None


def is_slug(text: str) -> bool:
    """Whether it is words and short numbers joined together, as the name of a product or a resource is."""
    return _SLUG.fullmatch(text) is not None


def is_prose(value: str) -> bool:
    """Whether a word that follows "password:" in a sentence is a link, an address or a date."""
    return is_location(value) or bool(_DATE.match(value) or _ADDRESS.fullmatch(value))


def is_location(value: str) -> bool:
    return "://" in value or _PATH.fullmatch(value) is not None


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
