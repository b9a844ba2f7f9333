"""Say which tool a request is a call to. The `http` option is read in `_data.endpoint_patterns`.

A request is a call to the most specific endpoint that matches it, and otherwise to "METHOD host". A tool's name never
holds a request's own path, where there may be a secret or a generated id. Recorded calls are sorted into today's
tools by `rekey`, so changing the option needs no new recording.
"""

import inspect
import re
import weakref
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from replaybox._cassette.rules import SCOPE_FIELD, Rules
from replaybox._data.endpoint_patterns import READS, Endpoint
from replaybox._data.options import ToolOptions
from replaybox._data.settings import Settings
from replaybox._errors import SandboxError
from replaybox._integrations.http.faults import fault_reply
from replaybox._trial.tool import STREAM, Arguments, Tool

INCIDENTAL = ("headers", "layout", "reason", "compressed", STREAM)
"""Fields that may differ between two answers that say the same."""

_PARTS = ("json", "query", "form", "headers")
"""The arguments in which a bare name is looked for."""
_OPTIONAL_PARTS = ("query", "headers")
_IDEMPOTENCY_KEYS = ("headers.idempotency-key", "headers.x-idempotency-key")

_GRANT = "OAUTH"
"""Stands for the method in the name of a request for a token that uses nothing up."""
_REPEATABLE_GRANTS = (
    "client_credentials",
    "urn:ietf:params:oauth:grant-type:jwt-bearer",
    "urn:ietf:params:oauth:grant-type:token-exchange",
)
# Elsewhere a refresh token may work only once. Google's do not change, and `gcloud auth` signs in with one.
_KEEPS_REFRESH_TOKENS = "oauth2.googleapis.com"
_TOOL_NAME = re.compile(r"([A-Z]+) (\S+)")
_URL = re.compile(r"([^:/]+)://(\[[^\]]*\]|[^:/]*)(?::([^/]*))?(.*)")
_BLANK = r"(?:[\s,\ufeff]|#[^\r\n]*+)*+"
_MUTATION = re.compile(rf"(?:^|[}}\r])[ \t,\ufeff]*+mutation\b{_BLANK}\w*+{_BLANK}[({{@]", re.MULTILINE)

_by_settings: dict[int, Endpoints] = {}


@dataclass(frozen=True)
class Endpoints:
    """The `http` option, most specific entry first, with the tools that have been made from it."""

    entries: tuple[Endpoint, ...] = ()
    _tools: dict[str, Tool] = field(default_factory=dict, compare=False, repr=False)

    def declares(self, method: str, url: str) -> bool:
        """Whether an endpoint names this very path, which is the user's word that it is a tool."""
        if not self.entries:
            return False
        _, *address = _split(url)
        return any(each.path and "*" not in each.path.pattern and each.match(method, *address) for each in self.entries)

    def call_for(self, request: Arguments) -> tuple[Tool, Arguments]:
        """The tool that a request is a call to, and the call's arguments."""
        name, arguments = self._name_and_arguments(request)
        if (tool := self.tool(name)) is None:
            host = _split(request["url"])[1]
            raise SandboxError(f"{request['method']!r} to {host!r} is not an HTTP request that can be recorded.")
        return tool, arguments

    def _name_and_arguments(self, arguments: Arguments) -> tuple[str, Arguments]:
        """The name of a request's tool, and its arguments with what that tool's options refer to."""
        method = arguments["method"]
        verb = _GRANT if method == "POST" and _is_repeatable(arguments) else method
        if not self.entries:
            return _plain_name(verb, arguments["url"].split("/", 3)[2]), arguments
        scheme, host, port, path = _split(arguments["url"])
        name = f"{verb} {host}"
        added: Arguments = {}
        for endpoint in self.entries:
            found = endpoint.match(method, host, port, path)
            if found and not (endpoint.options.read_only is True and _is_mutation(arguments)):
                name = endpoint.tool_name(method)
                if fields := _fields(endpoint, found, arguments):
                    added["fields"] = fields
                if endpoint.options.ignore:  # An ignored value may be all that one of these holds, or be absent.
                    added |= {part: {} for part in _OPTIONAL_PARTS if part not in arguments}
                for ignored in reversed([each for each in found.groupdict() if each in endpoint.options.ignore]):
                    path = f"{path[: found.start(ignored)]}{{{ignored}}}{path[found.end(ignored) :]}"
                break
        if any(each.port == "*" and each.host.fullmatch(host) for each in self.entries):
            added["port"], port = port, "*"
        authority = host if port == _usual_port(scheme) else f"{host}:{port}"
        return name, {**arguments, "url": f"{scheme}://{authority}{path}", **added}

    def tool(self, name: str) -> Tool | None:
        """The tool of this name, or None if the name is not an HTTP tool's."""
        if (known := self._tools.get(name)) is not None:
            return known
        named = _TOOL_NAME.fullmatch(name)
        method = named[1] if named else None
        if method == _GRANT:
            # A client keeps its token, so only some trials ask for one. That must not change what the others see.
            options = ToolOptions(read_only=True, scope=())
            return self._tools.setdefault(name, _make_tool(name, "POST", options, self.entries))
        for endpoint in self.entries:
            is_default_name = method and endpoint.method in (None, method) and endpoint.tool_name(method) == name
            if endpoint.options.name == name or is_default_name:
                tool = _make_tool(name, endpoint.method or method, endpoint.options, self.entries)
                return self._tools.setdefault(name, tool)
        return self._tools.setdefault(name, _make_tool(name, method, ToolOptions(), self.entries)) if method else None


