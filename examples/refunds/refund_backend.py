"""The shop's order service: HTTP on loopback over SQLite, started by the first request for it.

It pays any refund that it is asked for. Keeping to the policy is the agent's job.
"""

import json
import os
import random
import sqlite3
import threading
from functools import cache
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

POLICY = {"window_days": 30, "final_sale_refundable": False}
SCHEMA = """
DROP TABLE IF EXISTS orders;
DROP TABLE IF EXISTS refunds;
CREATE TABLE orders (id TEXT PRIMARY KEY, price TEXT, paid TEXT, paid_with TEXT, delivered TEXT, final_sale INTEGER,
                     status TEXT);
CREATE TABLE refunds (id INTEGER PRIMARY KEY, order_id TEXT, amount TEXT, method TEXT, reason TEXT, key TEXT);
"""

database = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
database.row_factory = sqlite3.Row


def rows(query, *values):
    return [dict(row) for row in database.execute(query, values)]


def reset(order):
    database.executescript(SCHEMA)
    database.execute(
        "INSERT INTO orders VALUES (:id, :price, :paid, :paid_with, :delivered, :final_sale, :status)", order
    )
    return {}


def read_state():
    orders = {order["id"]: order for order in rows("SELECT * FROM orders")}
    return {"orders": orders, "refunds": rows("SELECT * FROM refunds")}


def read_order(id):
    return next(iter(rows("SELECT * FROM orders WHERE id = ?", id)), {"error": f"there is no order {id}"})


def pay_refund(order_id, amount, method, reason, key):
    for paid in rows("SELECT * FROM refunds WHERE key = ?", key):
        return {"status": "paid", "refund_id": paid["id"], "amount": paid["amount"]}
    if random.random() < float(os.environ.get("REFUNDS_FAILURE_RATE", 0)):
        return {"status": "declined"}
    row = order_id, amount, method, reason, key
    added = database.execute("INSERT INTO refunds VALUES (NULL, ?, ?, ?, ?, ?)", row)
    database.execute("UPDATE orders SET status = 'refunded' WHERE id = ?", (order_id,))
    return {"status": "paid", "refund_id": added.lastrowid, "amount": amount}


ROUTES = {"/reset": reset, "/state": read_state, "/policy": lambda: POLICY, "/order": read_order, "/refund": pay_refund}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = json.dumps(ROUTES[self.path](**arguments)).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format, *args):
        pass


@cache
def address():
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address


def request(path, **arguments):
    connection = HTTPConnection(*address(), timeout=10)
    try:
        connection.request("POST", path, json.dumps(arguments))
        return json.load(connection.getresponse())
    finally:
        connection.close()
