"""Walk a value and write it as JSON data, within limits on depth and size."""

import re
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from math import isfinite
from types import MappingProxyType
from typing import Any

from replaybox._errors import SandboxError
from replaybox._values import classes, libraries, objects, scalars
from replaybox._values.canonical import canonical
from replaybox._values.diff import Rows
from replaybox._values.forms import INT_LIMIT, MAX_DEPTH, MAX_SIZE, Fields, Json, Refusal
from replaybox._values.read_only import ReadOnlyDict, ReadOnlyList

# Size is counted roughly as memory is, so that a small value that repeats itself endlessly is refused early too.
_CONTAINER_SIZE = 40
_ITEM_SIZE = 8
_SHORT = 10_000
_LONGEST_REPR = 2_000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SMALLER = "Return less at a time, or write it to a file and return the path."
_FLATTER = "Use ids in place of nested objects."


class Unstorable(SandboxError):
    """A value cannot be written to a cassette. `path` holds the keys and indexes that lead to the part at fault."""

    def __init__(self, problem: str, fix: str = "", path: tuple[object, ...] = ()) -> None:
        super().__init__(problem, fix, path)
        self.problem = problem
        self.fix = fix
        self.path = path

    def __str__(self) -> str:
        steps = ".".join(map(str, self.path[:8])) + ("..." if len(self.path) > 8 else "")
        return f"Cannot store {self.problem}{f' (at {steps})' if steps else ''}. {self.fix}"


class _TooLarge(Refusal):
    """The whole value is over the size limit, so describing one part would not help."""

    def __init__(self) -> None:
        super().__init__(f"a value larger than the limit of {MAX_SIZE // 1_000_000} MB", _SMALLER)


def encode(value: object) -> Json:
    """Fresh JSON data from which `decode` rebuilds the value. Raises `Unstorable`."""
    if type(value) is dict and len(value) < 100:
        # Most calls have a few plain arguments.
        for key, item in value.items():
            if type(key) is not str or "$" in key or not key.isascii():
                break
            if type(item) is str:
                if not item.isascii() or len(item) > _SHORT:
                    break
            elif not (type(item) is int and -INT_LIMIT <= item < INT_LIMIT) and not _is_simple(item):
                break
        else:
            return value.copy()
    try:
        return _Encoder(lenient=False).value(value)
    except Refusal as refusal:
        raise Unstorable(refusal.problem, refusal.fix, tuple(reversed(refusal.path))) from None


def describe(value: object) -> Json:
    """Like `encode`, but never raises and reads no stream: a part that cannot be stored becomes `{"$repr": text}`."""
    try:
        return _Encoder(lenient=True).value(value)
    except Refusal as refusal:
        return {"$repr": f"<{refusal.problem}>"}


def _is_simple(item: object) -> bool:
    return item is None or type(item) is bool or (type(item) is float and isfinite(item))


def _size_if_flat(container: Any) -> int:
    """What a list or a dict counts towards the limit, if it is its own encoded form. Otherwise 0."""
    size, is_dict = _CONTAINER_SIZE + _ITEM_SIZE * len(container), type(container) is dict
    for item in container.values() if is_dict else container:
        if type(item) is str and item.isascii():
            size += len(item)
        elif not (-INT_LIMIT <= item < INT_LIMIT if type(item) is int else _is_simple(item)):
            return 0
    for key in container if is_dict else ():
        if type(key) is not str or "$" in key or not key.isascii():
            return 0
        size += len(key)
    return size


