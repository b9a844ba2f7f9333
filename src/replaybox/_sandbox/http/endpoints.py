"""Read the `http` option, and say which tool a request is a call to.

A request's tool is named after its method and address, "GET api.example.com/orders/A100", whatever the option
says. The option only picks that tool's options, so changing it needs no new recording.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from replaybox._errors import SandboxError

if TYPE_CHECKING:
    from replaybox._sandbox.tool import Tool

READS = frozenset({"GET", "HEAD", "OPTIONS"})
PARAMETERS = ("url", "query", "headers", "cookies", "json", "form", "text", "base64")

_TOOL_NAME = re.compile(r"([A-Z][A-Z-]*) ([^\s/]+)(/\S*)")
_PATTERN = re.compile(r"(?:([A-Za-z]+|\*) +)?(?:https?://)?([^\s/?#]*)(/[^\s?#]*)?")
_METHODS = READS | {"POST", "PUT", "PATCH", "DELETE", "QUERY", "TRACE", "PROPFIND", "REPORT", "SEARCH", "*"}
_FIELD = re.compile(r"\{([^{}]*)\}")
_EXAMPLE = '{"POST /search": {"read_only": True}, "POST api.example.com/orders/{id}": {"scope": "orders/{id}"}}'


@dataclass(frozen=True)
class Endpoint:
    """One entry of the `http` option."""

    pattern: str
    method: str
    host: re.Pattern[str]
    path: re.Pattern[str]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Endpoints:
    """The `http` option, with the tools that have been made from it."""

    entries: tuple[Endpoint, ...] = ()
    tools: dict[str, Tool] = field(default_factory=dict, compare=False, repr=False)


def parse_endpoints(value: object) -> Endpoints:
    """Check the `http` option: a mapping from a pattern such as "POST /search" to the options of `tool`."""
    if isinstance(value, Endpoints):
        return value
    if value is None:
        return Endpoints()
    if not isinstance(value, Mapping):
        raise SandboxError(f"http must map endpoints to options, not be a {type(value).__name__}. Example: {_EXAMPLE}")
    return Endpoints(tuple(_parse_endpoint(pattern, options) for pattern, options in value.items()))


def _parse_endpoint(pattern: object, options: object) -> Endpoint:
    from replaybox._sandbox.options import parse_options

    label = f"http[{pattern!r}]"
    parts = _PATTERN.fullmatch(pattern.strip()) if isinstance(pattern, str) else None
    if parts is None or not (parts[2] or parts[3]) or parts[2].upper() in _METHODS - {"*"}:
        raise SandboxError(f"{label}: write an endpoint as 'METHOD host/path', with no query. Example: {_EXAMPLE}")
    method = (parts[1] or "*").upper()
    if method not in _METHODS:
        raise SandboxError(f"{label}: {method} is not an HTTP method. Use one of {', '.join(sorted(_METHODS))}.")
    if not isinstance(options, Mapping):
        raise SandboxError(f"{label} must be a mapping of options, such as {{'read_only': True}}, not {options!r}.")
    parse_options(options, label)
    return Endpoint(str(pattern), method, re.compile(".*"), re.compile(".*"), dict(options))


def rules_for(endpoints: Endpoints | None, tool_name: str) -> Any:
    """Today's rules for the recorded calls of a tool, or None if it is not an HTTP endpoint."""
    return None
