"""Time 1,000 httpx requests with 1 KB answers beside cassetter and vcrpy: recording, and opening and replaying.

Figures are the CPU time of the whole client, httpx included. Each tool runs in a process of its own, so that none
pays for another's patches, and the server runs in this one. They take turns round by round, so that a busy machine
slows them alike. Imports are not timed. The bare client asks the server beside recording, and a mock beside replay.
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from workloads import SHAPES, Row

REQUESTS = 1000
CASES = ("record", "open and replay")


def answer(shape: str, number: int) -> dict[str, object]:
    words = random.Random(number).choices(["order", "paid", "parcel", "blue", "shipped", "kettle", "late"], k=160)
    if shape == "flat":
        return {"id": number, "text": " ".join(words)}
    items = [
        {"sku": f"{word}-{number}-{at}", "count": at, "tags": [word, "sale"]} for at, word in enumerate(words[:15])
    ]
    return {"id": number, "customer": {"name": f"Customer {number}", "city": "Lyon"}, "items": items}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        _, shape, number = self.path.split("/")
        body = json.dumps(answer(shape, int(number))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args: object) -> None:
        pass


def opener(tool: str) -> Callable[[Path, bool], AbstractContextManager[object]]:
    if tool == "replaybox":
        from replaybox import Sandbox

        return lambda path, record: Sandbox(path.with_suffix(".jsonl"), mode="record" if record else "replay")
    if tool == "bare":
        return lambda path, record: nullcontext()
    if tool == "cassetter":
        from cassetter import use_cassette
    else:
        from vcr import use_cassette
    return lambda path, record: use_cassette(f"{path}.yaml", record_mode="once" if record else "none")


def run_rounds(tool: str, url: str) -> None:
    """For each line of input, which names a case and a cassette, print the seconds that it takes."""
    import httpx

    open_cassette, real = opener(tool), httpx.Client()
    bodies = [json.dumps(answer(url.rpartition("/")[2], number)).encode() for number in range(REQUESTS)]

    def from_memory(request: httpx.Request) -> httpx.Response:
        body = bodies[int(request.url.path.rpartition("/")[2])]
        return httpx.Response(200, content=body, headers={"Content-Type": "application/json"})

    offline = httpx.Client(transport=httpx.MockTransport(from_memory))

    def session(path: Path, record: bool, requests: int) -> float:
        client = offline if tool == "bare" and not record else real
        start = time.process_time()
        with open_cassette(path, record):
            ids = [client.get(f"{url}/{number}").json()["id"] for number in range(requests)]
        seconds = time.process_time() - start
        assert ids == list(range(requests))
        return seconds

    for record in (True, False):
        session(Path(f"{tool}-warm-up"), record, 2)
    for case, name in map(json.loads, sys.stdin):
        print(session(Path(name), case == "record", REQUESTS), flush=True)


def best_times(url: str, tools: list[str], rounds: int) -> dict[tuple[str, str], float]:
    """By tool and case."""
    best: dict[tuple[str, str], float] = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
        command = [sys.executable, Path(__file__).resolve()]
        workers = {tool: stack.enter_context(subprocess.Popen([*command, tool, url], **pipes)) for tool in tools}
        for case, number, tool in itertools.product(CASES, range(rounds), tools):
            print(json.dumps([case, f"{tool}-{number}"]), file=workers[tool].stdin, flush=True)
            seconds = float(workers[tool].stdout.readline())
            best[tool, case] = min(seconds, best.get((tool, case), seconds))
    return best


def beside(peer: str, rounds: int) -> Iterator[Row]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        best = {shape: best_times(f"{url}/{shape}", ["replaybox", peer, "bare"], rounds) for shape in SHAPES}
        server.shutdown()
    for case, is_added, shape in itertools.product(reversed(CASES), (False, True), SHAPES):
        ours, theirs = (best[shape][tool, case] - is_added * best[shape]["bare", case] for tool in ("replaybox", peer))
        name = "What that adds to bare httpx" if is_added else f"{case.capitalize()} {REQUESTS:,} httpx requests"
        yield Row(f"{name}, {shape}", ours, peer, theirs, 2 if is_added else None)


beside_cassetter = partial(beside, "cassetter", rounds=5)
beside_vcrpy = partial(beside, "vcrpy", rounds=1)


if __name__ == "__main__":
    run_rounds(*sys.argv[1:])
