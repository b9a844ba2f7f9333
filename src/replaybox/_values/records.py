"""Objects with declared fields: pydantic models, dataclasses, attrs classes, msgspec structs and named tuples."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import cached_property, partial
from types import MemberDescriptorType
from typing import Any

import msgspec

from replaybox._errors import SandboxError, how_to
from replaybox._values import classes
from replaybox._values.forms import ATOMS, Fields, Form, Json, Writer

# For each field in order, what makes its default; None if it has no default that is sure to be the same each time.
type Defaults = dict[str, Callable[[], Any] | None]
_EMPTY_FACTORIES = (list, dict, set, tuple, frozenset, frozendict, str)


def model_form(cls: Any) -> Form:
    undefined = sys.modules["pydantic_core"].PydanticUndefined
    declared = cls.__pydantic_fields__
    defaults = {name: _default(field.default, field.default_factory, undefined) for name, field in declared.items()}
    names = list(defaults)
    allows_extra = cls.model_config.get("extra") == "allow"
    private_defaults = {
        name: make
        for name, attribute in cls.__private_attributes__.items()
        if (make := _default(attribute.default, attribute.default_factory, undefined))
    }
    origin, parameters = (cls.__pydantic_generic_metadata__[key] for key in ("origin", "args"))
    generic = [origin, *parameters] if origin and all(map(_is_parameter, parameters)) else []

    def take_apart(model: Any, out: Writer) -> Fields:
        state = model.__dict__
        fields = {name: state[name] for name in names if name in state} | (model.__pydantic_extra__ or {})
        data = out.fields(fields)
        if unset := [name for name in fields if name not in model.__pydantic_fields_set__]:
            data["$unset"] = unset
        if model.__pydantic_private__:
            data["$private"] = out.loosely(model.__pydantic_private__)
        if generic:
            data["$generic"] = [{"$class": classes.name_of(part)} for part in generic]
        return data | _notes(model, names, fields, out)

    def build(fields: Fields, tags: Fields) -> Any:
        given = set(fields) - set(tags.get("$unset", ()))
        extra = {name: fields.pop(name) for name in list(fields) if name not in defaults} if allows_extra else None
        fields = _fit(cls, defaults, fields, tags)
        private = {name: make() for name, make in private_defaults.items()} | tags.get("$private", {})
        model = object.__new__(cls)
        # This is the state that pydantic's own unpickling sets. Plain `setattr` would refuse a frozen model.
        object.__setattr__(model, "__dict__", fields | tags.get("$attributes", {}))
        object.__setattr__(model, "__pydantic_fields_set__", given & {*fields, *(extra or ())})
        object.__setattr__(model, "__pydantic_extra__", extra)
        object.__setattr__(model, "__pydantic_private__", private if cls.__private_attributes__ else None)
        return model

    return Form(take_apart, build)


def parametrise(parts: Json) -> type:
    """A generic model such as Page[Order], which exists only once some code has spelled it out."""
    found: list[Any] = [classes.find(part["$class"]) for part in parts]
    if not classes.inherits(found[0], "pydantic.main", "BaseModel") or not all(map(_is_parameter, found)):
        raise TypeError("only a pydantic model takes parameters")
    cls: type = found[0][tuple(found[1:])]
    return cls


def _is_parameter(cls: object) -> bool:
    return cls in ATOMS or (isinstance(cls, type) and classes.inherits(cls, "pydantic.main", "BaseModel"))


def dataclass_form(cls: Any) -> Form:
    fields = dataclasses.fields(cls)
    return _plain_form(cls, {f.name: _default(f.default, f.default_factory, dataclasses.MISSING) for f in fields})


def attrs_form(cls: Any) -> Form:
    nothing = sys.modules["attr"].NOTHING
    return _plain_form(cls, {field.name: _default_or_factory(field.default, nothing) for field in cls.__attrs_attrs__})


def struct_form(cls: Any) -> Form:
    # `msgspec.structs.fields` would evaluate the annotations, which may name something that is not defined.
    defaults: Defaults = dict.fromkeys(cls.__struct_fields__)
    for name, default in zip(reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__), strict=False):
        defaults[name] = _default_or_factory(default, msgspec.NODEFAULT)
    # msgspec offers no way to make a struct without calling its class.
    return Form(
        lambda value, out: out.fields(msgspec.structs.asdict(value)),
        lambda fields, tags: cls(**_fit(cls, defaults, fields, tags)),
    )


def named_tuple_form(cls: Any) -> Form:
    known = getattr(cls, "_field_defaults", {})
    defaults: Defaults = {name: partial(deepcopy, known[name]) if name in known else None for name in cls._fields}
    return Form(
        lambda value, out: out.fields(dict(zip(cls._fields, value, strict=True))),
        lambda fields, tags: tuple.__new__(cls, _fit(cls, defaults, fields, tags).values()),
    )


def slots_of(cls: type) -> dict[str, Any]:
    """The attributes that live outside `__dict__`: `__slots__`, and members of built-in classes such as `errno`."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).copy().items()
        if type(member) is MemberDescriptorType and not name.startswith("__")
    }


