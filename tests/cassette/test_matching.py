"""A call gets what the real tool said in the same state, or it is a miss."""

import asyncio
import functools
import inspect
import uuid
from dataclasses import dataclass

import pytest

from replaybox import CassetteMiss, Sandbox, SandboxError, tool

BY_ORDER = {"get_order": {"read_only": True, "scope": "orders/{order_id}"}, "refund": {"scope": "orders/{order_id}"}}


def test_outside_a_sandbox_a_tool_is_the_plain_function(shop):
    assert shop.get_order("A100").status == "paid"
    assert shop.log == ["get A100"]
    assert str(inspect.signature(shop.refund)) == "(order_id, amount=42, reason='')"


def test_a_read_after_a_skipped_refund_still_says_paid(cassette, shop):
    with Sandbox(cassette, mode="record"):
        shop.get_order("A100"), shop.refund("A100"), shop.get_order("A100")
    shop.log.clear()

    with Sandbox(cassette, mode="replay"):
        statuses = [shop.get_order("A100").status for _ in range(2)]
        shop.refund("A100")
        statuses.append(shop.get_order("A100").status)

    assert statuses == ["paid", "paid", "refunded"]
    assert shop.log == []


def test_a_miss_names_the_nearest_recording_even_if_the_agent_swallows_it(cassette, shop):
    with Sandbox(cassette, mode="record"):
        shop.refund("A100", 42)
    shop.log.clear()

    with pytest.raises(CassetteMiss) as miss, Sandbox(cassette, mode="replay"):
        for amount in (420, 42):
            with pytest.raises(BaseException, match="no recording"):
                shop.refund("A100", amount)

    assert "no recording of refund(order_id='A100', amount=420, reason='')" in str(miss.value)
    assert "cassette.jsonl line 3:\n    amount  recorded 42, called with 420" in str(miss.value)
    assert shop.log == []


def test_a_call_recorded_after_other_writes_suggests_read_only_or_scope(cassette, shop):
    with Sandbox(cassette, mode="record"):
        shop.get_order("A100"), shop.refund("A200")

    with pytest.raises(CassetteMiss, match=r"(?s)recorded after +no writes.*called after +refund.*read_only.*scope"):
        with Sandbox(cassette, mode="replay"):
            shop.refund("A200"), shop.get_order("A100")


@pytest.mark.parametrize(
    ("recorded", "called", "same"),
    [(42, 42.0, True), ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True), (1, True, False), (1, "1", False), (0, None, False)],
)
def test_arguments_match_by_value(cassette, recorded, called, same):
    echo = tool(lambda value: "answer", name="echo", read_only=True)
    with Sandbox(cassette, mode="record"):
        echo(recorded)
    with Sandbox(cassette, mode="record") as box:
        echo(value=called)
    assert box.outcome.calls[0].source == ("cassette" if same else "live")


def test_every_kind_of_parameter_is_bound_and_survives_catching_up(cassette, project):
    seen = []

    @tool
    def everything(a, /, b=2, *rest, c=3, **more):
        seen.append((a, b, list(rest), c, more))

    with Sandbox(cassette, mode="record", setup=seen.clear) as box:
        everything([1], 2, 9, a=4)
    with Sandbox(cassette, mode="record", setup=seen.clear):
        everything(items := [1], 2, 9, c=3, a=4)
        items.append("changed since")
        everything(0)

    assert box.outcome.calls[0].args == {"a": [1], "b": 2, "rest": (9,), "c": 3, "**a": 4}
    assert seen == [([1], 2, [9], 3, {"a": 4}), (0, 2, [], 3, {})]


def test_a_bad_call_raises_the_functions_own_type_error(cassette, shop):
    with Sandbox(cassette, mode="record"), pytest.raises(TypeError, match=r"refund\(\) missing 1 required"):
        shop.refund()


