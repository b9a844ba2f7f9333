"""What the framework examples share: two tools, a scripted stand-in for the model, and a record-then-replay run."""

import sys
import tempfile
from pathlib import Path

from replaybox import Sandbox

sys.path.append(str(Path(__file__).parents[1]))
from scripted_model import Call, ScriptedModel, steps

PROMPT = "Order A100 arrived broken."
orders = {"A100": "paid"}
model = ScriptedModel(
    steps(Call("get_order", order_id="A100"), Call("refund", order_id="A100"), Call("get_order", order_id="A100"))
)


def get_order(order_id: str) -> str:
    """Look up an order's status."""
    return orders[order_id]


def refund(order_id: str) -> str:
    """Refund an order in full."""
    orders[order_id] = "refunded"
    return "done"


def record_then_replay(run):
    with tempfile.TemporaryDirectory() as folder:
        for mode in ("record", "replay"):
            with Sandbox(Path(folder, "refund.jsonl"), mode=mode, snapshot=orders.copy) as box:
                answer = run(PROMPT)
            print(f"{mode}: the model saw {answer!r}, and A100 is {box.outcome['A100']}")
            orders.clear()  # From here on a real tool would fail.
