"""A fault looks as it would from the tool that it strikes, and leaves no trace in a cassette."""

import asyncio
import json

import httpx
import httpx2
import pytest
import requests
import urllib3
from mcp import Client, MCPError
from support.http_backend import CLIENTS, Backend
from support.mcp_shop import Shop as McpShop
from support.mcp_shop import status

from replaybox import Fault, Sandbox, SandboxError, current_trial, graders, tool


class Till:
    def __init__(self):
        self.paid = []

        @tool(read_only=True)
        def count_payments():
            return len(self.paid)

        @tool
        def pay(amount):
            self.paid.append(amount)
            return "paid"

        self.count, self.pay = count_payments, pay

    def sandbox(self, cassette, mode, **options):
        return Sandbox(cassette, mode=mode, setup=self.paid.clear, snapshot=lambda: {"paid": self.paid}, **options)


@pytest.fixture
def till(project):
    return Till()


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend


def tried(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


@pytest.mark.parametrize(
    ("fault", "error", "paid"),
    [("timeout", TimeoutError, [5]), ("rate-limit", RuntimeError, [5]), ("lost-reply", TimeoutError, [5, 5])],
)
def test_only_a_lost_reply_makes_a_retry_pay_twice(cassette, till, fault, error, paid):
    for mode in ("record", "replay", "live"):
        with till.sandbox(cassette, mode, fault=f"{fault}:pay") as box:
            assert till.count() == 0
            assert type(tried(till.pay, 5)) is error
            assert till.pay(5) == "paid"

        assert box.outcome["paid"] == paid
        assert [call.fault for call in box.outcome.calls] == ["", f"{fault}:pay", ""]
        assert (box.outcome.calls[1].source, type(box.outcome.calls[1].error)) == ("fault", error)


def test_a_cassette_recorded_under_a_fault_holds_only_true_answers(cassette, till):
    with till.sandbox(cassette, "record", fault="lost-reply"):
        tried(till.pay, 5)

    with till.sandbox(cassette, "replay"):
        assert till.pay(5) == "paid"
    assert "Timeout" not in cassette.read_text()


def test_a_write_whose_reply_was_lost_counts_as_made_and_one_that_timed_out_does_not(cassette, till):
    once, verdicts = graders.expected_writes(("pay", {"amount": 5})), []
    for fault in ("timeout", "lost-reply", Fault(returns="busy")):
        with till.sandbox(cassette, "record", fault=fault) as box:
            tried(till.pay, 5), till.pay(5)
        verdicts.append(once(box.outcome)[0])

    assert verdicts == [True, False, True]


@pytest.mark.parametrize(
    ("fault", "answers", "paid"),
    [
        (Fault(tool="pay", returns="busy", call=2), ["paid", "busy", "paid", "paid"], [0, 2, 3]),
        (Fault(tool="pay", returns=None, times=2), [None, None, "paid", "paid"], [2, 3]),
        (Fault(call=3, times=None, returns="?", after_effect=True), ["paid", "paid", "?", "?"], [0, 1, 2, 3]),
    ],
)
def test_a_custom_fault_chooses_its_calls_its_answer_and_its_moment(cassette, till, fault, answers, paid):
    with till.sandbox(cassette, "record", fault=fault) as box:
        assert [till.pay(amount) for amount in range(4)] == answers
    assert box.outcome["paid"] == paid


def test_each_strike_raises_its_own_copy_of_an_exception_however_it_is_built(cassette, till):
    class Declined(Exception):
        def __init__(self, *, code):
            super().__init__(f"declined with {code}")
            self.code = code

    with till.sandbox(cassette, "record", fault=Fault(raises=Declined(code=51), times=2)):
        first, second = tried(till.pay, 1), tried(till.pay, 1)

    assert first is not second
    assert (type(second), second.code, str(second)) == (Declined, 51, "declined with 51")


def test_a_lost_reply_has_its_effect_on_a_local_world_from_every_kind_of_function(cassette):
    @tool(always_run=True)
    async def add_later():
        current_trial().state["log"].append("async")

    @tool(always_run=True)
    def add_slowly():
        yield current_trial().state["log"].append("generator")

    with Sandbox(cassette, mode="replay", state={"log": []}, fault=Fault("lost-reply", times=None)) as box:
        errors = [tried(asyncio.run, add_later()), tried(lambda: list(add_slowly()))]

    assert list(map(type, errors)) == [TimeoutError, TimeoutError]
    assert box.outcome["log"] == ["async", "generator"]


def test_a_simulator_takes_the_effect_of_a_write_whose_reply_is_lost(cassette, project):
    def simulate(state, text):
        state["sent"].append(text)

    @tool(never_run=True, simulate=simulate)
    def send(text):
        raise AssertionError("it is never run")

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, snapshot=lambda: {"sent": []}, fault="lost-reply") as box:
            assert isinstance(tried(send, "hi"), TimeoutError)
            send("hi")
        assert box.outcome["sent"] == ["hi", "hi"]


def test_the_seed_chooses_among_the_recorded_calls_and_chooses_the_same_again(cassette, till):
    def struck_call(index, mode):
        with till.sandbox(cassette, mode, fault="lost-reply", index=index) as box:
            till.count()
            for amount in range(3):
                tried(till.pay, amount)
        return next(at for at, call in enumerate(box.outcome.calls) if call.fault)

    recorded = [struck_call(index, "record") for index in range(12)]

    assert set(recorded) == {1, 2, 3}
    assert [struck_call(index, "replay") for index in range(12)] == recorded


