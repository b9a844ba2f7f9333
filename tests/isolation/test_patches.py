"""Patches are undone when nothing needs them. Each test has a process of its own, in which nothing else holds them."""

import subprocess
import sys

import pytest

PRELUDE = """
import asyncio, gc, os, socket, threading, time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

from replaybox import CassetteMiss, Sandbox, Suite, Task

listener = socket.create_server(("127.0.0.1", 0))
listener.setblocking(False)
address = listener.getsockname()
url = f"http://127.0.0.1:{address[1]}/"
original_system = os.system


def replay():
    return Sandbox("cassette.jsonl", mode="replay")


def connect():
    with socket.socket() as sock:
        sock.connect(address)


def was_reached():
    with suppress(BlockingIOError):
        listener.accept()[0].close()
        return True
    return False


def is_stopped(action):
    try:
        with replay():
            action()
    except CassetteMiss:
        return not was_reached()
    return False


def is_undone():
    gc.collect()
    return os.system is original_system


def first_sandbox():
    with Sandbox("cassette.jsonl", mode="record"):
        pass
"""


@pytest.fixture
def run(project):
    def run(program):
        path = project.write("program.py", PRELUDE, program)
        done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0 and not done.stderr, done.stderr

    return run


def test_the_originals_are_back_after_an_empty_sandbox_and_a_second_one_still_guards(run):
    run("""
        import http.client, ssl, subprocess
        import aiohttp, botocore.auth, freezegun.api, httpx, jwt, psycopg2.extensions, requests, urllib3, uvloop

        owners = [
            os, time, threading.Thread, subprocess.Popen, ThreadPoolExecutor, ssl.SSLSocket, socket.socket,
            asyncio.selector_events.BaseSelectorEventLoop, http.client.HTTPConnection, httpx.Client, httpx.Response,
            httpx.HTTPTransport, aiohttp.ClientSession, urllib3.HTTPConnectionPool, botocore.auth.SigV4Auth, jwt.PyJWS,
            freezegun.api.FakeDatetime, psycopg2.extensions.cursor, uvloop.loop.UVStream,
        ]
        before = [dict(vars(owner)) for owner in owners]

        def changed():
            return {
                (owner, name)
                for owner, old in zip(owners, before)
                for name, value in vars(owner).items()
                if value is not old.get(name) and (callable(value) or isinstance(value, classmethod))
            }

        with Sandbox("cassette.jsonl", mode="record"):
            assert {owner for owner, _ in changed()} == set(owners)
        assert changed() == {(socket.socket, "listen")}  # It only notes the port.

        for action in (connect, lambda: httpx.get(url), lambda: requests.get(url)):
            assert is_stopped(action)
            assert is_undone()
        connect()
        assert was_reached()
    """)


def test_a_library_that_is_imported_between_two_sandboxes_is_patched_only_in_the_second(run):
    run("""
        first_sandbox()
        import httpx

        assert not hasattr(httpx.HTTPTransport.handle_request, "__wrapped__")
        with replay():
            assert hasattr(httpx.HTTPTransport.handle_request, "__wrapped__")
        assert is_stopped(lambda: httpx.get(url))
    """)


def test_a_reference_that_was_taken_in_a_sandbox_passes_outside_and_guards_in_the_next(run):
    run("""
        first_sandbox()
        with replay():
            kept = socket.socket.connect
        assert is_undone()

        kept(socket.socket(), address)
        assert was_reached()
        assert is_stopped(lambda: kept(socket.socket(), address))
    """)


def test_another_librarys_patch_survives_whether_it_is_over_ours_or_under_it(run):
    run("""
        first_sandbox()
        theirs = lambda sock, address: super(socket.socket, sock).connect(address)
        for _ in range(3):
            over = mock.patch.object(socket.socket, "connect", theirs)
            with replay():
                over.start()
            assert socket.socket.connect is theirs
            assert is_stopped(connect) and is_undone()
            assert socket.socket.connect is theirs
            over.stop()

            assert is_stopped(connect) and is_undone()
            assert "connect" not in vars(socket.socket)
    """)


def test_a_mock_that_was_there_first_is_called_as_it_would_be_without_a_sandbox(run):
    run("""
        first_sandbox()
        with mock.patch.object(socket.socket, "connect") as theirs, Sandbox("cassette.jsonl", mode="live"):
            connect()
        theirs.assert_called_once_with(address)
    """)


@pytest.mark.parametrize(
    "start",
    [
        "thread = threading.Thread(target=later); thread.start(); finish = thread.join",
        "pool = ThreadPoolExecutor(); finish = pool.submit(later).result",
        "loop = asyncio.new_event_loop(); task = loop.create_task(later_async()); "
        "finish = lambda: (loop.run_until_complete(globals().pop('task')), loop.close())",
    ],
    ids=["thread", "pool job", "task"],
)
def test_work_that_outlives_the_last_sandbox_is_guarded_until_it_ends(run, start):
    run(f"""
        first_sandbox()
        closed, errors = threading.Event(), []

        def later():
            closed.wait()
            try:
                connect()
            except Exception as error:
                errors.append(str(error))

        async def later_async():
            later()

        with replay():
            {start}
        assert not is_undone()
        closed.set()
        finish()

        assert "After its trial was over" in errors[0] and not was_reached()
        assert any(is_undone() or time.sleep(0.05) for _ in range(100))
    """)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_an_agent_that_a_run_left_behind_is_still_guarded(run, kind):
    run(f"""
        hangs, over, tried = False, threading.Event(), threading.Event()

        {kind} agent(trial):
            if hangs:
                with suppress(BaseException):  # The run interrupts it.
                    over.wait()
                with suppress(BaseException):
                    connect()
                tried.set()

        suite = Suite("s", agent, [Task("t", "Hello", [lambda outcome: True])], timeout=0.5)
        suite.run(mode="record", trials=1)
        hangs = True
        suite.run(mode="replay", trials=1)
        gc.collect()
        over.set()

        assert tried.wait(10)
        assert not was_reached()
    """)