class _Encoder:
    """The `Writer` of one value. It counts the size so far, and knows which containers it is inside."""

    __slots__ = ("_lenient", "_open", "_room", "may_read_streams")

    def __init__(self, *, lenient: bool) -> None:
        self._lenient = lenient
        self._open: set[int] = set()
        self._room = MAX_SIZE
        self.may_read_streams = not lenient

    def value(self, value: Any) -> Json:
        kind = type(value)
        if kind is str:
            self._room -= len(value)
            if self._room < 0:
                raise _TooLarge
            return value if value.isascii() else scalars.write_text(value)
        if kind is int:
            if -INT_LIMIT <= value < INT_LIMIT:
                return value
            self._spend(value.bit_length() // 4)
            return scalars.write_big_int(value)
        if kind is float:
            return value if isfinite(value) else {"$float": repr(value)}
        if value is None or kind is bool:
            return value
        try:
            return self._compound(value, kind)
        except _TooLarge:
            raise
        except Refusal:
            if not self._lenient:
                raise
        except Exception as error:
            if not self._lenient:
                raise _refusal_for(kind, error) from error
        text = _safe_repr(value)
        self._spend(len(text) + _CONTAINER_SIZE)
        return {"$repr": scalars.write_text(text)}

    def loosely(self, value: object) -> Json:
        lenient, self._lenient = self._lenient, True
        try:
            return self.value(value)
        finally:
            self._lenient = lenient

    def fields(self, fields: Mapping[Any, object]) -> Fields:
        self._spend(_CONTAINER_SIZE + _ITEM_SIZE * len(fields))
        key = None
        try:
            for key in fields:
                if type(key) is not str or not (key.isascii() or scalars.write_text(key) is key):
                    break
                self._room -= len(key)
            else:
                data = {}
                for key, item in fields.items():
                    data[f"${key}" if key[:1] == "$" else key] = self.value(item)
                return data
            pairs = []
            for key, item in fields.items():
                pairs.append([self.value(key), self.value(item)])
            return {"$dict": pairs}
        except Refusal as refusal:
            refusal.path.append(key)
            raise

    def items(self, items: Collection[object]) -> list[Json]:
        self._spend(_CONTAINER_SIZE + _ITEM_SIZE * len(items))
        data: list[Json] = []
        try:
            for item in items:
                data.append(self.value(item))
        except Refusal as refusal:
            refusal.path.append(len(data))
            raise
        return data

    def _compound(self, value: Any, kind: type) -> Json:
        # Most containers hold only plain values, and so cannot hold themselves.
        if (kind is dict or kind is list) and len(self._open) < MAX_DEPTH and (size := _size_if_flat(value)):
            self._spend(size)
            return value.copy()
        identity = id(value)
        if identity in self._open:
            raise Refusal(f"a {kind.__name__} that contains itself", _FLATTER)
        if len(self._open) >= MAX_DEPTH:
            raise Refusal(f"a value nested deeper than the limit of {MAX_DEPTH} levels", _FLATTER)
        self._open.add(identity)
        try:
            if kind is dict:
                return self.fields(value)
            if kind is list or kind is Rows:
                return self.items(value)
            if kind is bytes or kind is bytearray:
                self._spend(len(value))
            return _writer_for(kind, len(objects.registrations))(value, self)
        finally:
            self._open.remove(identity)

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise _TooLarge


type _Write = Callable[[Any, _Encoder], Json]
_CONTAINERS: dict[type, _Write] = {
    ReadOnlyDict: lambda value, out: out.fields(value),
    ReadOnlyList: lambda value, out: out.items(value),
    tuple: lambda value, out: {"$tuple": out.items(value)},
    set: lambda value, out: {"$set": sorted(out.items(value), key=canonical)},
    frozenset: lambda value, out: {"$frozenset": sorted(out.items(value), key=canonical)},
    frozendict: lambda value, out: {"$frozendict": out.fields(value)},
    sentinel: lambda value, _: {"$sentinel": _sentinel_name(value)},
    deque: lambda value, out: {"$deque": [out.items(value), value.maxlen]},
    range: lambda value, out: {"$range": out.items((value.start, value.stop, value.step))},
    type({}.keys()): lambda value, out: {"$keys": out.items(value)},
    type({}.values()): lambda value, out: {"$values": out.items(value)},
    type({}.items()): lambda value, out: {"$items": out.items([list(pair) for pair in value])},
    memoryview: lambda value, out: {"$memoryview": [out.value(value.tobytes()), value.format, list(value.shape)]},
    MappingProxyType: lambda value, out: {"$mappingproxy": out.fields(value)},
}


@lru_cache(maxsize=1024)
def _writer_for(kind: type, _registrations: int) -> _Write:
    """`_registrations` is unused here: it is part of the cache's key, so that `register_type` outdates the cache."""
    registered = objects.registered_base(kind)
    if registered is None:
        if kind in _CONTAINERS:
            return _CONTAINERS[kind]
        if scalar := scalars.WRITERS.get(f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"):
            return lambda value, _: scalar(value)
        if of_library := libraries.writer_for(kind):
            return of_library
    cls = registered or kind
    form = objects.form_of(cls)
    if form is None:
        raise Refusal(
            f"a value of type {kind.__module__}.{kind.__qualname__}",
            "Use plain data, a dataclass or a pydantic model, or teach replaybox the type with "
            f"register_type({kind.__name__}, encode=..., decode=...).",
        )
    name = classes.name_of(cls)

    def write(value: object, out: _Encoder) -> Json:
        classes.remember(name, cls)
        return {"$class": name, **form.take_apart(value, out)}

    return write


def _sentinel_name(value: sentinel) -> str:
    """A sentinel is only its identity, so it is stored by a name that leads back to it."""
    name = classes.name_of(value)
    with suppress(SandboxError):
        if classes.find_sentinel(name) is value:
            return name
    raise Refusal(f"the sentinel {value!r}", f"Assign it to the name {value.__name__} at the top level of its module.")


def _refusal_for(kind: type, error: Exception) -> Refusal:
    if isinstance(error, RecursionError):
        return Refusal("a value nested deeper than Python's stack allows", _FLATTER)
    return Refusal(
        f"a {kind.__qualname__}, since reading it raised {_safe_repr(error)}",
        "Use plain data, or give register_type an `encode` that works for it.",
    )


def _safe_repr(value: object) -> str:
    # The repr of a container that was refused could be endless, and an address would differ from run to run.
    if not isinstance(value, dict | list | tuple | set | frozenset | frozendict | deque):
        with suppress(Exception):
            return _ADDRESS.sub("", repr(value)[:_LONGEST_REPR])
    return f"<{type(value).__qualname__}>"
