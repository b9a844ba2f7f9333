"""Objects with declared fields: pydantic models, dataclasses, attrs classes, msgspec structs and named tuples."""

import sys
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import cached_property, partial
from types import MemberDescriptorType
from typing import Any

import msgspec

from replaybox._errors import SandboxError
from replaybox._values import classes
from replaybox._values.forms import ATOMS, Fields, Form, Json, Writer

# For each field in order, what makes its default; None if it has no default that is sure to be the same each time.
Defaults = dict[str, Callable[[], Any] | None]
_EMPTY_FACTORIES = (list, dict, set, tuple, frozenset, str)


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
    # Through the slots themselves, which is fast and passes by a frozen model's __setattr__.
    slots = vars(sys.modules["pydantic.main"].BaseModel)
    set_dict, set_given, set_extra, set_private = (
        slots[name].__set__
        for name in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
    )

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
        model = object.__new__(cls)
        given = set(fields)
        extra: Fields | None = {} if allows_extra else None
        if list(fields) != names:
            if allows_extra:
                extra = {name: fields.pop(name) for name in list(fields) if name not in defaults}
            fields = _fit(cls, defaults, fields, tags)
            given &= {*fields, *(extra or ())}
        set_dict(model, fields)
        set_given(model, given)
        set_extra(model, extra)
        set_private(model, None)
        if tags:
            given.difference_update(tags.get("$unset", ()))
            fields.update(tags.get("$attributes", ()))
        if cls.__private_attributes__:
            private = {name: make() for name, make in private_defaults.items()} | tags.get("$private", {})
            object.__setattr__(model, "__pydantic_private__", private)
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
    import dataclasses

    fields = dataclasses.fields(cls)
    return _plain_form(cls, {f.name: _default(f.default, f.default_factory, dataclasses.MISSING) for f in fields})


def attrs_form(cls: Any) -> Form:
    nothing = sys.modules["attr"].NOTHING
    defaults: Defaults = {}
    for field in cls.__attrs_attrs__:
        factory = getattr(field.default, "factory", None)
        defaults[field.name] = _default(nothing if factory else field.default, factory, nothing)
    return _plain_form(cls, defaults)


def struct_form(cls: Any) -> Form:
    defaults = {f.name: _default(f.default, f.default_factory, msgspec.NODEFAULT) for f in msgspec.structs.fields(cls)}
    # msgspec offers no way to make a struct without calling its class.
    return Form(
        lambda value, out: out.fields(msgspec.structs.asdict(value)),
        lambda fields, tags: cls(**_fit(cls, defaults, fields, tags)),
    )


def named_tuple_form(cls: Any) -> Form:
    absent = object()
    known = getattr(cls, "_field_defaults", {})
    defaults = {name: _default(known.get(name, absent), None, absent) for name in cls._fields}
    return Form(
        lambda value, out: out.fields(dict(zip(cls._fields, value, strict=True))),
        lambda fields, tags: tuple.__new__(cls, _fit(cls, defaults, fields, tags).values()),
    )


def slots_of(cls: type) -> dict[str, Any]:
    """The attributes that live outside `__dict__`: `__slots__`, and members of built-in classes such as `errno`."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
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
        if list(fields) != names:
            fields = _fit(cls, defaults, fields, tags)
        if tags:
            fields.update(tags.get("$attributes", ()))
        if slots:
            set_attributes(value, fields, slots)
        else:
            value.__dict__.update(fields)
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


def _fit(cls: type, defaults: Defaults, fields: Fields, tags: Fields) -> Fields:
    """The recorded fields, fitted to the class as it is today."""
    absent = tags.get("$absent", ())
    gained = [name for name in defaults if name not in fields and name not in absent]
    lost = [name for name in fields if name not in defaults]
    # One field gone and another new may be a renaming, and then the default would be a wrong answer.
    if unknown := [name for name in gained if lost or defaults[name] is None]:
        instead = f" (it has {', '.join(map(repr, lost))}, which the class does not)" if lost else ""
        raise SandboxError(
            f"{classes.name_of(cls)} has changed since it was recorded: the recording has no field "
            f"{', '.join(map(repr, unknown))}{instead}. Record again with --fresh, or add the field to the answer in "
            "the cassette."
        )
    return {
        name: make() if make and name in gained else fields[name]
        for name, make in defaults.items()
        if name in fields or name in gained
    }
