"""Hook `http.client`, and so urllib and httplib2. Methods are patched, not classes, so earlier imports are covered."""

from collections.abc import Callable
from copy import copy
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import TYPE_CHECKING, Any

from wrapt import wrap_function_wrapper

from replaybox._integrations.http import router
from replaybox._integrations.http.clients import wire
from replaybox._integrations.http.messages import Request, Response, header, unchunk, without
from replaybox._integrations.llm.exchange import Exchange
from replaybox._isolation.network import unintercepted

if TYPE_CHECKING:
    from replaybox._integrations.http.clients.vcr_stubs import Draft

_DRAFT = "_replaybox_draft"


def hook(client: Any) -> None:
    # Under a user's vcrpy cassette, the module's attributes are vcrpy's stubs.
    plain, secure = vars(client)["HTTPConnection"], vars(client)["HTTPSConnection"]
    for name in ("putheader", "send"):
        wrap_function_wrapper(plain, name, _to_draft)
    wrap_function_wrapper(plain, "putrequest", _putrequest)
    wrap_function_wrapper(plain, "endheaders", _endheaders)
    wrap_function_wrapper(plain, "getresponse", _getresponse)
    for connection in (plain, secure):
        wrap_function_wrapper(connection, "connect", _connect)


def _draft_of(connection: Any) -> Draft | None:
    return getattr(connection, _DRAFT, None)


def _connect(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    if not router.is_intercepting():
        wrapped(*args, **kwargs)


def _putrequest(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> None:
    vars(connection).pop(_DRAFT, None)
    if not router.is_intercepting():
        return wrapped(*args, **kwargs)  # type: ignore[no-any-return]
    with unintercepted():
        from replaybox._integrations.http.clients.vcr_stubs import Draft

    draft = vars(connection)[_DRAFT] = Draft(connection)
    draft.putrequest(*args, **kwargs)
    draft.through_proxy = "://" in (args[1] if len(args) > 1 else kwargs["url"]).partition("?")[0][:8]


def _to_draft(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    draft = _draft_of(connection)
    return (wrapped if draft is None else getattr(draft, wrapped.__name__))(*args, **kwargs)


def _endheaders(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> None:
    draft = _draft_of(connection)
    if draft is None:
        return wrapped(*args, **kwargs)  # type: ignore[no-any-return]
    draft.encode_chunked = kwargs.get("encode_chunked", False)
    draft.send((args[0] if args else kwargs.get("message_body")) or b"")


def _getresponse(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    draft = vars(connection).pop(_DRAFT, None)
    if draft is None:
        return wrapped(*args, **kwargs)
    request = draft.finished()
    if header(request.headers, "transfer-encoding") == "chunked":
        body = request.body if draft.encode_chunked else unchunk(request.body)[0]
        request.body, request.headers = body, without(request.headers, "transfer-encoding")
    return router.answer(request, Line(connection, request.method, through_proxy=draft.through_proxy))


class Line:
    failures = (OSError, HTTPException)

    def __init__(self, connection: HTTPConnection, method: str, *, through_proxy: bool = False) -> None:
        self.connection = connection
        self.method = method
        self.through_proxy = through_proxy

    def failure(self, kind: str) -> Exception:
        return TimeoutError(router.PLAYED_FAILURE) if kind == "timeout" else ConnectionResetError(router.PLAYED_FAILURE)

    def build(self, response: Response) -> Any:
        return wire.make_native(response, self.method)

    def forward(self, request: Request, exchange: Exchange | None) -> HTTPResponse:
        # A twin has the same TLS and proxy settings, and works whatever has become of the original.
        twin: Any = copy(self.connection)
        vars(twin).pop(_DRAFT, None)
        twin.sock, twin._buffer, twin._HTTPConnection__response = None, [], None
        twin.close()
        try:
            target = request.url if self.through_proxy else request.target
            twin.request(request.method, target, request.body or None, dict(request.headers))
            response: HTTPResponse = twin.getresponse()
        finally:
            if twin.sock is not None:
                twin.sock.close()  # The response's own file keeps it open until that is closed.
        wire.tap(response, exchange)
        return response

    def send(self, request: Request, late: bool, on_chunk: Callable[[], None]) -> Response:
        with self.forward(request, None) as response:
            return Response(
                response.status, response.reason, response.getheaders(), wire.read_whole(response, on_chunk)
            )
