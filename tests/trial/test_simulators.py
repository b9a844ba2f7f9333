"""Simulators answer what was never recorded, but only once the recordings have checked them."""

import asyncio
import copy
import inspect
import json
import threading
import urllib.request
import uuid
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from mcp import Client
from support.mcp_shop import Shop, status
from support.upkeep_suites import Upkeep

from replaybox import Sandbox, SandboxError, tool, wrap
from replaybox._trial.simulation.states import BackendState


def look(state, item):
    return state["stock"][item]


def take(state, item, amount):
    if amount > state["stock"][item]:
        raise ValueError("too few")
    state["stock"][item] -= amount
    state["owed"] += Decimal("1.50") * amount
    return {"left": state["stock"][item]}


class Stock:
    """A backend that does just what the two simulators above do."""

    def __init__(self):
        self.calls = 0
        self.reset()

    def reset(self, task=None):
        self.state = {"stock": {"a": 10, "b": 20, "c": 30}, "owed": Decimal(0)}

    def snapshot(self, task=None):
        return copy.deepcopy(self.state)

    def tools(self, look=look, take=take, **options):
        return SimpleNamespace(
            look=tool(self.look, read_only=True, scope="stock/{item}", simulate=look),
            take=tool(self.take, scope="stock/{item}", simulate=take, **options),
        )

    def look(self, item):
        self.calls += 1
        return look(self.state, item)

    def take(self, item, amount):
        self.calls += 1
        return take(self.state, item, amount)


@pytest.fixture
def stock():
    return Stock()


@pytest.fixture
def upkeep(project, monkeypatch, stock):
    upkeep = Upkeep(project, monkeypatch)
    upkeep.define(setup=stock.reset, snapshot=stock.snapshot)
    tools = stock.tools()
    upkeep.record(lambda: (tools.look("a"), tools.take("a", 1), tools.look("a")))
    stock.calls = 0
    return upkeep


def trials(result):
    return [json.loads(line) for line in Path(result.run, "trials.jsonl").read_text().splitlines()]


def test_the_cassette_answers_first_and_graders_get_the_simulated_state(upkeep, stock):
    tools, seen = stock.tools(), []
    upkeep.grade_with(lambda outcome: (outcome["stock"]["a"], outcome["owed"]) == (7, Decimal("4.50")))
    before = upkeep.cassette.read_bytes()

    def path():
        seen.extend([tools.look("a"), tools.take("a", 1), tools.take("a", 2), tools.look("a"), tools.look("b")])

    result = upkeep.play("replay", path, path, lambda: tools.look("a"))

    assert seen == [10, {"left": 9}, {"left": 7}, 7, 20] * 2
    assert [call["source"] for call in trials(result)[0]["transcript"]] == ["cassette"] * 2 + ["simulator"] * 3
    assert (result.passed, result.failed, result.simulated, result.tasks[0].simulated) == (2, 1, 2, 2)
    assert (stock.calls, upkeep.cassette.read_bytes()) == (0, before)


def test_what_can_see_a_simulated_write_is_never_served_from_another_state(upkeep, stock):
    tools = stock.tools(look=None)

    assert upkeep.replay(lambda: (tools.take("a", 2), tools.look("a"))) == "miss"
    assert upkeep.replay(lambda: (tools.take("b", 2), tools.look("a"))) == ({"left": 18}, 10)


def test_a_recorded_write_after_a_simulated_one_reaches_the_final_state(upkeep, stock):
    tools = stock.tools()
    upkeep.grade_with(lambda outcome: outcome["stock"] == {"a": 9, "b": 18, "c": 30})

    assert upkeep.play("replay", lambda: (tools.take("b", 2), tools.take("a", 1))).passed == 1


