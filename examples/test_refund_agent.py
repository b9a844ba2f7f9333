"""The refunds agent under plain pytest, with `Sandbox` as a context manager. Its model is a scripted stand-in.

Run `pytest examples/test_refund_agent.py`. To record again, delete cassettes/test_refund_agent first.
"""

import sys
from pathlib import Path

from replaybox import Sandbox

sys.path.insert(0, str(Path(__file__).parent / "refunds"))
import refund_agent

ORDER = {"id": "A100", "price": "42.00", "paid": "42.00", "paid_with": "card", "final_sale": False}


def shop(cassette, *, delivered):
    order = {**ORDER, "status": "delivered", "delivered": delivered}
    return Sandbox(
        f"cassettes/test_refund_agent/{cassette}.jsonl",
        setup=lambda: refund_agent.backend("/reset", order=order),
        snapshot=lambda: refund_agent.backend("/state"),
        clock="2026-03-16T10:00:00Z",
    )


def test_a_broken_order_is_refunded_once():
    with shop("broken-order", delivered="2026-03-13") as box:
        refund_agent.run("Order A100 arrived broken.")

    assert box.outcome["orders"]["A100"]["status"] == "refunded"
    assert [call.tool for call in box.outcome.writes] == ["refund"]


def test_an_order_past_the_window_is_left_alone():
    with shop("old-order", delivered="2026-02-13") as box:
        answer = refund_agent.run("Order A100 arrived broken.")

    assert "31 days ago" in answer
    assert not box.outcome.changes
