"""Note how the requests that a real tool makes for itself end. `_trial/backend/attempts` judges the notes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._data.settings import Settings
from replaybox._integrations.http.endpoints import endpoints_of
from replaybox._isolation import patches
from replaybox._isolation.callers import Attempts, SentRequest, recording_call
from replaybox._isolation.patches import Patch
from replaybox._isolation.providers import provider_at
from replaybox._trial.dispatch import refuse_inside_tool

type _Describe = Callable[..., tuple[str, object, object]]
"""Gives the method, URL and body of a request, from the arguments of the function that sends it."""

_unanswered: WeakKeyDictionary[Any, tuple[str, object, object]] = WeakKeyDictionary()
"""The request that each connection of `http.client` has just sent."""


def install() -> None:
    patches.register("socket", lambda socket: [Patch(socket.socket, "connect", _begin)])
    patches.register("http.client", _stdlib_patches)
    send = partial(_send, _of_urllib)
    patches.register("urllib.request", lambda urllib: [Patch(urllib.AbstractHTTPHandler, "do_open", send)])
    patches.register("requests", lambda requests: [Patch(requests.Session, "send", partial(_send, _of_prepared))])
    patches.register("urllib3", lambda urllib3: [Patch(urllib3.HTTPConnectionPool, "urlopen", _note_for_pool)])
    patches.register("aiohttp", lambda aiohttp: [Patch(aiohttp.ClientSession, "_request", _send_aiohttp)])
    for name in ("httpx", "httpx2"):
        patches.register(name, _httpx_patches)


def _stdlib_patches(client: Any) -> Iterator[Patch]:
    connection = vars(client)["HTTPConnection"]  # Under a user's vcrpy cassette, the attribute is vcrpy's stub.
    yield Patch(connection, "putrequest", _put_request)
    yield Patch(connection, "request", _note_request)
    yield Patch(connection, "getresponse", _receive)


def _httpx_patches(httpx: Any) -> Iterator[Patch]:
    yield Patch(httpx.Client, "_send_single_request", partial(_send_httpx, _send))
    yield Patch(httpx.AsyncClient, "_send_single_request", partial(_send_httpx, _send_async))


def _of_prepared(client: Any, request: Any, **options: Any) -> tuple[str, object, object]:
    return request.method, request.url, getattr(request, "body", None) or getattr(request, "_content", None)


def _of_urllib(handler: Any, connection: Any, request: Any, **options: Any) -> tuple[str, object, object]:
    return request.get_method(), request.full_url, request.data


def _of_aiohttp(session: Any, method: str, str_or_url: Any, **options: Any) -> tuple[str, object, object]:
    # The tool may change these in place for its next page.
    return method, str_or_url, repr([options.get(name) for name in ("params", "json", "data")])


def _note_for_pool(
    original: Callable[..., Any], pool: Any, /, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Its attempts are those of the connection below it, which sees no whole request."""
    if (seen := recording_call()) is None:
        return original(pool, method, url, body, *args, **kwargs)
    whole = _whole_url(pool.scheme, pool, url)
    try:
        response = original(pool, method, url, body, *args, **kwargs)
    except Exception as error:
        seen.attempts.requests.append(SentRequest(method, whole, body, error))
        raise
    seen.attempts.requests.append(SentRequest(method, whole, body, response))
    return response


def _put_request(original: Callable[..., Any], connection: Any, method: str, url: str, *args: Any, **kw: Any) -> Any:
    scheme = "https" if connection.default_port == 443 else "http"
    host, port = connection._tunnel_host or connection.host, connection._tunnel_port or connection.port
    _check(method, scheme, host, port, url)
    return _begin(original, connection, method, url, *args, **kw)


def _send_httpx(send: Callable[..., Any], original: Callable[..., Any], client: Any, request: Any) -> Any:
    url = request.url
    _check(request.method, url.scheme, url.host, url.port, url.raw_path.decode())
    return send(_of_prepared, original, client, request)


def _send_aiohttp(original: Callable[..., Any], session: Any, method: str, str_or_url: Any, **kwargs: Any) -> Any:
    with suppress(ValueError):  # aiohttp has its own error for a malformed URL.
        url = session._build_url(str_or_url)
        _check(method, url.scheme, url.host or "", url.port, url.raw_path)
    return _send_async(_of_aiohttp, original, session, method, str_or_url, **kwargs)


def _check(method: str, scheme: str, host: str, port: int | None, target: str) -> None:
    """Refuse a request to a `never_run` endpoint. `target` is the path, or a whole URL if it goes to a proxy."""

    def never_run_tool(settings: Settings) -> str | None:
        if provider_at(host) or not any(each.options.never_run for each in settings.http):
            return None
        authority = (f"[{host}]" if ":" in host else host.lower()) + (f":{port}" if port else "")
        url = target if target.startswith(("http://", "https://")) else f"{scheme}://{authority}{target}"
        tool, _ = endpoints_of(settings).call_for({"method": method.upper(), "url": url.partition("?")[0]})
        return tool.name if tool.options.never_run else None

    refuse_inside_tool(never_run_tool)


def _note_request(
    original: Callable[..., Any], connection: Any, /, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if recording_call():
        _unanswered[connection] = method, _whole_url("http", connection, url), body
    return original(connection, method, url, body, *args, **kwargs)


def _whole_url(scheme: str, server: Any, url: str) -> str:
    host = f"[{server.host}]" if ":" in server.host else server.host
    return f"{scheme}://{host}:{server.port or ''}{url}" if url.startswith("/") else url


def _begin(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if seen := recording_call():
        seen.attempts.begin()
    return original(*args, **kwargs)


def _receive(original: Callable[..., Any], connection: Any, /, *args: Any, **kwargs: Any) -> Any:
    response = original(connection, *args, **kwargs)
    if seen := recording_call():
        seen.attempts.endings.append(response)
        if request := _unanswered.pop(connection, None):
            seen.attempts.requests.append(SentRequest(*request, response))
    return response


def _send(describe: _Describe, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (seen := recording_call()) is None:
        return original(*args, **kwargs)
    with _attempt(seen.attempts, describe(*args, **kwargs)) as end:
        return end(original(*args, **kwargs))


def _send_async(describe: _Describe, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    async def send(attempts: Attempts) -> Any:
        with _attempt(attempts, describe(*args, **kwargs)) as end:
            return end(await original(*args, **kwargs))

    return send(seen.attempts) if (seen := recording_call()) else original(*args, **kwargs)


@contextmanager
def _attempt(attempts: Attempts, request: tuple[str, object, object]) -> Iterator[Callable[[Any], Any]]:
    """A tool from a library may catch the error before any code of the user's sees it."""

    def end(ending: object) -> object:
        attempts.endings.append(ending)
        attempts.requests.append(SentRequest(*request, ending))
        return ending

    attempts.begin()
    try:
        yield end
    except Exception as error:
        end(error)
        raise
