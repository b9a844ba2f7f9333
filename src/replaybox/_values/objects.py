"""Choose the form in which a class's instances are stored, or find that there is none."""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from enum import Enum, Flag
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import msgspec

from replaybox._errors import SandboxError, how_to
from replaybox._values import classes, exceptions, http, records
from replaybox._values.classes import inherits
from replaybox._values.forms import ATOMS, Fields, Form, Refusal, Writer
lazy from replaybox._values.libraries.orm import orm_form

registrations: list[type] = []
_registered: dict[type, Form] = {}
_BUILT_IN = (str, int, float, bytes, tuple, frozenset, frozendict, list, set)
_FACTORIES = {factory.__name__: factory for factory in (*_BUILT_IN, dict, bool)}


def register_type[T](cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Teach cassettes a type, and its subclasses.

    `encode` turns an instance into any value that can already be stored, and `decode` turns that back. Register before
    recording and before replaying, for example at the top of the suite file.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise SandboxError("register_type takes a class and two functions: register_type(Money, str, Money.parse).")
    if cls in ATOMS or cls in (dict, list, object):
        raise SandboxError(f"register_type cannot change how {cls.__name__} is stored. Register a class of your own.")

    def build(_: Fields, tags: Fields) -> T:
        try:
            return decode(tags["$value"])
        except Exception as error:
            raise SandboxError(
                f"The `decode` registered for {cls.__name__} cannot read the recorded value ({error!r}). "
                f"If its stored form has changed, record again with {how_to.get().record_again}."
            ) from error

    _registered[cls] = Form(lambda value, out: {"$value": out.value(encode(value))}, build)
    registrations.append(cls)
    form_of.cache_clear()


def registered_base(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base in _registered), None)


@lru_cache(maxsize=1024)
def form_of(cls: type) -> Form | None:
    if cls in _registered:
        return _registered[cls]
    if form := http.form_of(cls):
        return form
    if issubclass(cls, BaseException):
        return exceptions.form_of(cls)
    if hasattr(cls, "__del__"):
        # It owns a resource, and its clean-up would act on whatever state a cassette gave it.
        return None
    return _declared_form(cls) or _library_form(cls) or _derived_form(cls)


