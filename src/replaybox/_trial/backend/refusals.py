"""The one rule for whether a reply, over HTTP or MCP, says "not now" in place of an answer. Pure.

`outage` applies it to exceptions and response objects.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any
lazy from email.utils import parsedate_to_datetime

import msgspec

from replaybox._isolation.clock import real_now

_STATUSES = frozenset({401, 407, 408, 429, *range(500, 600)})
_SPENT = re.compile(r"(x-)?rate-?limit-remaining(-.+)?")
# Error codes, in lower case and with letters only. Those of AWS are the ones that botocore retries.
_CODE = re.compile(
    r"""
    ( \w*throttl(ed|ing) | \w*ratelimit(ed|exceeded|reached)? | toomanyrequests | slowdown | resourceexhausted
    | (provisionedthroughput|requestlimit|bandwidthlimit|dailylimit)exceeded | over(query|daily)limit
    | transactioninprogress | priorrequestnotcomplete | requesttimeout | serviceunavailable | overloaded
    | expiredtoken | tokenexpired | requestexpired | apikey(invalid|expired) | unrecognizedclient
    | invalid(clienttoken|accesskey)id | insufficientquota | billing(disabled|hardlimitreached)
    ) (exception|error)? | limitexceededexception
    """,
    re.VERBOSE,
)
_CODE_FIELDS = ("__type", "code", "Code", "type", "status", "reason", "error", "errorCode", "errorType", "error_code")
_NESTED_FIELDS = ("error", "Error", "errors", "details", "extensions", "data")
_XML_CODE = re.compile(r"<Code>([\w.]+)</Code>")
_ENVELOPE = frozenset({"error", "errors", "data", "extensions", "ok", "success", "message", "retry_after"})
_STATUS_LINES = "|".join(rf"{each.value}\W+(\w+ error\W+)?{each.phrase}" for each in HTTPStatus if each in _STATUSES)
_SAID_IN_TEXT = re.compile(
    rf"\b({_STATUS_LINES}|(HTTP|status)( code| error)?\W{{1,3}}(401|408|429|5\d\d)|too many requests|throttl(ed|ing)"
    r"|rate.?limit(ed|\W+(\w+ ){0,2}(exceeded|reached))|exceeded (\w+ ){0,3}rate.?limit)\b",
    re.IGNORECASE,
)
_LARGEST_ERROR = 1 << 16


class Outage(Exception):
    """Raised by a way in whose request failed in a manner that says nothing about the world."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The seconds for which the server asked to be left alone."""

    def of(self, subject: str) -> Outage:
        """The same outage, saying what met it."""
        return Outage(f"{subject} {self}", self.retry_after)


def is_outage_status(status: object) -> bool:
    """Whether the status is enough to tell."""
    return isinstance(status, int) and status in _STATUSES


def http_outage(status: int, headers: Iterable[tuple[str, str]] = (), body: Any = None) -> Outage | None:
    """The outage that a response stands for. `body` is its JSON, text or uncompressed bytes, if they are at hand."""
    if isinstance(body, bytes | str):
        body = _parsed(body)
    if status < 400:
        code = _refusing_code(body) if _is_only_an_error(body) else None
        return Outage(f"answered {status} with the error {code}", _retry_after(_by_name(headers))) if code else None
    named = _by_name(headers)
    if is_outage_status(status):
        why = ""
    elif code := _refusing_code([{"code": named.get("x-amzn-errortype", "").partition(":")[0]}, body]):
        why = f" with the error {code}"
    elif "retry-after" in named or (status == 403 and (_is_spent(named) or _SAID_IN_TEXT.search(str(body)))):
        why = " and asked to be tried later"
    else:
        return None
    return Outage(f"answered {status}{why}", _retry_after(named))


def mcp_outage(reply: Mapping[str, Any]) -> Outage | None:
    """The outage that an MCP result stands for, or a JSON-RPC error given as `{"error": ...}`.

    MCP has no code for throttling, so a server passes on what its own backend said: as data, or in the error's text.
    """
    data: list[Any]
    if isinstance(error := reply.get("error"), Mapping):
        texts, data = [str(error.get("message"))], [error]
    elif reply.get("isError"):
        texts = [str(block.get("text")) for block in reply.get("content") or () if isinstance(block, Mapping)]
        data = [reply.get("structuredContent"), *map(_parsed, texts)]
    else:
        return None
    said = next(filter(None, map(_SAID_IN_TEXT.search, texts)), None)
    if not (why := _refusing_code(data) or (said and said[0])):
        return None
    named = {name.lower().replace("_", ""): value for each in _errors(data) for name, value in each.items()}
    return Outage(f"answered with the error {why}", _retry_after({"retry-after": str(named.get("retryafter", ""))}))


def _by_name(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {str(name).lower(): str(value) for name, value in headers}


def _parsed(body: bytes | str) -> Any:
    if len(body) > _LARGEST_ERROR:
        return None
    try:
        return msgspec.json.decode(body)
    except ValueError, msgspec.DecodeError, RecursionError:
        return body if isinstance(body, str) else body.decode(errors="replace")


def _is_only_an_error(body: Any) -> bool:
    """A record may tell of an error, as a failed job does. An envelope with nothing else in it is one."""
    if isinstance(body, list):  # GraphQL batches its operations.
        return bool(body) and all(isinstance(each, dict) and ("errors" in each or "data" in each) for each in body)
    if isinstance(body, dict) and body.get("status") in ("OVER_QUERY_LIMIT", "OVER_DAILY_LIMIT"):  # Google Maps
        return True
    if not isinstance(body, dict) or not (body.get("error") or body.get("errors")):
        return False
    return "jsonrpc" in body or body.keys() <= _ENVELOPE


def _errors(value: Any) -> Iterator[Mapping[str, Any]]:
    """Each object that may name an error. Beside `errors`, `data` is GraphQL's payload and not about the error."""
    if isinstance(value, list):
        for item in value:
            yield from _errors(item)
    elif isinstance(value, Mapping):
        yield value
        for name in _NESTED_FIELDS:
            if name != "data" or ("code" in value and "errors" not in value):
                yield from _errors(value.get(name))


def _refusing_code(body: Any) -> str | None:
    texts = [each for each in (body if isinstance(body, list) else [body]) if isinstance(each, str)]
    codes = [error.get(name) for error in _errors(body) for name in _CODE_FIELDS]
    for code in (*codes, *_XML_CODE.findall("".join(texts))):
        name = str(code).rpartition("#")[2] if isinstance(code, str | int) else ""
        if name in ("429", "503") or _CODE.fullmatch(re.sub(r"[^a-z]", "", name.lower())):
            return name
    return None


def _is_spent(headers: Mapping[str, str]) -> bool:
    return any(value.strip() == "0" and _SPENT.fullmatch(name) for name, value in headers.items())


def _retry_after(headers: Mapping[str, str]) -> float:
    """`Retry-After` holds seconds or a date. GitHub gives the instant at which a spent limit is renewed instead."""
    asked = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(asked))
    with suppress(ValueError, TypeError):
        return max(0, (parsedate_to_datetime(asked) - real_now()).total_seconds())
    with suppress(ValueError, KeyError):
        return max(0, float(headers["x-ratelimit-reset"]) - real_now().timestamp()) if _is_spent(headers) else 0
    return 0
