"""Send a recorded request with no agent, for `sandbox verify`."""

import http.client
import re

from replaybox._integrations.http.arguments import amend
from replaybox._integrations.http.calls import HttpCall
from replaybox._integrations.http.clients.stdlib import StdlibAdapter
from replaybox._integrations.http.endpoints import Endpoints, is_request, whole_url
from replaybox._integrations.http.messages import Request, split_url
from replaybox._integrations.http.signing import AWS_KEY, JWT_IDENTITY
from replaybox._trial.tool import Arguments, Invoke, Tool
from replaybox._values import canonical

_TIMEOUT = 60
_SIGNED = re.compile(JWT_IDENTITY.encode() + rb"[0-9a-f]{20}")


def rebuild(endpoints: Endpoints, tool_name: str, arguments: Arguments) -> tuple[Tool, Invoke] | None:
    """The tool of a recorded request and a way to send it. None if the call is not HTTP, or was signed."""
    tool = endpoints.tool(tool_name)
    if tool is None or not is_request(endpoints, tool_name, arguments):
        return None
    # Only the agent has the key that would sign these again.
    if AWS_KEY in arguments.get("headers", {}) or _SIGNED.search(canonical(arguments)):
        return None

    def invoke(arguments: Arguments) -> Arguments:
        origin, target = split_url(whole_url(arguments))
        request = amend(Request("GET", origin, target, [("User-Agent", "replaybox")], b""), {}, arguments)
        kind = http.client.HTTPSConnection if origin.scheme == "https" else http.client.HTTPConnection
        adapter = StdlibAdapter(kind(origin.host, origin.port, timeout=_TIMEOUT), request.method)
        call = HttpCall(request, adapter, None, *endpoints.call_for({"method": request.method, "url": request.address}))
        return call.invoke(call.arguments)

    return tool, invoke
