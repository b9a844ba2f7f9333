"""Make and observe `http.client` responses, which urllib, urllib3, requests and boto3 all read from."""

import re
from collections.abc import Callable
from http.client import HTTPResponse
from io import BufferedReader, BytesIO, RawIOBase
from types import SimpleNamespace
from typing import Any

from replaybox._integrations.http import router, streams
from replaybox._integrations.http.messages import Headers, Response, Stream, header, without
from replaybox._integrations.http.observed_exchange import Observer

_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]+)[^\n]*\n")


def connect_unless_intercepting(connect: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if not router.is_intercepting():
        connect(*args, **kwargs)


def framed_headers(response: Response) -> Headers:
    """These clients hand a body on as it comes only if it is chunked."""
    is_chunked = response.stream and not header(response.headers, "content-length")
    return [*response.headers, ("Transfer-Encoding", "chunked")] if is_chunked else response.headers


def socket_of(native: Any) -> Any:
    return getattr(getattr(getattr(native, "fp", None), "raw", None), "_sock", None)


def make_native(response: Response, method: str) -> HTTPResponse:
    headers = framed_headers(response)
    if response.cut_off:
        headers = [*without(headers, "content-length"), ("Content-Length", str(len(response.body) + 1))]
    lines = [f"HTTP/1.1 {response.status} {response.reason}", *(f"{name}: {value}" for name, value in headers), "", ""]
    data = "\r\n".join(lines).encode("latin-1", "replace") + response.body
    stream = response.stream
    file = _FileInParts(data, stream, is_chunked=headers is not response.headers) if stream else BytesIO(data)
    socket: Any = SimpleNamespace(makefile=lambda mode: BufferedReader(file))
    native = HTTPResponse(socket, method=method)
    native.begin()
    if stream:
        native.length = None  # Redaction may have changed it.
    return native


def observe(native: Any, exchange: Observer | None) -> None:
    if exchange is None:
        return
    exchange.begin(native.status, native.getheaders(), unchunk if getattr(native, "chunked", False) else bytes)
    if native.fp is None:
        exchange.finish()
    else:
        native.fp = _ObservedFile(native.fp, exchange, native.chunked or native.length is not None)


def unchunk(framed: bytes) -> bytes:
    """The content of a chunked body, as far as it goes."""
    chunks: list[bytes] = []
    start = 0
    while (size_line := _CHUNK_SIZE.match(framed, start)) and (size := int(size_line[1], 16)):
        chunks.append(framed[size_line.end() : size_line.end() + size])
        start = size_line.end() + size + len(b"\r\n")
    return b"".join(chunks)


class _FileInParts(RawIOBase):
    """A response's head, and then each part of its body when it is asked for."""

    def __init__(self, head: bytes, stream: Stream, *, is_chunked: bool) -> None:
        self._unread = BytesIO(head)
        self._stream = stream
        self._is_chunked = is_chunked

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._unread.readinto(buffer):
            return size
        part = next(streams.read_blocking(self._stream), b"")
        self._unread = BytesIO(b"%x\r\n%b\r\n" % (len(part), part) if self._is_chunked else part)
        return self._unread.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()


class _ObservedFile:
    """Shows the exchange what is read from a response's file, which every way of reading the response uses."""

    def __init__(self, file: Any, exchange: Observer, framed: bool) -> None:
        self._file = file
        self._exchange = exchange
        self._framed = framed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def _take(self, read: Callable[[int], bytes], size: int, exact: bool = False) -> bytes:
        with self._exchange.watching():
            data = read(size)
        self._exchange.feed(data)
        ran_short = len(data) < (size if exact else min(abs(size), 1))
        if ran_short and self._framed:  # A body with a length or chunks is never read past its end.
            self._exchange.fail(ConnectionError("the response was cut off"))
        elif ran_short or (exact and size < 0):
            self._exchange.end_of_stream()
        return data

    def read(self, size: int = -1) -> bytes:
        return self._take(self._file.read, size, exact=True)

    def read1(self, size: int = -1) -> bytes:
        return self._take(self._file.read1, size)

    def readline(self, size: int = -1) -> bytes:
        return self._take(self._file.readline, size)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._exchange.finish()
        self._file.close()
