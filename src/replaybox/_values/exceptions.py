"""Store an exception so that `except`, `str()` and its attributes work on replay as they did live."""

import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from replaybox._values import classes, records
from replaybox._values.forms import ATOMS, Fields, Form, Json, Writer

_TEXT_FROM_ARGS = (BaseException.__str__, KeyError.__str__)


def form_of(cls: Any) -> Form:
    if classes.inherits(cls, "pydantic_core", "ValidationError"):
        return Form(_take_validation_error_apart, lambda fields, tags: _build_validation_error(cls, fields, tags))
    is_group = issubclass(cls, BaseExceptionGroup)
    slots = records.slots_of(cls)
    if is_group:  # These are read-only, and come from its arguments.
        del slots["message"], slots["exceptions"]
    elif issubclass(cls, AttributeError):  # This is whatever object lacked the attribute, and may be huge.
        del slots["obj"]

    def take_apart(error: Any, out: Writer) -> Fields:
        args = [error.message, list(error.exceptions)] if is_group else list(error.args)
        data: Fields = {"$args": out.loosely(args)}
        if cls.__str__ not in _TEXT_FROM_ARGS or any(type(arg) not in ATOMS for arg in args):
            data["$message"] = out.value(_text_of(error))
        attributes = {name: value for name in slots if (value := getattr(error, name, None)) is not None}
        attributes |= {name: value for name, value in vars(error).items() if name != "_recorded_text"}
        data |= out.loosely(attributes)
        if error.__cause__ is not None:
            data["$cause"] = out.loosely(error.__cause__)
        if classes.by_name(classes.name_of(cls)) is None:
            names = map(classes.name_of, cls.__mro__[1:-1])
            data["$bases"] = [{"$class": name} for name in names if classes.by_name(name)]
        return data

    def assemble(kind: type, fields: Fields, tags: Fields) -> Any:
        args = tags["$args"]
        error = classes.allocate(kind, *args) if is_group else classes.allocate(kind)
        vars(BaseException)["args"].__set__(error, args)
        records.set_attributes(error, fields, slots)
        if isinstance(tags.get("$cause"), BaseException):
            vars(BaseException)["__cause__"].__set__(error, tags["$cause"])
        return error

    def build(fields: Fields, tags: Fields) -> Any:
        error = assemble(cls, fields, tags)
        if "$message" in tags and _text_of(error) != tags["$message"]:
            # Its __str__ reads something that could not be stored.
            error = assemble(_with_recorded_text(cls), fields, tags)
            vars(error)["_recorded_text"] = str(tags["$message"])
        return error

    return Form(take_apart, build)


def remake_class(name: str, bases: Json) -> type:
    """An exception class that no import could supply: one made inside a function, as botocore's are."""
    return _subclass(name, tuple(classes.find(base["$class"]) for base in bases))


@lru_cache(maxsize=256)
def _subclass(name: str, bases: tuple[type, ...]) -> type:
    if not any(issubclass(base, BaseException) for base in bases):
        raise TypeError(f"{name} is not an exception")
    module, _, qualname = name.partition(":")
    # Only exceptions, so that a cassette cannot set off the metaclass or hooks of any class it likes.
    bases = tuple(base for base in bases if issubclass(base, BaseException))
    namespace = {"__module__": module, "__qualname__": qualname, classes.STANDS_IN: True}
    return type(qualname.rpartition(".")[2], bases, namespace)


@lru_cache(maxsize=256)
def _with_recorded_text(cls: type) -> Any:
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, classes.STANDS_IN: True}
    return type(cls.__name__, (cls,), namespace | {"__str__": lambda error: error._recorded_text})


def _text_of(error: BaseException) -> str:
    with suppress(Exception):
        return str(error)
    return f"<unprintable {type(error).__name__}>"


def _take_validation_error_apart(error: Any, out: Writer) -> Fields:
    text = str(error)
    details = {"title": error.title, "errors": error.errors(include_url=False)}
    data: Fields = {"$args": [], "$message": out.value(text), **out.loosely(details)}
    return data if "input_value=" in text else data | {"$hide_input": True}


def _build_validation_error(cls: Any, fields: Fields, tags: Fields) -> Any:
    core = sys.modules["pydantic_core"]
    lines = []
    for line in fields["errors"]:
        try:
            is_standard = core.PydanticKnownError(line["type"], line.get("ctx")).message() == line["msg"]
        except KeyError, TypeError:
            is_standard = False
        custom = {} if is_standard else {"type": core.PydanticCustomError(line["type"], line["msg"], line.get("ctx"))}
        lines.append(line | custom)
    hide_input = "$hide_input" in tags
    error = cls.from_exception_data(fields["title"], lines, hide_input=hide_input)
    if str(error) != tags["$message"]:
        error = _with_recorded_text(cls).from_exception_data(fields["title"], lines, hide_input=hide_input)
        error._recorded_text = str(tags["$message"])
    return error
