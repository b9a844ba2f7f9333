"""Turn bodies and queries into plain JSON fields, and back.

A body becomes one of the fields `json`, `form`, `text` and `base64`.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec

from replaybox._values import json_layout

type Fields = dict[str, Any]

BODY_FIELDS = ("json", "form", "text", "base64")
FORM = "application/x-www-form-urlencoded"
BOUNDARY = "replaybox-boundary-5f0c2a91"
"""Stands in for the random boundary of a multipart body."""

_BOUNDARY = re.compile(r';\s*boundary="?([^";]+)"?', re.IGNORECASE)
_STARTS_LIKE_JSON = re.compile(rb"\s*[\[{]")
_PART_HEAD = re.compile(r'\r\ncontent-disposition: form-data; name="([^"]*)"(?:; filename="([^"]*)")?', re.IGNORECASE)
_PART_TYPE = re.compile(r"\r\ncontent-type: ([^\r]*)", re.IGNORECASE)
_decode_json = msgspec.json.Decoder().decode


def _exact_float(text: str) -> float:
    if Decimal(text) != Decimal(repr(number := float(text))):
        raise ValueError("a float would round it, and two requests would become one")
    return number


_decode_json_exactly = msgspec.json.Decoder(float_hook=_exact_float).decode


def gather(pairs: Iterable[tuple[str, Any]]) -> Fields:
    """A mapping in which a repeated name has the list of its values."""
    fields: Fields = {}
    for name, value in pairs:
        if name not in fields:
            fields[name] = value
        elif isinstance(fields[name], list):
            fields[name].append(value)
        else:
            fields[name] = [fields[name], value]
    return fields


def spread(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        for each in value if isinstance(value, list) else (value,):
            yield name, each


def read_query(text: str) -> Fields:
    return gather(parse_qsl(text, keep_blank_values=True, errors="backslashreplace"))


def write_query(fields: Mapping[str, Any]) -> str:
    return urlencode(list(spread(fields)))


def read_body(body: bytes, decode_json: Callable[[bytes], Any] = _decode_json) -> Fields:
    """Judged by content, not by Content-Type, which is often absent or wrong."""
    if _STARTS_LIKE_JSON.match(body):
        try:
            return {"json": decode_json(body)}
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            pass
    return read_bytes(body) if body else {}


def read_bytes(body: bytes) -> Fields:
    if b"\0" not in body:
        try:
            return {"text": body.decode()}
        except UnicodeDecodeError:
            pass
    return {"base64": b64encode(body).decode()}


def read_request_body(body: bytes, content_type: str) -> tuple[Fields, str]:
    """The body's field, and its Content-Type without what varies from one sending to the next."""
    if boundary := _BOUNDARY.search(content_type):
        content_type = content_type.replace(boundary[0], f"; boundary={BOUNDARY}")
        delimiter = f"--{boundary[1]}".encode("latin-1")
        if content_type.startswith("multipart/form-data") and (form := _read_multipart(body, delimiter)):
            return {"form": form}, "multipart/form-data"
        body = body.replace(delimiter, f"--{BOUNDARY}".encode())
    fields = read_body(body, _decode_json_exactly)
    plain_type = content_type.lower().replace(" ", "").removesuffix(";charset=utf-8")
    if plain_type == FORM and "=" in fields.get("text", ""):
        return {"form": read_query(fields["text"])}, ""
    return fields, "" if plain_type == "application/json" and "json" in fields else content_type


def _read_multipart(body: bytes, delimiter: bytes) -> Fields | None:
    pairs: list[tuple[str, Any]] = []
    for part in (b"\r\n" + body).split(b"\r\n" + delimiter)[1:-1]:
        raw_head, _, content = part.partition(b"\r\n\r\n")
        head = raw_head.decode(errors="backslashreplace")
        disposition = _PART_HEAD.search(head)
        if disposition is None:
            return None
        value = read_bytes(content)
        if disposition[2] is None and "text" in value:
            pairs.append((disposition[1], value["text"]))
            continue
        content_type = _PART_TYPE.search(head)
        pairs.append((disposition[1], {"filename": disposition[2], "type": content_type and content_type[1], **value}))
    return gather(pairs)


def write_body(fields: Mapping[str, Any]) -> bytes:
    layout = fields.get("layout")
    if "json" in fields:
        return json_layout.write(fields["json"], layout)
    if "text" in fields:
        return str(fields["text"]).encode(layout.get("charset", "utf-8") if layout else "utf-8", "replace")
    return b64decode(fields.get("base64", ""))


def write_request_body(fields: Mapping[str, Any], content_type: str) -> tuple[bytes, str]:
    """Undo `read_request_body`."""
    if "form" not in fields:
        return write_body(fields), content_type or ("application/json" if "json" in fields else "")
    if not content_type:
        return write_query(fields["form"]).encode(), FORM
    parts = []
    for name, value in spread(fields["form"]):
        part = value if isinstance(value, dict) else {"text": value}
        head = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="{name}"'
        if part.get("filename") is not None:
            head += f'; filename="{part["filename"]}"'
        if part.get("type"):
            head += f"\r\nContent-Type: {part['type']}"
        parts.append(b"%b\r\n\r\n%b\r\n" % (head.encode(), write_body(part)))
    return b"".join(parts) + f"--{BOUNDARY}--\r\n".encode(), f"{content_type}; boundary={BOUNDARY}"