def _declared_form(cls: type) -> Form | None:
    if issubclass(cls, Enum):
        return _enum_form(cls)
    if "_sa_class_manager" in vars(cls):  # A mapped class may also be a dataclass or a pydantic model.
        return orm_form(cls)
    if inherits(cls, "pydantic.main", "BaseModel"):
        return records.model_form(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return records.named_tuple_form(cls)
    if issubclass(cls, (dict, *_BUILT_IN)):
        return None
    if hasattr(cls, "__dataclass_fields__"):
        return records.dataclass_form(cls)
    if hasattr(cls, "__attrs_attrs__"):
        return records.attrs_form(cls)
    return records.struct_form(cls) if issubclass(cls, msgspec.Struct) else None


def _library_form(cls: Any) -> Form | None:
    if cls is SimpleNamespace or (cls.__module__, cls.__name__) == ("subprocess", "CompletedProcess"):
        return Form(lambda value, out: out.fields(vars(value)), lambda fields, _: _with_state(cls, fields))
    if inherits(cls, "pydantic.types", "_SecretBase"):
        return Form(
            lambda value, out: {"$secret": out.value(value.get_secret_value())},
            lambda _, tags: _with_state(cls, {"_secret_value": tags["$secret"]}),
        )
    is_pydantic_type = cls.__module__ in ("pydantic.networks", "pydantic_core._pydantic_core")
    if is_pydantic_type and cls.__name__.endswith(("Url", "Dsn")):
        return Form(lambda value, out: {"$value": out.value(str(value))}, lambda _, tags: cls(tags["$value"]))
    if cls.__module__ == "numpy" and (cls.__name__ == "ndarray" or inherits(cls, "numpy", "generic")):
        return Form(_take_array_apart, lambda _, tags: _build_array(tags))
    if cls.__module__ == "sqlite3" and cls.__name__ == "Row":
        return Form(_take_row_apart, lambda fields, _: _build_row(fields))
    return None


def _derived_form(cls: type) -> Form | None:
    """For subclasses of the built-in types, such as Counter or a str with methods of its own."""
    if issubclass(cls, dict):
        return _mapping_form(cls)
    base: Any = next((base for base in _BUILT_IN if issubclass(cls, base)), None)
    if base is None:
        return None

    def take_apart(value: Any, out: Writer) -> Fields:
        # str() would give whatever the subclass's __str__ says.
        plain = str.__str__(value) if base is str else base(value)
        return {"$value": out.value(plain)} | records.other_attributes(value, (), out)

    def build(_: Fields, tags: Fields) -> Any:
        if type(tags["$value"]) is not base:
            raise TypeError(f"a {cls.__name__} holds a {base.__name__}")
        value = classes.allocate(cls, tags["$value"])
        if base in (list, set):
            base.__init__(value, tags["$value"])
        records.set_attributes(value, tags.get("$attributes", {}), {})
        return value

    return Form(take_apart, build)


def _mapping_form(cls: type) -> Form:
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict

    def take_apart(mapping: Any, out: Writer) -> Fields:
        data = out.fields(dict(base.items(mapping)))
        if getattr(mapping, "__dict__", None) is mapping:
            return data | {"$attributes": "items"}
        if isinstance(mapping, defaultdict) and mapping.default_factory in _FACTORIES.values():
            data["$factory"] = mapping.default_factory.__name__  # type: ignore[union-attr]
        elif isinstance(mapping, defaultdict) and mapping.default_factory and out.may_read_streams:
            data["$default"] = out.value(mapping.default_factory())
            if out.value(mapping.default_factory()) != data["$default"]:
                raise Refusal("a defaultdict whose default differs each time", "Return dict(...) of it.")
        return data | records.other_attributes(mapping, (), out)

    def build(fields: dict[Any, Any], tags: Fields) -> Any:
        mapping = classes.allocate(cls)
        for key, item in fields.items():
            base.__setitem__(mapping, key, item)
        if isinstance(mapping, defaultdict):
            mapping.default_factory = _FACTORIES.get(tags.get("$factory", ""))
            if "$default" in tags:
                mapping.default_factory = partial(deepcopy, tags["$default"])
        if tags.get("$attributes") == "items":
            object.__setattr__(mapping, "__dict__", mapping)
        else:
            records.set_attributes(mapping, tags.get("$attributes", {}), {})
        return mapping

    return Form(take_apart, build)


def _enum_form(cls: type[Enum]) -> Form:
    members = dict(cls.__members__)

    def take_apart(member: Enum, out: Writer) -> Fields:
        data: Fields = {"$member": member._name_} if member._name_ in members else {}
        if type(member._value_) in ATOMS:
            data["$value"] = out.value(member._value_)
        return data

    def build(_: Fields, tags: Fields) -> Enum:
        if "$member" not in tags and issubclass(cls, Flag) and type(tags["$value"]) is int:
            return cls(tags["$value"])
        name = tags.get("$member")
        member = members.get(name) if name else cls._value2member_map_.get(tags["$value"])
        if member is None or tags.get("$value", member._value_) != member._value_:
            raise SandboxError(
                f"{classes.name_of(cls)} has no member {name} = {tags.get('$value')!r}, as it had when recorded. "
                f'Record again with {how_to.get().record_again}, or correct "$member" and "$value" in the cassette.'
            )
        return member

    return Form(take_apart, build)


def _with_state(cls: type, state: Fields) -> Any:
    value = classes.allocate(cls)
    vars(value).update(state)
    return value


def _take_array_apart(array: Any, out: Writer) -> Fields:
    if array.dtype.kind not in "biufcU" or array.nbytes > 50_000_000:
        raise Refusal(f"a numpy value of type {array.dtype} and size {array.size}", "Convert it, or return less.")
    shape = list(array.shape) if type(array).__name__ == "ndarray" else None
    # The width of text is left to numpy, so that a cassette cannot ask for a huge one.
    dtype = "str" if array.dtype.kind == "U" else array.dtype.name
    return {"$value": out.value(array.tolist()), "$dtype": dtype, "$shape": shape}


def _build_array(tags: Fields) -> Any:
    numpy = sys.modules["numpy"]
    array = numpy.array(tags["$value"], dtype=numpy.sctypeDict[tags["$dtype"]])
    return array[()] if tags["$shape"] is None else array.reshape(tags["$shape"])


def _take_row_apart(row: Any, out: Writer) -> Fields:
    columns = dict(zip(row.keys(), row, strict=True))
    if len(columns) != len(row):
        raise Refusal("a row with two columns of one name", "Name them apart with AS.")
    return out.fields(columns)


def _build_row(columns: Fields) -> Any:
    # A row takes its column names from a cursor, and only a query can give a cursor names.
    sqlite3 = sys.modules["sqlite3"]
    quoted = (name.replace('"', '""') for name in columns)
    with closing(sqlite3.connect(":memory:")) as connection:
        cursor = connection.execute("SELECT " + ", ".join(f'NULL AS "{name}"' for name in quoted))
        return sqlite3.Row(cursor, tuple(columns.values()))