def set_attributes(target: object, attributes: Mapping[str, object], slots: Mapping[str, Any]) -> None:
    """Set state directly: `setattr` would run a property or refuse a frozen class."""
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(target, value)
        else:
            vars(target)[name] = value


def other_attributes(value: object, declared: Iterable[str], out: Writer) -> Fields:
    """Attributes beyond the declared fields, such as those that `__post_init__` adds. Caches are left out."""
    state = getattr(value, "__dict__", {})
    others = {
        name: state[name]
        for name in sorted(state.keys() - declared)
        if not name.startswith("__") and not isinstance(getattr(type(value), name, None), cached_property)
    }
    return {"$attributes": out.loosely(others)} if others else {}


def _plain_form(cls: type, defaults: Defaults) -> Form:
    names = list(defaults)
    slots = slots_of(cls)

    def take_apart(value: object, out: Writer) -> Fields:
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return out.fields(fields) | _notes(value, names, fields, out)

    def build(fields: Fields, tags: Fields) -> Any:
        value: object = object.__new__(cls)
        set_attributes(value, _fit(cls, defaults, fields, tags) | tags.get("$attributes", {}), slots)
        return value

    return Form(take_apart, build)


def _notes(value: object, names: list[str], fields: Fields, out: Writer) -> Fields:
    notes = other_attributes(value, names, out)
    # A field that never got a value must not be taken for one that the class gained later.
    if absent := [name for name in names if name not in fields]:
        notes["$absent"] = absent
    return notes


def _default(value: object, factory: Any, absent: object) -> Callable[[], Any] | None:
    if value is not absent:
        return partial(deepcopy, value)
    return factory if factory in _EMPTY_FACTORIES else None


def _default_or_factory(default: object, absent: object) -> Callable[[], Any] | None:
    """attrs and msgspec keep a factory in the default's place, wrapped in an object."""
    factory = getattr(default, "factory", None)
    return _default(absent if factory else default, factory, absent)


def _fit(cls: type, defaults: Defaults, fields: Fields, tags: Fields) -> Fields:
    """The recorded fields, fitted to the class as it is today."""
    if list(fields) == list(defaults):
        return fields
    absent = tags.get("$absent", ())
    gained = [name for name in defaults if name not in fields and name not in absent]
    lost = [name for name in fields if name not in defaults]
    # One field gone and another new may be a renaming, and then the default would be a wrong answer.
    if unknown := [name for name in gained if lost or defaults[name] is None]:
        instead = f" (it has {', '.join(map(repr, lost))}, which the class does not)" if lost else ""
        raise SandboxError(
            f"{classes.name_of(cls)} has changed since it was recorded: the recording has no field "
            f"{', '.join(map(repr, unknown))}{instead}. Record again with "
            f"{how_to.get().record_again}, or add the field to the answer in "
            "the cassette."
        )
    return {
        name: make() if make and name in gained else fields[name]
        for name, make in defaults.items()
        if name in fields or name in gained
    }
