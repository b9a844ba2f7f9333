"""Describe a request as a tool call's arguments, and make the request that changed arguments describe.

The arguments hold everything that could change the answer, and nothing that merely differs from one sending to the
next. Responses are in `answers`.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from replaybox._integrations.http import bodies, credentials, signing
from replaybox._integrations.http.bodies import Fields
from replaybox._integrations.http.endpoints import whole_url
from replaybox._integrations.http.messages import (
    Headers,
    Request,
    compress,
    decompress,
    header,
    split_url,
    with_header,
    with_readable_encodings,
    without,
)
from replaybox._redaction.secrets import MARK
from replaybox._trial.inputs.clients import matched_header

_SIGNING_PARAMETER = re.compile(r"x-(amz|goog)-(signature|date|credential|security-token)", re.IGNORECASE)
_OLD_SIGNING_PARAMETERS = ("AWSAccessKeyId", "Signature", "Expires")


def describe_request(request: Request) -> Fields:
    arguments: Fields = {"method": request.method, "url": request.address}
    if (query := request.query) and (matched := _split_query(query).matched):
        arguments["query"] = matched
    headers = dict(_matched_headers(tuple(request.headers), request.origin.authority))
    content_type = headers.pop("content-type", "")
    body: Fields = {}
    if request.body:
        plain = decompress(request.body, headers.get("content-encoding", ""))
        body, content_type = bodies.read_request_body(request.body if plain is None else plain, content_type)
        if content_type:
            headers["content-type"] = content_type
        if "form" in body:
            body["form"] = {name: signing.without_signatures(value) for name, value in body["form"].items()}
    if headers:
        arguments["headers"] = headers
    arguments.update(body)
    return arguments


class _Query(NamedTuple):
    """The parameters that are matched, and those that only sign the URL."""

    matched: Fields
    signing: Fields


def _split_query(query: str) -> _Query:
    matched = bodies.read_query(query)
    if "Signature=" not in query:
        return _Query(matched, {})
    old_style = _OLD_SIGNING_PARAMETERS if "AWSAccessKeyId" in matched else ()
    # A placeholder came from a recorded answer, so it is the same every time, and must be there to be revealed.
    names = [
        name
        for name, value in matched.items()
        if (name in old_style or _SIGNING_PARAMETER.fullmatch(name)) and MARK not in value
    ]
    return _Query(matched, {name: matched.pop(name) for name in names})


@lru_cache(maxsize=64)
def _matched_headers(sent: tuple[tuple[str, str], ...], authority: str) -> Mapping[str, Any]:
    headers: Fields = {}
    for sent_name, value in sent:
        name = matched_header(sent_name)
        if name is None or (name == "accept" and value == "*/*"):
            continue
        if name == "host" and value.lower() == authority:
            continue
        if name == "cookie":
            if not (value := credentials.read_cookies(value)):
                continue
        elif name == "authorization" and (basic := credentials.read_basic(value)):
            headers[name] = basic
            continue
        elif name == "authorization" and (key_id := signing.aws_key_id(value)):
            name, value = signing.AWS_KEY, key_id
        else:
            value = signing.without_signatures(value)
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def amend(request: Request, before: Fields, after: Fields) -> Request:
    """The request to send for the arguments `after`. What is as in `before`, the request's own, keeps its bytes."""
    origin, target, headers, body = request.origin, request.target, request.headers, request.body
    if MARK in header(headers, "cookie"):  # Only the cookies among the arguments have been revealed.
        headers = with_header(headers, "Cookie", after.get("headers", {}).get("cookie", ""))
    if changed := before != after:
        if _differ(before, after, "url", "fields", "query"):
            origin, target = split_url(whole_url(after))
            query = {**after.get("query", {}), **_split_query(request.query).signing}
            target += f"?{bodies.write_query(query)}" if query else ""
            headers = headers if origin == request.origin else without(headers, "host")
        matched = after.get("headers", {})
        for name, value in matched.items():
            if name != signing.AWS_KEY and value != before.get("headers", {}).get(name):
                text = value if isinstance(value, str) else credentials.write_basic(value)
                headers = with_header(headers, name, text)
        if _differ(before, after, *bodies.BODY_FIELDS):
            body, content_type = bodies.write_request_body(after, matched.get("content-type", ""))
            headers = with_header(without(headers, "content-md5"), "content-type", content_type)
            if "base64" not in after and matched.get("content-encoding") in ("gzip", "deflate"):
                body = compress(body, matched["content-encoding"])
    amended = signing.renew(Request(after["method"], origin, target, headers, body), changed=changed)
    is_posted = amended.method in ("POST", "PUT", "PATCH")
    amended.headers = list(_framed(tuple(amended.headers), len(amended.body), is_posted, origin.authority))
    return amended


def _differ(before: Mapping[str, Any], after: Mapping[str, Any], *names: str) -> bool:
    return any(before.get(name) != after.get(name) for name in names)


@lru_cache(maxsize=64)
def _framed(sent: tuple[tuple[str, str], ...], size: int, is_posted: bool, authority: str) -> Headers:
    """Headers for sending the body in one piece, and for getting an answer that can be read."""
    headers = without(with_readable_encodings(sent), "content-length", "expect", "transfer-encoding")
    if size or is_posted or header(sent, "content-length"):
        headers.append(("Content-Length", str(size)))
    return headers if header(headers, "host") else [("Host", authority), *headers]
