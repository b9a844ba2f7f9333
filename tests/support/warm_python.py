"""A stand-in for `sys.executable` that forks each program from an interpreter which has done its imports.

The tests run hundreds of short programs, and importing was most of their time. A program is still a process of its own,
with the caller's streams, environment and folder, and it dies with the process that the caller started. It gets none
of that process's signals, so a test of signals, terminals, imports or PYTHON* variables uses `sys.executable`.
"""

import _socket  # This file starts once for each program, and `socket` takes as long to import as Python to start.
import marshal
import os
import sys
lazy import atexit
lazy import gc
lazy import importlib
lazy import itertools
lazy import runpy
lazy import select
lazy import shutil
lazy import signal
lazy import socket
lazy import subprocess
lazy import tempfile
lazy import threading
lazy import types
lazy from pathlib import Path

_LARGEST_REQUEST = 1 << 17
_STREAMS = (0, 1, 2)


class WarmPython:
    """Interpreters that import these modules when they are first used. Each has its own seed for hashes."""

    def __init__(self, *modules, count=1):
        starts = [_start_server(modules) if sys.platform == "linux" else [sys.executable] for _ in range(count)]
        self._starts = itertools.cycle(starts)

    def command(self, *arguments):
        """The command line for `-m MODULE`, `-c CODE` or a file, and its arguments."""
        return [*next(self._starts), *map(str, arguments)]


def _start_server(modules):
    folder = tempfile.mkdtemp(dir="/tmp")  # A socket's path must be short.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{folder}/python")
        listener.listen()
        command = [sys.executable, "-P", __file__, "--serve", str(listener.fileno()), *modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        server = subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()], **pipes)
    atexit.register(server.terminate)
    return [sys.executable, "-SE", __file__, address]


def _ask(address, arguments):
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    connection.connect(address)
    request = marshal.dumps((arguments, dict(os.environ), os.getcwd()))  # noqa: PTH109
    streams = b"".join(each.to_bytes(4, sys.byteorder) for each in _STREAMS)
    connection.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    if (code := int(connection.recv(16))) < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)


def _serve(listener, modules):
    """Returns in each process that is forked for a request. The server ends when the tests close its input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([0, listener], [], [])[0] == [listener]:
        for module in modules:
            importlib.import_module(module)
        gc.freeze()  # A collection would copy every page that the server shares with the program.
        connection = listener.accept()[0]
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def _supervise(connection):
    """Returns in the program's process. Its parent reports how it ended, or kills it if the caller has gone."""
    request, streams, *_ = socket.recv_fds(connection, _LARGEST_REQUEST, len(_STREAMS))
    program = os.fork()
    for standard, stream in zip(_STREAMS, streams, strict=True):
        if program == 0:
            os.dup2(stream, standard)
        os.close(stream)
    if program == 0:
        connection.close()
        return marshal.loads(request)
    try:
        threading.Thread(target=lambda: connection.recv(1) or os.kill(program, signal.SIGKILL)).start()
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    finally:
        os._exit(0)


def _run(arguments, environment, folder):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    importlib.invalidate_caches()
    sys.dont_write_bytecode = True  # A file that a test rewrites within a second would be taken for unchanged.
    # The server's stream objects remember whether their files could seek.
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.modules["warm_python"] = sys.modules["__main__"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    match arguments:
        case ["-m", module, *rest]:
            sys.argv, sys.path[:0] = ["-m", *rest], [folder]
            runpy._run_module_as_main(module)
        case ["-c", code, *rest]:
            sys.argv, sys.path[:0] = ["-c", *rest], [""]
            exec(code, vars(main))
        case [path, *_]:
            file = Path(path).absolute()
            sys.argv, sys.path[:0], main.__file__ = arguments, [str(file.parent)], str(file)
            exec(compile(file.read_bytes(), file, "exec"), vars(main))


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        _run(*_supervise(_serve(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])))
    else:
        _ask(sys.argv[1], sys.argv[2:])
