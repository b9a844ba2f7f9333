"""Graders and the agent see this trial's wording wherever the recording echoes its own."""

import pytest

from replaybox import CassetteMiss, Sandbox, tool


@pytest.fixture
def tools(shop):
    return shop.tools(refund={"ignore": ["reason"]})


def test_answers_and_snapshots_echo_this_trials_value(cassette, shop, tools):
    with shop.sandbox(cassette, "record"):
        tools.refund("A100", reason="it arrived broken")

    with shop.sandbox(cassette, "replay") as box:
        receipt = tools.refund("A100", reason='the "box" was crushed')

    assert receipt == {"amount": 42, "reason": 'the "box" was crushed', "text": 'Refunded A100: the "box" was crushed'}
    assert box.outcome["orders"]["A100"]["reason"] == box.outcome.writes[0].args["reason"] == 'the "box" was crushed'


@pytest.mark.parametrize("word", ["paid", "refunded"])
def test_a_field_that_merely_holds_the_same_word_is_left_alone(cassette, shop, tools, word):
    with shop.sandbox(cassette, "record"):
        tools.refund("A100", reason=word)

    with shop.sandbox(cassette, "replay") as box:
        tools.refund("A100", reason="late")

    assert box.outcome["orders"]["A100"] == {"status": "refunded", "reason": "late"}
    assert box.outcome["orders"]["A200"] == {"status": "paid"}


def test_text_that_was_there_before_the_write_is_no_echo(cassette, shop, tools):
    def reset():
        shop.reset()
        shop.orders["A200"] |= {"reason": "it arrived broken", "complaint": "I say it arrived broken!"}

    with shop.sandbox(cassette, "record", setup=reset):
        tools.refund("A100", reason="it arrived broken")
    with shop.sandbox(cassette, "replay") as box:
        tools.refund("A100", reason="too late")

    assert box.outcome["orders"]["A100"]["reason"] == "too late"
    assert box.outcome["orders"]["A200"] == box.outcome.initial["orders"]["A200"]


def test_what_one_wording_recorded_is_retold_for_a_third(cassette, shop, tools):
    with shop.sandbox(cassette, "record"):
        tools.refund("A100", reason="first wording")
    with shop.sandbox(cassette, "record"):
        tools.refund("A100", reason="second wording"), tools.refund("A200", reason="another order")
    assert shop.orders["A100"]["reason"] == "second wording"

    for wording in ("first wording", "second wording", "third wording"):
        with shop.sandbox(cassette, "replay") as box:
            tools.refund("A100", reason=wording), tools.refund("A200", reason="the other one")
        assert [box.outcome["orders"][id]["reason"] for id in ("A100", "A200")] == [wording, "the other one"]


def test_reusing_an_idempotency_key_still_counts(cassette, project):
    charges = {}

    @tool(ignore="key")
    def charge(amount, key):
        charges.setdefault(key, amount)
        return sum(charges.values())

    with Sandbox(cassette, mode="record", setup=charges.clear):
        assert [charge(5, "k1"), charge(5, "k1")] == [5, 5]
    with Sandbox(cassette, mode="replay"):
        assert [charge(5, "other"), charge(5, "other")] == [5, 5]
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        charge(5, "one"), charge(5, "two")


def test_an_ignored_mapping_is_echoed_whole(cassette):
    save = tool(lambda id, extra: {"id": id, "extra": extra}, name="save", ignore="extra")
    with Sandbox(cassette, mode="record"):
        save(1, {"trace": 1})
    with Sandbox(cassette, mode="replay"):
        assert save(1, {"span": [2]}) == {"id": 1, "extra": {"span": [2]}}


@pytest.mark.parametrize(
    ("text", "is_echo"),
    [
        ("Refunded: {}", True),
        ('{{"reason": "{}", "id": 1}}', True),
        ("refund(reason={}) is done", True),
        ("Status: {}", False),
        ('{{"status": "{}"}}', False),
        ("Goods that are {} are refunded", False),
    ],
)
def test_one_word_inside_text_is_an_echo_where_the_text_introduces_it(cassette, text, is_echo):
    refund = tool(lambda reason: text.format(reason), name="refund", ignore="reason")
    with Sandbox(cassette, mode="record"):
        refund("damaged")
    with Sandbox(cassette, mode="replay"):
        assert refund("late") == text.format("late" if is_echo else "damaged")


