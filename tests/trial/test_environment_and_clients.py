"""Environment variables, a client's defaults and a user's token select an answer. Another machine's settings do not."""

import asyncio
import base64
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import aiohttp
import httpx
import pytest
import requests
import urllib3
from pydantic_settings import BaseSettings

from replaybox import CassetteMiss, Sandbox, SandboxError, tool

pytestmark = pytest.mark.usefixtures("project", "no_known_tools")
KEY = "q8Zr41LmT0xW7bN2cV9sK3"
LOADED = os.environ.get("SHOP_USER")
SHARED = requests.Session()


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def ask(cassette, mode, call, **variables):
    with mock.patch.dict(os.environ, variables), Sandbox(cassette, mode=mode, setup=lambda: None):
        return call()


def setting(name):
    return os.environ[name]


class Settings(BaseSettings, env_prefix="SHOP_"):
    user: str


READERS = {
    "item": lambda: os.environ["SHOP_USER"],
    "getenv": lambda: os.getenv("SHOP_USER"),
    "helper": lambda: setting("SHOP_USER"),
    "built": lambda field="user": os.environ[f"SHOP_{field.upper()}"],
    "settings": lambda: Settings().user,
}


@pytest.mark.parametrize("way", READERS)
def test_a_variable_that_the_tools_code_reads_is_part_of_the_call(cassette, way):
    who = tool(READERS[way], name="who", read_only=True)
    ask(cassette, "record", who, SHOP_USER="alice")

    with pytest.raises(CassetteMiss, match=r"`environ\.SHOP_USER` is 'bob'"):
        ask(cassette, "replay", who, SHOP_USER="bob")
    assert ask(cassette, "replay", who) == ask(cassette, "replay", who, SHOP_USER="unused") == "alice"

    ask(cassette, "record", who, SHOP_USER="bob")
    assert [ask(cassette, "replay", who, SHOP_USER=user) for user in ("alice", "bob")] == ["alice", "bob"]
    with pytest.raises(CassetteMiss, match="SHOP_USER"):
        ask(cassette, "replay", who)


def test_a_variable_that_the_module_reads_on_import_counts_until_it_is_ignored(cassette):
    def who():
        return LOADED

    ask(cassette, "record", tool(who), SHOP_USER="alice")

    with pytest.raises(CassetteMiss, match=r'ignore=\["environ\.SHOP_USER"\]'):
        ask(cassette, "replay", tool(who), SHOP_USER="bob")
    assert ask(cassette, "replay", tool(who, ignore=["environ.SHOP_USER"]), SHOP_USER="bob") == LOADED


def test_a_variable_that_the_recording_did_without_counts_only_if_the_agent_sets_it(cassette):
    @tool(read_only=True)
    def who():
        assert not os.getenv("SHOP_OFFLINE")
        return os.getenv("SHOP_CUSTOMER", "guest")

    ask(cassette, "record", who)

    assert ask(cassette, "replay", who, SHOP_OFFLINE="yes") == "guest"
    with pytest.raises(CassetteMiss, match="is 'bob'"):
        ask(cassette, "replay", lambda: os.environ.update(SHOP_CUSTOMER="bob") or who())


def test_what_describes_the_machine_may_be_absent_or_differ_and_no_secret_is_stored(cassette):
    @tool(read_only=True)
    def ping():
        print(os.getenv("SHOP_LABEL"))
        os.getenv("SMTP_PASS")
        names = ("SHOP_API_KEY", "SHOP_TOKEN", "SHOP_URL", "DATABASE_URL", "DB_HOST", "DATA", "HTTPS_PROXY", "PATH")
        return all(map(os.getenv, names)) and int(os.getenv("SHOP_TIMEOUT", "5")) > 0 and not os.getenv("CI")

    laptop = {"SHOP_API_KEY": KEY, "SHOP_TOKEN": KEY[::-1], "SHOP_URL": "http://127.0.0.1:8001/api", "CI": ""}
    laptop |= {"DATABASE_URL": "postgresql://me:hunter22@localhost/dev", "DB_HOST": "mine", "DATA": "/home/me/data"}
    laptop |= {"HTTPS_PROXY": "http://proxy.invalid", "SHOP_TIMEOUT": "30", "SHOP_LABEL": "laptop", "UNREAD": "one"}
    laptop |= {"SMTP_PASS": "hunter"}
    runner = dict.fromkeys(laptop, "other") | {"SHOP_URL": "http://localhost:9002/api", "DATA": "/srv", "PATH": "/bin"}
    ask(cassette, "record", ping, **laptop)

    assert ask(cassette, "replay", ping) and ask(cassette, "replay", ping, **runner)
    assert not any(
        secret in cassette.read_text() for secret in (KEY, "hunter22", "SMTP_PASS", "SHOP_API_KEY", "SHOP_TOKEN")
    )
    with pytest.raises(CassetteMiss, match="SHOP_URL"):
        ask(cassette, "replay", ping, SHOP_URL="http://127.0.0.1:8001/other-shop")


