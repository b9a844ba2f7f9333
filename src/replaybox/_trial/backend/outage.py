"""Tell a request that failed from an answer. No client library is imported.

What makes a reply an outage is in `refusals`.
"""

import errno
from collections.abc import Iterator, Mapping
from typing import Any
lazy from email.message import Message

from replaybox._trial.backend.refusals import Outage as Outage
from replaybox._trial.backend.refusals import http_outage

_TRANSPORT_ERRORS = {
    "builtins": {"ConnectionError", "TimeoutError"},
    "subprocess": {"TimeoutExpired"},
    "socket": {"gaierror", "herror"},
    "ssl": {"SSLError"},
    "http": {"IncompleteRead", "BadStatusLine"},
    "smtplib": {"SMTPServerDisconnected", "SMTPConnectError"},
    "httpx": {"TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"},
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError", "RetryError"},
    "urllib3": {"TimeoutError", "ProtocolError", "MaxRetryError", "ProxyError"},
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "botocore": {"ConnectionError", "HTTPClientError"},
    "openai": {"APIConnectionError"},
    "anthropic": {"APIConnectionError"},
    "redis": {"ConnectionError", "TimeoutError"},
    "pymongo": {"ConnectionFailure"},
    "psycopg": {"OperationalError"},
    "pymysql": {"OperationalError"},
    "asyncpg": {"PostgresConnectionError", "LockNotAvailableError", "TransactionRollbackError"},
    "sqlalchemy": {"DisconnectionError", "TimeoutError"},
}
_UNREACHABLE = {errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN}


def outage_in(error: BaseException) -> Outage | None:
    """The failed request behind an exception, if there is one."""
    return next(filter(None, map(outage_of, causes(error))), None)


def outage_of(error: BaseException) -> Outage | None:
    """The failed request that an exception is by itself, whatever led to it."""
    if isinstance(error, Outage):
        return error
    if (refusal := _refusal_in(error)) or _is_transport_failure(error) or _is_locked(error):
        return Outage(f"{type(error).__name__}: {error}", refusal.retry_after if refusal else 0)
    return None


def is_outage_name(name: str) -> bool:
    """For an exception of which only the name of its class is known."""
    return any(name in names for names in _TRANSPORT_ERRORS.values()) or name.endswith(("Timeout", "ConnectError"))


def outage_response(value: object) -> Outage | None:
    """The failure that an HTTP response returned by a tool stands for, if any."""
    if type(value).__name__.endswith(("Response", "addinfourl")) and hasattr(value, "headers"):
        refusal = _refusal_among(value)
        return refusal.of("HTTP") if refusal else None
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """An exception and all that led to it. `from None` hides a cause from readers, but it is still the cause."""
    seen, queue = set(), [error]
    while queue:
        if id(cause := queue.pop(0)) not in seen:
            seen.add(id(cause))
            yield cause
            queue += filter(None, [cause.__cause__, cause.__context__])
            queue += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()


def _is_transport_failure(error: BaseException) -> bool:
    return (isinstance(error, OSError) and error.errno in _UNREACHABLE) or any(
        # httpx2 and psycopg2 name their errors as their namesakes do.
        kind.__name__ in _TRANSPORT_ERRORS.get(kind.__module__.partition(".")[0].removesuffix("2"), ())
        for kind in type(error).__mro__
    )


def _is_locked(error: BaseException) -> bool:
    """Whether somebody else holds a SQLite database, or a file that was to be locked without waiting."""
    if type(error).__module__ == "sqlite3":
        return str(error).startswith(("database is locked", "database table is locked", "database schema is locked"))
    return isinstance(error, BlockingIOError) and error.errno == errno.EAGAIN


def _refusal_in(error: BaseException) -> Outage | None:
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return _refusal_among(error, response)
    sent = response.get("ResponseMetadata", {})  # botocore
    status = sent.get("HTTPStatusCode")
    return http_outage(status, sent.get("HTTPHeaders", {}).items(), response) if isinstance(status, int) else None


def _refusal_among(*holders: object) -> Outage | None:
    """Apply the rule to the parts of a response, under the names that the clients and SDKs give them."""

    def first(kind: Any, *names: str) -> Any:
        values = (getattr(holder, name, None) for holder in holders for name in names)
        return next((value for value in values if isinstance(value, kind)), None)

    if (status := first(int, "status_code", "status", "http_status")) is None:
        return None
    headers = first(Mapping | Message, "headers") or {}
    # Only a body that has already been read is looked at.
    return http_outage(status, headers.items(), first(bytes | dict, "_content", "_body", "body", "json_body"))
