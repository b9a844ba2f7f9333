"""A module's variable is part of a call if the agent's side assigns to it, and not if it is the backend's."""

import sys
from uuid import uuid4

import pytest

from replaybox import CassetteMiss, Sandbox

pytestmark = pytest.mark.usefixtures("no_known_tools")
HEAD = "import threading, uuid\nfrom replaybox import tool\n"
WAYS = {
    "USER": "USER = None\ndef sign_in(name):\n    global USER\n    USER = name\ndef who(): return USER",
    "SESSION.user": "SESSION = {}\ndef sign_in(name): SESSION['user'] = name\ndef who(): return SESSION['user']",
    "HEADERS.X-User": (
        "HEADERS = {}\ndef sign_in(name): HEADERS['X-User'] = name\n"
        "def send(headers): return [*headers.values()][0]\ndef who(): return send(headers=HEADERS)"
    ),
    "local.user": "local = threading.local()\ndef sign_in(name): local.user = name\ndef who(): return local.user",
    "auth.user": (
        "class Auth:\n    user = None\n    def sign_in(self, name): self.user = name\n"
        "auth = Auth()\nsign_in = auth.sign_in\ndef who(): return auth.user"
    ),
}


@pytest.fixture
def load(project, monkeypatch):
    """Imports source as a module, anew each time, as another run would."""
    monkeypatch.syspath_prepend(project.root)
    names = set()

    def load(source, name="bank"):
        project.write(f"{name}.py", HEAD + source)
        names.add(name)
        sys.modules.pop(name, None)
        return __import__(name)

    yield load
    for name in names:
        del sys.modules[name]


def orders(options=""):
    return f"\n@tool(read_only=True, {options})\ndef orders(): return f'orders of {{who()}}'\n"


def ask(cassette, mode, module, user):
    with Sandbox(cassette, mode=mode):
        module.sign_in(user)
        return module.orders()


@pytest.mark.parametrize("name", WAYS)
def test_another_user_in_a_modules_variable_gets_their_own_answer_or_a_miss(cassette, load, name):
    bank = load(WAYS[name] + orders())
    ask(cassette, "record", bank, "alice")

    with pytest.raises(CassetteMiss, match=f"`{name}` is 'bob'"):
        ask(cassette, "replay", bank, "bob")
    assert ask(cassette, "replay", load(WAYS[name] + orders(f"ignore=[{name!r}]")), "bob") == "orders of alice"

    bank = load(WAYS[name] + orders())
    ask(cassette, "record", bank, "bob")
    assert [ask(cassette, "replay", bank, user) for user in ("alice", "bob")] == ["orders of alice", "orders of bob"]


def test_a_variable_that_another_module_assigns_to_counts(cassette, load):
    load("USER = 'alice'\ndef who(): return USER" + orders())
    agent = load("import bank\norders = bank.orders\ndef sign_in(name): bank.USER = name", "assistant")
    ask(cassette, "record", agent, "alice")

    with pytest.raises(CassetteMiss, match="`USER` is 'bob'"):
        ask(cassette, "replay", agent, "bob")


def test_a_tool_that_assigns_to_a_namesake_elsewhere_changes_nothing(cassette, load):
    other = load("USER = None\n@tool\ndef enter(name):\n    global USER\n    USER = name", "other_shop")
    bank = load(WAYS["USER"] + orders())
    other.enter("carol")
    ask(cassette, "record", bank, "alice")

    with pytest.raises(CassetteMiss, match="`USER` is 'bob'"):
        ask(cassette, "replay", bank, "bob")


def test_constants_counters_addresses_and_what_a_tool_sets_are_no_part_of_a_call(cassette, load):
    source = """
RUN, CALLS, FOLDER, CUSTOMER = uuid.uuid4().hex, 0, None, None
IS_UP = True
PRICES = {"tea": "3.00"}
def start(folder, is_up, price):
    global FOLDER, IS_UP
    FOLDER, IS_UP = folder, is_up
    PRICES["tea"] = price
def remember(name):
    global CUSTOMER
    CUSTOMER = name
@tool(read_only=True)
def quote():
    global CALLS
    CALLS += 1
    return bool(RUN and FOLDER and IS_UP), CUSTOMER, PRICES["tea"]
"""
    for mode, settings in (("record", (f"/srv/{uuid4()}", True, "3.00")), ("replay", (None, False, "9.00"))):
        bank = load(source)
        desk = load("import bank\n@tool\ndef identify(name): bank.remember(name)", "desk")
        bank.start(*settings)
        with Sandbox(cassette, mode=mode):
            desk.identify("alice")
            assert bank.quote() == (True, "alice", "3.00")


@pytest.mark.parametrize("edited", ["amount: str\n    currency: str = 'USD'", "amount: int\n    currency: str = 'EUR'"])
def test_the_fields_of_an_answers_class_are_part_of_the_tools_code(cassette, load, edited):
    source = "import pydantic\nclass Price(pydantic.BaseModel):\n    {}\n@tool\ndef price(): return Price(amount='5')"
    with Sandbox(cassette, mode="record"):
        load(source.format("amount: int\n    currency: str = 'USD'")).price()
    bank = load(source.format(edited))

    with pytest.raises(CassetteMiss, match="the code of price"), Sandbox(cassette, mode="replay"):
        bank.price()


@pytest.mark.parametrize(
    "source",
    [
        "S = {'user': getenv('SHOP_USER'), 'model': getenv('MODEL', 'small')}\ndef who(): return S['user']",
        "S = SimpleNamespace(user=getenv('SHOP_USER'), model=getenv('MODEL', 'small'))\ndef who(): return S.user",
    ],
)
def test_of_settings_from_the_environment_only_those_that_the_tool_uses_count(cassette, load, monkeypatch, source):
    def run(mode, user, model):
        monkeypatch.setenv("SHOP_USER", user)
        monkeypatch.setenv("MODEL", model)
        bank = load("from os import getenv\nfrom types import SimpleNamespace\n" + source + orders())
        with Sandbox(cassette, mode=mode):
            return bank.orders()

    assert run("record", "alice", "large") == run("replay", "alice", "medium") == "orders of alice"
    with pytest.raises(CassetteMiss, match="SHOP_USER"):
        run("replay", "bob", "large")


def test_a_client_that_only_recording_makes_is_not_missed(cassette, load):
    source = """
import requests
own = shared = None
def connect():
    global shared
    shared = requests.Session()
@tool(read_only=True)
def count(word):
    global own
    own = own or requests.Session()
    return own and shared and len(word)
"""
    for mode in ("record", "replay"):
        bank = load(source)
        if mode == "record":
            bank.connect()
        with Sandbox(cassette, mode=mode):
            assert [bank.count("a"), bank.count("ab")] == [1, 2]


def test_a_table_that_the_module_fills_by_a_method_is_part_of_the_tools_code(cassette, load):
    source = "FEES = {{}}\nFEES.update(card={})\n@tool(read_only=True)\ndef fee(): return FEES['card']"
    with Sandbox(cassette, mode="record"):
        load(source.format(1)).fee()
    bank = load(source.format(20))

    with pytest.raises(CassetteMiss, match="the code of fee"), Sandbox(cassette, mode="replay"):
        bank.fee()
