"""Stand in for MCP servers, for agents that run in another process or are written in another language."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from replaybox._errors import SandboxError
lazy from replaybox._mcp_proxy.listener import configuration


def mcp_config(servers: Mapping[str, Any]) -> dict[str, Any]:
    """An `{"mcpServers": ...}` configuration whose servers lead back into the current trial.

    Hand it to an agent in another process: its calls are recorded or replayed like any tool's, and land in this
    trial's transcript and outcome. It works until the trial ends.

    Args:
        servers: The real servers by name. Each is a URL, a command as a list, `StdioServerParameters`, or a mapping
            with `command`, `args`, `env` and `cwd`, or `url` and `headers`. A whole `{"mcpServers": ...}` will do.
    """
    require_sdk()
    import_module("mcp")  # In a sandbox this imports our patches, which must not find our own modules half loaded.
    return configuration(servers)


def require_sdk() -> None:
    if find_spec("mcp") is None or find_spec("mcp_types") is None:
        raise SandboxError("This needs the MCP SDK. Install it with: pip install 'mcp>=2.4,<3'")
