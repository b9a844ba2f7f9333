"""Turn the HTTP that an agent makes outside its recorded tools into tool calls.

Each module of `clients` hooks one library and hands its requests to `router`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replaybox._data.settings import Settings
    from replaybox._integrations.http.endpoints import Endpoints
    from replaybox._trial.tool import Tool

open_settings: list[Settings] = []
"""Those of the open sandboxes, for a request from a thread that belongs to none of them."""

_lock = threading.Lock()

_HOOKS = {
    "aiohttp": "clients.aiohttp:hook",
    "botocore.auth": "signing:hook_botocore",
    "botocore.credentials": "signing:hook_aws_credentials",
    "http.client": "clients.stdlib:hook",
    "httpx": "clients.httpx:hook",
    "httpx2": "clients.httpx:hook",
    "jwt": "signing:hook_jwt",
    "urllib3": "clients.urllib3:hook",
}


@cache
def install() -> None:
    """Hook each HTTP client when it is imported, and guard every other connection."""
    from wrapt import register_post_import_hook

    from replaybox._integrations.llm.recognition import is_listed, is_provider
    from replaybox._isolation import network

    network.live_host_tests.append(lambda host, port, listed: is_listed(host, port, listed) or is_provider(host))
    network.install()
    for library, hook in _HOOKS.items():
        register_post_import_hook(f"{__name__}.{hook}", library)


@contextmanager
def opened(settings: Settings) -> Iterator[None]:
    with _lock:
        open_settings.append(settings)
    try:
        yield
    finally:
        with _lock:  # Settings are compared in Python, so other threads can run in the middle of `remove`.
            open_settings.remove(settings)


def rebuild(
    endpoints: Endpoints | None, tool_name: str, arguments: dict[str, Any]
) -> tuple[Tool, Callable[[dict[str, Any]], Any]] | None:
    """The tool of a recorded request and a way to send it with no agent. None if it is not HTTP, or was signed."""
    from replaybox._integrations.http import resending

    return resending.rebuild(endpoints, tool_name, arguments)
