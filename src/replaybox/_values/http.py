"""HTTP responses that a tool returns or that its exception carries, and their parts.

A response is stored as its status, URL and body, with headers under "$http". Of its request only the method and URL
are kept. Each library is taken from `sys.modules`: one of its classes is in hand, so it is loaded.
"""

import io
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any
lazy from http.client import HTTPMessage

from replaybox._values import classes, json_layout
from replaybox._values.forms import MAX_SIZE, Fields, Form, Refusal, Writer

type Pairs = Iterable[tuple[str, str]]


def form_of(cls: type) -> Form | None:
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        if found := _FORMS.get(f"{'httpx' if package == 'httpx2' else package}.{base.__name__}"):
            take_apart, build = found
            # A subclass of a response comes back as itself, but only the library's own constructor runs.
            return Form(take_apart, partial(build, partial(_construct, cls, base), sys.modules[package]))
    return None


def _construct(cls: type, base: Any, *args: object, **options: object) -> Any:
    value = classes.allocate(cls)
    base.__init__(value, *args, **options)
    return value


def _write(out: Writer, status: int, url: object, body: bytes | None, headers: Pairs, **details: object) -> Fields:
    data = out.fields({"status": status, "url": url and str(url)})
    if body:
        data |= _write_body(body, out)
    return data | {"$http": out.fields({"headers": _grouped(headers)} | {k: v for k, v in details.items() if v})}


def _write_body(body: bytes, out: Writer) -> Fields:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return {"content": out.value(body)}
    if len(body) <= MAX_SIZE and text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(text)
            # As data, which is easier to read and edit, but only if the exact bytes can be had back.
            if style := json_layout.style_of(text, parsed):
                return {"json": out.value(parsed), "$style": style}
    return {"text": out.value(text)}


def _read(fields: Fields, tags: Fields) -> tuple[bytes, list[tuple[str, str]], Fields]:
    """The body, the headers and the other details."""
    style = json_layout.STYLES[tags.get("$style") or "spaced"]
    text = style.write(fields["json"]) if "json" in fields else fields.get("text", "")
    body = bytes(memoryview(fields["content"])) if "content" in fields else text.encode()
    details = tags["$http"]
    headers = _ungrouped(details["headers"])
    if body and "content-encoding" not in {name.lower() for name, _ in headers}:
        # A placeholder or an edit changes the length.
        headers = [(name, str(len(body)) if name.lower() == "content-length" else value) for name, value in headers]
    return body, headers, details


def _grouped(headers: Pairs) -> Fields:
    grouped: dict[str, list[str]] = {}
    for name, value in headers:
        grouped.setdefault(str(name), []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in grouped.items()}


def _ungrouped(headers: Fields) -> list[tuple[str, str]]:
    return [(name, value) for name, all_ in headers.items() for value in (all_ if type(all_) is list else [all_])]


def _take_requests(response: Any, out: Writer) -> Fields:
    is_readable = response._content is not False or (out.may_read_streams and not response._content_consumed)
    return _write(
        out,
        response.status_code,
        response.url,
        response.content if is_readable else None,
        response.headers.items(),
        reason=response.reason,
        encoding=response.encoding,
        cookies=response.cookies.get_dict(),
        request=response.request,
        history=response.history,
    )


def _build_requests(make: Any, requests: Any, fields: Fields, tags: Fields) -> Any:
    body, headers, details = _read(fields, tags)
    response = make()
    response.status_code, response.url = fields["status"], fields["url"]
    response._content, response._content_consumed, response.raw = body, True, io.BytesIO(body)
    response.headers.update(headers)
    response.cookies.update(details.get("cookies", {}))
    response.reason, response.encoding = details.get("reason"), details.get("encoding")
    response.request, response.history = details.get("request"), details.get("history", [])
    return response


def _take_request(request: Any, out: Writer) -> Fields:
    return out.fields({"method": request.method, "url": str(request.url)})


def _build_prepared_request(make: Any, requests: Any, fields: Fields, _: Fields) -> Any:
    request = make()
    request.method, request.url = fields["method"], fields["url"]
    request.headers = requests.structures.CaseInsensitiveDict()
    return request


def _take_httpx(response: Any, out: Writer) -> Fields:
    if not hasattr(response, "_content") and not response.is_closed and out.may_read_streams:
        if not hasattr(response.stream, "__iter__"):
            raise Refusal("a response whose body has not been read", "Call `await response.aread()` in the tool.")
        response.read()
    request = response._request
    return _write(
        out,
        response.status_code,
        request and request.url,
        getattr(response, "_content", None),
        _httpx_pairs(response.headers),
        reason=response.reason_phrase,
        version=response.http_version,
        encoding=response.encoding if hasattr(response, "_content") else None,
        method=request and request.method,
        history=response.history,
    )


def _httpx_pairs(headers: Any) -> Pairs:
    return [(name.decode(headers.encoding), value.decode(headers.encoding)) for name, value in headers.raw]


def _httpx_raw(headers: Pairs) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]


