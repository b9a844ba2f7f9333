"""A tool is judged by how its last attempt went, whatever it returns, and waiting for the backend fails no agent."""

import asyncio
import fcntl
import http.client
import json
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import aiohttp
import httpx
import pytest
import requests
import urllib3
from support.http_backend import Backend
from support.suites import one_task

from replaybox import CassetteMiss, Sandbox, SandboxError, tool


class Handler(BaseHTTPRequestHandler):
    """Answers with the status and the error code that the path names."""

    def do_GET(self):
        status, _, code = self.path[1:].partition("/")
        body = json.dumps({"error": {"code": code}} if code else {"status": int(status)}).encode()
        time.sleep(0.1 if status == "201" else 0.02)
        self.send_response(int(status))
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def url(project):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def dead_url(project):
    """A port that this test holds, and does not listen on."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.server_bind()
        yield f"http://127.0.0.1:{server.server_port}"


def with_urllib(url):
    try:
        response = urllib.request.urlopen(url)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return json.load(response)


async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return json.loads(await response.read())


def with_http_client(url):
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request("GET", url.removeprefix(f"http://{parts.netloc}"))
        return json.load(connection.getresponse())


def in_a_thread(url):
    answers = []
    thread = threading.Thread(target=lambda: answers.append(requests.get(url).json()))
    thread.start()
    thread.join()
    return answers[0]


CLIENTS = {
    "requests": lambda url: requests.get(url).json(),
    "httpx": lambda url: httpx.get(url).json(),
    "urllib3": lambda url: urllib3.request("GET", url, retries=False).json(),
    "urllib": with_urllib,
    "http.client": with_http_client,
    "aiohttp": lambda url: asyncio.run(with_aiohttp(url)),
    "thread": in_a_thread,
}


def recorded(cassette, function, **options):
    """What a replay gets from a tool that was recorded once."""
    call = tool(function, name="call", **options)
    with Sandbox(cassette, mode="record"):
        call()
    with Sandbox(cassette, mode="replay"):
        return call()


def assert_outage(cassette, function, match):
    with pytest.raises(CassetteMiss, match=match) as raised:
        recorded(cassette, function)
    assert raised.value.cause == "outage"
    assert '"result"' not in cassette.read_text()


@pytest.mark.parametrize("client", CLIENTS)
def test_the_body_of_an_outage_is_not_stored(cassette, url, client):
    assert_outage(cassette, lambda: CLIENTS[client](f"{url}/503"), "503")


@pytest.mark.parametrize("client", ["requests", "httpx", "aiohttp"])
def test_throttling_that_only_the_body_tells_of_is_not_stored(cassette, url, client):
    assert_outage(cassette, lambda: CLIENTS[client](f"{url}/400/ThrottlingException"), "Throttling")


@pytest.mark.parametrize("client", CLIENTS)
def test_a_404_after_a_503_is_an_answer(cassette, url, client):
    assert recorded(cassette, lambda: [CLIENTS[client](f"{url}/{each}") for each in (503, 404)][1]) == {"status": 404}


@pytest.mark.parametrize("client", ["requests", "httpx", "urllib3", "urllib", "aiohttp"])
def test_a_caught_connection_error_is_an_outage_unless_a_mirror_answers(project, url, dead_url, client):
    def first_of(*urls):
        for each in urls:
            with suppress(Exception):
                return CLIENTS[client](f"{each}/200")
        return "Sorry"

    assert_outage(project.root / "a.jsonl", lambda: first_of(dead_url), "reports_outages")
    assert recorded(project.root / "b.jsonl", lambda: first_of(dead_url, url)) == {"status": 200}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_page_that_fails_is_an_outage_though_the_next_one_works(cassette, client):
    failures = [2, 2]

    def answer(handler):
        if (page := int(handler.path[-1])) in failures:
            failures.remove(page)
            return handler.reply({}, status=503)
        return handler.reply({"rows": [page]})

    def rows(*pages):
        return [row for page in pages for row in CLIENTS[client](f"{shop.url}/rows?page={page}").get("rows", [])]

    with Backend() as shop:
        shop.routes["*"] = answer
        assert_outage(cassette, lambda: rows(1, 2, 3), "GET /rows, which it went on without")
        assert recorded(cassette.with_stem("retried"), lambda: rows(1, 2, 2, 3)) == [1, 2, 3]


def test_a_slower_request_beside_a_failed_one_does_not_hide_it(cassette, url):
    async def both():
        return await asyncio.gather(with_aiohttp(f"{url}/503"), with_aiohttp(f"{url}/201"))

    assert_outage(cassette, lambda: asyncio.run(both()), "503")


def test_a_health_check_may_report_a_dead_host(cassette, dead_url):
    def is_up():
        try:
            return requests.get(dead_url).ok
        except requests.ConnectionError:
            return False

    assert recorded(cassette, is_up, reports_outages=True) is False


def test_only_a_function_can_report_outages(cassette, url):
    with (
        pytest.raises(SandboxError, match="reports_outages is for functions"),
        Sandbox(cassette, mode="record", http={"GET /503": {"reports_outages": True}}),
    ):
        requests.get(f"{url}/503")


@pytest.mark.parametrize("failures", [1, 2])
def test_a_retry_of_any_function_counts_if_it_succeeds(cassette, project, failures):
    left = iter(range(failures))

    def fetch():
        for _ in left:
            raise TimeoutError("slow")
        with suppress(KeyError):  # It has the timeout as its context.
            {}["cached"]
        return "paid"

    def get():
        try:
            return fetch()
        except TimeoutError:
            with suppress(TimeoutError):
                return fetch()
        return "unknown"

    if failures == 1:
        assert recorded(cassette, get) == "paid"
    else:
        assert_outage(cassette, get, "slow")


@pytest.mark.parametrize("ending", ["raises", "catches", "retries"])
def test_a_locked_database_is_an_outage_until_a_retry_gets_through(cassette, project, ending):
    def add():
        with closing(sqlite3.connect("shop.db", timeout=0)) as database:
            try:
                database.execute("CREATE TABLE orders (id)")
            except sqlite3.OperationalError as error:
                if ending == "raises":
                    raise
                if ending == "catches":
                    return f"Error: {error}"
                holder.rollback()
                database.execute("CREATE TABLE orders (id)")
        return "added"

    with closing(sqlite3.connect("shop.db")) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        if ending == "retries":
            assert recorded(cassette, add) == "added"
        else:
            assert_outage(cassette, add, "database is locked")


@pytest.mark.parametrize("tries", [1, 2])
def test_a_locked_file_is_an_outage_until_a_retry_gets_it(cassette, project, tries):
    def save():
        with (project.root / "lock").open("w") as file:
            for _ in range(tries):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return "saved"
                except BlockingIOError:
                    holder.close()
        return "busy"

    with (project.root / "lock").open("w") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        if tries == 2:
            assert recorded(cassette, save) == "saved"
        else:
            assert_outage(cassette, save, "BlockingIOError")


def test_the_interpreter_is_watched_only_while_a_tool_is_recorded(project):
    # In a process of its own, since work that another test has left running holds the patches.
    source = """
        import sys
        from replaybox import Sandbox, tool

        def watchers():
            return [sys.monitoring.get_tool(each) for each in range(6)].count("replaybox")

        with Sandbox("c.jsonl", mode="record"):
            inside = tool(watchers, read_only=True)()
        print(inside, watchers())
    """
    counts = subprocess.check_output([sys.executable, project.write("watch.py", source)], text=True)
    assert tuple(map(int, counts.split())) == (1, 0)


def test_trials_that_share_a_lock_record_side_by_side_also_into_a_finished_cassette(project):
    lock, save = threading.Lock(), tool(lambda number: number, name="save")

    def agent(trial):
        for _ in range(2):
            with lock:
                save(trial.index)
            time.sleep(0.03)
        return True

    suite = one_task(agent, lambda outcome: outcome.output, setup=lambda task: None, timeout=3)
    assert [suite.run("record", trials=trials).passed for trials in (2, 5)] == [2, 5]


def test_an_agents_own_timeout_does_not_run_while_others_have_the_backend(project):
    save = tool(lambda number: number, name="save")

    def agent(trial):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(save, trial.index).result(timeout=0.6)
        time.sleep(0.3)
        return True

    suite = one_task(agent, lambda outcome: outcome.output, setup=lambda task: None)
    assert suite.run("record", trials=4).passed == 4


def test_a_slow_backend_does_not_use_up_the_agents_time(project):
    slow = tool(lambda number: time.sleep(0.15), name="slow", read_only=True)
    suite = one_task(lambda trial: [slow(number) for number in range(8)], lambda outcome: True, timeout=0.7)
    assert suite.run("record", trials=1).passed == 1
