"""Patch httpx and its fork httpx2, sync and async."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import AsyncExitStack, ExitStack, suppress
from copy import copy
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

from replaybox._integrations.http import router, streams
from replaybox._integrations.http.calls import PLAYED_FAILURE, Adapter
from replaybox._integrations.http.frozen_models import refuse_inside_tool
from replaybox._integrations.http.incoming import Incoming
from replaybox._integrations.http.messages import Headers, Origin, Request, Response, Stream, origin_of
from replaybox._integrations.http.observed_exchange import Observer
from replaybox._isolation.network import unintercepted
from replaybox._isolation.patches import Patch
from replaybox._isolation.waiting import AWAITING

# Transports that reach the network without passing through one of httpx's own.
_FOREIGN = ("httpx_aiohttp", "httpx_curl_cffi", "pyreqwest")
_NOT_PLAIN = frozenset({b"content-encoding", b"set-cookie", b"set-cookie2"})
_lower_name = itemgetter(1)
_PLAIN_BODY = "_replaybox_plain_body"


def list_patches(httpx: Any) -> Iterator[Patch]:
    """Mock, WSGI and ASGI transports are left alone: they are code in this process, not a connection."""
    library = _Library(httpx)

    def handle(original: Any, transport: Any, request: Any) -> Any:
        if router.is_intercepting():
            return _SyncAdapter(library, transport).handle_request(request)
        refuse_inside_tool(request.method, partial(_read_sent_request, request))
        return original(transport, request)

    async def handle_async(original: Any, transport: Any, request: Any) -> Any:
        if router.is_intercepting():
            return await _AsyncAdapter(library, transport).handle_async_request(request)
        refuse_inside_tool(request.method, partial(_read_sent_request, request))
        return await original(transport, request)

    def choose_transport(adapter: type[_HttpxAdapter], original: Any, client: Any, url: Any) -> Any:
        transport = original(client, url)
        connects = isinstance(transport, library.transports) or type(transport).__module__.startswith(_FOREIGN)
        return adapter(library, transport) if connects and router.is_intercepting() else transport

    def extract_cookies(original: Any, jar: Any, response: Any) -> None:
        if not hasattr(response, _PLAIN_BODY):
            original(jar, response)

    def read(original: Any, response: Any) -> Any:
        if not hasattr(response, _PLAIN_BODY) or response.is_stream_consumed or response.is_closed:
            return original(response)
        body = response._content = getattr(response, _PLAIN_BODY)
        response.is_stream_consumed = response.is_closed = True
        response._num_bytes_downloaded = len(body)
        response.stream.close()
        response.stream = httpx.ByteStream(body)  # The client's stream refers back, and so waits for the collector.
        return body

    # These two catch a transport that is wrapped in another.
    yield Patch(httpx.HTTPTransport, "handle_request", handle)
    yield Patch(httpx.AsyncHTTPTransport, "handle_async_request", handle_async)
    # These are above the methods that other recorders replace, so none can come between a trial and its cassette.
    yield Patch(httpx.Client, "_transport_for_url", partial(choose_transport, _SyncAdapter))
    yield Patch(httpx.AsyncClient, "_transport_for_url", partial(choose_transport, _AsyncAdapter))
    yield Patch(httpx.Client, "send", streams.note_if_asked_for)
    yield Patch(httpx.AsyncClient, "send", streams.note_if_asked_for_async)
    # httpx would spend most of a replayed request looking for absent cookies and streaming a body that is at hand.
    yield Patch(httpx.Cookies, "extract_cookies", extract_cookies)
    yield Patch(httpx.Response, "read", read)


class _Library:
    """One of the two libraries, with the stream classes that must derive from its own."""

    def __init__(self, httpx: Any) -> None:
        self.httpx = httpx
        self.transports = (httpx.HTTPTransport, httpx.AsyncHTTPTransport)
        self.failures = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError, httpx.ProxyError)
        bases = (httpx.SyncByteStream, httpx.AsyncByteStream)
        self.observed = type("ObservedStream", (_ObservedStream, *bases), {})
        self.fixed = type("FixedStream", (_FixedStream, *bases), {})
        self.in_parts = type("StreamInParts", (_StreamInParts, *bases), {})


def _read_headers(headers: Any) -> Headers:
    return list(map(_header_pair, headers._list))


# Most headers are the same in every request and response.
@lru_cache(maxsize=256)
def _header_pair(entry: tuple[bytes, bytes, bytes]) -> tuple[str, str]:
    name, _, value = entry
    return name.decode("latin-1"), value.decode("latin-1")


@lru_cache(maxsize=256)
def _header_entry(pair: tuple[str, str]) -> tuple[bytes, bytes, bytes]:
    """A header as httpx keeps it: its name, its name in lower case, and its value."""
    name, value = pair
    encoded = name.encode("latin-1")
    return encoded, encoded.lower(), value.encode("latin-1", "replace")


def _read_address(url: Any) -> tuple[Origin, str]:
    parts = url._uri_reference  # Its public properties encode what would only have to be decoded again.
    target = parts.path or "/"
    return origin_of(parts.scheme, parts.host, parts.port), target if parts.query is None else f"{target}?{parts.query}"


def _read_request(native: Any, body: bytes) -> Request:
    return Request(native.method, *_read_address(native.url), _read_headers(native.headers), body)


def _read_sent_request(native: Any) -> Request:
    """Without using up a body that is a stream."""
    return _read_request(native, getattr(native, "_content", b""))


class _HttpxAdapter(Adapter):
    """Stands in for a transport during one request."""

    native: Any

    def __init__(self, library: _Library, transport: Any) -> None:
        self.library = library
        self.transport = transport
        self.failures = library.failures

    def failure(self, kind: str, message: str = PLAYED_FAILURE) -> Exception:
        httpx = self.library.httpx
        error: type[Exception] = httpx.ReadTimeout if kind == "timeout" else httpx.ConnectError
        return error(message)

    def build(self, response: Response) -> Any:
        httpx = self.library.httpx
        stream = httpx.ByteStream(response.body)
        if response.cut_off:
            stream = self.library.fixed([response.body], httpx.RemoteProtocolError(PLAYED_FAILURE))
        elif response.stream:
            stream = self.library.in_parts(response.stream)
        extensions = {"http_version": b"HTTP/1.1", "reason_phrase": response.reason.encode("ascii", "replace")}
        built = httpx.Response(response.status, stream=stream, extensions=extensions)
        built.headers._list = entries = list(map(_header_entry, response.headers))
        if not (response.cut_off or response.stream) and _NOT_PLAIN.isdisjoint(map(_lower_name, entries)):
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
        # An empty `ByteStream` has one empty chunk, which the transport takes the trouble to send.
        outgoing.stream = httpx.ByteStream(request.body) if request.body else self.library.fixed([])
        outgoing._content = request.body
        return outgoing

    def _observe(self, response: Any, exchange: Observer | None) -> Any:
        if exchange is not None:
            exchange.begin(response.status_code, _read_headers(response.headers))
            response.stream = self.library.observed(response.stream, exchange)
        return response

    @staticmethod
    def _head(response: Any) -> Response:
        return Response(response.status_code, response.reason_phrase, _read_headers(response.headers), b"")


class _SyncAdapter(_HttpxAdapter):
    """The adapter for `Client`."""

    def handle_request(self, native: Any) -> Any:
        self.native = native
        return router.answer(_read_request(native, native.read()), self)

    def forward(self, request: Request, exchange: Observer | None) -> Any:
        return self._observe(self.transport.handle_request(self._outgoing(request)), exchange)

    def open(self, request: Request, is_late: bool) -> Incoming:
        with ExitStack() as stack:
            transport = with_own_pool(self.transport) if is_late else self.transport
            if transport is not self.transport:
                stack.callback(transport.close)
            response = transport.handle_request(self._outgoing(request))
            stack.callback(response.stream.close)
            cleanup = stack.pop_all()

        def chunks() -> Generator[bytes]:
            with cleanup:
                yield from response.stream

        return Incoming(self._head(response), chunks(), partial(_own_socket, response))


class _AsyncAdapter(_HttpxAdapter):
    """The adapter for `AsyncClient`."""

    async def handle_async_request(self, native: Any) -> Any:
        self.native = native
        return await router.answer_async(_read_request(native, await native.aread()), self)

    async def forward(self, request: Request, exchange: Observer | None) -> Any:
        return self._observe(await self.transport.handle_async_request(self._outgoing(request)), exchange)

    async def open(self, request: Request, is_late: bool) -> Incoming:
        async with AsyncExitStack() as stack:
            transport = with_own_pool(self.transport) if is_late else self.transport
            if transport is not self.transport:
                stack.push_async_callback(transport.aclose)
            response = await transport.handle_async_request(self._outgoing(request))
            stack.push_async_callback(response.stream.aclose)
            cleanup = stack.pop_all()

        async def chunks() -> AsyncGenerator[bytes]:
            async with cleanup:
                async for chunk in response.stream:
                    yield chunk

        return Incoming(self._head(response), chunks())


def _own_socket(response: Any) -> Any:
    """None under HTTP/2, where other requests share it."""
    network = response.extensions.get("network_stream")
    return network.get_extra_info("socket") if network and response.http_version != "HTTP/2" else None


def with_own_pool(transport: Any) -> Any:
    """A transport with the same TLS and proxy settings, for when its client is closed or lives on another loop."""
    if not hasattr(transport, "_pool"):
        return transport
    twin = copy(transport)
    twin._pool = copy(transport._pool)
    twin._pool._connections, twin._pool._requests = [], []
    return twin


class _ObservedStream:
    """Shows the exchange each chunk. Reading is unintercepted, as HTTP/2 and TLS may write while they read."""

    def __init__(self, stream: Any, exchange: Observer) -> None:
        self._stream = stream
        self._exchange = exchange
        self._chunks: Any = None

    def __iter__(self) -> Iterator[bytes]:
        self._chunks = self._chunks or iter(self._stream)
        while True:
            with self._exchange.watching(), unintercepted():
                chunk = next(self._chunks, None)
            if chunk is None:
                return self._exchange.end_of_stream()
            self._exchange.feed(chunk)
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._chunks = self._chunks or aiter(self._stream)
        while True:
            with self._exchange.watching(), unintercepted():
                chunk = await anext(self._chunks, None)
            if chunk is None:
                self._exchange.end_of_stream()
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


class _StreamInParts:
    """Yields each part of a body when it is asked for."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        return streams.read_blocking(self._stream)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while part := await self._stream.read(AWAITING):
            yield part

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        self._stream.close()


class _FixedStream:
    """Yields the given chunks, and then raises the error if there is one."""

    def __init__(self, chunks: list[bytes], error: Exception | None = None) -> None:
        self._chunks, self._error = chunks, error

    def __iter__(self) -> Iterator[bytes]:
        yield from self._chunks
        if self._error:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
