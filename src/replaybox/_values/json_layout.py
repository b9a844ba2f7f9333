"""Keep a JSON body as a value that can be read and edited, yet give back the bytes that the server sent.

The layout holds what the value does not: white space, escapes and how numbers were spelled. It never holds a string
of the body, so it cannot hold a secret. A `Style` is the short form for text that Python's `json` module wrote.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

type Layout = dict[str, Any]

_SCALAR = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[-+.\w]+')
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_INDENT = re.compile(rb"[\[{]\n( +)")
_ESCAPE = re.compile(rb"\\u([0-9a-fA-F]{4})|\\.")
# What PHP, Go, Gson and .NET escape although they need not: the usual spelling, and theirs.
_SPELLINGS = {"/": (b"/", rb"\/"), '"': (rb"\"", rb"\u0022")} | {
    plain: (plain.encode(), rb"\u%04x" % ord(plain)) for plain in "<>&'=+`"
}
_RESPELLABLE = re.compile(rb"\\.|[/<>&'=`]|(?<!\d[eE])\+")
_encode = msgspec.json.Encoder().encode
_SPACINGS: dict[str, dict[str, Any]] = {
    "spaced": {},
    "compact": {"separators": (",", ":")},
    "indent2": {"indent": 2},
    "indent4": {"indent": 4},
}


class Style(NamedTuple):
    """One way to call `json.dumps`. It spells floats and NaN unlike `write`, so no `Layout` can take its place."""

    spacing: str
    ascii: bool = True
    end: str = ""

    def write(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=self.ascii, **_SPACINGS[self.spacing]) + self.end


def named_styles(suffixes: Mapping[str, Mapping[str, Any]]) -> dict[str, Style]:
    """Every spacing with each suffix's options, by the name that a cassette stores."""
    return {name + suffix: Style(name, **options) for suffix, options in suffixes.items() for name in _SPACINGS}


# The names under "$style".
STYLES = named_styles(
    {"": {}, " newline": {"end": "\n"}, " unicode": {"ascii": False}, " unicode newline": {"ascii": False, "end": "\n"}}
)


def style_of(text: str, value: Any, styles: Mapping[str, Style] = STYLES) -> str | None:
    """The name of the first style that writes `value` as exactly this text."""
    for name, style in styles.items():
        could_fit = text.endswith("\n") == bool(style.end) and (text.isascii() or not style.ascii)
        if could_fit and style.write(value) == text:
            return name
    return None


def layout_of(body: bytes, value: Any) -> Layout:
    """What `write` needs to turn `value` back into `body`. Empty for compact JSON."""
    compact = _encode(value)
    if compact == body:
        return {}
    layout: Layout = {}
    if body.isascii() and not compact.isascii():
        layout["ascii"] = True
    if b"\\" in body:
        if (lower := _with_hex(body, bytes.lower)) != body:
            layout["upper"] = True
        theirs = Counter(escape[0] for escape in _ESCAPE.finditer(lower))
        ours = Counter(_RESPELLABLE.findall(compact))
        if escaped := "".join(plain for plain, (own, other) in _SPELLINGS.items() if 0 < theirs[other] == ours[own]):
            layout["escaped"] = escaped
    usual = dict(layout)
    if end := body[len(body.rstrip()) :]:
        usual["end"] = end.decode()
    indented = _INDENT.match(body)
    for candidate in ({**usual, "indent": len(indented[1]) if indented else 0}, usual):
        if _lay_out(compact, candidate) == body:
            return candidate
    return {**layout, "skeleton": _SCALAR.sub(_blank_out, body).decode()}


def write(value: Any, layout: Layout | None) -> bytes:
    return _lay_out(_encode(value), layout) if layout else _encode(value)


def _blank_out(scalar: re.Match[bytes]) -> bytes:
    """A blank in place of the scalar, unless it is a number that we would spell differently."""
    text = scalar[0]
    is_number = text[:1] in b"-0123456789"
    return text if is_number and _encode(msgspec.json.decode(text)) != text else b"_"


def _lay_out(text: bytes, layout: Layout) -> bytes:
    if "indent" in layout:
        text = msgspec.json.format(text, indent=layout["indent"])
    elif "skeleton" in layout:
        text = _fill_in(layout["skeleton"].encode(), text)
    if "ascii" in layout:
        text = _NON_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text.decode()).encode()
    if "escaped" in layout:
        spellings = dict(_SPELLINGS[plain] for plain in layout["escaped"])
        text = _RESPELLABLE.sub(lambda found: spellings.get(found[0], found[0]), text)
    if "upper" in layout:
        text = _with_hex(text, bytes.upper)
    return text + layout["end"].encode() if "end" in layout else text


def _with_hex(text: bytes, case: Callable[[bytes], bytes]) -> bytes:
    return _ESCAPE.sub(lambda escape: rb"\u" + case(escape[1]) if escape[1] else escape[0], text)


def _fill_in(skeleton: bytes, compact: bytes) -> bytes:
    """Put the scalars of `compact` into the skeleton, which is the original text with a blank for each."""
    if b"".join(_SCALAR.sub(b"_", skeleton).split()) != _SCALAR.sub(b"_", compact):
        return compact  # The value has been edited into another shape.
    scalars = iter(_SCALAR.findall(compact))

    def fill(blank: re.Match[bytes]) -> bytes:
        scalar: bytes = next(scalars)
        return blank[0] if blank[0] != b"_" and _encode(msgspec.json.decode(blank[0])) == scalar else scalar

    return _SCALAR.sub(fill, skeleton)
