"""Find a failed request that a tool went on without, so that its answer lacks a part.

A retry makes up for a failure, and so does a fallback: one other request in its place. A tool that also asks its
endpoint for other pages or ids, or gets more answers beside it than it had failures, was gathering parts.
"""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from replaybox._isolation.callers import Attempts, SentRequest
from replaybox._trial.backend.outage import outage_in, outage_response
from replaybox._trial.backend.refusals import Outage

_ID = re.compile(r"(?<=./)(?!v\d+(/|$))[^/]*\d[^/]*")
"""A segment of a path, after the first, that has a digit and is no version."""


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
