"""Values that select an answer are part of the call. Handles and the backend's own state are not."""

import importlib.util
import logging
import socket
import subprocess
import sys
import threading
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
from agents import RunContextWrapper
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.graph import StateGraph
from langgraph.runtime import get_runtime

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, tool

pytestmark = pytest.mark.usefixtures("no_known_tools")
SIGNED_IN = ContextVar("signed_in")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)


@dataclass
class Session:
    user: str
    visits: list = field(default_factory=list)

    def orders(self):
        self.visits.append("orders")
        return self._fetch()

    def _fetch(self):
        return f"orders of {self.user}"


def orders_of(user):
    return f"orders of {user}"


def signed_in():
    return SIGNED_IN.get()


def in_a_closure(user, **options):
    return tool(lambda: orders_of(user), name="orders", **options)


def in_an_object_in_a_closure(user, **options):
    session = Session(user)
    return tool(lambda: session.orders(), name="orders", **options)


def in_a_helpers_closure(user, **options):
    def who():
        return user

    return tool(lambda: orders_of(who()), name="orders", **options)


def in_a_dict(user, **options):
    def make(claims):
        return tool(lambda: orders_of(claims["user"]), name="orders", **options)

    return make({"user": user, "request": object()})


def in_a_partial(user, **options):
    return tool(partial(orders_of, user), name="orders", **options)


def in_a_bound_object(user, **options):
    return tool(Session(user).orders, **options)


def in_a_context(user, **options):
    @tool(**options)
    def orders(run: RunContextWrapper[Session]):
        return run.context.orders()

    return lambda: orders(RunContextWrapper(Session(user)))


def in_a_config(user, **options):
    @tool(**options)
    def orders(config: RunnableConfig):
        return orders_of(config["configurable"]["user"])

    return lambda: orders({"configurable": {"user": user, "thread_id": id(object())}})


def in_a_variable(user, **options):
    orders = tool(lambda: orders_of(signed_in()), name="orders", **options)

    def call():
        with SIGNED_IN.set(user):
            return orders()

    return call


def in_a_dict_that_was_built_for_it(user, **options):
    headers = {"Accept": "text/plain", "X-User": user}
    return tool(lambda: orders_of([*headers.values()][-1]), name="orders", **options)


def in_a_graph(orders, *config, **context):
    graph = StateGraph(dict).add_node("ask", lambda state: {"answer": orders()}).set_entry_point("ask").compile()
    return lambda: graph.invoke({}, *config, **context)["answer"]


def in_a_graphs_config(user, **options):
    orders = tool(lambda: orders_of(get_config()["configurable"]["user"]), name="orders", **options)
    return in_a_graph(orders, {"configurable": {"user": user, "thread_id": id(object())}})


def in_a_graphs_runtime(user, **options):
    orders = tool(lambda: orders_of(get_runtime().context.user), name="orders", **options)
    return in_a_graph(orders, context=Session(user))


HOLDERS = {
    in_a_dict_that_was_built_for_it: "headers.X-User",
    in_a_graphs_config: "config.configurable.user",
    in_a_graphs_runtime: "config.configurable.__pregel_runtime.context.user",
    in_a_closure: "user",
    in_an_object_in_a_closure: "session.user",
    in_a_helpers_closure: "who.user",
    in_a_dict: "claims.user",
    in_a_partial: "user",
    in_a_bound_object: "self.user",
    in_a_context: "run.context.user",
    in_a_config: "config.configurable.user",
    in_a_variable: "signed_in",
}


def ask(cassette, mode, call):
    with Sandbox(cassette, mode=mode, setup=lambda: None):
        return call()


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize("make", HOLDERS)
def test_another_users_call_is_a_miss_that_names_the_value_until_it_is_recorded(cassette, make, read_only):
    ask(cassette, "record", make("alice", read_only=read_only))

    with pytest.raises(CassetteMiss, match=f"`{HOLDERS[make]}` is 'bob'"):
        ask(cassette, "replay", make("bob", read_only=read_only))

    ask(cassette, "record", make("bob", read_only=read_only))
    for user in ("alice", "bob"):
        assert ask(cassette, "replay", make(user, read_only=read_only)) == f"orders of {user}"