def rekey(endpoints: Endpoints, tool_name: str, arguments: Arguments) -> tuple[str, Arguments, Rules] | None:
    """The tool, arguments and rules that a recorded request would have today. None if the call is no request."""
    if not is_request(endpoints, tool_name, arguments):
        return None
    if "fields" in arguments or "port" in arguments:
        plain = {name: value for name, value in arguments.items() if name not in ("fields", "port")}
        arguments = {**plain, "url": whole_url(arguments)}
    if {} in arguments.values():
        arguments = {name: value for name, value in arguments.items() if value != {} or name not in _OPTIONAL_PARTS}
    name, arguments = endpoints._name_and_arguments(arguments)
    tool = endpoints.tool(name)
    return (name, arguments, tool.rules) if tool else None


def is_request(endpoints: Endpoints, tool_name: str, arguments: Arguments) -> bool:
    url = arguments.get("url")
    is_url = isinstance(url, str) and url.startswith(("http://", "https://"))
    return is_url and "method" in arguments and endpoints.tool(tool_name) is not None


def whole_url(arguments: Arguments) -> str:
    """The `url` argument with its ignored parts put back."""
    url: str = arguments["url"]
    if "port" in arguments:
        url = url.replace(":*", f":{arguments['port']}", 1)
    for name, value in arguments.get("fields", {}).items():
        url = url.replace(f"{{{name}}}", quote(str(value), safe=":@"))
    return url


def is_grant(arguments: Mapping[str, Any]) -> bool:
    """Whether a request asks for an OAuth token in a way that may work more than once."""
    return _grant_type(arguments) in (*_REPEATABLE_GRANTS, "refresh_token")


def _is_repeatable(arguments: Arguments) -> bool:
    if (kind := _grant_type(arguments)) == "refresh_token":
        return _split(arguments["url"])[1] == _KEEPS_REFRESH_TOKENS
    return kind in _REPEATABLE_GRANTS


def _grant_type(arguments: Mapping[str, Any]) -> object:
    body = arguments.get("form") or arguments.get("json")
    return body.get("grant_type") if isinstance(body, dict) else None


def _is_mutation(arguments: Arguments) -> bool:
    """GraphQL's writes share their URL with its reads."""
    body = arguments.get("json") or arguments.get("form") or {"query": arguments.get("text")}
    operations = body if isinstance(body, list) else [body]
    return any(isinstance(each, dict) and _MUTATION.search(str(each.get("query"))) for each in operations)


@lru_cache(maxsize=1024)
def _plain_name(method: str, authority: str) -> str:
    return f"{method} {_split(f'http://{authority}')[1]}"


def _usual_port(scheme: str) -> str:
    return "443" if scheme == "https" else "80"


