"""Patch aiohttp with an innermost middleware, so that redirects, cookies and the user's middlewares stay its own."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any, ClassVar

import aiohttp
from aiohttp.client_reqrep import _CONNECTION_CLOSED_EXCEPTION
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from replaybox._integrations.http import messages, router
from replaybox._integrations.http.calls import PLAYED_FAILURE, Adapter
from replaybox._integrations.http.frozen_models import is_watched, refuse_inside_tool
from replaybox._integrations.http.incoming import Incoming
from replaybox._integrations.http.messages import Headers, Request, Response, Stream, header, without
from replaybox._integrations.http.observed_exchange import Observer
from replaybox._isolation.hook_errors import MISFITS, stop_if_ours
from replaybox._isolation.network import unintercepted
from replaybox._isolation.patches import Patch
from replaybox._isolation.waiting import AWAITING

# A response needs its writer from aiohttp 3.14 on, and takes none before.
_TAKES_WRITER = "stream_writer" in inspect.signature(aiohttp.ClientResponse).parameters
_NEWER_ARGUMENTS = {"stream_writer": SimpleNamespace(output_size=0)} if _TAKES_WRITER else {}


def list_patches(_: Any) -> Iterator[Patch]:
    yield Patch(aiohttp.ClientSession, "_request", _request)


def _request(original: Any, session: Any, /, *args: Any, **kwargs: Any) -> Any:
    async def intercept(native: Any, handler: Any) -> Any:
        try:
            return await answer(native, handler)
        except MISFITS as error:  # This runs after the patch has returned, so the registry does not see it.
            stop_if_ours(error)
            raise

    async def answer(native: Any, handler: Any) -> Any:
        if router.is_intercepting():
            adapter = _AiohttpAdapter(session, native, handler, kwargs)
            return await router.answer_async(await _read_request(native), adapter)
        if isinstance(native.body, aiohttp.BytesPayload):  # Any other kind would be used up.
            request = await _read_request(native)
            refuse_inside_tool(native.method, lambda: request)
        return await handler(native)

    if not (router.is_intercepting() or is_watched()):
        return original(session, *args, **kwargs)
    with unintercepted():  # Now, before the request's own timeout starts to run.
        import replaybox._integrations.http.clients.vcr_stubs  # noqa: F401
    middlewares = session._middlewares if kwargs.get("middlewares") is None else kwargs["middlewares"]
    return original(session, *args, **{**kwargs, "middlewares": (*middlewares, intercept)})


async def _read_request(native: Any) -> Request:
    body = _BodyCollector()
    if native.body:
        await native.body.write(body)
    url = native.url
    headers = [(str(name), value) for name, value in native.headers.items()]
    if native.compress:  # The body is read before it is compressed.
        headers = without(headers, "content-encoding")
    origin = messages.origin_of(url.scheme, url.raw_host, url.port)
    return Request(native.method, origin, url.raw_path_qs, headers, b"".join(body.chunks))


class _BodyCollector:
    """As much of a stream writer as a payload needs."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    async def write(self, chunk: bytes, **_: Any) -> None:
        self.chunks.append(bytes(chunk))


def _read_headers(response: Any) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in response.raw_headers]