def test_a_write_that_raised_replays_its_error_and_still_counts(cassette, shop):
    def refund_twice():
        shop.refund("A100")
        with pytest.raises(ValueError, match="already refunded"):
            shop.refund("A100")

    with Sandbox(cassette, mode="record"):
        refund_twice(), shop.get_order("A100")
    with Sandbox(cassette, mode="replay"):
        refund_twice()
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        shop.refund("A100"), shop.get_order("A100")


def test_changing_a_replayed_answer_affects_no_later_call(cassette):
    items = tool(lambda: {"items": [1]}, name="items", read_only=True)
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode) as box:
            items()["items"].append(2)
            assert items() == box.outcome.calls[0].result == {"items": [1]}


def test_methods_need_self_stored_or_ignored(cassette):
    class Client:
        @tool(read_only=True)
        def unknown_self(self): ...

        @tool(ignore="self")
        async def ignored_self(self, n):
            return n + 1

    @dataclass
    class Account:
        name: str

        @tool(read_only=True)
        def greeting(self):
            return f"hello {self.name}"

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert asyncio.run(Client().ignored_self(1)) == 2
            assert [Account(name).greeting() for name in "ab"] == ["hello a", "hello b"]
    with pytest.raises(SandboxError, match=r'unknown_self.*ignore=\["self"\]'), Sandbox(cassette, mode="record"):
        Client().unknown_self()


def test_two_tools_with_one_name_are_refused(cassette):
    def crm(query):
        return "a customer"

    def wiki(query):
        return "a page"

    with pytest.raises(SandboxError, match="Two tools are named 'search'"), Sandbox(cassette, mode="record"):
        for function in (crm, wiki):
            tool(function, name="search", read_only=True)("x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": ["reasn"]}, "Tool refund: `ignore` names 'reasn'.*Did you mean 'reason'"),
        ({"scope": "orders/{id}"}, "Tool refund: `scope` names 'id'"),
        ({"scope": "orders/{order_id"}, "unmatched brace"),
        ({"scope": "orders/{reason}", "ignore": "reason"}, "fills the scope"),
        ({"stub": "done"}, "a stub needs a `scope`"),
        ({"readonly": True}, "Did you mean 'read_only'"),
    ],
)
def test_a_bad_option_is_an_error_at_decoration(shop, options, message):
    with pytest.raises(SandboxError, match=message):
        shop.tools(refund=options)


def test_writes_with_disjoint_scopes_commute(cassette, shop):
    tools = shop.tools(**BY_ORDER)
    with shop.sandbox(cassette, "record"):
        tools.get_order("A1000"), tools.refund("A100"), tools.refund("A200"), tools.get_order("A100")

    with shop.sandbox(cassette, "replay") as box:
        tools.refund("A200"), tools.refund("A100")
        assert [tools.get_order(id).status for id in ("A100", "A1000")] == ["refunded", "paid"]
    assert box.outcome["orders"]["A200"]["status"] == "refunded"


def test_a_scope_filled_with_none_covers_everything_under_it(cassette, shop):
    tools = shop.tools(**BY_ORDER)
    listing = tool(lambda order_id=None: shop.read(), name="listing", read_only=True, scope="orders/{order_id}")
    with Sandbox(cassette, mode="record"):
        listing(), tools.refund("A100")
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        tools.refund("A100"), listing()


def test_an_empty_scope_is_seen_only_by_its_own_tool(cassette, shop):
    notes = []
    note = tool(lambda text: notes.append(text) or len(notes), name="note", scope=())
    with Sandbox(cassette, mode="record"):
        note("a"), note("b"), shop.get_order("A100")
    with Sandbox(cassette, mode="replay"):
        assert (shop.get_order("A100").status, note("a")) == ("paid", 1)
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        note("b")