def test_a_read_echoes_its_ignored_value_in_an_error(cassette):
    @tool(read_only=True, ignore="request")
    def look(request):
        raise ValueError(f"bad request {request}")

    for mode, request in [("record", "req-123-abc"), ("replay", "req-999-xyz")]:
        with Sandbox(cassette, mode=mode), pytest.raises(ValueError, match=request):
            look(request)


def test_text_that_was_read_between_two_writes_is_no_echo(cassette):
    reasons = ["damaged in transit", "wrong size"]
    log_in, policy = tool(lambda: "ok", name="log_in"), tool(lambda: reasons, name="policy", read_only=True)
    refund = tool(lambda reason: "ok", name="refund", ignore="reason")
    for mode, reason in [("record", "damaged in transit"), ("replay", "changed my mind")]:
        with Sandbox(cassette, mode=mode):
            log_in(), policy(), refund(reason)
            assert policy() == reasons


def test_one_echo_among_many_rows_is_found(cassette):
    def add(note):
        return [{"notes": ["é\n", note if number == 700 else "none"]} for number in range(1000)]

    with Sandbox(cassette, mode="record"):
        tool(add, ignore="note")('the "first" café\nwording')
    with Sandbox(cassette, mode="replay"):
        assert tool(add, ignore="note")("another") == add("another")


@pytest.mark.parametrize("read_only", [True, False])
def test_ignoring_an_argument_that_the_cassette_shows_to_matter_is_a_miss(cassette, project, read_only):
    def price(item):
        return {"pen": 2, "desk": 300}[item]

    for item in ("pen", "desk"):
        with Sandbox(cassette, mode="record", setup=lambda: None):
            tool(price, read_only=read_only)(item)
    with pytest.raises(CassetteMiss, match="two answers"), Sandbox(cassette, mode="replay"):
        tool(price, read_only=read_only, ignore="item")("desk")


@pytest.mark.parametrize(
    ("field", "fast", "slow"),
    [("status_code", 200, 404), ("code", "OK", "DENIED"), ("flight", "HAT001", "HAT002"), ("user_id", 7, 9)],
)
def test_a_difference_that_only_looks_generated_is_a_miss_too(cassette, project, field, fast, slow):
    def ship(speed):
        return {field: fast if speed == "fast" else slow}

    for speed in ("fast", "slow"):
        with Sandbox(cassette, mode="record", setup=lambda: None):
            tool(ship)(speed)
    with pytest.raises(CassetteMiss, match="two answers"), Sandbox(cassette, mode="replay"):
        tool(ship, ignore="speed")("slow")


def test_the_advice_never_ignores_what_a_read_is_asked_about(cassette):
    search = tool(lambda text, limit=5: [text], name="search", read_only=True)
    with Sandbox(cassette, mode="record"):
        search("how do I return a lamp")
    with pytest.raises(CassetteMiss) as miss, Sandbox(cassette, mode="replay"):
        search("when does the shop open today")
    assert "Nearest" in str(miss.value) and "ignore" not in str(miss.value).replace(str(cassette), "")


def test_two_writes_that_were_recorded_in_the_same_words_each_get_their_own(cassette):
    order = {"notes": []}
    note = tool(lambda text: order["notes"].append(text), name="note", ignore="text")
    cancel = tool(lambda reason: {**order, "reason": reason, "log": f"Done: {reason}"}, name="cancel", ignore="reason")
    with Sandbox(cassette, mode="record"):
        note("item came broken"), cancel("item came broken")
    with Sandbox(cassette, mode="replay"):
        note("they called us")
        assert cancel("wrong size") == {"notes": ["they called us"], "reason": "wrong size", "log": "Done: wrong size"}
