"""Read what an HTTP client adds to each of its requests: its base URL, headers, parameters, cookies and user."""

import base64
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from replaybox._redaction.names import rule_for, rule_for_variable

NAMES = "*"
"""The part that lists the others, so that one which the recorded client lacked is noticed too."""
GROUPS = frozenset({"base_url", "auth", "headers", "params", "cookies", NAMES})

# A list of what to leave out, not of what to keep: an unknown header may well pick the tenant or the API's version.
_INCIDENTAL_HEADER = re.compile(
    r"""
    accept-encoding | connection | content-length | content-md5 | expect | keep-alive | te | transfer-encoding
    | proxy-.* | (.*-)?user-agent | x-goog-api-client | x-stainless-.* | amz-sdk-.*
    | x-amz-(content-sha256|security-token)
    | x-amz-checksum-(crc|sha).* | (x-(amz-|ms-|goog-)?)?date | (.*-)?(timestamp|nonce|signature(-256|-input)?)
    | traceparent | tracestate | baggage | b3 | x-b3-.* | x-datadog-.* | (sentry|langsmith)-trace | newrelic
    | .*-telemetry | x-cloud-trace-context | (.*-)?(request|correlation|trace|span)-?id
    """,
    re.VERBOSE,
)

type _Pairs = tuple[tuple[Any, Any], ...]


class Defaults(dict[str, Any]):
    """A client's settings, or one group of them. All count, mentioned or not. Equal clients share one."""


@lru_cache(maxsize=1024)
def matched_header(name: str) -> str | None:
    """The name in lower case, or None for a header that merely differs from one sending to the next."""
    name = name.lower()
    return None if _INCIDENTAL_HEADER.fullmatch(name) else name


def defaults_of(value: object) -> Defaults | None:
    """None unless it is an HTTP client."""
    kind: Any = type(value)
    return read(value) if (read := _reader_for(kind)) else None


@lru_cache(maxsize=1024)
def _reader_for(kind: Any) -> Callable[[Any], Defaults] | None:
    names = ((base.__module__.partition(".")[0].removesuffix("2"), base.__name__) for base in kind.__mro__)
    return next((_READERS[name] for name in names if name in _READERS), None)


def _of_httpx(client: Any) -> Defaults:
    # Its Basic credentials keep no name of the user.
    scheme, _, credentials = str(getattr(client.auth, "_auth_header", "")).partition(" ")
    user = None
    with suppress(ValueError):
        if scheme == "Basic":
            user = base64.b64decode(credentials).decode(errors="replace").partition(":")[0]
    params = tuple(client.params.multi_items())
    return _defaults(client.base_url, user, tuple(client.headers.raw), params, _own_cookies(client.cookies.jar))


def _of_requests(session: Any) -> Defaults:
    user = session.auth[0] if type(session.auth) is tuple else getattr(session.auth, "username", None)
    params = tuple((name, str(each)) for name, each in session.params.items()) if type(session.params) is dict else ()
    # Going through its headers by name takes several times as long.
    headers = session.headers._store.values() if hasattr(session.headers, "_store") else session.headers.items()
    return _defaults("", user, tuple(headers), params, _own_cookies(session.cookies))


def _of_aiohttp(session: Any) -> Defaults:
    user = getattr(getattr(session, "_default_auth", None), "login", None)
    return _defaults(session._base_url or "", user, tuple(session.headers.items()), (), ())


def _own_cookies(jar: object) -> _Pairs:
    """A cookie with a domain is taken for one that the backend has set."""
    own = getattr(jar, "_cookies", {}).get("")
    return tuple((name, each.value) for name, each in own.get("/", {}).items()) if own else ()


@lru_cache(maxsize=256)
def _defaults(base_url: object, user: object, headers: _Pairs, params: _Pairs, cookies: _Pairs) -> Defaults:
    sent = ((_as_text(name), value and _as_text(value)) for name, value in headers)
    groups = {
        "headers": Defaults((name, value) for name, value in sent if matched_header(name) and value != "*/*"),
        "params": Defaults((_as_text(name), value) for name, value in params),
        "cookies": Defaults(cookies),
    }
    names = _names_in(name for group in groups.values() for name in group)
    return Defaults(groups, base_url=str(base_url), auth=user, **{NAMES: names})


def _as_text(part: object) -> str:
    return part.decode("latin-1") if isinstance(part, bytes) else str(part)


def of_mapping(sent: dict[Any, Any]) -> Defaults:
    """For a dict that is passed as a request's headers, parameters or cookies."""
    found = Defaults((name, value) for name, value in sent.items() if type(name) is str and matched_header(name))
    return Defaults(found, **{NAMES: _names_in(found)})


def _names_in(names: Iterable[str]) -> str:
    """Replay may run with no credential at all, so those are left out."""
    return ", ".join(sorted(name for name in names if not (rule_for(name) or rule_for_variable(name))))


_READERS: dict[tuple[str, str], Callable[[Any], Defaults]] = {
    ("httpx", "BaseClient"): _of_httpx,
    ("requests", "Session"): _of_requests,
    ("aiohttp", "ClientSession"): _of_aiohttp,
    ("urllib3", "RequestMethods"): lambda pool: _defaults("", None, tuple(pool.headers.items()), (), ()),
}