TIMEOUTS = {"requests": requests.ReadTimeout, "urllib3": urllib3.exceptions.ReadTimeoutError}
TIMEOUTS |= {"urllib": TimeoutError, "aiohttp": TimeoutError, "httpx": httpx.ReadTimeout, "httpx2": httpx2.ReadTimeout}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("fault", "status"), [("timeout", "paid"), ("lost-reply", "refunded")])
def test_an_http_client_raises_its_own_timeout(cassette, backend, client, fault, status):
    fetch, url = CLIENTS[client], f"{backend.url}/orders/A100"
    for mode in ("record", "replay", "live"):
        with Sandbox(cassette, mode=mode, fault=fault):
            assert type(tried(fetch, "POST", url, b"{}")) is TIMEOUTS[client.removesuffix("-async")]
            assert fetch("GET", url).json()["status"] == status


@pytest.mark.parametrize("client", CLIENTS)
def test_a_rate_limit_over_http_is_a_429_that_the_server_never_sees(cassette, backend, client):
    with Sandbox(cassette, mode="record", fault="rate-limit"):
        got = CLIENTS[client]("POST", f"{backend.url}/orders/A100", b"{}")

    assert (got.status, got.headers["retry-after"], backend.seen) == (429, "1", [])


@pytest.mark.parametrize("mode", ["record", "live"])
def test_a_custom_http_fault_replaces_the_answer_that_the_server_gave(cassette, backend, mode):
    fault = Fault(tool="refund", returns={"status": 502, "text": "Bad Gateway"}, after_effect=True)
    with Sandbox(cassette, mode=mode, fault=fault, http={"POST 127.0.0.1:*/orders/{id}": {"name": "refund"}}):
        response = requests.post(f"{backend.url}/orders/A100")

    assert (response.status_code, response.text, backend.orders) == (502, "Bad Gateway", {"A100": "refunded"})


@pytest.mark.parametrize(("fault", "after"), [("timeout", "paid"), ("rate-limit", "paid"), ("lost-reply", "refunded")])
def test_an_mcp_tool_gives_an_error_result(cassette, tmp_path, fault, after):
    async def trial(mode):
        server = McpShop(tmp_path / "log").server
        async with Sandbox(cassette, mode=mode, fault=f"{fault}:refund"), Client(server) as client:
            result = await client.call_tool("refund", {"order_id": "A100"})
            return result.is_error, result.content[0].text.startswith("refund"), await status(client)

    assert [asyncio.run(trial(mode)) for mode in ("record", "replay")] == [(True, True, after)] * 2
    assert "true" not in [
        json.dumps(json.loads(line).get("result", {}).get("isError")) for line in cassette.read_text().splitlines()
    ]


def test_an_mcp_handshake_is_never_struck_and_a_resource_fails_as_the_protocol_does(cassette, tmp_path):
    async def trial():
        async with (
            Sandbox(cassette, mode="record", fault="timeout"),
            Client(McpShop(tmp_path / "log").server) as client,
        ):
            with pytest.raises(MCPError, match="timed out"):
                await client.read_resource("shop://orders/A100")
            return await status(client)

    assert asyncio.run(trial()) == "paid"


@pytest.mark.parametrize(
    ("fault", "message"),
    [("lost-reply", "never struck"), ("timeout:pya", "not a tool"), ("timeout:count_payment", "'count_payments'")],
)
def test_a_fault_that_never_strikes_is_an_error(cassette, till, fault, message):
    with pytest.raises(SandboxError, match=message), till.sandbox(cassette, "record", fault=fault):
        till.count()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Fault(), "exactly one"),
        (lambda: Fault("timeout", returns=1), "exactly one"),
        (lambda: Fault("slow"), "`kind`"),
        (lambda: Fault("timeout", call=0), "`call`"),
        (lambda: Fault("timeout", time=2), "Did you mean 'times'"),
        (lambda: Fault(raises="boom"), "give an exception"),
        (lambda: Fault(raises=UnicodeDecodeError), "needs arguments"),
        (lambda: Fault("lost-reply", after_effect=False), "only after the effect"),
        (lambda: Sandbox("c.jsonl", fault="lost-repy"), "Did you mean 'lost-reply'"),
        (lambda: Sandbox("c.jsonl", fault="timeout:"), "names no tool"),
        (lambda: Sandbox("c.jsonl", fault=["timeout"]), "one Fault"),
        (lambda: Sandbox("c.jsonl", params={"client": object()}), "must be text"),
    ],
)
def test_a_mistake_in_a_fault_is_named(make, message):
    with pytest.raises(SandboxError, match=message):
        make()


def test_a_recorded_tool_may_not_read_the_parameters_that_its_answers_are_shared_across(cassette):
    @tool
    def search():
        return current_trial().params["index"]

    with (
        pytest.raises(SandboxError, match="as an argument"),
        Sandbox(cassette, mode="record", params={"index": "a"}) as box,
    ):
        assert box.trial.params == {"index": "a"}
        search()
