"""polars frames and series."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import polars as pl

from replaybox._values.forms import Fields, Refusal, Writer
from replaybox._values.libraries.tables import as_columns, as_rows

# The attributes that a type's constructor takes, in order.
_PARAMETERS = {"Datetime": ("time_unit", "time_zone"), "Duration": ("time_unit",), "Decimal": ("precision", "scale")}


def writer_for(cls: type) -> Callable[[Any, Writer], Fields] | None:
    if cls is pl.LazyFrame:
        raise Refusal("a polars LazyFrame, which is a query that has not run", "Return its `collect()`.")
    return _write if cls in (pl.DataFrame, pl.Series) else None


def _write(table: Any, out: Writer) -> Fields:
    columns = [table] if isinstance(table, pl.Series) else table.get_columns()
    names = [column.name for column in columns]
    return {
        "$class": f"polars:{type(table).__name__}",
        "rows": out.value(as_rows(names, [_cells(column) for column in columns])),
        # Two lists, because the second half of a pair that begins with "password" would be hidden as a secret.
        "$columns": out.value(names),
        "$dtypes": out.value([_describe_dtype(column.dtype) for column in columns]),
    }


def build(name: str, fields: Fields, tags: Fields) -> Any:
    schema = _schema(tags["$columns"], tags["$dtypes"])
    columns = list(map(_series, schema, as_columns(list(schema), fields["rows"]), schema.values(), strict=True))
    return columns[0] if name == "polars:Series" else pl.DataFrame(columns)


def _cells(column: Any) -> list[Any]:
    cells: list[Any] = column.to_list()
    if column.dtype == pl.Object or _series(column.name, cells, column.dtype).equals(column):
        return cells
    # Python's times have no nanoseconds, so these are kept as the integers that polars holds.
    physical: list[Any] = column.to_physical().to_list()
    if _series(column.name, physical, column.dtype).equals(column):
        return physical
    raise Refusal(f"the polars column {column.name!r} of type {column.dtype}", "Convert it with `cast`.")


def _series(name: str, cells: list[Any], dtype: Any) -> Any:
    with suppress(TypeError, pl.exceptions.PolarsError):
        return pl.Series(name, cells, dtype)
    return pl.Series(name, cells, strict=False)  # A hidden secret is text, whatever its column held.


def _describe_dtype(dtype: Any) -> list[Any]:
    name = dtype.base_type().__name__
    if name == "Struct":
        return [name, [field.name for field in dtype.fields], [_describe_dtype(field.dtype) for field in dtype.fields]]
    if name == "List":
        return [name, _describe_dtype(dtype.inner)]
    if name == "Array":
        return [name, _describe_dtype(dtype.inner), dtype.size]
    if name == "Enum":
        return [name, dtype.categories.to_list()]
    described = [name, *(getattr(dtype, parameter) for parameter in _PARAMETERS.get(name, ()))]
    with suppress(TypeError):
        if _dtype(*described) == dtype:
            return described
    raise Refusal(f"a polars column of type {dtype}", "Convert it with `cast`.")


def _schema(names: list[str], dtypes: list[list[Any]]) -> dict[str, Any]:
    return {name: _dtype(*described) for name, described in zip(names, dtypes, strict=True)}


def _dtype(name: str, *parameters: Any) -> Any:
    kind: Any = vars(pl).get(name)
    if not (isinstance(kind, type) and issubclass(kind, pl.DataType)):
        raise TypeError(f"polars has no data type {name}")
    if name == "Struct":
        return pl.Struct(_schema(*parameters))
    if name in ("List", "Array"):
        parameters = (_dtype(*parameters[0]), *parameters[1:])
    return kind(*parameters)
