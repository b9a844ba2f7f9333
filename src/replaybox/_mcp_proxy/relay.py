"""Copy standard input and output to and from a trial's loopback listener.

An agent starts this file as if it were an MCP server. It is run by path and uses only the standard library, so it
starts at once and in any environment.
"""

import os
import socket
import sys
import threading
from contextlib import suppress

PORT_VARIABLE = "REPLAYBOX_MCP_PORT"
TOKEN_VARIABLE = "REPLAYBOX_MCP_TOKEN"


def _forward_input(trial: socket.socket) -> None:
    with suppress(OSError):
        while chunk := os.read(sys.stdin.fileno(), 65536):
            trial.sendall(chunk)
        trial.shutdown(socket.SHUT_WR)


def main() -> None:
    try:
        trial = socket.create_connection(("127.0.0.1", int(os.environ[PORT_VARIABLE])))
    except OSError:
        sys.exit("replaybox: the trial that made this MCP configuration has ended. Call mcp_config() in each trial.")
    with trial, suppress(OSError):
        trial.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        trial.sendall(os.environ[TOKEN_VARIABLE].encode() + b"\n")
        threading.Thread(target=_forward_input, args=(trial,), daemon=True).start()
        while chunk := trial.recv(65536):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