@pytest.mark.parametrize("make", HOLDERS)
def test_ignore_takes_a_value_out_with_no_new_recording(cassette, make):
    ask(cassette, "record", make("alice"))

    assert ask(cassette, "replay", make("bob", ignore=[HOLDERS[make]])) == "orders of alice"


def test_ignore_still_refuses_a_name_that_the_tool_does_not_have():
    with pytest.raises(SandboxError, match="`ignore` names 'usr'"):
        in_a_closure("alice", ignore=["usr"])


def test_a_key_counts_unless_it_looks_like_a_secret(cassette):
    def lookup(key, name):
        return tool(lambda: len(key), name=name, read_only=True)

    ask(cassette, "record", lookup("orders", "row"))
    ask(cassette, "record", lookup("q8Zr41LmT0xW7bN2cV9sK3", "signed"))

    assert ask(cassette, "replay", lookup("none", "signed")) == 22
    with pytest.raises(CassetteMiss, match="`key` is 'users'"):
        ask(cassette, "replay", lookup("users", "row"))


def test_a_held_value_is_not_written_to_the_cassette(cassette):
    pin = "correct horse"
    ask(cassette, "record", tool(lambda: len(pin), name="length"))

    assert pin not in cassette.read_text()


def test_trials_that_record_side_by_side_each_get_their_own_users_answer(tmp_path):
    together = threading.Barrier(4)

    def agent(trial):
        together.wait(10)
        return in_a_closure(f"user{trial.index}")() == f"orders of user{trial.index}"

    task = Task("orders", "", lambda outcome: outcome.output)
    suite = Suite("shop", agent, [task], setup=lambda task: None, isolated=True, cassettes=tmp_path)

    assert [suite.run(mode, trials=4, jobs=4).passed for mode in ("record", "replay")] == [4, 4]


def test_a_write_is_caught_up_for_the_user_who_made_it(cassette):
    likes = []
    like = tool(lambda: likes.append(signed_in()), name="like")
    everyone = tool(lambda: list(likes), name="everyone", read_only=True)
    with Sandbox(cassette, mode="record", setup=likes.clear), SIGNED_IN.set("alice"):
        like()

    with Sandbox(cassette, mode="record", setup=likes.clear):
        with SIGNED_IN.set("alice"):
            like()
        with SIGNED_IN.set("bob"):
            assert everyone() == ["alice"]


def test_handles_counters_logs_caches_and_keys_are_no_part_of_a_call(cassette):
    class Client:
        def __init__(self, number):
            self.api_key, self.url, self.port = f"key-{number}", f"http://127.0.0.1:{8000 + number}", 8000 + number
            self.lock, self.logger, self.unused = threading.Lock(), logging.getLogger(str(number)), number
            self.calls, self.log, self.cache, self.balance = number, [number], {"a": number}, 100 + number

        def read(self):
            with self.lock:
                self.logger.debug("%s %s %s", self.url, self.port, len(self.api_key))
                self.calls += 1
                self.log.append(self.cache.setdefault("a", 1))
                return self.balance

        def spend(self):
            self.balance -= 1

    def both(client):
        read, spend = tool(client.read, read_only=True), tool(client.spend)
        return read(), spend(), read()

    assert ask(cassette, "record", lambda: both(Client(0))) == (100, None, 99)
    assert ask(cassette, "replay", lambda: both(Client(7))) == (100, None, 99)


def test_a_value_that_is_only_logged_is_no_part_of_a_call(cassette):
    def make(request_id, user):
        @tool(read_only=True)
        def orders():
            logging.getLogger("shop").info("%s for %s by %s", request_id, user, SIGNED_IN.get())
            return orders_of(user)

        return orders

    with SIGNED_IN.set("clerk-1"):
        ask(cassette, "record", make("r1", "alice"))

    with SIGNED_IN.set("clerk-2"):
        assert ask(cassette, "replay", make("r2", "alice")) == "orders of alice"
        with pytest.raises(CassetteMiss, match="with this `user`"):
            ask(cassette, "replay", make("r2", "bob"))