def test_options_can_be_added_without_recording_again(cassette, shop):
    plain = shop.tools(get_order={})
    with Sandbox(cassette, mode="record"):
        plain.get_order("A100"), plain.refund("A200", reason="it arrived broken"), plain.get_order("A1000")
        plain.refund("A1000", reason="another wording, which shows what is echoed")

    tools = shop.tools(**BY_ORDER | {"refund": {"scope": "orders/{order_id}", "ignore": "reason"}})
    with Sandbox(cassette, mode="replay"):
        assert tools.get_order("A1000").status == "paid"
        assert tools.refund("A200", reason="damaged")["reason"] == "damaged"
        assert tools.get_order("A100").status == "paid"


def test_a_scope_that_the_cassette_contradicts_is_a_miss(cassette, shop):
    with Sandbox(cassette, mode="record"):
        shop.get_order("A100"), shop.refund("A100"), shop.get_order("A100")

    tools = shop.tools(refund={"scope": "payments"}, get_order={"read_only": True, "scope": "orders"})
    with pytest.raises(CassetteMiss, match="two answers"), Sandbox(cassette, mode="replay"):
        tools.refund("A100"), tools.get_order("A100")


def test_writes_that_differ_only_in_a_generated_id_are_advised_to_name_it(cassette, project):
    def lend(book):
        return {"loan_id": uuid.uuid4().hex}

    for books in ("ab", "ba"):
        with Sandbox(cassette, mode="record", setup=lambda: None):
            list(map(tool(lend), books))
    with pytest.raises(CassetteMiss, match=r'add volatile=\["loan_id"\]'), Sandbox(cassette, mode="replay"):
        tool(lend, scope="books/{book}")("a")
    with Sandbox(cassette, mode="replay"):
        assert tool(lend, scope="books/{book}", volatile=["loan_id"])("a")["loan_id"] in cassette.read_text()


def test_a_read_that_turns_out_to_be_a_write_voids_the_recording(cassette, shop):
    mistaken = shop.tools(refund={"read_only": True})
    with Sandbox(cassette, mode="record"):
        mistaken.refund("A100"), mistaken.get_order("A100")

    corrected = shop.tools()
    with (
        pytest.raises(CassetteMiss, match=r"refund was recorded as read_only.*--fresh"),
        Sandbox(cassette, mode="replay"),
    ):
        corrected.get_order("A100")


def test_ignoring_an_argument_never_mixes_two_recorded_worlds(cassette, project):
    ids, tickets = iter(["T-111", "T-222"]), []

    def create(text):
        tickets.append(next(ids))
        return tickets[-1]

    listing = tool(lambda: tickets, name="listing", read_only=True)
    with Sandbox(cassette, mode="record", setup=tickets.clear):
        tool(create)("first wording")
    with Sandbox(cassette, mode="record", setup=tickets.clear):
        tool(create)("second wording"), listing()

    create = tool(create, ignore="text", volatile="result")
    with pytest.raises(CassetteMiss, match="listing"), Sandbox(cassette, mode="replay"):
        assert create("second wording") == "T-111"
        listing()


def test_a_stub_answers_in_every_mode_and_inside_other_tools(cassette, shop):
    @tool(stub=lambda to: f"sent to {to}", scope=())
    def send_email(to, body):
        raise AssertionError("the body ran")

    @tool
    def notify():
        return send_email("b", "nested")

    for mode in ("record", "replay", "live"):
        with shop.sandbox(cassette, mode) as box:
            assert (send_email("a", mode), notify()) == ("sent to a", "sent to b")
        assert box.outcome.writes[0].args == {"to": "a", "body": mode}
        assert box.outcome["orders"]["A100"] == {"status": "paid"}


@pytest.mark.parametrize("mode", ["record", "replay"])
def test_a_call_that_could_see_a_stubbed_write_is_a_miss(cassette, shop, mode):
    tools = shop.tools(**BY_ORDER | {"refund": {"scope": "orders/{order_id}", "stub": None}})
    with shop.sandbox(cassette, "record"):
        tools.get_order("A100"), tools.get_order("A200")

    with pytest.raises(CassetteMiss, match="stub refund"), shop.sandbox(cassette, mode) as box:
        assert tools.refund("A100") is None
        tools.get_order("A200"), tools.get_order("A100")

    assert [call.source for call in box.outcome.calls] == ["stub", "cassette", "miss"]
    with pytest.raises(CassetteMiss, match="no true snapshot"):
        box.outcome["orders"]