@pytest.mark.parametrize(
    ("simulators", "shown"),
    [
        ({"look": lambda state, item: 10}, "recorded 9, simulated 10"),
        ({"take": lambda state, item, amount: {"left": 9}}, "snapshot.stock.a  recorded 9, simulated 10"),
        ({"look": lambda state, item: state["stock"].pop(item)}, "snapshot.stock.a"),
        ({"look": lambda state, item: state["stok"][item]}, "it raised KeyError: 'stok'"),
        ({"look": lambda state, item: tool(Stock().look, name="real")(item)}, "state and arguments alone"),
    ],
)
def test_a_simulator_that_differs_from_a_recording_stops_the_run_before_any_trial(upkeep, stock, simulators, shown):
    stock.tools(**simulators)

    with pytest.raises(SandboxError, match=r"t\.jsonl line \d") as error:
        upkeep.play("replay", lambda: pytest.fail("the agent ran"))

    assert shown in str(error.value)
    assert "differs in" in upkeep.command("check", code=2)
    assert upkeep.play("replay", lambda: None, simulators=False).passed == 1


def test_the_recordings_of_every_task_check_a_simulator(upkeep, stock):
    upkeep.define(tasks=("t", "u"), setup=stock.reset, snapshot=stock.snapshot)
    tools = stock.tools(look=lambda state, item: min(state["stock"][item], 10))
    upkeep.record(lambda: tools.look("c"), tasks="u")

    with pytest.raises(SandboxError, match=r"u\.jsonl"):
        upkeep.play("replay", lambda: None, tasks="t")


def test_check_lists_each_tool_with_its_number_of_checks(upkeep, stock):
    tools = stock.tools(take=None)
    upkeep.play("replay", lambda: tools.look("a"))
    rows = [line.split() for line in upkeep.command("check", code=0).splitlines()]

    assert ["look", "2", "2", "agrees"] in rows
    assert ["take", "1", "0", "none"] in rows


