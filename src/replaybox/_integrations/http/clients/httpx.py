"""Hook httpx and its fork httpx2, sync and async."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from copy import copy
from functools import lru_cache, wraps
from operator import itemgetter
from typing import Any, ClassVar

from replaybox._integrations.http import router
from replaybox._integrations.http.messages import (
    Headers,
    Origin,
    Request,
    Response,
    origin_of,
    read_all,
    read_all_async,
)
from replaybox._integrations.llm.exchange import Exchange
from replaybox._isolation.network import unintercepted

# Transports that reach the network without passing through one of httpx's own.
_FOREIGN_TRANSPORTS = ("httpx_aiohttp", "httpx_curl_cffi", "pyreqwest")
_NOT_PLAIN = frozenset({b"content-encoding", b"set-cookie", b"set-cookie2"})
_lower_name = itemgetter(1)
_PLAIN_BODY = "_replaybox_plain_body"


def hook(httpx: Any) -> None:
    """Mock, WSGI and ASGI transports are left alone: they are code in this process, not a connection."""
    library = _Library(httpx)
    sync_send, async_send = httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request

    @wraps(sync_send)
    def handle_request(transport: Any, request: Any) -> Any:
        if router.is_intercepting():
            return _SyncLine(library, transport).handle_request(request)
        return sync_send(transport, request)

    @wraps(async_send)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        if router.is_intercepting():
            return await _AsyncLine(library, transport).handle_async_request(request)
        return await async_send(transport, request)

    # These two catch a transport that is wrapped in another. Clients are hooked as well, above the methods that
    # other recorders replace, so that one of those can never come between a trial and its cassette.
    httpx.HTTPTransport.handle_request = handle_request
    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request
    _hook_client(httpx.Client, library, _SyncLine)
    _hook_client(httpx.AsyncClient, library, _AsyncLine)
    _shorten_replay(httpx)


def _shorten_replay(httpx: Any) -> None:
    """httpx would spend most of a replayed request looking for absent cookies and streaming a body that is at hand."""
    extract, read_stream = httpx.Cookies.extract_cookies, httpx.Response.read

    @wraps(extract)
    def extract_cookies(jar: Any, response: Any) -> None:
        if not hasattr(response, _PLAIN_BODY):
            extract(jar, response)

    @wraps(read_stream)
    def read(response: Any) -> Any:
        if not hasattr(response, _PLAIN_BODY) or response.is_stream_consumed or response.is_closed:
            return read_stream(response)
        body = response._content = getattr(response, _PLAIN_BODY)
        response.is_stream_consumed = response.is_closed = True
        response._num_bytes_downloaded = len(body)
        response.stream.close()
        response.stream = httpx.ByteStream(body)  # The client's stream refers back, and so waits for the collector.
        return body

    httpx.Cookies.extract_cookies, httpx.Response.read = extract_cookies, read


def _hook_client(client: Any, library: _Library, line: type[_Line]) -> None:
    choose = client._transport_for_url

    @wraps(choose)
    def transport_for_url(self: Any, url: Any) -> Any:
        transport = choose(self, url)
        if router.is_intercepting() and (
            isinstance(transport, library.transports) or type(transport).__module__.startswith(_FOREIGN_TRANSPORTS)
        ):
            return line(library, transport)
        return transport

    client._transport_for_url = transport_for_url


class _Library:
    """One of the two libraries, with the stream classes that must derive from its own."""

    def __init__(self, httpx: Any) -> None:
        self.httpx = httpx
        self.transports = (httpx.HTTPTransport, httpx.AsyncHTTPTransport)
        self.failures = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError, httpx.ProxyError)
        bases = (httpx.SyncByteStream, httpx.AsyncByteStream)
        self.tapped = type("TappedStream", (_TappedStream, *bases), {})
        self.no_body = type("NoBody", (_NoBody, *bases), {})()
        self.cut_off = type("CutOffStream", (_CutOffStream, *bases), {"error": httpx.RemoteProtocolError})


def _read_headers(headers: Any) -> Headers:
    return list(map(_header_pair, headers._list))


# Most headers are the same in every request and response.
@lru_cache(maxsize=256)
def _header_pair(entry: tuple[bytes, bytes, bytes]) -> tuple[str, str]:
    return entry[0].decode("latin-1"), entry[2].decode("latin-1")


@lru_cache(maxsize=256)
def _header_entry(pair: tuple[str, str]) -> tuple[bytes, bytes, bytes]:
    """A header as httpx keeps it: its name, its name in lower case, and its value."""
    name = pair[0].encode("latin-1")
    return name, name.lower(), pair[1].encode("latin-1", "replace")


def _read_address(url: Any) -> tuple[Origin, str]:
    parts = url._uri_reference  # Its public properties encode what would only have to be decoded again.
    target = parts.path or "/"
    return origin_of(parts.scheme, parts.host, parts.port), target if parts.query is None else f"{target}?{parts.query}"


def _read_request(native: Any, body: bytes) -> Request:
    return Request(native.method, *_read_address(native.url), _read_headers(native.headers), body)


class _Line:
    """Stands in for a transport during one request."""

    native: Any

    def __init__(self, library: _Library, transport: Any) -> None:
        self.library = library
        self.transport = transport
        self.failures = library.failures

    def failure(self, kind: str) -> Exception:
        error: Exception = (self.library.httpx.ReadTimeout if kind == "timeout" else self.library.httpx.ConnectError)(
            router.PLAYED_FAILURE
        )
        return error

    def build(self, response: Response) -> Any:
        httpx = self.library.httpx
        built = httpx.Response(
            response.status,
            stream=(self.library.cut_off if response.cut_off else httpx.ByteStream)(response.body),
            extensions={"http_version": b"HTTP/1.1", "reason_phrase": response.reason.encode("ascii", "replace")},
        )
        built.headers._list = entries = list(map(_header_entry, response.headers))
        if not response.cut_off and _NOT_PLAIN.isdisjoint(map(_lower_name, entries)):
            setattr(built, _PLAIN_BODY, response.body)
        return built

    def _outgoing(self, request: Request) -> Any:
        httpx, native = self.library.httpx, self.native
        outgoing = object.__new__(type(native))
        vars(outgoing).update(vars(native))
        if _read_address(native.url) != (request.origin, request.target):
            outgoing.url = httpx.URL(request.url)
        outgoing.headers = httpx.Headers()
        outgoing.headers._list = list(map(_header_entry, request.headers))
        outgoing.stream = httpx.ByteStream(request.body) if request.body else self.library.no_body
        outgoing._content = request.body
        return outgoing

    def _tap(self, response: Any, exchange: Exchange | None) -> Any:
        if exchange is not None:
            exchange.begin(response.status_code, _read_headers(response.headers))
            response.stream = self.library.tapped(response.stream, exchange)
        return response

    @staticmethod
    def _whole(response: Any, body: bytes) -> Response:
        return Response(response.status_code, response.reason_phrase, _read_headers(response.headers), body)


class _SyncLine(_Line):
    def handle_request(self, native: Any) -> Any:
        self.native = native
        return router.answer(_read_request(native, native.read()), self)

    def forward(self, request: Request, exchange: Exchange | None) -> Any:
        return self._tap(self.transport.handle_request(self._outgoing(request)), exchange)

    def send(self, request: Request, late: bool, on_chunk: Callable[[], None]) -> Response:
        transport = with_own_pool(self.transport) if late else self.transport
        try:
            response = transport.handle_request(self._outgoing(request))
            try:
                return self._whole(response, read_all(response.stream, on_chunk))
            finally:
                response.stream.close()
        finally:
            if transport is not self.transport:
                transport.close()


class _AsyncLine(_Line):
    async def handle_async_request(self, native: Any) -> Any:
        self.native = native
        return await router.answer_async(_read_request(native, await native.aread()), self)

    async def forward(self, request: Request, exchange: Exchange | None) -> Any:
        return self._tap(await self.transport.handle_async_request(self._outgoing(request)), exchange)

    async def send(self, request: Request, late: bool, on_chunk: Callable[[], None]) -> Response:
        transport = with_own_pool(self.transport) if late else self.transport
        try:
            response = await transport.handle_async_request(self._outgoing(request))
            try:
                return self._whole(response, await read_all_async(response.stream, on_chunk))
            finally:
                await response.stream.aclose()
        finally:
            if transport is not self.transport:
                await transport.aclose()


def with_own_pool(transport: Any) -> Any:
    """A transport with the same TLS and proxy settings, for when its client is closed or lives on another loop."""
    if not hasattr(transport, "_pool"):
        return transport
    twin = copy(transport)
    twin._pool = copy(transport._pool)
    twin._pool._connections, twin._pool._requests = [], []
    return twin


class _TappedStream:
    """Hands each chunk on as it arrives. Reading runs backstage, as HTTP/2 and TLS may write while they read."""

    def __init__(self, stream: Any, exchange: Exchange) -> None:
        self._stream = stream
        self._exchange = exchange
        self._chunks: Any = None

    def __iter__(self) -> Iterator[bytes]:
        self._chunks = self._chunks or iter(self._stream)
        while True:
            with self._exchange.watching(), unintercepted():
                chunk = next(self._chunks, None)
            if chunk is None:
                return self._exchange.run_dry()
            self._exchange.feed(chunk)
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._chunks = self._chunks or aiter(self._stream)
        while True:
            with self._exchange.watching(), unintercepted():
                chunk = await anext(self._chunks, None)
            if chunk is None:
                self._exchange.run_dry()
                return
            self._exchange.feed(chunk)
            yield chunk

    def close(self) -> None:
        if self._exchange.is_wanted_whole:
            with suppress(Exception):
                for _ in self:
                    pass
        self._exchange.finish()
        with unintercepted():
            self._stream.close()

    async def aclose(self) -> None:
        if self._exchange.is_wanted_whole:
            with suppress(Exception):
                async for _ in self:
                    pass
        self._exchange.finish()
        with unintercepted():
            await self._stream.aclose()


class _NoBody:
    """An empty `ByteStream` has one empty chunk, which the transport takes the trouble to send."""

    def __iter__(self) -> Iterator[bytes]:
        return iter(())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


class _CutOffStream:
    error: ClassVar[type[Exception]]

    def __init__(self, body: bytes) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        yield self._body
        raise self.error(router.PLAYED_FAILURE)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
