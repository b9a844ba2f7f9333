"""Make and tap `http.client` responses, which urllib, urllib3, requests and boto3 all read from."""

from collections.abc import Callable
from http.client import HTTPResponse
from io import BufferedReader, BytesIO
from typing import Any

from replaybox._integrations.http.messages import Response, read_all, unchunk, without
from replaybox._integrations.llm.exchange import Exchange


class _Playback:
    """As much of a socket as a response needs."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def makefile(self, mode: str) -> BufferedReader[BytesIO]:
        return BufferedReader(BytesIO(self._data))


def make_native(response: Response, method: str) -> HTTPResponse:
    headers = response.headers
    if response.cut_off:
        headers = [*without(headers, "content-length"), ("Content-Length", str(len(response.body) + 1))]
    lines = [f"HTTP/1.1 {response.status} {response.reason}", *(f"{name}: {value}" for name, value in headers), "", ""]
    socket: Any = _Playback("\r\n".join(lines).encode("latin-1", "replace") + response.body)
    native = HTTPResponse(socket, method=method)
    native.begin()
    return native


def read_whole(native: HTTPResponse, on_chunk: Callable[[], None]) -> bytes:
    return native.read() if native.length is not None else read_all(iter(native.read1, b""), on_chunk)


def tap(native: Any, exchange: Exchange | None) -> None:
    if exchange is None:
        return
    exchange.begin(native.status, native.getheaders(), _unchunked if getattr(native, "chunked", False) else None)
    if native.fp is None:
        exchange.finish()
    else:
        native.fp = _TappedFile(native.fp, exchange, native.chunked or native.length is not None)


def _unchunked(framed: bytes) -> bytes:
    return unchunk(framed)[0]


class _TappedFile:
    """Sits under the response, where every way of reading it meets."""

    def __init__(self, file: Any, exchange: Exchange, framed: bool) -> None:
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
            self._exchange.run_dry()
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
