"""Turn what a trace says of an error into an exception that can be stored, unless it was an outage."""

import ast
import builtins
import re
from contextlib import suppress

from replaybox._integrations.traces.model import Content, Failure
from replaybox._trial.backend.outage import is_outage_name, outage_of
from replaybox._trial.backend.refusals import http_outage, mcp_outage
from replaybox._values import Json, classes

_NAMED = re.compile(r"([\w.]*(?:Error|Exception|Timeout))(?:: ?(.*)|\((.*?)\)(?:\s*Traceback.*)?|)", re.DOTALL)
_NO_ANSWER = re.compile(
    r"timed.?out|timeout|deadline.exceeded|connection (\w+ )?(refused|reset|aborted|closed|error|failed)"
    r"|\bE(CONN[A-Z]+|AI_AGAIN|NOTFOUND)\b|database is locked|service unavailable|bad gateway",
    re.IGNORECASE,
)
"""With no exception to look at, only the text can say that a request got no answer."""
_TELLS_OF_ERROR = re.compile(r"\W*(an )?[\w.]*(error|exception)\b", re.IGNORECASE)
_LONGEST_ERROR = 1000


def is_outage(failure: Failure) -> bool:
    kind, message = _named(failure)
    module, _, name = kind.rpartition(".")
    cls = classes.by_name(f"{module or 'builtins'}:{name}")
    is_known = cls and issubclass(cls, BaseException) and outage_of(classes.allocate(cls))
    return bool(is_known or is_outage_name(name) or _says_outage(f"{kind} {message}") or name == "CancelledError")


def reports_outage(result: Content) -> bool:
    """Whether the result is only an error that a tool or an agent's loop caught, and that error an outage."""
    match result.value:
        case str(text) if len(text) < _LONGEST_ERROR and _TELLS_OF_ERROR.match(text):
            return _says_outage(text)
        case {"error": str(text), **rest} if rest.keys() <= {"ok", "success", "status"} and _says_outage(text):
            return True
    return isinstance(result.value, dict) and http_outage(200, (), result.value) is not None


def mcp_failure(tool: str, result: Content | None) -> Failure | None:
    """The OpenAI Agents SDK drops `isError`, so only the words of the MCP SDK's servers show that a tool raised."""
    match result and result.value:
        case {"type": "text", "text": str(text)} if text.startswith(f"Error executing tool {tool}"):
            return Failure("", text)
    return None


def stored_error(failure: Failure) -> Json:
    """If its class is not loaded when it is replayed, a stand-in of the same name is raised."""
    kind, message = _named(failure)
    module, _, name = (kind or "Exception").rpartition(".")
    if name in ("ToolRetryError", "ModelRetry"):  # Pydantic AI reports the first when a tool raises the second.
        return {"$class": "pydantic_ai.exceptions:ModelRetry", "$args": [message], "message": message, **_BASES}
    builtin = getattr(builtins, name, None) if module in ("", "builtins") else None
    if not (isinstance(builtin, type) and issubclass(builtin, Exception)) or issubclass(builtin, ExceptionGroup):
        return {"$class": f"{module or 'trace'}:{name}", "$args": [message], "$message": message, **_BASES}
    argument = _unquoted(message) if builtin is KeyError else message
    return {"$class": f"builtins:{name}", "$args": [argument], "$message": message}


_BASES = {"$bases": [{"$class": "builtins:Exception"}]}


def _named(failure: Failure) -> Failure:
    """A status often starts with the exception's name."""
    found = _NAMED.fullmatch(failure.message)
    if not found or failure.type.rpartition(".")[2] not in ("", found[1]):
        return failure
    text = found[2] or found[3] or ""
    return Failure(failure.type or found[1], _unquoted(text) if found[3] and found[1] != "KeyError" else text)


def _unquoted(text: str) -> str:
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        return value if isinstance(value := ast.literal_eval(text), str) else text
    return text


def _says_outage(text: str) -> bool:
    return bool(_NO_ANSWER.search(text) or mcp_outage({"error": {"message": text}}))
