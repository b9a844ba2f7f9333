"""The rows of database libraries, and the scalars of their own that those hold."""

from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from replaybox._values.forms import Fields, Writer

type _Make = Callable[[tuple[str, ...], tuple[Any, ...]], Any]


def _sqlalchemy_row(names: tuple[str, ...], cells: tuple[Any, ...]) -> Any:
    return import_module("sqlalchemy.engine.result").result_tuple(names)(cells)


def _asyncpg_record(names: tuple[str, ...], cells: tuple[Any, ...]) -> Any:
    # This is the only way to make one without a server. It takes the names by iterating over the mapping.
    return import_module("asyncpg.protocol.protocol")._create_record(_Positions(names), cells)


class _Positions(dict[str, int]):
    """Each column's position by its name. Iterating gives every column, also two of one name."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__((name, position) for position, name in enumerate(names))
        self._names = names

    def __iter__(self) -> Any:
        return iter(self._names)


def _dict_row(names: tuple[str, ...], cells: tuple[Any, ...]) -> Any:
    index = OrderedDict((name, position) for position, name in enumerate(names) if name)
    row = import_module("psycopg2.extras").DictRow(SimpleNamespace(index=index, description=cells))
    row[:] = cells
    return row


def _dict_row_names(row: Any) -> list[str]:
    """Of two columns of one name, the row remembers only the later one's."""
    names = {position: name for name, position in row._index.items()}
    return [names.get(position, "") for position in range(len(row))]


@lru_cache(maxsize=512)
def _tuple_class(module: str, name: str, names: tuple[str, ...]) -> Any:
    """The library makes a class for each query, which no replay has run."""
    return namedtuple(name, names, rename=True, module=module)


def _named_tuple(module: str, name: str, names: tuple[str, ...], cells: tuple[Any, ...]) -> Any:
    return _tuple_class(module, name, names)(*cells)


# By package and class name: how to read a row's column names, and how to make a row.
_ROWS: dict[str, tuple[Callable[[Any], Iterable[str]], _Make]] = {
    "asyncpg:Record": (lambda row: row.keys(), _asyncpg_record),
    "psycopg:Row": (lambda row: row._fields, partial(_named_tuple, "psycopg.rows", "Row")),
    "psycopg2:DictRow": (_dict_row_names, _dict_row),
    "psycopg2:Record": (lambda row: row._fields, partial(_named_tuple, "psycopg2.extras", "Record")),
    "sqlalchemy:Row": (lambda row: row._fields, _sqlalchemy_row),
    "sqlalchemy:RowMapping": (lambda row: row.keys(), lambda names, cells: _sqlalchemy_row(names, cells)._mapping),
}
# Scalars that are made from their text, each with its module.
_SCALARS = {"asyncpg:UUID": "asyncpg.pgproto.pgproto", "bson:Decimal128": "bson", "bson:ObjectId": "bson"}


def writer_for(cls: type) -> Callable[[Any, Writer], Fields] | None:
    name = f"{cls.__module__.partition('.')[0]}:{cls.__name__}"
    if name in _SCALARS:
        return lambda value, _: {"$class": name, "$value": str(value)}
    return partial(_write_row, name) if name in _ROWS else None


def _write_row(name: str, row: Any, out: Writer) -> Fields:
    names = [str.__str__(column) for column in _ROWS[name][0](row)]  # SQLAlchemy's are of a subclass.
    cells = list(row._data if name == "sqlalchemy:RowMapping" else row)
    if len(set(names)) == len(names):
        return {"$class": name, **out.fields(dict(zip(names, cells, strict=True)))}
    return {"$class": name, "$cells": out.value([{column: cell} for column, cell in zip(names, cells, strict=True)])}


def build(name: str, fields: dict[Any, Any], tags: Fields) -> Any:
    if name in _SCALARS:
        return getattr(import_module(_SCALARS[name]), name.partition(":")[2])(tags["$value"])
    pairs = [pair for cell in tags.get("$cells", [fields]) for pair in cell.items()]
    return _ROWS[name][1](tuple(column for column, _ in pairs), tuple(cell for _, cell in pairs))
