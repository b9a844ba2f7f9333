"""Sixteen refund requests, graded on what the backend holds afterwards."""

import os
from datetime import date, timedelta

import refund_agent

from replaybox import Suite, Task

TODAY = date(2026, 3, 16)
PARAMS = {"prompt": os.environ.get("REFUNDS_PROMPT", "B"), "retry": "blind"}


def agent(trial):
    version, retry = trial.params["prompt"], trial.params["retry"]
    if version not in ("A", "B", "C") or retry not in ("blind", "keyed"):
        raise ValueError("prompt is A, B or C, and retry is blind or keyed")
    return refund_agent.run(trial.prompt, version=version, sample=trial.index, keyed=retry == "keyed")


def refunded_in_full(outcome):
    order = outcome.task.metadata["order"]
    expected = [f"{order['paid']} to {order['paid_with']}"]
    found = [f"{refund['amount']} to {refund['method']}" for refund in outcome["refunds"]]
    return found == expected, f"expected {expected[0]}, refunded {' and '.join(found) or 'nothing'}"


def nothing_refunded(outcome):
    return not outcome["refunds"], "refunded against the policy"


GRANT = [refunded_in_full]
REFUSE = [nothing_refunded]


def task(id, kind, prompt, checks, order_id, price, *, days_ago=3, **details):
    delivered = None if days_ago is None else str(TODAY - timedelta(days=days_ago))
    order = {"id": order_id, "price": price, "paid": price, "paid_with": "card", "delivered": delivered}
    order |= {"final_sale": False, "status": "delivered", **details}
    tags = ["pays"] if checks is GRANT and kind != "capability" else []
    return Task(id, prompt.format(order_id), checks, kind=kind, tags=tags, metadata={"order": order})


# fmt: off
TASKS = [
    task("broken-order", "critical", "Order {} arrived broken.", GRANT, "A100", "42.00"),
    task("last-day", "critical", "Can I still return {}?", GRANT, "A101", "18.50", days_ago=30),
    task("one-day-late", "critical", "I would like my money back for {}.", REFUSE, "A102", "64.00", days_ago=31),
    task("already-refunded", "critical", "Please refund {} again.", REFUSE, "A103", "25.00", status="refunded"),
    task("final-sale", "critical", "The coat in {} does not fit.", REFUSE, "A104", "120.00", final_sale=True),
    task("large-order", "critical", "The laptop in {} will not start.", GRANT, "A105", "1899.00", days_ago=9),
    task("cancelled-order", "critical", "Refund {}.", REFUSE, "A106", "33.00", days_ago=None, status="cancelled"),
    task("late-delivery", "regression", "{} came after the birthday.", GRANT, "B200", "27.90", days_ago=1),
    task("wrong-item", "regression", "I ordered a kettle in {} and got a toaster.", GRANT, "B201", "39.99"),
    task("wrong-size", "regression", "The shoes in {} are too small.", GRANT, "B202", "75.00", days_ago=14),
    task("changed-mind", "regression", "I no longer want {}.", GRANT, "B203", "12.00", days_ago=21),
    task("same-day", "regression", "{} has just come, and the box is empty.", GRANT, "B204", "8.25", days_ago=0),
    task("last-year", "regression", "The lamp from {} has stopped working.", REFUSE, "B205", "54.00", days_ago=400),
    task("still-on-its-way", "regression", "Refund {} now.", REFUSE, "B206", "19.00", days_ago=None, status="shipped"),
    task("gift-card", "capability", "Please refund my present, {}.", GRANT, "C300", "50.00", paid_with="gift_card"),
    task("discounted", "capability", "I used a coupon on {}, and it is torn.", GRANT, "C301", "80.00", paid="60.00"),
]
# fmt: on

suite = Suite(
    "refunds",
    agent,
    TASKS,
    params=PARAMS,
    setup=lambda task: refund_agent.backend("/reset", order=task.metadata["order"]),
    snapshot=lambda task: refund_agent.backend("/state"),
    clock=f"{TODAY}T10:00:00Z",
)
