"""A body that is still coming reaches the agent as it comes, and what the agent read of it is stored."""

import asyncio
import itertools
import queue
import threading
import time
import urllib.request
import zlib
from contextlib import closing

import aiohttp
import httpx
import pytest
import requests
from support.http_backend import backend as backend

from replaybox import CassetteMiss, Sandbox


def with_httpx(url, count):
    with httpx.stream("GET", url, verify=False) as response:
        return list(itertools.islice(filter(None, response.iter_lines()), count))


def with_requests(url, count):
    with requests.get(url, stream=True) as response:
        return [line.decode() for line in itertools.islice(filter(None, response.iter_lines()), count)]


def with_urllib(url, count):
    with urllib.request.urlopen(url) as response:
        return [line.decode().strip() for line in itertools.islice(filter(bytes.strip, response), count)]


async def first_lines(lines, count):
    found = []
    async for line in lines:
        found += [line.strip()] if line.strip() else []
        if len(found) == count:
            break
    return found


async def _with_async_httpx(url, count):
    async with httpx.AsyncClient(verify=False) as client, client.stream("GET", url) as response:
        return await first_lines(response.aiter_lines(), count)


async def _with_aiohttp(url, count):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return [line.decode() for line in await first_lines(response.content, count)]


READERS = {
    "httpx": with_httpx,
    "requests": with_requests,
    "urllib": with_urllib,
    "httpx-async": lambda url, count: asyncio.run(_with_async_httpx(url, count)),
    "aiohttp": lambda url, count: asyncio.run(_with_aiohttp(url, count)),
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def ticks(count=None, first=0):
    for number in itertools.islice(itertools.count(first), count):
        yield b"data: %d\n\n" % number
        time.sleep(0.06)


def lines(count):
    return [f"data: {number}" for number in range(count)]


@every_reader
def test_an_endless_stream_is_recorded_as_far_as_it_is_read_and_continued_later(read, backend, cassette):
    backend.routes["*"] = lambda handler: handler.stream(ticks())

    for mode, count in [("record", 2), ("replay", 2), ("replay", 1)]:
        with Sandbox(cassette, mode=mode):
            assert read(backend.url, count) == lines(count)
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        read(backend.url, 3)
    assert len(backend.seen) == 1

    for mode in ("record", "replay", "live"):
        with Sandbox(cassette, mode=mode):
            assert read(backend.url, 4) == lines(4)
    assert len(backend.seen) == 3


@every_reader
def test_a_slow_stream_replays_to_its_end_and_one_that_breaks_off_is_an_outage(read, backend, cassette):
    backend.routes["/whole"] = lambda handler: handler.stream(ticks(6))
    backend.routes["/cut"] = lambda handler: handler.stream(ticks(6), whole=False)

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert read(f"{backend.url}/whole", 99) == lines(6)
    with pytest.raises(CassetteMiss) as stop, Sandbox(cassette, mode="record"):
        read(f"{backend.url}/cut", 99)

    assert stop.value.cause == "outage"


def test_a_stream_that_begins_differently_is_not_spliced_onto_its_recording(backend, cassette):
    backend.routes["*"] = lambda handler: handler.stream(ticks(first=10 * len(backend.seen)))
    with Sandbox(cassette, mode="record"):
        with_httpx(backend.url, 1)

    with pytest.raises(CassetteMiss, match="differs from its recording"), Sandbox(cassette, mode="record"):
        with_httpx(backend.url, 2)


def test_an_event_that_a_write_caused_is_served_only_after_that_write(backend, cassette):
    events = queue.Queue()
    backend.routes["/events"] = lambda handler: handler.stream(iter(events.get, None))
    backend.routes["/ship"] = lambda handler: (events.put(b"data: shipped\n\n"), handler.reply({}))

    def agent(ships):
        with httpx.stream("GET", f"{backend.url}/events", verify=False) as response:
            if ships:
                requests.post(f"{backend.url}/ship")
            return next(response.iter_lines())

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert agent(ships=True) == "data: shipped"
    events.put(None)
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        agent(ships=False)


def test_the_start_of_a_download_arrives_before_the_rest(backend, cassette):
    released, content = threading.Event(), bytes(range(256)) * 8

    def download():
        yield content
        yield content if released.wait(10) else b"too late"

    backend.routes["*"] = lambda handler: handler.stream(download(), "application/zip")
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode), closing(requests.get(backend.url, stream=True)) as response:
            chunks = response.iter_content(16)
            first = next(chunks)
            released.set()
            assert first + b"".join(chunks) == content * 2


def test_a_secret_in_a_compressed_stream_is_not_stored(backend, cassette):
    def answer(handler):
        packer = zlib.compressobj(wbits=31)
        handler.send_response(200)
        handler.send_header("Content-Type", "application/x-ndjson")
        handler.send_header("Content-Encoding", "gzip")
        handler.end_headers()
        for piece in itertools.cycle([b'{"user": "ann", "password": "tr0ub4', b'dor&3xyz"}\n']):
            handler.wfile.write(packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH))
            time.sleep(0.02)

    backend.routes["*"] = answer
    with Sandbox(cassette, mode="record"):
        [line] = with_httpx(backend.url, 1)

    assert "ann" in line and "ann" in cassette.read_text() and "tr0ub4" not in cassette.read_text()
