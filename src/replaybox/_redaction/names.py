"""Tell from a name, and a look at its value, whether it holds a credential or data."""

import re
from enum import IntEnum
from functools import lru_cache


class Rule(IntEnum):
    """What a field's name says about its value."""

    DATA = 0
    COOKIES = 1
    # A `token` may be a word or a currency, and an `authorization` may be "approved": the value decides.
    PERHAPS = 2
    SECRET = 3
    # The user named the field, so all of it is hidden, whatever it holds.
    REDACT = 4


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_SECRET_ENDING = re.compile(
    r"(?:pass(?:word|wd|phrase|code)s?(?:confirm|confirmation|hash)?|secret(?:string|value)?"
    r"|(?:api|secret|private|access|signing|encryption|master|subscription|auth)keys?"
    r"|(?:access|refresh|auth|api|session|bearer|security|login)token|amzsignature)$"
)
_LOGIN = re.compile(r"(?<!get)(?<!last)(?:login|signin|authenticate)(?:user)?$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_PERHAPS = _set("auth authorization bearer credential credentials jwt pass pwd secrets sig token")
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
    "pwd": None,
    "secret": None,
    "sig": re.compile("sig(?!n(?!ature))"),
    "token": re.compile("token(?!s|iz)"),
}


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """`apiKey`, `API_KEY` and `Api-Key` are one name."""
    return tuple(word.lower() for word in _WORD.findall(name))


@lru_cache(maxsize=4096)
def rule_for(name: str) -> Rule:
    words = [word for word in words_of(name) if not word.isdigit()]
    if not words or words[0] in _QUESTIONS or not has_hint(name.lower()):
        return Rule.DATA
    if _SECRET_ENDING.search("".join(words)):
        return Rule.PERHAPS if words[0] in _ACTIONS else Rule.SECRET
    if words[-1] in ("cookie", "cookies"):
        return Rule.COOKIES
    if words[-1] == "token" and not _TOKENS_THAT_ARE_DATA.isdisjoint(words):
        return Rule.DATA
    if words[-1] == "pass" and words[-2:-1] == ["boarding"]:
        return Rule.DATA
    return Rule.PERHAPS if words[-1] in _PERHAPS or words[-1] in ("csrftoken", "idtoken") else Rule.DATA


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
    return Rule.PERHAPS if "pat" in words or not _PERHAPS.isdisjoint(words) else Rule.DATA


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
    if len(value.split()) > 1 or is_location(value) or value.lower() in _COMMON:
        return False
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


def is_location(value: str) -> bool:
    return "://" in value or _PATH.fullmatch(value) is not None


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
