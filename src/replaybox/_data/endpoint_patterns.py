"""Read the `http` option: patterns such as "POST /orders/{id}", each with the options of `tool`. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

from replaybox._data.options import ToolOptions, parse_options
from replaybox._errors import SandboxError

READS = frozenset({"GET", "HEAD", "OPTIONS"})
_METHODS = READS | {"POST", "PUT", "PATCH", "DELETE", "QUERY", "PROPFIND", "REPORT", "SEARCH", "TRACE"}
_PATTERN = re.compile(r"(?:([A-Za-z]+|\*) +)?(?:https?://)?((\[[^\]]*\]|[^\s/?#:]*)(?::(\d+|\*))?(/[^\s?#]*)?)")
_WILDCARD = re.compile(r"(\{\w+\}|\*)")
_EXAMPLE = '{"POST /search": {"read_only": True}, "POST api.example.com/orders/{id}": {"scope": "orders/{id}"}}'


@dataclass(frozen=True)
class Endpoint:
    """One entry of the `http` option."""

    method: str | None
    address: str
    """The pattern without its method and scheme."""
    host: re.Pattern[str]
    port: str | None
    path: re.Pattern[str] | None
    options: ToolOptions

    def match(self, method: str, host: str, port: str, path: str) -> re.Match[str] | None:
        if self.method not in (None, method) or self.port not in (None, "*", port):
            return None
        on_host = self.host.fullmatch(host)
        return on_host if on_host is None or self.path is None else self.path.fullmatch(path)

    def tool_name(self, method: str) -> str:
        return self.options.name or f"{method} {self.address}"


def parse_patterns(value: object) -> tuple[Endpoint, ...]:
    """The most specific first."""
    if value is None:
        return ()
    if not isinstance(value, Mapping):
        raise SandboxError(f"http must map endpoints to options, not be a {type(value).__name__}. Example: {_EXAMPLE}")
    entries = [_parse_endpoint(pattern, options) for pattern, options in value.items()]
    names = [each.tool_name(each.method or "*") for each in entries]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise SandboxError(f"http: two endpoints are both {repeated[0]!r}. Merge them, or give each its own `name`.")
    return tuple(sorted(entries, key=_specificity, reverse=True))


def _specificity(endpoint: Endpoint) -> tuple[int, bool, int, bool]:
    host, _, path = endpoint.address.partition("/")
    return len(_WILDCARD.sub("", path)), "*" not in path, len(host.replace("*", "")), endpoint.method is not None


def _parse_endpoint(pattern: object, options: object) -> Endpoint:
    label = f"http[{pattern!r}]"
    parts = _PATTERN.fullmatch(pattern.strip()) if isinstance(pattern, str) else None
    if parts is None or not parts[2] or parts[3].upper() in _METHODS:
        raise SandboxError(f"{label}: write an endpoint as 'METHOD host/path', with no query. Example: {_EXAMPLE}")
    method = None if parts[1] in (None, "*") else parts[1].upper()
    if method is not None and method not in _METHODS:
        raise SandboxError(f"{label}: {method} is not an HTTP method. Use one of {', '.join(sorted(_METHODS))}.")
    if not isinstance(options, Mapping):
        raise SandboxError(f"{label} must be a mapping of options, such as {{'read_only': True}}.")
    parsed = parse_options({"read_only": True, **options} if method in READS else options, label)
    if parsed.name and method is None:
        raise SandboxError(f"{label}: a `name` stands for one method. Start the pattern with it, as in 'POST /orders'.")
    host = re.compile(".*".join(map(re.escape, parts[3].lower().split("*"))) or ".*")
    return Endpoint(method, parts[2], host, parts[4], _compile_path(parts[5], label) if parts[5] else None, parsed)


def _compile_path(path: str, label: str) -> re.Pattern[str]:
    pieces = _WILDCARD.split(path.rstrip("/"))
    literals, wildcards = pieces[::2], pieces[1::2]
    names = [each[1:-1] for each in wildcards if each != "*"]
    if set("{}") & set("".join(literals)) or len(set(names)) < len(names) or not all(map(str.isidentifier, names)):
        raise SandboxError(f"{label}: write each field of the path once, as a name in braces: '/orders/{{id}}'.")
    pieces[::2] = [re.escape(quote(each, safe="/%:@!$&'()+,;=")) for each in literals]
    pieces[1::2] = [".*" if each == "*" else f"(?P<{each[1:-1]}>[^/]+)" for each in wildcards]
    return re.compile("".join(pieces) + "/?")
