"""Responses that a tool returns, and the errors that carry them, replay like the real ones."""

import asyncio
import gzip
import json
import threading
import urllib.error
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import boto3
import botocore.exceptions
import httpx
import httpx2
import openai
import pytest
import requests
import urllib3
from support.values import raised, replayed

from replaybox import Sandbox, tool
from replaybox._values import describe, encode

BODIES = {
    "/order": b'{"id": "A100", "$ref": 1.0}',
    "/compact": '{"name":"Zoë"}\n'.encode(),
    "/odd": b'{ "a" :1e2 }',
    "/binary": b"\xff\x00",
    "/zipped": b'{"zipped": true}',
    "/login": b'{"user": "ann", "access_token": "planted-in-a-body-1"}',
}
NOT_FOUND = b"<Error><Code>NoSuchKey</Code><Message>gone</Message></Error>"
CLIENTS = {
    "requests": lambda url: requests.get(url),
    "streamed": lambda url: requests.get(url, stream=True),
    "httpx": lambda url: httpx.get(url, verify=False),
    "httpx2": lambda url: httpx2.get(url, verify=False),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = BODIES.get(self.path, NOT_FOUND)
        self.send_response(200 if self.path in BODIES else 404)
        if self.path == "/zipped":
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        if self.path == "/login":
            self.send_header("Set-Cookie", "sid=planted-in-a-cookie-2; Path=/")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Shop", "north")
        self.send_header("X-Request-Id", str(uuid.uuid4()))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def shop():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("path", list(BODIES)[:-1])
def test_a_response_replays_with_its_exact_body(tmp_path, shop, client, path):
    live = CLIENTS[client](shop + path)
    again = replayed(tmp_path, live)

    for name in ("__class__", "status_code", "url", "content", "text", "headers"):
        assert getattr(again, name) == getattr(live, name)
    assert (repr(again), again.request.method) == (repr(live), "GET")


def test_urllib3_and_urllib_responses_replay(tmp_path, shop):
    pooled, opened = replayed(
        tmp_path, [urllib3.request("GET", shop + "/zipped"), urllib.request.urlopen(shop + "/order")]
    )

    assert (pooled.status, pooled.json(), pooled.headers["x-shop"]) == (200, {"zipped": True}, "north")
    with opened:
        assert (opened.status, opened.headers["x-shop"], opened.read()) == (200, "north", BODIES["/order"])


@pytest.mark.parametrize("client", ["requests", "httpx"])
def test_secrets_in_a_response_stay_off_the_disk(tmp_path, shop, client):
    again = replayed(tmp_path, CLIENTS[client](shop + "/login"))

    assert "planted" not in (tmp_path / "c.jsonl").read_text()
    assert again.json()["user"] == "ann"
    assert again.cookies["sid"].startswith("REDACTED-")


def test_a_json_body_is_stored_as_data(shop):
    assert encode(requests.get(shop + "/compact"))["json"] == {"name": "Zoë"}


@pytest.mark.parametrize("look", [describe, encode])
def test_looking_at_a_response_leaves_it_readable(shop, look):
    with urllib.request.urlopen(shop + "/order") as response:
        assert look(response)["status"] == 200
        assert json.load(response)["id"] == "A100"


def round_trip(tmp_path, kind, action):
    with pytest.raises(kind) as caught:
        action()
    again = raised(tmp_path, caught.value)
    assert isinstance(again, type(caught.value))
    assert str(again) == str(caught.value)
    return again


@pytest.mark.parametrize("client", ["requests", "httpx", "httpx2"])
def test_a_status_error_carries_its_response(tmp_path, shop, client):
    error = round_trip(tmp_path, Exception, CLIENTS[client](shop + "/nothing").raise_for_status)
    assert (error.response.status_code, error.response.content) == (404, NOT_FOUND)
    assert error.request.url == shop + "/nothing"


def test_a_urllib_error_can_be_read(tmp_path, shop):
    with round_trip(tmp_path, urllib.error.HTTPError, lambda: urllib.request.urlopen(shop + "/nothing")) as error:
        assert (error.code, error.headers["x-shop"], error.read()) == (404, "north", NOT_FOUND)


def test_an_aiohttp_error_keeps_its_status_and_headers(tmp_path, shop):
    async def fetch():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(shop + "/nothing")

    error = round_trip(tmp_path, aiohttp.ClientResponseError, lambda: asyncio.run(fetch()))
    assert (error.status, error.headers["x-shop"], error.request_info.url.path) == (404, "north", "/nothing")


def test_an_sdk_error_keeps_its_status(tmp_path, shop):
    with openai.OpenAI(base_url=shop, api_key="dummy") as client:
        error = round_trip(tmp_path, openai.NotFoundError, lambda: client.get("/nothing", cast_to=object))
    assert (error.status_code, error.response.headers["x-shop"]) == (404, "north")


def test_a_botocore_error_is_caught_by_the_clients_own_class(tmp_path, shop, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3 = boto3.Session("dummy", "dummy", region_name="us-east-1").client("s3", endpoint_url=shop)
    error = round_trip(tmp_path, botocore.exceptions.ClientError, lambda: s3.get_object(Bucket="b", Key="k"))
    assert (type(error), error.response["Error"]["Code"]) == (s3.exceptions.NoSuchKey, "NoSuchKey")


def test_a_write_whose_response_has_new_headers_has_not_drifted(tmp_path, shop):
    order = tool(lambda: requests.get(shop + "/order"), name="order")
    look = tool(lambda page: page, name="look", read_only=True)

    for page in (1, 2):
        with Sandbox(tmp_path / "c.jsonl", mode="record", setup=lambda: None):
            assert (order().json()["id"], look(page)) == ("A100", page)
