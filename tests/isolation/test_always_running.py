"""An `always_run` tool may open connections in replay, and the agent around it still may not."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from replaybox import Sandbox, SandboxError, tool


@pytest.fixture
def connect():
    with socket.create_server(("127.0.0.1", 0)) as index:
        yield lambda: socket.create_connection(index.getsockname()).close() or "hit"


@pytest.fixture
def replay(tmp_path):
    with Sandbox(tmp_path / "index.jsonl", mode="record"):
        pass
    return Sandbox(tmp_path / "index.jsonl", mode="replay")


@pytest.mark.parametrize("kind", ["function", "coroutine", "generator", "async generator", "pool", "thread"])
def test_an_always_run_tool_of_any_kind_may_connect(replay, connect, kind):
    async def coroutine():
        return await asyncio.to_thread(connect)

    def generator():
        yield connect()

    async def async_generator():
        yield connect()

    def pool():
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(connect).result()

    def thread():
        found = []
        (worker := threading.Thread(target=lambda: found.append(connect()))).start()
        worker.join()
        return found[0]

    async def first(items):
        return await anext(items)

    body, finish = {
        "function": (connect, str),
        "coroutine": (coroutine, asyncio.run),
        "generator": (generator, next),
        "async generator": (async_generator, lambda items: asyncio.run(first(items))),
        "pool": (pool, str),
        "thread": (thread, str),
    }[kind]

    with replay:
        assert finish(tool(body, name="search", always_run=True)()) == "hit"


def test_the_agent_may_not_connect_between_two_items_of_an_always_run_generator(replay, connect):
    @tool(always_run=True)
    def pages():
        yield 1
        yield 2

    with pytest.raises(SandboxError, match="a connection to"), replay:
        for _ in pages():
            connect()


def test_a_stub_may_not_connect(replay, connect):
    notify = tool(lambda: None, name="notify", stub=connect, scope=())

    with pytest.raises(SandboxError, match="a connection to"), replay:
        notify()