def test_a_test_servers_address_and_a_temporary_database_are_no_part_of_a_call(cassette, tmp_path_factory):
    def make(server):
        address, uri = server.getsockname(), f"file:{tmp_path_factory.mktemp('data')}/shop.db?mode=ro"
        number = address[1]

        @tool(read_only=True)
        def ping():
            with socket.create_connection((address[0], number)):
                return bool(uri)

        return ping

    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        assert ask(cassette, "record", make(first)) and ask(cassette, "replay", make(second))


def test_an_objects_own_switches_and_amounts_are_state_but_whoever_signs_in_is_not(cassette):
    class Shop:
        def __init__(self):
            self.is_up, self.price, self.user = True, 5, None

        def quote(self):
            return self.is_up and f"{self.price} for {self.user}"

    shop = Shop()
    quote = tool(shop.quote, read_only=True)
    ask(cassette, "record", quote)

    shop.is_up, shop.price = False, 6
    assert ask(cassette, "replay", quote) == "5 for None"
    shop.user = "bob"
    with pytest.raises(CassetteMiss, match=r"self\.user"):
        ask(cassette, "replay", quote)


def test_a_value_that_the_backend_is_seen_to_change_is_its_state(cassette):
    class Bank:
        def __init__(self, balance):
            self.balance = balance

        def read(self):
            return self.balance

        def assign(self, name, value):
            setattr(self, name, value)

    def calls():
        bank = Bank(5)
        read, assign = tool(bank.read, read_only=True), tool(bank.assign)
        return read(), assign("balance", 3), read()

    assert ask(cassette, "record", calls) == ask(cassette, "replay", calls) == (5, None, 3)


def test_a_variable_that_the_tool_does_not_read_is_no_part_of_the_call(cassette):
    with SIGNED_IN.set("alice"):
        ask(cassette, "record", in_a_closure("carol"))
    with SIGNED_IN.set("bob"):
        assert ask(cassette, "replay", in_a_closure("carol")) == "orders of carol"


def lookup_in(file):
    path = Path(file).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text("def lookup():\n    return __name__\n")
    spec = importlib.util.spec_from_file_location(path.parent.name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return tool(module.lookup, read_only=True)


def test_another_modules_function_is_another_tool_but_a_moved_one_is_the_same(cassette):
    ask(cassette, "record", lookup_in("users/tools.py"))

    with pytest.raises(CassetteMiss, match=r"orders/tools\.py"):
        ask(cassette, "replay", lookup_in("orders/tools.py"))

    Path("users/tools.py").unlink()
    assert ask(cassette, "replay", lookup_in("orders/tools.py")) == "users"


def read_here():
    return Path("solution.txt").read_text()


def read_in_a_child():
    script = "print(open('solution.txt').read(), end='')"
    return subprocess.run([sys.executable, "-Sc", script], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("read", [read_here, read_in_a_child])
def test_a_file_that_the_agent_wrote_counts_by_its_content(cassette, read):
    check = tool(read, name="check")

    def attempts(*texts):
        for text in texts:
            Path("solution.txt").write_text(text)
            with Path("agent.log").open("a") as log:
                log.write("one more\n")
            yield check()

    ask(cassette, "record", lambda: list(attempts("a - b")))
    with pytest.raises(CassetteMiss, match=r"`file:solution\.txt` has other content"):
        ask(cassette, "replay", lambda: list(attempts("a + b")))

    # The first call is made again, and must find the file as it was then.
    for mode in ("record", "replay"):
        assert ask(cassette, mode, lambda: list(attempts("a - b", "a + b"))) == ["a - b", "a + b"]


def test_the_backends_own_file_need_not_be_there_unless_the_agent_writes_it(cassette):
    check = tool(read_here, read_only=True)
    Path("solution.txt").write_text("the backend's")
    ask(cassette, "record", check)
    Path("solution.txt").unlink()

    assert ask(cassette, "replay", check) == "the backend's"
    with pytest.raises(CassetteMiss, match=r"solution\.txt"):
        ask(cassette, "replay", lambda: (Path("solution.txt").write_text("the agent's"), check()))
