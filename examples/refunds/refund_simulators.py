"""What the backend does, in terms of its snapshot. `sandbox check examples/refunds` holds these to the recordings."""


def get_order(state, order_id):
    return state["orders"].get(order_id, {"error": f"there is no order {order_id}"})


def refund(state, order_id, amount, method, reason, key):
    for paid in state["refunds"]:
        if key is not None and paid["key"] == key:
            return {"status": "paid", "refund_id": paid["id"], "amount": paid["amount"]}
    id = len(state["refunds"]) + 1
    row = {"id": id, "order_id": order_id, "amount": str(amount), "method": method, "reason": reason, "key": key}
    state["refunds"].append(row)
    if order_id in state["orders"]:
        state["orders"][order_id]["status"] = "refunded"
    return {"status": "paid", "refund_id": id, "amount": str(amount)}
