"""Patch urllib3's pools, and so requests and boto3. Retries and redirects stay urllib3's: each try is a request."""

from collections.abc import Generator, Iterator
from functools import partial
from http.client import HTTPException
from typing import Any

from replaybox._integrations.http import router
from replaybox._integrations.http.calls import PLAYED_FAILURE, Adapter
from replaybox._integrations.http.clients import wire
from replaybox._integrations.http.frozen_models import refuse_inside_tool
from replaybox._integrations.http.incoming import Incoming
from replaybox._integrations.http.messages import Request, Response, as_text, origin_of, split_url
from replaybox._integrations.http.observed_exchange import Observer
from replaybox._integrations.http.signing import at_real_time
from replaybox._isolation.patches import Patch

_CHUNK = 1 << 16
_SKIP_HEADER = "@@@SKIP_HEADER@@@"


def list_patches(urllib3: Any) -> Iterator[Patch]:
    def make_request(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not router.is_intercepting():
            if isinstance(kwargs.get("body"), bytes | str):  # Any other kind would be used up.
                refuse_inside_tool(args[2], lambda: _Urllib3Adapter(urllib3, *args, **kwargs).request)
            return original(*args, **kwargs)
        adapter = _Urllib3Adapter(urllib3, *args, **kwargs)
        return router.answer(adapter.request, adapter)

    yield Patch(urllib3.HTTPConnectionPool, "_make_request", make_request)
    yield Patch(urllib3.HTTPSConnectionPool, "_prepare_proxy", wire.connect_unless_intercepting)
    # It warns of a broken system clock if the date is before its own release.
    yield Patch(vars(urllib3.connection)["HTTPSConnection"], "connect", at_real_time)


class _Urllib3Adapter(Adapter):
    """Made from the arguments of a pool's `_make_request`."""

    def __init__(
        self,
        urllib3: Any,
        pool: Any,
        conn: Any,
        method: str,
        url: str,
        body: Any = None,
        headers: Any = None,
        **options: Any,
    ) -> None:
        self.urllib3 = urllib3
        self.pool = pool
        self.connection = conn
        self.options = options
        errors = urllib3.exceptions
        own_failures = (errors.TimeoutError, errors.ProtocolError, errors.SSLError, errors.ProxyError)
        self.failures = (OSError, HTTPException, *own_failures)
        self.through_proxy = not url.startswith("/")
        origin, target = split_url(url) if self.through_proxy else (origin_of(pool.scheme, pool.host, pool.port), url)
        chunks = urllib3.util.request.body_to_chunks(body, method=method, blocksize=1 << 16).chunks or ()
        content = b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
        pairs = [(as_text(name), as_text(value)) for name, value in (headers or {}).items()]
        self.request = Request(method, origin, target, [pair for pair in pairs if pair[1] != _SKIP_HEADER], content)

    def failure(self, kind: str, message: str = PLAYED_FAILURE) -> Exception:
        if kind != "timeout":
            return super().failure(kind, message)
        # Given a plain TimeoutError, requests and boto3 would report a broken connection.
        error: Exception = self.urllib3.exceptions.ReadTimeoutError(self.pool, self.request.target, message)
        return error

    def build(self, response: Response) -> Any:
        native = wire.make_native(response, self.request.method)
        built = self.urllib3.HTTPResponse(
            body=native,
            headers=wire.framed_headers(response),
            enforce_content_length=response.stream is None,
            status=response.status,
            version=native.version,
            reason=response.reason,
            original_response=native,
            request_method=self.request.method,
            request_url=self.request.url if self.through_proxy else self.request.target,
            preload_content=self.options.get("preload_content", True),
            decode_content=self.options.get("decode_content", True),
            retries=self.options.get("retries"),
        )
        built._pool, built._connection = self.pool, self.options.get("response_conn")
        return built

    def _transmit(self, connection: Any, request: Request, **overrides: Any) -> Any:
        pool = self.pool
        tunnels = self.urllib3.util.proxy.connection_requires_http_tunnel(pool.proxy, pool.proxy_config, pool.scheme)
        if tunnels and not self.through_proxy and connection.is_closed:
            pool._prepare_proxy(connection)
        headers = self.urllib3.HTTPHeaderDict(request.headers)
        headers.discard("Expect")
        url = request.url if self.through_proxy else request.target
        options = {**self.options, "chunked": False, "preload_content": False, **overrides}
        return pool._make_request(connection, request.method, url, request.body or None, headers, **options)

    def forward(self, request: Request, exchange: Observer | None) -> Any:
        response = self._transmit(self.connection, request)
        wire.observe(getattr(response, "_fp", response), exchange)
        if self.options.get("preload_content", True):
            response.read(cache_content=True)
        return response

    def open(self, request: Request, is_late: bool) -> Incoming:
        # By the time of a late request, the pool has lent this request's connection to someone else.
        connection = self.pool._new_conn() if is_late else self.connection
        try:
            response = self._transmit(connection, request, response_conn=None)
        except BaseException:
            connection.close()
            raise

        def detach() -> Any:
            """Leave the socket to the response, whose file keeps it open, so that the pool can connect anew."""
            nonlocal connection
            if connection:
                connection._HTTPConnection__response = None
                connection.close()
            connection = None
            return wire.socket_of(getattr(response, "_fp", None))

        def chunks() -> Generator[bytes]:
            try:
                if isinstance(response, self.urllib3.HTTPResponse):
                    yield from iter(partial(response.read1, _CHUNK, decode_content=False), b"")
                else:  # It is the stub of a user's own recorder.
                    yield from response.stream(decode_content=False)
            except BaseException:
                detach()
                response.close()
                raise

        if is_late:
            detach()
        head = Response(response.status, response.reason or "", list(response.headers.items()), b"")
        return Incoming(head, chunks(), detach)