def careful(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return f"sorry: {error}"


def test_a_simulator_that_declines_or_is_unchecked_leaves_the_trial_unresolved(upkeep, stock):
    tools = stock.tools(look=lambda state, item: look(state, item) if item == "a" else NotImplemented)
    total = tool(lambda: 60, name="total", read_only=True, simulate=lambda state: sum(state["stock"].values()))
    result = upkeep.play("replay", lambda: tools.look("b"), total)

    assert result.unresolved == 2
    for trial, why in zip(trials(result), ["declined", "no recording checks"], strict=True):
        assert why in trial["detail"]


def fail_with(kind):
    raise kind("it went wrong")


@pytest.mark.parametrize(
    "crash",
    [
        lambda: {}["stok"],
        lambda: int("x"),
        lambda: json.loads("{"),
        lambda: pytest.approx({1}) == 1,
        *(partial(fail_with, kind) for kind in (AssertionError, NotImplementedError)),
    ],
)
def test_a_simulator_that_crashes_leaves_the_trial_unresolved_whatever_the_agent_catches(upkeep, stock, crash):
    tools = stock.tools(look=lambda state, item: look(state, item) if item == "a" else crash())

    [trial] = trials(upkeep.play("replay", lambda: careful(tools.look, "b")))

    assert trial["verdict"] == "unresolved" and "its simulator crashed" in trial["detail"]


def test_a_recorded_error_vouches_only_for_the_same_error_from_the_same_place(upkeep, stock):
    tools = stock.tools(look=lambda state, item: state["stok"] if item == "c" else look(state, item))
    upkeep.record(lambda: careful(tools.look, "y"))

    assert upkeep.replay(lambda: careful(tools.look, "z")) == "sorry: 'z'"
    assert upkeep.replay(lambda: careful(tools.look, "c")) == "miss"


def test_a_refusal_is_answered_once_a_recording_shows_one_of_its_kind(upkeep, stock):
    tools = stock.tools()
    [trial] = trials(upkeep.play("replay", lambda: careful(tools.take, "a", 99)))
    assert "raised ValueError('too few')" in trial["detail"] and "Record one such call" in trial["detail"]

    upkeep.record(lambda: careful(tools.take, "a", 99))

    assert upkeep.replay(lambda: careful(tools.take, "b", 98)) == "sorry: too few"


def test_record_makes_a_read_with_no_arguments_once_if_nothing_checks_its_simulator(upkeep, stock):
    made = []

    def define(name, real, simulate=lambda state, **_: sum(state["stock"].values()), **options):
        def call(**arguments):
            made.append(name)
            return real(**arguments)

        call.__signature__ = inspect.signature(real)
        return tool(call, name=name, simulate=simulate, **{"read_only": True} | options)

    tools = stock.tools()
    tools.total = define("total", lambda unit=1: sum(stock.state["stock"].values()))
    tools.unmade = [
        define("of_item", lambda item: 60),
        define("empty", lambda: 60, read_only=False),
        define("costly", lambda: 60, never_run=True),
        define("elsewhere", lambda: 60, lambda state: state["users"]),
    ]
    tools.unready = define("unready", lambda: fail_with(LookupError))
    upkeep.play("replay", lambda: tools.look("a"))

    assert "checks their simulators: total." in upkeep.command("record", code=0)
    assert made == ["total", "unready"]
    assert upkeep.replay(lambda: tools.take("b", 5) and tools.total()) == 55
    assert upkeep.replay(tools.unready) == "miss"
    assert "checks their simulators" not in upkeep.command("record", code=0) and made.count("total") == 1


def test_prune_keeps_the_calls_that_check_a_simulator(upkeep, stock):
    tools = stock.tools(take=None)
    run = upkeep.play("replay", lambda: tools.look("b")).run

    upkeep.command("prune", run, "--write", code=0)

    assert upkeep.replay(lambda: tools.look("b")) == 20


def test_a_generator_is_simulated_by_one_of_its_own_kind(cassette):
    async def count(n):
        for each in range(n):
            yield each

    async def simulate(state, n):
        for each in range(n):
            yield each

    async def listed(n):
        return [each async for each in tool(count, read_only=True, simulate=simulate)(n)]

    for mode, n in (("record", 2), ("replay", 3)):
        with Sandbox(cassette, mode=mode, snapshot=dict):
            assert asyncio.run(listed(n)) == list(range(n))


def test_a_simulator_answers_only_for_the_code_and_the_held_values_that_it_was_checked_with(upkeep):
    def in_units_of(size):
        def units(item):
            return {"a": 10, "b": 20}[item] // size

        return tool(units, read_only=True, simulate=look)

    upkeep.record(lambda: in_units_of(1)("a"))

    assert upkeep.replay(lambda: in_units_of(1)("b")) == 20
    assert upkeep.replay(lambda: in_units_of(2)("b")) == "miss"
    assert upkeep.replay(lambda: tool(lambda item: 0, name="units", read_only=True, simulate=look)("b")) == "miss"


def test_record_reads_simulates_a_read_that_can_see_a_write_which_it_did_not_send(upkeep, stock):
    tools = stock.tools()
    upkeep.record(lambda: tools.take("b", 1))
    upkeep.grade_with(lambda outcome: outcome.output == 19)
    stock.calls = 0

    result = upkeep.play("record-reads", lambda: tools.take("b", 1) and tools.look("b"))

    assert (result.passed, result.simulated, stock.calls) == (1, 1, 0)


def test_an_agent_that_waits_for_a_simulated_state_to_move_does_not_fail(upkeep, stock):
    upkeep.define(setup=stock.reset, snapshot=stock.snapshot, max_calls=20)
    tools = stock.tools()

    assert upkeep.play("replay", lambda: list(iter(lambda: tools.look("b"), 0))).unresolved == 1


def test_no_simulators_leaves_misses_and_record_mode_asks_the_backend(upkeep, stock):
    tools = stock.tools()

    assert upkeep.play("replay", lambda: tools.look("b"), simulators=False).unresolved == 1
    assert "1 unresolved" not in upkeep.command("eval", "-n", 1, code=0)
    assert "1 miss" in upkeep.command("eval", "-n", 1, "--no-simulators", code=3)
    assert (upkeep.play("record", lambda: tools.look("b")).simulated, stock.calls) == (0, 1)


def test_every_report_says_how_many_verdicts_rest_on_simulators(upkeep, stock, project):
    tools = stock.tools()
    upkeep.play("replay", lambda: tools.look("b"), lambda: tools.look("a"))
    files = [word for kind in ("json", "html", "markdown", "junit", "csv") for word in (f"--{kind}", kind)]

    assert "1 verdict rests on simulators" in upkeep.command("eval", "-n", 2, *files, code=0)
    assert json.loads(Path("json").read_text())["simulated"] == 1
    assert all("1 verdict rests on simulators" in Path(kind).read_text() for kind in ("html", "markdown"))
    assert '<property name="simulated" value="1"' in Path("junit").read_text()
    assert Path("csv").read_text().count('"yes"') == 1


def test_confirm_records_simulated_calls_so_that_the_next_check_is_stricter(upkeep, stock):
    tools = stock.tools(look=lambda state, item: min(state["stock"][item], 20))
    upkeep.grade_with(lambda outcome: outcome.output != 30)
    run = upkeep.play("replay", lambda: (tools.take("b", 2), tools.look("b")), lambda: tools.look("c")).run

    assert "the trial had 20, live 30" in upkeep.confirm(run, code=1)
    assert "look(item='c')" in upkeep.command("check", code=2)
    result = upkeep.suite.run("record", resume=run)
    assert (result.passed, result.failed) == (1, 1)
    assert upkeep.play("replay", lambda: (tools.take("b", 2), tools.look("b")), simulators=False).passed == 1


def test_a_miss_after_simulated_calls_is_finished_on_the_backend(upkeep, stock):
    tools = stock.tools(look=None)
    upkeep.grade_with(lambda outcome: outcome.output == 18 == outcome["stock"]["b"])
    run = upkeep.play("replay", lambda: tools.take("b", 2) and tools.look("b")).run

    result = upkeep.suite.run("record", resume=run)

    assert (result.passed, result.simulated) == (1, 0)
    assert upkeep.play("replay", lambda: tools.take("b", 2) and tools.look("b"), simulators=False).passed == 1


def test_ids_that_a_simulator_made_up_are_translated_when_it_is_confirmed(upkeep):
    def open_ticket(state, title):
        state["tickets"].append(ticket := {"ticket_id": uuid.uuid4().hex, "title": title, "open": True})
        return ticket

    def close(state, ticket_id):
        next(each for each in state["tickets"] if each["ticket_id"] == ticket_id)["open"] = False

    real = {}
    upkeep.define(tasks=["u"], setup=lambda task: real.update(tickets=[]), snapshot=lambda task: real)
    opening = tool(lambda title: open_ticket(real, title), name="open", volatile="ticket_id", simulate=open_ticket)
    closing = tool(lambda ticket_id: close(real, ticket_id), name="close", simulate=close)
    upkeep.record(lambda: closing(opening("a")["ticket_id"]))
    paths = [lambda: closing(opening("b")["ticket_id"])] * 2
    run = upkeep.play("replay", *paths).run

    assert "2 of 2 trials agree" in upkeep.confirm(run, code=0)
    assert real["tickets"][0] | {"ticket_id": ""} == {"ticket_id": "", "title": "b", "open": False}
    assert upkeep.play("replay", *paths, simulators=False).passed == 2
    upkeep.command("verify", code=0)


@pytest.mark.parametrize("mode", ["replay", "record", "live"])
def test_a_never_run_tool_is_simulated_in_every_mode_and_reported_as_unchecked(upkeep, stock, mode):
    def pay(item, amount):
        pytest.fail("it ran")

    tools, paying = stock.tools(), tool(pay, scope="stock/{item}", simulate=take, never_run=True)
    upkeep.grade_with(lambda outcome: outcome.output == [10, 17] and outcome["stock"]["b"] == 17)

    result = upkeep.play(mode, lambda: paying("b", 3) and [tools.look("a"), tools.look("b")], lambda: paying("b", 99))

    assert (result.passed, result.unresolved, result.simulated_unchecked) == (1, 1, 1)
    assert "pay" not in upkeep.cassette.read_text()
    if mode != "live":
        assert "never_run" in upkeep.confirm(result.run, code=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulate": lambda item: 1}, "first parameter gets the state"),
        ({"simulate": lambda state, itme: 1}, "`itme`, which is not an argument"),
        ({"simulate": lambda state: 1}, "does not take the argument `item`"),
        ({"simulate": lambda: 1}, "takes the state first"),
        ({"never_run": True}, "needs `simulate=`"),
        ({"simulate": look, "always_run": True}, "takes no `simulate`"),
    ],
)
def test_a_simulator_that_does_not_fit_is_refused_at_once(stock, options, message):
    with pytest.raises(SandboxError, match=message):
        tool(stock.look, **options)


