"""Run a private PostgreSQL server, on a socket that only this user can reach and with a clock that can be set.

The seed is loaded into a data folder that is then left at rest. Each server starts from a copy of that folder.
"""

import ctypes
import math
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psycopg

from replaybox._copies.postgres.home import HeldFolder, clear_unused, give_to_server, locked, server_account
from replaybox._copies.postgres.programs import OLDEST_VERSION, clean_environment, faketime_library, program, run
from replaybox._copies.postgres.seed import Identity, Seed
from replaybox._copies.postgres.server import Server
from replaybox._errors import SandboxError
from replaybox._files import digest

_LAYOUT = "1"
"""Changes when a folder that an earlier release kept would no longer do."""
_SECONDS_TO_START = 120
_MOST_CONNECTIONS = 1000
_SETTINGS = {
    "listen_addresses": "",
    "port": 5432,
    "unix_socket_permissions": "0700",
    "max_connections": _MOST_CONNECTIONS,
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",
    "fsync": "off",
    "full_page_writes": "off",
    "synchronous_commit": "off",
    "wal_level": "minimal",
    "max_wal_senders": 0,
    "max_wal_size": "64MB",
    "min_wal_size": "2MB",
    # New statistics at a moment of the server's choosing would change plans, and so the order of unsorted rows.
    "autovacuum": "off",
    "log_min_messages": "log",
    "log_checkpoints": "off",
    "log_min_error_statement": "panic",
}
# The shell outlives this process, however that ends, just long enough to stop the server and delete its folder. It
# runs in the background of another shell, so that killing this process with all its children does not reach it.
_SUPERVISOR = """
exec 3<&0
(
    "$@" >log 2>&1 3<&- &
    server=$!
    {
        read -r order <&3
        if [ "$order" = keep ]; then signal=INT; : >keep; else signal=QUIT; fi
        [ -e stopped ] || kill -$signal $server
    } &
    wait $server
    echo "It ended with status $?." >>log
    : >stopped
    wait
    [ -e keep ] || rm -rf "$PWD"
) &
"""


@cache
def _version(postgres: Path) -> str:
    version = run(postgres, "--version").stdout.strip()
    if not (major := re.search(r"\d+", version)) or int(major[0]) < OLDEST_VERSION:
        raise SandboxError(f"{postgres} says it is {version!r}. Install PostgreSQL {OLDEST_VERSION} or later.")
    return version


class LoadedCluster:
    """A data folder at rest that holds a seed. The processes of a run share it, and perhaps later runs."""

    def __init__(self, seed: Seed, identity: Identity) -> None:
        self._postgres = postgres = program("postgres")
        self._faketime = None if seed.database.real_clock else faketime_library()
        self._folder = HeldFolder(f"seed-{digest(_LAYOUT, identity.key, str(postgres), _version(postgres))}")
        self._data, self._password = self._folder.path / "loaded", self._folder.path / "password"
        try:
            self._password.touch(0o600)
            with locked(self._password):
                if not self._data.exists():
                    self._load(seed, identity)
            if identity.outlasts_run and isinstance(seed.database.seed, Path):
                self._folder.keep_while_unchanged(seed.database.seed)
            clear_unused()
        except BaseException:
            self.close()
            raise

    def _load(self, seed: Seed, identity: Identity) -> None:
        self._password.write_text(secrets.token_hex())
        give_to_server(self._password)
        locale = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"
        options = f"--no-sync --username=replaybox --auth=scram-sha-256 --encoding=UTF8 --locale={locale}".split()
        with closing(self._process()) as process:
            process.make_data(
                self._postgres.with_name("initdb"), *options, "--wal-segsize=1", "--pwfile", self._password
            )
            process.start(seed.clock)
            with closing(Server(process.url, is_private=True)) as server:
                server.load_template(seed, identity.key)
            process.stop_and_move(self._data)

    def _process(self) -> ServerProcess:
        return ServerProcess(self._postgres, self._faketime, self._password.read_text())

    def start(self, clock: datetime) -> ServerProcess:
        process = self._process()
        try:
            process.make_data("cp", "-Rp", self._data)
            process.start(clock)
        except BaseException:
            process.close()
            raise
        return process

    def close(self) -> None:
        self._folder.release()
        clear_unused()


