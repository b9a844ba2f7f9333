"""Serve a trial's stand-ins on a loopback port, to relays that know the trial's token.

It runs on a loop of its own, because the agent may block while it waits for its child process.
"""

import asyncio
import secrets
import socket
import sys
import threading
from asyncio import StreamReader, StreamWriter
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from replaybox._errors import SandboxError
from replaybox._integrations.mcp.live import unintercepted
from replaybox._integrations.mcp.servers import Server, proxied_servers
from replaybox._integrations.unrecorded.processes import expect_child_agent
from replaybox._isolation.callers import caller
from replaybox._mcp_proxy import relay
from replaybox._mcp_proxy.stand_in import MAX_MESSAGE_BYTES, define, named, stand_in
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
    by_token = {tokens[name]: server for name, server in servers.items()}
    with unintercepted(trial):
        port = _listen(trial, by_token)
    # A client in this very process is sandboxed already, and goes straight to the real server.
    proxied_servers.of(trial).update(by_token)
    expect_child_agent(trial)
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


def _listen(trial: RunningTrial, servers: dict[str, Server]) -> int:
    """Serve until the trial ends. Returns the port."""
    listening = socket.create_server(("127.0.0.1", 0))
    port: int = listening.getsockname()[1]
    ended: Future[None] = Future()

    async def serve() -> None:
        server = await asyncio.start_server(partial(_serve, trial, servers), sock=listening, limit=MAX_MESSAGE_BYTES)
        with closing(server):
            await asyncio.wrap_future(ended)

    trial.on_close(lambda: ended.set_result(None))
    threading.Thread(target=copy_context().run, args=(asyncio.run, serve()), name="mcp stand-in", daemon=True).start()
    return port


async def _serve(trial: RunningTrial, servers: dict[str, Server], reader: StreamReader, writer: StreamWriter) -> None:
    # A relay may vanish at any moment, and the trial's end cancels those that stay.
    with closing(writer), suppress(asyncio.CancelledError, OSError, EOFError):
        async with asyncio.timeout(_TOKEN_SECONDS):
            offered = (await reader.readexactly(2 * _TOKEN_BYTES + 1)).strip()
        for token, server in servers.items():
            if secrets.compare_digest(token.encode(), offered):
                caller.set(trial)
                await stand_in(server, reader, writer.write)
