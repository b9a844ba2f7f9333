"""Simulators and faults reach the model through each framework as the real tool's answers and errors do."""

import pytest
from scripted_model import Call, ScriptedModel, steps
from support.framework_drivers import FRAMEWORKS, PydanticAI, Shop, run

from replaybox import Sandbox, wrap

pytestmark = [
    pytest.mark.parametrize("driver", FRAMEWORKS),
    pytest.mark.parametrize("style", ["sync", "asynchronous"]),
]


def get_order(state, order_id, detail):
    return f"{order_id} is {state['orders'][order_id]}"


def refund(state, order_id, amount):
    state["orders"][order_id] = "refunded"
    return f"refunded {amount}"


@pytest.fixture
def play(driver, style, cassette):
    """Play one trial in which the model makes these calls in turn, and return what it was told and the outcome."""
    shop = Shop()
    options = {"get_order": {"read_only": True, "simulate": get_order}, "refund": {"simulate": refund}}
    with ScriptedModel(steps()) as model:
        framework = driver(model)
        agent = wrap(framework.build(shop.tools(style)), options)

        def play(mode, *calls, **more):
            model.script = steps(*calls)
            with Sandbox(cassette, mode=mode, snapshot=lambda: {"orders": shop.orders}, **more) as box:
                told = run(framework, agent, style)
            return told.split(" | "), box.outcome

        play("record", Call("get_order", order_id="A100"), Call("refund", order_id="A100", amount=1))
        shop.stop()
        yield play
    assert shop.ran == []


def test_a_model_that_strays_is_answered_by_simulators(play):
    told, outcome = play("replay", Call("refund", order_id="B200", amount=2.5), Call("get_order", order_id="B200"))

    assert told == ["refunded 2.5", "B200 is refunded"]
    assert outcome["orders"] == {"A100": "paid", "B200": "refunded"}


def test_a_lost_reply_takes_effect_and_the_model_is_told_of_a_failure(play, driver):
    calls = Call("refund", order_id="A100", amount=1), Call("get_order", order_id="A100")
    if driver is PydanticAI:  # It ends the run on a tool's exception.
        with pytest.raises(TimeoutError):
            play("replay", *calls, fault="lost-reply:refund")
        return

    (failure, status), outcome = play("replay", *calls, fault="lost-reply:refund")

    assert "refunded 1" not in failure and status == "A100 is refunded"
    assert [call.source for call in outcome.calls] == ["fault", "simulator"]
