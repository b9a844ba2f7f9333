"""Send a recorded request with no agent, for `sandbox verify`."""

import http.client
import re

from replaybox._integrations.http.arguments import amend
from replaybox._integrations.http.calls import Call
from replaybox._integrations.http.clients.stdlib import Line
from replaybox._integrations.http.endpoints import Endpoints, is_request, whole_url
from replaybox._integrations.http.messages import Request, split_url
from replaybox._integrations.http.signing import AWS_KEY, STEADY_JWT
from replaybox._trial.tool import Arguments, Invoke, Tool
from replaybox._values import canonical

_TIMEOUT = 60
_SIGNED = re.compile(STEADY_JWT.encode() + rb"[0-9a-f]{20}")


def rebuild(endpoints: Endpoints | None, tool_name: str, arguments: Arguments) -> tuple[Tool, Invoke] | None:
    endpoints = endpoints or Endpoints()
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
        line = Line(kind(origin.host, origin.port, timeout=_TIMEOUT), request.method)
        call = Call(request, line, None, endpoints, {"method": request.method, "url": request.address})
        return call.invoke(call.arguments)

    return tool, invoke
