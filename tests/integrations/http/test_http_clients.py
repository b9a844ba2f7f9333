"""Every HTTP client records and replays against a loopback server."""

import asyncio
import datetime
import gzip
import http.client
import io
import ipaddress
import json
import os
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import httpx
import pytest
import requests
import respx
import urllib3
import vcr
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.http_backend import BINARY, CLIENTS, SESSION, Backend, every_client, record_then_replay
from support.http_backend import backend as backend

from replaybox import CassetteMiss, Sandbox, SandboxError, tool

pytestmark = pytest.mark.usefixtures("project")


@every_client
def test_a_client_sees_in_replay_what_it_sees_with_no_sandbox(fetch, backend, cassette):
    def agent():
        pages = ("orders/A100", "gzip", "binary", "redirect", "stream", "status/404")
        got = [*(fetch("GET", f"{backend.url}/{page}") for page in pages), fetch("HEAD", f"{backend.url}/binary")]
        shown = ("content-type", "content-encoding")
        return [(each.status, each.body, *map(each.headers.get, shown)) for each in got], got[-1].headers[
            "content-length"
        ]

    plain = agent()

    assert record_then_replay(cassette, backend, agent) == plain
    assert plain[0][2][1] == BINARY
    assert '"packed"' in cassette.read_text() and '\\"packed' not in cassette.read_text()


@every_client
def test_a_read_depends_on_the_writes_before_it(fetch, backend, cassette):
    order = f"{backend.url}/orders/A100"
    with Sandbox(cassette, mode="record"):
        fetch("GET", order), fetch("POST", order, b'{"amount": 42}'), fetch("GET", order)
    assert [seen.body for seen in backend.seen] == [b"", b'{"amount": 42}', b""]

    with Sandbox(cassette, mode="replay") as box:
        before = [fetch("GET", order).json()["status"] for _ in range(2)]
        fetch("POST", order, b'{"amount": 42}')
        after = fetch("GET", order).json()["status"]

    assert (before, after, len(backend.seen)) == (["paid", "paid"], "refunded", 3)
    assert [(write.tool, write.args["json"]) for write in box.outcome.writes] == [("POST 127.0.0.1", {"amount": 42})]


@every_client
def test_an_unknown_request_is_a_miss_even_if_the_agent_swallows_errors(fetch, backend, cassette):
    with Sandbox(cassette, mode="record"):
        fetch("GET", f"{backend.url}/orders/A100")

    with pytest.raises(CassetteMiss, match="B200"), Sandbox(cassette, mode="replay"):
        try:
            fetch("GET", f"{backend.url}/orders/B200")
        except Exception:
            pass

    assert len(backend.seen) == 1


@every_client
def test_catching_up_sends_a_replayed_write_after_its_client_has_closed(fetch, backend, cassette):
    order = f"{backend.url}/orders/A100"
    with Sandbox(cassette, mode="record", setup=backend.orders.clear):
        fetch("POST", order, b"{}")
    backend.seen.clear()

    with Sandbox(cassette, mode="record", setup=backend.orders.clear):
        fetch("POST", order, b"{}")
        assert backend.seen == []
        status = fetch("GET", order).json()["status"]

    assert (status, [seen.method for seen in backend.seen]) == ("refunded", ["POST", "GET"])


@every_client
def test_a_failing_backend_is_an_outage_when_recording_and_passes_through_when_live(fetch, backend, cassette):
    with pytest.raises(SandboxError, match="503"), Sandbox(cassette, mode="record"):
        fetch("POST", f"{backend.url}/status/503", b"{}")
    assert "problem" not in cassette.read_text()

    with Sandbox(cassette, mode="live"):
        got, streamed = fetch("GET", f"{backend.url}/status/503"), fetch("GET", f"{backend.url}/stream")
    assert (got.status, got.json(), streamed.body.count(b"data")) == (503, {"problem": True}, 3)


