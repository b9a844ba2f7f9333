"""Decide when two encoded values are the same."""

import msgspec

from replaybox._values.classes import short_name
from replaybox._values.forms import INT_LIMIT, Json
from replaybox._values.scalars import PYDANTIC_ZONE, write_big_int

_sorted_json = msgspec.json.Encoder(order="sorted").encode
_ONE_SPELLING = frozenset({str, int, bool, type(None)})
_DOLLAR = ord("$")
_UNORDERED = ("$set", "$frozenset", "$dict")


def canonical(data: Json) -> bytes:
    """Bytes that are equal for equal arguments: 42 is 42.0 and order is nothing to a mapping, but True is not 1."""
    is_flat = type(data) is dict and _ONE_SPELLING.issuperset(map(type, data.values()))
    if is_flat and _DOLLAR not in (text := _sorted_json(data)):
        return text
    return _sorted_json(_normal(data))


def essence(data: Json) -> Json:
    """The data without what differs each time a backend gives the same answer: HTTP headers and request ids."""
    if type(data) is list:
        return [essence(item) for item in data]
    if type(data) is not dict:
        return data
    noise = ("$http", "$cause", "ResponseMetadata", "request_id") if "$args" in data else ("$http",)
    kept = {key: item for key, item in data.items() if key not in noise}
    if "$args" in data and type(kept.get("response")) is dict:
        kept["response"] = {key: item for key, item in kept["response"].items() if key not in noise}
    return {key: essence(item) for key, item in kept.items()}


def _normal(data: Json) -> Json:
    kind = type(data)
    if kind is dict:
        normal = {}
        for key, item in data.items():
            if type(item) not in _ONE_SPELLING:
                item = _normal(item)
            normal[key] = _normal_tag(key, item) if "$" in key else item
        return normal
    if kind is list or kind is tuple:
        return [item if type(item) in _ONE_SPELLING else _normal(item) for item in data]
    if kind is float and data.is_integer():
        return int(data) if -INT_LIMIT <= data < INT_LIMIT else write_big_int(int(data))
    return data


def _normal_tag(tag: str, content: Json) -> Json:
    if type(content) is list and tag in _UNORDERED:
        return sorted(content, key=_sorted_json)
    if type(content) is str:
        if tag in ("$class", "$sentinel"):
            return short_name(content)
        if tag == "$datetime":
            return content.removesuffix(PYDANTIC_ZONE)
        if tag == "$decimal" and "." in content and "E" not in content:
            return content.rstrip("0").removesuffix(".")
    return content
