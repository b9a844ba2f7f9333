"""Run a stand-in on standard input and output, as one trial on one cassette."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from replaybox._errors import SandboxError
from replaybox._integrations.mcp.catalog import Catalog
from replaybox._integrations.mcp.servers import Server
from replaybox._isolation.callers import caller
from replaybox._mcp_proxy.stand_in import MAX_MESSAGE_BYTES, define, named, stand_in
from replaybox._running.sandbox import Sandbox
from replaybox._trial.running_trial import RunningTrial


def serve(
    cassette: Path,
    words: Sequence[str],
    *,
    record: bool,
    fresh: bool,
    setup: str | None,
    tools: str | None,
    headers: Sequence[str],
) -> str | None:
    """Serve until the client hangs up. Returns why the trial is unresolved, if it is."""
    server = _define(words, headers) if words else None
    sandbox = Sandbox(
        cassette.absolute(),
        mode="record" if record else "replay",
        fresh=fresh,
        setup=partial(_run_setup, setup) if setup else None,
        mcp=_tool_options(tools),
    )
    trial = None
    try:
        with sandbox:
            trial = caller.get()
            assert isinstance(trial, RunningTrial)
            asyncio.run(_on_standard_streams(server if record and server else _recorded(trial, server, cassette)))
    except SandboxError as error:
        if isinstance(trial, RunningTrial) and trial.stopped is not None:
            return str(error)
        raise
    return None


def _define(words: Sequence[str], headers: Sequence[str]) -> Server:
    if not words[0].startswith(("http://", "https://")):
        if headers:
            raise SandboxError("--header is for a URL. A command gets its settings from the environment.")
        # The agent gave this process the environment that it meant for the real server.
        return define(words[0], {"command": words[0], "args": words[1:], "env": dict(os.environ)})
    if len(words) > 1:
        raise SandboxError("Nothing may follow the URL. Put the options of `sandbox mcp` before the --.")
    pairs = [header.partition(":") for header in headers]
    if not all(name.strip() and colon for name, colon, _ in pairs):
        raise SandboxError("--header takes 'NAME: VALUE'.")
    return define("URL", {"url": words[0], "headers": {name.strip(): value.strip() for name, _, value in pairs}})


def _recorded(trial: RunningTrial, server: Server | None, cassette: Path) -> Server:
    """The user chose this cassette for this server, so if it holds just one, that is the one."""
    names = sorted(Catalog.of(trial).servers)
    if len(names) == 1:
        return named(names[0], server or Server(names[0]))
    if server is None:
        raise SandboxError(f"{cassette} holds {len(names)} MCP servers. Say which: end with -- COMMAND or -- URL.")
    return server


def _tool_options(text: str | None) -> dict[str, Any]:
    try:
        options = json.loads(text or "{}")
    except ValueError, RecursionError:
        options = None
    if not isinstance(options, dict):
        raise SandboxError('--tools takes a JSON object, such as \'{"refund": {"ignore": ["reason"]}}\'.')
    return options


def _run_setup(command: str) -> None:
    # Standard input and output carry the protocol.
    if status := subprocess.call(command, shell=True, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        raise SandboxError(f"The --setup command failed with exit code {status}.")


async def _on_standard_streams(server: Server) -> None:
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(limit=MAX_MESSAGE_BYTES)

    def hang_up(*_: object) -> None:
        with suppress(RuntimeError):  # The loop has already ended.
            loop.call_soon_threadsafe(reader.feed_eof)

    def read() -> None:
        while chunk := os.read(sys.stdin.fileno(), 65536):
            loop.call_soon_threadsafe(reader.feed_data, chunk)
        hang_up()

    def write(data: bytes) -> None:
        with suppress(OSError):  # The client is gone, which the reader will find too.
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    # Many clients end a server with a signal, and the cassette must be finished all the same.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, hang_up)
    threading.Thread(target=read, daemon=True).start()
    await stand_in(server, reader, write)