@every_client
def test_a_dropped_connection_is_an_outage_not_an_answer(fetch, backend, cassette):
    backend.routes["/cut"] = lambda handler: handler.stream([b"half"], whole=False)

    with pytest.raises(SandboxError, match="/cut failed"), Sandbox(cassette, mode="record"):
        fetch("POST", f"{backend.url}/cut", b"{}")


@every_client
def test_http_inside_a_recorded_tool_is_part_of_that_call(fetch, backend, cassette):
    @tool(read_only=True)
    def status_of(order_id):
        return fetch("GET", f"{backend.url}/orders/{order_id}").json()["status"]

    assert record_then_replay(cassette, backend, lambda: status_of("A100")) == "paid"
    assert "127.0.0.1" not in cassette.read_text()


def test_connections_pooled_before_the_sandbox_carry_nothing_in_replay(backend, cassette):
    url = f"{backend.url}/orders/A100"
    session, client, pool = requests.Session(), httpx.Client(verify=False), urllib3.PoolManager()
    connection, loop = http.client.HTTPConnection(backend.address), asyncio.new_event_loop()

    async def open_async():
        return httpx.AsyncClient(verify=False), aiohttp.ClientSession()

    async def ask_async():
        return [(await async_client.get(url)).json(), await (await async_session.get(url)).json()]

    def agent():
        connection.request("GET", "/orders/A100")
        answers = [session.get(url).json(), client.get(url).json(), pool.request("GET", url).json()]
        return [json.load(connection.getresponse()), *answers, *loop.run_until_complete(ask_async())]

    async_client, async_session = loop.run_until_complete(open_async())
    plain = agent()

    assert record_then_replay(cassette, backend, agent) == plain
    assert agent() == plain and len(backend.seen) == 6
    loop.run_until_complete(async_session.close())
    loop.run_until_complete(async_client.aclose())
    loop.close()


def _cookies_with_aiohttp(urls):
    async def visit():
        async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
            return [await (await session.get(url)).json() for url in urls]

    return asyncio.run(visit())


@pytest.mark.parametrize(
    "visit",
    [
        lambda urls: [session.get(url).json() for session in [requests.Session()] for url in urls],
        lambda urls: [client.get(url).json() for client in [httpx.Client(verify=False)] for url in urls],
        lambda urls: [
            json.load(opener.open(url))
            for opener in [urllib.request.build_opener(urllib.request.HTTPCookieProcessor())]
            for url in urls
        ],
        _cookies_with_aiohttp,
    ],
    ids=["requests", "httpx", "urllib", "aiohttp"],
)
def test_cookies_work_through_a_jar_and_never_reach_the_disk(visit, backend, cassette):
    urls = [f"{backend.url}/{page}" for page in ("me", "login", "me")]

    answers = record_then_replay(cassette, backend, lambda: visit(urls))

    assert answers == [{"known": False}, {"ok": True}, {"known": True}]
    assert SESSION not in cassette.read_text()


def test_streamed_uploads_and_downloads_replay(backend, cassette):
    async def with_aiohttp():
        async def parts():
            yield b"ab"
            yield b"c"

        form = aiohttp.FormData({"note": "hi"})
        form.add_field("file", io.BytesIO(BINARY), filename="a.bin")
        async with aiohttp.ClientSession() as session:
            await session.post(f"{backend.url}/upload", data=form)
            size = (await (await session.put(f"{backend.url}/d", data=parts())).json())["size"]
            return size, [line async for line in (await session.get(f"{backend.url}/stream")).content]

    def agent():
        sizes = [
            requests.put(f"{backend.url}/a", data=iter([b"ab", b"c"])).json()["size"],
            CLIENTS["httpx"]("PUT", f"{backend.url}/b", iter([b"ab", b"c"])).json()["size"],
            CLIENTS["urllib"]("PUT", f"{backend.url}/c", io.BytesIO(b"abc")).json()["size"],
        ]
        lines = list(requests.get(f"{backend.url}/stream", stream=True).iter_lines())
        return sizes, lines, asyncio.run(with_aiohttp())

    sizes, lines, (size, aiohttp_lines) = record_then_replay(cassette, backend, agent)

    assert (sizes, size) == ([3, 3, 3], 3)
    assert (lines[::2], aiohttp_lines[0]) == ([b"data: 0", b"data: 1", b"data: 2"], b"data: 0\n")


