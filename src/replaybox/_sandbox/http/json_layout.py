"""Keep a JSON body as a value that can be read and edited, yet give back the bytes that the server sent.

The layout holds what the value does not: white space, escapes and how numbers were spelled. It never holds a string
of the body, so it cannot hold a secret.
"""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec

Layout = dict[str, Any]

_SCALAR = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[-+.\w]+')
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_INDENT = re.compile(rb"[\[{]\n( +)")
_ESCAPES = {"/": rb"\/", "<": rb"\u003c", ">": rb"\u003e", "&": rb"\u0026", "'": rb"\u0027"}
_encode = msgspec.json.Encoder().encode


def layout_of(body: bytes, value: Any) -> Layout:
    """What `write` needs to turn `value` back into `body`. Empty for compact JSON."""
    compact = _encode(value)
    if compact == body:
        return {}
    layout: Layout = {}
    if body.isascii() and not compact.isascii():
        layout["ascii"] = True
    if b"\\" in body and (
        escaped := "".join(
            plain for plain, escape in _ESCAPES.items() if 0 < body.count(escape) == compact.count(plain.encode())
        )
    ):
        layout["escaped"] = escaped
    usual = dict(layout)
    if end := body[len(body.rstrip()) :]:
        usual["end"] = end.decode()
    indented = _INDENT.match(body)
    for candidate in ({**usual, "indent": len(indented[1]) if indented else 0}, usual):
        if _lay_out(compact, candidate) == body:
            return candidate
    return {**layout, "skeleton": _SCALAR.sub(_bone, body).decode()}


def write(value: Any, layout: Layout | None) -> bytes:
    return _lay_out(_encode(value), layout) if layout else _encode(value)


def _bone(scalar: re.Match[bytes]) -> bytes:
    text = scalar[0]
    is_number = text[:1] in b"-0123456789"
    return text if is_number and _encode(msgspec.json.decode(text)) != text else b"_"


def _lay_out(text: bytes, layout: Layout) -> bytes:
    if "indent" in layout:
        text = msgspec.json.format(text, indent=layout["indent"])
    elif "skeleton" in layout:
        text = _flesh_out(layout["skeleton"].encode(), text)
    if "ascii" in layout:
        text = _NON_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text.decode()).encode()
    for plain in layout.get("escaped", ""):
        text = text.replace(plain.encode(), _ESCAPES[plain])
    return text + layout["end"].encode() if "end" in layout else text


def _flesh_out(skeleton: bytes, compact: bytes) -> bytes:
    if b"".join(_SCALAR.sub(b"_", skeleton).split()) != _SCALAR.sub(b"_", compact):
        return compact  # The value has been edited into another shape.
    scalars = iter(_SCALAR.findall(compact))

    def fill(bone: re.Match[bytes]) -> bytes:
        scalar: bytes = next(scalars)
        return bone[0] if bone[0] != b"_" and _encode(msgspec.json.decode(bone[0])) == scalar else scalar

    return _SCALAR.sub(fill, skeleton)
