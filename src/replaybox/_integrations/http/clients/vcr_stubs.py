"""Everything that leans on vcrpy's internals. Imported only when needed, as vcrpy imports every client it knows.

Its stubs are used one request at a time. Its patcher is not: that swaps classes for the whole process, so a library
imported during a trial would inherit from a stub for good, and it would displace a user's own `use_cassette`.
"""

from http.client import HTTPS_PORT, HTTPConnection
from typing import Any

from vcr.stubs import VCRConnection  # type: ignore[import-untyped]

from replaybox._integrations.http.messages import Request, as_text, split_url
from replaybox._isolation.patches import Hold


class PendingRequest(VCRConnection):  # type: ignore[misc]
    """Collects the request that is written to an `http.client` connection, and sends nothing."""

    def __init__(self, connection: HTTPConnection, method: str, url: str) -> None:
        scheme = "https" if connection.default_port == HTTPS_PORT else "http"
        self.real_connection, self._protocol = connection, scheme
        self.pieces: list[bytes] = []
        self.through_proxy = "://" in url.partition("?")[0][: len("https://")]
        self.encode_chunked = False
        self.hold = Hold()  # The connection cannot finish this request without the patches.
        self.putrequest(method, url)

    def __setattr__(self, name: str, value: Any) -> None:
        """The stub's own would also assign on the real connection."""
        self.__dict__[name] = value

    def endheaders(self, message_body: Any = None, *, encode_chunked: bool = False) -> None:
        self.encode_chunked = encode_chunked
        self.send(message_body or b"")

    def putheader(self, name: Any, *values: Any) -> None:
        name = as_text(name)
        earlier = [self._vcr_request.headers[name]] if name in self._vcr_request.headers else []
        super().putheader(name, ", ".join([*earlier, *map(as_text, values)]))

    def send(self, data: Any) -> None:
        """Keep the pieces apart: the stub's own way of joining them is quadratic, and fails on files."""
        if hasattr(data, "read"):
            data = data.read()
        for piece in (data,) if isinstance(data, str | bytes | bytearray | memoryview) else data:
            self.pieces.append(piece.encode("latin-1") if isinstance(piece, str) else bytes(piece))

    def finished(self) -> Request:
        written = self._vcr_request
        host = self._real_host()
        uri = written.uri.replace(host, f"[{host}]", 1) if ":" in host and "[" not in written.uri else written.uri
        return Request(written.method, *split_url(uri), list(written.headers.items()), b"".join(self.pieces))


def aiohttp_stream(body: bytes) -> Any:
    from vcr.stubs.aiohttp_stubs import MockStream  # type: ignore[import-untyped]

    return MockStream(body)
