"""A billing service's staging API, on loopback. It cannot be reset, and it knows nothing of replaybox.

Each write that reaches it is noted in the file that BILLING_WRITES names, so that you can see that none does.
"""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

subscriptions = {
    "S1": {"customer": "C1", "plan": "team", "status": "active"},
    "S2": {"customer": "C1", "plan": "storage", "status": "active"},
    "S3": {"customer": "C2", "plan": "team", "status": "active"},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == "/subscriptions":
            customers = parse_qs(url.query).get("customer")
            self.answer(
                {id: each for id, each in subscriptions.items() if not customers or each["customer"] in customers}
            )
        else:
            self.answer(subscriptions[url.path.split("/")[2]])

    def do_POST(self):
        with Path(os.environ.get("BILLING_WRITES", os.devnull)).open("a") as writes:
            print(self.path, file=writes)
        subscription = subscriptions[self.path.split("/")[2]]
        subscription["status"] = "cancelled"
        self.answer(subscription)

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


def start():
    """Serve on a free port, and return the API's URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
