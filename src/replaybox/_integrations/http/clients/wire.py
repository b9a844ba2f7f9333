"""Make and observe `http.client` responses, which urllib, urllib3, requests and boto3 all read from."""

import re
from collections.abc import Callable
from http.client import HTTPResponse
from io import BufferedReader, BytesIO
from types import SimpleNamespace
from typing import Any

from replaybox._integrations.http import router
from replaybox._integrations.http.messages import Response, without
from replaybox._integrations.http.model_exchange import ModelExchange

_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]+)[^\n]*\n")


def connect_unless_intercepting(connect: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if not router.is_intercepting():
        connect(*args, **kwargs)


def make_native(response: Response, method: str) -> HTTPResponse:
    headers = response.headers
    if response.cut_off:
        headers = [*without(headers, "content-length"), ("Content-Length", str(len(response.body) + 1))]
    lines = [f"HTTP/1.1 {response.status} {response.reason}", *(f"{name}: {value}" for name, value in headers), "", ""]
    data = "\r\n".join(lines).encode("latin-1", "replace") + response.body
    socket: Any = SimpleNamespace(makefile=lambda mode: BufferedReader(BytesIO(data)))
    native = HTTPResponse(socket, method=method)
    native.begin()
    return native


def observe(native: Any, exchange: ModelExchange | None) -> None:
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


class _ObservedFile:
    """Shows the exchange what is read from a response's file, which every way of reading the response uses."""

    def __init__(self, file: Any, exchange: ModelExchange, framed: bool) -> None:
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