class _AiohttpAdapter(Adapter):
    """Made from the arguments of a middleware, and the options of the request that reached it."""

    failures = (OSError, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, aiohttp.ClientResponseError)

    def __init__(self, session: Any, native: Any, handler: Any, options: dict[str, Any]) -> None:
        self.session = session
        self.native = native
        self.handler = handler
        timeout, decompresses = options.get("timeout"), options.get("auto_decompress")
        self.timeout = timeout if isinstance(timeout, aiohttp.ClientTimeout) else session.timeout
        self.decompresses = session.auto_decompress if decompresses is None else decompresses
        self.connector = session.connector

    def failure(self, kind: str, message: str = PLAYED_FAILURE) -> Exception:
        return TimeoutError() if kind == "timeout" else aiohttp.ClientConnectionError(message)

    def build(self, response: Response) -> Any:
        from replaybox._integrations.http.clients.vcr_stubs import aiohttp_stream

        native = self.native
        built = native.response_class(
            native.method,
            native.original_url,
            writer=None,
            continue100=None,
            timer=None,
            request_info=native.request_info,
            traces=native._traces,
            loop=asyncio.get_running_loop(),
            session=self.session,
            **_NEWER_ARGUMENTS,
        )
        built.version, built.status, built.reason = aiohttp.HttpVersion11, response.status, response.reason
        raw = [(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in response.headers]
        built._raw_headers = tuple(raw)
        built._headers = CIMultiDictProxy(CIMultiDict((k.decode(), v.decode(errors="surrogateescape")) for k, v in raw))
        built._raw_cookie_headers = tuple(built._headers.getall("Set-Cookie", ())) or None
        encoding = header(response.headers, "content-encoding") if self.decompresses else ""
        plain = messages.decompress(response.body, encoding)
        built.content = aiohttp_stream(response.body if plain is None else plain)
        if response.stream:
            built.content = _ReaderInParts(response.stream)
        if response.cut_off:
            built.content.set_exception(aiohttp.ClientPayloadError(PLAYED_FAILURE))
        return built

    async def forward(self, request: Request, exchange: Observer | None) -> Any:
        native = self.native
        if request.body:
            await native.update_body(request.body)  # The original may be a stream that has now been read.
        for name, value in without(request.headers, "content-length", "transfer-encoding"):
            if value not in native.headers.getall(name, ()):
                native.headers[name] = value
        response = await self.handler(native)
        if exchange is not None:
            headers = _read_headers(response)
            exchange.begin(response.status, without(headers, "content-encoding") if self.decompresses else headers)
            _ObservedReader.observe(response.content, exchange)
        return response

    async def open(self, request: Request, is_late: bool) -> Incoming:
        native = self.native
        shared = not self.connector.closed and self.connector._loop is asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            # A session of its own adds no cookies or default headers, and follows no redirects.
            session = aiohttp.ClientSession(
                connector=self.connector if shared else self._similar_connector(),
                connector_owner=not shared,
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
                auto_decompress=False,
                timeout=self.timeout,
            )
            await stack.enter_async_context(session)
            sending = session.request(
                request.method,
                URL(request.url, encoded=True),
                headers=request.headers,
                data=request.body or None,
                allow_redirects=False,
                ssl=native.ssl,
                server_hostname=native.server_hostname,
                proxy=native.proxy,
                proxy_auth=native.proxy_auth,
                proxy_headers=native.proxy_headers,
            )
            response = await stack.enter_async_context(sending)
            cleanup = stack.pop_all()

        async def chunks() -> AsyncGenerator[bytes]:
            async with cleanup:
                async for chunk in response.content.iter_any():
                    yield chunk

        return Incoming(Response(response.status, response.reason or "", _read_headers(response), b""), chunks())

    def _similar_connector(self) -> aiohttp.BaseConnector:
        if isinstance(self.connector, aiohttp.UnixConnector):
            return aiohttp.UnixConnector(self.connector.path)
        return aiohttp.TCPConnector(ssl=getattr(self.connector, "_ssl", True))


class _ReaderInParts(aiohttp.StreamReader):
    """Fetches a part of the body where aiohttp would wait for its connection."""

    def __init__(self, stream: Stream) -> None:
        def ignore(*args: Any, **kwargs: Any) -> None:
            """There is no connection to pause or resume."""

        protocol: Any = SimpleNamespace(_reading_paused=False, pause_reading=ignore, resume_reading=ignore)
        super().__init__(protocol, 1 << 16, loop=asyncio.get_running_loop())
        self._stream = stream

    async def _wait(self, func_name: str) -> None:
        if part := await self._stream.read(AWAITING):
            self.feed_data(part)
        else:
            self.feed_eof()

    def set_exception(self, exc: BaseException, *cause: Any, **named: Any) -> None:
        self._stream.close()
        super().set_exception(exc, *cause, **named)


class _ObservedReader(aiohttp.StreamReader):
    """The parser already holds the response's reader, so that one's class is changed rather than wrapped."""

    __slots__ = ()
    exchanges: ClassVar[dict[aiohttp.StreamReader, Observer]] = {}

    @classmethod
    def observe(cls, reader: Any, exchange: Observer) -> None:
        exchange.feed(b"".join(getattr(reader, "_buffer", ())))
        if error := reader.exception():
            exchange.fail(error)
        elif reader.is_eof():
            exchange.end_of_stream()
        else:
            cls.exchanges[reader] = exchange
            reader.__class__ = cls

    def _stop_observing(self) -> Observer:
        self.__class__ = aiohttp.StreamReader  # type: ignore[assignment]
        return _ObservedReader.exchanges.pop(self)

    def feed_data(self, data: bytes, size: int = 0) -> bool:
        self.exchanges[self].feed(data)
        return super().feed_data(data, size)

    def feed_eof(self) -> None:
        self._stop_observing().end_of_stream()
        self.feed_eof()

    def set_exception(self, exc: BaseException, *cause: Any, **named: Any) -> None:
        exchange = self._stop_observing()
        if exc is _CONNECTION_CLOSED_EXCEPTION:  # The client has read as much as it wanted.
            exchange.finish()
        else:
            exchange.fail(exc)
        self.set_exception(exc, *cause, **named)
