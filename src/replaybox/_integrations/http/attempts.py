"""Note how the requests that a real tool makes for itself end. `_trial/backend/attempts` judges the notes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from replaybox._isolation import patches
from replaybox._isolation.callers import Attempts, recording_call
from replaybox._isolation.patches import Patch


def install() -> None:
    patches.register("socket", lambda socket: [Patch(socket.socket, "connect", _begin)])
    patches.register("http.client", _stdlib_patches)
    patches.register("urllib.request", lambda urllib: [Patch(urllib.AbstractHTTPHandler, "do_open", _send)])
    patches.register("requests", lambda requests: [Patch(requests.Session, "send", _send)])
    patches.register("aiohttp", lambda aiohttp: [Patch(aiohttp.ClientSession, "_request", _send_async)])
    for name in ("httpx", "httpx2"):
        patches.register(name, _httpx_patches)


def _stdlib_patches(client: Any) -> Iterator[Patch]:
    connection = vars(client)["HTTPConnection"]  # Under a user's vcrpy cassette, the attribute is vcrpy's stub.
    yield Patch(connection, "putrequest", _begin)
    yield Patch(connection, "getresponse", _receive)


def _httpx_patches(httpx: Any) -> Iterator[Patch]:
    yield Patch(httpx.Client, "_send_single_request", _send)
    yield Patch(httpx.AsyncClient, "_send_single_request", _send_async)


def _begin(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if seen := recording_call():
        seen.attempts.begin()
    return original(*args, **kwargs)


def _receive(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    response = original(*args, **kwargs)
    if seen := recording_call():
        seen.attempts.endings.append(response)
    return response


def _send(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (seen := recording_call()) is None:
        return original(*args, **kwargs)
    with _attempt(seen.attempts):
        response = original(*args, **kwargs)
    seen.attempts.endings.append(response)
    return response


def _send_async(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    async def send(attempts: Attempts) -> Any:
        with _attempt(attempts):
            response = await original(*args, **kwargs)
        attempts.endings.append(response)
        return response

    return send(seen.attempts) if (seen := recording_call()) else original(*args, **kwargs)


@contextmanager
def _attempt(attempts: Attempts) -> Iterator[None]:
    """A tool from a library may catch the error before any code of the user's sees it."""
    attempts.begin()
    try:
        yield
    except Exception as error:
        attempts.endings.append(error)
        raise
