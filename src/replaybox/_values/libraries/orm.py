"""Instances of SQLAlchemy's mapped classes, with the columns and relationships that they have loaded.

Relationships point both ways, so the instances that one leads to are numbered, and each is written once.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import inspect
from sqlalchemy.orm import LoaderCallableStatus, PassiveFlag, attributes, make_transient_to_detached

from replaybox._errors import SandboxError
from replaybox._values import classes, records
from replaybox._values.forms import Fields, Form, Writer, when_unusable


class _Related(NamedTuple):
    """An instance inside another, as decoded. It is built along with the outermost."""

    cls: type
    fields: Fields
    tags: Fields


def orm_form(cls: type) -> Form:
    def build(fields: Fields, tags: Fields) -> Any:
        part = _Related(cls, fields, tags)
        return part if "$number" in tags or "$same" in tags else _build(part, {})

    return Form(lambda instance, out: _take_apart(instance, out, {id(instance): 0}), build)


def _take_apart(instance: Any, out: Writer, numbers: dict[int, int]) -> Fields:
    def related(other: Any) -> Fields | None:
        if other is None:
            return None
        name = classes.name_of(type(other))
        classes.remember(name, type(other))
        if id(other) in numbers:
            return {"$class": name, "$same": numbers[id(other)]}
        number = numbers[id(other)] = len(numbers)
        return {"$class": name, "$number": number, **_take_apart(other, out, numbers)}

    state: Any = inspect(instance)
    mapper, loaded = state.mapper, state.dict
    if state.persistent and not state.async_session and out.may_read_streams:
        # A commit expires every column, and the agent's first look would load them again.
        with state.session.no_autoflush:
            for column in mapper.column_attrs:
                if not column.deferred:
                    getattr(instance, column.key)
    columns = [name for name in mapper.column_attrs.keys() if name in loaded]  # noqa: SIM118
    data = out.fields({name: loaded[name] for name in columns})
    for name, relationship in mapper.relationships.items():
        if name in loaded:
            held = loaded[name]
            data[name] = [related(each) for each in _members(held)] if relationship.uselist else related(held)
    if state.key:
        data["$identity"] = out.value(list(state.identity))
        if changed := [name for name in columns if name in state.committed_state]:
            data["$changed"] = changed
    if state.persistent or any(getattr(each, "func", None) is _refuse for each in dict(state.callables).values()):
        data["$in_session"] = True
    return data | records.other_attributes(instance, [*mapper.attrs.keys(), "_sa_instance_state"], out)


def _members(collection: Any) -> list[Any]:
    if isinstance(collection, set):  # Its own order differs from one process to the next.
        return sorted(collection, key=lambda each: repr(inspect(each).identity))
    return list(collection.values() if isinstance(collection, Mapping) else collection)


def _build(part: _Related, built: dict[int, Any]) -> Any:
    cls, fields, tags = part
    if "$same" in tags:
        return built[tags["$same"]]
    mapper: Any = inspect(cls)
    mapper.registry.configure(cascade=True)
    instance = built[tags.get("$number", 0)] = mapper.class_manager.new_instance()
    if not fields.keys() <= set(mapper.attrs.keys()):
        raise ValueError(f"{cls.__name__} no longer has {', '.join(sorted(fields.keys() - mapper.attrs.keys()))}")
    for name, value in fields.items():
        if name in mapper.relationships and value is not None:
            value = [_build(each, built) for each in value] if type(value) is list else _build(value, built)
        attributes.set_committed_value(instance, name, value)
    records.set_attributes(instance, tags.get("$attributes", {}), {})
    if classes.inherits(cls, "pydantic.main", "BaseModel"):  # SQLModel's classes are both.
        for name, value in {"fields_set": set(fields), "extra": None, "private": None}.items():
            object.__setattr__(instance, f"__pydantic_{name}__", value)
    state: Any = inspect(instance)
    if "$identity" in tags:
        make_transient_to_detached(instance)
        state.key = mapper.identity_key_from_primary_key(tags["$identity"])
        for name in tags.get("$changed", ()):
            attributes.flag_modified(instance, name)
    if tags.get("$in_session"):
        # SQLAlchemy's own error for a detached instance would be taken for the agent's failure.
        missing = {*mapper.column_attrs.keys(), *mapper.relationships.keys()} - fields.keys()
        state.expired_attributes -= missing
        state.callables = {name: partial(_refuse, name) for name in missing}
    return instance


def _refuse(name: str, state: Any, passive: Any) -> Any:
    if state.session:  # A tool that is being recorded has been given the instance, and has added it to a session.
        del state.callables[name]
        state.session.expire(state.obj(), [name])
        return state.manager[name].impl._fire_loader_callables(state, name, passive)
    if not passive & PassiveFlag.SQL_OK:
        return LoaderCallableStatus.PASSIVE_NO_RESULT
    error = SandboxError(
        f"{state.class_.__name__}.{name} was not loaded when the tool returned, and a recorded value has no session. "
        "Load it in the tool, as with selectinload() or session.refresh(), and record again."
    )
    for stop in when_unusable:
        stop(error)
    raise error