def test_a_simulator_needs_a_snapshot(upkeep, stock):
    upkeep.define(setup=stock.reset)

    with pytest.raises(SandboxError, match="no `snapshot`"):
        upkeep.play("replay", lambda: pytest.fail("the agent ran"))


@dataclass
class Order:
    status: str


def test_a_sandbox_simulates_wrapped_tools_on_a_state_with_its_types(cassette):
    orders = {"A": Order("paid"), "B": Order("new")}

    def get(id):
        return orders[id]

    [get] = wrap([get], {"get": {"read_only": True, "simulate": lambda state, id: state["orders"][id]}})
    with Sandbox(cassette, mode="record", snapshot=lambda: {"orders": orders}):
        get("A")
    with Sandbox(cassette, mode="replay", snapshot=dict):
        get("B").status = "lost"
        assert get("B") == Order("new")


def test_an_endpoint_is_simulated_from_its_fields_but_not_with_a_parameter_that_it_never_sees(upkeep, stock):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "application/stock+json")
            self.end_headers()
            self.wfile.write(json.dumps({"left": stock.look(self.path[-1])}, indent=2).encode())

    def get(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}{path}") as response:
            assert response.headers["Content-Type"] == "application/stock+json"
            return response.read()

    http = {"GET /stock/{item}": {"simulate": lambda state, item: {"left": look(state, item)}}}
    upkeep.define(setup=stock.reset, snapshot=stock.snapshot, http=http)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        upkeep.record(lambda: get("/stock/a"))

    assert upkeep.replay(lambda: get("/stock/b")) == b'{\n  "left": 20\n}'
    assert upkeep.replay(lambda: get("/stock/b?unit=dozens")) == "miss"
    upkeep.define(snapshot=stock.snapshot, http={"GET /stock/{item}": {"simulate": lambda state, items: 10}})
    assert "Did you mean `item`?" in upkeep.command("check", code=2)


