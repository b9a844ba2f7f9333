"""Time 1,000 httpx requests with 1 KB answers beside cassetter and vcrpy: recording, and opening and replaying.

Figures are the CPU time of the whole client, httpx included. Each tool runs in a process of its own, so that none
pays for another's patches, and the server runs in this one. Imports are not timed.
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

REQUESTS = 1000
SHAPES = ("flat", "nested")
PEERS = ("cassetter", "vcrpy")
REPEATS = {"replaybox": 5, "cassetter": 5, "vcrpy": 1}
"""The best is kept. One round of vcrpy takes longer than all the others together."""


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
    if tool == "cassetter":
        from cassetter import use_cassette
    else:
        from vcr import use_cassette
    return lambda path, record: use_cassette(f"{path}.yaml", record_mode="once" if record else "none")


def time_tool(tool: str, url: str) -> dict[str, float]:
    import httpx

    open_cassette, client = opener(tool), httpx.Client()

    def session(path: Path, record: bool, requests: int) -> float:
        start = time.process_time()
        with open_cassette(path, record):
            ids = [client.get(f"{url}/{number}").json()["id"] for number in range(requests)]
        seconds = time.process_time() - start
        assert ids == list(range(requests))
        return seconds

    session(Path("warm-up"), True, 2), session(Path("warm-up"), False, 2)
    paths = [Path(f"round-{number}") for number in range(REPEATS[tool])]
    return {
        "record": min(session(path, True, REQUESTS) for path in paths),
        "open and replay": min(session(path, False, REQUESTS) for path in paths),
    }


def in_own_process(tool: str, url: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(subprocess.check_output([sys.executable, Path(__file__).resolve(), tool, url], cwd=folder))


def measure() -> list[tuple[str, float, str, float]]:
    """For each case and peer: its name, our seconds, the peer's name and the peer's seconds."""
    rows = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for shape in SHAPES:
            url = f"http://127.0.0.1:{server.server_port}/{shape}"
            times = {tool: in_own_process(tool, url) for tool in ("replaybox", *PEERS)}
            rows += [
                (f"HTTP: {case} {REQUESTS:,} requests, {shape}", ours, peer, times[peer][case])
                for case, ours in times["replaybox"].items()
                for peer in PEERS
            ]
        server.shutdown()
    return rows


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(time_tool(*sys.argv[1:])))
    else:
        for name, ours, peer, theirs in measure():
            print(f"{name:48} {ours * 1000:7.0f} ms   {peer:10}{theirs * 1000:7.0f} ms   {theirs / ours:5.1f}x")
