"""Requests and responses as they cross the wire, whichever client made them."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol
lazy import gzip

from replaybox._isolation.waiting import Waiter

type Headers = list[tuple[str, str]]

DEFAULT_PORTS = {"http": 80, "https": 443}
_URL = re.compile(r"([^:/]+)://(?:[^/?#]*@)?(\[[^\]]*\]|[^:/?#]*)(?::(\d*))?(.*)", re.DOTALL)
_READABLE_ENCODINGS = ("gzip", "x-gzip", "deflate")


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a request goes."""

    scheme: str
    host: str
    port: int
    authority: str
    """The host, with the port unless it is the scheme's own."""


@lru_cache(maxsize=1024)
def origin_of(scheme: str, host: str, port: int | None) -> Origin:
    host = host.lower().strip("[]")
    usual = DEFAULT_PORTS.get(scheme, 0)
    name = f"[{host}]" if ":" in host else host
    return Origin(scheme, host, port or usual, name if port in (None, usual) else f"{name}:{port}")


def split_url(url: str) -> tuple[Origin, str]:
    """A URL's origin, and the path and query that follow it."""
    parts = _URL.fullmatch(url)
    if parts is None:
        return origin_of("http", "", None), url
    target = parts[4] if parts[4].startswith("/") else f"/{parts[4]}"
    return origin_of(parts[1].lower(), parts[2], int(parts[3]) if parts[3] else None), target


@dataclass(slots=True)
class Request:
    """A request with its whole body."""

    method: str
    origin: Origin
    target: str
    """The path and query, percent-encoded."""
    headers: Headers
    body: bytes

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> str:
        return self.target.partition("?")[2]

    @property
    def url(self) -> str:
        return f"{self.origin.scheme}://{self.origin.authority}{self.target}"

    @property
    def address(self) -> str:
        """The URL without its query."""
        return f"{self.origin.scheme}://{self.origin.authority}{self.path}"

    @property
    def label(self) -> str:
        """For messages. The query is left out, as it may hold a credential."""
        return f"{self.method} {self.origin.authority}{self.path}"


@dataclass(slots=True)
class Response:
    """A response with its whole body, still compressed if it came so."""

    status: int
    reason: str
    headers: Headers
    body: bytes
    cut_off: bool = False
    """The connection failed after `body`."""
    stream: Stream | None = None
    """The body, if it is read in parts."""


class Stream(Protocol):
    """A body that is read in parts."""

    async def read(self, wait: Waiter) -> bytes:
        """The next part, which is empty at the end."""

    def close(self) -> None: ...


def header(headers: Iterable[tuple[str, str]], wanted: str) -> str:
    """The value of a header, given its name in lower case; empty if it is absent."""
    for name, value in headers:
        if name.lower() == wanted:
            return value
    return ""


def without(headers: Headers, *unwanted: str) -> Headers:
    return [pair for pair in headers if pair[0].lower() not in unwanted]


def with_header(headers: Headers, name: str, value: str) -> Headers:
    """With this value in place of any other, or with none if it is empty."""
    return without(headers, name.lower()) + ([(name, value)] if value else [])


def as_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def with_readable_encodings(headers: Iterable[tuple[str, str]]) -> Headers:
    """Without the offer of codings that `decompress` cannot undo, so that the answer can be read and redacted."""
    return [(name, _readable(value) if name.lower() == "accept-encoding" else value) for name, value in headers]


def _readable(accepted: str) -> str:
    offers = [offer.strip() for offer in accepted.split(",")]
    return ", ".join(offer for offer in offers if offer.partition(";")[0] in _READABLE_ENCODINGS) or "identity"


def decompress(body: bytes, encoding: str) -> bytes | None:
    """The body with its Content-Encoding undone, or None if it has none that can be."""
    encoding = encoding.lower()
    if not body or encoding not in _READABLE_ENCODINGS:
        return None
    try:
        if encoding != "deflate":
            return gzip.decompress(body)
        return zlib.decompress(body, zlib.MAX_WBITS if body[0] & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS)
    except EOFError:  # A stream that the client stopped reading.
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(body)
    except OSError, zlib.error:
        return None


def compress(body: bytes, encoding: str) -> bytes:
    return zlib.compress(body, 1) if encoding.lower() == "deflate" else gzip.compress(body, 1, mtime=0)
