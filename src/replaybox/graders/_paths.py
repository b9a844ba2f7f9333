"""Point at a place in the state: `"orders.A100.status"`, or `["orders", "A100", "status"]`."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from replaybox._errors import SandboxError
from replaybox._values.diff import MISSING, Path, dotted, fields_of

Where = str | Sequence[Any]


def parse(where: Where) -> Path:
    if isinstance(where, str):
        return tuple(where.split(".")) if where else ()
    if not isinstance(where, list | tuple):
        raise SandboxError(f'A path into the state is text such as "orders.A100.status", or a list; not {where!r}.')
    return tuple(where)


def title(path: Path) -> str:
    return dotted(path) or "the state"


def entries(value: Any) -> Mapping[Any, Any] | None:
    """A mapping itself, or the fields of a model or a dataclass."""
    return value if isinstance(value, Mapping) else fields_of(value)


def child(parent: Any, key: Any) -> tuple[Any, Any]:
    """The key as `parent` spells it, and the value under it or MISSING. The text "0" also finds the number 0."""
    position = int(key) if isinstance(key, str) and key.removeprefix("-").isdecimal() else key
    if (held := entries(parent)) is not None:
        for spelling in (key, position):
            if spelling in held:
                return spelling, held[spelling]
    elif isinstance(parent, list | tuple):
        if isinstance(position, int) and -len(parent) <= position < len(parent):
            return position, parent[position]
        if key in getattr(parent, "_fields", ()):
            return key, getattr(parent, key)
    return key, MISSING


def find(value: Any, path: Path) -> Any:
    """What lies at `path`, or MISSING. A key may itself hold dots, as an email address does."""
    if not path:
        return value
    for length in range(1, len(path) + 1):
        _, inner = child(value, path[0] if length == 1 else dotted(path[:length]))
        if inner is not MISSING and (found := find(inner, path[length:])) is not MISSING:
            return found
    return MISSING


def beyond(pattern: Path, path: Path) -> Path | None:
    """What `pattern` names below `path`: nothing if it covers all of `path`, None if they part. `*` is a wildcard."""
    for key in path:
        if not pattern:
            break
        lengths = (str(key).count(".") + 1, 1)
        length = next((n for n in lengths if fnmatchcase(str(key), _only_stars(dotted(pattern[:n])))), None)
        if length is None:
            return None
        pattern = pattern[length:]
    return pattern


def _only_stars(pattern: str) -> str:
    return pattern.replace("[", "[[]").replace("?", "[?]")