def test_a_nested_tool_is_part_of_the_outer_call(cassette, shop):
    @tool
    def refund_and_check(order_id):
        shop.refund(order_id)
        return shop.get_order(order_id)

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode) as box:
            assert refund_and_check("A100").status == "refunded"
        assert [call.tool for call in box.outcome.calls] == ["refund_and_check"]
    assert shop.log == ["refund A100", "get A100"]


def test_a_write_inside_a_read_only_tool_is_an_error(cassette, shop):
    sneaky = tool(lambda: shop.refund("A100"), name="sneaky", read_only=True)
    with pytest.raises(SandboxError, match="sneaky is read_only, but calls the write refund"):
        with Sandbox(cassette, mode="record"):
            sneaky()
    assert shop.log == []


def test_generators_replay_their_items_and_their_error(cassette):
    @tool(read_only=True)
    def pages():
        page = []
        for number in range(2):
            page.append(number)
            yield page
        raise LookupError("no more")

    @tool(read_only=True)
    async def events():
        yield "one"

    async def collect():
        return [event async for event in events()]

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            stream = pages()
            assert [next(stream), next(stream)] == [[0], [0, 1]]
            with pytest.raises(LookupError, match="no more"):
                next(stream)
            assert asyncio.run(collect()) == ["one"]


@pytest.mark.parametrize("modes", [["record", "replay"], ["live"]])
def test_a_scoped_stub_that_a_recorded_tool_called_still_hides_its_effect(cassette, project, modes):
    charge = tool(lambda user: None, name="charge", stub="ok", scope="payments/{user}")
    order = tool(lambda user: charge(user), name="order", scope="orders")
    payments = tool(lambda user: [], name="payments", read_only=True, scope="payments/{user}")
    for mode in modes:
        with pytest.raises(CassetteMiss, match="the stub charge"), Sandbox(cassette, mode=mode):
            assert (order("u1"), payments("u2")) == ("ok", [])
            payments("u1")


def test_a_method_is_not_given_the_answers_of_another_classs_namesake(cassette):
    class Users:
        @tool(read_only=True, ignore="self")
        def fetch(self, id):
            return "a user"

    class Orders:
        @tool(read_only=True, ignore="self")
        def fetch(self, id):
            return "an order"

    with Sandbox(cassette, mode="record"):
        Users().fetch(1)
    with pytest.raises(SandboxError, match=r"Users\.fetch and .*Orders\.fetch"), Sandbox(cassette, mode="replay"):
        Orders().fetch(1)


def test_an_async_function_under_a_sync_decorator_is_recorded(cassette):
    ran = []

    async def send():
        ran.append(1)
        return "sent"

    logged = tool(functools.wraps(send)(lambda: send()))

    async def trial(mode):
        async with Sandbox(cassette, mode=mode):
            return await logged()

    assert [asyncio.run(trial(mode)) for mode in ("record", "replay")] == ["sent", "sent"]
    assert ran == [1]


def test_a_sandbox_opened_during_a_replay_does_not_record(cassette):
    ran = []
    with Sandbox(cassette, mode="record"):
        pass
    with Sandbox(cassette, mode="replay"), pytest.raises(SandboxError, match="no cassette"):
        with Sandbox(cassette.with_name("inner.jsonl")):
            tool(lambda: ran.append(1), name="write")()
    assert not ran


def test_one_method_of_two_objects_is_two_tools_but_a_rebuilt_client_is_one(cassette):
    class Client:
        def __init__(self, region):
            self.region = region

        def locate(self):
            return self.region

    with pytest.raises(SandboxError, match="different `region`"), Sandbox(cassette, mode="record"):
        assert [tool(Client("eu").locate, read_only=True)() for _ in range(2)] == ["eu", "eu"]
        tool(Client("us").locate, read_only=True)()
