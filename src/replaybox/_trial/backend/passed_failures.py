"""Find a failed request that a tool got past, but that spoils its answer: the answer quotes it, or lacks its part.

A retry makes up for a failure, and so does a fallback: one other request in its place. A tool that also asks its
endpoint for other pages or ids, or gets more answers beside it than it had failures, was gathering parts.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from replaybox._isolation.callers import Attempts, SentRequest
from replaybox._trial.backend.outage import outage_in, outage_of, outage_response
from replaybox._trial.backend.refusals import Outage
from replaybox._trial.tool_call import ToolCall
from replaybox._trial.tool_result import ToolResult
from replaybox._values import describe
from replaybox._values.walk import leaves

_ID = re.compile(r"(?<=./)(?!v\d+(/|$))[^/]*\d[^/]*")
"""A segment of a path, after the first, that has a digit and is no version."""
_SHORTEST_QUOTE = 8
"""Shorter text could be in the answer by chance."""


class _Request(NamedTuple):
    """A request as every layer of a client describes it."""

    host: tuple[str | None, int]
    method: str
    path: str
    rest: str

    @classmethod
    def of(cls, sent: SentRequest) -> _Request:
        url = urlsplit(str(sent.url))
        host = url.hostname, url.port or (443 if url.scheme == "https" else 80)
        return cls(host, sent.method.upper(), url.path, repr((url.query, sent.body)))

    def asks_the_same(self, other: _Request) -> bool:
        return (self.method, self.path, self.rest) == (other.method, other.path, other.rest)

    def has_endpoint_of(self, other: _Request) -> bool:
        return self.host == other.host and _ID.sub("", self.path) == _ID.sub("", other.path)

    def is_beside(self, other: _Request) -> bool:
        folders = (_ID.sub("", each.path).rpartition("/")[0] for each in (self, other))
        return self.method == other.method and len(set(folders)) == 1


def dropped_failure(attempts: Attempts) -> Outage | None:
    if len(attempts.requests) < 2:
        return None
    judged = [(sent, _outage_of(sent.ending)) for sent in list(attempts.requests)]
    if not any(outage for _, outage in judged):
        return None
    latest = {_Request.of(sent): outage for sent, outage in judged}
    answered = [request for request, outage in latest.items() if not outage]
    for request, outage in latest.items():
        if outage and sum(map(request.asks_the_same, answered)) != 1:
            beside = list(filter(request.is_beside, answered))
            failed_beside = sum(map(request.is_beside, latest)) - len(beside)
            if len(beside) > failed_beside or any(map(request.has_endpoint_of, beside)):
                return Outage(
                    f"{outage}, for {request.method} {request.path}, which it went on without", outage.retry_after
                )
    return None


def _outage_of(ending: object) -> Outage | None:
    return outage_in(ending) if isinstance(ending, Exception) else outage_response(ending)


def quoted_failure(attempts: Attempts, call: ToolCall, done: ToolResult) -> Outage | None:
    """A tool that makes several requests may pass on the error of one, though a later one succeeds."""
    failures: list[tuple[object, Outage]]
    failures = [(each, outage) for each in attempts.overcome if (outage := outage_of(each))]
    failures += [(each, outage) for each in attempts.earlier_responses if (outage := outage_response(each))]
    if not failures:
        return None
    # The agent may be reporting a failure of its own, which the tool only repeats.
    answer, given = json.dumps(describe(done.result)), json.dumps(call.record.encoded_args)
    answered = [each for each in (*attempts.earlier_responses, *attempts.endings) if not outage_response(each)]
    innocent = {quote for each in answered for quote in _quotes(each)}
    for failure, outage in failures:
        quotes = (quote for quote in set(_quotes(failure)) - innocent if len(quote) >= _SHORTEST_QUOTE)
        if any(quote in answer and quote not in given for quote in quotes):
            return outage
    return None


def _quotes(ending: object) -> Iterator[str]:
    """How an exception or the body of a response would show in an answer's JSON: whole, or by one of its sentences."""
    body = getattr(ending, "_content", None) or getattr(ending, "_body", None)
    texts = [body.decode(errors="replace")] if isinstance(body, bytes) else []
    with suppress(ValueError):
        if isinstance(parsed := json.loads(texts[0]) if texts else None, dict):
            yield json.dumps(parsed)
            texts += [leaf for _, leaf, _ in leaves(parsed) if isinstance(leaf, str) and " " in leaf]
    texts += [str(ending)] if isinstance(ending, BaseException) else []
    yield from (json.dumps(text)[1:-1] for text in texts)
