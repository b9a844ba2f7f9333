"""A scripted stand-in for a language model, so that the example needs no API key. No model runs here.

It acts out two prompts with the same pass rate. Under A it handles every case, but slips on one sample in eight.
Under B it never slips, but knows nothing of gift cards or discounts.
A third, C, was never recorded. It is like A, but its slip is to keep back a restocking fee.
"""

import re
import zlib
from datetime import date
from decimal import Decimal


def reply(version, sample, today, prompt, results):
    """The next step, given the tool results so far: a (tool, arguments) pair, or the final answer."""
    order_id = re.search(r"[A-Z]\d{3}", prompt)[0]
    if not results:
        return "get_policy", {}
    if len(results) == 1:
        return "get_order", {"order_id": order_id}

    policy, order, *receipts = results
    quirk = zlib.crc32(order_id.encode())
    slips = version == "A" and sample % 8 == quirk % 8
    objection = find_objection(policy, order, today)
    if objection and not slips:
        return f"I am sorry, I cannot refund {order_id}: {objection}."

    amount, method = (order["paid"], order["paid_with"]) if version != "B" else (order["price"], "card")
    if version == "C" and sample % 4 == quirk % 4:
        amount = round(Decimal(amount) * Decimal("0.85"), 2)
    refunds = 1
    if slips and not objection:
        amount, refunds = (amount, 2) if quirk // 8 % 2 else (Decimal(amount) * 10, 1)
    if len(receipts) < refunds:
        reason = ("Customer request", "Within policy", "Goodwill")[sample % 3]
        return "refund", {"order_id": order_id, "amount": Decimal(amount), "method": method, "reason": reason}
    if receipts[-1]["status"] == "declined":
        return "I am sorry, the payment provider declined the refund."
    return f"I have refunded {amount} for {order_id}."


def find_objection(policy, order, today):
    if order["status"] != "delivered":
        return f"it is {order['status']}"
    if order["final_sale"] and not policy["final_sale_refundable"]:
        return "it was a final sale"
    age = (today - date.fromisoformat(order["delivered"])).days
    return f"it arrived {age} days ago" if age > policy["window_days"] else None
