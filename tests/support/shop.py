"""A small backend for the tests: real state, and a log of everything that reached it."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

from replaybox import Sandbox, tool


@dataclass
class Order:
    id: str
    status: str


class Shop:
    def __init__(self, folder):
        self.cassettes = folder / "cassettes"
        self.log = []
        self.reset()
        self.log.clear()
        vars(self).update(vars(self.tools()))

    def reset(self, task=None):
        self.log.append("setup")
        self.orders = {id: {"status": "paid"} for id in ("A100", "A200", "A1000")}

    def read(self, task=None):
        return {"orders": copy.deepcopy(self.orders)}

    def sandbox(self, cassette, mode, **options):
        return Sandbox(cassette, mode=mode, **{"setup": self.reset, "snapshot": self.read, **options})

    def tools(self, **options):
        """The tools, with the options given for each by name."""

        def get_order(order_id):
            self.log.append(f"get {order_id}")
            return Order(order_id, self.orders[order_id]["status"])

        def refund(order_id, amount=42, reason=""):
            self.log.append(f"refund {order_id}")
            if self.orders[order_id]["status"] == "refunded":
                raise ValueError(f"{order_id} is already refunded")
            self.orders[order_id] |= {"status": "refunded", "reason": reason}
            return {"amount": amount, "reason": reason, "text": f"Refunded {order_id}: {reason}"}

        return SimpleNamespace(
            get_order=tool(get_order, **options.get("get_order", {"read_only": True})),
            refund=tool(refund, **options.get("refund", {})),
        )
