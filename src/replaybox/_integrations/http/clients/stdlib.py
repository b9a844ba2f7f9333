"""Patch `http.client`, and so urllib and httplib2. Patching methods, not classes, covers earlier imports too."""

from collections.abc import Generator, Iterator, Mapping
from copy import copy
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from typing import Any

from replaybox._integrations.http import router
from replaybox._integrations.http.calls import Adapter
from replaybox._integrations.http.clients import wire
from replaybox._integrations.http.frozen_models import refuse_inside_tool
from replaybox._integrations.http.incoming import Incoming
from replaybox._integrations.http.messages import Request, Response, as_text, header, origin_of, split_url, without
from replaybox._integrations.http.observed_exchange import Observer
from replaybox._isolation.network import unintercepted
from replaybox._isolation.patches import Patch

_PENDING = "_replaybox_pending_request"


def list_patches(client: Any) -> Iterator[Patch]:
    # Under a user's vcrpy cassette, the module's attributes are vcrpy's stubs.
    plain, secure = vars(client)["HTTPConnection"], vars(client)["HTTPSConnection"]
    yield Patch(plain, "_send_request", _send_request)
    yield Patch(plain, "putrequest", _putrequest)
    for name in ("putheader", "send", "endheaders"):
        yield Patch(plain, name, partial(_write, name))
    yield Patch(plain, "getresponse", _getresponse)
    yield Patch(plain, "connect", wire.connect_unless_intercepting)
    yield Patch(secure, "connect", wire.connect_unless_intercepting)


def _send_request(
    original: Any, connection: Any, /, method: str, url: str, body: Any, headers: Mapping[Any, Any], *args: Any
) -> Any:
    def read_request() -> Request:
        origin, target = (
            (origin_of("http", connection.host, connection.port), url) if url[:1] == "/" else split_url(url)
        )
        pairs = [(as_text(name), as_text(value)) for name, value in headers.items()]
        return Request(method, origin, target, pairs, body.encode() if isinstance(body, str) else body)

    if isinstance(body, bytes | str):  # Any other kind would be used up.
        refuse_inside_tool(method, read_request)
    return original(connection, method, url, body, headers, *args)


def _putrequest(original: Any, connection: Any, /, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
    vars(connection).pop(_PENDING, None)
    if not router.is_intercepting():
        return original(connection, method, url, *args, **kwargs)
    with unintercepted():
        from replaybox._integrations.http.clients.vcr_stubs import PendingRequest

    vars(connection)[_PENDING] = PendingRequest(connection, method, url)


def _write(name: str, original: Any, connection: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (pending := vars(connection).get(_PENDING)) is None:
        return original(connection, *args, **kwargs)
    return getattr(pending, name)(*args, **kwargs)


def _getresponse(original: Any, connection: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (pending := vars(connection).pop(_PENDING, None)) is None:
        return original(connection, *args, **kwargs)
    request = pending.finished()
    if header(request.headers, "transfer-encoding") == "chunked":
        request.body = request.body if pending.encode_chunked else wire.unchunk(request.body)
        request.headers = without(request.headers, "transfer-encoding")
    return router.answer(request, StdlibAdapter(connection, request.method, through_proxy=pending.through_proxy))


class StdlibAdapter(Adapter):
    """Sends through a copy of the connection, which works whatever has become of the original."""

    failures = (OSError, HTTPException)

    def __init__(self, connection: HTTPConnection, method: str, *, through_proxy: bool = False) -> None:
        self.connection = connection
        self.method = method
        self.through_proxy = through_proxy

    def build(self, response: Response) -> Any:
        return wire.make_native(response, self.method)

    def forward(self, request: Request, exchange: Observer | None) -> HTTPResponse:
        twin: Any = copy(self.connection)  # It has the same TLS and proxy settings.
        vars(twin).pop(_PENDING, None)
        twin.sock, twin._buffer, twin._HTTPConnection__response = None, [], None
        twin.close()
        try:
            target = request.url if self.through_proxy else request.target
            twin.request(request.method, target, request.body or None, dict(request.headers))
            response: HTTPResponse = twin.getresponse()
        finally:
            if twin.sock is not None:
                twin.sock.close()  # The response's own file keeps it open until that is closed.
        wire.observe(response, exchange)
        return response

    def open(self, request: Request, is_late: bool) -> Incoming:
        response = self.forward(request, None)

        def chunks() -> Generator[bytes]:
            with response:
                yield from iter(response.read1, b"")
                if response.length:
                    raise IncompleteRead(b"", response.length)

        head = Response(response.status, response.reason, response.getheaders(), b"")
        return Incoming(head, chunks(), partial(wire.socket_of, response))
