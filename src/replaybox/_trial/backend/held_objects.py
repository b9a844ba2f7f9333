"""Tell the backend's own objects among a call's arguments, and notice when `setup` has replaced one of them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

_ATOMS = (str, bytes, int, float, type(None), type)
_MOST_OBJECTS = 300
_MOST_PARTS = 50


def is_changeable(value: object) -> bool:
    return not isinstance(value, _ATOMS)


def held_by(hooks: Iterable[object], breadth: int = 1) -> dict[int, object]:
    """By `id`, the objects that are nearest to `setup` and `snapshot`: what they name, and what that holds."""
    queue = [hook for hook in hooks if hook is not None]
    found = {id(each): each for each in queue}
    for holder in queue:
        # Another trial may be changing it meanwhile.
        with suppress(RuntimeError, ValueError):
            for part in islice(_parts(holder), _MOST_PARTS * breadth):
                if is_changeable(part) and id(part) not in found and not isinstance(part, ModuleType):
                    found[id(part)] = part
                    queue.append(part)
        if len(found) > _MOST_OBJECTS * breadth:
            break
    return found


def _parts(holder: Any) -> Iterator[object]:
    if isinstance(holder, FunctionType):
        names = holder.__code__.co_names
        named = [holder.__globals__.get(name) for name in names]
        named += (cell.cell_contents for cell in holder.__closure__ or ())
        yield from named
        yield from (vars(each).get(name) for each in named if isinstance(each, ModuleType) for name in names)
    elif isinstance(holder, MethodType):
        yield from (holder.__self__, holder.__func__)
    elif isinstance(holder, partial):
        yield from (holder.func, *holder.args)
    elif type(holder) in (list, tuple):
        yield from holder
    elif isinstance(holder, dict):
        yield from dict.values(holder)
    elif type(holder).__dictoffset__:
        with suppress(TypeError):  # A class in C may have the slot, and not show it.
            yield from vars(holder).values()