def test_mcp_tools_are_simulated_with_plain_values_and_confirmed(upkeep, tmp_path):
    def refund(state, order_id, reason):
        state["orders"][order_id] = "refunded"
        return "done"

    def get_order(state, order_id, verbose):
        return {"status": state["orders"][order_id], "region": "eu"}

    shop = Shop(tmp_path / "log")
    mcp = {"get_order": {"simulate": get_order}, "refund": {"simulate": refund}}
    upkeep.define(tasks=["u"], setup=shop.reset, snapshot=lambda task: {"orders": shop.orders}, mcp=mcp)
    upkeep.grade_with(lambda outcome: outcome.output == "refunded")
    with shop.over_http() as url:

        async def work(order_id):
            async with Client(url) as client:
                await client.call_tool("refund", {"order_id": order_id})
                return await status(client, order_id)

        upkeep.record(lambda: work("A100"))
        result = upkeep.play("replay", lambda: work("B200"))
        assert (result.passed, result.simulated) == (1, 1)
        upkeep.confirm(result.run, code=0)
    assert "tools/list" not in upkeep.command("check", code=0)


def test_an_mcp_call_that_does_not_fit_the_schema_is_left_to_the_server(upkeep, tmp_path):
    async def refund(**arguments):
        async with Client(shop.server) as client:
            return (await client.call_tool("refund", arguments)).content[0].text

    shop, mcp = Shop(tmp_path / "log"), {"refund": {"simulate": lambda state, order_id, reason: "done"}}
    upkeep.define(tasks=["u"], setup=shop.reset, snapshot=lambda task: {}, mcp=mcp)
    upkeep.record(lambda: refund(order_id="A100"))

    result = upkeep.play("replay", lambda: refund(order_id="B200"), refund, lambda: refund(order_id=7))

    assert [trial["verdict"] for trial in trials(result)] == ["passed", "unresolved", "unresolved"]
    assert "refund answered" in upkeep.command("record", "-n", 2, code=0)


def test_trials_that_only_read_share_one_state(upkeep, stock, monkeypatch):
    tools, copies, copy_state = stock.tools(), [], BackendState.copy
    upkeep.play("replay", lambda: tools.look("b"))
    monkeypatch.setattr(BackendState, "copy", lambda state: copies.append(1) or copy_state(state))

    assert upkeep.play("replay", *[lambda: tools.look("b")] * 20).simulated == 20
    assert len(copies) == 1  # This is the check of the one recorded write.