@pytest.mark.filterwarnings("error::urllib3.exceptions.SystemTimeWarning")
@pytest.mark.parametrize("tunnelled", [False, True])
def test_a_clients_own_certificate_and_proxy_settings_hold(tunnelled, backend, cassette, tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, encoding = tmp_path / "loopback.pem", serialization.Encoding.PEM
    private = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    pem.write_bytes(certificate.public_bytes(encoding) + private)
    served, trusted = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    served.load_cert_chain(pem)
    trusted.load_verify_locations(pem)

    async def with_aiohttp(url):
        async with aiohttp.ClientSession() as session:
            return await (await session.get(url, ssl=trusted, proxy=proxy)).json()

    def agent():
        proxies = {"https": proxy} if proxy else {}
        handlers = urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=trusted)
        return [
            requests.get(f"{secure.url}/orders/1", verify=str(pem), proxies=proxies).json(),
            httpx.get(f"{secure.url}/orders/2", verify=trusted, proxy=proxy).json(),
            json.load(urllib.request.build_opener(*handlers).open(f"{secure.url}/orders/3")),
            asyncio.run(with_aiohttp(f"{secure.url}/orders/4")),
        ]

    proxy = backend.url if tunnelled else None
    with Backend(served) as secure:
        orders = record_then_replay(cassette, secure, agent, clock="2001-01-01T00:00:00Z")

    assert len(backend.seen) == 4 * tunnelled
    assert [order["id"] for order in orders] == ["1", "2", "3", "4"]


def test_a_request_through_a_proxy_is_recorded_under_its_own_address(backend, cassette):
    def agent():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({"http": backend.url}))
        return [
            requests.get("http://shop.test/orders/1", proxies={"http": backend.url}).json()["id"],
            httpx.get("http://shop.test/orders/2", proxy=backend.url, verify=False).json()["id"],
            json.load(opener.open("http://shop.test/orders/3"))["id"],
        ]

    assert record_then_replay(cassette, backend, agent) == ["1", "2", "3"]
    assert backend.address not in cassette.read_text()


def test_a_pool_job_belongs_to_its_trial_and_a_bare_thread_never_goes_live(backend, cassette):
    def agent():
        with ThreadPoolExecutor() as pool:
            return [got.json() for got in pool.map(requests.get, [f"{backend.url}/orders/{n}" for n in range(4)])]

    def stray():
        with pytest.raises(SandboxError):
            requests.get(f"{backend.url}/orders/1")

    record_then_replay(cassette, backend, agent)
    with pytest.raises(SandboxError, match="outside any running trial"), Sandbox(cassette, mode="replay"):
        thread = threading.Thread(target=stray)
        thread.start()
        thread.join()
    assert backend.seen == []


@every_client
def test_a_users_own_vcr_cassette_never_makes_replay_go_live(fetch, backend, cassette, tmp_path):
    with Sandbox(cassette, mode="record"):
        fetch("GET", f"{backend.url}/orders/A100")

    with vcr.use_cassette(str(tmp_path / "theirs.yaml"), record_mode="all"):
        with Sandbox(cassette, mode="replay"):
            assert fetch("GET", f"{backend.url}/orders/A100").json()["status"] == "paid"
        with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
            fetch("GET", f"{backend.url}/orders/B200")

    assert len(backend.seen) == 1


