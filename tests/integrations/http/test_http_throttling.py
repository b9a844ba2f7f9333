"""A reply that says "not now" is never stored, whatever its status, and one that only looks alike is."""

import time

import pytest
import requests
from support.http_backend import backend as backend

from replaybox import CassetteMiss, Sandbox, tool

REFUSALS = {
    "timeout": (408, {}, {}),
    "spent limit": (403, {"X_RateLimit_Remaining": "0"}, {}),
    "secondary limit": (403, {}, {"message": "You have exceeded a secondary rate limit."}),
    "Google's reason": (403, {}, {"error": {"errors": [{"reason": "userRateLimitExceeded"}]}}),
    "AWS in JSON": (400, {}, {"__type": "com.amazonaws.kinesis#ProvisionedThroughputExceededException"}),
    "AWS in XML": (400, {}, b"<Response><Error><Code>Throttling</Code></Error></Response>"),
    "expired key": (403, {"X_Amzn_ErrorType": "ExpiredTokenException:urn"}, {}),
    "GraphQL code": (200, {}, {"errors": [{"message": "No.", "extensions": {"code": "THROTTLED"}}]}),
    "GraphQL type": (200, {}, {"data": None, "errors": [{"type": "RATE_LIMITED"}]}),
    "Google Maps": (200, {}, {"results": [], "status": "OVER_QUERY_LIMIT"}),
    "envelope": (200, {}, {"ok": False, "error": "ratelimited"}),
}
ANSWERS = {
    "forbidden": (403, {"X_RateLimit_Remaining": "7"}, {"message": "Not yours."}),
    "the last request allowed": (404, {"X_RateLimit_Remaining": "0"}, {}),
    "a declined card": (402, {}, {"error": {"type": "card_error", "code": "credit_limit_exceeded"}}),
    "a failed job": (200, {}, {"id": "job", "error": {"code": "rate_limit_exceeded"}}),
    "GraphQL data": (200, {}, {"data": {"status": "THROTTLED"}, "errors": [{"type": "NOT_FOUND"}]}),
    "accepted": (202, {"Retry_After": "1"}, {}),
}


@tool
def send_in_tool(url):
    return requests.post(url)


@pytest.mark.parametrize("ask", [requests.post, send_in_tool], ids=["endpoint", "function"])
@pytest.mark.parametrize("name", REFUSALS | ANSWERS)
def test_only_an_answer_is_stored(cassette, backend, ask, name):
    status, headers, body = (REFUSALS | ANSWERS)[name]
    backend.routes["*"] = lambda handler: handler.reply(body, status, **headers)

    try:
        with Sandbox(cassette, mode="record"):
            ended = ask(backend.url).status_code
    except CassetteMiss as stop:
        ended = stop.cause

    assert ended == ("outage" if name in REFUSALS else status)


def test_a_read_is_tried_again_only_after_the_time_that_the_server_asked_for(cassette, backend):
    arrivals = []

    def answer(handler):
        arrivals.append(time.monotonic())
        handler.reply({}, 429 if len(arrivals) == 1 else 200, Retry_After=1)

    backend.routes["*"] = answer
    with Sandbox(cassette, mode="record"):
        assert requests.get(backend.url).status_code == 200

    assert arrivals[1] - arrivals[0] >= 1


@pytest.mark.parametrize("wait", ["3600", "Fri, 31 Dec 2100 23:59:59 GMT"])
def test_a_long_wait_is_not_sat_out_and_not_cut_short(cassette, backend, wait):
    backend.routes["*"] = lambda handler: handler.reply({}, 503, Retry_After=wait)

    with pytest.raises(CassetteMiss, match="asked to wait"), Sandbox(cassette, mode="record"):
        requests.get(backend.url)

    assert len(backend.seen) == 1