def in_a_child():
    command = [sys.executable, "-Sc", "import os; print(os.environ['SHOP_VISITOR'], end='')"]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("read", [lambda: os.path.expandvars("$SHOP_VISITOR"), in_a_child], ids=["library", "child"])
def test_a_variable_that_the_agent_sets_counts_whoever_reads_it_for_the_tool(cassette, read):
    seen = []
    visit = tool(lambda: seen.append(read()), name="visit")
    visits = tool(lambda: list(seen), name="visits", read_only=True)

    def agent(user, then=lambda: None):
        os.environ["SHOP_VISITOR"] = user
        visit()
        os.environ["SHOP_VISITOR"] = "nobody"
        return then()

    ask(cassette, "record", lambda: agent("alice"))
    with pytest.raises(CassetteMiss, match=r"`environ\.SHOP_VISITOR` is 'bob'"):
        ask(cassette, "replay", lambda: agent("bob"))

    seen.clear()
    assert ask(cassette, "record", lambda: agent("alice", visits)) == ["alice"]


def test_a_variable_that_the_tool_does_not_read_or_that_the_backend_sets_is_no_part_of_a_call(cassette):
    name = "SHOP_SEAT"
    sit = tool(lambda: os.environ.update({name: "7A"}), name="sit")
    seat = tool(lambda: os.environ["SHOP_SEAT"], name="seat", read_only=True)

    def agent(note):
        os.environ["SHOP_NOTE"] = note
        return sit() or seat()

    ask(cassette, "record", lambda: agent("one"))
    assert ask(cassette, "replay", lambda: agent("two"), SHOP_SEAT="1B") == "7A"


def test_a_variable_that_changes_under_a_running_tool_stops_the_recording(cassette):
    started, changed = threading.Event(), threading.Event()
    who = tool(lambda: started.set() or (changed.wait(10) and os.environ["SHOP_GUEST"]), name="who", read_only=True)

    def other_trial():
        started.wait(10)
        os.environ["SHOP_GUEST"] = "bob"
        changed.set()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(other_trial)
        with pytest.raises(SandboxError, match="use -j 1"), Sandbox(cassette, mode="record"):
            os.environ["SHOP_GUEST"] = "alice"
            who()

    assert "bob" not in cassette.read_text()


def session_with(**settings):
    session = requests.Session()
    for name, value in settings.items():
        setattr(session, name, value) if name == "auth" else getattr(session, name).update(value)
    return session


def shared_with(user):
    SHARED.headers.update({"X-User": user})


def aiohttp_with(user):
    async def make():
        async with aiohttp.ClientSession(headers={"X-User": user}) as session:
            return session

    return asyncio.run(make())


CLIENTS = {
    "headers.X-User": lambda user: httpx.Client(headers={"X-User": user}, verify=False),
    "base_url": lambda user: httpx.AsyncClient(base_url=f"https://{user}.shop.invalid", verify=False),
    "params.user": lambda user: httpx.Client(params={"user": user}, verify=False),
    "auth": lambda user: httpx.Client(auth=(user, KEY), verify=False),
    "headers.Authorization": lambda user: session_with(headers={"Authorization": f"Bearer {user}-{KEY}"}),
    "cookies.session": lambda user: session_with(cookies={"session": f"{user}-{KEY}"}),
    "auth ": lambda user: session_with(auth=(user, KEY)),
    "headers.X-User ": aiohttp_with,
    "headers.X-User  ": lambda user: urllib3.PoolManager(headers={"X-User": user}),
}


