"""A loopback shop that speaks HTTP, and one way to call it through each client."""

import asyncio
import gzip
import http.client
import json
import select
import socket
import threading
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3

from replaybox import Sandbox

BINARY = bytes(range(256)) * 4
SESSION = "s3ss10n-9f8e7d6c5b4a39281706"


@dataclass
class Seen:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Backend

    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"Content_Type": "application/json", **headers}
        self.send_response(status)
        for name, values in {"Content_Length": len(body), "X_Request_Id": uuid.uuid4(), **headers}.items():
            for value in values if isinstance(values, list) else [values]:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, chunks, content_type="text/event-stream", whole=True):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n" if whole else b"")
        self.close_connection = not whole

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        shop, path = self.server, urlsplit(self.path).path
        shop.seen.append(Seen(self.command, self.path, self.headers, self.body))
        _, first, *rest = path.split("/")
        if route := shop.routes.get(path) or shop.routes.get("*"):
            route(self)
        elif first == "orders" and self.command == "POST":
            shop.orders[rest[0]] = "refunded"
            self.reply({"refunded": rest[0]})
        elif first == "orders":
            self.reply({"id": rest[0], "status": shop.orders.get(rest[0], "paid")})
        elif first == "gzip":
            self.reply(gzip.compress(b'{"packed": true}'), Content_Encoding="gzip", Content_Type="application/json")
        elif first == "binary":
            self.reply(BINARY)
        elif first == "redirect":
            self.reply(b"", 302, Location="/orders/A100")
        elif first == "login":
            self.reply({"ok": True}, Set_Cookie=[f"session={SESSION}; Path=/", "theme=dark; Path=/"])
        elif first == "me":
            self.reply({"known": f"session={SESSION}" in self.headers.get("Cookie", "")})
        elif first == "stream":
            self.stream(b"data: %d\n\n" % number for number in range(3))
        elif first == "status":
            self.reply({"problem": True}, int(rest[0]))
        else:
            self.reply({"number": len(shop.seen), "size": len(self.body)})

    def do_CONNECT(self):
        """Tunnel as a proxy does, but only to another server of the test's."""
        self.server.seen.append(Seen(self.command, self.path, self.headers, b""))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        self.close_connection = True

    do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = respond


class Backend(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.seen: list[Seen] = []
        self.orders: dict[str, str] = {}
        self.routes: dict[str, Callable[[Handler], None]] = {}

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


@dataclass
class Got:
    status: int
    headers: dict[str, str]
    body: bytes

    def __post_init__(self):
        self.headers = {name.lower(): value for name, value in self.headers.items()}

    def json(self):
        return json.loads(self.body)


def with_requests(method, url, body=None, headers=None):
    response = requests.request(method, url, data=body, headers=headers)
    return Got(response.status_code, response.headers, response.content)


def with_urllib3(method, url, body=None, headers=None):
    response = urllib3.PoolManager().request(method, url, body=body, headers=headers)
    return Got(response.status, response.headers, response.data)


def with_urllib(method, url, body=None, headers=None):
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, body, headers or {}, method=method))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        content = response.read()
    unpack = gzip.decompress if response.headers["Content-Encoding"] == "gzip" else bytes
    return Got(response.status, response.headers, unpack(content))


def _with_sync(library):
    transport = library.HTTPTransport(verify=False)  # Loading the certificates would take most of the tests' time.

    def fetch(method, url, body=None, headers=None):
        client = library.Client(transport=transport, follow_redirects=True)
        response = client.request(method, url, content=body, headers=headers)
        return Got(response.status_code, response.headers, response.content)

    return fetch


def _with_async(library):
    async def fetch(method, url, body=None, headers=None):
        async with library.AsyncClient(follow_redirects=True, verify=False) as client:
            response = await client.request(method, url, content=body, headers=headers)
        return Got(response.status_code, response.headers, response.content)

    return lambda *args, **kwargs: asyncio.run(fetch(*args, **kwargs))


def with_aiohttp(method, url, body=None, headers=None):
    async def fetch():
        async with aiohttp.ClientSession() as session, session.request(method, url, data=body, headers=headers) as got:
            return Got(got.status, got.headers, await got.read())

    return asyncio.run(fetch())


CLIENTS = {
    "requests": with_requests,
    "urllib3": with_urllib3,
    "urllib": with_urllib,
    "httpx": _with_sync(httpx),
    "httpx-async": _with_async(httpx),
    "httpx2": _with_sync(httpx2),
    "httpx2-async": _with_async(httpx2),
    "aiohttp": with_aiohttp,
}
every_client = pytest.mark.parametrize("fetch", CLIENTS.values(), ids=CLIENTS)


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend


def record_then_replay(cassette, backend, agent, **options):
    with Sandbox(cassette, mode="record", **options):
        recorded = agent()
    backend.seen.clear()
    with Sandbox(cassette, mode="replay", **options):
        assert agent() == recorded
    assert backend.seen == []
    return recorded
