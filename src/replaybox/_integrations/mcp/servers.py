"""Describe an MCP server: how to reach it, what a cassette calls it, and which of its settings are secret."""

import copy
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
from mcp.client._transport import TransportStreams
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client

from replaybox._integrations.http.clients.httpx import with_own_pool
from replaybox._isolation.callers import caller
from replaybox._redaction.names import rule_for, rule_for_variable
from replaybox._trial.inputs.environment import OF_THE_RUN
from replaybox._trial.inputs.plain import portable
from replaybox._trial.running_trial import RunningTrial, TrialLocal

Transport = AbstractAsyncContextManager[TransportStreams]

NAME_VARIABLE = "REPLAYBOX_SERVER"
_LAUNCHER = re.compile(r"python[\d.]*w?|py|node|npx|pnpm|yarn|bunx?|deno|tsx|uvx?|pipx|docker|podman|java|(ba|z)?sh")
_LAUNCHER_WORDS = {"run", "exec", "tool", "x", "dlx", "-m", "-y"}
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_PATHS, _FOLDER = "at-", "_"
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}

proxied_servers: TrialLocal[dict[str, Server]] = TrialLocal(lambda _: {})
"""The real servers behind a trial's `mcp_config`, by token."""


@dataclass(frozen=True)
class Server:
    """An MCP server, as its client describes it. Only `program` and short digests reach a cassette."""

    program: str
    arguments: tuple[str, ...] = ()
    """What makes it another server, wherever it runs."""
    settings: tuple[str, ...] = ()
    """What differs from machine to machine (paths, ports, environment). It only separates look-alikes in a trial."""
    choices: tuple[str, ...] = ()
    """Variables and headers, as `name=value`. Another set of them makes it another server."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    open: Callable[[], Transport] | None = None
    is_on_trial_dir: bool = field(default=False, kw_only=True)
    """Whether it is started in the trial's folder, or given a path there."""
    paths: tuple[str, ...] = ()
    """Those of its command line, cut down to what is the same on every machine."""
    folders: tuple[tuple[str, str], ...] = ()
    """The variables that name a folder. One is compared only where the folder exists, which it need not in replay."""

    @property
    def family(self) -> str:
        return f"{self.program}+{_digest(self.arguments)}" if self.arguments else self.program

    def full_name(self, trial_folder: str | None) -> str:
        settings = [text.replace(trial_folder, "") for text in self.settings] if trial_folder else self.settings
        if not (settings or self.choices):
            return self.family
        pairs = (choice.partition("=") for choice in self.choices)
        parts = [f"{_digest([name])[:3]}{_digest([value])}" for name, _, value in pairs]
        parts += [f"{_FOLDER}{_digest([name])[:2]}{_digest([path])}" for name, path in self.folders]
        return ".".join([f"{self.family}~{_digest(settings)}", *parts, _PATHS + _digest(self.paths)])


def may_be_same(name: str, other: str) -> bool:
    """Whether two full names can be those of one server, on two machines or in two runs."""
    (family, choices), (other_family, other_choices) = _read_name(name), _read_name(other)
    # The name in an older cassette says nothing of paths, nor whether it has all the variables.
    is_whole = "~" not in name or _PATHS in choices
    if is_whole and _required(choices) != _required(other_choices):
        return False
    return family == other_family and all(other_choices.get(key, value) == value for key, value in choices.items())


def _required(choices: dict[str, str]) -> dict[str, str]:
    return {_PATHS: _digest([])} | {key: value for key, value in choices.items() if not key.startswith(_FOLDER)}


def _on_any_machine(word: str) -> str:
    """A path in the project counts whole, and any other by its last name."""
    return re.sub(r"(^|=)/.*/", r"\1", portable(word))


def _read_name(name: str) -> tuple[str, dict[str, str]]:
    family, _, digests = name.rpartition("~") if "~" in name else (name, "", "")
    return family, {digest[:3]: digest[3:] for digest in digests.split(".")[1:]}


def stdio_server(server: StdioServerParameters, *args: Any, **kwargs: Any) -> Server:
    """Describe a server from the arguments of the SDK's `stdio_client`."""
    secrets: dict[str, str] = {}
    environment = server.env or {}
    if isinstance(trial := caller.get(), RunningTrial):
        for token, proxied in proxied_servers.of(trial).items():
            if token in environment.values():
                return proxied
    variables = [(name, value) for name, value in sorted(environment.items()) if os.environ.get(name) != value]
    settings = _without_secrets(variables, secrets)
    # A variable that is handed on by name counts too, but not all that come with a copy of the whole environment.
    is_copy = len(environment) - len(variables) > len(os.environ) / 2
    choices = _choices(settings if is_copy else _without_secrets(sorted(environment.items()), {}))
    words = _command_words(server.args, secrets)
    program = _file_name(server.command).lower().removesuffix(".exe").removesuffix(".cmd")
    paths = [_on_any_machine(str(server.cwd))] if server.cwd else []
    if _LAUNCHER.fullmatch(program):
        program = re.sub(r"[\d.]+$", "", program)
        if launched := next(filter(_is_program, words), None):
            program = _file_name(launched)
            position = words.index(launched)
            options = [word for word in words[:position] if word not in _LAUNCHER_WORDS]
            words = options + words[position + 1 :]
            if launched != program:
                settings.append(launched)
                paths.append(_on_any_machine(launched).rpartition("/")[0])
    local = [word for word in words if _is_local(word)]

    def connect() -> Transport:
        return stdio_client(server, *args, **kwargs)

    given = [server.command, *server.args, str(server.cwd), *environment.values()]
    own = str(trial.folder.path) if isinstance(trial, RunningTrial) and trial.folder.created else None
    is_on_dir = own is not None and any(own in each for each in given)
    if name := environment.get(NAME_VARIABLE):
        return Server(name, secrets=secrets, open=connect, is_on_trial_dir=is_on_dir)
    folder = [str(server.cwd)] if server.cwd else []
    paths = [path for path in (*paths, *map(_on_any_machine, local)) if path not in ("", ".")]
    named = [(name, value) for name, value in variables if _is_local(value) and not OF_THE_RUN.match(f"{name}=")]
    folders = tuple((name, _on_any_machine(value)) for name, value in named if Path(value).is_dir())
    arguments = tuple(word for word in words if not _is_local(word))
    settings = [*local, *folder, *settings]
    return Server(
        program, arguments, tuple(settings), choices, secrets, connect, tuple(paths), folders, is_on_trial_dir=is_on_dir
    )


