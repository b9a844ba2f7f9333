"""Read a server's definition, in the forms that MCP configuration files use."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from mcp import StdioServerParameters
from pydantic import BaseModel, ConfigDict, ValidationError

from replaybox._errors import SandboxError
from replaybox._integrations.mcp.servers import Server, http_server, sse_server, stdio_server


class _Remote(BaseModel):
    model_config = ConfigDict(extra="ignore")

    url: str
    headers: dict[str, str] = {}
    type: str = "http"


def define(name: str, definition: Any) -> Server:
    if isinstance(definition, str) and definition.startswith(("http://", "https://")):
        definition = {"url": definition}
    elif isinstance(definition, list | tuple) and definition:
        command, *args = (str(word) if isinstance(word, PurePath) else word for word in definition)
        definition = {"command": command, "args": args}
    if not isinstance(definition, Mapping | StdioServerParameters):
        raise SandboxError(
            f"MCP server {name!r}: give a URL, a command as a list, or a mapping with 'command' or 'url'."
        )
    try:
        if isinstance(definition, StdioServerParameters) or "url" not in definition:
            return stdio_server(StdioServerParameters.model_validate(definition))
        remote = _Remote.model_validate(definition)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SandboxError(f"MCP server {name!r}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    if remote.type == "sse":
        return sse_server(remote.url, remote.headers)
    return http_server(remote.url, headers=remote.headers)


def named(name: str, server: Server) -> Server:
    """The server under the user's own name for it, whatever its command or address."""
    return replace(server, program=name, arguments=(), settings=())
