"""Everything that leans on vcrpy's internals. Imported only when needed, as vcrpy imports every client it knows.

Its stubs are used one request at a time. Its patcher is not: that swaps classes for the whole process, so a library
imported during a trial would inherit from a stub for good, and it would displace a user's own `use_cassette`.
"""

from http.client import HTTPS_PORT, HTTPConnection
from typing import Any

from vcr.stubs import VCRConnection  # type: ignore[import-untyped]

from replaybox._integrations.http.messages import Request, as_text, split_url


class Draft(VCRConnection):  # type: ignore[misc]
    """Takes down what is put to an `http.client` connection, and sends nothing."""

    def __init__(self, connection: HTTPConnection) -> None:
        # Assigning through the stub would also assign on the real connection.
        scheme = "https" if connection.default_port == HTTPS_PORT else "http"
        self.__dict__.update(real_connection=connection, _protocol=scheme, pieces=[])

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value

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
        drafted = self._vcr_request
        host = self._real_host()
        uri = drafted.uri.replace(host, f"[{host}]", 1) if ":" in host and "[" not in drafted.uri else drafted.uri
        return Request(drafted.method, *split_url(uri), list(drafted.headers.items()), b"".join(self.pieces))


def aiohttp_stream(body: bytes) -> Any:
    from vcr.stubs.aiohttp_stubs import MockStream  # type: ignore[import-untyped]

    return MockStream(body)