@every_client
def test_a_users_own_vcr_cassette_can_be_the_backend(fetch, backend, cassette, tmp_path):
    url = f"{backend.url}/orders/A100"
    with vcr.use_cassette(str(tmp_path / "theirs.yaml")):
        fetch("GET", url)

    with vcr.use_cassette(str(tmp_path / "theirs.yaml")), Sandbox(cassette, mode="record"):
        assert fetch("GET", url).json()["status"] == "paid"

    assert len(backend.seen) == 1


def test_respx_is_a_backend_and_a_mock_transport_is_just_code(backend, cassette):
    mocked = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, text="mocked")))
    with respx.mock(assert_all_called=False) as routes:
        routes.get(f"{backend.url}/price").respond(json={"price": 7})
        routes.get(f"{backend.url}/live").pass_through()

        def agent():
            return CLIENTS["httpx"]("GET", f"{backend.url}/price").json(), mocked.get(backend.url).text

        assert record_then_replay(cassette, backend, agent) == ({"price": 7}, "mocked")
        with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
            CLIENTS["httpx"]("GET", f"{backend.url}/live")

    assert backend.seen == [] and "mocked" not in cassette.read_text()


def test_clients_imported_inside_a_trial_are_hooked_and_vcrpy_waits_until_it_is_needed(backend, cassette):
    program = f"""
import sys
from replaybox import Sandbox
with Sandbox({str(cassette)!r}, mode="record") as box:
    assert not {{"vcr", "httpx", "urllib3", "aiohttp"}} & set(sys.modules)
    import httpx, requests
    requests.get("{backend.url}/a"), httpx.get("{backend.url}/b")
    assert "vcr" not in sys.modules
    import urllib.request
    urllib.request.urlopen("{backend.url}/c")
print(len(box.outcome.calls))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert (result.stdout, result.stderr) == ("3\n", "")


def test_raw_bytes_history_and_a_pool_of_one_connection_behave_as_they_do_live(backend, cassette):
    def agent():
        with httpx.stream("GET", f"{backend.url}/gzip", verify=False) as stream:
            raw = [b"".join(stream.iter_raw()), requests.get(f"{backend.url}/gzip", stream=True).raw.read()]
        got = httpx.get(f"{backend.url}/redirect", follow_redirects=True, verify=False)
        pool = urllib3.HTTPConnectionPool("127.0.0.1", backend.server_port, maxsize=1, block=True)
        pooled = [pool.request("GET", f"/orders/{n}", preload_content=n % 2, pool_timeout=1).data for n in range(4)]
        facts = got.url, len(got.history), got.is_closed, got.num_bytes_downloaded, got.elapsed.total_seconds() > 0
        return list(map(gzip.decompress, raw)), facts, pooled

    plain = agent()

    assert record_then_replay(cassette, backend, agent) == plain


def test_clients_stay_hooked_when_the_first_sandbox_opens_inside_a_vcr_cassette(backend):
    program = f"""
import vcr
from support.http_backend import CLIENTS
from replaybox import Sandbox
with vcr.use_cassette("theirs.yaml"), Sandbox("first.jsonl", mode="record"):
    pass
with Sandbox("second.jsonl", mode="record") as box:
    for name, fetch in CLIENTS.items():
        fetch("GET", "{backend.url}/" + name)
print(len(box.outcome.calls))
"""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=env)

    assert (result.stdout, result.stderr) == (f"{len(CLIENTS)}\n", "")


@every_client
def test_a_stream_that_never_ends_is_given_up_at_the_trials_timeout(fetch, backend, cassette):
    def events():
        for _ in range(2000):
            time.sleep(0.005)
            yield b"data: tick\n\n"
        ended.append(True)

    ended = []
    backend.routes["*"] = lambda handler: handler.stream(events())
    with pytest.raises(SandboxError, match="timed out"), Sandbox(cassette, mode="record", timeout=0.2):
        fetch("GET", backend.url)

    assert not ended and "tick" not in cassette.read_text()
