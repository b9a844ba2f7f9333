"""Tell a request that failed from an answer. No client library is imported."""

import errno
from collections.abc import Iterator

_TRANSPORT_ERRORS = {
    "builtins": {"ConnectionError", "TimeoutError"},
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
    "asyncpg": {"PostgresConnectionError"},
    "sqlalchemy": {"DisconnectionError", "TimeoutError"},
}
_UNREACHABLE = {errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN}


class Outage(Exception):
    """Raised by a way in whose request failed in a manner that says nothing about the world."""


def is_outage_status(status: object) -> bool:
    return isinstance(status, int) and (status in (401, 429) or 500 <= status <= 599)


def outage_in(error: BaseException) -> str | None:
    """The failed request behind an exception, if there is one."""
    for cause in causes(error):
        if isinstance(cause, Outage):
            return str(cause)
        if _is_transport_failure(cause) or is_outage_status(_status(cause)):
            return f"{type(cause).__name__}: {cause}"
    return None


def outage_response(value: object) -> str | None:
    """The failure that an HTTP response returned by a tool stands for, if any."""
    if type(value).__name__.endswith(("Response", "addinfourl")) and hasattr(value, "headers"):
        status = getattr(value, "status_code", None) or getattr(value, "status", None)
        return f"HTTP {status}" if is_outage_status(status) else None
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


def _status(error: BaseException) -> object:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    places = ((holder, name) for holder in (error, response) for name in ("status_code", "status", "http_status"))
    return next((found for holder, name in places if isinstance(found := getattr(holder, name, None), int)), None)
