"""Read a vcrpy cassette, with vcrpy. Its model requests give the prompt, and the others are calls."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from vcr.serialize import deserialize  # type: ignore[import-untyped]
from vcr.serializers import jsonserializer, yamlserializer  # type: ignore[import-untyped]

from replaybox._files import digest
from replaybox._integrations.http.arguments import describe_request
from replaybox._integrations.http.frozen_models import kind_of
from replaybox._integrations.http.messages import Headers, Request, Response, decompress, header, split_url, without
from replaybox._integrations.traces.conversation import Conversation
from replaybox._integrations.traces.model import Trace, TracedRequest


def read_cassette(path: Path, text: str, live_hosts: tuple[str, ...]) -> Trace:
    """Raises what vcrpy and its parsers raise for a damaged one."""
    requests, responses, *_ = deserialize(text, jsonserializer if text.lstrip()[:1] == "{" else yamlserializer)
    conversation, found, times, urls = Conversation(), [], [], []
    for number, (recorded, answer) in enumerate(zip(requests, responses, strict=True), 1):
        request = Request(
            recorded.method.upper(), *split_url(recorded.uri), _pairs(recorded.headers), _bytes(recorded.body)
        )
        response = _response(answer)
        times += _date(response) if response else []
        urls.append(f"{request.method} {request.address}")
        kind = kind_of(request, arguments := describe_request(request), live_hosts)
        if kind == "tool":
            found.append(TracedRequest(f"interaction {number}", request, response))
        elif kind == "model":
            conversation.read(arguments.get("json"), f"interaction {number}, ")
    # If the tools made requests, those are their calls. Otherwise only the model's messages tell of them.
    calls = [] if found else [each.traced() for each in conversation.calls]
    prompt = next(iter(conversation.prompts), path.stem)
    id = f"{path.stem}-{digest(prompt, *urls, *map(str, times))[:8]}"
    return Trace(id, path.name, prompt, next(iter(times), None), calls, found)


def _response(answer: Mapping[str, Any]) -> Response | None:
    """None if the cassette lacks part of its body."""
    headers = _pairs(answer["headers"])
    if "status_code" in answer:  # Older releases of vcrpy wrote this for httpx.
        status, reason, body = answer["status_code"], "", _bytes(answer["content"])
    elif "string" in answer["body"]:
        status, reason, body = (
            answer["status"]["code"],
            answer["status"].get("message"),
            _bytes(answer["body"]["string"]),
        )
    else:
        return None
    # Some clients show vcrpy a body that they have already unpacked.
    if (encoding := header(headers, "content-encoding")) in ("gzip", "deflate") and decompress(body, encoding) is None:
        if body.startswith(b"\x1f\x8b"):
            return None
        headers = without(headers, "content-encoding")
    return Response(int(status), str(reason or ""), headers, body)


def _date(response: Response) -> list[datetime]:
    with suppress(ValueError):
        time = parsedate_to_datetime(header(response.headers, "date"))
        return [time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)]
    return []


def _pairs(headers: Mapping[str, Any]) -> Headers:
    spread = ((name, values if isinstance(values, list | tuple) else [values]) for name, values in headers.items())
    return [
        (name, each.decode("latin-1") if isinstance(each, bytes) else str(each)) for name, all in spread for each in all
    ]


def _bytes(body: Any) -> bytes:
    if hasattr(body, "read"):
        body = body.read()
    if isinstance(body, Iterator | list):
        return b"".join(bytes([each]) if isinstance(each, int) else _bytes(each) for each in body)
    if not isinstance(body, str | bytes | None):
        raise TypeError("a body is neither text nor bytes")
    return body.encode() if isinstance(body, str) else body or b""
