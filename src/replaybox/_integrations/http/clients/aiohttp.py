"""Hook aiohttp with an innermost middleware, so that redirects, cookies and the user's middlewares stay its own."""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

import aiohttp
from aiohttp.client_reqrep import _CONNECTION_CLOSED_EXCEPTION
from multidict import CIMultiDict, CIMultiDictProxy
from wrapt import FunctionWrapper, wrap_function_wrapper
from yarl import URL

from replaybox._integrations.http import router
from replaybox._integrations.http.messages import (
    Headers,
    Request,
    Response,
    decompress,
    header,
    origin_of,
    read_all_async,
    without,
)
from replaybox._integrations.llm.exchange import Exchange
from replaybox._isolation.network import unintercepted


def hook(_: Any) -> None:
    _hook_requests()
    wrap_function_wrapper(aiohttp.ClientSession, "__init__", _open_session)


def _hook_requests() -> None:
    if not isinstance(vars(aiohttp.ClientSession)["_request"], FunctionWrapper):
        wrap_function_wrapper(aiohttp.ClientSession, "_request", _request)


def _open_session(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    _hook_requests()  # Another recorder that was active when it was first hooked has since put back the original.
    wrapped(*args, **kwargs)


def _request(wrapped: Any, session: Any, args: Any, kwargs: Any) -> Any:
    async def intercept(native: Any, handler: Any) -> Any:
        if not router.is_intercepting():
            return await handler(native)
        body = _Collector()
        if native.body:
            await native.body.write(body)
        url = native.url
        headers = [(str(name), value) for name, value in native.headers.items()]
        if native.compress:  # The body is read before it is compressed.
            headers = without(headers, "content-encoding")
        origin = origin_of(url.scheme, url.raw_host, url.port)
        request = Request(native.method, origin, url.raw_path_qs, headers, b"".join(body.chunks))
        return await router.answer_async(request, _Line(session, native, handler, kwargs))

    if not router.is_intercepting():
        return wrapped(*args, **kwargs)
    with unintercepted():  # Now, before the request's own timeout starts to run.
        import replaybox._integrations.http.clients.vcr_stubs  # noqa: F401
    own = kwargs.get("middlewares")
    return wrapped(*args, **{**kwargs, "middlewares": (*(session._middlewares if own is None else own), intercept)})


class _Collector:
    """As much of a stream writer as a payload needs."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    async def write(self, chunk: bytes, **_: Any) -> None:
        self.chunks.append(bytes(chunk))


def _read_headers(response: Any) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in response.raw_headers]


class _Line:
    failures = (OSError, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, aiohttp.ClientResponseError)

    def __init__(self, session: Any, native: Any, handler: Any, options: dict[str, Any]) -> None:
        self.session = session
        self.native = native
        self.handler = handler
        timeout, decompresses = options.get("timeout"), options.get("auto_decompress")
        self.timeout = timeout if isinstance(timeout, aiohttp.ClientTimeout) else session.timeout
        self.decompresses = session.auto_decompress if decompresses is None else decompresses
        self.connector = session.connector

    def failure(self, kind: str) -> Exception:
        return TimeoutError() if kind == "timeout" else aiohttp.ClientConnectionError(router.PLAYED_FAILURE)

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
            stream_writer=SimpleNamespace(output_size=0),
        )
        built.version, built.status, built.reason = aiohttp.HttpVersion11, response.status, response.reason
        raw = [(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in response.headers]
        built._raw_headers = tuple(raw)
        built._headers = CIMultiDictProxy(CIMultiDict((k.decode(), v.decode(errors="surrogateescape")) for k, v in raw))
        built._raw_cookie_headers = tuple(built._headers.getall("Set-Cookie", ())) or None
        plain = decompress(response.body, header(response.headers, "content-encoding")) if self.decompresses else None
        built.content = aiohttp_stream(response.body if plain is None else plain)
        if response.cut_off:
            built.content.set_exception(aiohttp.ClientPayloadError(router.PLAYED_FAILURE))
        return built

    async def forward(self, request: Request, exchange: Exchange | None) -> Any:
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
            _TappedReader.tap(response.content, exchange)
        return response

    async def send(self, request: Request, late: bool, on_chunk: Callable[[], None]) -> Response:
        native = self.native
        shared = not self.connector.closed and self.connector._loop is asyncio.get_running_loop()
        # A session of its own adds no cookies or default headers, and follows no redirects.
        async with (
            aiohttp.ClientSession(
                connector=self.connector if shared else self._similar_connector(),
                connector_owner=not shared,
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
                auto_decompress=False,
                timeout=self.timeout,
            ) as session,
            session.request(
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
            ) as response,
        ):
            body = await read_all_async(response.content.iter_any(), on_chunk)
            return Response(response.status, response.reason or "", _read_headers(response), body)

    def _similar_connector(self) -> aiohttp.BaseConnector:
        if isinstance(self.connector, aiohttp.UnixConnector):
            return aiohttp.UnixConnector(self.connector.path)
        return aiohttp.TCPConnector(ssl=getattr(self.connector, "_ssl", True))


class _TappedReader(aiohttp.StreamReader):
    """The parser already holds the response's reader, so that one's class is changed rather than wrapped."""

    __slots__ = ()
    exchanges: ClassVar[dict[aiohttp.StreamReader, Exchange]] = {}

    @classmethod
    def tap(cls, reader: Any, exchange: Exchange) -> None:
        exchange.feed(b"".join(getattr(reader, "_buffer", ())))
        if error := reader.exception():
            exchange.fail(error)
        elif reader.is_eof():
            exchange.run_dry()
        else:
            cls.exchanges[reader] = exchange
            reader.__class__ = cls

    def _untap(self) -> Exchange:
        self.__class__ = aiohttp.StreamReader  # type: ignore[assignment]
        return _TappedReader.exchanges.pop(self)

    def feed_data(self, data: bytes, size: int = 0) -> bool:
        self.exchanges[self].feed(data)
        return super().feed_data(data, size)

    def feed_eof(self) -> None:
        self._untap().run_dry()
        self.feed_eof()

    def set_exception(self, exc: BaseException, *cause: Any, **named: Any) -> None:
        exchange = self._untap()
        if exc is _CONNECTION_CLOSED_EXCEPTION:  # The client has read as much as it wanted.
            exchange.finish()
        else:
            exchange.fail(exc)
        self.set_exception(exc, *cause, **named)