class ServerProcess:
    """One private server. Under libfaketime its clock stands at the time at which a file was last modified.

    Reading the time from a file's content would allocate memory, and PostgreSQL asks for it in signal handlers.
    """

    def __init__(self, postgres: Path, faketime: Path | None, password: str) -> None:
        self._postgres = postgres
        self._faketime = faketime
        self._folder = HeldFolder(f"server-{secrets.token_hex(4)}")
        self._data = self._folder.path / "data"
        self._clock_file = self._folder.path / "clock"
        self._supervisor: subprocess.Popen[Any] | None = None
        self.url = f"postgresql://replaybox:{password}@/postgres?host={quote(str(self._folder.path))}&port=5432"
        self.time = 0
        """What the server's clock says, in seconds since the epoch."""

    def make_data(self, *command: str | Path) -> None:
        """Run a command whose last argument is the data folder to make."""
        done = run(*command, self._data, cwd=self._folder.path, **server_account())
        if done.returncode:
            raise SandboxError(f"Cannot make the files of a private PostgreSQL server:\n{done.stderr.strip()}")

    def set_time(self, seconds: int) -> None:
        os.utime(self._clock_file, (seconds, seconds))
        self.time = seconds

    def start(self, clock: datetime) -> None:
        folder = self._folder.path
        self._clock_file.touch()
        self.set_time(whole_seconds(clock))
        settings = _SETTINGS | {"unix_socket_directories": f'"{folder}"'}
        command = ["env", *self._clock_variables(), str(self._postgres), "-D", str(self._data)]
        self._supervisor = subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR, "sh", *command, *(f"--{name}={value}" for name, value in settings.items())],
            cwd=folder,
            env=clean_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            **server_account(),
        )
        self._supervisor.wait()
        for _ in range(_SECONDS_TO_START * 100):
            if psycopg.pq.PGconn.ping(self.url.encode()) == psycopg.pq.Ping.OK:
                if self._faketime:
                    _disarm_faketime_lock(int((self._data / "postmaster.pid").read_text().partition("\n")[0]))
                return
            time.sleep(0.01)
            if (folder / "stopped").exists():
                break
        log = (folder / "log").read_text(errors="replace").strip()
        raise SandboxError(f"The private PostgreSQL server did not start:\n{log}")

    def _clock_variables(self) -> list[str]:
        if self._faketime is None:
            return []
        return [
            f"{'DYLD_INSERT_LIBRARIES' if sys.platform == 'darwin' else 'LD_PRELOAD'}={self._faketime}",
            "FAKETIME=% i0",  # Start at the file's time, and add nothing with each reading.
            f"FAKETIME_FOLLOW_FILE={self._clock_file}",
            *(f"FAKETIME_{flag}=1" for flag in ("NO_CACHE", "DONT_RESET", "DONT_FAKE_MONOTONIC")),
            "NO_FAKE_STAT=1",
        ]

    def _stop(self, order: bytes) -> None:
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            supervisor.communicate(order + b"\n")

    def stop_and_move(self, target: Path) -> None:
        self._stop(b"keep")
        self._data.rename(target)

    def close(self) -> None:
        self._stop(b"delete")
        shutil.rmtree(self._folder.path, ignore_errors=True)
        self._folder.release()


def _disarm_faketime_lock(server: int) -> None:
    """libfaketime counts its readings under a semaphore, at which a signal handler could wait for its own process.

    The count is not used, so the semaphore is raised until nobody ever waits. The server has it open by now, and
    removing its names leaves nothing behind if the server is killed.
    """
    libc, name = ctypes.CDLL(None), f"/faketime_sem_{server}".encode()
    libc.sem_open.restype = ctypes.c_ssize_t
    if (address := libc.sem_open(name, 0)) > 0:
        for _ in range(2 * _MOST_CONNECTIONS):
            libc.sem_post(ctypes.c_void_p(address))
        libc.sem_close(ctypes.c_void_p(address))
        libc.sem_unlink(name)
        Path(f"/dev/shm/faketime_shm_{server}").unlink(missing_ok=True)


def whole_seconds(clock: datetime) -> int:
    """Rounded up, so that a row which Python has stamped with the trial's time is not in the database's future."""
    return math.ceil(clock.timestamp())