def _build_httpx(make: Any, httpx: Any, fields: Fields, tags: Fields) -> Any:
    body, headers, details = _read(fields, tags)
    response = make(
        fields["status"],
        content=body,
        request=httpx.Request(details["method"], fields["url"]) if "method" in details else None,
        history=details.get("history"),
        extensions={"reason_phrase": details.get("reason", "").encode(), "http_version": details["version"].encode()},
    )
    # Set afterwards, or a body that is already decompressed would be decompressed again.
    response.headers = httpx.Headers(_httpx_raw(headers))
    response.elapsed = timedelta(0)
    if "encoding" in details:
        response.encoding = details["encoding"]
    return response


def _take_urllib3(response: Any, out: Writer) -> Fields:
    body = response.data if out.may_read_streams else response._body
    headers = [pair for pair in response.headers.items() if pair[0].lower() != "content-encoding"]
    return _write(out, response.status, response.url, body, headers, reason=response.reason, version=response.version)


def _build_urllib3(make: Any, urllib3: Any, fields: Fields, tags: Fields) -> Any:
    body, headers, details = _read(fields, tags)
    response = make(
        io.BytesIO(body),
        urllib3.HTTPHeaderDict(headers),
        fields["status"],
        version=details.get("version", 0),
        reason=details.get("reason"),
        request_url=fields["url"],
        preload_content=False,
        enforce_content_length=False,
    )
    response._body = body
    return response


def _peek(stream: Any, out: Writer) -> bytes | None:
    """The rest of a response that can be read only once, which is left as readable as it was."""
    if isinstance(stream, io.BytesIO):
        return None if stream.closed else stream.getvalue()[stream.tell() :]
    if not hasattr(stream, "chunked") or stream.fp is None:
        return None
    if not isinstance(stream.fp, io.BytesIO):
        if not out.may_read_streams:
            return None
        _refill(stream, stream.read(MAX_SIZE + 1))
    return _peek(stream.fp, out)


def _refill(response: Any, body: bytes) -> None:
    response.fp, response.length, response.chunked = io.BytesIO(body), len(body), False


def _take_urllib(response: Any, out: Writer) -> Fields:
    url, headers = getattr(response, "url", None), response.headers.items()
    return _write(out, response.status, url, _peek(response, out), headers, reason=response.reason)


def _build_urllib(make: Any, _: Any, fields: Fields, tags: Fields) -> Any:
    body, headers, details = _read(fields, tags)
    response = make(SimpleNamespace(makefile=lambda *_: None))
    _refill(response, body)
    response.status = response.code = fields["status"]
    response.url, response.reason, response.version = fields["url"], details.get("reason", ""), 11
    response.headers = _message(HTTPMessage(), headers)
    response.msg = response.reason if response.url else response.headers
    return response


def _take_urllib_error(error: Any, out: Writer) -> Fields:
    headers = error.headers.items() if error.headers else ()
    data = _write(out, error.code, error.filename, _peek(error.fp, out), headers, reason=error.msg)
    return {"$args": [], "$message": out.value(str(error))} | data


def _build_urllib_error(make: Any, _: Any, fields: Fields, tags: Fields) -> Any:
    body, headers, details = _read(fields, tags)
    reason = details.get("reason", "")
    return make(fields["url"], fields["status"], reason, _message(HTTPMessage(), headers), io.BytesIO(body))


def _message(message: Any, headers: Pairs) -> Any:
    for name, value in headers:
        message[name] = value
    return message


def _take_headers(headers: Any, out: Writer) -> Fields:
    return out.fields(_grouped(_httpx_pairs(headers) if hasattr(headers, "raw") else headers.items()))


def _take_url(url: object, out: Writer) -> Fields:
    return {"$value": out.value(str(url))}


_FORMS: dict[str, tuple[Callable[[Any, Writer], Fields], Callable[[Any, Any, Fields, Fields], Any]]] = {
    "http.HTTPMessage": (_take_headers, lambda make, _, fields, __: _message(make(), _ungrouped(fields))),
    "http.HTTPResponse": (_take_urllib, _build_urllib),
    "httpx.Headers": (_take_headers, lambda make, _, fields, __: make(_httpx_raw(_ungrouped(fields)))),
    "httpx.Request": (_take_request, lambda make, _, fields, __: make(fields["method"], fields["url"])),
    "httpx.Response": (_take_httpx, _build_httpx),
    "httpx.URL": (_take_url, lambda make, _, __, tags: make(tags["$value"])),
    "multidict.CIMultiDictProxy": (
        _take_headers,
        lambda _, multidict, fields, __: multidict.CIMultiDictProxy(multidict.CIMultiDict(_ungrouped(fields))),
    ),
    "requests.CaseInsensitiveDict": (lambda value, out: out.fields(value), lambda make, _, fields, __: make(fields)),
    "requests.PreparedRequest": (_take_request, _build_prepared_request),
    "requests.Response": (_take_requests, _build_requests),
    "urllib.HTTPError": (_take_urllib_error, _build_urllib_error),
    "urllib3.HTTPHeaderDict": (_take_headers, lambda make, _, fields, __: make(_ungrouped(fields))),
    "urllib3.HTTPResponse": (_take_urllib3, _build_urllib3),
    "yarl.URL": (_take_url, lambda _, yarl, __, tags: yarl.URL(tags["$value"], encoded=True)),
}
