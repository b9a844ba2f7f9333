"""Store the values of libraries that tools return: tables, database rows, images and SDK objects.

Each module here has `writer_for(cls)`, and `build(name, fields, tags)` for the names that its writers put under
"$class". A module is imported, with its library, only when such a value is met.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from replaybox._errors import SandboxError
from replaybox._values.forms import Fields, Writer

# By the top-level package of a class.
_MODULES = {
    "PIL": "images",
    "asyncpg": "rows",
    "bson": "rows",
    "pandas": "pandas_values",
    "polars": "polars_values",
    "psycopg": "rows",
    "psycopg2": "rows",
    "sqlalchemy": "rows",
    "stripe": "stripe_objects",
}
MARK = "$library"
"""Tells these forms from those that `register_type` and the general rules give to classes of the same names."""


def writer_for(cls: type) -> Callable[[Any, Writer], Fields] | None:
    package = str(cls.__module__).partition(".")[0]
    if package not in _MODULES or issubclass(cls, BaseException):
        return None
    write = import_module(f"{__name__}.{_MODULES[package]}").writer_for(cls)
    return (lambda value, out: write(value, out) | {MARK: True}) if write else None


def build(name: str, fields: dict[Any, Any], tags: Fields) -> Any:
    package = name.partition(":")[0].partition(".")[0]
    try:
        return import_module(f"{__name__}.{_MODULES[package]}").build(name, fields, tags)
    except ImportError as error:
        raise SandboxError(
            f"The recorded value is a {name}, which cannot be imported ({error}). Install the release of {package} "
            "that the tool uses."
        ) from None
