"""Read and write the binary frames in which Bedrock streams its events."""

import struct
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

_LENGTHS = struct.Struct(">II")
_CHECKSUM = 4


class Frame(NamedTuple):
    """One event of a stream, with the headers that it came under."""

    headers: bytes
    event: Any
    envelope: dict[str, Any] | None
    """InvokeModel sends the model's own event in base64, under `bytes`."""

    def written(self) -> bytes:
        payload = msgspec.json.encode(self.event)
        if self.envelope:
            payload = msgspec.json.encode(self.envelope | {"bytes": b64encode(payload).decode()})
        length = _LENGTHS.size + len(self.headers) + len(payload) + 2 * _CHECKSUM
        return _with_checksum(_with_checksum(_LENGTHS.pack(length, len(self.headers))) + self.headers + payload)


def read_frames(body: bytes) -> Iterator[Frame]:
    start = 0
    while (headers_start := start + _LENGTHS.size + _CHECKSUM) <= len(body):
        length, headers_length = _LENGTHS.unpack_from(body, start)
        headers_end = headers_start + headers_length
        headers = body[headers_start:headers_end]
        event = parse(body[headers_end : start + length - _CHECKSUM])
        if event is None:
            return
        is_envelope = isinstance(event, dict) and isinstance(event.get("bytes"), str)
        yield Frame(headers, parse(b64decode(event["bytes"])), event) if is_envelope else Frame(headers, event, None)
        start += length


def parse(text: str | bytes) -> Any:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(text)


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CHECKSUM)
