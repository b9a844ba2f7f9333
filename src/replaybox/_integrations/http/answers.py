"""Describe a response as a tool's answer, and make the response that an answer describes."""

import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from replaybox._errors import SandboxError
from replaybox._integrations.http import bodies
from replaybox._integrations.http.bodies import Fields
from replaybox._integrations.http.endpoints import INCIDENTAL
from replaybox._integrations.http.messages import Headers, Request, Response, compress, decompress, without
from replaybox._trial.backend.refusals import Outage, http_outage
from replaybox._trial.tool import STREAM
from replaybox._values import json_layout

_REASONS = {status.value: status.phrase for status in HTTPStatus}
_ANSWER_FIELDS = frozenset({"status", "location", "json", "text", "base64", *INCIDENTAL})
_NOT_KEPT = ("transfer-encoding", "connection", "keep-alive", "location")
_BODILESS = (204, 304)


def describe_response(response: Response) -> Fields:
    answer: Fields = {"status": response.status}
    if response.reason != _REASONS.get(response.status):
        answer["reason"] = response.reason
    body = response.body
    named = {name.lower(): value for name, value in response.headers}
    headers = response.headers if named.keys().isdisjoint(_NOT_KEPT) else without(response.headers, *_NOT_KEPT)
    if location := named.get("location"):
        # Not among the headers, which are never compared: it decides what the client does next.
        answer["location"] = location
    if (encoding := named.get("content-encoding")) and (plain := decompress(body, encoding)) is not None:
        body, answer["compressed"] = plain, encoding
        # Compressing again need not give the bytes that these were computed from.
        headers = [pair for pair in without(headers, "content-encoding") if "checksum" not in pair[0].lower()]
    answer.update(bodies.read_body(body))
    if "json" in answer and (layout := json_layout.layout_of(body, answer["json"])):
        answer["layout"] = layout
    elif "base64" in answer and named.get("content-type", "").startswith("text/") and b"\0" not in body:
        del answer["base64"]  # Text in an older encoding must stay open to redaction.
        answer.update(text=body.decode("latin-1"), layout={"charset": "latin-1"})
    answer["headers"] = dict(headers) if len(named) == len(response.headers) else bodies.gather(headers)
    return answer


def outage_of(answer: Mapping[str, Any]) -> Outage | None:
    """The outage that a described response stands for, if any."""
    return http_outage(answer["status"], answer["headers"].items(), answer.get("json", answer.get("text")))


def from_stub(value: Any) -> Fields:
    """A stub is a whole answer if it has a numeric `status` and only an answer's fields; else it is a 200's body."""
    if isinstance(value, Mapping) and type(value.get("status")) is int and value.keys() <= _ANSWER_FIELDS:
        answer = dict(value)
    elif isinstance(value, bytes):
        answer = {"status": 200, **bodies.read_body(value)}
    else:
        answer = {"status": 200, "text" if isinstance(value, str) else "json": value}
    content_type = "application/json" if "json" in answer else "text/plain; charset=utf-8"
    return {**answer, "headers": answer.get("headers", {"Content-Type": content_type})}


def make_response(answer: Any, request: Request) -> Response:
    try:
        status = int(answer["status"])
        body = bodies.write_body(answer)
        stored = answer.get("headers", {})
        headers: Headers = []
        if "location" in answer:
            headers.append(("Location", answer["location"]))
        if encoding := answer.get("compressed"):
            body = compress(body, encoding)
            headers.append(("Content-Encoding", encoding))
        bodiless = request.method == "HEAD" or status in _BODILESS
        has_repeats = list in map(type, stored.values())
        for name, value in bodies.spread(stored) if has_repeats else stored.items():
            lower = name.lower()
            # Redaction, or an edit, may have changed the body since these two were computed.
            if lower == "content-length" and not bodiless and STREAM not in answer:
                value = len(body)
            elif lower == "x-amz-crc32":
                value = zlib.crc32(body)
            headers.append((name, str(value)))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SandboxError(
            f"The answer to {request.label} is not an HTTP response ({error!r}). In its cassette line or stub, "
            'write it as {"status": 200, "json": ...}, or with "text" or "base64".'
        ) from None
    return Response(status, answer.get("reason", _REASONS.get(status, "")), headers, b"" if bodiless else body)
