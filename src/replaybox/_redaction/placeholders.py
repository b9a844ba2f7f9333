"""Name a secret without giving it away, the same in every process and on every machine."""

import base64
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
lazy from concurrent.futures import ThreadPoolExecutor

from replaybox._values.stand_ins import MARK

__all__ = ["MARK", "PLACEHOLDER"]

_CLAIMS = r"eyJ[\w-]{1,1000}+\.eyJ[\w-]{1,16000}+\."
PLACEHOLDER = re.compile(
    rf"{MARK}(?:[0-9a-f]{{20}}|ENV-[A-Za-z0-9_]+(?:\.[a-z]+)?-END)|{_CLAIMS}{MARK}JWT[0-9a-f]{{20}}", re.ASCII
)
_SIGNED_TOKEN = re.compile(rf"({_CLAIMS})[\w-]{{8,}}", re.ASCII)
_VARIABLE = f"{MARK}ENV-"
_SALT = b"replaybox secret"
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_MOST_CACHED = 65_536
_MANY = 8


class Lookahead:
    """Once a piece of data has needed many slow digests, computes those of all its secrets on every core."""

    __slots__ = ("_count", "_find_secrets")

    def __init__(self, find_secrets: Callable[[], Iterable[str]]) -> None:
        self._find_secrets = find_secrets
        self._count = 0

    def note_slow_digest(self, secret: str) -> None:
        self._count += 1
        if self._count == _MANY and (cores := os.process_cpu_count() or 1) > 1:
            others = (each for each in self._find_secrets() if each != secret)
            # No thread can start while the interpreter shuts down.
            with suppress(RuntimeError), lookahead.set(None), ThreadPoolExecutor(cores) as pool:
                list(pool.map(for_value, islice(others, _MOST_CACHED // 2)))


lookahead: ContextVar[Lookahead | None] = ContextVar("replaybox_lookahead", default=None)


@lru_cache(maxsize=_MOST_CACHED)
def for_value(secret: str) -> str:
    """A digest, which is slow to compute if the secret might be guessed."""
    content = secret.encode(errors="surrogatepass")
    if _is_random(secret):
        digest = hashlib.blake2b(content, digest_size=10, salt=_SALT).digest()
    else:
        digest = hashlib.scrypt(content, salt=_SALT, n=2**12, r=8, p=1, dklen=10)
        if ahead := lookahead.get():
            ahead.note_slow_digest(secret)
    return MARK + digest.hex()


def with_claims(secret: str) -> str | None:
    """For a signed JWT, a placeholder that is one too: the same header and claims, and a digest for a signature."""
    match = _SIGNED_TOKEN.fullmatch(secret)
    # The three letters bring the signature to a length that is valid in base64.
    return match and f"{match[1]}{MARK}JWT{for_value(secret).removeprefix(MARK)}"


def claims_of(token: str) -> str:
    """The JSON in the middle of a JWT."""
    try:
        return base64.urlsafe_b64decode(token.split(".")[1] + "==").decode()
    except ValueError:
        return ""


def for_variable(name: str, spelling: str = "") -> str:
    suffix = f".{spelling}" if spelling else ""
    return f"{_VARIABLE}{re.sub('[^A-Za-z0-9_]', '_', name)}{suffix}-END"


def variable_of(placeholder: str) -> str | None:
    """The environment variable that a placeholder is named after."""
    return placeholder[len(_VARIABLE) : -len("-END")].partition(".")[0] if placeholder.startswith(_VARIABLE) else None


def outside_placeholders(text: str, change: Callable[[str], str]) -> str:
    if MARK not in text:
        return change(text)
    pieces = zip(PLACEHOLDER.split(text), [*PLACEHOLDER.findall(text), ""], strict=True)
    return "".join(change(piece) + placeholder for piece, placeholder in pieces)


def basic_password(credentials: str) -> str | None:
    """The password inside HTTP Basic credentials."""
    try:
        _, colon, password = base64.b64decode(credentials, validate=True).decode().partition(":")
    except ValueError:
        return None
    return password if colon else None


def _is_random(secret: str) -> bool:
    """Whether it was made by a machine: long, and changing often between cases and digits, as words do not."""
    return len(secret) >= 20 and " " not in secret and len(_RUN.findall(secret)) >= 10 and not basic_password(secret)
