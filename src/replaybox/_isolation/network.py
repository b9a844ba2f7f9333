"""Stop a replaying trial at any connection that no cassette answers for: a database, SMTP, a raw socket.

HTTP is answered above this, and its live part runs unintercepted. Sending is guarded as well as connecting, because a
pool may have opened its connection before the trial. Methods are patched rather than audited: an audit hook would
slow every `id()` and `open()` in the process for good, and sees neither sends nor uvloop.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from replaybox._errors import SandboxError
from replaybox._isolation import patches
from replaybox._isolation.always_running import replaying_trial
from replaybox._isolation.callers import Unintercepted, agents_trial, caller, holding
from replaybox._isolation.control import TrialControl
from replaybox._isolation.patches import Patch
from replaybox._isolation.providers import is_listed, provider_at

type Address = Callable[..., Any]
"""From a guarded function's arguments to the address that it would reach, or None if it reaches nothing."""

_UNINTERCEPTED = Unintercepted()
_ONLY_NOTES = "it only takes notes, which a later sandbox needs about sockets that are opened before it"
_listening: set[Any] = set()
"""The ports that this process serves on. Answering a caller is not reaching out."""
_names_of: dict[str, set[str]] = {}
"""The names under which each IP address was looked up."""
_COPY = re.compile(r"replaybox_\d+_copy_\w+")


def unintercepted() -> AbstractContextManager[None]:
    """Run a block unguarded, as the backend runs."""
    return holding(caller, _UNINTERCEPTED)


def install() -> None:
    patches.register("socket", _socket_patches)
    patches.register("ssl", lambda ssl: _guards(ssl.SSLSocket, "send write", _blocking_peer))
    patches.register("asyncio", _asyncio_patches)
    patches.register("uvloop", _uvloop_patches)
    patches.register("psycopg", _psycopg_patches)
    patches.register("psycopg2", _psycopg2_patches)
    patches.register("sqlalchemy", _sqlalchemy_patches)
    patches.register("grpc._channel", _grpc_patches)
    patches.register("grpc.aio._channel", _grpc_patches)
    patches.register("curl_cffi.requests", _curl_patches)


def check_connection(host: str, port: int) -> None:
    """Stop the trial if it is replaying and may not reach this address."""
    if trial := _guarded_trial():
        _check(trial, (host, port))


def _check(trial: TrialControl, address: Any) -> None:
    if not address or _is_own_database(trial, address, _names_of.get(address[0], ())) or not trial.is_guarded:
        return
    if isinstance(address, tuple):
        host, port = _as_text(address[0]), address[1]
        for name in (host, *_names_of.get(host, ())):
            if is_listed(name, port, trial.settings.live_hosts) or provider_at(name):
                return
        address = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    if trial.own_database:
        fix = "it is not trial.database. Connect to current_trial().database, or add the host to live_hosts."
    else:
        fix = (
            "replay has no recording of it. Make it inside a @tool function, or add its host to live_hosts if it is "
            "the model's."
        )
    message = f"a connection to {address} was stopped, because {fix}"
    if trial.running:
        trial.stop("miss", message)
    raise SandboxError(f"After its trial was over, {message}")


def _as_text(host: object) -> str:
    return host.decode() if isinstance(host, bytes) else str(host)


