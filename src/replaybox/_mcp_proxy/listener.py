"""Serve a trial's stand-ins on a loopback port, to relays that know the trial's token.

It runs on a loop of its own, because the agent may block while it waits for its child process.
"""

import asyncio
import secrets
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from contextvars import copy_context
from typing import Any

from replaybox._errors import SandboxError
from replaybox._integrations.mcp.route import unintercepted
from replaybox._integrations.mcp.servers import Server, proxied_servers
from replaybox._isolation.callers import caller
from replaybox._mcp_proxy import relay
from replaybox._mcp_proxy.definitions import define, named
from replaybox._mcp_proxy.stand_in import MAX_MESSAGE_BYTES, stand_in
from replaybox._trial.running_trial import RunningTrial

_TOKEN_BYTES = 32
_TOKEN_SECONDS = 10.0


def configuration(definitions: Mapping[str, Any]) -> dict[str, Any]:
    trial = caller.get()
    if not isinstance(trial, RunningTrial):
        raise SandboxError("mcp_config() belongs to a trial. Call it in the agent, or inside `with Sandbox(...)`.")
    trial.check()
    try:
        servers = _read(definitions)
    except SandboxError as error:
        trial.fail(error)
    tokens = {name: secrets.token_hex(_TOKEN_BYTES) for name in servers}
    with unintercepted(trial):
        port = _Listener(trial, {tokens[name]: server for name, server in servers.items()}).port
    # A client in this very process is sandboxed already, and goes straight to the real server.
    proxied_servers.of(trial).update({tokens[name]: server for name, server in servers.items()})
    return {
        "mcpServers": {
            name: {
                "command": sys.executable,
                "args": ["-I", "-S", relay.__file__],
                # In the environment, since other users of the machine can read a command line.
                "env": {relay.PORT_VARIABLE: str(port), relay.TOKEN_VARIABLE: token},
            }
            for name, token in tokens.items()
        }
    }


def _read(definitions: Any) -> dict[str, Server]:
    if isinstance(definitions, Mapping):
        definitions = definitions.get("mcpServers", definitions)
    if not isinstance(definitions, Mapping) or not definitions:
        raise SandboxError('mcp_config() takes servers by name, such as {"shop": ["python", "shop_server.py"]}.')
    return {name: named(name, define(name, definition)) for name, definition in definitions.items()}


class _Listener:
    def __init__(self, trial: RunningTrial, servers: dict[str, Server]) -> None:
        self._trial = trial
        self._servers = servers
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._socket.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        trial.on_close(lambda: self._loop.call_soon_threadsafe(self._closing.set))
        threading.Thread(target=copy_context().run, args=(self._run,), name="mcp stand-in", daemon=True).start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen())

    async def _listen(self) -> None:
        listening = await asyncio.start_server(self._serve, sock=self._socket, limit=MAX_MESSAGE_BYTES)
        await self._closing.wait()
        listening.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A relay may vanish at any moment, and the trial's end cancels those that stay.
        with closing(writer), suppress(asyncio.CancelledError):
            try:
                if server := await self._admit(reader):
                    caller.set(self._trial)
                    await stand_in(server, reader, writer.write)
            except* OSError, EOFError:
                pass

    async def _admit(self, reader: asyncio.StreamReader) -> Server | None:
        async with asyncio.timeout(_TOKEN_SECONDS):
            offered = (await reader.readexactly(2 * _TOKEN_BYTES + 1)).strip()
        matches = (server for token, server in self._servers.items() if secrets.compare_digest(token.encode(), offered))
        return next(matches, None)
