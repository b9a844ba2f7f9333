"""What the tests of private PostgreSQL copies share. Importing it skips a module where PostgreSQL is not installed."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from replaybox import Sandbox, SandboxError, current_trial, tool
from replaybox._copies.postgres.programs import faketime_library, program

try:
    program("initdb"), faketime_library()
except SandboxError as missing:
    if os.environ.get("REPLAYBOX_TESTS_NEED_POSTGRES"):
        raise
    pytest.skip(str(missing), allow_module_level=True)

NOON = "2024-05-15T12:00:00Z"
SHOP = Path(__file__).with_name("postgres_shop.sql")

SUITE = """
    import os, signal, time
    from pathlib import Path
    import psycopg
    from replaybox import Suite, Task, current_trial, graders, postgres, tool

    @tool(always_run=True)
    def sql(query):
        with psycopg.connect(current_trial().database, autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else None
"""


@tool(always_run=True)
def run_sql(query):
    return execute(current_trial().database, query)


def execute(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else None


def sandbox(database, clock=NOON, **options):
    return Sandbox("never-recorded.jsonl", mode="replay", database=database, clock=clock, **options)


@contextmanager
def service():
    """A plain server on loopback, as a CI service is. Gives a superuser's URL."""
    quiet = {"stdout": subprocess.DEVNULL}
    account = {} if os.geteuid() else {"user": "nobody"}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if account:
            shutil.chown(folder, "nobody")

        def run(name, *arguments):
            subprocess.run([program(name), "-D", "data", *arguments], cwd=folder, check=True, **quiet, **account)

        run("initdb", "-N", "-U", "admin", "-A", "trust", "-E", "UTF8", "--no-locale")
        run("pg_ctl", "-l", "log", "-o", f"-F -h 127.0.0.1 -p {port} -k ''", "start")
        try:
            yield f"postgresql://admin@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
