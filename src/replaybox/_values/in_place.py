"""Make in a caller's own objects the change that a tool once made in equal ones."""

from collections import deque
from typing import Any

from replaybox._values.diff import MISSING, differences, fields_of


def repeat_change(target: Any, before: Any, after: Any) -> bool:
    """Change in `target` what differs from `before` to `after`. False if it can only be replaced.

    What did not change is left alone, since the stored copies have placeholders where `target` has secrets.
    """
    if _is_same(before, after) or _is_same(target, after):
        return True
    if not (isinstance(target, type(after)) and type(before) is type(after)):
        return False
    if isinstance(target, dict):
        for key in before.keys() - after.keys():
            target.pop(key, None)
        for key, value in after.items():
            if not repeat_change(target.get(key, MISSING), before.get(key, MISSING), value):
                target[key] = value
    elif isinstance(target, list):
        kept = [
            mine if repeat_change(mine, old, new) else new for mine, old, new in _rows_in_place(target, before, after)
        ]
        target[:] = kept + after[len(kept) :]
    elif isinstance(target, tuple):
        return len(target) == len(after) and all(map(repeat_change, target, before, after, strict=False))
    elif isinstance(target, set | deque | bytearray):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(after)
    elif hasattr(target, "__array_interface__") and target.shape == after.shape != ():
        target[...] = after
    elif (fields := _attributes(after)) is not None and not _is_immutable(target):
        for name, value in fields.items():
            if not repeat_change(getattr(target, name, MISSING), getattr(before, name, MISSING), value):
                object.__setattr__(target, name, value)
    else:
        return False
    return True


def _rows_in_place(target: list[Any], before: list[Any], after: list[Any]) -> list[tuple[Any, Any, Any]]:
    """The items to change where they stand. None if any has moved: the caller may hold it, and it has not changed."""
    rows = list(zip(target, before, after, strict=False))
    has_moved = len(after) < len(before) or any(not _is_same(old, new) and new in before for _, old, new in rows)
    return [] if has_moved else rows


def _is_same(first: Any, second: Any) -> bool:
    try:
        return type(first) is type(second) and not any(differences(first, second))
    except ValueError:  # Arrays do not compare to one truth value.
        return False


def _attributes(value: Any) -> dict[str, Any] | None:
    fields = fields_of(value)
    if fields is None and hasattr(value, "__struct_fields__"):
        return {name: getattr(value, name) for name in value.__struct_fields__}
    if fields is None and hasattr(value, "__attrs_attrs__"):
        return {each.name: getattr(value, each.name) for each in value.__attrs_attrs__}
    return fields if fields is not None else getattr(value, "__dict__", None)


def _is_immutable(value: Any) -> bool:
    """Values that hash by their content, such as an enum's members, may be shared and are never changed in place."""
    hashing: object = type(value).__hash__
    return hashing not in (None, object.__hash__)
