"""Say how one JSON text differs from another, and make the second from the first.

Values are compared as text, and only those that differ are parsed, one level at a time. So the result is exact, down
to the order of keys and the spelling of numbers, and the parts that are equal cost next to nothing.
"""

from collections.abc import Iterable, Iterator
from typing import Any
lazy from difflib import SequenceMatcher

import msgspec
from msgspec import Raw

type Place = tuple[str | int, ...]

_DEEPEST = 40
_SMALLEST_OPENED = 64
"""A shorter value is replaced whole, since the path to its parts would be longer than they are."""
_MOST_ALIGNED = 20_000

_to_json = msgspec.json.Encoder().encode
_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


class Edit(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One of `set`, `add` and `remove` gives the keys and positions that lead to a value."""

    set: Place | None = None
    add: Place | None = None
    remove: Place | None = None
    value: Raw = Raw()
    before: str | None = None
    """The key in front of which a new one stands, unless it is the last."""


_parse_edits = msgspec.json.Decoder(list[Edit]).decode


def edits_between(old: bytes, new: bytes) -> bytes | None:
    """A JSON list of edits, or None if it would be more than half as long as `new`."""
    text = _to_json(list(_edits(old, new, ())))
    return text if len(text) * 2 <= len(new) else None


def edited(text: bytes, lists_of_edits: Iterable[bytes]) -> bytes:
    """Raises `ValueError` if an edit is malformed, or does not fit the text."""
    root: list[Any] = [Raw(text)]
    for edits in lists_of_edits:
        for edit in _parse_edits(edits):
            try:
                _apply(root, edit)
            except LookupError, TypeError:
                raise ValueError(f"there is no place for {_to_json(edit).decode()[:200]}") from None
    return _to_json(root[0])


def _edits(old: bytes, new: bytes, place: Place) -> Iterator[Edit]:
    if old == new:
        return
    can_open = len(new) >= _SMALLEST_OPENED and len(place) < _DEEPEST and old[:1] == new[:1]
    if can_open and new[:1] == b"{":
        yield from _edits_of_object(old, new, place)
    elif can_open and new[:1] == b"[":
        yield from _edits_of_list(old, new, place)
    else:
        yield Edit(set=place, value=Raw(new))


def _edits_of_object(old_text: bytes, new_text: bytes, place: Place) -> Iterator[Edit]:
    if (tail := _appended(old_text, new_text)) is not None:
        yield from (Edit(add=(*place, key), value=value) for key, value in _fields(tail).items())
        return
    old, new = _fields(old_text), _fields(new_text)
    following: dict[str, str | None] = {}
    if list(old) != list(new):
        kept = [key for key in new if key in old]
        if kept != [key for key in old if key in new]:
            yield Edit(set=place, value=Raw(new_text))
            return
        yield from (Edit(remove=(*place, key)) for key in old if key not in new)
        later = None
        for key in reversed(new):
            following[key], later = later, key if key in old else later
    for key, value in new.items():
        if key not in old:
            yield Edit(add=(*place, key), value=value, before=following[key])
        elif value != old[key]:
            yield from _edits(bytes(old[key]), bytes(value), (*place, key))


def _edits_of_list(old_text: bytes, new_text: bytes, place: Place) -> Iterator[Edit]:
    if (tail := _appended(old_text, new_text)) is not None:
        yield from (Edit(add=(*place, "end"), value=value) for value in _items(tail))
        return
    old, new = _items(old_text), _items(new_text)
    for at, before, after in _stretches(old, new):
        for offset, (first, second) in enumerate(zip(before, after, strict=False)):
            if first != second:
                yield from _edits(bytes(first), bytes(second), (*place, at + offset))
        yield from (Edit(remove=(*place, at + len(after))) for _ in before[len(after) :])
        yield from (Edit(add=(*place, at + n), value=after[n]) for n in range(len(before), len(after)))


def _stretches(old: list[Raw], new: list[Raw]) -> Iterator[tuple[int, list[Raw], list[Raw]]]:
    """Each stretch that differs: where it starts in `new`, and its items on both sides."""
    start = _equal_at_start(old, new)
    end = _equal_at_start(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    is_aligned = len(old) == len(new) and sum(map(Raw.__ne__, old, new, strict=True)) * 2 <= len(new)
    if is_aligned or not 1 < min(len(old), len(new)) <= _MOST_ALIGNED:
        yield start, old, new
        return
    matcher = SequenceMatcher(None, list(map(bytes, old)), list(map(bytes, new)))
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if kind != "equal":
            yield start + new_start, old[old_start:old_end], new[new_start:new_end]


def _equal_at_start(old: list[Raw], new: list[Raw]) -> int:
    return [*map(Raw.__eq__, old, new, strict=False), False].index(False)


def _appended(old: bytes, new: bytes) -> bytes | None:
    """The items that a list or an object has gained at its end, if that is all. This is how most states grow."""
    is_longer = new[len(old) - 1 : len(old)] == b"," and new.startswith(memoryview(old)[:-1])
    return new[:1] + new[len(old) :] if is_longer else None


def _apply(root: list[Any], edit: Edit) -> None:
    (place,) = (each for each in (edit.set, edit.add, edit.remove) if each is not None)
    if bool(edit.value) == (edit.remove is not None):
        raise TypeError
    holder: Any = root
    key: str | int = 0
    for step in place:
        if type(value := holder[key]) is Raw:
            value = holder[key] = _fields(value) if memoryview(value)[0] == ord("{") else _items(value)
        holder, key = value, step
    if edit.add is None:
        holder[key]  # Only what is there can be set or removed.
    if not place and edit.set is None:
        raise TypeError
    if edit.remove is not None:
        del holder[key]
    elif edit.set is not None:
        holder[key] = edit.value
    elif type(holder) is list:
        at = len(holder) if key == "end" else range(len(holder) + 1)[key]  # type: ignore[index]
        holder.insert(at, edit.value)
    else:
        keys = list(holder) if edit.before is not None else []
        moved = {each: holder.pop(each) for each in keys[keys.index(edit.before) :]} if keys else {}
        holder.update({key: edit.value}, **moved)
