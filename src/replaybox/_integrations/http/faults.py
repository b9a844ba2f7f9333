"""Give a fault the form that it would have for an HTTP client: that client's own exception, or a status."""

from typing import NamedTuple

from replaybox._data.faults import Fault
from replaybox._trial.faults import as_function
from replaybox._trial.tool_call import Reply

_TOO_MANY_REQUESTS = {
    "status": 429,
    "headers": {"Content-Type": "application/json", "Retry-After": "1"},
    "json": {"error": {"type": "rate_limit_error", "message": "Too Many Requests"}},
}


class Struck(NamedTuple):
    """Stands for the answer to a request until it reaches `HttpCall`, which alone knows the client."""

    stub: object = None
    times_out: bool = False


def fault_reply(fault: Fault, tool: str) -> Reply:
    if fault.kind == "rate-limit":
        fault = Fault(returns=_TOO_MANY_REQUESTS)
    reply = as_function(fault, tool).reply("fault")
    if fault.raises is not None:
        return reply
    return Reply("fault", reply.answer, Struck(reply.value, times_out=reply.error is not None), None)
