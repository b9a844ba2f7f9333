"""Find where two values differ."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import zip_longest
from typing import Any, Final

Path = tuple[Any, ...]


class _Missing:
    """Stands for a field or an item that one side lacks."""

    def __repr__(self) -> str:
        return "(absent)"

    def __bool__(self) -> bool:
        return False


MISSING: Final = _Missing()


def differences(before: Any, after: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """Each innermost `(path, before, after)` that differs. `True` is not `1`, and NaN is NaN."""
    if type(before) is type(after) and (parts := fields_of(before)) is not None:
        before, after = parts, fields_of(after)
    # Equality takes True for 1, which a repr does not. Both together cost far less than a walk.
    if type(before) in (dict, list) and before == after and repr(before) == repr(after):
        return
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in {**before, **after}:
            yield from differences(before.get(key, MISSING), after.get(key, MISSING), (*path, key))
    elif isinstance(before, list) and isinstance(after, list):
        for position, pair in enumerate(zip_longest(before, after, fillvalue=MISSING)):
            yield from differences(*pair, (*path, position))
    elif isinstance(before, bool) != isinstance(after, bool) or (
        before != after and (before == before or after == after)
    ):
        yield path, before, after


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or a pydantic model."""
    kind = type(value)
    if kind.__module__ == "builtins":
        return None
    if is_dataclass(kind):
        return {field.name: getattr(value, field.name, MISSING) for field in fields(kind)}
    return dict(value) if hasattr(kind, "__pydantic_fields__") else None
