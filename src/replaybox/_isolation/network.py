"""Stop a replaying trial at any connection that no cassette answers for: a database, SMTP, a raw socket.

HTTP is answered above this, and its live part runs backstage. Sending is guarded as well as connecting, because a pool
may have opened its connection before the trial. Methods are patched rather than audited: an audit hook would slow
every `id()` and `open()` in the process for good, and sees neither sends nor uvloop.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from replaybox._errors import SandboxError
from replaybox._isolation.callers import BareThread, Unintercepted, caller
from replaybox._isolation.control import TrialControl

Address = Callable[..., Any]
"""From a guarded function's arguments to the address that it would reach, or None if it reaches nothing."""

_UNINTERCEPTED = Unintercepted()
_IMMUTABLE_TYPE = 1 << 8
live_host_tests: list[Callable[[str, int, tuple[str, ...]], bool]] = []
"""Each says, from a host, a port and `live_hosts`, whether a replaying trial may connect."""
_listening: set[Any] = set()
"""The ports that this process serves on. Answering a caller is not reaching out."""
_names_of: dict[str, set[str]] = {}
"""The names under which each IP address was looked up."""


class unintercepted:
    """Run a block as the backend does, unguarded. A class, as it is entered for every chunk of a model's stream."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        self._outer = caller.get()
        caller.set(_UNINTERCEPTED)

    def __exit__(self, *exc_info: object) -> None:
        # A coroutine that is collected unfinished leaves in whichever context the collector runs in.
        if caller.get() is _UNINTERCEPTED:
            caller.set(self._outer)


def install() -> None:
    from wrapt import register_post_import_hook

    for module, hook in {
        "socket": _hook_socket,
        "ssl": _hook_ssl,
        "asyncio": _hook_asyncio,
        "uvloop": _hook_uvloop,
        "psycopg": _hook_psycopg,
        "psycopg2": _hook_psycopg2,
        "sqlalchemy": _hook_sqlalchemy,
    }.items():
        register_post_import_hook(hook, module)


def _replaying() -> TrialControl | None:
    here = caller.get()
    if here is None or isinstance(here, Unintercepted):
        return None
    trial = here.trial if isinstance(here, BareThread) else here
    return trial if trial.mode == "replay" else None


def check_connection(host: str, port: int) -> None:
    """Stop the trial if it is replaying and may not reach this address."""
    if (trial := _replaying()) is not None:
        _check(trial, (host, port))


def _check(trial: TrialControl, address: Any) -> None:
    if address is None:
        return
    if isinstance(address, tuple):
        host, port = address[0].decode() if isinstance(address[0], bytes) else str(address[0]), address[1]
        for name in (host, *_names_of.get(host, ())):
            if any(is_live(name, port, trial.settings.live_hosts) for is_live in live_host_tests):
                return
        address = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    message = (
        f"a connection to {address} was stopped, because replay has no recording of it. Make it inside a @tool "
        "function, or add its host to live_hosts if it is the model's."
    )
    if trial.running:
        trial.stop("miss", message)
    raise SandboxError(f"After its trial was over, {message}")


def _guard(owner: Any, names: str, address: Address) -> None:
    def guarded(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (trial := _replaying()) is not None:
                _check(trial, address(*args, **kwargs))
            return original(*args, **kwargs)

        return call

    for name in names.split():
        if hasattr(owner, name):
            _replace(owner, name, guarded(getattr(owner, name)))


def _replace(owner: Any, name: str, method: Any) -> None:
    """`setattr`, also on a class written in C: its objects that are older than the sandbox have no other way in."""
    if not (isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE):
        return setattr(owner, name, method)
    import ctypes

    gc.get_referents(vars(owner))[0][name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _peer(local: Any, remote: Any) -> Any:
    """The other end of an open connection, unless that is a socket pair's, or a caller's of a server in here."""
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


def _hook_socket(socket: Any) -> None:
    look_up, listen, pair = socket.getaddrinfo, socket.socket.listen, socket.socketpair

    @wraps(look_up)
    def getaddrinfo(host: Any, *args: Any, **kwargs: Any) -> Any:
        found = look_up(host, *args, **kwargs)
        for *_, address in found if host else ():
            _names_of.setdefault(address[0], set()).add(host.decode() if isinstance(host, bytes) else host)
        return found

    def listen_and_note(sock: Any, *args: Any) -> None:
        listen(sock, *args)
        if isinstance(address := sock.getsockname(), tuple):
            _listening.add(address[1])

    @wraps(pair)
    def socketpair(*args: Any, **kwargs: Any) -> Any:
        with unintercepted():  # Windows makes one by connecting over loopback.
            return pair(*args, **kwargs)

    socket.getaddrinfo, socket.socket.listen, socket.socketpair = getaddrinfo, listen_and_note, socketpair
    _guard(socket, "getaddrinfo", _named_service)
    _guard(socket.socket, "connect connect_ex", lambda _, address: address)
    _guard(socket.socket, "sendto", lambda *args: args[-1])
    _guard(socket.socket, "send sendall sendmsg sendfile", _blocking_peer)


def _hook_ssl(ssl: Any) -> None:
    _guard(ssl.SSLSocket, "send write", _blocking_peer)


def _hook_asyncio(asyncio: Any) -> None:
    from asyncio import proactor_events, selector_events, sslproto

    for loop in (selector_events.BaseSelectorEventLoop, proactor_events.BaseProactorEventLoop):
        _hook_loop(loop)
    _guard(vars(selector_events)["_SelectorSocketTransport"], "write writelines", _plain_peer)
    _guard(vars(proactor_events)["_ProactorSocketTransport"], "write", _plain_peer)
    _guard(sslproto._SSLProtocolTransport, "write writelines", _transport_peer)


def _hook_loop(loop: Any) -> None:
    def destination(_: Any, factory: Any = None, host: Any = None, port: Any = None, **__: Any) -> Any:
        return (host, port) if host else None

    _guard(loop, "create_connection", destination)
    _guard(loop, "sock_connect", lambda _, sock, address: address)
    _guard(loop, "sock_sendall", lambda _, sock, data: _socket_peer(sock))


def _hook_uvloop(uvloop: Any) -> None:
    """uvloop never touches Python's sockets."""
    connect = uvloop.Loop.create_connection

    async def connect_and_note(loop: Any, protocol_factory: Any, host: Any = None, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await connect(loop, protocol_factory, host, *args, **kwargs)
        if host and (peer := transport.get_extra_info("peername")):
            _names_of.setdefault(peer[0], set()).add(host)
        return transport, protocol

    uvloop.Loop.create_connection = connect_and_note
    _hook_loop(uvloop.Loop)
    _guard(uvloop.Loop, "create_unix_connection", lambda _, factory=None, path=None, **__: path)
    _guard(uvloop.Loop, "create_datagram_endpoint", lambda *_, remote_addr=None, **__: remote_addr)
    _guard(uvloop.loop.UVStream, "write writelines", _plain_peer)
    _guard(uvloop.loop._SSLProtocolTransport, "write writelines", _transport_peer)


def _postgres_address(parameters: Any) -> Any:
    return parameters.get("host") or "localhost", parameters.get("port") or 5432


def _hook_psycopg2(psycopg2: Any) -> None:
    _guard(psycopg2, "_connect", lambda dsn, **_: _postgres_address(psycopg2.extensions.parse_dsn(dsn)))
    _guard(
        psycopg2.extensions.cursor,
        "execute executemany callproc copy_from copy_to copy_expert",
        lambda cursor, *_, **__: _postgres_address(cursor.connection.get_dsn_parameters()),
    )


def _hook_psycopg(psycopg: Any) -> None:
    """libpq has sockets of its own, so connecting and querying are guarded above it."""
    _guard(psycopg.connection, "conninfo_attempts", _postgres_address)
    _guard(psycopg.connection_async, "conninfo_attempts_async", _postgres_address)
    for connection in (psycopg.Connection, psycopg.AsyncConnection):
        _guard(connection, "wait", lambda self, *_, **__: (self.info.host, self.info.port))


def _hook_sqlalchemy(sqlalchemy: Any) -> None:
    """This reaches the drivers whose sockets are their own, such as mysqlclient and ODBC."""

    def server(connection: Any, *_: Any, **__: Any) -> Any:
        url = connection.engine.url
        if url.get_backend_name() in ("sqlite", "duckdb"):
            return None
        return (url.host, url.port) if url.host else f"a {url.get_backend_name()} database"

    _guard(sqlalchemy.engine.Connection, "execute scalar exec_driver_sql", server)
