"""Sandbox the clients of the official MCP SDK. Importing this package does not import the SDK."""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt
from msgspec.structs import replace

from replaybox._cassette.rules import Rules
from replaybox._errors import SandboxError
from replaybox._isolation.callers import BareThread, Unintercepted, caller

if TYPE_CHECKING:
    from replaybox._data.options import ToolOptions

_overrides: dict[str, ToolOptions] = {}


def install() -> None:
    """Patch the SDK's client now, or when it is imported."""
    wrapt.register_post_import_hook(_patch, "mcp")


def override(name: str, options: ToolOptions) -> None:
    """Set the user's options for the MCP tool of this name."""
    _overrides[name] = options


def given_options(settings: Mapping[str, ToolOptions], name: str) -> dict[str, Any]:
    """The options that the user spelled out for a tool. The suite's come before those given to `wrap`."""
    sources = (options for options in (_overrides.get(name), settings.get(name)) if options is not None)
    return {field: getattr(options, field) for options in sources for field in options.model_fields_set}


def rules_for(settings: Mapping[str, ToolOptions], name: str, recorded: Rules | None) -> Rules | None:
    """Today's rules for a tool that the user gave MCP options to, before its server has been asked for hints."""
    given = given_options(settings, name)
    if not given:
        return None
    return replace(recorded or Rules(), **{field: given[field] for field in Rules.__struct_fields__ if field in given})


def _patch(sdk: ModuleType) -> None:
    session = getattr(sdk, "ClientSession", None)
    if hasattr(session, "_run_middleware"):
        from replaybox._integrations.mcp import patches

        patches.apply()
    elif session is not None:
        wrapt.wrap_function_wrapper(session, "send_request", _refuse_in_a_trial)


def _refuse_in_a_trial(send: Any, session: object, args: Any, kwargs: Any) -> Any:

    here = caller.get()
    if here is None or isinstance(here, Unintercepted):
        return send(*args, **kwargs)
    trial = here.trial if isinstance(here, BareThread) else here
    trial.fail(
        SandboxError("This version of the MCP SDK cannot be sandboxed. Install it with: pip install 'mcp>=2.4,<3'")
    )
