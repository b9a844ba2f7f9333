"""A parcel carrier's HTTP API, in memory and on loopback. It knows nothing of replaybox."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parcels = {}


def reset():
    parcels.clear()
    parcels["P1"] = {"status": "at the depot", "address": "1 Mill Lane"}
    parcels["P2"] = {"status": "delivered", "address": "8 Canal Street"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parcel = parcels.get(self.path.rpartition("/")[2])
        body = json.dumps(parcel or {"error": "no such parcel"}).encode()
        self.send_response(200 if parcel else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def do_PATCH(self):
        change = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        parcels.get(self.path.rpartition("/")[2], {}).update(change)
        self.do_GET()

    def log_message(self, *args):
        pass


def start():
    """Serve on a free port, and return the API's URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