def holding(client, answer="", **options):
    answers = iter([answer])
    return tool(lambda: client and next(answers), name="orders", read_only=True, **options)


@pytest.mark.parametrize("name", CLIENTS)
def test_what_a_client_adds_to_each_request_is_part_of_the_call(cassette, name):
    make, name = CLIENTS[name], f"client.{name.strip()}"
    ask(cassette, "record", holding(make("alice"), "Alice's"))

    with pytest.raises(CassetteMiss, match=f"with this `{name}`") as raised:
        ask(cassette, "replay", holding(make("bob")))
    assert ask(cassette, "replay", holding(make("bob"), ignore=[name])) == "Alice's"

    ask(cassette, "record", holding(make("bob"), "Bob's"))
    assert [ask(cassette, "replay", holding(make(user))) for user in ("alice", "bob")] == ["Alice's", "Bob's"]
    assert KEY not in cassette.read_text() + str(raised.value)


def test_a_client_with_an_auth_class_of_its_own_can_be_held(cassette):
    class Bearer(httpx.Auth):
        def __init__(self):
            self._auth_header = "Bearer abc"

    ask(cassette, "record", holding(httpx.Client(auth=Bearer(), verify=False), "paid"))

    assert ask(cassette, "replay", holding(httpx.Client(auth=Bearer(), verify=False))) == "paid"


def test_a_header_that_the_recorded_client_lacked_is_a_miss(cassette):
    ask(cassette, "record", holding(session_with()))

    with pytest.raises(CassetteMiss, match="X-User"):
        ask(cassette, "replay", holding(session_with(headers={"X-User": "bob"})))


def test_a_modules_client_counts_too(cassette):
    who = tool(lambda: SHARED.headers["X-User"], name="who", read_only=True)
    shared_with("alice")
    ask(cassette, "record", who)
    shared_with("bob")

    with pytest.raises(CassetteMiss, match=r"SHARED\.headers\.X-User"):
        ask(cassette, "replay", who)


@pytest.mark.parametrize("there", [{}, {"SHOP_URL": "http://127.0.0.1:9", "SHOP_TOKEN": KEY[::-1]}])
def test_a_client_that_is_set_up_from_the_environment_replays_on_another_machine(cassette, there):
    def call():
        token, key = os.getenv("SHOP_TOKEN"), os.getenv("SHOP_KEY")
        headers = {"Authorization": f"Bearer {token}", "X-Request-Id": str(id(object()))}
        headers |= {"X-Api-Key": key} if key else {}
        url = os.getenv("SHOP_URL", "http://localhost:8000")
        return holding(httpx.Client(base_url=f"{url}/v1", headers=headers, verify=False), "paid")()

    ask(cassette, "record", call, SHOP_URL="https://staging.invalid", SHOP_TOKEN=KEY, SHOP_KEY=KEY.lower())
    assert ask(cassette, "replay", call, **there) == "paid"


def test_a_header_that_a_tool_sets_is_the_backends_state(cassette):
    def agent():
        session = requests.Session()

        @tool
        def pick_basket():
            session.headers["X-Basket"] = "7"

        return pick_basket() or tool(lambda: dict(session.headers).popitem()[1], name="basket", read_only=True)()

    assert ask(cassette, "record", agent) == ask(cassette, "replay", agent) == "7"


def test_a_token_says_who_is_asking_but_a_dummy_or_a_new_signature_does_not(cassette):
    def make(token):
        return tool(lambda: len(token), name="length", read_only=True)

    def encoded(part):
        return base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=")

    def signed(user, at):
        return make(".".join(map(encoded, ({"alg": "HS256"}, {"sub": user, "iat": at}, f"{KEY}{at}"))))

    length = ask(cassette, "record", signed("alice", 1))

    assert ask(cassette, "replay", signed("alice", 2)) == ask(cassette, "replay", make("dummy")) == length
    with pytest.raises(CassetteMiss, match="`token` is a secret"):
        ask(cassette, "replay", signed("bob", 1))