def _guards(owner: Any, names: str, address: Address) -> list[Patch]:
    def guard(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if trial := _guarded_trial():
            _check(trial, address(*args, **kwargs))
        return original(*args, **kwargs)

    return [Patch(owner, name, guard) for name in names.split() if hasattr(owner, name)]


def _peer(local: Any, remote: Any) -> Any:
    """The other end of an open connection. None for a socket pair, and for a client of a server in this process."""
    return None if not remote or (isinstance(local, tuple) and local[1] in _listening) else remote


def _socket_peer(sock: Any) -> Any:
    with suppress(OSError):
        return _peer(sock.getsockname(), sock.getpeername())


def _blocking_peer(sock: Any, *_: Any, **__: Any) -> Any:
    # An event loop also sends for others, and to close TLS. Its writes are guarded where they are asked for.
    return None if sock.gettimeout() == 0 else _socket_peer(sock)


def _transport_peer(transport: Any, *_: Any) -> Any:
    return _peer(transport.get_extra_info("sockname"), transport.get_extra_info("peername"))


def _plain_peer(transport: Any, *_: Any) -> Any:
    """Under TLS a transport also writes to close the connection. The one above it is guarded instead."""
    return None if type(transport.get_protocol()).__name__ == "SSLProtocol" else _transport_peer(transport)


def _named_service(host: Any = None, port: Any = None, *_: Any, **__: Any) -> Any:
    """Looking a service up is guarded too: offline it would fail first, and pass for the agent's own failure."""
    is_local = host in (None, "", "localhost", b"localhost") or not str(host).strip("0123456789.") or ":" in str(host)
    return None if is_local or not port else (host, port)


def _look_up_and_note(getaddrinfo: Callable[..., Any], /, host: Any, *args: Any, **kwargs: Any) -> Any:
    found = getaddrinfo(host, *args, **kwargs)
    if host:
        for *_, address in found:
            _names_of.setdefault(address[0], set()).add(_as_text(host))
    return found


def _listen_and_note(listen: Callable[..., None], sock: Any, *args: Any) -> None:
    listen(sock, *args)
    if isinstance(address := sock.getsockname(), tuple):
        _listening.add(address[1])


def _make_pair(socketpair: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with unintercepted():  # Windows makes one by connecting over loopback.
        return socketpair(*args, **kwargs)


def _socket_patches(socket: Any) -> Iterator[Patch]:
    yield Patch(socket, "getaddrinfo", _look_up_and_note, _ONLY_NOTES)
    yield Patch(socket.socket, "listen", _listen_and_note, _ONLY_NOTES)
    yield Patch(socket, "socketpair", _make_pair)
    yield from _guards(socket, "getaddrinfo", _named_service)
    yield from _guards(socket.socket, "connect connect_ex", lambda _, address: address)
    yield from _guards(socket.socket, "sendto", lambda *args: args[-1])
    yield from _guards(socket.socket, "send sendall sendmsg sendfile", _blocking_peer)


def _asyncio_patches(_: Any) -> Iterator[Patch]:
    from asyncio import proactor_events, selector_events, sslproto

    yield from _loop_patches(selector_events.BaseSelectorEventLoop)
    yield from _loop_patches(proactor_events.BaseProactorEventLoop)
    yield from _guards(vars(selector_events)["_SelectorSocketTransport"], "write writelines", _plain_peer)
    yield from _guards(vars(proactor_events)["_ProactorSocketTransport"], "write", _plain_peer)
    yield from _guards(sslproto._SSLProtocolTransport, "write writelines", _transport_peer)


def _loop_patches(loop: Any) -> Iterator[Patch]:
    def destination(_: Any, factory: Any = None, host: Any = None, port: Any = None, **__: Any) -> Any:
        return (host, port) if host else None

    yield from _guards(loop, "create_connection", destination)
    yield from _guards(loop, "sock_connect", lambda _, sock, address: address)
    yield from _guards(loop, "sock_sendall", lambda _, sock, data: _socket_peer(sock))


async def _connect_and_note(
    connect: Callable[..., Any], /, loop: Any, protocol_factory: Any, host: Any = None, *args: Any, **kwargs: Any
) -> Any:
    transport, protocol = await connect(loop, protocol_factory, host, *args, **kwargs)
    if host and (peer := transport.get_extra_info("peername")):
        _names_of.setdefault(peer[0], set()).add(host)
    return transport, protocol


def _uvloop_patches(uvloop: Any) -> Iterator[Patch]:
    """uvloop never touches Python's sockets."""
    yield Patch(uvloop.Loop, "create_connection", _connect_and_note, _ONLY_NOTES)
    yield from _loop_patches(uvloop.Loop)
    yield from _guards(uvloop.Loop, "create_unix_connection", lambda _, factory=None, path=None, **__: path)
    yield from _guards(uvloop.Loop, "create_datagram_endpoint", lambda *_, remote_addr=None, **__: remote_addr)
    yield from _guards(uvloop.loop.UVStream, "write writelines", _plain_peer)
    yield from _guards(uvloop.loop._SSLProtocolTransport, "write writelines", _transport_peer)


def _postgres_address(parameters: Any) -> Any:
    host, port = parameters.get("host") or "localhost", parameters.get("port") or 5432
    return _PostgresAddress(host, port, parameters.get("dbname"), parameters.get("password"))


def _postgres_peer(connection: Any, *_: Any, **__: Any) -> Any:
    info = connection.info
    return _PostgresAddress(info.host, info.port, info.dbname, info.password)


def _psycopg2_patches(psycopg2: Any) -> Iterator[Patch]:
    yield from _guards(psycopg2, "_connect", lambda dsn, **_: _postgres_address(psycopg2.extensions.parse_dsn(dsn)))
    yield from _guards(
        psycopg2.extensions.cursor,
        "execute executemany callproc copy_from copy_to copy_expert",
        lambda cursor, *_, **__: _postgres_peer(cursor.connection),
    )


def _psycopg_patches(psycopg: Any) -> Iterator[Patch]:
    """libpq has sockets of its own, so connecting and querying are guarded above it."""
    yield from _guards(psycopg.connection, "conninfo_attempts", _postgres_address)
    yield from _guards(psycopg.connection_async, "conninfo_attempts_async", _postgres_address)
    for connection in (psycopg.Connection, psycopg.AsyncConnection):
        yield from _guards(connection, "wait", _postgres_peer)


def _sqlalchemy_patches(sqlalchemy: Any) -> Iterator[Patch]:
    """This reaches the drivers whose sockets are their own, such as mysqlclient and ODBC."""

    def server(connection: Any, *_: Any, **__: Any) -> Any:
        url = connection.engine.url
        if url.get_backend_name() in ("sqlite", "duckdb"):
            return None
        # These drivers are guarded themselves, and an engine with a `creator` does not know where they connect.
        if url.get_driver_name().startswith(("psycopg", "asyncpg", "pg8000")):
            return None
        return (url.host, url.port) if url.host else f"a {url.get_backend_name()} database"

    yield from _guards(sqlalchemy.engine.Connection, "execute scalar exec_driver_sql", server)


def _grpc_patches(module: Any) -> Iterator[Patch]:
    """Its sockets are its own, so each call is guarded."""

    def server(method: Any, *_: Any, **__: Any) -> Any:
        target = _as_text(getattr(method, "_target", None) or method._channel.target)
        host, colon, port = target.removeprefix("dns:").lstrip("/").rpartition(":")
        return (host.strip("[]"), int(port)) if colon and port.isdigit() else (target, 443)

    for name in ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream"):
        kind = getattr(module, f"_{name}MultiCallable", None) or getattr(module, f"{name}MultiCallable")
        yield from _guards(kind, "__call__ with_call future", server)


def _curl_patches(requests: Any) -> Iterator[Patch]:
    def server(session: Any, method: Any, url: Any, *_: Any, **__: Any) -> Any:
        parts = urlsplit(urljoin(session.base_url or "", url))
        return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)

    for session in (requests.Session, requests.AsyncSession):
        yield from _guards(session, "request", server)


class _PostgresAddress(NamedTuple):
    """Where a PostgreSQL driver is going, which says more than a socket's address does."""

    host: str
    port: Any
    database: str | None
    password: str | None


def _guarded_trial() -> TrialControl | None:
    """A trial that has a database is held to it even in `always_run` tools.

    Its SQL tools are all of that kind, and one that still pointed at the real database would otherwise run the model's
    statements there.
    """
    trial = agents_trial(caller.get())
    return trial if trial and trial.own_database else replaying_trial()


def _is_own_database(trial: TrialControl, address: Any, other_names: Iterable[str]) -> bool:
    """`other_names` are those of the address's host. Ends the run if the address is another trial's copy."""
    own = trial.own_database
    if own is None:
        return False
    if isinstance(address, _PostgresAddress):
        if own.name and (address.database, address.password) == (own.name, own.password):
            return True
        if _COPY.fullmatch(address.database or ""):
            trial.check()
            trial.fail(
                SandboxError(
                    "A trial used another trial's copy of the database, through a connection or URL that was kept. "
                    "Read current_trial().database for each connection, and keep none: give a SQLAlchemy engine "
                    "poolclass=NullPool, or use psycopg's NullConnectionPool."
                )
            )
        return False
    if own.address is None:
        return False
    host, port = own.address
    if isinstance(address, tuple):
        return str(address[1]) == str(port) and host in (address[0], *other_names)
    return bool(address == f"{host}/.s.PGSQL.{port}")
