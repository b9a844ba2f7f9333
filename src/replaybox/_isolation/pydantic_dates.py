"""Make pydantic's past and future dates follow the trial's clock. Its own check, in Rust, asks the operating system."""

import datetime as dt
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import pydantic
from pydantic_core import PydanticKnownError, core_schema

from replaybox._isolation import patches
from replaybox._isolation.patches import Patch

_TYPES: tuple[Any, ...] = (pydantic.PastDate, pydantic.FutureDate, pydantic.PastDatetime, pydantic.FutureDatetime)
_STAYS = "a model that is built between two sandboxes keeps its validator"


def install() -> None:
    patches.register("pydantic.types", _patches)
    _rebuild_earlier_models()


def _patches(_: Any) -> Iterator[Patch]:
    for kind in _TYPES:
        yield Patch(kind, "__get_pydantic_core_schema__", _schema, _STAYS)


def _schema(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    schema = original(*args, **kwargs)
    if "now_op" not in schema:
        return schema
    check = partial(_check, schema["type"], schema.pop("now_op"))
    return core_schema.no_info_after_validator_function(check, schema)


def _check(kind: str, side: str, value: Any) -> Any:
    now = dt.date.today() if kind == "date" else dt.datetime.now(dt.UTC if value.tzinfo else None)
    if not (value < now if side == "past" else value > now):
        error: Any = f"{kind}_{side}"
        raise PydanticKnownError(error)
    return value


def _rebuild_earlier_models() -> None:
    models = [model for model in dict.fromkeys(_subclasses(pydantic.BaseModel)) if model.__pydantic_complete__]
    fields = (field for model in models for field in model.__pydantic_fields__.values())
    if not any(_mentions_a_type(part) for field in fields for part in (field.annotation, *field.metadata)):
        return
    # A model copies the schemas of those that it holds, so it may need another round after theirs.
    stale = _stale(models)
    while stale:
        for model in stale:
            model.model_rebuild(force=True, raise_errors=False)
        remaining = _stale(stale)
        stale = remaining if len(remaining) < len(stale) else []


def _stale(models: list[Any]) -> list[Any]:
    return [model for model in models if "'now_op'" in repr(model.__pydantic_core_schema__)]


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _mentions_a_type(annotation: Any) -> bool:
    is_one = any(annotation is kind or type(annotation) is kind for kind in _TYPES)
    return is_one or any(map(_mentions_a_type, get_args(annotation)))
