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
