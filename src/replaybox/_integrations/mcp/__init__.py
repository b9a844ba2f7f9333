"""Sandbox the clients of the official MCP SDK. Importing this package does not import the SDK."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import wraps
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from replaybox._cassette.rules import Rules
from replaybox._data.options import ToolOptions
from replaybox._isolation.patches import Patch, register
lazy from replaybox._integrations.mcp.client import client_patches

HANDSHAKES = ("initialize", "server/discover")
TOOL_LIST = "tools/list"
TOOL_LIST_AFTER_CHANGE = "tools/list/changed"
USUAL_CONNECTION = "connection/usual"
PROTOCOL_CALLS = (*HANDSHAKES, TOOL_LIST, TOOL_LIST_AFTER_CHANGE, USUAL_CONNECTION)
"""The lines of a cassette that are no tool's."""

from_wrap: ContextVar[Mapping[str, ToolOptions]] = ContextVar("replaybox_mcp_options", default=MappingProxyType({}))
"""The options, by tool, that `wrap` was given for the agent whose call is running."""


def install() -> None:
    """Patch the SDK's client now, or when it is imported."""
    register("mcp", _patches)


def with_options(call: Callable[..., Awaitable[Any]], options: Mapping[str, ToolOptions]) -> Callable[..., Any]:
    """`call`, whose MCP calls get these options, by tool. Those of a `wrap` around this one come first."""

    @wraps(call)
    async def call_with_options(*args: Any, **kwargs: Any) -> Any:
        with from_wrap.set({**options, **from_wrap.get()}):
            return await call(*args, **kwargs)

    return call_with_options


def spelled_out(options: ToolOptions | None) -> dict[str, Any]:
    """The options that the user gave, without the defaults."""
    return {field: getattr(options, field) for field in options.model_fields_set} if options else {}


def rules_for(settings: Mapping[str, ToolOptions], name: str, recorded: Rules | None) -> Rules | None:
    """Today's rules for a tool that the suite gives MCP options to, before its server has been asked for hints."""
    given = {key: value for key, value in spelled_out(settings.get(name)).items() if key in Rules.__struct_fields__}
    if functions := settings[name].computed(name) if name in settings else None:
        given |= {option: getattr(Rules(), option) for option in ("read_only", "scope") if callable(given.get(option))}
        given |= {"computed": functions.names, "functions": functions}
    elif given.keys() & {"read_only", "scope"}:
        given["computed"] = tuple(each for each in (recorded or Rules()).computed if each not in given)
    return replace(recorded or Rules(), **given) if given else None


def _patches(sdk: Any) -> Iterable[Patch]:
    # A project may have a module of its own with this name.
    return client_patches() if hasattr(sdk, "ClientSession") else []
