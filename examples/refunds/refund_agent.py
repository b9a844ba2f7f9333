"""A support agent: three tools, and a loop that lets the model call them."""

from datetime import date
from decimal import Decimal

import refund_model
import refund_simulators

from replaybox import tool


def backend(path, **arguments):
    import refund_backend  # Here, so that a replay does not even load it.

    return refund_backend.request(path, **arguments)


@tool(read_only=True, scope="policy")
def get_policy() -> dict:
    """The shop's rules for refunds."""
    return backend("/policy")


@tool(read_only=True, scope="orders/{order_id}", simulate=refund_simulators.get_order)
def get_order(order_id: str) -> dict:
    """An order's price, payment, delivery date and status."""
    return backend("/order", id=order_id)


@tool(scope="orders/{order_id}", ignore=["reason"], simulate=refund_simulators.refund)
def refund(order_id: str, amount: Decimal, method: str, reason: str) -> dict:
    """Pay money back to a card or a gift card."""
    return backend("/refund", order_id=order_id, amount=str(amount), method=method, reason=reason)


TOOLS = {"get_policy": get_policy, "get_order": get_order, "refund": refund}


def run(prompt: str, *, version: str = "B", sample: int = 0) -> str:
    results = []
    while True:
        step = refund_model.reply(version, sample, date.today(), prompt, results)
        if isinstance(step, str):
            return step
        name, arguments = step
        results.append(TOOLS[name](**arguments))