def http_server(
    url: str, *, http_client: httpx2.AsyncClient | None = None, headers: dict[str, str] | None = None, **options: Any
) -> Server:
    """Describe a server from the arguments of the SDK's `streamable_http_client`, or `headers` in place of a client."""

    @asynccontextmanager
    async def connect() -> AsyncIterator[TransportStreams]:
        async with _own_client(http_client, headers) as client:
            resilient = options | {"keep_open_on_network_error": True}
            async with streamable_http_client(url, http_client=client, **resilient) as streams:
                yield streams

    return _at_url(url, http_client.headers if http_client is not None else headers or {}, connect)


def sse_server(url: str, headers: dict[str, Any] | None = None, *args: Any, **kwargs: Any) -> Server:
    """Describe a server from the arguments of the SDK's `sse_client`."""
    return _at_url(url, headers or {}, lambda: sse_client(url, headers, *args, **kwargs))


def _at_url(url: str, headers: Mapping[str, Any], connect: Callable[[], Transport]) -> Server:
    parts = urlsplit(str(url))
    secrets = {"password": parts.password} if parts.password else {}
    query = _without_secrets(parse_qsl(parts.query), secrets)
    ordinary = {"accept", "accept-encoding", "connection", "user-agent"}
    own_headers = sorted((name.lower(), str(value)) for name, value in headers.items() if name.lower() not in ordinary)
    settings = _without_secrets(own_headers, secrets)
    if parts.fragment:
        return Server(parts.fragment, secrets=secrets, open=connect)
    local = parts.hostname in _LOOPBACK
    port = [str(parts.port)] if parts.port else []
    # Some services put the key in the path, so the path is only ever digested.
    path = [parts.path] if parts.path.rstrip("/") not in ("", "/mcp") else []
    if local:
        return Server("localhost", (*path, *query), (*port, *settings), _choices(settings), secrets, connect)
    return Server(
        parts.hostname or "server", (*port, *path, *query), tuple(settings), _choices(settings), secrets, connect
    )


def _choices(settings: Iterable[str]) -> tuple[str, ...]:
    return tuple(setting for setting in settings if not _is_local(setting) and not OF_THE_RUN.match(setting))


def _own_client(theirs: httpx2.AsyncClient | None, headers: dict[str, str] | None) -> httpx2.AsyncClient:
    """A client set up like the user's, which may be closed by now and whose connections belong to another loop."""
    if theirs is None:
        return create_mcp_http_client(headers)
    client = copy.copy(theirs)
    client._state = type(theirs._state).UNOPENED
    client._transport = with_own_pool(theirs._transport)
    client._mounts = {pattern: with_own_pool(transport) for pattern, transport in theirs._mounts.items()}
    return client


def _names_a_secret(name: str) -> bool:
    return not name.startswith("--no-") and bool(rule_for_variable(name) or rule_for(name))


def _without_secrets(pairs: Iterable[tuple[str, str]], secrets: dict[str, str]) -> list[str]:
    """The pairs as text, less those that are secret, which go into `secrets`: replay runs without them."""
    kept = []
    for name, value in pairs:
        if _names_a_secret(name):
            secrets[name.lstrip("-")] = re.sub(r"(?i)^(bearer|basic|token) ", "", value)
        else:
            kept.append(f"{name}={_without_password(value, name, secrets)}")
    return kept


def _without_password(text: str, name: str, secrets: dict[str, str]) -> str:
    if found := _URL_PASSWORD.search(text):
        secrets[f"{name.lstrip('-')}_password"] = found[1]
    return _URL_PASSWORD.sub("://", text)


def _command_words(words: list[str], secrets: dict[str, str]) -> list[str]:
    kept: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        if re.fullmatch(r"--?[\w-]+", previous) and _names_a_secret(previous) and not word.startswith("--"):
            _without_secrets([(previous, word)], secrets)
        elif setting := re.fullmatch(r"([\w-]+)(?:=|: )(.*)", word):
            kept += _without_secrets([(setting[1], setting[2])], secrets)
        else:
            kept.append(_without_password(word, "url", secrets))
    return kept


def _is_program(word: str) -> bool:
    if word in _LAUNCHER_WORDS or re.search(r"^-|[=\n]|://", word):
        return False
    return bool(re.fullmatch(r"[\w@.:-]+", _file_name(word)))


def _is_local(word: str) -> bool:
    """Whether a word holds an absolute path or a loopback address."""
    return bool(re.search(r"(^|=)(/|[A-Za-z]:[\\/])|:///|localhost|127\.0\.0\.1", word))


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name  # It splits at either kind of slash, so every system gives the same name.


def _digest(words: Iterable[str]) -> str:
    return sha256(ascii(list(words)).encode()).hexdigest()[:6]
