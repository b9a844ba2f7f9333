"""Hook urllib3's pools, and so requests and boto3. Retries and redirects stay urllib3's: each try is a request."""

from collections.abc import Callable
from http.client import HTTPException
from typing import Any

from wrapt import wrap_function_wrapper

from replaybox._integrations.http import router
from replaybox._integrations.http.clients import wire
from replaybox._integrations.http.messages import Request, Response, as_text, origin_of, read_all, split_url
from replaybox._integrations.http.signing import at_real_time
from replaybox._integrations.llm.exchange import Exchange

_SKIP_HEADER = "@@@SKIP_HEADER@@@"


def hook(urllib3: Any) -> None:
    def make_request(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
        if not router.is_intercepting():
            return wrapped(*args, **kwargs)
        line = _Line(urllib3, pool, *args, **kwargs)
        return router.answer(line.request, line)

    wrap_function_wrapper(urllib3.HTTPConnectionPool, "_make_request", make_request)
    wrap_function_wrapper(urllib3.HTTPSConnectionPool, "_prepare_proxy", _open_tunnel_unless_intercepting)
    # It warns of a broken system clock if the date is before its own release.
    wrap_function_wrapper(vars(urllib3.connection)["HTTPSConnection"], "connect", at_real_time)


def _open_tunnel_unless_intercepting(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    if not router.is_intercepting():
        wrapped(*args, **kwargs)


class _Line:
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
        self.failures = (
            OSError,
            HTTPException,
            errors.TimeoutError,
            errors.ProtocolError,
            errors.SSLError,
            errors.ProxyError,
        )
        self.through_proxy = not url.startswith("/")
        origin, target = split_url(url) if self.through_proxy else (origin_of(pool.scheme, pool.host, pool.port), url)
        chunks = urllib3.util.request.body_to_chunks(body, method=method, blocksize=1 << 16).chunks or ()
        content = b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
        pairs = [(as_text(name), as_text(value)) for name, value in (headers or {}).items()]
        self.request = Request(method, origin, target, [pair for pair in pairs if pair[1] != _SKIP_HEADER], content)

    def failure(self, kind: str) -> Exception:
        return TimeoutError(router.PLAYED_FAILURE) if kind == "timeout" else ConnectionResetError(router.PLAYED_FAILURE)

    def build(self, response: Response) -> Any:
        native = wire.make_native(response, self.request.method)
        built = self.urllib3.HTTPResponse(
            body=native,
            headers=response.headers,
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
        return pool._make_request(
            connection, request.method, url, body=request.body or None, headers=headers, **options
        )

    def forward(self, request: Request, exchange: Exchange | None) -> Any:
        response = self._transmit(self.connection, request)
        wire.tap(getattr(response, "_fp", response), exchange)
        if self.options.get("preload_content", True):
            response.read(cache_content=True)
        return response

    def send(self, request: Request, late: bool, on_chunk: Callable[[], None]) -> Response:
        # By then the pool has lent this request's connection to someone else.
        connection = self.pool._new_conn() if late else self.connection
        try:
            response = self._transmit(connection, request, response_conn=None)
            body = read_all(response.stream(decode_content=False), on_chunk)
        except BaseException:
            connection.close()
            raise
        if late:
            connection.close()
        return Response(response.status, response.reason or "", list(response.headers.items()), body)