def _split(url: str) -> tuple[str, str, str, str]:
    parts = _URL.match(url)
    assert parts
    return parts[1], parts[2], parts[3] or _usual_port(parts[1]), parts[4]


def _bare_scope_fields(options: ToolOptions) -> list[str]:
    names = [name for path in options.scope_paths or () for name in SCOPE_FIELD.findall(path)]
    return [name for name in names if not _names_an_argument(name)]


def _names_an_argument(name: str) -> bool:
    head, dot, _ = name.partition(".")
    return bool(dot) and head in _PARTS


def _fields(endpoint: Endpoint, found: re.Match[str], arguments: Arguments) -> Arguments:
    """The values of the pattern's fields, and of the scope's, wherever in the request they are."""
    fields: Arguments = {name: unquote(value) for name, value in found.groupdict().items()}
    for name in _bare_scope_fields(endpoint.options):
        head = name.partition(".")[0]
        for part in _PARTS:
            if isinstance(values := arguments.get(part), dict) and head in values:
                fields.setdefault(head, values[head])
    return fields


def _make_tool(name: str, method: str | None, options: ToolOptions, entries: tuple[Endpoint, ...]) -> Tool:
    ignore = [] if method in READS else list(_IDEMPOTENCY_KEYS)
    if any(each.port == "*" for each in entries):
        ignore.append("port")
    ignore += [place for ignored in options.ignore for place in _places_of(ignored)]
    changes: dict[str, Any] = {"ignore": tuple(ignore)}
    if "read_only" not in options.model_fields_set:
        changes["read_only"] = method in READS
    if options.scope_paths:
        changes["scope"] = tuple(SCOPE_FIELD.sub(_scope_field, path) for path in options.scope_paths)
    changes["match"] = {place: convert for given, convert in options.match.items() for place in _places_of(given)}
    if "text" in options.match:
        changes["match"]["text"] = options.match["text"]
    if callable(options.stub):
        changes["stub"] = _taking_fields(options.stub)
    tool = Tool(
        name,
        options.model_copy(update=changes),
        incidental=INCIDENTAL,
        parts=(*reversed(_PARTS), "fields"),
        register=False,
    )
    tool.fault_reply = fault_reply
    return tool


def _places_of(name: str) -> list[str]:
    """Where in a request's arguments the value of this name may be."""
    if _names_an_argument(name):
        return [name.lower() if name.startswith("headers.") else name]
    places = [f"{part}.{name.lower() if part == 'headers' else name}" for part in (*_PARTS, "fields")]
    # "query" and "text" are also common names for a field, and ignoring too much would give wrong answers.
    return [*places, name] if name in ("json", "form", "base64") else places


def _scope_field(found: re.Match[str]) -> str:
    return found[0] if _names_an_argument(found[1]) else f"{{fields.{found[1]}}}"


def fields_of(arguments: Arguments) -> Arguments:
    """A request's arguments, and the fields of its path, body, query and headers, by their bare names."""
    known: Arguments = {}
    for part in (*reversed(_PARTS), "fields"):
        known.update(values if isinstance(values := arguments.get(part), dict) else {})
    return known | arguments


def _taking_fields(stub: Callable[..., Any]) -> Callable[..., Any]:
    """Let a stub name the request's arguments, or the fields of its path, body or query. What is absent is None."""
    wanted = inspect.signature(stub, annotation_format=Format.FORWARDREF).parameters.values()

    def answer(**arguments: Any) -> Any:
        known = fields_of(arguments)
        named = {
            each.name: known.get(each.name, None if each.default is each.empty else each.default)
            for each in wanted
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        takes_any = any(each.kind is each.VAR_KEYWORD for each in wanted)
        return stub(**(arguments | named if takes_any else named))

    return answer


def endpoints_of(settings: Settings) -> Endpoints:
    """The same object for as long as the settings live, so that each endpoint's tool is made once."""
    key = id(settings)
    if key not in _by_settings:
        _by_settings.setdefault(key, Endpoints(settings.http))
        weakref.finalize(settings, _by_settings.pop, key, None)
    return _by_settings[key]
