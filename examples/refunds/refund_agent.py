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
def refund(order_id: str, amount: Decimal, method: str, reason: str, key: str | None = None) -> dict:
    """Pay money back to a card or a gift card. Refunds with the same idempotency key are paid once."""
    return backend("/refund", order_id=order_id, amount=str(amount), method=method, reason=reason, key=key)


TOOLS = {"get_policy": get_policy, "get_order": get_order, "refund": refund}


def call(name: str, arguments: dict) -> dict:
    """A call that times out is tried once more."""
    try:
        return TOOLS[name](**arguments)
    except TimeoutError:
        return TOOLS[name](**arguments)


def run(prompt: str, *, version: str = "B", sample: int = 0, keyed: bool = False) -> str:
    results = []
    while True:
        step = refund_model.reply(version, sample, date.today(), prompt, results)
        if isinstance(step, str):
            return step
        name, arguments = step
        if keyed and name == "refund":
            arguments["key"] = f"{arguments['order_id']}-step-{len(results)}"
        results.append(call(name, arguments))
